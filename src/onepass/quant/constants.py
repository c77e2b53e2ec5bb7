"""The 8-bit formats, and the groups of values that can share a scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onepass.runtime.layout import cdiv


@dataclass(frozen=True)
class Format:
    name: str
    largest: float
    mantissa: int  # bits; 0 for the integer format
    bias: int

    @property
    def numbers(self) -> tuple[float, int, int]:
        """As Numba kernels take it."""
        return self.largest, self.mantissa, self.bias


FORMATS = {
    torch.float8_e4m3fn: Format("e4m3", 448.0, 3, 7),
    torch.float8_e5m2: Format("e5m2", 57344.0, 2, 15),
    torch.int8: Format("int8", 127.0, 0, 0),
}
CODE_TYPES = tuple(FORMATS)
LEAST_SCALE = 2.0**-126
NAN_CODE = 0x7F  # every NaN is given this code, in both FP8 formats

# A rotation multiplies each group of neighbours in a row by a Hadamard matrix: a Kronecker power of (ones - 2I) / 2, of
# size 4. That is symmetric and its own inverse, and a step of it is one sum of four and a subtraction from that.
ROTATIONS = (4, 16, 64, 256)

Per = str | tuple[int, int]
# Rows and columns of a group; 0 means all of them. This is how operators and kernels take `per`.
TENSOR, ROW, STRIP, SQUARE = (0, 0), (1, 0), (1, 128), (128, 128)


def group_of(per: Any) -> tuple[int, int]:
    if isinstance(per, str):
        if per in ("tensor", "row"):
            return TENSOR if per == "tensor" else ROW
    elif isinstance(per, (tuple, list)) and tuple(per) in (STRIP, SQUARE):
        return STRIP if per[0] == 1 else SQUARE
    raise ValueError(f'per must be "tensor", "row", (1, 128) or (128, 128), got {per!r}')


def check_rotation(name: str, rotation: Any, shape: Sequence[int], group: Sequence[int]) -> None:
    if rotation is None:
        return
    if type(rotation) is not int or rotation not in ROTATIONS:
        raise ValueError(f"{name} must be None or one of {ROTATIONS}, got {rotation!r}")
    if len(shape) == 0 or shape[-1] % rotation or rotation > (group[1] or rotation):
        blocks = f" and the blocks' width, {group[1]}" * bool(group[1])
        raise ValueError(f"{name} must divide the last dimension of {tuple(shape)}{blocks}, got {rotation}")


def scale_shape(shape: Sequence[int], group: Sequence[int]) -> tuple[int, ...]:
    if group[0] == 0:
        return ()
    if len(shape) == 0:
        raise ValueError('per must be "tensor" for a tensor with no dimensions')
    if group[1] == 0:
        return (*shape[:-1], 1)
    return cdiv(math.prod(shape[:-1]), group[0]), cdiv(shape[-1], group[1])
