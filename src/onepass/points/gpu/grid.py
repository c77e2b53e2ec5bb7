"""Building the cell grid on the device, and looking a query up in it. `constants.py` describes the grid."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, constants, plan
from onepass.points.clouds import Batch, Grid, Sizes
from onepass.points.gpu.batches import Located, located, row_in, tag_of
from onepass.runtime import control, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin

_WIDTH_MARGIN, _FAR = tl.constexpr(constants.WIDTH_MARGIN), tl.constexpr(constants.FAR)
_FAR_BITS, _FAR_SHIFT = tl.constexpr(constants.FAR_BITS), tl.constexpr(constants.FAR_SHIFT)
_HASH_Y, _HASH_Z = tl.constexpr(constants.HASH_Y), tl.constexpr(constants.HASH_Z)
_HASH_CLOUD = tl.constexpr(constants.HASH_CLOUD)
_CELL = tl.constexpr(1 << constants.FAR_SHIFT)  # a cell's width in fixed point, which no ball's radius reaches
_ROUNDING = tl.constexpr(4)  # more than two coordinates in fixed point are off by, together


@triton.jit
def squared_radius(number: tl.tensor, stored: tl.tensor, points: tl.tensor) -> tl.tensor:
    """Rounded once, to the type of the coordinates."""
    return (tl.full((), number, tl.float64) if stored is None else tl.load(stored)).to(points.dtype.element_ty)


@triton.jit
def cells_per_unit(r2: tl.tensor) -> tl.tensor:
    # A square that underflows passes the test even at radius 0, so the least normal number is within reach too.
    least = tl.full((), 2.0**-1022 if r2.dtype == tl.float64 else 2.0**-126, tl.float64)
    return 1.0 / (tl.sqrt(r2.to(tl.float64) + least) * _WIDTH_MARGIN)


@triton.jit
def _fixed_point(coordinate: tl.tensor, per_unit: tl.tensor) -> tl.tensor:
    """The number of a cell, and in the low bits the place inside it."""
    scaled = coordinate.to(tl.float64) * per_unit
    number = (tl.abs(scaled) + _FAR).to(tl.int64, bitcast=True) - _FAR_BITS
    return tl.where(scaled < 0, ~number, number)


@triton.jit
def _cell(coordinate: tl.tensor, per_unit: tl.tensor) -> tl.tensor:
    return _fixed_point(coordinate, per_unit) >> _FAR_SHIFT


@triton.jit
def _squared_gap(coordinate: tl.tensor, per_unit: tl.tensor, side: tl.tensor) -> tl.tensor:
    """To the next cell on `side`, which is -1, 0 or 1. In fixed point, and never too large."""
    inside = _fixed_point(coordinate, per_unit).to(tl.int32) & (_CELL - 1)
    gap = tl.maximum(tl.where(side < 0, inside, _CELL - 1 - inside) - _ROUNDING, 0)
    return tl.where(side == 0, 0, gap * gap)


@triton.jit
def _hashed(place: Located, per_unit: tl.tensor) -> tl.tuple:
    cloud, x, y, z = place
    across = _cell(y, per_unit) * _HASH_Y + _cell(z, per_unit) * _HASH_Z + tl.cast(cloud, tl.int64) * _HASH_CLOUD
    return _cell(x, per_unit).to(tl.int32), across


@triton.jit
def _bucket(along: tl.tensor, across: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return (((across >> 32).to(tl.int32) >> (32 - bits)) + along) & ((1 << bits) - 1)


@triton.jit
def _run(
    starts: tl.tensor,
    place: Located,
    per_unit: tl.tensor,
    run: tl.tensor,
    P: tl.tensor,
    bits: tl.tensor,
    AXES: tl.constexpr,
) -> tl.tuple:
    """The start and the length of the three cells along x that are numbered `run`. They may wrap round the table.

    A single query has a lane for each run, and so can afford to leave out the cells that its ball misses: a quarter.
    """
    along, across = _hashed(place, per_unit)
    dy, dz, low, high = run % 3 - 1, run // 3 - (AXES - 2), -1, 2
    if len(place.x.shape) == 0:
        reach = _CELL * _CELL - _squared_gap(place.y, per_unit, dy) - _squared_gap(place.z, per_unit, dz)
        low = -(_squared_gap(place.x, per_unit, -1) <= reach).to(tl.int32)
        high = (0 <= reach).to(tl.int32) + (_squared_gap(place.x, per_unit, 1) <= reach).to(tl.int32)
    across += tl.cast(dy, tl.int64) * _HASH_Y + tl.cast(dz, tl.int64) * _HASH_Z
    first, after = _bucket(along + low, across, bits), _bucket(along + high, across, bits)
    start = tl.load(starts + first)
    return start, tl.load(starts + after) - start + tl.where(after < first, P, 0)


@triton.jit
def runs_around(
    starts: tl.tensor, place: Located, per_unit: tl.tensor, P: tl.tensor, bits: tl.tensor, AXES: tl.constexpr
) -> tl.tuple:
    """The runs of sorted points around a query, laid end to end: where each ends, its offset, and their total."""
    RUNS: tl.constexpr = 3 ** (AXES - 1)
    ALONE: tl.constexpr = len(place.x.shape) == 0
    lanes, ends, offsets, total = tl.arange(0, 32), (), (), tl.zeros(place.x.shape, tl.int32)
    if ALONE:
        firsts, lengths = _run(starts, place, per_unit, tl.minimum(lanes, RUNS - 1), P, bits, AXES)
    for run in tl.static_range(RUNS):
        if ALONE:
            start, length = tl.sum(tl.where(lanes == run, firsts, 0)), tl.sum(tl.where(lanes == run, lengths, 0))
        else:
            start, length = _run(starts, place, per_unit, run, P, bits, AXES)
        offsets += (start - total,)
        total += length
        ends += (total,)
    return ends, offsets, total


@triton.jit
def candidates(
    cells: tl.tensor, n: tl.tensor, mask: tl.tensor, ends: tl.tuple, offsets: tl.tuple, P: tl.tensor
) -> tl.tuple:
    """x, y, z and row of candidates `n` of `runs_around`."""
    at = tl.where(n >= ends[0], offsets[1], offsets[0])
    for run in tl.static_range(2, len(ends)):
        at = tl.where(n >= ends[run - 1], offsets[run], at)
    at += n
    at = cells + 4 * tl.where(at >= P, at - P, at).to(tl.int64)
    record = tl.load(at[:, None] + tl.arange(0, 4)[None, :], mask[:, None])
    even, odd = tl.split(tl.reshape(record, (n.shape[0], 2, 2)))
    x, z = tl.split(even)
    y, tag = tl.split(odd)
    return x, y, z, row_in(tag)


@triton.jit(do_not_specialize=["count"])
def grid_clear(counts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counts + at, 0, at < count // 16 * 16)


@triton.jit(do_not_specialize=["clouds", "width", "rows", "bits"])
def grid_place(
    points: tl.tensor,
    bounds: tl.tensor,
    stored_r2: tl.tensor,
    table: tl.tensor,
    ranks: tl.tensor,
    cells: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    bits: tl.tensor,
    r2: tl.float64,
    widening: tl.float64,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `cells`, copy the points to where `table` says. Without, count and rank them; or with no table either, put
    their buckets in `ranks`."""
    begin()
    live = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) < rows
    row = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), rows - 1)
    place = located(points, bounds, Sizes(clouds, width, rows), row, AXES, PACKED)
    _, x, y, z = place
    per_unit = cells_per_unit(squared_radius(r2, stored_r2, points)) / tl.full((), widening, tl.float64)
    along, across = _hashed(place, per_unit)
    base = 0 if PACKED else place.cloud * width
    bucket = tl.where(x == x, _bucket(along, across, bits), row - base)  # padding is dealt out evenly
    bucket = bucket.to(tl.int64) + (0 if PACKED else place.cloud.to(tl.int64) << bits)
    if table is None:
        tl.store(ranks + row, bucket, live)
    elif cells is None:
        tl.store(ranks + row, tl.atomic_add(table + bucket, 1, live, sem="relaxed"), live)
    else:
        at = (base + tl.load(table + bucket) + tl.load(ranks + row)).to(tl.int64)
        record = tl.reshape(tl.join(tl.join(x, z), tl.join(y, tag_of(row, x))), (BLOCK, 4))
        tl.store(cells + 4 * at[:, None] + tl.arange(0, 4)[None, :], record, live[:, None])


