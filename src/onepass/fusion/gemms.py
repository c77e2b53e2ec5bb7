"""The rules that join GEMMs which share an input, and that split one where its parts can then be fused."""

import operator
from collections import defaultdict
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from onepass.activation.constants import GATED_FORM
from onepass.fusion import epilogues, nodes, quantizers
from onepass.fusion.nodes import aten, calls, gemm_arguments, value
from onepass.gemm.arguments import GemmArgs
from onepass.nn.joined import joined_gemm
from onepass.quant.constants import ROW
from onepass.quant.formats import CODE_TYPES

_ALIGNED = 16  # channels, for the rows of a part to start where the fast kernels need them


def _by_rows(args: Any) -> bool:
    """Whether it has a byte for each weight, and a scale for each row of both operands."""
    scaled = args.a_scale is not None and tuple(args.a_group) == tuple(args.w_group) == ROW and not args.fast
    whole = value(args.w).dtype in CODE_TYPES and nodes.same(value(args.w).shape[-1], value(args.a).shape[-1])
    return scaled and whole and all(type(size) is int for size in value(args.w).shape)


def _is_plain(args: GemmArgs) -> bool:
    floats = args.dtype.is_floating_point and args.dtype.itemsize > 1
    return floats and args.activation is None and args.gate is None and args.residual is None


def _result(gemm: Node) -> Node | None:
    """Of a GEMM whose values are all that is used."""
    outputs = nodes.results(gemm, 0)
    return outputs[0] if len(outputs) == len(gemm.users) == 1 else None


def _split_outputs(gemm: Node) -> bool:
    args = gemm_arguments(gemm)
    if (y := _result(gemm)) is None or not (_by_rows(args) and _is_plain(args)):
        return False
    parts = nodes.column_parts(y) or []
    widths = [value(part).shape[-1] for part in parts]
    if any(type(width) is not int or width % _ALIGNED for width in widths):
        return False
    # The halves of a gated activation are the epilogue's own business.
    if epilogues.activation_after(y) or not any(map(epilogues.activation_after, parts)):
        return False
    for part, width, end in zip(parts, widths, accumulate(widths), strict=True):
        rows = {
            name: nodes.add_call(part, aten.slice.Tensor, whole, 0, end - width, end)
            for name in ("w", "w_scale", "bias")
            if (whole := getattr(args, name)) is not None
        }
        part.replace_all_uses_with(nodes.add_result(part, nodes.add_call(part, nodes.GEMM, *args._replace(**rows)), 0))
    return True


def split_outputs(graph: fx.Graph) -> int:
    """A layer that makes, say, q, k, v and an MLP's hidden values: the last get a GEMM with their activation."""
    return sum(map(_split_outputs, nodes.with_target(graph, nodes.GEMM)))


def _split_inputs(quantizer: Node) -> bool:
    cat: Any
    cat, dtype, group, rotation = quantizers.arguments(quantizer)
    cat, readers = nodes.before_casts(cat), quantizers.readers(quantizer)
    if not calls(cat, aten.cat.default) or len(cat.args) != 2 or cat.args[1] not in (-1, value(cat).dim() - 1):
        return False
    if len(readers) != 1 or nodes.only_user(nodes.casts_after(cat)[-1]) is not quantizer or len(cat.args[0]) != 2:
        return False
    (gemm,), parts = readers, [nodes.narrowest(part) for part in cat.args[0]]
    if not quantizers.takes_as_input(gemm, quantizer) or (y := _result(gemm)) is None:
        return False
    args = gemm_arguments(gemm)
    widths = [value(part).shape[-1] for part in parts]
    if not all(type(width) is int and width and width % max(rotation, _ALIGNED) == 0 for width in widths):
        return False
    if not (_by_rows(args) and args.activation is None and nodes.is_float(y) and all(map(nodes.is_stored, parts))):
        return False
    total, start = args.residual, 0
    for part, width, bias, kind in zip(parts, widths, (args.bias, None), (torch.float32, args.dtype), strict=True):
        encoded = nodes.add_call(y, nodes.QUANTIZE, part, dtype, group, rotation)
        a, a_scale = (nodes.add_result(y, encoded, index) for index in (0, 1))
        w = nodes.add_call(y, aten.slice.Tensor, args.w, 1, start, start + width)
        own = args._replace(a=a, a_scale=a_scale, w=w, bias=bias, residual=total, dtype=kind)
        total, start = nodes.add_result(y, nodes.add_call(y, nodes.GEMM, *own), 0), start + width
    y.replace_all_uses_with(total)
    return True


