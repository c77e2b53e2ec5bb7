"""The nearest of wide float32 points, screened by the tensor cores.

A matrix product gives each squared distance within a proven margin. A first pass finds, for each query, a distance that
k points are surely within, and a second lists all that could be. Only those get the contract's sum. A query whose list
overflows, as among many copies of one point, meets every point.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from onepass.points import clouds, plan
from onepass.points.arguments import NearestNeighbors, Neighbors
from onepass.points.clouds import Sizes
from onepass.points.gpu import ranking
from onepass.points.gpu.batches import bits_of, cloud_of, rows_of
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin

_SIZES = ["clouds", "point_width", "point_rows", "query_width", "query_rows", "k", "capacity"]
_CLASSES = tl.constexpr(plan.SCREEN_CLASSES)


class _Split(NamedTuple):
    """Coordinates less the centre's, as two bfloat16 parts. `norms` are squared: see `_split`."""

    high: tl.tensor
    low: tl.tensor
    norms: tl.tensor


@triton.jit
def _searched(
    point_bounds: tl.tensor,
    query_bounds: tl.tensor,
    searched: Sizes,
    centres: Sizes,
    q: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """The rows that queries search: none for padding."""
    cloud = cloud_of(query_bounds, centres, q, PACKED)
    start, stop = rows_of(query_bounds, centres, cloud, PACKED)
    first, last = rows_of(point_bounds, searched, cloud, PACKED)
    return first, tl.where((start <= q) & (q < stop), last, first)


@triton.jit
def _centre(points: tl.tensor, low: tl.tensor, high: tl.tensor, axis: tl.tensor, AXES: tl.constexpr) -> tl.tensor:
    """The median of three points. Any would be right, but the margin grows with the distance from it."""
    points, step = points + low.to(tl.int64) * AXES + axis, ((high - low) // 3).to(tl.int64) * AXES
    a, b, c = (
        tl.load(points, axis < AXES, 0.0),
        tl.load(points + step, axis < AXES, 0.0),
        tl.load(points + 2 * step, axis < AXES, 0.0),
    )
    median = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
    return tl.where(tl.abs(median) < 1e17, median, 0.0)


@triton.jit
def _split(points: tl.tensor, row: tl.tensor, axis: tl.tensor, centre: tl.tensor, AXES: tl.constexpr) -> _Split:
    """A square counts as 1e33 at most. A norm is then NaN just if a point is not finite, and never infinite."""
    x = (
        tl.load(points + row.to(tl.int64)[:, None] * AXES + axis[None, :], (axis < AXES)[None, :], 0.0)
        - centre[None, :]
    )
    high = x.to(tl.bfloat16)
    return _Split(high, (x - high.to(tl.float32)).to(tl.bfloat16), tl.sum(tl.fma(x, 0.0, tl.minimum(x * x, 1e33)), 1))


@triton.jit
def _product(a: _Split, b: _Split, sums: tl.tensor) -> tl.tensor:
    return tl.dot(a.high, b.high.T, tl.dot(a.high, b.low.T, tl.dot(a.low, b.high.T, sums)))


@triton.jit
def _meet(
    points: tl.tensor,
    queries: tl.tensor,
    held: _Split,
    centre: tl.tensor,
    q: tl.tensor,
    row: tl.tensor,
    span: tl.tuple,
    AXES: tl.constexpr,
) -> tl.tuple:
    """The products of queries and points, and the norms of both. `held` has the queries' first axes."""
    STEP: tl.constexpr = centre.shape[0]
    axis = tl.arange(0, STEP)
    theirs = _split(points, row, axis, centre, AXES)
    sums, own_norms, norms = (
        _product(held, theirs, tl.zeros((q.shape[0], _CLASSES), tl.float32)),
        held.norms,
        theirs.norms,
    )
    if AXES > STEP:
        own_norms += 0.0
        for left in range(STEP, AXES, STEP):
            more = _centre(points, *span, left + axis, AXES)
            a, b = _split(queries, q, left + axis, more, AXES), _split(points, row, left + axis, more, AXES)
            sums, own_norms, norms = _product(a, b, sums), own_norms + a.norms, norms + b.norms
    return sums, own_norms, norms


@triton.jit
def _kth_least(values: tl.tensor, k: tl.tensor) -> tl.tensor:
    found, passed = tl.full((values.shape[0],), float("inf"), tl.float32), tl.zeros((values.shape[0],), tl.int32)
    for _ in range(k):
        least = tl.min(values, 1)
        found, equal = tl.where(passed < k, least, found), values == least[:, None]
        values, passed = tl.where(equal, float("inf"), values), passed + tl.sum(equal.to(tl.int32), 1)
    return found


@triton.jit(do_not_specialize=_SIZES)
def wide_screen(
    points: tl.tensor,
    point_bounds: tl.tensor,
    queries: tl.tensor,
    query_bounds: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    clouds: tl.tensor,
    point_width: tl.tensor,
    point_rows: tl.tensor,
    query_width: tl.tensor,
    query_rows: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Rows fall into classes by their remainder. The k-th least of the classes' least distances bounds the k-th.

    The two parts miss 3 * 2**-16 of a product, and each addition, here or in the contract's sum, at most 2**-22.
    MARGIN covers all that as a share of the two norms, and 2**-100 what underflows. A norm that was cut short proves
    nothing: such a point is on every list, and such a query's list overflows.
    """
    begin()
    MARGIN: tl.constexpr = 2.0**-14 + AXES * 2.0**-19
    q = tl.minimum(tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), query_rows - 1)
    searched, centres = Sizes(clouds, point_width, point_rows), Sizes(clouds, query_width, query_rows)
    first, last = _searched(point_bounds, query_bounds, searched, centres, q, PACKED)
    low, high = tl.min(tl.where(first < last, first, point_rows - 1)), tl.max(tl.where(first < last, last, 0))
    span, cols = (low, tl.maximum(high, low)), tl.arange(0, _CLASSES)
    centre = _centre(points, *span, tl.arange(0, STEP), AXES)
    held = _split(queries, q, tl.arange(0, STEP), centre, AXES)

    least, own = tl.full((QUERIES, _CLASSES), float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(low, high, _CLASSES):
        row = start + cols
        sums, own, norms = _meet(points, queries, held, centre, q, tl.minimum(row, high - 1), span, AXES)
        upper = tl.fma(sums, -2.0, tl.where(norms < 1e33, norms * (1 + MARGIN), float("nan"))[None, :])
        inside = (row[None, :] - first[:, None]).to(tl.uint32) < (last - first).to(tl.uint32)[:, None]
        least = tl.where(inside & (upper < least), upper, least)
    limit = tl.where(own < 1e33, _kth_least(least, k) + (own * (2 * MARGIN) + 2.0**-100), float("inf"))

    count, lists = tl.zeros((QUERIES,), tl.int32), lists + q.to(tl.int64) * capacity
    words = tl.arange(0, _CLASSES // 32)[None, :]
    for start in range(low, high, _CLASSES):
        row = start + cols
        sums, _, norms = _meet(points, queries, held, centre, q, tl.minimum(row, high - 1), span, AXES)
        lower = tl.fma(sums, -2.0, tl.where(norms < 1e33, norms * (1 - MARGIN), float("nan"))[None, :])
        inside = (row[None, :] - first[:, None]).to(tl.uint32) < (last - first).to(tl.uint32)[:, None]
        bits = tl.where(inside & ~(lower > limit[:, None]), tl.where(norms == norms, 1 << cols % 32, 0)[None, :], 0)
        hits = tl.sum(tl.reshape(bits, (QUERIES, _CLASSES // 32, 32)), 2)
        each = _population(hits)
        places = count[:, None] + tl.cumsum(each, 1) - each
        count += tl.sum(each, 1)
        for turn in range(tl.max(tl.where(places < capacity, each, 0))):
            lowest = hits & -hits
            found = start + words * 32 + _population(lowest - 1)
            tl.store(lists[:, None] + places + turn, found, (hits != 0) & (places + turn < capacity))
            hits ^= lowest
    tl.store(counts + q, tl.where(own == own, count, 0))


@triton.jit
def _population(words: tl.tensor) -> tl.tensor:
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return ((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit(do_not_specialize=_SIZES)
def wide_rank(
    points: tl.tensor,
    point_bounds: tl.tensor,
    queries: tl.tensor,
    query_bounds: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    distances: tl.tensor,
    indices: tl.tensor,
    clouds: tl.tensor,
    point_width: tl.tensor,
    point_rows: tl.tensor,
    query_width: tl.tensor,
    query_rows: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    OWN: tl.constexpr,
    WARP: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """A warp for each query, and a lane for each candidate. A zero that pads the axes changes no sum."""
    begin()
    q, four = tl.program_id(0), tl.arange(0, 4)[None, :]
    searched, centres = Sizes(clouds, point_width, point_rows), Sizes(clouds, query_width, query_rows)
    first, last = _searched(point_bounds, query_bounds, searched, centres, q, PACKED)
    count, best = tl.load(counts + q), ranking.empty(k, q, K)
    overflowed = count > capacity
    count = tl.where(overflowed, last - first, count)
    for start in range(0, count, WARP):
        at = tl.minimum(start + tl.arange(0, WARP), count - 1)
        row = tl.where(overflowed, first + at, tl.load(lists + q.to(tl.int64) * capacity + at, ~overflowed))
        sums, finite = tl.zeros((WARP,), tl.float32), tl.zeros((WARP,), tl.float32)
        for left in tl.range(0, AXES, 4, loop_unroll_factor=4):
            x = tl.load(points + row.to(tl.int64)[:, None] * AXES + left + four, left + four < AXES, 0.0)
            offsets = x - tl.load(queries + q.to(tl.int64) * AXES + left + four, left + four < AXES, 0.0)
            even, odd = tl.split(tl.reshape(offsets * offsets, (WARP, 2, 2)))
            a, c = tl.split(even)
            b, d = tl.split(odd)
            sums, finite = sums + a + b + c + d, finite + tl.sum(x * 0.0, 1)
        real = (start + tl.arange(0, WARP) < count) & (finite == 0)
        if OWN:
            real &= row != q
        best = ranking.offer(best, tl.where(real, bits_of(sums), ranking.beyond(q)), row)
    ranking.write(best, distances, indices, q.to(tl.int64) * k, k, 0 if PACKED else first)


@prepared
def _launches(
    index: int, searched: Sizes, centres: Sizes, axes: int, packed: bool, own: bool, k: int
) -> tuple[Launch, Launch]:
    gpu, reason = device.facts(index), "wide points: tensor cores rule out all but a few"
    tile, sizes = plan.screening(axes, gpu), (*searched, centres.width, centres.rows)
    kind: dict[str, Any] = {"AXES": axes, "PACKED": packed, "num_stages": 1}
    capacity, grid = plan.screened_candidates(k), (layout.cdiv(centres.rows, tile.queries),)
    screen = Launch(
        wide_screen,
        index,
        grid,
        reason,
        *sizes,
        k + own,
        capacity,
        **kind,
        QUERIES=tile.queries,
        STEP=tile.axes,
        num_warps=tile.warps,
    )
    kind |= {"OWN": own, "WARP": gpu.warp, "K": max(gpu.warp, layout.next_power_of_2(k)), "num_warps": 1}
    return screen, Launch(wide_rank, index, (centres.rows,), reason, *sizes, k, capacity, **kind)


def nearest_neighbors(args: NearestNeighbors, results: Neighbors) -> None:
    (cloud, query), points = clouds.batches(args), args.points
    kind = points.shape[-1], points.dim() == 2, args.queries is None, args.k
    screen, rank = _launches(points.get_device(), cloud.size, query.size, *kind)
    counts = points.new_empty(query.size.rows, dtype=torch.int32)
    lists = counts.new_empty(query.size.rows, plan.screened_candidates(args.k))
    screen(cloud.points, cloud.bounds, query.points, query.bounds, lists, counts)
    rank(cloud.points, cloud.bounds, query.points, query.bounds, lists, counts, *results)
