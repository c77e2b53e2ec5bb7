"""The scaled GEMM in plain PyTorch."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.activation.reference import activate
from onepass.gemm.arguments import GemmArgs, GemmResults, LowRankArgs
from onepass.gemm.problem import describe
from onepass.quant.constants import STRIP, Group
from onepass.quant.reference import measure_and_encode, spread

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
    z = (accumulators * (x_scale * y_scale.T)).reshape(shape)
    if args.bias is not None:
        z = z + args.bias.float()
    if args.activation in GATED:
        z = activate(z[..., : len(w) // 2], problem.activation) * z[..., len(w) // 2 :]
    else:
        z = activate(z, problem.activation)
    if args.gate is not None:
        z = z * args.gate.float()
    if args.residual is not None:
        z = z + args.residual.float()
    return (
        GemmResults(*measure_and_encode(z, args.dtype, STRIP)) if problem.out else GemmResults(z.to(args.dtype), None)
    )


def low_rank_linear(args: LowRankArgs) -> Tensor:
    return scaled_linear(args.as_gemm(args.low.float() @ args.up.float().T)).out