@triton.jit
def grid_block_totals(counts: tl.tensor, totals: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin()
    block = tl.program_id(0)
    tl.store(totals + block, tl.sum(tl.load(counts + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK))))


@triton.jit
def sum_before(totals: tl.tensor, first: tl.tensor, block: tl.tensor) -> tl.tensor:
    earlier = tl.zeros((1024,), tl.int32)
    for start in range(first, block, 1024):
        at = start + tl.arange(0, 1024)
        earlier += tl.load(totals + at, at < block, 0)
    return tl.sum(earlier)


@triton.jit(do_not_specialize=["blocks"])
def grid_running_sum(counts: tl.tensor, totals: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Turn each count into the number of points before its bucket, within a table of `blocks` blocks."""
    begin()
    block = tl.program_id(0)
    counts += block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    here = tl.load(counts)
    before = tl.cumsum(here) - here
    if totals is not None:
        before += sum_before(totals, block - block % blocks, block)
    tl.store(counts, before)


class _Launches(NamedTuple):
    clear: Launch
    place: Launch
    block_totals: Launch
    running_sum: Launch
    blocks: int  # of the running sum, in all tables


@prepared
def _launches(index: int, size: Sizes, axes: int, r2: float, widening: float) -> _Launches:
    bits, buckets = size.bits, size.tables << size.bits
    block = min(plan.SCAN_BLOCK, 1 << bits)
    blocks, reason = (1 << bits) // block, f"tables of {1 << bits} buckets"
    placing: dict[str, Any] = {"AXES": axes, "PACKED": size.width == 0, "BLOCK": 256, "num_warps": 4}
    return _Launches(
        Launch(grid_clear, index, (layout.cdiv(buckets, 2048),), reason, buckets, BLOCK=2048),
        Launch(grid_place, index, (layout.cdiv(size.rows, 256),), reason, *size, bits, r2, widening, **placing),
        Launch(grid_block_totals, index, (size.tables * blocks,), reason, BLOCK=block, num_warps=8),
        Launch(grid_running_sum, index, (size.tables * blocks,), reason, blocks, BLOCK=block, num_warps=8),
        size.tables * blocks,
    )


def _rank_in_order(buckets: Tensor, table: Tensor) -> Tensor:
    """What the atomic counting does, but with each bucket's points in the order of their rows."""
    control.note_kernel("sort", "PyTorch's stable sort, because determinism was asked for", {})
    buckets, order = buckets.sort(stable=True)
    starts = torch.searchsorted(buckets, torch.arange(table.numel(), device=table.device))
    table.copy_(starts.view_as(table) - starts.view_as(table)[:, :1])
    places = order.argsort()
    return (places - starts[buckets[places]]).int()


def _build(batch: Batch, r2: float, stored_r2: Tensor | None, widening: float, grid: Grid) -> None:
    (points, bounds, size), (table, cells) = batch, grid
    if size.rows == 0 or size.clouds == 0:
        layout.zero(table, cells)
        return
    clear, place, block_totals, running_sum, blocks = _launches(
        points.get_device(), size, points.shape[-1], r2, widening
    )
    given, ranks = (points, bounds, stored_r2), table.new_empty(size.rows)
    if torch.are_deterministic_algorithms_enabled():
        buckets = torch.empty_like(ranks, dtype=torch.int64)
        place(*given, None, buckets, None)
        ranks = _rank_in_order(buckets, table.view(size.tables, -1))
    else:
        totals = table.new_empty(blocks) if blocks > size.tables else None
        clear(table)
        place(*given, table, ranks, None)
        if totals is not None:
            block_totals(table, totals)
        running_sum(table, totals)
    place(*given, table, ranks, cells)


def build(batch: Batch, r2: float, stored_r2: Tensor | None = None, widening: float = 1.0) -> Grid:
    """A grid whose cells are `widening` times the usual width."""
    grid = clouds.empty_grid(batch.points, batch.bounds)
    _build(batch, r2, stored_r2, widening, grid)
    return grid


def point_grid(points: Tensor, bounds: Tensor | None, r2: float, starts: Tensor, cells: Tensor) -> None:
    _build(clouds.batch(points, bounds), r2, None, 1.0, Grid(starts, cells))
