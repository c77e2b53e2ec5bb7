"""Where a tile lies, and how its sums lie in registers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.portable import tile_at
from onepass.runtime.gpu.math import aligned


class Work(NamedTuple):
    """How the result is cut up. Items below `whole` are full tiles; the rest, one at most for a program, are halves."""

    down: gl.tensor  # tiles along X
    across: gl.tensor  # and along Y
    whole: gl.tensor
    items: gl.tensor
    steps: gl.tensor  # stages in an item
    x_rows: gl.tensor
    y_rows: gl.tensor
    gap: gl.tensor  # from a tile's first part of Y to its second


@gluon.jit
def work_for(sizes: gl.tuple, ALIGN: gl.constexpr, T: gl.constexpr) -> Work:
    down, across, whole, items, steps, M, N = sizes
    N = aligned(N, ALIGN)
    gap = T.width if T.spans == T.parts else N
    return Work(down, across, whole, items, steps, N if T.swap else M, M if T.swap else N, gap)


@gluon.jit
def locate(item: gl.tensor, work: Work, PARTS: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Where an item starts in X and in Y, and which share of K it has.

    A tile at the edge moves back to overlap its neighbour, because TMA takes four times as long over a missing row.
    Both then write the same bits.
    """
    half, split = 0, 0
    if PARTS < T.parts:
        item, half = work.whole + (item - work.whole) // 2, (item - work.whole) % 2
    if T.partial:
        item, split = item % (work.down * work.across), item // (work.down * work.across)
    i, j = tile_at(item, work.down, work.across, 8)
    x0, y0 = i * (64 * T.consumers), (j * T.spans + half) * T.width
    if T.movable:
        y0 = gl.maximum(gl.minimum(y0, work.y_rows - T.width * (PARTS if T.spans == 2 else 1)), 0)
    return x0, y0, split


@gluon.jit
def consumer_start(x0: gl.tensor, CONSUMER: gl.constexpr, work: Work) -> gl.tensor:
    """The first of a consumer's 64 rows of X. Each moves back from the edge by itself."""
    return gl.maximum(gl.minimum(x0 + 64 * CONSUMER, work.x_rows - 64), 0)


@gluon.constexpr_function
def sum_layout(width: int, terms: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, terms])


@gluon.jit
def indices(x0: gl.tensor, y0: gl.tensor, WIDTH: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Rows of `a` and rows of `w` for a tile of sums."""
    x = x0 + gl.arange(0, 64, gl.SliceLayout(1, sum_layout(WIDTH, T.instruction)))
    y = y0 + gl.arange(0, WIDTH, gl.SliceLayout(0, sum_layout(WIDTH, T.instruction)))
    return (y, x) if T.swap else (x, y)
