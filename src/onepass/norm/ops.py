"""The public norms. Each takes `quantize_to`, a code type, and then gives a `Quantized` with row scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.norm import operators, validate
from onepass.quant.quantized import unchecked
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache

_norm = CallCache(operators.norm, validate.for_norm).call
_modulated = CallCache(operators.norm, validate.for_modulated).call


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    quantize_to: torch.dtype | None = None,
) -> Any:
    """`(input - mean) * rsqrt(var + eps) * weight + bias` over the last dimensions, as `F.layer_norm` takes them.

    `weight` and `bias` have the dtype of `input`, or float32 beside 16-bit input. Under GPU autocast the result is
    float32, as PyTorch's is.
    """
    shape = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    out, _, _, scales = _norm((input, weight, bias, None, None), (shape, True, 0.0, eps, quantize_to))
    return out if scales is None else unchecked(out, scales, "row", input.dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    quantize_to: torch.dtype | None = None,
) -> Any:
    """`input * rsqrt(mean(input²) + eps) * (weight + weight_offset)`, as `F.rms_norm` takes them.

    `eps` defaults to the epsilon of the compute type: float32's, or float64's for float64.
    """
    shape = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    out, _, _, scales = _norm((input, weight, None, None, None), (shape, False, weight_offset, eps, quantize_to))
    return out if scales is None else unchecked(out, scales, "row", input.dtype)


def _added(tensors: tuple[Any, ...], normalized_shape: Any, *options: Any) -> tuple[Any, Tensor]:
    input, _, _, residual, _ = tensors
    if residual is None:
        checks.tensor("residual", None)
    shape = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    out, total, _, scale = _norm(tensors, (shape, *options))
    return out if scale is None else unchecked(out, scale, "row", input.dtype), total


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    gate: Tensor | None = None,
    quantize_to: torch.dtype | None = None,
) -> tuple[Any, Tensor]:
    """`(layer_norm(total), total)`, where `total` is `residual + input * gate`, rounded to the dtype of `residual`.

    `residual` may be float32 beside 16-bit input; the norm still has the dtype of `input`. For input (B, T, N), `gate`
    is (N,), (B, N), (B, 1, N) or (B, T, N).
    """
    return _added((input, weight, bias, residual, gate), normalized_shape, True, 0.0, eps, quantize_to)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate: Tensor | None = None,
    weight_offset: float = 0.0,
    quantize_to: torch.dtype | None = None,
) -> tuple[Any, Tensor]:
    """`(rms_norm(total), total)`, with `total` as in `add_layer_norm`."""
    return _added((input, weight, None, residual, gate), normalized_shape, False, weight_offset, eps, quantize_to)


def ada_layer_norm(
    input: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6, *, quantize_to: torch.dtype | None = None
) -> Any:
    """`layer_norm(input) * (1 + scale) + shift` over the last dimension.

    For input (B, T, N), `scale` and `shift` are each (B, N) or (B, 1, N), per sample, or (B, T, N), per token.
    """
    out, _, _, scales = _modulated((input, scale, shift, None, None), (eps, quantize_to))
    return out if scales is None else unchecked(out, scales, "row", input.dtype)
