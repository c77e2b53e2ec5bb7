"""The k nearest points, by descending the tree or by brute force. A warp takes one query at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.points import clouds, plan, wide
from onepass.points.arguments import (
    ManhattanNeighbors,
    NearestNeighbors,
    Neighbors,
)
from onepass.points.clouds import Sizes
from onepass.points.gpu import ranking, screened, tree
from onepass.points.gpu.batches import Point, bits_of, coordinates, located, row_in, rows_of, squared
from onepass.points.gpu.ranking import TopK, beats, best_of, beyond, offer
from onepass.points.gpu.tree import FAN, FAN_BITS, box_key, read_records
from onepass.points.gpu.wide import scanner
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin


class _Nodes(NamedTuple):
    """The tree of a batch of `rows` points."""

    records: tl.tensor
    boxes: tl.tensor
    stride: tl.tensor
    box_stride: tl.tensor
    rows: tl.tensor


class _Query(NamedTuple):
    """It searches the rows from `first` to `last`, except `own`."""

    point: Point
    first: tl.tensor
    last: tl.tensor
    own: tl.tensor


@triton.jit
def _visit(best: TopK, start: tl.tensor, nodes: _Nodes, query: _Query, LEVEL: tl.constexpr) -> TopK:
    """Search FAN boxes from `start` on, nearest first; at level 0, records."""
    records, boxes, stride, box_stride, rows = nodes
    point, first, last, own = query
    at = start + tl.arange(0, FAN)
    live = (first >> FAN_BITS * LEVEL <= at) & (at <= last - 1 >> FAN_BITS * LEVEL)
    if LEVEL == 0:
        distance, row = read_records(records, stride, at, live, point)
        keys = bits_of(distance)
        best = offer(best, tl.where(live & (distance == distance) & (row != own), keys, beyond(keys)), row)
    else:
        for level in tl.static_range(1, LEVEL):
            boxes += (rows - 1 >> FAN_BITS * level) + 1
        box = ()
        for side in tl.static_range(6):
            box += (tl.load(boxes + side * box_stride + at, live),)
        keys, lowest = box_key(box, point), row_in(tl.load(boxes + 6 * box_stride + at, live))
        keys = tl.where(live & beats(keys, lowest, best), keys, beyond(keys))
        key, child = best_of(keys, at)
        while key != beyond(key):
            best = _visit(best, child * FAN, nodes, query, LEVEL - 1)
            keys = tl.where((at != child) & beats(keys, lowest, best), keys, beyond(keys))
            key, child = best_of(keys, at)
    return best


@triton.jit(do_not_specialize=["clouds", "point_width", "point_rows", "query_width", "query_rows", "k", "box_stride"])
def nearest_search(
    points: tl.tensor,
    point_bounds: tl.tensor,
    queries: tl.tensor,
    query_bounds: tl.tensor,
    records: tl.tensor,
    boxes: tl.tensor,
    distances: tl.tensor,
    indices: tl.tensor,
    clouds: tl.tensor,
    point_width: tl.tensor,
    point_rows: tl.tensor,
    query_width: tl.tensor,
    query_rows: tl.tensor,
    k: tl.tensor,
    stride: tl.tensor,
    box_stride: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    OWN: tl.constexpr,
    DEPTH: tl.constexpr,
    K: tl.constexpr,
) -> None:
    begin()
    for turn in range(tl.program_id(0), query_rows, tl.num_programs(0)):
        q = tl.cast(turn, tl.int32)
        if OWN and DEPTH:  # along the curve, so that neighbours find their boxes in the cache
            q = row_in(tl.load(records + 3 * stride.to(tl.int64) + q))
        cloud, qx, qy, qz = located(queries, query_bounds, Sizes(clouds, query_width, query_rows), q, AXES, PACKED)
        first, last = rows_of(point_bounds, Sizes(clouds, point_width, point_rows), cloud, PACKED)
        best, own = ranking.empty(k, bits_of(qx), K), q if OWN else tl.full((), -1, tl.int32)
        if (qx == qx) & (first < last):
            if DEPTH:
                nodes = _Nodes(records, boxes, stride, box_stride, point_rows)
                query = _Query(Point(qx, qy, qz), first, last, own)
                best = _visit(best, first >> FAN_BITS * DEPTH, nodes, query, DEPTH)
            else:
                for start in range(first, last, 128):
                    row = start + tl.arange(0, 128)
                    x, y, z = coordinates(points, tl.minimum(row, last - 1), AXES)
                    keys = bits_of(squared(x - qx, y - qy, z - qz))
                    best = offer(best, tl.where((row < last) & (x == x) & (row != own), keys, beyond(keys)), row)
        ranking.write(best, distances, indices, q.to(tl.int64) * k, k, 0 if PACKED else first)


@prepared
def _launch(
    index: int,
    searched: Sizes,
    centres: Sizes,
    packed: bool,
    axes: int,
    own: bool,
    k: int,
    strides: tuple[int, int] | None,
) -> Launch:
    gpu, reason = device.facts(index), "a large cloud: a tree of boxes" if strides else "a small cloud: brute force"
    return Launch(
        nearest_search,
        index,
        (plan.programs(centres.rows, gpu),),
        reason,
        *searched,
        centres.width,
        centres.rows,
        k,
        *(strides or (0, 0)),
        AXES=axes,
        PACKED=packed,
        OWN=own,
        DEPTH=plan.depth(searched.width or searched.rows) if strides else 0,
        K=max(gpu.warp, layout.next_power_of_2(k)),
        num_warps=1,
        num_stages=1,
    )


def nearest_neighbors(args: NearestNeighbors, results: Neighbors) -> None:
    if wide.is_wide(args.points):
        size, axes = clouds.sizes(args.points, args.point_bounds), args.points.shape[-1]
        if size.clouds and results.indices.numel() and plan.screens(size.each, axes, args.k, args.points.itemsize):
            return screened.nearest_neighbors(args, results)
        return wide.nearest_neighbors(scanner, args, results)
    (points, queries, _, _, records, boxes, k), (distances, indices) = args, results
    cloud, query = clouds.batches(args)
    searched, centres = cloud.size, query.size
    if 0 in (searched.rows, searched.clouds, indices.numel()):
        distances.fill_(float("inf"))
        indices.fill_(-1)
        return
    if records is None and plan.uses_tree(searched.parts, searched.each, centres.each):
        records, boxes = tree.build(cloud)
    strides = None if records is None or boxes is None else (records.stride(0), boxes.stride(0))
    launch = _launch(
        points.get_device(), searched, centres, points.dim() == 2, points.shape[-1], queries is None, k, strides
    )
    launch(cloud.points, cloud.bounds, query.points, query.bounds, records, boxes, distances, indices)


def manhattan_neighbors(args: ManhattanNeighbors, results: Neighbors) -> None:
    wide.nearest_neighbors(scanner, args, results)
