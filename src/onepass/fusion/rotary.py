"""The rule that makes one kernel of the rotary positions of q or k, their RMSNorm, and a join of two sequences."""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from onepass.fusion import nodes, norms, pairs
from onepass.fusion.nodes import aten, calls, value
from onepass.fusion.pairs import Rotation
from onepass.rotary.segments import NO_NORM, rotary

DEVICES = ("cuda",)  # on a CPU Inductor's own code is as good
_WIDEST_TOKEN = 16384  # channels of all heads, for a norm over them
_SWAPPED = [0, 2, 1, 3]
# Steps towards the angles that are repeated here, so that q and k come to share them.
_CHEAP = {nodes.CONVERT, aten.slice.Tensor, aten.unsqueeze.default, aten.view_as_real.default}
_CHEAP |= {aten.neg.default, aten.cat.default}


class _Segment(NamedTuple):
    input: Node  # (B, T, heads, D) once it is `swapped`, or (B, T, heads * D) for a norm over all heads
    swapped: bool
    norm: norms.Norm | None = None


class _Adding:
    """Adds calls to a graph, each only once. They must come in the graph's order."""

    def __init__(self) -> None:
        self.before: Any = None
        self._added: dict[str, Node] = {}

    def __call__(self, target: Any, *args: Any) -> Node:
        device = value(self.before).device
        options = {"dtype": torch.float32, "device": device} if target is aten.full.default else {}
        if (key := repr((target, args, device))) not in self._added:
            self._added[key] = nodes.add_call(self.before, target, *args, **options)
        return self._added[key]

    def size(self, node: Node, dim: int) -> Any:
        """As an argument: a number, or a node for one that varies."""
        if type(size := value(node).shape[dim]) is int:
            return size
        # Asking `node` would keep it alive, and with it the steps that the kernel replaces.
        for other in filter(nodes.is_float, self.before.graph.nodes):
            for place, candidate in enumerate(value(other).shape):
                if other < self.before and nodes.same(candidate, size):
                    return self(aten.sym_size.int, other, place)
        return self(aten.sym_size.int, node, dim)

    def again(self, node: Node) -> Node:
        return self(node.target, *fx.node.map_arg(node.args, self.again)) if calls(node, *_CHEAP) else node


def is_swap(node: Node) -> bool:
    """Of heads and tokens."""
    return calls(node, aten.permute.default) and node.args[1] == _SWAPPED


def _segments(x: Any, swapped: bool) -> list[_Segment] | None:
    """None if Inductor would have to store `x` for the kernel, in a pass that it can now leave out."""
    if nodes.is_stored(x):
        return [_Segment(nodes.narrowest(x), swapped)]
    if is_swap(x := nodes.before_casts(x)):
        return _segments(x.args[0], not swapped)
    if calls(x, aten.cat.default) and len(x.args) == 2 and x.args[1] % 4 == 1 + swapped:
        parts: list[Any] = [_segments(part, swapped) for part in x.args[0] if value(part).dim() == 4]
        return [each for part in parts for each in part] if all(parts) else None
    whole = calls(x, aten.reshape.default) and not swapped and value(x.args[0]).dim() == 3
    norm = norms.norm_of(x.args[0] if whole else x, shared=True)
    if norm is None or norm.centre or not norm.eps >= 0 or not nodes.is_stored(norm.input):
        return None
    if not all(multiplies and value(weight).dim() == 1 for multiplies, weight in norm.steps):
        return None
    if whole:
        width = value(norm.input).shape[-1]
        split = all(map(nodes.same, value(x).shape[:2], value(norm.input).shape))
        if not (split and norm.steps and type(width) is int and width <= _WIDEST_TOKEN):
            return None
    return [_Segment(norm.input, swapped, norm)] if whole or nodes.same_shape(norm.input, x) else None


