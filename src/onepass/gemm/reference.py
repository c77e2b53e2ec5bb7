"""The scaled GEMM in plain PyTorch."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.activation.reference import activate
from onepass.gemm import groups
from onepass.gemm.arguments import (
    GemmArgs,
    GemmResults,
    GroupedArgs,
    InputGradientArgs,
    LowRankArgs,
    PackedArgs,
    ReorderArgs,
    ReorderResults,
    allocate,
)
from onepass.gemm.problem import describe
from onepass.quant.constants import STRIP, Group
from onepass.quant.formats import format_or_none
from onepass.quant.packed.reference import values_of
from onepass.quant.reference import dequantize, measure_and_encode, spread

_EXACT_K = 1024  # float32 holds a sum of this many INT8 products exactly


def _operand(codes: Tensor, scale: Tensor | None, group: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A float32 matrix, and the column of scales that is still to be applied to it."""
    values = codes.float()
    if scale is not None and Group(*group).cols:
        values, scale = values * spread(scale, codes.shape, group), None
    column = values.new_ones(1, 1) if scale is None else scale.reshape(-1, 1)
    return values.reshape(math.prod(codes.shape[:-1]), codes.shape[-1]), column


def scaled_linear(args: GemmArgs) -> GemmResults:
    a, w = args.a, args.w
    problem = describe(a.dtype, args.a_group, w.dtype, args.w_group, args.activation, args.dtype, args.fast)
    (x, x_scale), (y, y_scale) = _operand(a, args.a_scale, args.a_group), _operand(w, args.w_scale, args.w_group)
    if problem.integer and not problem.blocked:
        parts = zip(x.split(_EXACT_K, 1), y.split(_EXACT_K, 1), strict=True)
        accumulators = functools.reduce(torch.add, ((p @ q.T).long() for p, q in parts))
    else:
        accumulators = x @ y.T
    shape = (*a.shape[:-1], len(w))
    if args.dtype == torch.int32:
        return GemmResults(accumulators.int().reshape(shape), None)
    return _epilogue((accumulators * (x_scale * y_scale.T)).reshape(shape), args)


def _epilogue(z: Tensor, args: GemmArgs | PackedArgs) -> GemmResults:
    if args.bias is not None:
        z = z + args.bias.float()
    if args.activation in GATED:
        z = activate(z[..., : len(args.w) // 2], GATED[args.activation]) * z[..., len(args.w) // 2 :]
    else:
        z = activate(z, args.activation)
    if args.gate is not None:
        z = z * args.gate.float()
    if args.residual is not None:
        z = z + args.residual.float()
    if format_or_none(args.dtype):
        return GemmResults(*measure_and_encode(z, args.dtype, STRIP))
    return GemmResults(z.to(args.dtype), None)


def low_rank_linear(args: LowRankArgs) -> Tensor:
    return scaled_linear(args.as_gemm(args.low.float() @ args.up.float().T)).out


def _copy(values: GemmResults, into: GemmResults) -> None:
    for result, value in zip(into, values, strict=True):
        if result is not None and value is not None:
            result.copy_(value)


def grouped_linear(args: GroupedArgs) -> GemmResults:
    results = allocate(args.gemm)
    groups.one_by_one(lambda group, made: _copy(scaled_linear(group), made), args.gemm, args.offsets, results)
    return results


def packed_linear(args: PackedArgs) -> GemmResults:
    def multiply(group: PackedArgs, made: GemmResults) -> None:
        _copy(_epilogue(group.a.float() @ values_of(group.packed).T, group), made)

    groups.each_packed(multiply, args, results := allocate(args))
    return results


def reorder(args: ReorderArgs) -> ReorderResults:
    return ReorderResults(args.a.index_select(-1, args.order))


def grouped_input_gradient(args: InputGradientArgs) -> Tensor:
    out = args.grad.new_empty((len(args.grad), args.packed.shape[-1]))
    groups.input_gradient(dequantize, lambda packed, dtype: values_of(packed).to(dtype), args, out)
    return out
