"""The arguments and results of the experts' operator."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.experts.activations import from_fields
from onepass.gemm.problem import Activation
from onepass.quant.constants import ROW, SQUARE, STRIP, Group
from onepass.quant.formats import CODE_TYPES, format_for, format_of, is_packed
from onepass.quant.packed.arguments import Packed
from onepass.quant.quantized import assembled, checked_group
from onepass.runtime import checks
from onepass.runtime.layout import cdiv


class Stack(NamedTuple):
    """One linear layer of every expert."""

    codes: Tensor  # (E, N, K), or as a packed format has that
    scale: Tensor  # (E, N, 1), or (E, row blocks, column blocks)
    further: Tensor | None  # INT4's zero points, or NVFP4's global scales
    bias: Tensor | None
    rotation: int  # 1 for none

    @property
    def packed(self) -> Packed | None:
        if not is_packed(self.codes, self.scale):
            return None
        integers = format_for(self.codes.dtype, self.scale.dtype).integer
        return Packed(self.codes, self.scale, self.further if integers else None, None if integers else self.further)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape) if (packed := self.packed) is None else packed.shape

    @property
    def group(self) -> Group:
        """Of an 8-bit format."""
        return group_of_stack(self.codes.shape, self.scale.shape)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Of an 8-bit format."""
        return self.codes, self.scale, self.bias

    def check(self, name: str, input: Tensor) -> None:
        """A layer's tensors can be assigned to, or be offloaded."""
        checks.same_device(f"{name}.codes", self.codes, "input", input)
        E, N, K = self.shape
        if (packed := self.packed) is not None:
            checked_group(
                name, assembled(dict(zip(Packed._fields, packed, strict=True)), (1, packed.group), input.dtype)
            )
        else:
            checks.tensor(f"{name}.codes", self.codes, CODE_TYPES)
            shape = E, N // self.group.rows, cdiv(K, self.group.cols) if self.group.cols else 1
            checks.companion(f"{name}.scale", self.scale, (torch.float32,), shape, "input", input)
        if self.bias is not None:
            checks.companion(f"{name}.bias", self.bias, checks.FLOATS, (E, N), "input", input)

    @property
    def input_codes(self) -> torch.dtype:
        return format_of(self.codes.dtype).input_format.storage


STACK_TENSORS = Stack._fields.index("rotation")


def group_of_stack(codes: Sequence[int], scale: Sequence[int]) -> Group:
    """From the shapes. Where two groups give the same shape, they also give the same scales to the same codes."""
    return SQUARE if scale[1] != codes[1] else ROW if scale[2] == 1 else STRIP


class ExpertsArgs(NamedTuple):
    input: Tensor  # (tokens, H)
    indices: Tensor
    weights: Tensor
    up: Tensor  # gate rows and then up rows, if the activation is gated
    up_scale: Tensor
    up_further: Tensor | None
    up_bias: Tensor | None
    down: Tensor
    down_scale: Tensor
    down_further: Tensor | None
    down_bias: Tensor | None
    up_rotation: int
    down_rotation: int
    quantizes: bool  # whether the GEMMs' inputs are quantised
    function: str
    clamp: Sequence[float] | None

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return (
            Stack(self.up, self.up_scale, self.up_further, self.up_bias, self.up_rotation),
            Stack(self.down, self.down_scale, self.down_further, self.down_bias, self.down_rotation),
        )

    @property
    def activation(self) -> Activation:
        return from_fields(self.function, self.up.shape[1] != self.stacks[1].shape[2], self.clamp)


TENSORS = ExpertsArgs._fields.index("up_rotation")  # how many of the arguments are tensors


class ExpertsResults(NamedTuple):
    out: Tensor
