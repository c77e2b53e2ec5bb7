"""The arguments and results of the packed formats' operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from onepass.quant.formats import Format, format_for
from onepass.runtime.layout import cdiv

MULTIPLE = 16  # of which a row's length must be one
MIDDLE = 8  # INT4's zero point, where none is stored


class Packed(NamedTuple):
    """As a `Quantized` holds them."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None

    @property
    def format(self) -> Format:
        return format_for(self.codes.dtype, self.scale.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.format.packing

    @property
    def group(self) -> int:
        """From the shapes. Two sizes give the same shape only where a row is one group."""
        K, sizes = self.shape[-1], self.format.groups
        return next((size for size in sizes if cdiv(K, size) == self.scale.shape[-1]), sizes[-1])


class PackArgs(NamedTuple):
    input: Tensor
    global_scale: Tensor | None
    dtype: torch.dtype
    scale_dtype: torch.dtype
    group: int
    zero_point: bool
    round_up: bool  # a power-of-two scale, so that nothing saturates; the MX specification rounds it down

    @property
    def format(self) -> Format:
        return format_for(self.dtype, self.scale_dtype)


class PackResults(NamedTuple):
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None


class UnpackArgs(NamedTuple):
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None
    dtype: torch.dtype  # of values, or of 8-bit codes
    rotation: int  # of those codes; 1 for none

    @property
    def packed(self) -> Packed:
        return Packed(self.codes, self.scale, self.zero_point, self.global_scale)


def least_scale(dtype: torch.dtype) -> float:
    """Of INT4, which a group of zeros gets."""
    return 2.0**-24 if dtype == torch.float16 else 2.0**-126