def _angles(rotation: Rotation, add: _Adding) -> tuple[Node, Node]:
    """The kernel's cos and sin, (B or 1, T, D), from what the model's own steps make of two probes."""
    x, heads_dim, D = rotation.input, rotation.heads_dim, value(rotation.input).shape[-1]
    one_batch = all(pairs.has_one(*factor, 0) for factor in pairs.factors(x, rotation.steps))
    leading = [1 if one_batch else add.size(x, 0), add.size(x, 3 - heads_dim)]
    leading.insert(heads_dim, 1)
    halves = [add(aten.full.default, [D // 2, 1] if rotation.interleaved else [1, D // 2], fill) for fill in (1.0, 0.0)]
    first, second = (
        add(aten.reshape.default, add(aten.cat.default, each, int(rotation.interleaved)), [D])
        for each in (halves, halves[::-1])
    )

    def factor(node: Node) -> Node:
        return add(nodes.CONVERT, add.again(node), torch.float32)

    of_first, of_second = (
        pairs.replay(rotation, add(aten.expand.default, probe, [*leading, D]), leading, add, factor)
        for probe in (first, second)
    )
    is_first = add(aten.gt.Scalar, first, 0)
    cos = add(aten.where.self, is_first, of_first, of_second)
    sin = add(aten.where.self, is_first, add(aten.neg.default, of_second), of_first)
    return add(aten.select.int, cos, heads_dim, 0), add(aten.select.int, sin, heads_dim, 0)


def _fuse(rotation: Rotation, add: _Adding) -> bool:
    swapped, add.before = rotation.heads_dim == 1, rotation.steps[-1]
    if any(nodes.same(size, 1) for size in value(rotation.input).shape[1:3]):
        return False  # one token or one head, for which Inductor's fewer kernels are quicker
    if (segments := _segments(rotation.input, swapped)) is None:
        return False
    heads, D = add.size(rotation.input, rotation.heads_dim), value(rotation.input).shape[-1]
    inputs, weights = [], []
    for x, is_swapped, norm in segments:
        weight, _ = norms.folded(norm.steps if norm else (), add.before)
        if value(x).dim() == 3:
            x = add(aten.reshape.default, x, [add.size(x, 0), add.size(x, 1), heads, D])
            weight = add(aten.reshape.default, weight, [heads, D])
        inputs.append(add(aten.permute.default, x, _SWAPPED) if is_swapped else x)
        weights.append(weight)

    def by_segment(table: Node) -> list[Node]:
        if len(inputs) == 1:
            return [table]
        parts = add(aten.split_with_sizes.default, table, [add.size(x, 1) for x in inputs], 1)
        return [nodes.add_result(add.before, parts, index) for index in range(len(inputs))]

    cos, sin = map(by_segment, _angles(rotation, add))
    eps = [NO_NORM if each.norm is None else each.norm.eps for each in segments]
    result = nodes.add_call(
        add.before, rotary, inputs, weights, cos, sin, eps, rotation.interleaved, value(add.before).dtype
    )
    add.before.replace_all_uses_with(add(aten.permute.default, result, _SWAPPED) if swapped else result)
    return True


def _merge(cat: Node) -> None:
    """Have the kernels of several sequences write their join."""
    parts: Any = cat.args[0]
    dim: Any = cat.args[1] if len(cat.args) == 2 else 0
    if dim % 4 != 1 or not all(calls(part, rotary) and len(part.users) == 1 for part in parts):
        return
    if len(kinds := {part.args[-2:] for part in parts}) == 1:
        lists = [[each for part in parts for each in part.args[index]] for index in range(5)]
        cat.replace_all_uses_with(nodes.add_call(cat, rotary, *lists, *kinds.pop()))


def fuse(graph: fx.Graph) -> int:
    found: dict[Node, Rotation] = {}
    for node in graph.nodes:  # a later input takes the place of an earlier one, which leaves a norm its weight
        if nodes.is_float(node) and value(node).device.type in DEVICES and (rotation := pairs.rotation_of(node)):
            found[rotation.steps[-1]] = rotation
    add = _Adding()
    count = sum(_fuse(found[result], add) for result in sorted(found))
    graph.eliminate_dead_code()
    for cat in nodes.with_target(graph, aten.cat.default):
        _merge(cat)
    return count
