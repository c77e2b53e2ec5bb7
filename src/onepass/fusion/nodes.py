"""Reading and adding the nodes of a functional ATen graph, each of which has a fake tensor for its value."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onepass.gemm.arguments import GemmArgs
from onepass.gemm.ops import gemm
from onepass.quant.ops import measure_and_encode
from onepass.runtime.compat import compiler

aten = torch.ops.aten
GEMM, QUANTIZE, CONVERT = gemm.overload, measure_and_encode.overload, torch.ops.prims.convert_element_type.default
ADD, MUL = (aten.add.Tensor, aten.add.Scalar), (aten.mul.Tensor, aten.mul.Scalar)
SPLITS = aten.split.Tensor, aten.split_with_sizes.default
_CUTS = aten.slice.Tensor, aten.select.int, aten.unbind.int, *SPLITS
VIEWS = aten.reshape.default, aten.permute.default, operator.getitem, *_CUTS
_PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # those that are computed in float32


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_float(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor) and value(node).dtype in _FLOATS


def calls(node: Any, *targets: Any) -> bool:
    """With no keywords, such as an `alpha`."""
    return isinstance(node, Node) and node.target in targets and not node.kwargs


def with_target(graph: fx.Graph, target: Any) -> Iterator[Node]:
    return iter([node for node in graph.nodes if calls(node, target)])


def same(a: Any, b: Any) -> bool:
    """Of two sizes, whatever values their symbols take."""
    return statically_known_true(a == b)


def same_shape(a: Node, b: Node) -> bool:
    first, second = value(a), value(b)
    return first.device == second.device and first.dim() == second.dim() and all(map(same, first.shape, second.shape))


def has_shared_rows(operand: Node, full: Node) -> bool:
    """Whether kernels read it in place beside `full`: its rows are as long, and its leading sizes are the first of
    `full`, and then ones."""
    shape, sizes = value(operand).shape, value(full).shape
    if not shape or not same(shape[-1], sizes[-1]):
        return False
    leading = [*[1] * (len(sizes) - len(shape)), *shape[:-1]]
    while leading and same(leading[-1], 1):
        leading.pop()
    return all(map(same, leading, sizes))


def cast_source(node: Any) -> Node | None:
    """What `node` holds the values of, but for a rounding."""
    if not (is_float(node) and (calls(node, CONVERT) or node.target in (aten.clone.default, aten.alias.default))):
        return None
    source, *_ = node.args
    return source if is_float(source) else None


def narrowest(node: Any) -> Any:
    """Back through the casts that change no value."""
    while (source := cast_source(node)) is not None and value(node).dtype in (value(source).dtype, torch.float32):
        node = source
    return node


def before_casts(node: Node) -> Node:
    """Back through all casts."""
    while (source := cast_source(node)) is not None:
        node = source
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def casts_after(node: Node) -> list[Node]:
    """`node`, and each cast that is the only user of the one before."""
    chain = [node]
    while (user := only_user(chain[-1])) is not None and cast_source(user) is chain[-1]:
        chain.append(user)
    return chain


def other_operand(node: Node | None, targets: Sequence[Any], operand: Node) -> Node | None:
    """The second float tensor of a sum or a product, if that has the shape of `operand`."""
    if node is None or not (calls(node, *targets) and is_float(node) and same_shape(node, operand)):
        return None
    others: list[Any] = [each for each in node.args if each is not operand]
    fits = len(others) == 1 and is_float(others[0]) and value(others[0]).device == value(node).device
    return others[0] if fits else None


def results(node: Node, index: int) -> list[Node]:
    """The nodes that pick one of several results."""
    return [user for user in node.users if user.target is operator.getitem and user.args == (node, index)]


def column_parts(node: Node) -> list[Node] | None:
    """If all that is done with `node` is to cut its last dimension into parts, by a split or by slices: those."""
    last, width = value(node).dim() - 1, value(node).shape[-1]
    cuts: list[Any] = list(node.users)
    if len(cuts) == 1 and calls(cut := cuts[0], *SPLITS) and len(cut.args) == 3 and cut.args[2] in (-1, last):
        parts = [results(cut, index) for index in range(len(value(cut)))]
        return [part for (part,) in parts] if all(len(each) == 1 for each in parts) else None
    if not all(calls(cut, aten.slice.Tensor) and len(cut.args) == 4 and cut.args[1] in (-1, last) for cut in cuts):
        return None
    if not all(type(each) is int for cut in cuts for each in (cut.args[2], value(cut).shape[-1])):
        return None
    end = 0
    for cut in (cuts := sorted(cuts, key=lambda cut: cut.args[2])):
        if cut.args[2] != end:
            return None
        end += value(cut).shape[-1]
    return cuts if same(end, width) else None


def gemm_arguments(node: Node) -> Any:
    """`GemmArgs`, with nodes for its tensors."""
    given: Any = node.args
    return GemmArgs(*given)


def is_stored(node: Node) -> bool:
    """Whether it is in memory anyway, as an input is, or a kernel's result. Inductor would not store a sum, say."""
    while node.target in VIEWS or narrowest(node) is not node:
        node, *_ = node.all_input_nodes
    name = str(node.target)
    return node.op == "placeholder" or name.startswith("onepass.") or "attention" in name or node.target in _PRODUCTS


def reaches_output(node: Node) -> bool:
    """Whether the graph returns it or a view of it, whose layout a rule must not change."""
    views = [user for user in node.users if user.target in (*VIEWS, aten.alias.default)]
    return any(user.op == "output" for user in node.users) or any(map(reaches_output, views))


def add_call(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    values, options = fx.node.map_arg((args, kwargs), value)
    with compiler.fake_mode([value(each) for each in (before, *node.all_input_nodes)]):
        node.meta["val"] = target(*values, **options)
    return node


def add_result(before: Node, node: Node, index: int) -> Node:
    return add_call(before, operator.getitem, node, index)