def split_inputs(graph: fx.Graph) -> int:
    """A layer that reads two results side by side: each is quantised where it lies, under scales of its own."""
    return sum(map(_split_inputs, nodes.with_target(graph, nodes.QUANTIZE)))


def _is_input(node: Any) -> bool:
    """Only those can be laid out for good."""
    return (node.args[0] if calls(node, aten.alias.default) else node).op == "placeholder"


def _kind(args: Any) -> tuple[Any, ...] | None:
    """GEMMs of one kind can be joined."""
    if not (_by_rows(args) and _is_input(args.w) and _is_input(args.w_scale) and args.residual is None):
        return None
    if args.bias is not None and not _is_input(args.bias):
        return None
    sources = [each.args if each.target is operator.getitem else each for each in (args.a, args.a_scale)]
    return *sources, value(args.w).dtype, args.bias and value(args.bias).dtype


def _joined(before: Node, members: list[Any], activation: str | None, dtype: torch.dtype) -> Node:
    def placeholder(node: Any) -> Node:
        return node if node.op == "placeholder" else node.args[0]  # an alias may be made later than `before`

    first, *_ = members
    codes, scales = [placeholder(each.w) for each in members], [placeholder(each.w_scale) for each in members]
    bias = first.bias and nodes.add_call(before, aten.cat.default, [placeholder(each.bias) for each in members])
    floats, quantize_to = (torch.float32, dtype) if dtype.itemsize == 1 else (dtype, None)
    return nodes.add_call(
        before, joined_gemm, first.a, first.a_scale, codes, scales, bias, activation, floats, quantize_to
    )


def _join_gated(gemm: Node) -> bool:
    """Where one GEMM's epilogue multiplies by another's result, and one of them has an activation."""
    outer = gemm_arguments(gemm)
    factor = outer.gate
    if factor is None or not calls(factor, operator.getitem) or not calls(factor.args[0], nodes.GEMM):
        return False
    inner = gemm_arguments(factor.args[0])
    if len(factor.users) > 1 or _result(factor.args[0]) is not factor or inner.gate is not None:
        return False
    gate, up = (outer, inner) if outer.activation else (inner, outer)
    if _kind(outer) is None or _kind(outer) != _kind(inner) or up.activation or gate.activation not in GATED_FORM:
        return False
    if not nodes.same_shape(gate.w, up.w):
        return False
    gemm.replace_all_uses_with(_joined(gemm, [gate, up], GATED_FORM[gate.activation], outer.dtype))
    return True


def join(graph: fx.Graph) -> int:
    count = sum(map(_join_gated, nodes.with_target(graph, nodes.GEMM)))
    graph.eliminate_dead_code()
    groups = defaultdict(list)
    for gemm in nodes.with_target(graph, nodes.GEMM):
        args, y = gemm_arguments(gemm), _result(gemm)
        if y is not None and _is_plain(args) and (kind := _kind(args)) and value(args.w).shape[0] % _ALIGNED == 0:
            if not nodes.reaches_output(y):
                groups[kind, args.dtype].append(gemm)
    for (_, dtype), (first, *others) in groups.items():
        members = [gemm_arguments(gemm) for gemm in (first, *others)]
        if not others or len({each.w_scale for each in members}) < len(members):
            continue
        whole = nodes.add_result(first, _joined(first, members, None, dtype), 0)
        widths = [value(each.w).shape[0] for each in members]
        parts = nodes.add_call(first, aten.split_with_sizes.default, whole, widths, value(whole).dim() - 1)
        for index, gemm in enumerate((first, *others)):
            nodes.results(gemm, 0)[0].replace_all_uses_with(nodes.add_result(first, parts, index))
        count += 1
    return count
