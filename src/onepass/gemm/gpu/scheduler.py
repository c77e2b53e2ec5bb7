"""Which part of the result a work item computes. Every GEMM kernel asks here, and on Hopper so does every warp role.

An edge is met in one of two ways. A tile that `shifts` moves back to overlap its neighbour, and both write the same
bits; that suits TMA, which takes four times as long over a missing row. Any other tile stays where it is and the
epilogue masks it, so that each result has one writer.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.gemm.plan import tiles

WARPGROUP_ROWS = tl.constexpr(tiles.WARPGROUP_ROWS)
_GROUP = tl.constexpr(8)  # rows of tiles that are walked together, so that those in flight share operands in L2


class Schedule(NamedTuple):
    """How the result is cut up. Items below `whole` are full tiles; the rest, one at most for a program, are halves."""

    down: tl.tensor  # tiles along X
    across: tl.tensor  # and along Y
    whole: tl.tensor
    items: tl.tensor
    steps: tl.tensor  # of the main loop, in an item
    x_rows: tl.tensor
    y_rows: tl.tensor
    gap: tl.tensor  # from a tile's first part of Y to its second


class WorkTile(NamedTuple):
    x: tl.tensor  # the first row of X
    y: tl.tensor  # and of Y
    split: tl.tensor  # of K


@triton.jit
def one_tile_each(x_rows: tl.tensor, y_rows: tl.tensor, TILE: tl.constexpr) -> Schedule:
    """For a kernel with a program for each tile, and all of K in it."""
    items = tl.num_programs(0)
    return Schedule(tl.cdiv(x_rows, TILE.x_size), tl.cdiv(y_rows, TILE.y_size), items, items, 0, x_rows, y_rows, 0)


@triton.jit
def work_tile(item: tl.tensor, schedule: Schedule, PARTS: tl.constexpr, TILE: tl.constexpr) -> WorkTile:
    """PARTS is fewer than the tile has for the half tiles of the last wave."""
    down, across, half, split = schedule.down, schedule.across, 0, 0
    if PARTS < TILE.parts:
        item, half = schedule.whole + (item - schedule.whole) // 2, (item - schedule.whole) % 2
    if TILE.split_k:
        item, split = item % (down * across), item // (down * across)
    first = item // (_GROUP * across) * _GROUP
    height, within = tl.minimum(down - first, _GROUP), item % (_GROUP * across)
    i, j = first + within % height, within // height
    x, y = i * TILE.x_size, (j * TILE.spans + half) * TILE.y_size
    if TILE.shifts_y:
        y = tl.maximum(tl.minimum(y, schedule.y_rows - TILE.y_size * (PARTS if TILE.spans == 2 else 1)), 0)
    return WorkTile(x, y, split)


@triton.jit
def consumer_tile(tile: WorkTile, schedule: Schedule, CONSUMER: tl.constexpr, TILE: tl.constexpr) -> WorkTile:
    """One warpgroup's rows of a tile. Each moves back from the edge by itself."""
    x = tile.x + WARPGROUP_ROWS * CONSUMER
    if TILE.shifts_x:
        x = tl.maximum(tl.minimum(x, schedule.x_rows - WARPGROUP_ROWS), 0)
    return WorkTile(x, tile.y, tile.split)
