"""Farthest-point sampling, with one program a cloud, so that no program waits for another.

A point's key is the bits of its squared distance from the nearest sample, or -1 if it cannot be chosen. Tensors of
shape (WARPS, 32) have one element in each thread, so reducing their last axis needs no barrier.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, plan, wide
from onepass.points.arguments import (
    FarthestSamples,
)
from onepass.points.clouds import Sizes
from onepass.points.gpu import tree
from onepass.points.gpu.batches import NOBODY, bits_of, coordinates, row_in, rows_of, squared
from onepass.points.gpu.tree import box_key, corners, read_records
from onepass.points.gpu.wide import farthest
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin

_SIZES = ["clouds", "width", "rows", "total", "start"]


@triton.jit
def _farthest(keys: tl.tensor, rows: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    top = tl.max(keys, axis)
    return top, tl.min(tl.where(keys == tl.expand_dims(top, axis), rows, NOBODY), axis)


@triton.jit
def _farthest_of_all(keys: tl.tensor, rows: tl.tensor) -> tl.tuple:
    keys, rows = _farthest(keys, rows, 1)
    if keys.dtype == tl.int64:
        return _farthest(keys, rows, 0)
    else:  # one exchange between the warps
        both = tl.max(keys.to(tl.int64) << 32 | (rows ^ NOBODY).to(tl.int64), 0)
        return (both >> 32).to(tl.int32), both.to(tl.int32) ^ NOBODY


@triton.jit
def _farthest_held(keys: tl.tensor, rows: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    HELD: tl.constexpr = keys.shape[0] // WARPS // 32
    keys, rows = _farthest(tl.reshape(keys, (HELD, WARPS, 32)), tl.reshape(rows, (HELD, WARPS, 32)), 0)
    return _farthest_of_all(keys, rows)


@triton.jit
def _task(
    bounds: tl.tensor,
    starts: tl.tensor,
    sample_bounds: tl.tensor,
    size: Sizes,
    total: tl.tensor,
    start: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """The rows of this program's cloud, the places of its samples, and the row to start at."""
    cloud = tl.program_id(0)
    first, last = rows_of(bounds, size, cloud, PACKED)
    at, end = rows_of(sample_bounds, Sizes(size.clouds, total // size.clouds, total), cloud, True)
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + cloud), -1), last - first).to(tl.int32)
    return first, last, at, end, first + start


