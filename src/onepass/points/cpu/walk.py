"""Walking over a query's candidates: the cells around it, or with no grid, all of its cloud."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.cpu.batches import coordinates, rows_of, squared
from onepass.points.cpu.grid import bucket, cells_per_unit, hashed, point_grid, rounded
from onepass.runtime.cpu.compile import array
from onepass.runtime.cpu.math import bits_of, outline, row

QUEUE = 512  # candidates that are tested before the hits among them are used


def prepare(
    points: Tensor, bounds: Tensor | None, Q: int, starts: Tensor | None, cells: Tensor | None, r2: float,
    grid_r2: float, inclusive: bool,
) -> tuple[tuple[Any, ...], int]:  # fmt: skip
    """What kernels take as `balls`, and about the cost of a query. No `cells` in it means brute force."""
    size = clouds.sizes(points, bounds)
    if starts is None or cells is None:
        starts, cells = points.new_empty(0, dtype=torch.int32), points.new_empty((0, 4))
        if plan.cpu_uses_grid(size.each, Q // size.parts):
            starts, cells = clouds.empty_grid(points, bounds)
            point_grid(points, bounds, r2, starts, cells)
    limit = rounded(r2, points)
    limit = limit if inclusive else np.nextafter(limit, -limit.dtype.type(1))
    balls = array(starts), array(cells), size.bits, cells_per_unit(rounded(grid_r2, points)), limit
    return balls, 2000 if len(cells) else 4 * size.each


@outline
def find_runs(runs: Any, balls: Any, points: Any, place: Any) -> int:
    """Fill in the runs of sorted points around a query, as pairs, and return how many numbers that took."""
    (starts, cells, bits, per_unit, _), (cloud, x, y, z) = balls, place
    if x != x:
        return 0
    if len(cells) == 0:
        runs[0], runs[1] = rows_of(points, cloud)
        return 2
    axes, held, size = points[1], points[4] or points[5], 1 << bits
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
def collect(queue: Any, queued: int, balls: Any, points: Any, place: Any, start: int, stop: int) -> int:
    """Test sorted points, or with no `cells`, rows of the batch. There is no branch: a miss is overwritten."""
    (_, cells, _, _, r2), (cloud, qx, qy, qz) = balls, place
    mine = rows_of(points, cloud)
    for i in range(np.uint64(start), np.uint64(stop)):
        if len(cells):
            record = row(cells, i, 4, 4)
            x, y, z, index = record[0], record[1], record[2], np.int64(bits_of(record[3]))
        else:
            (x, y, z), index = coordinates(points, np.int64(i)), np.int64(i)
        queue[np.uint64(queued)] = index
        queued += (squared(x - qx, y - qy, z - qz) <= r2) & (mine[0] <= index) & (index < mine[1])
    return queued
