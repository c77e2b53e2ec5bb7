"""The groups of values that can share a scale, rotations, and what else the backends must agree on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from onepass.runtime.layout import cdiv

LEAST_SCALE = 2.0**-126
NAN_CODE = 0x7F  # every NaN is given this code, in both FP8 formats

# A rotation multiplies each group of neighbours in a row by a Hadamard matrix: a Kronecker power of (ones - 2I) / 2, of
# size 4. That is symmetric and its own inverse, and a step of it is one sum of four and a subtraction from that.
ROTATIONS = (4, 16, 64, 256)

BLOCK = 128  # values along a row that share a block scale

Per = str | tuple[int, int]


class Group(NamedTuple):
    """The rows and columns that share a scale; 0 means all of them. This is how operators and kernels take `per`."""

    rows: int
    cols: int


TENSOR, ROW, STRIP, SQUARE = Group(0, 0), Group(1, 0), Group(1, BLOCK), Group(BLOCK, BLOCK)
STRIP_PER: Per = (1, BLOCK)  # as `Quantized.per` shows it
_GROUPS: dict[Per, Group] = {"tensor": TENSOR, "row": ROW, STRIP_PER: STRIP, (BLOCK, BLOCK): SQUARE}


def checked_per(per: Any) -> Per:
    """`per` as a string or a plain tuple, which is how pickles and files hold it."""
    if isinstance(per, (str, tuple, list)):
        given = per if isinstance(per, str) else tuple(per)
        for known in _GROUPS:
            if given == known:
                return known
    raise ValueError(f'per must be "tensor", "row", (1, {BLOCK}) or ({BLOCK}, {BLOCK}), got {per!r}')


def group_of(per: Any) -> Group:
    return _GROUPS[checked_per(per)]


def check_rotation(name: str, rotation: Any, shape: Sequence[int], group: Group) -> None:
    if rotation is None:
        return
    if type(rotation) is not int or rotation not in ROTATIONS:
        raise ValueError(f"{name} must be None or one of {ROTATIONS}, got {rotation!r}")
    if len(shape) == 0 or shape[-1] % rotation or rotation > (group.cols or rotation):
        blocks = f" and the blocks' width, {group.cols}" * bool(group.cols)
        raise ValueError(f"{name} must divide the last dimension of {tuple(shape)}{blocks}, got {rotation}")


def scale_shape(shape: Sequence[int], group: Sequence[int]) -> tuple[int, ...]:
    rows, cols = group
    if rows == 0:
        return ()
    if len(shape) == 0:
        raise ValueError('per must be "tensor" for a tensor with no dimensions')
    if cols == 0:
        return (*shape[:-1], 1)
    return cdiv(math.prod(shape[:-1]), rows), cdiv(shape[-1], cols)
