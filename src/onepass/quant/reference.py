"""Quantisation in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass.quant.arguments import QuantizeArgs
from onepass.quant.constants import LEAST_SCALE, scale_shape
from onepass.quant.formats import format_of
from onepass.runtime.layout import compute_type


def spread(scale: Tensor, shape: torch.Size, group: Sequence[int]) -> Tensor:
    """`scale` in a shape that broadcasts against the values."""
    rows, cols = group
    if cols == 0:
        return scale
    scale = scale.repeat_interleave(rows, 0).repeat_interleave(cols, 1)
    return scale[: math.prod(shape[:-1]), : shape[-1]].reshape(shape)


def _largest_magnitudes(x: Tensor, group: Sequence[int]) -> Tensor:
    (rows, cols), shape = group, scale_shape(x.shape, group)
    if x.numel() == 0:
        return x.new_zeros(shape)
    if cols == 0:
        return x.abs().amax(-1, keepdim=True) if rows else x.abs().amax()
    matrix, (down, across) = x.abs().reshape(-1, x.shape[-1]), shape
    padded = F.pad(matrix, (0, -matrix.shape[1] % cols, 0, -matrix.shape[0] % rows))
    return padded.reshape(down, rows, across, cols).amax((1, 3))


def rotate(x: Tensor, size: int) -> Tensor:
    for stride in (1, 4, 16, 64)[: size.bit_length() // 2]:
        fours = x.unflatten(-1, (x.shape[-1] // (4 * stride), 4, stride))
        x = (fours.sum(-2, keepdim=True) / 2 - fours).flatten(-3)
    return x


def quantize(args: QuantizeArgs) -> tuple[Tensor, Tensor]:
    return measure_and_encode(*args)


def measure_and_encode(
    input: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int = 1
) -> tuple[Tensor, Tensor]:
    input = rotate(input.float(), rotation)
    amax = _largest_magnitudes(input, group)
    # A tensor divisor, because on a GPU PyTorch divides by a Python number by multiplying with its reciprocal.
    scale = (amax / torch.full_like(amax, format_of(dtype).largest)).clamp(min=LEAST_SCALE)
    scale = torch.where(amax.isfinite(), scale, torch.nan)
    return encode(input, scale, dtype, group), scale


def encode(input: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int = 1) -> Tensor:
    format = format_of(dtype)
    x = (rotate(input.float(), rotation) / spread(scale, input.shape, group)).clamp(-format.largest, format.largest)
    return (x.round().nan_to_num(0.0) if format.integer else torch.where(x.isnan(), torch.nan, x)).to(dtype)


def dequantize(codes: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int) -> Tensor:
    return rotate(codes.to(compute_type(dtype)) * spread(scale, codes.shape, group), rotation).to(dtype)
