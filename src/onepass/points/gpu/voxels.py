"""Grouping points by voxel, with one wait for the device.

A point's key numbers its voxel within the batch's bounding box. One counting pass puts the points into about as many
buckets as there are points, by the high bits of their keys, and a point then finds its place among the few of its
bucket. A cloud that leaves a bucket crowded, as a far outlier does, is sorted by PyTorch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, plan, wide
from onepass.points.clouds import Sizes
from onepass.points.gpu.batches import Point, located
from onepass.points.gpu.grid import grid_block_totals, grid_running_sum, sum_before
from onepass.points.voxels import Voxels, by_sorting
from onepass.runtime import control, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin

_PARTS, _BLOCK = 256, 512  # programs that find the bounding box, and points for each of the others
# The summary: the numbers of voxels and of members, whether a sort is needed, a key's low bits, and a cloud's keys.
_VOXELS, _MEMBERS, _REFUSED, _LOW_BITS, _CLOUD_KEYS = (tl.constexpr(at) for at in range(5))
_SUMMARY, _SIZES = 8, ["clouds", "width", "rows", "buckets"]


@triton.jit(do_not_specialize=_SIZES)
def voxel_box(
    points: tl.tensor,
    bounds: tl.tensor,
    table: tl.tensor,
    boxes: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    buckets: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program's low corner and negated high corner. It also clears the table."""
    begin()
    start, step, lanes = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK, tl.arange(0, BLOCK)
    for left in range(start, buckets, step):
        tl.store(table + left + lanes, 0)
    far = tl.full((BLOCK,), float("inf"), points.dtype.element_ty)
    box = far, far, far, far, far, far
    for left in range(start, rows, step):
        _, x, y, z = located(
            points, bounds, Sizes(clouds, width, rows), tl.minimum(left + lanes, rows - 1), AXES, PACKED
        )
        sides, grown = (x, y, z, -x, -y, -z), ()
        for side in tl.static_range(6):
            grown += (tl.where((x == x) & (sides[side] < box[side]), sides[side], box[side]),)
        box = grown
    for side in tl.static_range(6):
        tl.store(boxes + side * tl.num_programs(0) + tl.program_id(0), tl.min(box[side]))


