"""Checking the arguments of the public norms, and turning them into the operator's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.norm.constants import MAX_WIDTH
from onepass.quant.formats import CODE_TYPES
from onepass.runtime import checks
from onepass.runtime.layout import compute_type
from onepass.runtime.operator import wants_grad

# Where PyTorch's autocast runs LayerNorm, and RMSNorm, in float32. That differs between its releases.
_AUTOCAST = {
    centre: tuple(
        key.lower()
        for key in ("CPU", "CUDA", "MPS", "XPU")
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{key}")
    )
    for centre, name in ((True, "layer_norm"), (False, "rms_norm"))
}


def _trailing_shape(input: Tensor, normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(normalized_shape, (tuple, list)):
        shape = tuple(normalized_shape)
    elif isinstance(normalized_shape, (int, torch.SymInt)):
        shape = (normalized_shape,)
    else:
        raise TypeError(f"normalized_shape must be an int or a tuple of ints, got {type(normalized_shape).__name__}")
    if not shape or input.shape[-len(shape) :] != shape:
        raise checks.ShapeError(
            f"normalized_shape must be one or more last dimensions of input's shape {tuple(input.shape)}, got {shape}"
        )
    if math.prod(shape) > MAX_WIDTH:
        raise checks.ShapeError(f"normalized_shape must hold at most {MAX_WIDTH} elements, got {shape}")
    return shape


def _or_float32(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)


def _widened(input: Tensor, centre: bool) -> bool:
    kind = input.device.type
    return kind in _AUTOCAST[centre] and torch.is_autocast_enabled(kind) and input.dtype != torch.float64


def _modulation(name: str, value: Any, input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A row for all, for each sample, or for each token."""
    checks.tensor(name, value, checks.alike(input.dtype))
    checks.same_device(name, value, "input", input)
    leading, mine = input.shape[: -len(shape)], value.shape[: -len(shape)]
    fits = value.shape[-len(shape) :] == shape and len(mine) in (0, min(1, len(leading)), len(leading))
    if not fits or any(size != 1 and size != full for size, full in zip(mine, leading, strict=False)):
        per_sample = [(*leading[:1], *shape), (*leading[:1], *(1,) * (len(leading) - 1), *shape)]
        allowed = " or ".join(map(str, dict.fromkeys([shape, *per_sample, tuple(input.shape)])))
        raise checks.ShapeError(f"{name} must have shape {allowed}, got {tuple(value.shape)}")
    varying = max([i + 1 for i, size in enumerate(mine) if size != 1], default=0)
    return value if mine[:varying] == leading[:varying] else value.expand(*leading[:varying], *value.shape[varying:])


def _settings(
    tensors: tuple[Any, ...], dims: int, centre: bool, offset: float, eps: Any, quantize_to: torch.dtype | None
) -> tuple[Any, ...]:
    input = tensors[0]
    dtype = torch.float32 if _widened(input, centre) else input.dtype
    if quantize_to is not None:
        checks.dtype("quantize_to", quantize_to, CODE_TYPES)
        if dims > 1:
            raise checks.ShapeError(f"normalized_shape must be one dimension beside quantize_to, got {dims}")
    if eps is None and not centre:
        eps = torch.finfo(compute_type(input.dtype)).eps
    keep = quantize_to is None and wants_grad(*tensors)
    return *tensors, dims, centre, offset, checks.not_nan("eps", eps), quantize_to or dtype, keep


def for_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None,
    normalized_shape: Any, centre: bool, offset: Any, eps: Any, quantize_to: torch.dtype | None,
) -> tuple[Any, ...]:  # fmt: skip
    checks.tensor("input", input)
    shape = _trailing_shape(input, normalized_shape)
    strict = centre and residual is None and not _widened(input, centre)  # as F.layer_norm is
    for name, value in ("weight", weight), ("bias", bias):
        if value is not None:
            checks.companion(name, value, (_or_float32 if strict else checks.alike)(input.dtype), shape, "input", input)
    if residual is not None:
        checks.companion("residual", residual, checks.alike(input.dtype), input.shape, "input", input)
    if gate is not None:
        gate = _modulation("gate", gate, input, shape)
    offset = checks.not_nan("weight_offset", offset)
    if offset and weight is None:
        raise ValueError(f"weight_offset must be 0 when there is no weight to add it to, got {offset}")
    return _settings((input, weight, bias, residual, gate), len(shape), centre, offset, eps, quantize_to)


def for_modulated(
    input: Tensor, scale: Tensor, shift: Tensor, residual: None, gate: None, eps: Any, quantize_to: torch.dtype | None
) -> tuple[Any, ...]:
    checks.tensor("input", input)
    if input.dim() == 0:
        raise checks.ShapeError("input must have shape (B, T, N), got ()")
    shape = _trailing_shape(input, input.shape[-1:])
    scale, shift = _modulation("scale", scale, input, shape), _modulation("shift", shift, input, shape)
    return _settings((input, scale, shift, None, None), 1, True, 1.0, eps, quantize_to)
