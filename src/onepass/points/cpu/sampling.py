"""Farthest-point sampling, one cloud to a thread.

The tree's records are cut into buckets. A point's key is the bits of its squared distance from the nearest sample, or
-1 if it cannot be chosen. A sample can only lower a key if it is nearer to the box than the largest key in it.
"""

import numpy as np
from torch import Tensor

from onepass.points import clouds, wide
from onepass.points.arguments import (
    FarthestSamples,
)
from onepass.points.constants import FAN, NOBODY
from onepass.points.cpu import tree
from onepass.points.cpu.batches import FlatBatch, Point, coordinates, flat_batch, rows_of, squared
from onepass.points.cpu.tree import Table, as_table, box_distances, enclose, field
from onepass.points.cpu.wide import farthest
from onepass.runtime import layout
from onepass.runtime.cpu.compile import Array, address, array, kernel
from onepass.runtime.cpu.lanes import LANES, poke
from onepass.runtime.cpu.math import bits_of, inline, like, outline
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spread


@inline
def _farthest(keys: Array, rows: Array) -> tuple[int, int]:
    """The largest key, and the lowest row that has it."""
    top, nobody = keys.dtype.type(-1), keys.dtype.type(NOBODY)
    for i in range(len(keys)):
        top = keys[i] if keys[i] > top else top
    winner = nobody
    for i in range(len(keys)):
        row = rows[i] if keys[i] == top else nobody
        winner = row if row < winner else winner
    return top, winner if top >= 0 else nobody


@outline
def _update(records: Table, start: int, keys: Array, sample: Point, winner: int) -> tuple[int, int]:
    count, gone = len(keys), keys.dtype.type(-1)
    xs, ys, zs = field(records, 0, start, count), field(records, 1, start, count), field(records, 2, start, count)
    rows = row_at(np.int64(field(records, 3, start, count).ctypes.data), gone, 0, count)
    for i in range(count):
        old, key = keys[i], bits_of(squared(xs[i] - sample.x, ys[i] - sample.y, zs[i] - sample.z))
        keys[i] = gone if (rows[i] == winner) | (old < 0) else key if key < old else old
    return _farthest(keys, rows)


@kernel
def farthest_pruned(
    begin: int, end: int, points: FlatBatch, samples: FlatBatch, records: Table, starts_at: int, start: int
) -> None:
    far = like(np.inf, records.flat[0])
    for cloud in range(begin, end):
        (first, last), (begun, stop) = rows_of(points, cloud), rows_of(samples, cloud)
        span = (np.int64(np.sqrt(last - first)) // (2 * FAN) + 1) * FAN  # balances the boxes against the points visited
        count = (last - first + span - 1) // span
        memories, (sides,) = workspace(far, 8 * count + LANES, (True,))
        keys_memory, (keys,) = workspace(bits_of(far), last - first, (True,))
        memory, (tops, owners) = workspace(bits_of(far), count, (True, True))
        boxes, gaps, xs = Table(sides, count), sides[7 * count :], field(records, 0, first, last - first)
        for i in range(last - first):
            keys[i] = bits_of(far) if xs[i] == xs[i] else -1
        for bucket in range(count):
            enclose(records, first + bucket * span, min(first + (bucket + 1) * span, last), boxes, bucket)
            owners[bucket] = bits_of(sides[6 * count + bucket])
            tops[bucket] = -1 if owners[bucket] == NOBODY else bits_of(far)
        top, winner = _farthest(tops, owners)
        wanted = row_at(starts_at, np.int64(0), cloud, 1)[0] if starts_at else start
        if 0 <= wanted < last - first and not np.isnan(coordinates(points, first + wanted).x):
            winner = like(first + wanted, winner)
        for at in range(begun, stop):
            if top < 0:
                break
            samples.flat[at], sample = winner - cloud * points.width, coordinates(points, np.int64(winner))
            for bucket in range(0, count, LANES):
                poke(gaps, bucket, box_distances(boxes, bucket, sample))
            for bucket in range(count):
                if bits_of(gaps[bucket]) < tops[bucket] or owners[bucket] == winner:
                    mine = keys[bucket * span : (bucket + 1) * span]
                    tops[bucket], owners[bucket] = _update(records, first + bucket * span, mine, sample, winner)
            top, winner = _farthest(tops, owners)
        release(memories)
        release(keys_memory)
        release(memory)


def farthest_samples(args: FarthestSamples, indices: Tensor) -> None:
    points, bounds, records, starts, sample_bounds, start, total = args
    cloud, starts, sample_bounds = clouds.batch(points, bounds), layout.packed(starts), layout.packed(sample_bounds)
    size = cloud.size
    indices.fill_(-1)
    if 0 in (size.rows, size.clouds, total):
        return
    each = total // size.clouds if sample_bounds is None else 0
    samples = FlatBatch(array(indices), 1, address(sample_bounds), size.clouds, each, total)
    if wide.is_wide(points):
        return farthest(cloud, samples, starts, start)
    table = as_table(tree.build(cloud).records if records is None else records)
    work = 1000 * total // size.clouds + 20 * size.each
    spread(farthest_pruned, size.clouds, work, flat_batch(cloud), samples, table, address(starts), start)
