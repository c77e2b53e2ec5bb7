"""The arguments and results of the GEMM's operators."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.activation.constants import GATED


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


def output_shape(a: Tensor, w: Tensor, activation: str | None) -> tuple[int, ...]:
    return *a.shape[:-1], w.shape[0] // 2 if activation in GATED else w.shape[0]
