"""The rule that makes one kernel of a norm, a sum before it, its weights and modulation, and its quantiser."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from onepass.fusion import nodes, quantizers
from onepass.fusion.nodes import aten, calls, narrowest, value
from onepass.norm.arguments import RotatedNormArgs
from onepass.norm.operators import rotated_norm
from onepass.quant.constants import ROW

_MOST_STEPS = 4  # a weight and a bias, and a modulation's scale and shift


class _Step(NamedTuple):
    multiplies: bool
    operand: Node


class Norm(NamedTuple):
    input: Node
    centre: bool
    eps: float
    steps: tuple[_Step, ...] = ()  # what is done to the normalised rows


def _over_rows(node: Node, dims: Any) -> bool:
    source: Any = node.args[0]
    return nodes.is_float(source) and dims in ([-1], [value(source).dim() - 1])


def _mean_of(node: Any) -> Node | None:
    """What `node` has the mean of each row of, as a column."""
    if calls(node, aten.mean.dim) and len(node.args) == 3:
        source, dims, keepdim = node.args
        return narrowest(source) if keepdim and _over_rows(node, dims) else None
    return _moment_of(node, 1)


def _moment_of(node: Any, index: int) -> Node | None:
    """For the variance (0) or the mean (1) of `var_mean`."""
    if not calls(node, operator.getitem):
        return None
    moments, which = node.args
    if moments.target is not aten.var_mean.correction or moments.kwargs != {"correction": 0, "keepdim": True}:
        return None
    source, *dims = moments.args
    return narrowest(source) if which == index and len(dims) == 1 and _over_rows(moments, *dims) else None


def _centred(node: Any) -> Node | None:
    if not calls(node, aten.sub.Tensor):
        return None
    x, mean = map(narrowest, node.args)
    return x if _mean_of(mean) is x else None


def _squared(node: Any) -> Node | None:
    if not calls(node, aten.pow.Tensor_Scalar, aten.mul.Tensor):
        return None
    x, other = map(narrowest, node.args)
    return x if (other is x if node.target is aten.mul.Tensor else other == 2) else None


def _under_root(node: Node, factor: Any) -> Node | None:
    """`v`, where `node` divides by `sqrt(v)` by means of `factor`."""
    if node.target is aten.div.Tensor:
        return factor.args[0] if calls(factor, aten.sqrt.default) else None
    inverse = calls(factor, aten.rsqrt.default) or (calls(factor, aten.pow.Tensor_Scalar) and factor.args[1] == -0.5)
    return factor.args[0] if inverse else None


def _normalised(node: Node) -> Norm | None:
    if not calls(node, aten.mul.Tensor, aten.div.Tensor):
        return None
    first, second = map(narrowest, node.args)
    for x, factor in [(first, second), (second, first)][: 2 if node.target is aten.mul.Tensor else 1]:
        total: Any = _under_root(node, factor)
        if not (nodes.is_float(x) and calls(total, *nodes.ADD)):
            continue
        variance, eps = total.args
        if type(eps) not in (int, float):
            continue
        squared, input = _squared(_mean_of(narrowest(variance))), _centred(x)
        if input is not None and input in (_moment_of(variance, 0), _centred(squared)):
            return Norm(input, True, float(eps))
        if squared is not None and squared is x:
            return Norm(squared, False, float(eps))
    return None


def _is_small(operand: Node, rows: Node) -> bool:
    """A row for all, or for each sample. One for each token is left for Inductor, which need not store it."""
    return nodes.has_shared_rows(operand, rows) and all(nodes.same(size, 1) for size in value(operand).shape[-2:-1])


def norm_of(node: Node, depth: int = 0, shared: bool = False) -> Norm | None:
    """Where nothing else uses any of its steps, unless they may be `shared`."""
    while (shared or len(node.users) == 1) and (source := nodes.cast_source(node)) is not None:
        node = source
    if not (shared or len(node.users) == 1) or not nodes.is_float(node):
        return None
    if (norm := _normalised(node)) is not None:
        return norm
    if depth == _MOST_STEPS or not calls(node, *nodes.ADD, *nodes.MUL):
        return None
    for rows in filter(nodes.is_float, node.all_input_nodes):
        operand = nodes.other_operand(node, nodes.ADD + nodes.MUL, rows)
        if operand is not None and _is_small(operand, rows) and (norm := norm_of(rows, depth + 1, shared)) is not None:
            return norm._replace(steps=(*norm.steps, _Step(node.target in nodes.MUL, narrowest(operand))))
    return None


def folded(steps: tuple[_Step, ...], before: Node) -> tuple[Any, Any]:
    """One weight and one bias for all the steps. Further ones are multiplied out in float32."""

    def combined(target: Any, a: Node, b: Node) -> Node:
        return nodes.add_call(before, target, nodes.add_call(before, nodes.CONVERT, a, torch.float32), b)

    weight = bias = None
    for multiplies, operand in steps:
        if multiplies:
            weight = operand if weight is None else combined(aten.mul.Tensor, weight, operand)
            bias = None if bias is None else combined(aten.mul.Tensor, bias, operand)
        else:
            bias = operand if bias is None else combined(aten.add.Tensor, bias, operand)
    return weight, bias


def _sum_of_stored(total: Node) -> tuple[Node, Node] | None:
    """A branch's result and the residual, where `total` only adds those. A GEMM's epilogue has had the first chance."""
    if not (calls(total, aten.add.Tensor) and all(map(nodes.is_float, total.args))):
        return None
    residual, branch = map(narrowest, total.args)
    alike = all(nodes.same_shape(each, total) and nodes.is_stored(each) for each in (residual, branch))
    return (branch, residual) if alike and value(residual).dtype == value(total).dtype else None


def _fuse(quantizer: Node) -> bool:
    source: Any
    source, dtype, group, rotation = quantizers.arguments(quantizer)
    if tuple(group) != ROW or (norm := norm_of(source)) is None or not nodes.same_shape(norm.input, source):
        return False
    (weight, bias), offset = folded(norm.steps, quantizer), 0.0
    if calls(weight, *nodes.ADD) and nodes.is_float(weight.args[0]) and type(weight.args[1]) in (int, float):
        scale, number = weight.args  # as in `1 + scale`
        weight, offset = narrowest(scale), float(number)

    def lined_up(operand: Any) -> Any:
        """The operator lines leading dimensions up from the first."""
        while operand is not None and 1 < value(operand).dim() < value(source).dim():
            operand = nodes.add_call(quantizer, aten.unsqueeze.default, operand, 0)
        return operand

    total = _sum_of_stored(norm.input)
    input, residual = (norm.input, None) if total is None else total
    tensors: Any = input, lined_up(weight), lined_up(bias), residual, None
    args = RotatedNormArgs._make([*tensors, 1, norm.centre, offset, norm.eps, dtype, False, rotation])
    fused = nodes.add_call(quantizer, rotated_norm.overload, *args)
    quantizers.replace(quantizer, nodes.add_result(quantizer, fused, 0), nodes.add_result(quantizer, fused, 3))
    if total is not None:
        new = nodes.add_result(quantizer, fused, 1)
        norm.input.replace_all_uses_with(new, lambda user: user > new)
    return True


def fuse(graph: fx.Graph) -> int:
    return sum(_fuse(quantizer) for quantizer in nodes.with_target(graph, nodes.QUANTIZE))
