"""The arguments and results of the norm operators. `operators.py` says how the operands line up."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class NormArgs(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    gate: Tensor | None
    dims: int  # how many last dimensions make a row
    centre: bool  # LayerNorm rather than RMSNorm
    offset: float  # added to the weight
    eps: float
    dtype: torch.dtype  # of the result: floats or codes
    keep: bool  # whether to save each row's statistics for a backward

    @property
    def rotation(self) -> int:
        return 1


class RotatedNormArgs(NamedTuple):
    """`NormArgs` for a result that is rotated before it becomes codes."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    gate: Tensor | None
    dims: int
    centre: bool
    offset: float
    eps: float
    dtype: torch.dtype
    keep: bool
    rotation: int


ForwardArgs = NormArgs | RotatedNormArgs


def operands(args: ForwardArgs) -> tuple[Tensor | None, ...]:
    return args.input, args.weight, args.bias, args.residual, args.gate


class NormResults(NamedTuple):
    out: Tensor
    total: Tensor | None  # with a residual
    stats: Tensor | None
    scale: Tensor | None  # for codes


class BackwardArgs(NamedTuple):
    grad: Tensor
    total_grad: Tensor | None  # from the other uses of the total
    total: Tensor  # what was normalised
    weight: Tensor | None
    bias: Tensor | None
    gate: Tensor | None
    input: Tensor | None  # what the gate scaled, for the gate's gradient
    stats: Tensor
    dims: int
    centre: bool
    offset: float
    eps: float
    wanted: Sequence[bool]  # the gradients of the total, the weight, the bias and the gate
    input_dtype: torch.dtype | None  # if the input needs a gradient apart from the total's


class Gradients(NamedTuple):
    d_total: Tensor | None
    d_weight: Tensor | None
    d_bias: Tensor | None
    d_gate: Tensor | None
    d_input: Tensor | None
