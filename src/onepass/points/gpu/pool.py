"""The kernel that searches and pools, over the grid or by brute force."""

import math

import torch
import triton
import triton.language as tl

from onepass.points import clouds, plan
from onepass.points.arguments import (
    PoolBalls,
    Pooled,
)
from onepass.points.clouds import Sizes
from onepass.points.gpu import grid
from onepass.points.gpu.batches import NOBODY, located, row_in
from onepass.points.gpu.grid import cells_per_unit, squared_radius
from onepass.points.gpu.walk import around, limit, tested
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import aligned, begin, divide, max_nan, widen

_WAITING = tl.constexpr(plan.WAITING)


@triton.jit
def if_top(values: tl.tensor, index: tl.tensor, top: tl.tensor) -> tl.tensor:
    """`index` where the value is the maximum. A NaN always is."""
    return tl.where((values == top) | (values != values), index, NOBODY)


@triton.jit
def _fewer(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """What each query has in several lanes, in COUNT places for all of them."""
    return values if len(values.shape) == 0 else tl.max(tl.reshape(values, (COUNT, values.shape[0] // COUNT)), 1)


@triton.jit
def _column(values: tl.tensor) -> tl.tensor:
    return values if len(values.shape) == 0 else values[:, None]


@triton.jit
def _query(order: tl.tensor, turn: tl.tensor, count: tl.tensor, GROUP: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """The rows of a group of queries, each in EACH places. Past the end, the last query is repeated."""
    q = tl.cast(turn, tl.int32) if GROUP == 1 else tl.minimum(turn + tl.arange(0, GROUP * EACH) // EACH, count - 1)
    return q if order is None else row_in(tl.load(order + 4 * q.to(tl.int64) + 3))


@triton.jit
def _enqueue(queue: tl.tensor, queued: tl.tensor, found: tl.tuple, rows: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    """Append the `rows` that were `found`, of up to four tiles. Each has a byte of one running sum."""
    hits = found[0].to(tl.int32)
    for i in tl.static_range(1, len(found)):
        hits |= found[i].to(tl.int32) << 8 * i
    if GROUP == 1:
        before, totals = tl.cumsum(hits) - hits, tl.sum(hits)
    else:
        each = tl.reshape(hits, (GROUP, hits.shape[0] // GROUP))
        before = tl.reshape(tl.cumsum(each, 1), hits.shape) - hits
        totals = tl.reshape(tl.broadcast_to(tl.sum(each, 1)[:, None], each.shape), hits.shape)
    for i in tl.static_range(len(found)):
        tl.store(queue + (queued + (before >> 8 * i & 255)), rows[i], found[i])
        queued += totals >> 8 * i & 255
    return queued


@triton.jit
def _with_position(
    values: tl.tensor, points: tl.tensor, chosen: tl.tensor, real: tl.tensor, centre: tl.tuple, weights: tl.tuple
) -> tl.tensor:
    for axis in tl.static_range(len(weights)):
        offset = tl.where(real, tl.load(points + len(weights) * chosen.to(tl.int64) + axis, real) - centre[axis], 0.0)
        values = tl.fma(offset.to(values.dtype)[:, None], weights[axis], values)
    return values


@triton.jit(do_not_specialize=["clouds", "point_width", "point_rows", "query_width", "query_rows", "bits"])
def pool_search(
    points: tl.tensor,
    point_bounds: tl.tensor,
    starts: tl.tensor,
    cells: tl.tensor,
    queries: tl.tensor,
    query_bounds: tl.tensor,
    query_order: tl.tensor,
    features: tl.tensor,
    weight: tl.tensor,
    stored_r2: tl.tensor,
    queue: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    counts: tl.tensor,
    clouds: tl.tensor,
    point_width: tl.tensor,
    point_rows: tl.tensor,
    query_width: tl.tensor,
    query_rows: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    bits: tl.tensor,
    r2: tl.float64,
    grid_r2: tl.float64,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    SHARED: tl.constexpr,
    INCLUSIVE: tl.constexpr,
    REDUCE: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    TESTS: tl.constexpr,
    HITS: tl.constexpr,
    UNROLL: tl.constexpr,
    CHANNELS: tl.constexpr,
    ALIGN: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """With no grid, it tests every point of a query's cloud. `query_order` is the records of a grid of the queries.

    Only one candidate in seven is a hit, so hits go through each query's slice of `queue` to be packed.
    Their features are then read as full tiles.
    """
    begin()
    COMPUTE: tl.constexpr = tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32
    ADDS: tl.constexpr = REDUCE == "sum" or REDUCE == "mean"
    NOTHING: tl.constexpr = 0.0 if ADDS else float("inf") if REDUCE == "min" else float("-inf")
    REPEATS: tl.constexpr = WHOLE and GROUP == 1 and not ADDS  # a tile is filled up with the last hit, and not masked
    STEP: tl.constexpr = LANES * TESTS
    QUEUE: tl.constexpr = STEP + _WAITING
    per_unit = cells_per_unit(squared_radius(grid_r2, stored_r2, points))
    r2, C = limit(r2, stored_r2, points, INCLUSIVE), aligned(C, ALIGN)
    queue += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (GROUP * QUEUE)
    lanes, slots = tl.arange(0, GROUP * LANES), tl.arange(0, GROUP * HITS)
    channels, weights = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], ()
    for axis in tl.static_range(0 if weight is None else AXES):
        weights += (widen(tl.load(weight + axis * C + channels, channels < C)),)
    for turn in range(tl.program_id(0) * GROUP, query_rows, tl.num_programs(0) * GROUP):
        q = _query(query_order, turn, query_rows, GROUP, LANES)
        place = located(queries, query_bounds, Sizes(clouds, query_width, query_rows), q, AXES, PACKED)
        walk = around(
            point_bounds, starts, Sizes(clouds, point_width, point_rows), place, per_unit, bits, AXES, PACKED, SHARED
        )
        centre = _fewer(place.x, GROUP * HITS), _fewer(place.y, GROUP * HITS), _fewer(place.z, GROUP * HITS)
        best = tl.full((GROUP * HITS, CHANNELS), 0.0 if ADDS else float("-inf"), COMPUTE)
        owner, queued, found = tl.full(best.shape, NOBODY, tl.int32), q * 0, q * 0
        count = walk.total if GROUP == 1 else tl.max(walk.total)
        for base in range(0, count, STEP):
            hits, rows = (), ()
            for i in tl.static_range(TESTS):
                tile = tested(points, cells, walk, place, base + i * LANES + lanes % LANES, r2, AXES)
                hits, rows = hits + (tile.hit,), rows + (tile.row,)
            queued = _enqueue(queue + lanes // LANES * QUEUE, queued, hits, rows, GROUP)
            longest = queued if GROUP == 1 else tl.max(queued)
            if (longest > _WAITING) | (base + STEP >= count):
                tl.debug_barrier()
                part = tl.zeros(best.shape, COMPUTE)  # short sums first, which keeps a large ball's accurate
                lengths = _fewer(queued, GROUP * HITS) - slots % HITS
                for start in range(0, longest, HITS * UNROLL):
                    mine, chosen, values = queue + (slots // HITS * QUEUE + slots % HITS + start), (), ()
                    for i in tl.static_range(UNROLL):
                        if REPEATS:
                            chosen += (tl.load(queue + tl.minimum(start + i * HITS + slots, queued - 1).to(tl.uint32)),)
                        else:
                            chosen += (tl.load(mine + i * HITS, start + i * HITS < lengths, NOBODY),)
                    for i in tl.static_range(UNROLL):
                        real = tl.full(slots.shape, True, tl.int1) if REPEATS else chosen[i] != NOBODY
                        row = chosen[i].to(tl.uint32).to(tl.int64)[:, None]  # unsigned, which widens for nothing
                        at = (features + channels) + row * aligned(stride, ALIGN)
                        if REPEATS:
                            value = widen(tl.load(at))
                        else:
                            value = widen(tl.load(at, real[:, None] & (channels < C), NOTHING))
                        value = _with_position(value, points, chosen[i], real, centre, weights)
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
                                owner = tl.minimum(owner, if_top(values[i], chosen[i][:, None], better))
                        best = better
                if ADDS:
                    best += part
                tl.debug_barrier()
                queued, found = queued * 0, found + queued
        each, q = tl.reshape(best, (GROUP, HITS, CHANNELS)), _query(query_order, turn, query_rows, GROUP, 1)
        top, number = tl.sum(each, 1) if ADDS else tl.reduce(each, 1, max_nan), _fewer(found, GROUP)
        pooled = (
            divide(top, _column(number).to(COMPUTE)) if REDUCE == "mean" else top * -1.0 if REDUCE == "min" else top
        )
        at = _column(q).to(tl.int64) * C + channels
        tl.store(out + at, pooled if REDUCE == "sum" else tl.where(_column(number) != 0, pooled, 0.0), channels < C)
        if winners is not None:
            winner = tl.min(if_top(each, tl.reshape(owner, each.shape), top[:, None, :]), 1)
            tl.store(winners + at, tl.where(winner != NOBODY, winner, -1), channels < C)
        if counts is not None:
            tl.store(counts + q, number, tl.program_id(1) == 0)


@prepared
def _launch(
    index: int,
    itemsize: int,
    searched: Sizes,
    centres: Sizes,
    axes: int,
    C: int,
    stride: int,
    radii: tuple[float, float],
    inclusive: bool,
    reduce: str,
    weighted: bool,
) -> tuple[plan.Search, Launch]:
    chosen = plan.search(searched.parts, searched.each, centres.each, C, itemsize, device.facts(index), weighted)
    strips = max(1, layout.cdiv(C, chosen.channels))
    return chosen, Launch(
        pool_search,
        index,
        (layout.cdiv(chosen.programs, strips), strips),
        chosen.reason,
        *searched,
        centres.width,
        centres.rows,
        C,
        stride,
        searched.bits,
        *radii,
        AXES=axes,
        PACKED=searched.width == 0 or centres.width == 0,
        SHARED=searched.width == 0,
        INCLUSIVE=inclusive,
        REDUCE=reduce,
        GROUP=chosen.group,
        LANES=chosen.lanes,
        TESTS=chosen.tests,
        HITS=chosen.hits,
        UNROLL=chosen.unroll,
        CHANNELS=chosen.channels,
        ALIGN=layout.alignment(C, stride),
        WHOLE=C > 0 and C % chosen.channels == 0,
        num_warps=chosen.warps,
        num_stages=1,
        maxnreg=chosen.registers,
    )


def pool_balls(args: PoolBalls, results: Pooled) -> None:
    (output, winners, counts), features, weight = results, args.features, args.weight
    r2, grid_r2, stored_r2 = args.radius_sq, args.grid_radius_sq, args.stored_radius_sq
    points, starts, cells = args.points, args.starts, args.cells
    cloud, query = clouds.batches(args)
    searched, centres, C = cloud.size, query.size, features.shape[-1]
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
        points.get_device(),
        features.element_size(),
        searched,
        centres,
        points.shape[-1],
        C,
        stride,
        (r2, grid_r2),
        args.inclusive,
        args.reduce,
        weight is not None,
    )
    if starts is None and chosen.grid:
        starts, cells = grid.build(cloud, r2, stored_r2)
    order = grid.build(query, r2, stored_r2, plan.QUERY_CELLS).cells if chosen.ordered else None
    slices = math.prod(launch.grid) * chosen.group
    queue = points.new_empty(slices * (chosen.lanes * chosen.tests + plan.WAITING), dtype=torch.int32)
    launch(
        cloud.points,
        cloud.bounds,
        starts,
        cells,
        query.points,
        query.bounds,
        order,
        features,
        layout.packed(weight),
        stored_r2,
        queue,
        output,
        winners,
        counts,
    )
