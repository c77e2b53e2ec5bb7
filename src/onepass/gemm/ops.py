"""The public product: checks and registration."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.activation.constants import GATED, PLAIN
from onepass.gemm.constants import MAX_CODES, MAX_INT32_TERMS, MAX_SIZE
from onepass.quant.constants import STRIP, STRIP_PER, TENSOR, scale_shape
from onepass.quant.formats import CODE_TYPES
from onepass.quant.quantized import Quantized, checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache
from onepass.runtime.operator import Operator, define_alias

_ACTIVATIONS = (None, *PLAIN, *GATED)
_OUT_TYPES = (*checks.FLOATS, torch.int32)


def _result_shape(a: Tensor, w: Tensor, activation: str | None) -> tuple[int, ...]:
    return *a.shape[:-1], w.shape[0] // 2 if activation in GATED else w.shape[0]


def _allocate(
    a: Tensor, a_scale: Tensor | None, w: Tensor, w_scale: Tensor, bias: Tensor | None, gate: Tensor | None,
    residual: Tensor | None, a_group: Sequence[int], w_group: Sequence[int], activation: str | None, dtype: torch.dtype,
    fast: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    shape = _result_shape(a, w, activation)
    scale = w_scale.new_empty(scale_shape(shape, STRIP)) if dtype in CODE_TYPES else None
    return a.new_empty(shape, dtype=dtype), scale


_product = Operator(
    "scaled_linear.v2(Tensor a, Tensor? a_scale, Tensor w, Tensor w_scale, Tensor? bias, Tensor? gate,"
    " Tensor? residual, int[2] a_group, int[2] w_group, str? activation, ScalarType dtype, bool fast)"
    " -> (Tensor, Tensor?)",
    "onepass.gemm",
    _allocate,
)
define_alias(
    "scaled_linear(Tensor a, Tensor? a_scale, int[2] a_group, Tensor w, Tensor w_scale, int[2] w_group, Tensor? bias,"
    " str? activation, Tensor? gate, Tensor? residual, ScalarType dtype, bool fast) -> (Tensor, Tensor?)",
    lambda *args: _product.overload(*(args[i] for i in (0, 1, 3, 4, 6, 8, 9, 2, 5, 7, 10, 11))),
)
_low_rank_linear = Operator(
    "low_rank_linear(Tensor a, Tensor? a_scale, Tensor w, Tensor w_scale, int[2] a_group, int[2] w_group, Tensor? bias,"
    " Tensor low, Tensor up) -> Tensor",
    "onepass.gemm",
    lambda a, *rest: rest[-2].new_empty((*a.shape[:-1], len(rest[-1]))),
)


def _check_operands(a: Tensor, w: Tensor) -> None:
    if w.dim() != 2:
        raise checks.ShapeError(f"w must have shape (N, K), got {tuple(w.shape)}")
    if a.dim() == 0 or a.shape[-1] != w.shape[1]:
        raise checks.ShapeError(f"a must have shape (..., {w.shape[1]}), to match the K of w, got {tuple(a.shape)}")
    checks.same_device("w", w, "a", a)
    if a.dtype in CODE_TYPES and (a.dtype == torch.int8) != (w.dtype == torch.int8):
        raise checks.DtypeError(f"a and w must both be INT8 or both be FP8, got {a.dtype} and {w.dtype}")
    for name, size in ("M", math.prod(a.shape[:-1])), ("N", w.shape[0]), ("K", w.shape[1]):
        if size > MAX_SIZE:
            raise checks.ShapeError(f"{name} must be at most {MAX_SIZE}, got {size}")
    for name, operand in ("a", a), ("w", w):
        if operand.numel() > MAX_CODES:
            raise checks.ShapeError(f"{name} must hold at most {MAX_CODES} values, got {operand.numel()}")


def _operands(a: Quantized | Tensor, w: Quantized) -> tuple[Any, ...]:
    """The codes and scales of the two, and then their groups."""
    w_group = checked_group("w", w)
    if isinstance(a, Quantized):
        codes, a_scale, a_group, rotation = a.codes, a.scale, checked_group("a", a), a.rotation
    elif isinstance(a, Tensor) and a.dtype not in (torch.bfloat16, torch.float16):
        raise checks.DtypeError(f"a must be a Quantized or a bfloat16 or float16 tensor, got a {a.dtype} tensor")
    else:
        checks.tensor("a", a)
        codes, a_scale, a_group, rotation = a, None, TENSOR, None
    _check_operands(codes, w.codes)
    if rotation != w.rotation:
        raise ValueError(f"a must have the rotation of w, {w.rotation}, got {rotation}")
    return codes, a_scale, w.codes, w.scale, a_group, w_group


def _check_gate(gate: Tensor, shape: tuple[int, ...], a: Tensor) -> None:
    checks.tensor("gate", gate)
    checks.same_device("gate", gate, "a", a)
    fits = 1 <= gate.dim() <= len(shape) and gate.shape[-1] == shape[-1]
    if not (fits and all(have in (1, need) for have, need in zip(gate.shape, shape[-gate.dim() :], strict=True))):
        raise checks.ShapeError(f"gate must end in {shape[-1]} and broadcast to {shape}, got {tuple(gate.shape)}")


def _check_raw_sums(a: Tensor, blocked: bool, extras: dict[str, object]) -> None:
    if a.dtype != torch.int8:
        raise checks.DtypeError(f"out_dtype=torch.int32 needs INT8 operands, got {a.dtype}")
    if blocked:
        raise ValueError("out_dtype=torch.int32 needs scales per tensor or per row, got scales in blocks")
    for name, value in extras.items():
        if value is not None:
            raise ValueError(f"{name} must be None with out_dtype=torch.int32, which gives the raw sums")
    if a.shape[-1] > MAX_INT32_TERMS:
        raise ValueError(f"out_dtype=torch.int32 needs K <= {MAX_INT32_TERMS} or it could overflow, got {a.shape[-1]}")


def _settle(
    codes: Tensor, a_scale: Any, w_codes: Tensor, w_scale: Tensor, bias: Tensor | None, gate: Tensor | None,
    residual: Tensor | None, kind: Any, w_per: Any, w_rotation: int | None, activation: str | None,
    out_dtype: torch.dtype, quantize_to: torch.dtype | None, accumulate: str,
) -> tuple[Any, ...]:  # fmt: skip
    """`kind` is the `per` and `rotation` of `a`, or None for a plain tensor."""
    a = codes if kind is None else unchecked(codes, a_scale, kind[0], out_dtype, kind[1])
    w = unchecked(w_codes, w_scale, w_per, out_dtype, w_rotation)
    a_group, w_group = _operands(a, w)[4:]
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {_ACTIVATIONS}, got {activation!r}")
    if activation in GATED and w.shape[0] % 2:
        raise checks.ShapeError(f"w must have an even number of rows for {activation}, got {w.shape[0]}")
    if accumulate not in ("precise", "fast"):
        raise ValueError(f'accumulate must be "precise" or "fast", got {accumulate!r}')
    if bias is not None:
        checks.companion("bias", bias, checks.FLOATS, (w.shape[0],), "a", codes)
    if gate is not None:
        _check_gate(gate, _result_shape(codes, w.codes, activation), codes)
    if residual is not None:
        checks.companion("residual", residual, checks.FLOATS, _result_shape(codes, w.codes, activation), "a", codes)
    checks.dtype("out_dtype", out_dtype, _OUT_TYPES)
    if out_dtype == torch.int32:
        extras = dict(bias=bias, activation=activation, gate=gate, residual=residual, quantize_to=quantize_to)
        _check_raw_sums(codes, bool(a_group[1] or w_group[1]), dict(extras))
    if quantize_to is not None:
        checks.dtype("quantize_to", quantize_to, CODE_TYPES)
    settings = a_group, w_group, activation, quantize_to or out_dtype, accumulate == "fast"
    return codes, a_scale, w_codes, w_scale, bias, gate, residual, *settings


_call = CallCache(_product, _settle).call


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
    `out_dtype` defaults to `a.dtype`; torch.int32 gives INT8's raw sums. `quantize_to` gives a Quantized with (1, 128)
    blocks. `accumulate="fast"` lets FP8 sums stay in the matrix unit's short accumulator, where it has one.
    """
    if not isinstance(w, Quantized) or not isinstance(a, (Quantized, Tensor)):
        _operands(a, w)  # which says what is wrong
    codes, a_scale, kind = (a.codes, a.scale, (a.per, a.rotation)) if isinstance(a, Quantized) else (a, None, None)
    out_dtype = a.dtype if out_dtype is None else out_dtype
    result, scale = _call(
        (codes, a_scale, w.codes, w.scale, bias, gate, residual),
        (kind, w.per, w.rotation, activation, out_dtype, quantize_to, accumulate),
    )
    return result if quantize_to is None else unchecked(result, scale, STRIP_PER, out_dtype)


def with_low_rank(a: Quantized | Tensor, w: Quantized, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
    """`a @ w.T + bias + low @ up.T`, in the dtype of `low`. Not differentiable."""
    operands = _operands(a, w)
    checks.companion("low", low, checks.FLOATS, (*a.shape[:-1], low.shape[-1]), "a", operands[0])
    checks.companion("up", up, (low.dtype,), (w.shape[0], low.shape[-1]), "a", operands[0])
    if bias is not None:
        checks.companion("bias", bias, checks.FLOATS, (w.shape[0],), "a", operands[0])
    return _low_rank_linear(*operands, bias, low, up)
