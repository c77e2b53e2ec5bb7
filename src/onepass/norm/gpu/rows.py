"""Row arithmetic shared by the forward and backward kernels. What belongs to a row has shape (ROWS,)."""

import triton
import triton.language as tl

from onepass.norm import constants
from onepass.runtime.gpu_math import constant, widen

_SHRINK_32, _SHRINK_64 = tl.constexpr(constants.SHRINK_32), tl.constexpr(constants.SHRINK_64)


@triton.jit
def shrink_factor(like: tl.tensor) -> tl.tensor:
    return constant(_SHRINK_64 if like.dtype == tl.float64 else _SHRINK_32, like)


@triton.jit
def columns(start: tl.tensor, live: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr, EDGE: tl.constexpr) -> tl.tuple:
    """BLOCK columns from `start`, and which elements exist. Only an EDGE piece can pass the end of the row."""
    cols, mask = tl.broadcast(start + tl.arange(0, BLOCK)[None, :], live[:, None])
    return cols, mask & (cols < N) if EDGE else mask


@triton.jit
def read(row: tl.tensor, cols: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(row + cols, mask, 0.0))


@triton.jit
def row_sums(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Two sums for one round of barriers."""
    return tl.split(tl.sum(tl.join(a, b), 1))


@triton.jit
def split_mean(first: tl.tensor, shifted_mean: tl.tensor) -> tl.tuple:
    """The mean as the float nearest to it, and what that leaves out. Subtracting the former is exact near the mean."""
    centre = first + shifted_mean
    return centre, (first - centre) + shifted_mean
