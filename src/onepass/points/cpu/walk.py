"""Walking over a query's candidates: the cells around it, or with no grid, all of its cloud."""

from typing import NamedTuple

import numpy as np
import torch

from onepass.points import plan
from onepass.points.arguments import (
    InBalls,
)
from onepass.points.clouds import Batch
from onepass.points.cpu.batches import FlatBatch, Located, Point, coordinates, distance_between, rows_of
from onepass.points.cpu.grid import bucket, build, cells_per_unit, hashed, rounded
from onepass.runtime.cpu.compile import Array, array
from onepass.runtime.cpu.math import bits_of, outline, row

QUEUE = 512  # candidates that are tested before the hits among them are used
_NO_GRID: dict[torch.dtype, tuple[Array, Array]] = {
    torch.float32: (np.empty(0, np.int32), np.empty(0, np.float32)),
    torch.float64: (np.empty(0, np.int32), np.empty(0, np.float64)),
}


class Balls(NamedTuple):
    """How to find the points in a ball: in a grid, or with no `cells`, by brute force."""

    starts: Array
    cells: Array
    bits: int
    cells_per_unit: float
    limit: np.floating  # the largest squared distance that is inside


def prepare(batch: Batch, Q: int, args: InBalls) -> tuple[Balls, int]:
    """Also gives about the cost of a query."""
    (points, _, size), starts, cells, r2 = batch, args.starts, args.cells, args.radius_sq
    if starts is None and plan.cpu_uses_grid(size.each, Q // size.parts):
        starts, cells = build(batch, r2)
    table, records = _NO_GRID[points.dtype] if starts is None else (array(starts), array(cells))
    limit = rounded(r2, points.dtype, args.inclusive)
    balls = Balls(table, records, size.bits, cells_per_unit(rounded(args.grid_radius_sq, points.dtype)), limit)
    return balls, 2000 if len(records) else 4 * size.each


@outline
def find_runs(runs: Array, balls: Balls, points: FlatBatch, place: Located) -> int:
    """Fill in the runs of sorted points around a query, as pairs, and return how many numbers that took."""
    (starts, cells, bits, per_unit, _), cloud = balls, place.cloud
    if place.x != place.x:
        return 0
    if len(cells) == 0:
        runs[0], runs[1] = rows_of(points, cloud)
        return 2
    axes, held, size = points.axes, points.width or points.rows, 1 << bits
    table, base = row(starts, cloud if points.width else 0, size, size), cloud * points.width
    (along, across), count = hashed(place, per_unit), 0
    for run in range(9 if axes == 3 else 3):
        first = bucket(along - 1, across, run % 3 - 1, run // 3 - 1 if axes == 3 else 0, bits)
        runs[count], runs[count + 1] = base + table[first], base + (table[first + 3] if first + 3 < size else held)
        count += 2
        if first + 3 > size:  # the run wraps round the table
            runs[count], runs[count + 1], count = base, base + table[first + 3 - size], count + 2
    return count


@outline
def collect(queue: Array, queued: int, balls: Balls, points: FlatBatch, place: Located, start: int, stop: int) -> int:
    """Test sorted points, or with no `cells`, rows of the batch. There is no branch: a miss is overwritten."""
    cells, (first, last) = balls.cells, rows_of(points, place.cloud)
    for i in range(np.uint64(start), np.uint64(stop)):
        if len(cells):
            record = row(cells, i, 4, 4)
            point, index = Point(record[0], record[1], record[2]), np.int64(bits_of(record[3]))
        else:
            point, index = coordinates(points, np.int64(i)), np.int64(i)
        queue[np.uint64(queued)] = index
        queued += (distance_between(point, place) <= balls.limit) & (first <= index) & (index < last)
    return queued
