"""The point family's Numba backend."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.constants import REDUCTIONS
from onepass.points.cpu_grid import (
    batch,
    bucket,
    cells_per_unit,
    coordinates,
    hashed,
    located,
    point_grid,
    rounded,
    rows_of,
)
from onepass.runtime import layout
from onepass.runtime.cpu_compile import array, kernel
from onepass.runtime.cpu_math import bits_of, fma, like, narrow, outline, row, widen
from onepass.runtime.cpu_rows import release, row_at, workspace
from onepass.runtime.cpu_threads import spread

__all__ = ["point_grid", "pool_balls", "pool_balls_backward"]

_QUEUE = 512  # hits that are collected before their features are read
_NOBODY = 2**31 - 1
_STRIP = 16  # channels that one thread of the backward owns: a cache line of float32
_MIN, _MEAN = REDUCTIONS.index("min"), REDUCTIONS.index("mean")


@outline
def _runs(runs: Any, starts: Any, points: Any, place: Any, per_unit: float, bits: int) -> int:
    """Fill in the runs of sorted points around a query, as pairs, and return how many numbers that took."""
    (cloud, x, y, z), axes, held, size = place, points[1], points[4] or points[5], 1 << bits
    table, base = row(starts, cloud if points[4] else 0, size, size), cloud * points[4]
    (along, across), count = hashed(cloud, x, y, z, per_unit), 0
    for run in range(9 if axes == 3 else 3):
        first = bucket(along - 1, across, run % 3 - 1, run // 3 - 1 if axes == 3 else 0, bits)
        runs[count], runs[count + 1] = base + table[first], base + (table[first + 3] if first + 3 < size else held)
        count += 2
        if first + 3 > size:  # the run wraps round the table
            runs[count], runs[count + 1], count = base, base + table[first + 3 - size], count + 2
    return count


@outline
def _collect(
    queue: Any, queued: int, points: Any, cells: Any, start: int, stop: int, place: Any, mine: Any, r2: Any
) -> int:
    """Test sorted points, or with no `cells`, rows of the batch. There is no branch: a miss is overwritten."""
    _, qx, qy, qz = place
    for i in range(np.uint64(start), np.uint64(stop)):
        if len(cells):
            record = row(cells, i, 4, 4)
            x, y, z, index = record[0], record[1], record[2], np.int64(bits_of(record[3]))
        else:
            (x, y, z), index = coordinates(points, np.int64(i)), np.int64(i)
        dx, dy, dz = x - qx, y - qy, z - qz
        queue[np.uint64(queued)] = index
        queued += ((dx * dx + dy * dy) + dz * dz <= r2) & (mine[0] <= index) & (index < mine[1])
    return queued


@outline
def _pool(
    hits: Any,
    features: Any,
    stride: int,
    points: Any,
    place: Any,
    weight: Any,
    reduction: int,
    track: bool,
    working: Any,
) -> None:
    best, values, sums, owner = working
    C, sign = len(best), weight.dtype.type(-1 if reduction == _MIN else 1)
    for point in hits:
        source = row(features, point, stride, C)
        if len(weight):
            x, y, z = coordinates(points, np.int64(point))
            dx, dy, dz = like(x - place[1], sign), like(y - place[2], sign), like(z - place[3], sign)
            for_x, for_y, for_z = row(weight, 0, C, C), row(weight, 1, C, C), row(weight, 2, C, C)
            for c in range(C):
                values[c] = sign * fma(dz, for_z[c], fma(dy, for_y[c], fma(dx, for_x[c], widen(source[c]))))
        else:
            for c in range(C):
                values[c] = sign * widen(source[c])
        if reduction >= _MEAN:
            for c in range(C):
                sums[c] += values[c]
        elif track:
            for c in range(C):
                new, old = values[c], best[c]
                tie = (new == old) | ((new != new) & (old != old))
                wins = (point < owner[c]) if tie else (new > old) | (new != new)
                best[c], owner[c] = new if wins else old, point if wins else owner[c]
        else:
            for c in range(C):
                new, old = values[c], best[c]
                best[c] = new if (new > old) | (new != new) else old


@kernel
def pool_search(
    begin: int, end: int, points: Any, queries: Any, starts: Any, cells: Any, features: Any, weight: Any, out: Any,
    winners_at: int, counts_at: int, C: int, stride: int, reduction: int, bits: int, r2: Any, per_unit: float,
) -> None:  # fmt: skip
    """With no `cells`, it tests every point of a query's cloud. `weight` is empty, or has three rows."""
    values_memory, (best, values) = workspace(weight.dtype.type(0), C, (True, True))
    sums_memory, (sums,) = workspace(0.0, C, (True,))
    memory, (owner, queue, runs) = workspace(np.int32(0), max(C, 2 * _QUEUE + 1), (True, True, True))
    working = best, values, sums, owner
    for q in range(begin, end):
        place, count, mine = located(queries, q), 0, (0, 0)
        if place[1] == place[1]:
            mine = rows_of(points, place[0])
            runs[0], runs[1] = mine
            count = _runs(runs, starts, points, place, per_unit, bits) if len(cells) else 2
        for c in range(C):
            best[c], sums[c], owner[c] = -np.inf, 0, _NOBODY
        queued = found = 0
        for run in range(0, count, 2):
            for start in range(runs[run], runs[run + 1], _QUEUE):
                queued = _collect(
                    queue, queued, points, cells, start, min(start + _QUEUE, runs[run + 1]), place, mine, r2
                )
                if queued > _QUEUE:
                    _pool(queue[:queued], features, stride, points, place, weight, reduction, winners_at != 0, working)
                    queued, found = 0, found + queued
        _pool(queue[:queued], features, stride, points, place, weight, reduction, winners_at != 0, working)
        found += queued

        target, winners = row(out, q, C, C), row_at(winners_at, np.int32(0), q * C, C if winners_at else 0)
        for c in range(C if reduction >= _MEAN else 0):
            best[c] = sums[c] / (max(found, 1) if reduction == _MEAN else 1)
        for c in range(C):
            target[c] = narrow((-best[c] if reduction == _MIN else best[c]) if found else like(0, best[c]), out)
        for c in range(len(winners)):
            winners[c] = owner[c] if found else -1
        if counts_at:
            row_at(counts_at, np.int64(0), q, 1)[0] = found
    release(values_memory)
    release(sums_memory)
    release(memory)


