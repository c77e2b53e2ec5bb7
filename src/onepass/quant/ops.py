"""The public conversions: checks and registration."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.quant.constants import CODE_TYPES, Per, group_of, scale_shape
from onepass.quant.quantized import Quantized, checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.layout import dense_like
from onepass.runtime.operator import Operator

_FLOAT32 = torch.finfo(torch.float32)


def _allocate_measured(input: Tensor, dtype: torch.dtype, group: Sequence[int]) -> tuple[Tensor, Tensor]:
    return dense_like(input, dtype), input.new_empty(scale_shape(input.shape, group), dtype=torch.float32)


def _allocate_converted(values: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int]) -> Tensor:
    return dense_like(values, dtype)


_quantize = Operator(
    "quantize(Tensor input, ScalarType dtype, int[2] group) -> (Tensor, Tensor)", "onepass.quant", _allocate_measured
)
_encode = Operator(
    "encode(Tensor input, Tensor scale, ScalarType dtype, int[2] group) -> Tensor", "onepass.quant", _allocate_converted
)
_dequantize = Operator(
    "dequantize(Tensor codes, Tensor scale, ScalarType dtype, int[2] group) -> Tensor",
    "onepass.quant",
    _allocate_converted,
)


def quantize(
    input: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, per: Per = "row", scale: Tensor | float | None = None
) -> Quantized:
    """Round `input / scale` to the nearest code of `dtype`, saturating. Not differentiable.

    With no `scale`, each group's largest magnitude maps to the largest code. A given one is a float32 tensor of the
    shape that `per` implies, or one positive number for every group.
    """
    checks.tensor("input", input)
    checks.dtype("dtype", dtype, CODE_TYPES)
    group = group_of(per)
    per, shape = per if isinstance(per, str) else group, scale_shape(input.shape, group)
    if scale is None:
        codes, measured = _quantize(input, dtype, group)
        return unchecked(codes, measured, per, input.dtype)
    if isinstance(scale, Tensor):
        checks.companion("scale", scale, (torch.float32,), shape, "input", input)
        scale = scale.detach() if scale.requires_grad else scale
    elif _FLOAT32.tiny <= checks.non_negative("scale", scale) <= _FLOAT32.max:
        scale = input.new_full(shape, scale, dtype=torch.float32)
    else:
        raise ValueError(f"scale must be a positive number in float32's normal range, got {scale}")
    return unchecked(_encode(input, scale, dtype, group), scale, per, input.dtype)


def dequantize(q: Quantized, dtype: torch.dtype | None = None) -> Tensor:
    """`q.codes * q.scale` as `dtype`, which defaults to `q.dtype`. Not differentiable."""
    group = checked_group("q", q)
    dtype = q.dtype if dtype is None else dtype
    checks.dtype("dtype", dtype, checks.FLOATS)
    return _dequantize(q.codes, q.scale, dtype, group)
