"""Listing the points in each ball: the best k, or all of them."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, plan, wide
from onepass.points.arguments import (
    BallGraph,
    BallNeighbors,
    Graph,
    InBalls,
    PoolBalls,
    Pooled,
)
from onepass.points.clouds import Sizes
from onepass.points.gpu import grid, indexed, pool, ranking
from onepass.points.gpu.batches import NOBODY, bits_of, located
from onepass.points.gpu.grid import cells_per_unit, squared_radius
from onepass.points.gpu.walk import around, limit, tested
from onepass.points.gpu.wide import scanner
from onepass.runtime import control, device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin


@triton.jit(do_not_specialize=["clouds", "point_width", "point_rows", "query_width", "query_rows", "bits", "k"])
def ball_search(
    points: tl.tensor,
    point_bounds: tl.tensor,
    starts: tl.tensor,
    cells: tl.tensor,
    queries: tl.tensor,
    query_bounds: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    clouds: tl.tensor,
    point_width: tl.tensor,
    point_rows: tl.tensor,
    query_width: tl.tensor,
    query_rows: tl.tensor,
    bits: tl.tensor,
    k: tl.tensor,
    r2: tl.float64,
    grid_r2: tl.float64,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    SHARED: tl.constexpr,
    OWN: tl.constexpr,
    INCLUSIVE: tl.constexpr,
    SELECT: tl.constexpr,
    STEP: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """SELECT is "nearest", "first" or "all". For all, `out` gets their count, or given `offsets` the points as met."""
    begin()
    per_unit, r2 = cells_per_unit(squared_radius(grid_r2, None, points)), limit(r2, None, points, INCLUSIVE)
    for turn in range(tl.program_id(0), query_rows, tl.num_programs(0)):
        q = tl.cast(turn, tl.int32)
        place = located(queries, query_bounds, Sizes(clouds, query_width, query_rows), q, AXES, PACKED)
        walk = around(
            point_bounds, starts, Sizes(clouds, point_width, point_rows), place, per_unit, bits, AXES, PACKED, SHARED
        )
        base, best = 0 if PACKED else walk.first, ranking.empty(k, bits_of(r2), K)
        at = tl.full((), 0, tl.int64) if offsets is None else tl.load(offsets + q)
        for start in range(0, walk.total, STEP):
            hit, row, distance = tested(points, cells, walk, place, start + tl.arange(0, STEP), r2, AXES)
            if OWN:
                hit &= row != q
            if SELECT == "all":
                if offsets is not None:
                    tl.store(out + at + tl.cumsum(hit.to(tl.int32)) - 1, row - base, hit)
                at += tl.sum(hit.to(tl.int32))
            else:
                keys = bits_of(distance if SELECT == "nearest" else tl.zeros_like(distance))
                best = ranking.offer(best, tl.where(hit, keys, ranking.beyond(keys)), row)
        if SELECT != "all":
            ranking.write(best, None, out, q.to(tl.int64) * k, k, base)
        elif offsets is None:
            tl.store(out + q, at)


@triton.jit
def ball_order(offsets: tl.tensor, met: tl.tensor, indices: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Put one short list in order: an index goes after as many as are lower."""
    begin()
    start = tl.load(offsets + tl.program_id(0))
    count = (tl.load(offsets + tl.program_id(0) + 1) - start).to(tl.int32)
    for left in range(0, count, BLOCK):
        mine = left + tl.arange(0, BLOCK)
        values, ranks = tl.load(met + start + mine, mine < count, NOBODY), tl.zeros((BLOCK,), tl.int32)
        for other in range(0, count, 4):
            for i in tl.static_range(4):
                ranks += (tl.load(met + start + other + i, other + i < count, NOBODY) < values).to(tl.int32)
        tl.store(indices + start + ranks, values, mine < count)


@prepared
def _launch(
    index: int,
    searched: Sizes,
    centres: Sizes,
    packed: bool,
    axes: int,
    own: bool,
    gridded: bool,
    radii: tuple[float, float],
    inclusive: bool,
    select: str,
    k: int,
) -> Launch:
    gpu = device.facts(index)
    return Launch(
        ball_search,
        index,
        (plan.programs(centres.rows, gpu),),
        plan.describe(gridded),
        *searched,
        centres.width,
        centres.rows,
        searched.bits,
        k,
        *radii,
        AXES=axes,
        PACKED=packed,
        SHARED=searched.width == 0,
        OWN=own,
        INCLUSIVE=inclusive,
        SELECT=select,
        STEP=128,
        K=max(gpu.warp, layout.next_power_of_2(k)),
        num_warps=1,
        num_stages=1,
    )


def _searching(args: InBalls, select: str, k: int) -> Callable[[Tensor | None, Tensor], None] | None:
    """The launch, as a function of `offsets` and `out`; None if there is nothing to search."""
    (cloud, query), points, starts, cells = clouds.batches(args), args.points, args.starts, args.cells
    searched, centres = cloud.size, query.size
    if 0 in (searched.rows, centres.rows, searched.clouds):
        return None
    if starts is None and plan.uses_grid(searched.parts, searched.each, centres.each):
        starts, cells = grid.build(cloud, args.radius_sq)
    launch = _launch(
        points.get_device(),
        searched,
        centres,
        points.dim() == 2,
        points.shape[-1],
        args.queries is None,
        starts is not None,
        (args.radius_sq, args.grid_radius_sq),
        args.inclusive,
        select,
        k,
    )
    return lambda offsets, out: launch(
        cloud.points, cloud.bounds, starts, cells, query.points, query.bounds, offsets, out
    )


def ball_neighbors(args: BallNeighbors, indices: Tensor) -> None:
    if wide.is_wide(args.points):
        return wide.ball_neighbors(scanner, args, indices)
    if indices.numel():
        run = _searching(args, args.select, args.k)
        indices.fill_(-1) if run is None else run(None, indices)


def ball_graph(args: BallGraph, graph: Graph) -> None:
    if wide.is_wide(args.points):
        return wide.ball_graph(scanner, args, graph)
    offsets, indices = graph
    run, lists = _searching(args, "all", 1), len(offsets) - 1
    offsets.zero_()
    if run is None:
        return
    counts = offsets.new_empty(lists)
    run(None, counts)
    torch.cumsum(counts, 0, out=offsets[1:])
    total, longest = torch.stack([offsets[-1], counts.max()]).tolist()
    if indices.resize_(total).numel() == 0:
        return
    met = torch.empty_like(indices, dtype=torch.int32)
    run(offsets, met)
    if longest <= plan.SHORT_LIST:
        _order(offsets.get_device(), lists)(offsets, met, indices)
    else:
        control.note_kernel("sort", f"PyTorch's, because a ball holds more than {plan.SHORT_LIST} points", {})
        keys = torch.repeat_interleave(counts, output_size=total).bitwise_left_shift_(32).add_(met)
        torch.bitwise_and(keys.sort().values, 2**32 - 1, out=indices)


@prepared
def _order(index: int, lists: int) -> Launch:
    return Launch(ball_order, index, (lists,), "short lists", BLOCK=64, num_warps=1)


def pool_balls(args: PoolBalls, results: Pooled) -> None:
    if wide.is_wide(args.points):
        return wide.pool_balls(scanner, indexed.pool_lists, args, results)
    pool.pool_balls(args, results)
