"""The public GEMM: checks and registration."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from onepass.gemm.arguments import GemmArgs, LowRankArgs, allocate, output_shape
from onepass.gemm.constants import MAX_INT32_K
from onepass.gemm.packed import packed_linear
from onepass.gemm.validate import check_accumulate, check_epilogue, check_sizes
from onepass.quant.constants import STRIP_PER, TENSOR, Group, Per
from onepass.quant.formats import Format, format_or_none, is_packed
from onepass.quant.ops import recoded
from onepass.quant.quantized import Quantized, checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache
from onepass.runtime.operator import Operator, define_alias

_OUT_TYPES = (*checks.FLOATS, torch.int32)

gemm = Operator(
    "scaled_linear.v2(Tensor a, Tensor? a_scale, Tensor w, Tensor w_scale, Tensor? bias, Tensor? gate,"
    " Tensor? residual, int[2] a_group, int[2] w_group, str? activation, ScalarType dtype, bool fast)"
    " -> (Tensor, Tensor?)",
    "onepass.gemm",
    allocate,
    arguments=GemmArgs,
    cached=True,
)
_low_rank_gemm = Operator(
    "low_rank_linear(Tensor a, Tensor? a_scale, Tensor w, Tensor w_scale, int[2] a_group, int[2] w_group, Tensor? bias,"
    " Tensor low, Tensor up) -> Tensor",
    "onepass.gemm",
    lambda args: args.low.new_empty(output_shape(args.a, args.w, None)),
    arguments=LowRankArgs,
)


def _exported_scaled_linear(
    a: Tensor,
    a_scale: Tensor | None,
    a_group: Sequence[int],
    w: Tensor,
    w_scale: Tensor,
    w_group: Sequence[int],
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> tuple[Tensor, Tensor | None]:
    return gemm.overload(a, a_scale, w, w_scale, bias, gate, residual, a_group, w_group, activation, dtype, fast)


define_alias(
    "scaled_linear(Tensor a, Tensor? a_scale, int[2] a_group, Tensor w, Tensor w_scale, int[2] w_group, Tensor? bias,"
    " str? activation, Tensor? gate, Tensor? residual, ScalarType dtype, bool fast) -> (Tensor, Tensor?)",
    _exported_scaled_linear,
)


class _Operands(NamedTuple):
    a: Tensor
    a_scale: Tensor | None
    w: Tensor
    w_scale: Tensor
    a_group: Group
    w_group: Group


def check_operands(a: Quantized | Tensor, w: Quantized, grouped: bool = False) -> _Operands:
    w_group = checked_group("w", w)
    if isinstance(a, Quantized):
        values, a_scale, a_group, rotation = a.codes, a.scale, checked_group("a", a), a.rotation
    elif isinstance(a, Tensor) and a.dtype not in (torch.bfloat16, torch.float16):
        raise checks.DtypeError(f"a must be a Quantized or a bfloat16 or float16 tensor, got a {a.dtype} tensor")
    else:
        checks.tensor("a", a)
        values, a_scale, a_group, rotation = a, None, TENSOR, None
    check_sizes(a, w, grouped)
    if isinstance(a, Quantized) and a.format.group:
        raise checks.DtypeError(f"a must be in 8 or 16 bits, got {a.format.label}, which is for weights: dequantize it")
    if isinstance(a, Quantized) and a.format.family != w.format.family:
        raise checks.DtypeError(f"a and w must both be INT8 or both be FP8, got {values.dtype} and {w.codes.dtype}")
    if rotation != w.rotation:
        raise ValueError(f"a must have the rotation of w, {w.rotation}, got {rotation}")
    return _Operands(values, a_scale, w.codes, w.scale, a_group, w_group)


def _check_raw_sums(operands: _Operands, extras: dict[str, object]) -> None:
    codes: Format | None = format_or_none(operands.a.dtype)
    if codes is None or not codes.integer:
        raise checks.DtypeError(f"out_dtype=torch.int32 needs INT8 operands, got {operands.a.dtype}")
    if operands.a_group.cols or operands.w_group.cols:
        raise ValueError("out_dtype=torch.int32 needs scales per tensor or per row, got scales in blocks")
    for name, value in extras.items():
        if value is not None:
            raise ValueError(f"{name} must be None with out_dtype=torch.int32, which gives the raw sums")
    if (K := operands.a.shape[-1]) > MAX_INT32_K:
        raise ValueError(f"out_dtype=torch.int32 needs K <= {MAX_INT32_K} or it could overflow, got {K}")


def validate(
    a: Tensor,
    a_scale: Any,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    a_scaling: tuple[Per, int | None] | None,
    w_per: Per,
    w_rotation: int | None,
    activation: str | None,
    out_dtype: torch.dtype,
    quantize_to: torch.dtype | None,
    accumulate: str,
    grouped: bool = False,
) -> GemmArgs:
    """`a_scaling` is the `per` and `rotation` of a Quantized, or None for a plain tensor."""
    left: Quantized | Tensor = a
    if a_scaling is not None:
        a_per, a_rotation = a_scaling
        left = unchecked(a, a_scale, a_per, out_dtype, a_rotation)
    operands = check_operands(left, unchecked(w, w_scale, w_per, out_dtype, w_rotation), grouped)
    check_epilogue(a, w, bias, gate, residual, activation, quantize_to)
    check_accumulate(accumulate)
    checks.dtype("out_dtype", out_dtype, _OUT_TYPES)
    if out_dtype == torch.int32:
        extras = dict(bias=bias, activation=activation, gate=gate, residual=residual, quantize_to=quantize_to)
        _check_raw_sums(operands, dict(extras))
    groups, dtype = (operands.a_group, operands.w_group), quantize_to or out_dtype
    return GemmArgs(a, a_scale, w, w_scale, bias, gate, residual, *groups, activation, dtype, accumulate == "fast")


_call = CallCache(gemm, validate).call


def like_input(w: Quantized, a: Quantized, grouped: bool = False) -> Quantized:
    """A packed `w` in the 8-bit format of `a`, for one call."""
    checked_group("w", w)
    checked_group("a", a)
    check_sizes(a, w, grouped)
    if a.format.group:
        check_operands(a, w, grouped)  # which says what is wrong
    return recoded(w, a.format.input_format.storage, a.rotation)


def scaled_linear(
    a: Quantized | Tensor,
    w: Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quantize_to: torch.dtype | None = None,
    accumulate: str = "precise",
) -> Tensor | Quantized:
    """`residual + activation(a @ w.T + bias) * gate` for `a` (..., K) and `w` (N, K). Not differentiable.

    `a` is Quantized, or a 16-bit tensor. "geglu" and "swiglu" read `w` as gate rows, then up rows, and halve N.
    `out_dtype` defaults to `a.dtype`; torch.int32 gives INT8's accumulators. `quantize_to` gives a Quantized with
    (1, 128) blocks. `accumulate="fast"` lets FP8 stay in the tensor cores' short accumulator, where they have one.
    Beside an 8-bit `a`, a `w` in a packed format is first rounded to 8 bits by row.
    """
    if not isinstance(w, Quantized) or not isinstance(a, (Quantized, Tensor)):
        check_operands(a, w)  # which says what is wrong
    if is_packed(w.codes, w.scale):
        if not isinstance(a, Quantized):
            extras, dtype = (bias, gate, residual, None), a.dtype if out_dtype is None else out_dtype
            return packed_linear(a, w, extras, activation, dtype, quantize_to, accumulate, False)
        w = like_input(w, a)
    values, a_scale, scaling = (a.codes, a.scale, (a.per, a.rotation)) if isinstance(a, Quantized) else (a, None, None)
    out_dtype = a.dtype if out_dtype is None else out_dtype
    out, out_scale = _call(
        (values, a_scale, w.codes, w.scale, bias, gate, residual),
        (scaling, w.per, w.rotation, activation, out_dtype, quantize_to, accumulate),
    )
    return out if quantize_to is None else unchecked(out, out_scale, STRIP_PER, out_dtype)


def with_low_rank(a: Quantized | Tensor, w: Quantized, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
    """`a @ w.T + bias + low @ up.T`, in the dtype of `low`. Not differentiable."""
    if is_packed(w.codes, w.scale):
        return cast(Tensor, scaled_linear(a, w, bias, residual=low.detach() @ up.detach().T, out_dtype=low.dtype))
    operands = check_operands(a, w)
    checks.companion("low", low, checks.FLOATS, (*a.shape[:-1], low.shape[-1]), "a", operands.a)
    checks.companion("up", up, (low.dtype,), (w.shape[0], low.shape[-1]), "a", operands.a)
    if bias is not None:
        checks.companion("bias", bias, checks.FLOATS, (w.shape[0],), "a", operands.a)
    return _low_rank_gemm(*operands, bias, low, up)
