"""The public conversions: checks and registration."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.quant.arguments import QuantizeArgs, QuantizeResults
from onepass.quant.constants import Per, check_rotation, checked_per, group_of, scale_shape
from onepass.quant.formats import CODE_TYPES, INT4, INT4_SCALES, NVFP4, PACKED, Format, format_of
from onepass.quant.packed.ops import global_scale_for, pack, recode, unpack
from onepass.quant.quantized import Quantized, assembled, check_packed_shape, checked_group, packed_group, unchecked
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


def packed_format(name: str) -> Format:
    if name not in PACKED:
        known = f"{', '.join(map(str, CODE_TYPES))}, or one of {list(PACKED)}"
        raise checks.DtypeError(f"dtype must be {known}, got {name!r}")
    return PACKED[name]


def _quantize_packed(
    input: Tensor, format: Format, per: Per | None, zero_point: bool | None, **unused: object
) -> Quantized:
    checks.tensor("input", input)
    check_packed_shape("input", input.shape, format)
    for name, value in unused.items():
        if value is not None:
            raise ValueError(f"{name} must be None for {format.label}, got {checks.shown(value)}")
    if not any(zero_point is each for each in (None, False, format is INT4)):
        raise ValueError(f'zero_point must be None, False, or for "int4" True, got {zero_point!r}')
    size = format.group if per is None else packed_group("per", per, format)
    scale_dtype = input.dtype if format is INT4 and input.dtype in INT4_SCALES else format.scale_dtype
    return _packed(input, format, scale_dtype, size, format is INT4 and zero_point is not False)


def _packed(input: Tensor, format: Format, scale_dtype: torch.dtype, size: int, zero_point: bool) -> Quantized:
    outer = global_scale_for(input) if format is NVFP4 else None
    codes, scale, zero = pack(input, outer, format.storage, scale_dtype, size, zero_point, False)
    return assembled(
        {"codes": codes, "scale": scale, "zero_point": zero, "global_scale": outer}, (1, size), input.dtype
    )


def quantize_like(input: Tensor, like: Quantized) -> Quantized:
    """Under new scales, in the format of `like` and with its settings."""
    if not like.format.group:
        return quantize(input, like.format.storage, like.per, rotation=like.rotation)
    input = input if like.order is None else input.index_select(-1, like.order.to(input.device))
    made = _packed(input, like.format, like.scale.dtype, int(like.per[1]), like.zero_point is not None)
    return made._with(like._tensors() | made._tensors())


def recoded(q: Quantized, dtype: torch.dtype, rotation: int | None) -> Quantized:
    """A packed `q` as 8-bit codes with a scale for each row."""
    if q.order is not None:
        return quantize(values_of(q, torch.float32), dtype, rotation=rotation)
    codes, scale = recode(*q._packed(), dtype, rotation or 1)
    return unchecked(codes, scale, "row", q.dtype, rotation)


def values_of(q: Quantized, dtype: torch.dtype) -> Tensor:
    """`dequantize` without its checks, which Dynamo forbids a backward to make."""
    if not q.format.group:
        return _dequantize(q.codes, q.scale, dtype, group_of(q.per), q.rotation or 1)
    values = unpack(*q._packed(), dtype, 1)
    return values if q.order is None else values.index_select(-1, q.order.argsort())


def quantize(
    input: Tensor,
    dtype: torch.dtype | str = torch.float8_e4m3fn,
    per: Per | None = None,
    scale: Tensor | float | None = None,
    *,
    rotation: int | None = None,
    zero_point: bool | None = None,
) -> Quantized:
    """Round `input / scale` to the nearest code of `dtype`, saturating. Not differentiable.

    With no `scale`, each group's largest magnitude maps to the largest code. A given one is a float32 tensor of the
    shape that `per` implies, or one positive number for every group. A `rotation` of 4, 16, 64 or 256 first spreads
    each outlier over that many neighbours, by a Hadamard matrix; two operands with the same one keep their product.

    `per` is "row" by default. The packed formats, "int4", "nvfp4", "mxfp4" and "mxfp8", have groups of their own and
    measure their scales. INT4 has groups of (1, 128), (1, 64) or (1, 32), and zero points unless `zero_point=False`.
    """
    if isinstance(dtype, str):
        return _quantize_packed(input, packed_format(dtype), per, zero_point, scale=scale, rotation=rotation)
    if zero_point:
        raise ValueError(f'zero_point must be None or False unless dtype is "int4", got {zero_point!r}')
    per = "row" if per is None else per if isinstance(per, str) else checked_per(per)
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
    checked_group("q", q)
    dtype = q.dtype if dtype is None else dtype
    checks.dtype("dtype", dtype, checks.FLOATS)
    return values_of(q, dtype)
