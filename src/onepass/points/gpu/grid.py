"""Building the cell grid on the device, and looking a query up in it. `constants.py` describes the grid."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import constants, plan
from onepass.runtime import layout
from onepass.runtime.gpu_math import begin
from onepass.runtime.launch import Launch, prepared

_WIDTH_MARGIN, _FAR = tl.constexpr(constants.WIDTH_MARGIN), tl.constexpr(constants.FAR)
_FAR_BITS, _FAR_SHIFT = tl.constexpr(constants.FAR_BITS), tl.constexpr(constants.FAR_SHIFT)
_HASH_Y, _HASH_Z = tl.constexpr(constants.HASH_Y), tl.constexpr(constants.HASH_Z)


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
def coordinates(points: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """x, y and z, with x made NaN if any is not finite. Such a point then fails every test, even at radius inf."""
    at = points + 3 * index.to(tl.int64)
    x, y, z = tl.load(at, mask), tl.load(at + 1, mask), tl.load(at + 2, mask)
    return x + (x * 0.0 + y * 0.0 + z * 0.0), y, z


@triton.jit
def _cell(coordinate: tl.tensor, per_unit: tl.tensor) -> tl.tensor:
    scaled = coordinate.to(tl.float64) * per_unit
    number = ((tl.abs(scaled) + _FAR).to(tl.int64, bitcast=True) - _FAR_BITS) >> _FAR_SHIFT
    return tl.where(scaled < 0, ~number, number)


@triton.jit
def _hashed(x: tl.tensor, y: tl.tensor, z: tl.tensor, per_unit: tl.tensor) -> tl.tuple:
    return _cell(x, per_unit).to(tl.int32), _cell(y, per_unit) * _HASH_Y + _cell(z, per_unit) * _HASH_Z


@triton.jit
def _bucket(along: tl.tensor, across: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return (((across >> 32).to(tl.int32) >> (32 - bits)) + along) & ((1 << bits) - 1)


@triton.jit
def runs_around(
    starts: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, per_unit: tl.tensor, P: tl.tensor, bits: tl.tensor
) -> tl.tuple:
    """The nine runs of sorted points around a query, laid end to end: where each ends, its offset, and their total."""
    along, across = _hashed(x, y, z, per_unit)
    ends, offsets, total = (), (), 0
    for run in tl.static_range(9):
        first = _bucket(along - 1, across + tl.cast(run % 3 - 1, tl.int64) * _HASH_Y
                        + tl.cast(run // 3 - 1, tl.int64) * _HASH_Z, bits)  # fmt: skip
        after = (first + 3) & ((1 << bits) - 1)
        start = tl.load(starts + first)
        offsets += (start - total,)
        total += tl.load(starts + after) - start + tl.where(after < first, P, 0)  # a run may wrap round the table
        ends += (total,)
    return ends, offsets, total


@triton.jit
def candidates(
    cells: tl.tensor, n: tl.tensor, mask: tl.tensor, ends: tl.tuple, offsets: tl.tuple, P: tl.tensor
) -> tl.tuple:
    """x, y, z and index of candidates `n` of `runs_around`."""
    at = tl.where(n >= ends[0], offsets[1], offsets[0])
    for run in tl.static_range(2, 9):
        at = tl.where(n >= ends[run - 1], offsets[run], at)
    at += n
    at = tl.where(at >= P, at - P, at).to(tl.int64)
    record = tl.load(cells + 4 * at[:, None] + tl.arange(0, 4)[None, :], mask[:, None])
    even, odd = tl.split(tl.reshape(record, (n.shape[0], 2, 2)))
    x, z = tl.split(even)
    y, index = tl.split(odd)
    return x, y, z, index.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True).to(tl.int32)


@triton.jit(do_not_specialize=["count"])
def grid_clear(counts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counts + at, 0, at < count // 16 * 16)


@triton.jit(do_not_specialize=["total", "P", "bits"])
def grid_place(
    points: tl.tensor, stored_r2: tl.tensor, table: tl.tensor, ranks: tl.tensor, cells: tl.tensor,
    total: tl.tensor, P: tl.tensor, bits: tl.tensor, r2: tl.float64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Without `cells`, count each bucket's points and rank them; with it, copy them to where `table` says."""
    begin()
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, cloud, index = i < total, i // P, i % P
    x, y, z = coordinates(points, i, live)
    along, across = _hashed(x, y, z, cells_per_unit(squared_radius(r2, stored_r2, points)))
    # Points that are not finite are dealt out evenly, so that NaN padding slows no query.
    table += (cloud.to(tl.int64) << bits) + tl.where(x == x, _bucket(along, across, bits), index)
    if cells is None:
        tl.store(ranks + i, tl.atomic_add(table, 1, live, sem="relaxed"), live)
    else:
        at = (i - index + tl.load(table, live) + tl.load(ranks + i, live)).to(tl.int64)
        tag = (index.to(tl.int64) if x.dtype == tl.float64 else index).to(x.dtype, bitcast=True)
        record = tl.reshape(tl.join(tl.join(x, z), tl.join(y, tag)), (BLOCK, 4))
        tl.store(cells + 4 * at[:, None] + tl.arange(0, 4)[None, :], record, live[:, None])


@triton.jit
def grid_block_totals(counts: tl.tensor, totals: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin()
    block = tl.program_id(0)
    tl.store(totals + block, tl.sum(tl.load(counts + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK))))


@triton.jit(do_not_specialize=["blocks"])
def grid_running_sum(counts: tl.tensor, totals: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Turn each count into the number of points before its bucket, within a cloud of `blocks` blocks."""
    begin()
    block = tl.program_id(0)
    counts += block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    here = tl.load(counts)
    before = tl.cumsum(here) - here
    if totals is not None:
        earlier = tl.zeros((1024,), tl.int32)
        for start in range(block - block % blocks, block, 1024):
            at = start + tl.arange(0, 1024)
            earlier += tl.load(totals + at, at < block, 0)
        before += tl.sum(earlier)
    tl.store(counts, before)


@prepared
def _launches(index: int, B: int, P: int, r2: float) -> tuple[Launch, ...]:
    bits = plan.table_bits(P)
    block = min(plan.SCAN_BLOCK, 1 << bits)
    blocks, reason = (1 << bits) // block, f"a table of {1 << bits} buckets for each cloud"
    return (
        Launch(grid_clear, index, (layout.cdiv(B << bits, 2048),), reason, B << bits, BLOCK=2048),
        Launch(grid_place, index, (layout.cdiv(B * P, 256),), reason, B * P, P, bits, r2, BLOCK=256, num_warps=4),
        Launch(grid_block_totals, index, (B * blocks,), reason, BLOCK=block, num_warps=8),
        Launch(grid_running_sum, index, (B * blocks,), reason, blocks, BLOCK=block, num_warps=8),
    )


def build(points: Tensor, r2: float, stored_r2: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where each bucket starts, and the points in bucket order as records of x, y, z and index."""
    B, P, _ = points.shape
    clear, place, block_totals, running_sum = _launches(points.get_device(), B, P, r2)
    table = points.new_empty(B << plan.table_bits(P), dtype=torch.int32)
    ranks, cells = table.new_empty(B * P), points.new_empty((B * P, 4))
    totals = table.new_empty(running_sum.grid[0]) if running_sum.grid[0] > B else None
    clear(table)
    place(points, stored_r2, table, ranks, None)
    if totals is not None:
        block_totals(table, totals)
    running_sum(table, totals)
    place(points, stored_r2, table, ranks, cells)
    return table, cells
