"""The point family's Numba backend."""

from typing import Any

import numpy as np
from torch import Tensor

from onepass.points import plan
from onepass.points.cpu_grid import bucket, cells_per_unit, coordinates, grid_build, hashed
from onepass.runtime import layout
from onepass.runtime.cpu_compile import array, kernel
from onepass.runtime.cpu_math import inline, narrow, row, widen
from onepass.runtime.cpu_rows import release, workspace
from onepass.runtime.cpu_threads import spread

_QUEUE = 512  # hits that are collected before their features are read
_NOBODY = 2**31 - 1
_STRIP = 16  # channels that one thread of the backward owns: a cache line of float32


@inline
def _collect(cells: Any, order: Any, start: int, stop: int, query: Any, r2: Any, queue: Any, queued: int) -> int:
    P = len(order)
    xs, ys, zs, index = cells[start:stop], cells[P + start : P + stop], cells[2 * P + start :], order[start:]
    for i in range(len(xs)):
        dx, dy, dz = xs[i] - query[0], ys[i] - query[1], zs[i] - query[2]
        queue[np.uint64(queued)] = index[i]  # no branch to mispredict: a miss is overwritten
        queued += (dx * dx + dy * dy) + dz * dz <= r2
    return queued


@inline
def _pool(hits: Any, features: Any, stride: int, best: Any, owner: Any, track: bool) -> None:
    for point in hits:
        values = row(features, point, stride, len(best))
        if track:
            for c in range(len(best)):
                new, old = widen(values[c]), best[c]
                tie = (new == old) | ((new != new) & (old != old))
                wins = (point < owner[c]) if tie else (new > old) | (new != new)
                best[c], owner[c] = new if wins else old, point if wins else owner[c]
        else:
            for c in range(len(best)):
                new, old = widen(values[c]), best[c]
                best[c] = new if (new > old) | (new != new) else old


@kernel
def pool_max(
    begin: int, end: int, cells: Any, order: Any, starts: Any, queries: Any, features: Any, out: Any, winners: Any,
    P: int, Q: int, C: int, stride: int, bits: int, r2: Any, per_unit: float,
) -> None:  # fmt: skip
    size = 1 << bits
    values_memory, (best,) = workspace(widen(out[0]), C, (True,))
    memory, (owner, queue, runs) = workspace(np.int32(0), max(C, 2 * _QUEUE + 1), (True, True, True))
    owner = owner[:C]
    for q in range(begin, end):
        cloud, query, count = q // Q, coordinates(queries, q), 0
        table = row(starts, cloud, size + 1, size + 1)
        if query[0] == query[0] and bits:
            along, across = hashed(query[0], query[1], query[2], per_unit)
            for run in range(9):
                first = bucket(along - 1, across, run % 3 - 1, run // 3 - 1, bits)
                runs[2 * count], runs[2 * count + 1], count = table[first], table[min(first + 3, size)], count + 1
                if first + 3 > size:  # the run wraps round the table
                    runs[2 * count], runs[2 * count + 1], count = 0, table[first + 3 - size], count + 1
        elif query[0] == query[0]:
            runs[0], runs[1], count = 0, P, 1

        best[:], owner[:], queued, found = -np.inf, _NOBODY, 0, False
        sorted_points, indices = row(cells, cloud, 3 * P, 3 * P), row(order, cloud, P, P)
        cloud_features = row(features, cloud, P * stride, len(features) - cloud * P * stride)
        for run in range(count):
            for start in range(runs[2 * run], runs[2 * run + 1], _QUEUE):
                stop = min(start + _QUEUE, runs[2 * run + 1])
                queued = _collect(sorted_points, indices, start, stop, query, r2, queue, queued)
                if queued > _QUEUE:
                    _pool(queue[:queued], cloud_features, stride, best, owner, winners is not None)
                    queued, found = 0, True
        _pool(queue[:queued], cloud_features, stride, best, owner, winners is not None)
        if not (found or queued):
            best[:], owner[:] = 0, -1

        target = row(out, q, C, C)
        for c in range(C):
            target[c] = narrow(best[c], out)
        if winners is not None:
            for c in range(C):
                winners[q * C + c] = owner[c]
    release(values_memory)
    release(memory)


@kernel
def pool_scatter(
    begin: int, end: int, grad: Any, winners: Any, total: Any, P: int, Q: int, C: int, stride: int
) -> None:
    """An item is a strip of one cloud's channels, so threads share nothing and sums keep their order."""
    strips = (C + _STRIP - 1) // _STRIP
    for item in range(begin, end):
        cloud, left = item // strips, item % strips * _STRIP
        for q in range(cloud * Q, cloud * Q + Q):
            for c in range(left, min(left + _STRIP, C)):
                if winners[q * C + c] >= 0:
                    total[(cloud * P + winners[q * C + c]) * C + c] += widen(grad[q * stride + c])


def ball_pool(
    points: Tensor, queries: Tensor, features: Tensor, r2: float, stored_r2: Tensor | None, keep: bool,
    output: Tensor, winners: Tensor | None,
) -> None:  # fmt: skip
    if output.numel() == 0:
        return
    (B, P, C), Q = features.shape, queries.shape[1]
    cloud, (features, stride) = array(layout.packed(points)), layout.rows(features, C)
    with np.errstate(over="ignore"):
        limit = cloud.dtype.type(r2 if stored_r2 is None else stored_r2.item())
    bits, per_unit = plan.table_bits(P) if plan.cpu_uses_grid(P, Q) else 0, cells_per_unit(limit)
    starts, cells, order = np.empty(B * ((1 << bits) + 1), np.int32), np.empty_like(cloud), np.empty(B * P, np.int32)
    spread(grid_build, B, 64 * P, cloud, starts, cells, order, P, bits, per_unit)
    arrays = map(array, (layout.packed(queries), features, output, winners))
    work = 32 * C + (2000 if bits else 4 * P)
    spread(pool_max, B * Q, work, cells, order, starts, *arrays, P, Q, C, stride, bits, limit, per_unit)


def ball_pool_backward(grad: Tensor, winners: Tensor, P: int, d_features: Tensor) -> None:
    with layout.summed_into(d_features) as total:
        if grad.numel():
            B, Q, C = grad.shape
            grad, stride = layout.rows(grad, C)
            arrays = map(array, (grad, winners, total))
            spread(pool_scatter, B * layout.cdiv(C, _STRIP), 8 * Q * _STRIP, *arrays, P, Q, C, stride)
