"""Searching and sampling wide points on the CPU. `points/wide.py` says what those are."""

import numpy as np
from torch import Tensor

from onepass.points.clouds import Batch
from onepass.points.cpu.batches import FlatBatch, rows_of
from onepass.points.cpu.grid import rounded
from onepass.points.wide import Scan, Task, columns_of
from onepass.runtime.cpu.compile import Array, address, array, kernel
from onepass.runtime.cpu.lanes import LANES, Vector, at_most, lesser, lowest_bit, peek, poke, splat
from onepass.runtime.cpu.math import copy, inline, like, outline, row
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spread

_TILE = 4 * LANES  # points whose distances from a query are summed in registers
_GROUP = 64  # queries that meet a tile while it is in the cache
_BLOCK = 256  # points whose distances from a sample are summed together
_NEAREST, _FIRST, _COUNT, _ALL = map(int, Task)


def _flat(batch: Batch, columns: Tensor) -> FlatBatch:
    return FlatBatch(array(columns), len(columns), address(batch.bounds), *batch.size)


@inline
def _added(total: Vector, offset: Vector, norm: int) -> Vector:
    return total - lesser(offset, offset * -1) if norm == 1 else total + offset * offset


@outline
def _tile_distances(tile: Array, centre: Array, norm: int, limit: float, sums: Array) -> np.uint64:
    """`tile` has a row of _TILE points for each axis. Returns a bit for each that is within `limit`."""
    a = b = c = d = splat(like(0, limit))
    for axis in range(len(centre)):
        at, value = axis * _TILE, centre[axis]
        a, b = _added(a, peek(tile, at) - value, norm), _added(b, peek(tile, at + LANES) - value, norm)
        c, d = _added(c, peek(tile, at + 2 * LANES) - value, norm), _added(d, peek(tile, at + 3 * LANES) - value, norm)
    bits = np.uint64(0)
    for at, total in (0, a), (LANES, b), (2 * LANES, c), (3 * LANES, d):
        poke(sums, at, total)
        bits |= np.uint64(at_most(total, limit)) << np.uint64(at)
    return bits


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
    tile_memory, (tile,) = workspace(limit, points.axes * _TILE, (True,))
    sums_memory, (sums,) = workspace(limit, _TILE, (True,))
    memory, (counts,) = workspace(0, _GROUP, (True,))
    for top in range(begin, end, _GROUP):
        bottom, low, high = min(top + _GROUP, end), points.rows, 0
        counts[:] = 0
        for q in range(top, bottom):
            first, last = rows_of(points, owners[q]) if owners[q] >= 0 else (low, high)
            low, high = min(low, first), max(high, last)
            for i in range(q * k, q * k + k):
                distances[i], indices[i] = np.inf, -1
        for left in range(low, high, _TILE):
            size = min(_TILE, high - left)
            for axis in range(points.axes):
                copy(row(points.flat, axis * points.rows + left, 1, size), row(tile, axis, _TILE, size))
            for q in range(top, bottom):
                first, last = rows_of(points, owners[q]) if owners[q] >= 0 else (0, 0)
                if last <= left or left + size <= first:
                    continue
                keys, rows, found = row(distances, q, k, k), row(indices, q, k, k), counts[q - top]
                centre, worst = row(queries, q, points.axes, points.axes), min(limit, keys[k - 1]) if k else limit
                bits = _tile_distances(tile, centre, norm, worst, sums)
                while bits:
                    i, bits = lowest_bit(np.int64(bits)), bits & bits - np.uint64(1)
                    if first <= left + i < last and not (own and left + i == q):
                        point = left + i - owners[q] * points.width
                        if task == _ALL:
                            indices[offsets[q] + found] = point
                        elif task != _COUNT:
                            _insert(keys, rows, found, sums[i] if task == _NEAREST else like(0, limit), point)
                        found += 1
                counts[q - top] = found
        for q in range(top, bottom if task == _COUNT else top):
            offsets[q + 1] = counts[q - top]
    release(tile_memory)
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


@outline
def _block_distances(points: FlatBatch, start: int, centre: Array, sums: Array) -> None:
    sums[:] = 0
    for axis in range(points.axes):
        column, value = row(points.flat, axis * points.rows + start, 1, len(sums)), centre[axis]
        for i in range(len(sums)):
            sums[i] += (column[i] - value) * (column[i] - value)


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
                _block_distances(points, first + left, centre, sums)
                for i in range(len(sums)):
                    keys[left + i] = key = sums[i] if sums[i] < keys[left + i] else keys[left + i]
                    if key > top:
                        top, winner = key, left + i
        release(memory)


def farthest(cloud: Batch, samples: FlatBatch, starts: Tensor | None, start: int) -> None:
    size, columns = cloud.size, columns_of(cloud.points)
    work = samples.rows // size.clouds * size.each * (len(columns) + 4)
    spread(wide_farthest, size.clouds, work, _flat(cloud, columns), samples, address(starts), start)
