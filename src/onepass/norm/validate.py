"""Checking the arguments of the public norms, and turning them into the operator's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.norm.arguments import NormArgs, operands
from onepass.norm.constants import MAX_WIDTH
from onepass.quant.formats import CODE_TYPES
from onepass.runtime import checks
from onepass.runtime.compat.pytorch import autocast_widens
from onepass.runtime.gradients import wants_grad
from onepass.runtime.layout import compute_type

# The device types on which PyTorch's autocast runs each norm in float32.
_LAYER_NORM_WIDENS = autocast_widens("layer_norm", otherwise=("cuda", "mps", "xpu"))
_RMS_NORM_WIDENS = autocast_widens("rms_norm", otherwise=("cuda", "xpu"))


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
    kind, kinds = input.device.type, _LAYER_NORM_WIDENS if centre else _RMS_NORM_WIDENS
    return kind in kinds and torch.is_autocast_enabled(kind) and input.dtype != torch.float64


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


def _completed(args: NormArgs, quantize_to: torch.dtype | None) -> NormArgs:
    """With the checked `eps`, the result's dtype, and whether a backward will follow."""
    input, eps = args.input, args.eps
    dtype = torch.float32 if _widened(input, args.centre) else input.dtype
    if quantize_to is not None:
        checks.dtype("quantize_to", quantize_to, CODE_TYPES)
        if args.dims > 1:
            raise checks.ShapeError(f"normalized_shape must be one dimension beside quantize_to, got {args.dims}")
    if eps is None and not args.centre:
        eps = torch.finfo(compute_type(input.dtype)).eps
    keep = quantize_to is None and wants_grad(*operands(args))
    options = args.dims, args.centre, args.offset, checks.not_nan("eps", eps), quantize_to or dtype, keep
    return NormArgs(input, args.weight, args.bias, args.residual, args.gate, *options)


def for_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    normalized_shape: Any,
    centre: bool,
    offset: Any,
    eps: Any,
    quantize_to: torch.dtype | None,
) -> NormArgs:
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
    args = NormArgs(input, weight, bias, residual, gate, len(shape), centre, offset, eps, input.dtype, False)
    return _completed(args, quantize_to)


def for_modulated(
    input: Tensor, scale: Tensor, shift: Tensor, residual: None, gate: None, eps: Any, quantize_to: torch.dtype | None
) -> NormArgs:
    checks.tensor("input", input)
    if input.dim() == 0:
        raise checks.ShapeError("input must have shape (B, T, N), got ()")
    shape = _trailing_shape(input, input.shape[-1:])
    scale, shift = _modulation("scale", scale, input, shape), _modulation("shift", shift, input, shape)
    return _completed(NormArgs(input, scale, shift, None, None, 1, True, 1.0, eps, input.dtype, False), quantize_to)
