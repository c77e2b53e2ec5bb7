"""Which part of the result a work item computes. Every GEMM kernel asks here, and on Hopper so does every warp role.

An edge is met in one of two ways. A tile that `shifts` moves back to overlap its neighbour, and both write the same
bits; that suits TMA, which takes four times as long over a missing row. Any other tile stays where it is and the
epilogue masks it, so that each result has one writer.

A grouped GEMM starts a new tile at each group's first row. Its tiles of rows are then listed on the device, in
`row_tiles`: their number, and for each its group, its first row and the end of its group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.gemm.plan import tiles

WARPGROUP_ROWS = tl.constexpr(tiles.WARPGROUP_ROWS)
_GROUP = tl.constexpr(8)  # rows of tiles that are walked together, so that those in flight share operands in L2
_ENTRY = tl.constexpr(tiles.ROW_TILE_ENTRY)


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
    row_tiles: tl.tensor  # 0 unless the GEMM is grouped


class WorkTile(NamedTuple):
    x: tl.tensor  # the first row of X
    y: tl.tensor  # and of Y
    split: tl.tensor  # of K
    group: tl.tensor  # rows of `w` count from this group's first
    end: tl.tensor  # of the group's rows of `a`


@triton.jit
def one_tile_each(x_rows: tl.tensor, y_rows: tl.tensor, TILE: tl.constexpr) -> Schedule:
    """For a kernel with a program for each tile, and all of K in it."""
    items = tl.num_programs(0)
    return Schedule(tl.cdiv(x_rows, TILE.x_size), tl.cdiv(y_rows, TILE.y_size), items, items, 0, x_rows, y_rows, 0, 0)


@triton.jit
def list_row_tiles(
    row_tiles: tl.tensor, room: tl.tensor, starts: tl.tensor, ends: tl.tensor, ROWS: tl.constexpr
) -> None:
    """For groups from `starts` to `ends`, in one program. Only groups that overlap have more tiles than `room`."""
    AT_ONCE: tl.constexpr = (starts.shape[0] + 511) // starts.shape[0]
    counts = tl.cdiv(ends - starts, ROWS)
    before, groups = (tl.cumsum(counts.to(tl.int64), 0) - counts)[:, None], tl.arange(0, starts.shape[0])[:, None]
    tl.store(row_tiles, tl.minimum(tl.sum(counts.to(tl.int64), 0), room))
    for first in range(0, tl.max(counts, 0), AT_ONCE):
        i = first + tl.arange(0, AT_ONCE)[None, :]
        entry, wanted = row_tiles + (before + i + 1) * _ENTRY, (i < counts[:, None]) & (before + i < room)
        tl.store(entry, groups, wanted)
        tl.store(entry + 1, starts[:, None] + i * ROWS, wanted)
        tl.store(entry + 2, ends[:, None], wanted)


@triton.jit
def in_groups(schedule: Schedule, row_tiles: tl.tensor, TILE: tl.constexpr) -> Schedule:
    """The host's schedule is for the most tiles that there could be. This one is for those that there are."""
    listed, halved = tl.load(row_tiles), 0
    down, across = schedule.down if TILE.a_is_y else listed, listed if TILE.a_is_y else schedule.across
    if TILE.spans == 2:
        last = down * across % tl.num_programs(0)
        halved = tl.where(last <= tl.num_programs(0) // 2, last, 0)
    whole, items = down * across - halved, down * across + halved
    return Schedule(
        down, across, whole, items, schedule.steps, schedule.x_rows, schedule.y_rows, schedule.gap, row_tiles
    )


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
    if TILE.grouped:
        entry = schedule.row_tiles + ((j if TILE.a_is_y else i) + 1) * _ENTRY
        group, top, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        return WorkTile(x if TILE.a_is_y else top, top if TILE.a_is_y else y, split, group, end)
    else:
        return WorkTile(x, y, split, 0, 0)


@triton.jit
def consumer_tile(tile: WorkTile, schedule: Schedule, CONSUMER: tl.constexpr, TILE: tl.constexpr) -> WorkTile:
    """One warpgroup's rows of a tile. Each moves back from the edge by itself."""
    x = tile.x + TILE.consumer_rows * CONSUMER
    if TILE.shifts_x:
        x = tl.maximum(tl.minimum(x, schedule.x_rows - TILE.consumer_rows), 0)
    return WorkTile(x, tile.y, tile.split, tile.group, tile.end)
