"""The kernel that searches and pools, over the grid or by brute force."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.gpu import grid
from onepass.points.gpu.batches import coordinates, located, rows_of
from onepass.points.gpu.grid import candidates, cells_per_unit, row_in, runs_around, squared_radius
from onepass.runtime import device, layout
from onepass.runtime.gpu_math import aligned, begin, divide, max_nan, widen
from onepass.runtime.launch import Launch, prepared

_NOBODY = tl.constexpr(2**31 - 1)


@triton.jit
def _if_top(values: tl.tensor, index: tl.tensor, top: tl.tensor) -> tl.tensor:
    """`index` where the value is the maximum. A NaN always is."""
    return tl.where((values == top) | (values != values), index, _NOBODY)


@triton.jit
def _just_below(r2: tl.tensor) -> tl.tensor:
    """`d < r2` is `d <= _just_below(r2)`. Below zero come the bits of a NaN, which nothing is under."""
    return (r2.to(tl.int64 if r2.dtype == tl.float64 else tl.int32, bitcast=True) - 1).to(r2.dtype, bitcast=True)


@triton.jit
def _with_position(
    values: tl.tensor, points: tl.tensor, chosen: tl.tensor, place: tl.tuple, weights: tl.tuple, AXES: tl.constexpr
) -> tl.tensor:  # fmt: skip
    for axis in tl.static_range(len(weights)):
        offset = tl.load(points + AXES * chosen.to(tl.int64) + axis) - place[1 + axis]
        values = tl.fma(offset.to(values.dtype)[:, None], weights[axis], values)
    return values


@triton.jit(do_not_specialize=["clouds", "point_width", "point_rows", "query_width", "query_rows", "bits"])
def pool_search(
    points: tl.tensor, point_bounds: tl.tensor, starts: tl.tensor, cells: tl.tensor, queries: tl.tensor,
    query_bounds: tl.tensor, query_order: tl.tensor, features: tl.tensor, weight: tl.tensor, stored_r2: tl.tensor,
    queue: tl.tensor, out: tl.tensor, winners: tl.tensor, counts: tl.tensor, clouds: tl.tensor, point_width: tl.tensor,
    point_rows: tl.tensor, query_width: tl.tensor, query_rows: tl.tensor, C: tl.tensor, stride: tl.tensor,
    bits: tl.tensor, r2: tl.float64, grid_r2: tl.float64, AXES: tl.constexpr, PACKED: tl.constexpr,
    SHARED: tl.constexpr, INCLUSIVE: tl.constexpr, REDUCE: tl.constexpr, STEP: tl.constexpr, HITS: tl.constexpr,
    UNROLL: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """With no grid, it tests every point of a query's cloud. `query_order` is the records of a grid of the queries.

    Only one candidate in seven is a hit, so hits go through the program's slice of `queue`, of 2 * STEP entries, to be
    packed. Their features are then read as full tiles.
    """
    begin()
    COMPUTE: tl.constexpr = tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32
    ADDS: tl.constexpr = REDUCE == "sum" or REDUCE == "mean"
    per_unit = cells_per_unit(squared_radius(grid_r2, stored_r2, points))
    r2, C = squared_radius(r2, stored_r2, points), aligned(C, ALIGN)
    r2 = r2 if INCLUSIVE else _just_below(r2)
    queue += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (2 * STEP)
    channels, weights = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), ()
    for axis in tl.static_range(0 if weight is None else AXES):
        weights += (widen(tl.load(weight + axis * C + channels[None, :], (channels < C)[None, :])),)
    for turn in range(tl.program_id(0), query_rows, tl.num_programs(0)):
        q = (
            tl.cast(turn, tl.int32)
            if query_order is None
            else row_in(tl.load(query_order + 4 * tl.cast(turn, tl.int64) + 3))
        )
        place = located(queries, query_bounds, (clouds, query_width, query_rows), q, AXES, PACKED)
        first, last = rows_of(point_bounds, (clouds, point_width, point_rows), place[0], PACKED)
        count = last - first
        if starts is not None:
            table, held = 0 if SHARED else place[0].to(tl.int64), point_rows if SHARED else point_width
            ends, offsets, count = runs_around(starts + (table << bits), place, per_unit, held, bits, AXES)
        count = tl.where(place[1] == place[1], count, 0)
        best = tl.full((HITS, CHANNELS), 0.0 if ADDS else float("-inf"), COMPUTE)
        owner, queued, found = tl.full((HITS, CHANNELS), _NOBODY, tl.int32), 0, 0
        for base in range(0, count, STEP):
            n = base + tl.arange(0, STEP)
            if starts is not None:
                x, y, z, index = candidates(cells + 4 * table * held, n, n < count, ends, offsets, held)
            else:
                index = tl.minimum(first + n, last - 1)
                x, y, z = coordinates(points, index, AXES)
            dx, dy, dz = x - place[1], y - place[2], z - place[3]
            hit = ((n < count) & (first <= index) & (index < last) & ((dx * dx + dy * dy) + dz * dz <= r2)).to(tl.int32)
            tl.store(queue + queued + tl.cumsum(hit) - 1, index, hit != 0)
            queued += tl.sum(hit)
            if (queued > STEP) | (base + STEP >= count):
                tl.debug_barrier()
                part = tl.zeros((HITS, CHANNELS), COMPUTE)  # short sums first, which keeps a large ball's accurate
                for start in range(0, queued, HITS * UNROLL):
                    chosen, values = (), ()
                    for i in tl.static_range(UNROLL):  # slots past the end repeat the last hit
                        chosen += (tl.load(queue + tl.minimum(start + i * HITS + tl.arange(0, HITS), queued - 1)),)
                    for i in tl.static_range(UNROLL):
                        at = features + chosen[i].to(tl.int64)[:, None] * aligned(stride, ALIGN) + channels[None, :]
                        value = widen(tl.load(at, (channels < C)[None, :]))
                        value = _with_position(value, points, chosen[i], place, weights, AXES)
                        values += (value * -1.0 if REDUCE == "min" else value,)
                    if ADDS:
                        for i in tl.static_range(UNROLL):
                            part += tl.where((start + i * HITS + tl.arange(0, HITS) < queued)[:, None], values[i], 0.0)
                    else:
                        better = max_nan(best, values[0])
                        for i in tl.static_range(1, UNROLL):
                            better = max_nan(better, values[i])
                        if winners is not None:
                            owner = _if_top(best, owner, better)
                            for i in tl.static_range(UNROLL):
                                owner = tl.minimum(owner, _if_top(values[i], chosen[i][:, None], better))
                        best = better
                if ADDS:
                    best += part
                tl.debug_barrier()
                queued, found = 0, found + queued
        top, at = tl.sum(best, 0) if ADDS else tl.reduce(best, 0, max_nan), q.to(tl.int64) * C + channels
        pooled = divide(top, tl.cast(found, COMPUTE)) if REDUCE == "mean" else top * -1.0 if REDUCE == "min" else top
        tl.store(out + at, tl.where(found != 0, pooled, 0.0), channels < C)
        if winners is not None:
            tl.store(
                winners + at, tl.where(found != 0, tl.min(_if_top(best, owner, top[None, :]), 0), -1), channels < C
            )
        if counts is not None:
            tl.store(counts + q, found, tl.program_id(1) == 0)


@prepared
def _launch(
    index: int, itemsize: int, searched: clouds.Sizes, centres: clouds.Sizes, axes: int, C: int, stride: int,
    radii: tuple[float, float], inclusive: bool, reduce: str, weighted: bool,
) -> tuple[plan.Search, Launch]:  # fmt: skip
    B = searched.clouds
    chosen = plan.search(
        B, layout.cdiv(searched.rows, B), layout.cdiv(centres.rows, B), C, itemsize, device.facts(index)
    )
    strips = max(1, layout.cdiv(C, chosen.channels))
    return chosen, Launch(
        pool_search, index, (layout.cdiv(chosen.programs, strips), strips), chosen.reason, *searched, *centres[1:], C,
        stride, searched.bits, *radii, AXES=axes, PACKED=searched.width == 0 or centres.width == 0,
        SHARED=searched.width == 0, INCLUSIVE=inclusive, REDUCE=reduce, STEP=chosen.step, HITS=chosen.hits,
        UNROLL=chosen.unroll, CHANNELS=chosen.channels, ALIGN=layout.alignment(C, stride), num_warps=chosen.warps,
        num_stages=1, maxnreg=128 if weighted else chosen.registers,
    )  # fmt: skip


def pool_balls(
    features: Tensor, points: Tensor, queries: Tensor, weight: Tensor | None, point_bounds: Tensor | None,
    query_bounds: Tensor | None, stored_r2: Tensor | None, starts: Tensor | None, cells: Tensor | None, r2: float,
    grid_r2: float, inclusive: bool, reduce: str, keep: bool, counted: bool, output: Tensor, winners: Tensor | None,
    counts: Tensor | None,
) -> None:  # fmt: skip
    searched, centres, C = clouds.sizes(points, point_bounds), clouds.sizes(queries, query_bounds), features.shape[-1]
    if 0 in (searched.rows, centres.rows, searched.clouds):
        layout.zero(output, counts)
        if winners is not None:
            winners.fill_(-1)
        return
    if stored_r2 is not None and stored_r2.device != points.device:  # it is on the CPU, so this is no sync
        r2 = grid_r2 = stored_r2.item()
        stored_r2 = None
    features, stride = layout.rows(features, C) if C else (features, 0)
    chosen, launch = _launch(
        points.get_device(), features.element_size(), searched, centres, points.shape[-1], C, stride, (r2, grid_r2),
        inclusive, reduce, weight is not None,
    )  # fmt: skip
    points, queries, point_bounds, query_bounds = map(layout.packed, (points, queries, point_bounds, query_bounds))
    if starts is None and chosen.grid:
        starts, cells = grid.build(points, point_bounds, r2, stored_r2)
    order = grid.build(queries, query_bounds, r2, stored_r2, plan.QUERY_CELLS)[1] if chosen.ordered else None
    queue = points.new_empty(launch.grid[0] * launch.grid[1] * 2 * chosen.step, dtype=torch.int32)
    launch(
        points, point_bounds, starts, cells, queries, query_bounds, order, features, layout.packed(weight), stored_r2,
        queue, output, winners, counts,
    )  # fmt: skip