@kernel
def pool_scatter(begin: int, end: int, grad: Any, winners: Any, total: Any, M: int, C: int, stride: int) -> None:
    """An item is a strip of channels, so threads share nothing and sums keep their order."""
    left, right = begin * _STRIP, min(end * _STRIP, C)
    for q in range(M):
        for c in range(left, right):
            if winners[q * C + c] >= 0:
                total[np.int64(winners[q * C + c]) * C + c] += widen(grad[q * stride + c])


def pool_balls(
    features: Tensor, points: Tensor, queries: Tensor, weight: Tensor | None, point_bounds: Tensor | None,
    query_bounds: Tensor | None, stored_r2: Tensor | None, starts: Tensor | None, cells: Tensor | None, r2: float,
    grid_r2: float, inclusive: bool, reduce: str, keep: bool, counted: bool, output: Tensor, winners: Tensor | None,
    counts: Tensor | None,
) -> None:  # fmt: skip
    point_bounds, query_bounds, C = layout.packed(point_bounds), layout.packed(query_bounds), features.shape[-1]
    searched, centres = batch(points, point_bounds), batch(queries, query_bounds)
    size = clouds.sizes(points, point_bounds)
    B, P, Q = max(size.clouds, 1), size.rows, centres[5]
    if stored_r2 is not None:
        r2 = grid_r2 = stored_r2.item()
    if starts is None or cells is None:
        starts, cells = points.new_empty(0, dtype=torch.int32), points.new_empty((0, 4))
        if plan.cpu_uses_grid(P // B, Q // B):
            starts, cells = starts.new_empty(size.tables << size.bits), cells.new_empty((P, 4))
            point_grid(points, point_bounds, r2, starts, cells)
    features, stride = layout.rows(features, C) if features.numel() else (features.new_empty(0), 0)
    rows = np.zeros((0 if weight is None else 3, C), np.float64 if features.dtype == torch.float64 else np.float32)
    if weight is not None:
        rows[: len(weight)] = weight.detach().double().numpy()
    limit, addresses = rounded(r2, points), [0 if t is None else t.data_ptr() for t in (winners, counts)]
    spread(
        pool_search, Q, 32 * C + (2000 if len(cells) else 4 * P // B), searched, centres, array(starts), array(cells),
        array(features), rows.ravel(), array(output), *addresses, C, stride, REDUCTIONS.index(reduce),
        size.bits, limit if inclusive else np.nextafter(limit, -limit.dtype.type(1)),
        cells_per_unit(rounded(grid_r2, points)),
    )  # fmt: skip


def pool_balls_backward(grad: Tensor, winners: Tensor, rows: int, d_features: Tensor) -> None:
    with layout.summed_into(d_features) as total:
        if grad.numel():
            M, C = grad.numel() // grad.shape[-1], grad.shape[-1]
            grad, stride = layout.rows(grad, C)
            spread(
                pool_scatter, layout.cdiv(C, _STRIP), 8 * M * _STRIP, *map(array, (grad, winners, total)), M, C, stride
            )
