"""Recognising rotary positions by what they compute, however a model has spelt them.

They are a linear map of each head, with factors that all heads share, in which each channel mixes with one other. So
the map is known from what it makes of a few unit vectors, and that is found by running its own steps on those.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from onepass.fusion import nodes
from onepass.fusion.nodes import aten, value
from onepass.runtime.compat import compiler

_LEADING = 3  # dimensions: the batch, and then the tokens and the heads in either order
_WIDEST_HEAD, _MOST_STEPS = 512, 40
_CASTS = nodes.CONVERT, aten.clone.default, aten.alias.default
_RESHAPES = aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims
_SCATTERS = aten.slice_scatter.default, aten.select_scatter.default
_REVERSALS = torch.ops.prims.rev.default, aten.flip.default
# The place of each one's dimension among its arguments.
_ALONG = {aten.slice.Tensor: 1, aten.select.int: 1, aten.unbind.int: 1, aten.cat.default: 1}
_ALONG |= dict.fromkeys((*nodes.SPLITS, *_SCATTERS), 2)

Call = Callable[..., Any]  # of an operator and its arguments: runs it, or adds it to a graph


class Rotation(NamedTuple):
    input: Node
    steps: tuple[Node, ...]  # the last is the result
    heads_dim: int
    interleaved: bool


def _first(node: Node) -> Any:
    """Its value, or the first of several."""
    return value(node)[0] if isinstance(value(node), (list, tuple)) else value(node)


def _is_linear(node: Node, known: set[Node]) -> bool:
    """Whether it is linear in the `known` nodes, and does the same to every head of every token."""
    args: Any = node.args
    source, result = _first(next(each for each in node.all_input_nodes if each in known)), _first(node)
    if not (isinstance(result, torch.Tensor) and result.is_floating_point() and result.dim() >= _LEADING):
        return False
    if not all(map(nodes.same, result.shape[:_LEADING], source.shape)) or result.device != source.device:
        return False
    if node.target in _CASTS:
        return result.itemsize > 1
    if node.kwargs or not all(type(size) is int for size in result.shape[_LEADING:]):
        return False
    if node.target in _ALONG or node.target in _REVERSALS:
        place = _ALONG.get(node.target, 1)
        dims = [0] if len(args) <= place else args[place] if node.target in _REVERSALS else [args[place]]
        operands = args[0] if node.target is aten.cat.default else [args[1 if node.target in _SCATTERS else 0]]
        rank = _first(args[0][0] if node.target is aten.cat.default else args[0]).dim()
        plain = all(each in operands or each is args[0] for each in node.all_input_nodes)  # no size is a node
        return plain and known.issuperset(operands) and all(dim % rank >= _LEADING for dim in dims)
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return all(each in known and nodes.same_shape(each, node) for each in args)
    if node.target in nodes.MUL:
        mine = [each for each in args if each in known]
        others = [each for each in args if isinstance(each, Node) and each not in known]
        tensors = all(isinstance(value(each), torch.Tensor) and value(each).device == result.device for each in others)
        return len(mine) == 1 and nodes.same_shape(mine[0], node) and tensors
    if node.target is aten.copy.default:
        return args[1] in known and nodes.same_shape(args[1], node)
    return node.target in (*_RESHAPES, aten.neg.default, operator.getitem)


def factors(input: Node, steps: tuple[Node, ...]) -> list[tuple[Node, int]]:
    """What the steps multiply by, each with the number of dimensions of its product."""
    products = [step for step in steps if step.target in nodes.MUL]
    return [(each, value(p).dim()) for p in products for each in p.all_input_nodes if each not in (input, *steps)]


def has_one(factor: Node, rank: int, dim: int) -> bool:
    """Whether it broadcasts along `dim` of a product of `rank` dimensions."""
    return value(factor).dim() < rank - dim or nodes.same(value(factor).shape[dim - rank], 1)


def replay(rotation: Rotation, probe: Any, leading: list[Any], call: Call, factor: Callable[[Node], Any]) -> Any:
    """What the steps make of `probe`, whose first sizes are `leading`, in float32 and with `factor` of each factor."""
    found = {rotation.input: probe}
    for step in rotation.steps:
        args: Any = step.args
        if step.target in _CASTS or step.target is aten.copy.default:
            found[step] = found[args[step.target is aten.copy.default]]
        elif step.target in _RESHAPES:
            found[step] = call(aten.reshape.default, found[args[0]], [*leading, *value(step).shape[_LEADING:]])
        elif step.target in _SCATTERS and args[0] not in found:  # a new tensor, all of which must be overwritten
            shape = [*leading, *value(step).shape[_LEADING:]]
            blank = call(aten.full.default, shape, float("nan"))
            found[step] = call(step.target, blank, found[args[1]], *args[2:])
        else:
            found[step] = call(step.target, *fx.node.map_arg(args, lambda x: found[x] if x in found else factor(x)))
    return found[rotation.steps[-1]]


def _matched(input: Node, steps: tuple[Node, ...]) -> Rotation | None:
    multipliers, D = factors(input, steps), value(input).shape[-1]
    heads_dim = next((dim for dim in (2, 1) if all(has_one(*each, dim) for each in multipliers)), None)
    if heads_dim is None or not multipliers:
        return None
    generator, drawn = torch.Generator().manual_seed(0), {}

    def call(target: Any, *args: Any) -> Any:
        return target(*args, **{"dtype": torch.float32, "device": "cpu"} if target is aten.full.default else {})

    with compiler.real_tensors(), torch.device("cpu"):
        for factor, rank in multipliers:
            shape = value(factor).shape[max(0, value(factor).dim() - rank + _LEADING) :]
            if not all(type(size) is int for size in shape):
                return None
            drawn[factor] = 1 + torch.rand(shape, generator=generator, dtype=torch.float32)
        rotation, own = Rotation(input, steps, heads_dim, False), torch.eye(D, dtype=torch.float32)
        mixed = replay(rotation, own[None, None], [1, 1, D], call, drawn.__getitem__)[0, 0] != 0  # NaN too
        for interleaved, partner in (False, own.roll(D // 2, 0)), (True, own[torch.arange(D) ^ 1]):
            if torch.equal(mixed, own + partner > 0):
                return rotation._replace(interleaved=interleaved)
    return None


def rotation_of(input: Node) -> Rotation | None:
    """The rotary positions that are all that is done with `input`, with any casts and factors after them."""
    if not nodes.is_float(input) or value(input).dim() != _LEADING + 1:
        return None
    if type(D := value(input).shape[-1]) is not int or D % 2 or not 2 < D <= _WIDEST_HEAD:
        return None
    steps: list[Node] = []
    waiting, found = sorted(input.users), None
    while waiting and len(steps) < _MOST_STEPS and _is_linear(waiting[0], {input, *steps}):
        steps.append(step := waiting.pop(0))
        if not waiting and nodes.is_float(step) and nodes.same_shape(step, input):
            exact = all(_first(each).dtype != torch.float64 for each in steps)
            if exact or value(step).itemsize == 2:  # whose rounding hides that of float32
                found = _matched(input, tuple(steps)) or found
        waiting = sorted({*waiting, *step.users})
    return found
