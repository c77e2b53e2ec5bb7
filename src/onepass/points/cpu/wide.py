"""Searching and sampling wide points on the CPU. `points/wide.py` says what those are."""

import numpy as np
from torch import Tensor

from onepass.points.clouds import Batch
from onepass.points.cpu.batches import FlatBatch, rows_of
from onepass.points.cpu.grid import rounded
from onepass.points.wide import Scan, Task, columns_of
from onepass.runtime.cpu.compile import Array, address, array, kernel
from onepass.runtime.cpu.math import inline, like, outline, row
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spread

_BLOCK = 256  # points whose distances are summed together, in vectors
_GROUP = 16  # queries that meet a block while it is in the cache
_NEAREST, _FIRST, _COUNT, _ALL = map(int, Task)


def _flat(batch: Batch, columns: Tensor) -> FlatBatch:
    return FlatBatch(array(columns), len(columns), address(batch.bounds), *batch.size)


@outline
def _distances(points: FlatBatch, start: int, centre: Array, norm: int, sums: Array) -> None:
    sums[:] = 0
    for axis in range(points.axes):
        column, value = row(points.flat, axis * points.rows + start, 1, len(sums)), centre[axis]
        if norm == 1:
            for i in range(len(sums)):
                sums[i] += abs(column[i] - value)
        else:
            for i in range(len(sums)):
                sums[i] += (column[i] - value) * (column[i] - value)


@inline
def _insert(keys: Array, rows: Array, found: int, key: float, point: int) -> None:
    """Into the best of `found` so far, in order. Points come in rising order, so a tie leaves the earlier first."""
    at = min(found, len(keys) - 1)
    if found < len(keys) or key < keys[at]:
        while at and key < keys[at - 1]:
            keys[at], rows[at], at = keys[at - 1], rows[at - 1], at - 1
        keys[at], rows[at] = key, point


@kernel
def wide_search(
    begin: int,
    end: int,
    points: FlatBatch,
    queries: Array,
    owners: Array,
    own: bool,
    norm: int,
    limit: float,
    task: int,
    k: int,
    distances: Array,
    indices: Array,
    offsets: Array,
) -> None:
    sums_memory, (block,) = workspace(limit, _BLOCK, (True,))
    memory, (counts,) = workspace(0, _GROUP, (True,))
    for top in range(begin, end, _GROUP):
        bottom, low, high = min(top + _GROUP, end), points.rows, 0
        counts[:] = 0
        for q in range(top, bottom):
            first, last = rows_of(points, owners[q]) if owners[q] >= 0 else (low, high)
            low, high = min(low, first), max(high, last)
            for i in range(q * k, q * k + k):
                distances[i], indices[i] = np.inf, -1
        for left in range(low, high, _BLOCK):
            for q in range(top, bottom):
                first, last = rows_of(points, owners[q]) if owners[q] >= 0 else (0, 0)
                start, found, base = max(left, first), counts[q - top], owners[q] * points.width
                sums = row(block, 0, 0, max(min(left + _BLOCK, last) - start, 0))
                _distances(points, start, row(queries, q, points.axes, points.axes), norm, sums)
                keys, rows = row(distances, q, k, k), row(indices, q, k, k)
                for i in range(len(sums)):
                    if sums[i] <= limit and not (own and start + i == q):
                        if task == _ALL:
                            indices[offsets[q] + found] = start + i - base
                        elif task != _COUNT:
                            _insert(
                                keys, rows, found, sums[i] if task == _NEAREST else like(0, limit), start + i - base
                            )
                        found += 1
                counts[q - top] = found
        for q in range(top, bottom if task == _COUNT else top):
            offsets[q + 1] = counts[q - top]
    release(sums_memory)
    release(memory)


def scanner(
    search: Scan, task: Task, k: int, distances: Tensor | None, indices: Tensor | None, offsets: Tensor | None
) -> None:
    columns, count, nothing = search.columns, len(search.queries), search.owners.new_empty(0)
    limit = rounded(search.radius_sq, columns.dtype, search.inclusive)
    inputs = (
        _flat(search.searched, columns),
        array(search.queries),
        array(search.owners),
        search.own,
        search.norm,
        limit,
    )
    results = (
        array(columns.new_empty(count * k) if distances is None else distances),
        array(nothing if indices is None else indices),
        array(nothing if offsets is None else offsets),
    )
    spread(wide_search, count, search.searched.size.each * (len(columns) + 4), *inputs, int(task), k, *results)


@kernel
def wide_farthest(begin: int, end: int, points: FlatBatch, samples: FlatBatch, starts_at: int, start: int) -> None:
    """A point's key is its squared distance from the nearest sample, or -1 if it cannot be chosen."""
    zero = points.flat.dtype.type(0)
    for cloud in range(begin, end):
        (first, last), (begun, stop), winner = rows_of(points, cloud), rows_of(samples, cloud), -1
        memory, (all_keys, block, centre) = workspace(zero, max(last - first, _BLOCK, points.axes), (True, True, True))
        keys = row(all_keys, 0, 0, last - first)
        for i in range(len(keys) - 1, -1, -1):
            keys[i], winner = (-1, winner) if np.isnan(points.flat[first + i]) else (np.inf, i)
        wanted = row_at(starts_at, np.int64(0), cloud, 1)[0] if starts_at else start
        winner = wanted if 0 <= wanted < len(keys) and keys[wanted] >= 0 else winner
        for at in range(begun, stop):
            if winner < 0:
                break
            samples.flat[at], keys[winner] = first + winner - cloud * points.width, -1
            for axis in range(points.axes):
                centre[axis] = points.flat[axis * points.rows + first + winner]
            top, winner = like(-1, zero), -1
            for left in range(0, len(keys), _BLOCK):
                sums = row(block, 0, 0, min(_BLOCK, len(keys) - left))
                _distances(points, first + left, centre, 2, sums)
                for i in range(len(sums)):
                    keys[left + i] = key = sums[i] if sums[i] < keys[left + i] else keys[left + i]
                    if key > top:
                        top, winner = key, left + i
        release(memory)


def farthest(cloud: Batch, samples: FlatBatch, starts: Tensor | None, start: int) -> None:
    size, columns = cloud.size, columns_of(cloud.points)
    work = samples.rows // size.clouds * size.each * (len(columns) + 4)
    spread(wide_farthest, size.clouds, work, _flat(cloud, columns), samples, address(starts), start)
