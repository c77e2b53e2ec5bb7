"""Searching and sampling wide points on a GPU. `points/wide.py` says what those are."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import plan
from onepass.points.clouds import Batch, Sizes
from onepass.points.gpu import ranking
from onepass.points.gpu.batches import NOBODY, bits_of, rows_of
from onepass.points.gpu.ranking import TopK
from onepass.points.gpu.walk import limit
from onepass.points.wide import Scan, Task, columns_of
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin


@triton.jit
def _distances(
    columns: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    centres: tl.tuple,
    step: tl.tensor,
    axes: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tuple:
    """From the points `row` to each of some others, whose coordinates lie `step` apart from `centres` on."""
    at, sums = columns + tl.minimum(row, rows - 1), ()
    for _ in tl.static_range(len(centres)):
        sums += (tl.zeros(row.shape, columns.dtype.element_ty),)
    for axis in tl.range(axes, loop_unroll_factor=4):
        column, added = tl.load(at + tl.cast(axis, tl.int64) * rows), ()
        for i in tl.static_range(len(centres)):
            offset = column - tl.load(centres[i] + tl.cast(axis, tl.int64) * step)
            added += (sums[i] + (tl.abs(offset) if NORM == 1 else offset * offset),)
        sums = added
    return sums


@triton.jit
def _plain(best: TopK) -> tl.tuple:
    """A record loses its names when it is appended to a tuple, and a loop must carry one type."""
    return best.keys, best.rows, best.worst_key, best.worst_row


@triton.jit(do_not_specialize=["clouds", "width", "rows", "count", "k"])
def wide_search(
    columns: tl.tensor,
    bounds: tl.tensor,
    queries: tl.tensor,
    owners: tl.tensor,
    distances: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    axes: tl.tensor,
    k: tl.tensor,
    r2: tl.float64,
    PACKED: tl.constexpr,
    OWN: tl.constexpr,
    NORM: tl.constexpr,
    INCLUSIVE: tl.constexpr,
    TASK: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """A warp takes GROUP queries, which share each load of STEP points. Past the end, the last query is repeated."""
    begin()
    RANKS: tl.constexpr = TASK == "NEAREST" or TASK == "FIRST"
    r2, low, high = limit(r2, None, columns, INCLUSIVE), rows + 0, rows * 0
    numbers, centres, firsts, lasts, states = (), (), (), (), ()
    for i in tl.static_range(GROUP):
        q = tl.minimum(tl.program_id(0) * GROUP + i, count - 1)
        cloud = tl.load(owners + q).to(tl.int32)
        first, last = rows_of(bounds, Sizes(clouds, width, rows), tl.maximum(cloud, 0), PACKED)
        first, last = tl.where(cloud >= 0, first, rows), tl.where(cloud >= 0, last, 0)
        numbers, centres = numbers + (q,), centres + (queries + q.to(tl.int64) * axes,)
        firsts, lasts, low, high = firsts + (first,), lasts + (last,), tl.minimum(low, first), tl.maximum(high, last)
        if RANKS:
            states += (_plain(ranking.empty(k, bits_of(r2), K)),)
        else:  # where the next neighbour goes
            states += (tl.load(offsets + q) if TASK == "ALL" else tl.full((), 0, tl.int64),)
    for start in range(low, high, STEP):
        row, updated = start + tl.arange(0, STEP), ()
        sums = _distances(columns, rows, row, centres, 1, axes, NORM)
        for i in tl.static_range(GROUP):
            hit = (sums[i] <= r2) & (firsts[i] <= row) & (row < lasts[i])
            if OWN:
                hit &= row != numbers[i]
            if RANKS:
                keys = bits_of(sums[i] if TASK == "NEAREST" else tl.zeros_like(sums[i]))
                updated += (_plain(ranking.offer(TopK(*states[i]), tl.where(hit, keys, ranking.beyond(keys)), row)),)
            else:
                if TASK == "ALL":
                    places = states[i] + tl.cumsum(hit.to(tl.int32)) - 1
                    tl.store(indices + places, row - (0 if PACKED else firsts[i]), hit)
                updated += (states[i] + tl.sum(hit.to(tl.int32)),)
        states = updated
    for i in tl.static_range(GROUP):
        if RANKS:
            ranking.write(
                TopK(*states[i]), distances, indices, numbers[i].to(tl.int64) * k, k, 0 if PACKED else firsts[i]
            )
        elif TASK == "COUNT":
            tl.store(offsets + numbers[i] + 1, states[i])


@prepared
def _search(
    index: int, size: Sizes, count: int, axes: int, k: int, r2: float, itemsize: int, **constants: Any
) -> Launch:
    gpu = device.facts(index)
    places = max(gpu.warp, layout.next_power_of_2(k))
    group = plan.wide_group(count, places, itemsize, gpu)
    grid, scalars = (layout.cdiv(count, group),), (*size, count, axes, k, r2)
    tile: dict[str, Any] = {"GROUP": group, "STEP": 4 * gpu.warp, "K": places, "num_warps": 1, "num_stages": 1}
    return Launch(wide_search, index, grid, "no tree helps here: brute force", *scalars, **constants, **tile)


def scanner(
    search: Scan, task: Task, k: int, distances: Tensor | None, indices: Tensor | None, offsets: Tensor | None
) -> None:
    columns, (count, axes) = search.columns, search.queries.shape
    sizes = search.searched.size, count, axes, k, search.radius_sq, columns.element_size()
    kind = {"PACKED": search.packed, "OWN": search.own, "NORM": search.norm, "INCLUSIVE": search.inclusive}
    launch = _search(columns.get_device(), *sizes, **kind, TASK=task.name)
    launch(columns, search.searched.bounds, search.queries, search.owners, distances, indices, offsets)


@triton.jit(do_not_specialize=["clouds", "width", "rows", "total", "start"])
def wide_farthest(
    columns: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    sample_bounds: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    axes: tl.tensor,
    PACKED: tl.constexpr,
    LOCAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a cloud. A key is the bits of a point's squared distance from the nearest sample, or -1."""
    begin()
    cloud = tl.program_id(0)
    first, last = rows_of(bounds, Sizes(clouds, width, rows), cloud, PACKED)
    at, end = rows_of(sample_bounds, Sizes(clouds, total // clouds, total), cloud, True)
    wanted = first + (start if starts is None else tl.load(starts + cloud))
    far, lowest = (
        bits_of(tl.full((BLOCK,), float("inf"), columns.dtype.element_ty)),
        tl.full((BLOCK,), NOBODY, tl.int32),
    )
    for left in range(first, last, BLOCK):
        row = left + tl.arange(0, BLOCK)
        x = tl.load(columns + row, row < last, float("nan"))
        tl.store(keys + row, tl.where(x == x, far, -1), row < last)
        lowest = tl.minimum(lowest, tl.where(x == x, tl.where(row == wanted, -1, row), NOBODY))
    winner = tl.min(lowest)
    winner = tl.where(winner < 0, wanted, winner).to(tl.int32)
    while (at < end) & (winner != NOBODY):
        tl.store(out + at, winner - (first if LOCAL else 0))
        at, best, who = at + 1, far * 0 - 1, tl.full((BLOCK,), NOBODY, tl.int32)
        tl.debug_barrier()
        for left in range(first, last, BLOCK):
            row = left + tl.arange(0, BLOCK)
            old = tl.load(keys + row, row < last, -1)
            distance = _distances(columns, rows, row, (columns + winner,), rows, axes, 2)[0]
            key = tl.where((old < 0) | (row == winner), -1, tl.minimum(old, bits_of(distance)))
            tl.store(keys + row, key, row < last)
            best, who = tl.maximum(best, key), tl.where(key > best, row, who)
        winner = tl.min(tl.where(best == tl.max(best), who, NOBODY))


@prepared
def _farthest(index: int, size: Sizes, local: bool, axes: int, total: int, start: int) -> Launch:
    kind: dict[str, Any] = {"PACKED": size.width == 0, "LOCAL": local, "BLOCK": 1024, "num_warps": 8, "num_stages": 1}
    return Launch(
        wide_farthest, index, (size.clouds,), "each sample meets every point", *size, total, start, axes, **kind
    )


def farthest(cloud: Batch, starts: Tensor | None, sample_bounds: Tensor | None, start: int, indices: Tensor) -> None:
    points, columns = cloud.points, columns_of(cloud.points)
    keys = points.new_empty(cloud.size.rows, dtype=torch.int64 if points.dtype == torch.float64 else torch.int32)
    launch = _farthest(points.get_device(), cloud.size, points.dim() == 3, len(columns), len(indices), start)
    launch(columns, cloud.bounds, starts, sample_bounds, indices, keys)