@triton.jit(do_not_specialize=_SIZES)
def voxel_count(
    points: tl.tensor,
    bounds: tl.tensor,
    table: tl.tensor,
    boxes: tl.tensor,
    summary: tl.tensor,
    keys: tl.tensor,
    ranks: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    buckets: tl.tensor,
    side: tl.float64,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """What is in no voxel gets the key -1, as does all if keys would need more than 31 low bits, or not be exact."""
    begin()
    row, side = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.full((), side, tl.float64)
    place = located(points, bounds, Sizes(clouds, width, rows), tl.minimum(row, rows - 1), AXES, PACKED)
    point, key, cloud_keys = Point(place.x, place.y, place.z), place.cloud.to(tl.float64), tl.full((), 1, tl.float64)
    sides = tl.arange(0, 8)
    corners = tl.min(tl.load(boxes + tl.minimum(sides, 5)[:, None] * PARTS + tl.arange(0, PARTS)[None, :]), 1)
    cells = tl.floor(tl.where(sides < 3, corners, -corners).to(tl.float64) / side)
    for axis in tl.static_range(AXES):
        low = tl.sum(tl.where(sides == axis, cells, 0.0))
        extent = tl.sum(tl.where(sides == 3 + axis, cells, 0.0)) - low + 1
        key, cloud_keys = key * extent + (tl.floor(point[axis].to(tl.float64) / side) - low), cloud_keys * extent
    per_bucket = cloud_keys * clouds / (buckets - 1)  # the last stays empty, to say where the others end
    fits = (cloud_keys >= 1) & (cloud_keys * clouds < 2.0**52) & (per_bucket < 2.0**31)
    low_bits = tl.maximum((tl.where(fits, per_bucket, 0.0).to(tl.int64, bitcast=True) >> 52) - 1022, 0)
    real = (row < tl.where(fits, rows, 0)) & (place.x == place.x)
    key = tl.where(real, key, -1.0).to(tl.int64)
    tl.store(ranks + row, tl.atomic_add(table + (key >> low_bits), 1, real, sem="relaxed"), real)
    tl.store(keys + row, key, row < rows)
    if tl.program_id(0) == 0:
        tl.store(summary + _REFUSED, tl.where(fits, 0, 1))
        tl.store(summary + _LOW_BITS, low_bits)
        tl.store(summary + _CLOUD_KEYS, tl.where(fits, cloud_keys, 0.0))


@triton.jit(do_not_specialize=["rows"])
def voxel_place(
    table: tl.tensor,
    summary: tl.tensor,
    keys: tl.tensor,
    ranks: tl.tensor,
    placed: tl.tensor,
    rows: tl.tensor,
    CROWDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An entry has its key's low bits above its row, and the first of a bucket has its sign set."""
    begin()
    row, low_bits = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(summary + _LOW_BITS)
    key = tl.load(keys + row, row < rows, -1)
    bucket, rank = key >> low_bits, tl.load(ranks + row, key >= 0, 0)
    entry = (rank == 0).to(tl.int64) << 63 | (key - (bucket << low_bits)) << 32 | row
    tl.store(placed + tl.load(table + bucket, key >= 0) + rank, entry, key >= 0)
    if tl.max(rank) >= CROWDED:
        tl.store(summary + _REFUSED, 1)


@triton.jit
def _member_count(table: tl.tensor, summary: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(summary + _REFUSED) == 0, tl.load(table + buckets - 1), 0)


@triton.jit(do_not_specialize=["buckets"])
def voxel_order(
    table: tl.tensor,
    summary: tl.tensor,
    placed: tl.tensor,
    members: tl.tensor,
    heads: tl.tensor,
    buckets: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """By key and then by row. `heads` gets 1 for the first of a voxel, and 0 in all its other places."""
    begin()
    UNSIGNED: tl.constexpr = 2**63 - 1
    at, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), _member_count(table, summary, buckets)
    live = at < count
    entry = tl.load(placed + at, live, -1)
    own, place, first = entry & UNSIGNED, at + 0, at < count
    before, after, distance = entry >= 0, at < count, count * 0
    while tl.max((before | after).to(tl.int32)) != 0:  # outwards, to both ends of the bucket
        for _ in tl.static_range(4):
            distance += 1
            left, right = (
                tl.load(placed + at - distance, before, -1),
                tl.load(placed + at + distance, after & (at + distance < count), -1),
            )
            after &= right >= 0
            left_lower, right_lower = before & ((left & UNSIGNED) < own), after & (right < own)
            place += right_lower.to(tl.int32) - (before & ~left_lower).to(tl.int32)
            first &= ~(
                (left_lower & ((left & UNSIGNED) >> 32 == own >> 32)) | (right_lower & (right >> 32 == own >> 32))
            )
            before &= left >= 0
    tl.store(members + place, own.to(tl.int32), live)
    tl.store(heads + place, first.to(tl.int32))


@triton.jit(do_not_specialize=["buckets"])
def voxel_starts(
    table: tl.tensor,
    summary: tl.tensor,
    heads: tl.tensor,
    totals: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    buckets: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """It writes the first two offsets, which are all that a single cloud has."""
    begin()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head, before = tl.load(heads + at), sum_before(totals, 0, tl.program_id(0))
    tl.store(starts + before + tl.cumsum(head) - 1, at, head != 0)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        count, members = before + tl.sum(head), _member_count(table, summary, buckets)
        tl.store(starts + count, members)
        tl.store(summary + _VOXELS, count)
        tl.store(summary + _MEMBERS, members)
        tl.store(offsets + tl.arange(0, 2), tl.arange(0, 2) * count)


class _Allocators(NamedTuple):
    table: Callable[[], Tensor]
    totals: Callable[[], Tensor]
    ranks: Callable[[], Tensor]
    boxes: Callable[[], Tensor]
    summary: Callable[[], Tensor]
    per_point: Callable[[], Tensor]
    starts: Callable[[], Tensor]
    offsets: Callable[[], Tensor]


class _Steps(NamedTuple):
    """Bound launches: the host takes about as long over them as the GPU does."""

    box: Callable[..., object]
    count: Callable[..., object]
    table_totals: Callable[..., object]
    running_sum: Callable[..., object]
    place: Callable[..., object]
    order: Callable[..., object]
    head_totals: Callable[..., object]
    starts: Callable[..., object]
    new: _Allocators


@prepared
def _steps(
    where: torch.device, size: Sizes, axes: int, side: float, dtype: torch.dtype, ragged: bool, bound: bool
) -> _Steps:
    scan, buckets = plan.SCAN_BLOCK, max(plan.SCAN_BLOCK, 1 << plan.table_bits(size.rows))
    blocks, spans, each = buckets // scan, layout.cdiv(size.rows, scan), layout.cdiv(size.rows, _BLOCK)
    kind: dict[str, Any] = {"AXES": axes, "PACKED": size.width == 0, "num_warps": 8}
    scanning: dict[str, Any] = {"BLOCK": scan, "num_warps": 8}
    index, short, long = -1 if where.index is None else where.index, torch.int32, torch.int64
    cloud = dtype, long if ragged else None, short, dtype

    def step(kernel: Any, programs: int, like: tuple[Any, ...], *scalars: Any, **constants: Any) -> Any:
        launch = Launch(kernel, index, (programs,), f"a counting sort into {buckets} buckets", *scalars, **constants)
        return launch.bind(*like) if bound else launch

    def new(length: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        return layout.workspace((length,), dtype, where)

    return _Steps(
        step(voxel_box, _PARTS, cloud, *size, buckets, **kind, BLOCK=4 * _BLOCK),
        step(voxel_count, each, (*cloud, long, long, short), *size, buckets, side, **kind, PARTS=_PARTS, BLOCK=_BLOCK),
        step(grid_block_totals, blocks, (short, short), **scanning),
        step(grid_running_sum, blocks, (short, short), blocks, **scanning),
        step(
            voxel_place,
            each,
            (short, long, long, short, long),
            size.rows,
            CROWDED=plan.CROWDED,
            BLOCK=_BLOCK,
            num_warps=16,
        ),
        step(voxel_order, spans * scan // 128, (short, long, long, long, short), buckets, BLOCK=128),
        step(grid_block_totals, spans, (short, short), **scanning),
        step(voxel_starts, spans, (short, long, short, short, long, long), buckets, **scanning),
        _Allocators(
            table=new(buckets, short),
            totals=new(blocks, short),
            ranks=new(spans * scan, short),
            boxes=new(6 * _PARTS, dtype),
            summary=new(_SUMMARY, long),
            per_point=new(size.rows, long),
            starts=new(size.rows + 1, long),
            offsets=new(size.clouds + 1, long),
        ),
    )


def group(points: Tensor, bounds: Tensor | None, side: float) -> Voxels:
    cloud, bounds, size = clouds.batch(points, bounds)
    if wide.is_wide(points) or 0 in (size.rows, size.clouds):
        return by_sorting(points, bounds, side)
    run = _steps(
        points.device, size, points.shape[-1], side, points.dtype, bounds is not None, control.current.get() is None
    )
    new = run.new
    run.box(cloud, bounds, table := new.table(), boxes := new.boxes())
    run.count(cloud, bounds, table, boxes, summary := new.summary(), keys := new.per_point(), ranks := new.ranks())
    run.table_totals(table, totals := new.totals())
    run.running_sum(table, totals)
    run.place(table, summary, keys, ranks, placed := new.per_point())
    run.order(table, summary, placed, members := new.per_point(), heads := ranks)
    run.head_totals(heads, totals)
    run.starts(table, summary, heads, totals, starts := new.starts(), offsets := new.offsets())
    count, found, refused, _, cloud_keys, *_ = summary.tolist()
    if refused:
        return by_sorting(points, bounds, side)
    starts.resize_(count + 1)
    if found < size.rows:
        members.resize_(found)
    if size.clouds > 1:
        firsts = torch.arange(size.clouds + 1, device=keys.device) * cloud_keys
        torch.searchsorted(keys[members[starts[:-1]]], firsts, out=offsets)
    return Voxels(offsets, starts, members)


def voxel_members(points: Tensor, bounds: Tensor | None, side: float, *results: Tensor) -> None:
    for result, value in zip(results, group(points, bounds, side), strict=True):
        result.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
