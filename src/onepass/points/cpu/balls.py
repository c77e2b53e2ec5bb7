"""Listing the points in each ball: the best k, or all of them."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from onepass.points import clouds, wide
from onepass.points.arguments import (
    BallGraph,
    BallNeighbors,
    Graph,
    InBalls,
    PoolBalls,
    Pooled,
)
from onepass.points.cpu import indexed, pool, ranking
from onepass.points.cpu.batches import (
    FlatBatch,
    coordinates,
    distance_between,
    flat_batch,
    located,
)
from onepass.points.cpu.walk import QUEUE, Balls, collect, find_runs, prepare
from onepass.points.cpu.wide import scanner
from onepass.runtime.cpu.compile import Array, array, kernel
from onepass.runtime.cpu.math import like, outline, row
from onepass.runtime.cpu.rows import release, workspace
from onepass.runtime.cpu.threads import spread

_NEAREST, _FIRST, _COUNT, _ALL = map(int, wide.Task)


@outline
def _sort(values: Array) -> None:
    """Shell's sort, since Numba's own would allocate."""
    gap = len(values) // 3 + 1 if len(values) > 32 else 1
    while gap:
        for i in range(gap, len(values)):
            value, at = values[i], i
            while at >= gap and values[np.uint64(at - gap)] > value:
                values[np.uint64(at)] = values[np.uint64(at - gap)]
                at -= gap
            values[np.uint64(at)] = value
        gap = 0 if gap == 1 else max(gap * 4 // 9, 1)


@kernel
def ball_search(
    begin: int,
    end: int,
    points: FlatBatch,
    queries: FlatBatch,
    balls: Balls,
    own: bool,
    task: int,
    k: int,
    offsets: Array,
    out: Array,
) -> None:
    memory, (queue, runs) = workspace(np.int32(0), QUEUE + 1, (True, True))
    keys_memory, (sorted_keys, candidate_keys) = workspace(balls.limit, ranking.room(k), (True, True))
    rows_memory, (owners, order) = workspace(np.int32(0), ranking.room(k), (True, True))
    codes_memory, (codes,) = workspace(np.float32(0), ranking.room(k), (True,))
    keys, candidates = sorted_keys[:k], ranking.Candidates(candidate_keys, owners, codes, order)
    for q in range(begin, end):
        place, found = located(queries, q), 0
        base, best = place.cloud * points.width, row(out, q, k, k)
        mine = out[offsets[q] : offsets[q + 1]] if task == _ALL else best
        ranking.clear(keys, best)
        for run in range(0, find_runs(runs, balls, points, place), 2):
            for start in range(runs[run], runs[run + 1], QUEUE):
                for point in queue[: collect(queue, 0, balls, points, place, start, min(start + QUEUE, runs[run + 1]))]:
                    if own and point == q:
                        continue
                    if task == _ALL:
                        mine[found] = point - base
                    elif task != _COUNT:
                        other = coordinates(points, np.int64(point))
                        key = distance_between(other, place) if task == _NEAREST else like(point, other.x)
                        found = ranking.select_top_k(candidates, found, keys, best) if found == 2 * k else found
                        if not ranking.beats(key, point, keys[k - 1], best[k - 1]):
                            continue
                        candidate_keys[found], owners[found] = key, point
                    found += 1
        if task == _COUNT:
            offsets[q + 1] = found
        elif task == _ALL:
            _sort(mine)
        else:
            ranking.select_top_k(candidates, found, keys, best)
            ranking.count_from(best, base)
    release(memory)
    release(keys_memory)
    release(rows_memory)
    release(codes_memory)


def _searching(args: InBalls) -> Callable[[int, int, Tensor, Tensor], None]:
    cloud, query = clouds.batches(args)
    balls, work = prepare(cloud, query.size.rows, args)

    def run(task: int, k: int, offsets: Tensor, out: Tensor) -> None:
        search = flat_batch(cloud), flat_batch(query), balls, args.queries is None
        spread(ball_search, query.size.rows, work, *search, task, k, array(offsets), array(out))

    return run


def ball_neighbors(args: BallNeighbors, indices: Tensor) -> None:
    if wide.is_wide(args.points):
        return wide.ball_neighbors(scanner, args, indices)
    if args.k:
        _searching(args)(_NEAREST if args.select == "nearest" else _FIRST, args.k, indices.new_empty(0), indices)


def ball_graph(args: BallGraph, graph: Graph) -> None:
    if wide.is_wide(args.points):
        return wide.ball_graph(scanner, args, graph)
    run, (offsets, indices) = _searching(args), graph
    run(_COUNT, 0, offsets.zero_(), indices.new_empty(0))
    run(_ALL, 0, offsets, indices.resize_(int(offsets.cumsum_(0)[-1])))


def pool_balls(args: PoolBalls, results: Pooled) -> None:
    if wide.is_wide(args.points):
        return wide.pool_balls(scanner, indexed.pool_lists, args, results)
    pool.pool_balls(args, results)
