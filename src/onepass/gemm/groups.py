"""A grouped GEMM as one GEMM for each group, for the backends that can read the offsets."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from onepass.gemm.arguments import GemmArgs, GemmResults, InputGradientArgs, PackedArgs
from onepass.quant.constants import BLOCK, LEAST_SCALE, STRIP, Group
from onepass.quant.packed.arguments import Packed
from onepass.runtime import control


def checked_offsets(offsets: Tensor, M: int) -> list[int]:
    edges: list[int] = offsets.tolist()
    for i, (before, edge) in enumerate(pairwise([0, *edges])):
        if not before <= edge <= M:
            raise ValueError(f"offsets must never fall, and stay from 0 to the {M} rows of a, got {edge} at index {i}")
    return edges


def _spans(edges: list[int]) -> Iterator[tuple[int, slice]]:
    return ((group, slice(start, end)) for group, (start, end) in enumerate(pairwise(edges)) if start < end)


def in_strips(scale: Tensor, group: Sequence[int], rows: int) -> tuple[Tensor, Group]:
    """Square blocks as one scale for each of their rows."""
    if Group(*group).rows != BLOCK:
        return scale, Group(*group)
    control.note_kernel("copy", "blocks of scales lie across groups", {})
    return scale.repeat_interleave(BLOCK, 0)[:rows], STRIP


def apart(w: Tensor, scale: Tensor, group: Sequence[int]) -> tuple[Tensor, Group]:
    """The scales of a stack of matrices, with no block that two of them share."""
    E, N, _ = w.shape
    return in_strips(scale, group, E * N) if N % BLOCK else (scale, Group(*group))


def _of_each(w: Tensor, scale: Tensor, group: Sequence[int]) -> tuple[Tensor, Group]:
    """With the matrix as their first dimension."""
    scale, group = apart(w, scale, group)
    return scale.unflatten(0, (len(w), -1)) if group.cols else scale if group.rows else scale.expand(len(w)), group


def _cleared(offsets: Tensor, results: GemmResults) -> list[int]:
    """The offsets, once the rows in no group are zeros."""
    (out, out_scale), edges = results, checked_offsets(offsets, M := len(results.out))
    for outside in slice(0, edges[0]), slice(edges[-1], M):
        if outside.start < outside.stop:
            out[outside].zero_()
            if out_scale is not None:
                out_scale[outside].fill_(LEAST_SCALE)
    return edges


def each_packed(multiply: Callable[[PackedArgs, GemmResults], None], args: PackedArgs, results: GemmResults) -> None:
    """A GEMM that is not grouped is one."""
    if args.offsets is None:
        return multiply(args, results)
    gate = args.gate if args.gate is None else args.gate.expand(results.out.shape)
    for group, rows in _spans(_cleared(args.offsets, results)):
        weights = (each if each is None else each[group] for each in (*args.packed, args.bias))
        a, own_gate, residual, *made = (
            each if each is None else each[rows] for each in (args.a, gate, args.residual, *results)
        )
        multiply(
            PackedArgs._make([a, *weights, own_gate, residual, None, args.activation, args.dtype]),
            GemmResults._make(made),
        )


def one_by_one(
    multiply: Callable[[GemmArgs, GemmResults], None], args: GemmArgs, offsets: Tensor, results: GemmResults
) -> None:
    M, (out, out_scale), edges = len(args.a), results, _cleared(offsets, results)
    w_scales, w_group = _of_each(args.w, args.w_scale, args.w_group)
    a_scale, a_group = (None, args.a_group) if args.a_scale is None else in_strips(args.a_scale, args.a_group, M)
    gate = args.gate if args.gate is None else args.gate.expand(out.shape)
    args = args._replace(a_group=a_group, w_group=w_group)
    for group, rows in _spans(edges):
        a, own_scale, own_gate, residual, *made = (
            each if each is None or each.dim() == 0 else each[rows]
            for each in (args.a, a_scale, gate, args.residual, out, out_scale)
        )
        weights = args.w[group], w_scales[group], None if args.bias is None else args.bias[group]
        multiply(args.with_tensors([a, own_scale, *weights, own_gate, residual]), GemmResults._make(made))


def input_gradient(
    dequantize: Callable[[Tensor, Tensor, torch.dtype, Group, int], Tensor],
    unpack: Callable[[Packed, torch.dtype], Tensor],
    args: InputGradientArgs,
    out: Tensor,
) -> None:
    """One group's weights are in floats at a time."""
    if not (packed := args.packed.format.group):
        scales, w_group = _of_each(args.w, args.w_scale, args.w_group)
    out.zero_()
    for group, rows in _spans(checked_offsets(args.offsets, len(out))):
        if packed:
            values = unpack(Packed._make(each if each is None else each[group] for each in args.packed), out.dtype)
        else:
            values = dequantize(args.w[group], scales[group], out.dtype, w_group, args.rotation)
        torch.mm(args.grad.detach()[rows], values, out=out[rows])
