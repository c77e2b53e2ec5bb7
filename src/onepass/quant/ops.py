"""The public conversions: checks and registration."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.quant.arguments import QuantizeArgs, QuantizeResults
from onepass.quant.constants import Per, check_rotation, checked_per, group_of, scale_shape
from onepass.quant.formats import CODE_TYPES, format_of
from onepass.quant.quantized import Quantized, checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache
from onepass.runtime.layout import dense_like
from onepass.runtime.operator import Operator, define_alias

_FLOAT32 = torch.finfo(torch.float32)


def _allocate_measured(args: QuantizeArgs) -> QuantizeResults:
    scale = args.input.new_empty(scale_shape(args.input.shape, args.group), dtype=format_of(args.dtype).scale_dtype)
    return QuantizeResults(dense_like(args.input, args.dtype), scale)


def _allocate_converted(values: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], *_: int) -> Tensor:
    return dense_like(values, dtype)


# A rotation of 1 is none.
measure_and_encode = Operator(
    "quantize.v2(Tensor input, ScalarType dtype, int[2] group, int rotation) -> (Tensor, Tensor)",
    "onepass.quant",
    _allocate_measured,
    arguments=QuantizeArgs,
    cached=True,
)
_encode = Operator(
    "encode.v2(Tensor input, Tensor scale, ScalarType dtype, int[2] group, int rotation) -> Tensor",
    "onepass.quant",
    _allocate_converted,
)
_dequantize = Operator(
    "dequantize.v2(Tensor codes, Tensor scale, ScalarType dtype, int[2] group, int rotation) -> Tensor",
    "onepass.quant",
    _allocate_converted,
)
for _schema, _operator in {
    "quantize(Tensor input, ScalarType dtype, int[2] group) -> (Tensor, Tensor)": measure_and_encode,
    "encode(Tensor input, Tensor scale, ScalarType dtype, int[2] group) -> Tensor": _encode,
    "dequantize(Tensor codes, Tensor scale, ScalarType dtype, int[2] group) -> Tensor": _dequantize,
}.items():
    define_alias(_schema, lambda *args, operator=_operator: operator.overload(*args, 1))


def _validate(input: Tensor, dtype: torch.dtype, per: Per, rotation: int | None) -> QuantizeArgs:
    checks.tensor("input", input)
    checks.dtype("dtype", dtype, CODE_TYPES)
    group = group_of(per)
    scale_shape(input.shape, group)  # which a single number may not have
    check_rotation("rotation", rotation, input.shape, group)
    return QuantizeArgs(input, dtype, group, rotation or 1)


_measure = CallCache(measure_and_encode, _validate).call


def quantize(
    input: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    per: Per = "row",
    scale: Tensor | float | None = None,
    *,
    rotation: int | None = None,
) -> Quantized:
    """Round `input / scale` to the nearest code of `dtype`, saturating. Not differentiable.

    With no `scale`, each group's largest magnitude maps to the largest code. A given one is a float32 tensor of the
    shape that `per` implies, or one positive number for every group. A `rotation` of 4, 16, 64 or 256 first spreads
    each outlier over that many neighbours, by a Hadamard matrix; two operands with the same one keep their product.
    """
    per = per if isinstance(per, str) else checked_per(per)
    if scale is None:
        codes, measured = _measure((input,), (dtype, per, rotation))
        return unchecked(codes, measured, per, input.dtype, rotation)
    group = _validate(input, dtype, per, rotation).group
    shape = scale_shape(input.shape, group)
    if isinstance(scale, Tensor):
        checks.companion("scale", scale, (torch.float32,), shape, "input", input)
        scale = scale.detach() if scale.requires_grad else scale
    elif _FLOAT32.tiny <= checks.non_negative("scale", scale) <= _FLOAT32.max:
        scale = input.new_full(shape, scale, dtype=torch.float32)
    else:
        raise ValueError(f"scale must be a positive number in float32's normal range, got {scale}")
    return unchecked(_encode(input, scale, dtype, group, rotation or 1), scale, per, input.dtype, rotation)


def dequantize(q: Quantized, dtype: torch.dtype | None = None) -> Tensor:
    """`q.codes * q.scale` as `dtype`, which defaults to `q.dtype`, and rotated back. Not differentiable."""
    group = checked_group("q", q)
    dtype = q.dtype if dtype is None else dtype
    checks.dtype("dtype", dtype, checks.FLOATS)
    return _dequantize(q.codes, q.scale, dtype, group, q.rotation or 1)