@triton.jit(do_not_specialize=_SIZES)
def farthest_held(
    points: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    sample_bounds: tl.tensor,
    out: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    LOCAL: tl.constexpr,
    HELD: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """A sample's own key becomes 0, so none has to be struck off until all that remain are copies of samples."""
    begin()
    first, last, begun, end, wanted = _task(
        bounds, starts, sample_bounds, Sizes(clouds, width, rows), total, start, PACKED
    )
    end = end if last - first <= HELD * WARPS * 32 else begun
    row, base = first + tl.arange(0, HELD * WARPS * 32), first if LOCAL else 0
    x, y, z = coordinates(points, tl.minimum(row, rows - 1), AXES)
    real = (row < last) & (x == x)
    x, y, z = tl.where(real, x, 0.0), tl.where(real, y, 0.0), tl.where(real, z, 0.0)
    keys = tl.where(real, bits_of(tl.full(x.shape, float("inf"), x.dtype)), -1)
    top, winner = _farthest_held(keys + (real & (row == wanted)).to(keys.dtype), row, WARPS)
    at = begun + 0
    while (at < end) & (top > 0):
        tl.store(out + at, winner - base)
        at, sample = at + 1, points + AXES * winner.to(tl.int64)
        dz = z - tl.load(sample + 2) if AXES == 3 else z
        keys = tl.minimum(keys, bits_of(squared(x - tl.load(sample), y - tl.load(sample + 1), dz)))
        top, winner = _farthest_held(keys, row, WARPS)
    if (at < end) & (top == 0):
        tl.debug_barrier()
        for done in range(begun, at):
            keys = tl.where(row == tl.load(out + done).to(tl.int32) + base, -1, keys)
        for rest in range(at, end):
            top, winner = _farthest_held(keys, row, WARPS)
            tl.store(out + rest, winner - base, top == 0)
            keys = tl.where(row == winner, -1, keys)


@triton.jit(do_not_specialize=[*_SIZES, "smallest"])
def farthest_pruned(
    points: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    sample_bounds: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    all_keys: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    stride: tl.tensor,
    smallest: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    LOCAL: tl.constexpr,
    UNROLL: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """The tree's records are cut into buckets. Each thread holds one's box, its largest key and the row that has it.

    A sample can only lower a key if it is nearer than that to the box. Each warp goes through its own such buckets, and
    buckets that are neighbours belong to different warps. Clouds of up to `smallest` are left to `farthest_held`.
    """
    begin()
    first, last, at, end, wanted = _task(
        bounds, starts, sample_bounds, Sizes(clouds, width, rows), total, start, PACKED
    )
    if last - first <= smallest:
        return
    warp, lane = tl.arange(0, WARPS), tl.arange(0, 32)[None, :] + tl.zeros((WARPS, 1), tl.int32)
    span, far = tl.cdiv(last - first, 32 * 32 * WARPS) * 32, tl.full((WARPS, 32), float("inf"), points.dtype.element_ty)
    box, owners, seen, wide = (far, far, far, far, far, far), lane * 0 + NOBODY, lane < 0, stride.to(tl.int64)
    for slot in range(32):
        sides, lowest = (far, far, far, far, far, far), lane * 0 + NOBODY
        for offset in range(0, span, 32):
            place = first + (slot * WARPS + warp[:, None]) * span + offset + lane
            x, y = tl.load(records + place, place < last, float("nan")), tl.load(records + wide + place, place < last)
            z, row = (
                tl.load(records + 2 * wide + place, place < last),
                row_in(tl.load(records + 3 * wide + place, place < last)),
            )
            real = (x == x) & (first <= row) & (row < last)
            tl.store(all_keys + place, tl.where(real, bits_of(far), -1), place < last)
            point, joined = corners(x, y, z, real), ()
            for side in tl.static_range(6):
                joined += (tl.minimum(sides[side], point[side]),)
            sides, lowest, seen = (
                joined,
                tl.minimum(lowest, tl.where(real, row, NOBODY)),
                seen | (real & (row == wanted)),
            )
        filled = ()
        for side in tl.static_range(6):
            filled += (tl.where(lane == slot, tl.min(sides[side], 1)[:, None], box[side]),)
        box, owners = filled, tl.where(lane == slot, tl.min(lowest, 1)[:, None], owners)
    tops = tl.where(owners != NOBODY, bits_of(far), -1)
    top, winner = _farthest_of_all(tops, owners)
    winner = tl.where(tl.max(seen.to(tl.int32)) != 0, wanted, winner)

    while (at < end) & (top >= 0):
        tl.store(out + at, winner - (first if LOCAL else 0))
        at, sample = at + 1, coordinates(points, winner, AXES)
        stale = (box_key(box, sample) < tops) | (owners == winner)
        tl.debug_barrier()
        for _ in range(tl.max(tl.sum(stale.to(tl.int32), 1), 0)):
            slots = tl.min(tl.where(stale, lane, 32), 1)[:, None]
            begun, best, who = first + (slots * WARPS + warp[:, None]) * span, tops * 0 - 1, lane * 0 + NOBODY
            for offset in range(0, span, 32 * UNROLL):
                loaded = ()
                for i in tl.static_range(UNROLL):
                    place = begun + offset + 32 * i + lane
                    live = place < tl.minimum(begun + span, last)
                    loaded += (
                        (place, tl.load(all_keys + place, live, -1))
                        + read_records(records, stride, place, live, sample),
                    )
                for i in tl.static_range(UNROLL):
                    where, old, distance, which = loaded[i]
                    key = tl.where((old < 0) | (which == winner), -1, tl.minimum(old, bits_of(distance)))
                    tl.store(all_keys + where, key, key != old)
                    who = tl.where((key > best) | ((key == best) & (key >= 0) & (which < who)), which, who)
                    best = tl.maximum(best, key)
            new_top, new_owner = _farthest(best, who, 1)
            tops, owners = (
                tl.where(lane == slots, new_top[:, None], tops),
                tl.where(lane == slots, new_owner[:, None], owners),
            )
            stale &= lane != slots
        top, winner = _farthest_of_all(tops, owners)


class _Launches(NamedTuple):
    held: Launch | None
    pruned: Launch | None


@prepared
def _launch(index: int, size: Sizes, local: bool, axes: int, itemsize: int, total: int, start: int) -> _Launches:
    held, pruned, smallest = None, None, 0
    for chosen in plan.sampling(size.width or size.rows, -(-size.rows // size.clouds), itemsize, device.facts(index)):
        first = index, (size.clouds,), chosen.reason, *size, total, start
        kind: dict[str, Any] = {"AXES": axes, "PACKED": size.width == 0, "LOCAL": local, "WARPS": chosen.warps}
        kind |= {"num_warps": chosen.warps, "num_stages": 1}
        if chosen.held:
            held, smallest = Launch(farthest_held, *first, HELD=chosen.held, **kind), chosen.held * chosen.warps * 32
        else:
            stride = clouds.record_stride(size.rows)
            pruned = Launch(farthest_pruned, *first, stride, smallest, UNROLL=chosen.unroll, **kind)
    return _Launches(held, pruned)


def farthest_samples(args: FarthestSamples, indices: Tensor) -> None:
    points, bounds, records, starts, sample_bounds, start, total = args
    cloud = clouds.batch(points, bounds)
    size = cloud.size
    indices.fill_(-1)
    if 0 in (size.rows, size.clouds, total):
        return
    if wide.is_wide(points):
        return farthest(cloud, layout.packed(starts), layout.packed(sample_bounds), start, indices)
    tensors = cloud.points, cloud.bounds, layout.packed(starts), layout.packed(sample_bounds), indices
    local, axes = points.dim() == 3, points.shape[-1]
    held, pruned = _launch(points.get_device(), size, local, axes, points.element_size(), total, start)
    if held is not None:
        held(*tensors)
    if pruned is not None:
        keys = points.new_empty(size.rows, dtype=torch.int64 if points.dtype == torch.float64 else torch.int32)
        pruned(*tensors, tree.build(cloud).records if records is None else records, keys)
