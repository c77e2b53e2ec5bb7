"""What the Numba norm kernels share.

They are compiled for the types of the main tensors. Other operands pass through working rows of the compute type.
Addresses are 0 for what is absent.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from onepass.norm.constants import SHRINK_32, SHRINK_64
from onepass.runtime.cpu.lanes import LANES
from onepass.runtime.cpu.math import by_type, inline
from onepass.runtime.cpu.rows import fetch

PIECE = 2048  # terms added in the compute type before a sum moves to float64
NO_OFFSET = -0.0  # keeps the sign of a zero


class Place(NamedTuple):
    """How an operand is stored."""

    kind: int  # of `KINDS`
    stride: int
    repeat: int  # consecutive rows of the input that share one of its rows


@by_type
def shrink_factor(model: Any) -> Any:
    return (lambda model: SHRINK_64) if model == types.float64 else (lambda model: np.float32(SHRINK_32))


@inline
def refresh(values: Any, address: int, place: Place, m: int, until: int, offset: float) -> int:
    """Keep an operand's working row current for row `m`. Returns the row at which it next changes."""
    if m < until:
        return until
    kind, stride, repeat = place
    if address:
        fetch(values, address, kind, m // repeat * stride, offset)
    return (m // repeat + 1) * repeat


@inline
def is_usual(N: int) -> bool:
    """Rows of whole vectors, in one piece. With a weight and a bias, their loops are compiled to test nothing."""
    return N % LANES == 0 and N <= PIECE


@inline
def extents(N: int, usual: bool) -> tuple[int, int]:
    """A row's length, with its bounds made plain to the compiler, and the length that loads and stores should see."""
    return (max(min(N, PIECE), LANES), 2 * PIECE) if usual else (N, N)
