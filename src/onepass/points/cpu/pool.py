"""The kernel that searches and pools, over the grid or by brute force."""

from typing import NamedTuple

import numpy as np
import torch

from onepass.points import clouds
from onepass.points.arguments import (
    PoolBalls,
    Pooled,
)
from onepass.points.constants import NOBODY, REDUCTIONS
from onepass.points.cpu.batches import FlatBatch, Located, coordinates, flat_batch, located
from onepass.points.cpu.walk import QUEUE, Balls, collect, find_runs, prepare
from onepass.runtime import layout
from onepass.runtime.cpu.compile import Array, address, array, kernel
from onepass.runtime.cpu.math import fma, inline, like, narrow, outline, row, widen
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spread

_MIN, _MEAN = REDUCTIONS.index("min"), REDUCTIONS.index("mean")


class Accumulator(NamedTuple):
    """One query's pool in the making, for each channel."""

    best: Array
    values: Array  # of the point in hand
    sums: Array  # in float64
    owner: Array  # the row that has the best


@inline
def restart(working: Accumulator) -> None:
    best, _, sums, owner = working
    for c in range(len(best)):
        best[c], sums[c], owner[c] = -np.inf, -0.0, NOBODY


@inline
def take(working: Accumulator, point: int, reduction: int, track: bool) -> None:
    """Pool the values in hand, which for a minimum are negated."""
    best, values, sums, owner = working
    if reduction >= _MEAN:
        for c in range(len(best)):
            sums[c] += values[c]
    elif track:
        for c in range(len(best)):
            new, old = values[c], best[c]
            tie = (new == old) | ((new != new) & (old != old))
            wins = (point < owner[c]) if tie else (new > old) | (new != new)
            best[c], owner[c] = new if wins else old, point if wins else owner[c]
    else:
        for c in range(len(best)):
            new, old = values[c], best[c]
            best[c] = new if (new > old) | (new != new) else old


@inline
def finish(
    working: Accumulator, q: int, found: int, reduction: int, out: Array, winners_at: int, counts_at: int
) -> None:
    (best, _, sums, owner), C = working, len(working.best)
    target, winners = row(out, q, C, C), row_at(winners_at, np.int32(0), q * C, C if winners_at else 0)
    for c in range(C if reduction >= _MEAN else 0):
        best[c] = sums[c] / (max(found, 1) if reduction == _MEAN else 1)
    for c in range(C):
        target[c] = narrow((-best[c] if reduction == _MIN else best[c]) if found else like(0, best[c]), out)
    for c in range(len(winners)):
        winners[c] = -1 if owner[c] == NOBODY else owner[c]
    if counts_at:
        row_at(counts_at, np.int64(0), q, 1)[0] = found


@outline
def _pool(
    hits: Array,
    features: Array,
    stride: int,
    points: FlatBatch,
    place: Located,
    weight: Array,
    reduction: int,
    track: bool,
    working: Accumulator,
) -> None:
    values = working.values
    C, sign = len(values), weight.dtype.type(-1 if reduction == _MIN else 1)
    for point in hits:
        source = row(features, point, stride, C)
        if len(weight):
            x, y, z = coordinates(points, np.int64(point))
            dx, dy, dz = like(x - place.x, sign), like(y - place.y, sign), like(z - place.z, sign)
            for_x, for_y, for_z = row(weight, 0, C, C), row(weight, 1, C, C), row(weight, 2, C, C)
            for c in range(C):
                values[c] = sign * fma(dz, for_z[c], fma(dy, for_y[c], fma(dx, for_x[c], widen(source[c]))))
        else:
            for c in range(C):
                values[c] = sign * widen(source[c])
        take(working, point, reduction, track)


@kernel
def pool_search(
    begin: int,
    end: int,
    points: FlatBatch,
    queries: FlatBatch,
    balls: Balls,
    features: Array,
    weight: Array,
    out: Array,
    winners_at: int,
    counts_at: int,
    C: int,
    stride: int,
    reduction: int,
) -> None:
    """`weight` is empty, or has three rows."""
    values_memory, (best, values) = workspace(weight.dtype.type(0), C, (True, True))
    sums_memory, (sums,) = workspace(0.0, C, (True,))
    memory, (owner, queue, runs) = workspace(np.int32(0), max(C, 2 * QUEUE + 1), (True, True, True))
    working = Accumulator(best, values, sums, owner)
    for q in range(begin, end):
        place, queued, found = located(queries, q), 0, 0
        restart(working)
        for run in range(0, find_runs(runs, balls, points, place), 2):
            for start in range(runs[run], runs[run + 1], QUEUE):
                queued = collect(queue, queued, balls, points, place, start, min(start + QUEUE, runs[run + 1]))
                if queued > QUEUE:
                    _pool(queue[:queued], features, stride, points, place, weight, reduction, winners_at != 0, working)
                    queued, found = 0, found + queued
        _pool(queue[:queued], features, stride, points, place, weight, reduction, winners_at != 0, working)
        finish(working, q, found + queued, reduction, out, winners_at, counts_at)
    release(values_memory)
    release(sums_memory)
    release(memory)


def pool_balls(args: PoolBalls, results: Pooled) -> None:
    (output, winners, counts), features, weight = results, args.features, args.weight
    if args.stored_radius_sq is not None:
        args = args._replace(radius_sq=(stored := args.stored_radius_sq.item()), grid_radius_sq=stored)
    (cloud, query), C = clouds.batches(args), features.shape[-1]
    balls, work = prepare(cloud, query.size.rows, args)
    features, stride = layout.rows(features, C) if features.numel() else (features.new_empty(0), 0)
    rows = np.zeros((0 if weight is None else 3, C), np.float64 if features.dtype == torch.float64 else np.float32)
    if weight is not None:
        rows[: len(weight)] = weight.detach().double().numpy()
    spread(
        pool_search,
        query.size.rows,
        32 * C + work,
        flat_batch(cloud),
        flat_batch(query),
        balls,
        array(features),
        rows.ravel(),
        array(output),
        address(winners),
        address(counts),
        C,
        stride,
        REDUCTIONS.index(args.reduce),
    )
