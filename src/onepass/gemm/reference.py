"""The scaled product in plain PyTorch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.activation.reference import activate
from onepass.quant.constants import STRIP
from onepass.quant.formats import CODE_TYPES
from onepass.quant.reference import quantize, spread


def _operand(codes: Tensor, scale: Tensor | None, group: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A float32 matrix, and the column of scales that is still to be applied to it."""
    values = codes.float()
    if scale is not None and group[1]:
        values, scale = values * spread(scale, codes.shape, group), None
    column = values.new_ones(1, 1) if scale is None else scale.reshape(-1, 1)
    return values.reshape(math.prod(codes.shape[:-1]), codes.shape[-1]), column


def scaled_linear(
    a: Tensor, a_scale: Tensor | None, w: Tensor, w_scale: Tensor, bias: Tensor | None, gate: Tensor | None,
    residual: Tensor | None, a_group: Sequence[int], w_group: Sequence[int], activation: str | None, dtype: torch.dtype,
    fast: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    (x, x_scale), (y, y_scale) = _operand(a, a_scale, a_group), _operand(w, w_scale, w_group)
    if a.dtype == torch.int8 and not (a_group[1] or w_group[1]):  # float32 holds a sum of 1024 products exactly
        parts = zip(x.split(1024, 1), y.split(1024, 1), strict=True)
        sums = functools.reduce(torch.add, ((p @ q.T).long() for p, q in parts))
    else:
        sums = x @ y.T
    shape = (*a.shape[:-1], len(w))
    if dtype == torch.int32:
        return sums.int().reshape(shape), None
    z = (sums * (x_scale * y_scale.T)).reshape(shape)
    if bias is not None:
        z = z + bias.float()
    if activation in GATED:
        z = activate(z[..., : len(w) // 2], GATED[activation]) * z[..., len(w) // 2 :]
    else:
        z = activate(z, activation)
    if gate is not None:
        z = z * gate.float()
    if residual is not None:
        z = z + residual.float()
    return quantize(z, dtype, STRIP) if dtype in CODE_TYPES else (z.to(dtype), None)


def low_rank_linear(*args: Any) -> Tensor:
    a, a_scale, w, w_scale, a_group, w_group, bias, low, up = args
    update = low.float() @ up.float().T
    return scaled_linear(a, a_scale, w, w_scale, bias, None, update, a_group, w_group, None, low.dtype, False)[0]
