"""The kernel that searches and pools, over the grid or by brute force."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.gpu import grid
from onepass.points.gpu.batches import NOBODY, located, row_in
from onepass.points.gpu.grid import cells_per_unit, squared_radius
from onepass.points.gpu.walk import around, limit, tested
from onepass.runtime import device, layout
from onepass.runtime.gpu_math import aligned, begin, divide, max_nan, widen
from onepass.runtime.launch import Launch, prepared


@triton.jit
def if_top(values: tl.tensor, index: tl.tensor, top: tl.tensor) -> tl.tensor:
    """`index` where the value is the maximum. A NaN always is."""
    return tl.where((values == top) | (values != values), index, NOBODY)


@triton.jit
def _enqueue(queue: tl.tensor, queued: tl.tensor, tiles: tl.tuple) -> tl.tensor:
    """Append the hits of up to four tiles. Each has a byte of one running sum."""
    hits = tiles[0][0].to(tl.int32)
    for i in tl.static_range(1, len(tiles)):
        hits |= tiles[i][0].to(tl.int32) << 8 * i
    before, totals = tl.cumsum(hits, 1) - hits, tl.sum(hits, 1)
    for i in tl.static_range(len(tiles)):
        tl.store(queue[:, None] + (queued[:, None] + (before >> 8 * i & 255)), tiles[i][1], tiles[i][0])
        queued += totals >> 8 * i & 255
    return queued


@triton.jit
def _with_position(
    values: tl.tensor, points: tl.tensor, chosen: tl.tensor, real: tl.tensor, place: tl.tuple, weights: tl.tuple
) -> tl.tensor:  # fmt: skip
    for axis in tl.static_range(len(weights)):
        at = points + len(weights) * chosen.to(tl.int64) + axis
        offset = tl.where(real, tl.load(at, real) - place[1 + axis][:, None], 0.0)
        values = tl.fma(offset.to(values.dtype)[:, :, None], weights[axis], values)
    return values


@triton.jit(do_not_specialize=["clouds", "point_width", "point_rows", "query_width", "query_rows", "bits"])
def pool_search(
    points: tl.tensor, point_bounds: tl.tensor, starts: tl.tensor, cells: tl.tensor, queries: tl.tensor,
    query_bounds: tl.tensor, query_order: tl.tensor, features: tl.tensor, weight: tl.tensor, stored_r2: tl.tensor,
    queue: tl.tensor, out: tl.tensor, winners: tl.tensor, counts: tl.tensor, clouds: tl.tensor, point_width: tl.tensor,
    point_rows: tl.tensor, query_width: tl.tensor, query_rows: tl.tensor, C: tl.tensor, stride: tl.tensor,
    bits: tl.tensor, r2: tl.float64, grid_r2: tl.float64, AXES: tl.constexpr, PACKED: tl.constexpr,
    SHARED: tl.constexpr, INCLUSIVE: tl.constexpr, REDUCE: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr,
    TESTS: tl.constexpr, HITS: tl.constexpr, UNROLL: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """With no grid, it tests every point of a query's cloud. `query_order` is the records of a grid of the queries.

    Only one candidate in seven is a hit, so hits go through each query's slice of `queue`, of 2 * STEP entries, to be
    packed. Their features are then read as full tiles.
    """
    begin()
    COMPUTE: tl.constexpr = tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32
    ADDS: tl.constexpr = REDUCE == "sum" or REDUCE == "mean"
    NOTHING: tl.constexpr = 0.0 if ADDS else float("inf") if REDUCE == "min" else float("-inf")
    STEP: tl.constexpr = LANES * TESTS
    per_unit = cells_per_unit(squared_radius(grid_r2, stored_r2, points))
    r2, C, group = limit(r2, stored_r2, points, INCLUSIVE), aligned(C, ALIGN), tl.arange(0, GROUP)
    queue += ((tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * GROUP + group) * (2 * STEP)
    channels, weights = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], ()
    for axis in tl.static_range(0 if weight is None else AXES):
        weights += (widen(tl.load(weight + axis * C + channels[:, None, :], channels[:, None, :] < C)),)
    for turn in range(tl.program_id(0) * GROUP, query_rows, tl.num_programs(0) * GROUP):
        q = tl.minimum(turn + group, query_rows - 1)  # past the end, the last query is repeated
        if query_order is not None:
            q = row_in(tl.load(query_order + 4 * q.to(tl.int64) + 3))
        place = located(queries, query_bounds, (clouds, query_width, query_rows), q, AXES, PACKED)
        walk = around(
            point_bounds, starts, (clouds, point_width, point_rows), place, per_unit, bits, AXES, PACKED, SHARED
        )
        best, count = tl.full((GROUP, HITS, CHANNELS), 0.0 if ADDS else float("-inf"), COMPUTE), tl.max(walk[0])
        owner, queued, found = tl.full((GROUP, HITS, CHANNELS), NOBODY, tl.int32), group * 0, group * 0
        for base in range(0, count, STEP):
            tiles = ()
            for i in tl.static_range(TESTS):
                tiles += (
                    tested(points, cells, walk, place, base + i * LANES + tl.arange(0, LANES)[None, :], r2, AXES),
                )
            queued = _enqueue(queue, queued, tiles)
            longest = tl.max(queued)
            if (longest > STEP) | (base + STEP >= count):
                tl.debug_barrier()
                part = tl.zeros(best.shape, COMPUTE)  # short sums first, which keeps a large ball's accurate
                for start in range(0, longest, HITS * UNROLL):
                    real, chosen, values = (), (), ()
                    for i in tl.static_range(UNROLL):
                        slots = start + i * HITS + tl.arange(0, HITS)[None, :]
                        real += (slots < queued[:, None],)
                        chosen += (tl.load(queue[:, None] + slots, real[i], NOBODY),)
                    for i in tl.static_range(UNROLL):
                        at = (
                            features
                            + chosen[i].to(tl.int64)[:, :, None] * aligned(stride, ALIGN)
                            + channels[:, None, :]
                        )
                        value = widen(tl.load(at, real[i][:, :, None] & (channels[:, None, :] < C), NOTHING))
                        value = _with_position(value, points, chosen[i], real[i], place, weights)
                        values += (value * -1.0 if REDUCE == "min" else value,)
                    if ADDS:
                        for i in tl.static_range(UNROLL):
                            part += values[i]
                    else:
                        better = max_nan(best, values[0])
                        for i in tl.static_range(1, UNROLL):
                            better = max_nan(better, values[i])
                        if winners is not None:
                            owner = if_top(best, owner, better)
                            for i in tl.static_range(UNROLL):
                                owner = tl.minimum(owner, if_top(values[i], chosen[i][:, :, None], better))
                        best = better
                if ADDS:
                    best += part
                tl.debug_barrier()
                queued, found = queued * 0, found + queued
        top, at = tl.sum(best, 1) if ADDS else tl.reduce(best, 1, max_nan), q.to(tl.int64)[:, None] * C + channels
        pooled = divide(top, found[:, None].to(COMPUTE)) if REDUCE == "mean" else top * -1.0 if REDUCE == "min" else top
        tl.store(out + at, tl.where(found[:, None] != 0, pooled, 0.0), channels < C)
        if winners is not None:
            winner = tl.min(if_top(best, owner, top[:, None, :]), 1)
            tl.store(winners + at, tl.where(found[:, None] != 0, winner, -1), channels < C)
        if counts is not None:
            tl.store(counts + q, found, tl.program_id(1) == 0)


@prepared
def _launch(
    index: int, itemsize: int, searched: clouds.Sizes, centres: clouds.Sizes, axes: int, C: int, stride: int,
    radii: tuple[float, float], inclusive: bool, reduce: str, weighted: bool,
) -> tuple[plan.Search, Launch]:  # fmt: skip
    chosen = plan.search(searched.clouds, searched.each, centres.each, C, itemsize, device.facts(index))
    strips = max(1, layout.cdiv(C, chosen.channels))
    return chosen, Launch(
        pool_search, index, (layout.cdiv(chosen.programs, strips), strips), chosen.reason, *searched, *centres[1:], C,
        stride, searched.bits, *radii, AXES=axes, PACKED=searched.width == 0 or centres.width == 0,
        SHARED=searched.width == 0, INCLUSIVE=inclusive, REDUCE=reduce, GROUP=chosen.group, LANES=chosen.lanes,
        TESTS=chosen.tests, HITS=chosen.hits, UNROLL=chosen.unroll, CHANNELS=chosen.channels,
        ALIGN=layout.alignment(C, stride), num_warps=chosen.warps, num_stages=1,
        maxnreg=128 if weighted else chosen.registers,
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
    slices = launch.grid[0] * launch.grid[1] * chosen.group
    queue = points.new_empty(slices * 2 * chosen.lanes * chosen.tests, dtype=torch.int32)
    launch(
        points, point_bounds, starts, cells, queries, query_bounds, order, features, layout.packed(weight), stored_r2,
        queue, output, winners, counts,
    )  # fmt: skip
