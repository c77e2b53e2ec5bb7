"""The arguments and results of the GEMM's operators."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.quant.constants import STRIP, scale_shape
from onepass.quant.formats import format_or_none
from onepass.quant.packed.arguments import Packed


class GemmArgs(NamedTuple):
    """`residual + activation(a @ w.T + bias) * gate`. With no `a_scale`, `a` holds 16-bit values."""

    a: Tensor
    a_scale: Tensor | None
    w: Tensor
    w_scale: Tensor
    bias: Tensor | None
    gate: Tensor | None
    residual: Tensor | None
    a_group: Sequence[int]
    w_group: Sequence[int]
    activation: str | None
    dtype: torch.dtype  # of the output: floats, codes, or int32 for the raw accumulators
    fast: bool

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.a, self.a_scale, self.w, self.w_scale, self.bias, self.gate, self.residual

    def with_tensors(self, tensors: Sequence[Tensor | None]) -> "GemmArgs":
        """The same call on others. `tensors` may go on with the results, as those of a bound launch do."""
        return GemmArgs._make([*tensors[: len(self.tensors)], *self[len(self.tensors) :]])


class GemmResults(NamedTuple):
    out: Tensor
    out_scale: Tensor | None  # for codes


class LowRankArgs(NamedTuple):
    """`a @ w.T + bias + low @ up.T`, in the dtype of `low`."""

    a: Tensor
    a_scale: Tensor | None
    w: Tensor
    w_scale: Tensor
    a_group: Sequence[int]
    w_group: Sequence[int]
    bias: Tensor | None
    low: Tensor
    up: Tensor

    def as_gemm(self, residual: Tensor | None) -> GemmArgs:
        """The same call, with `residual` in the place of the low-rank term."""
        operands, groups = (self.a, self.a_scale, self.w, self.w_scale), (self.a_group, self.w_group)
        return GemmArgs(*operands, self.bias, None, residual, *groups, None, self.low.dtype, False)


class GroupedArgs(NamedTuple):
    """`GemmArgs` with a `w` and a `bias` for each group of rows. Group g is `a[offsets[g] : offsets[g + 1]]`."""

    a: Tensor
    a_scale: Tensor | None
    w: Tensor
    w_scale: Tensor
    bias: Tensor | None
    gate: Tensor | None
    residual: Tensor | None
    offsets: Tensor
    a_group: Sequence[int]
    w_group: Sequence[int]
    activation: str | None
    dtype: torch.dtype
    fast: bool

    @property
    def gemm(self) -> GemmArgs:
        return GemmArgs._make(getattr(self, name) for name in GemmArgs._fields)


class PackedArgs(NamedTuple):
    """The GEMM of 16-bit values and weights in a packed format. With `offsets` it is grouped."""

    a: Tensor
    w: Tensor
    w_scale: Tensor
    w_zero_point: Tensor | None
    w_global_scale: Tensor | None
    bias: Tensor | None
    gate: Tensor | None
    residual: Tensor | None
    offsets: Tensor | None
    activation: str | None
    dtype: torch.dtype

    @property
    def packed(self) -> Packed:
        return Packed(self.w, self.w_scale, self.w_zero_point, self.w_global_scale)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.a, *self.packed, self.bias, self.gate, self.residual, self.offsets


class ReorderArgs(NamedTuple):
    """`a[..., order]`."""

    a: Tensor
    order: Tensor


class ReorderResults(NamedTuple):
    out: Tensor


class InputGradientArgs(NamedTuple):
    """`grad @ w` for each group of rows, with `w` dequantised and rotated back."""

    grad: Tensor
    w: Tensor
    w_scale: Tensor
    w_zero_point: Tensor | None
    w_global_scale: Tensor | None
    offsets: Tensor
    w_group: Sequence[int]  # of an 8-bit format
    rotation: int

    @property
    def packed(self) -> Packed:
        """Its `format` and `shape` are right for an 8-bit format too."""
        return Packed(self.w, self.w_scale, self.w_zero_point, self.w_global_scale)


def output_shape(a: Tensor, w: Tensor, activation: str | None) -> tuple[int, ...]:
    return *a.shape[:-1], w.shape[-2] // 2 if activation in GATED else w.shape[-2]


def allocate(args: GemmArgs | PackedArgs) -> GemmResults:
    shape, codes = output_shape(args.a, args.w, args.activation), format_or_none(args.dtype)
    scale = args.a.new_empty(scale_shape(shape, STRIP), dtype=codes.scale_dtype) if codes else None
    return GemmResults(args.a.new_empty(shape, dtype=args.dtype), scale)
