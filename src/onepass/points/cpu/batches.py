"""Reading a batch of clouds in a kernel. `clouds.py` says how one is given."""

from typing import NamedTuple

import numpy as np

from onepass.points.clouds import Batch
from onepass.runtime.cpu.compile import Array, address, array
from onepass.runtime.cpu.math import inline, like
from onepass.runtime.cpu.rows import row_at


class FlatBatch(NamedTuple):
    """A `Batch`, as a kernel takes it. The caller keeps that alive."""

    flat: Array
    axes: int
    bounds_at: int  # an address, or 0
    clouds: int
    width: int
    rows: int


class Point(NamedTuple):
    x: float
    y: float
    z: float


class Located(NamedTuple):
    """A point, with the number of its cloud."""

    cloud: int
    x: float
    y: float
    z: float


def flat_batch(batch: Batch) -> FlatBatch:
    return FlatBatch(array(batch.points), batch.points.shape[-1], address(batch.bounds), *batch.size)


@inline
def rows_of(batch: FlatBatch, cloud: int) -> tuple[int, int]:
    _, _, bounds_at, count, width, rows = batch
    bounds = row_at(bounds_at, np.int64(0), 0, count + 1)
    if bounds_at == 0:
        return cloud * width, cloud * width + width
    if width or rows == 0:
        return cloud * width, cloud * width + min(max(bounds[cloud], 0), width)
    start = min(max(bounds[cloud], 0), rows)
    return start, min(max(bounds[cloud + 1], start), rows)


@inline
def coordinates(batch: FlatBatch, row: int) -> Point:
    """x, y and z, with x made NaN if any is not finite. Such a point then fails every test, even at radius inf."""
    points, axes = batch.flat, batch.axes
    x, y = points[axes * row], points[axes * row + 1]
    z, zero = points[3 * row + 2] if axes == 3 else like(0, x), like(0, x)
    return Point(x + (x * zero + y * zero + z * zero), y, z)


@inline
def located(batch: FlatBatch, row: int) -> Located:
    """A row's cloud and coordinates. Padding is not finite."""
    _, _, bounds_at, count, width, _ = batch
    cloud, above = row // width if width else 0, 0 if width else count
    while above - cloud > 1:
        middle = (cloud + above) // 2
        cloud, above = (middle, above) if row_at(bounds_at, np.int64(0), middle, 1)[0] <= row else (cloud, middle)
    (start, stop), (x, y, z) = rows_of(batch, cloud) if count else (0, 0), coordinates(batch, row)
    return Located(cloud, x if start <= row < stop else like(np.nan, x), y, z)


@inline
def squared(dx: float, dy: float, dz: float) -> float:
    return (dx * dx + dy * dy) + dz * dz


@inline
def distance_between(a: Point | Located, b: Point | Located) -> float:
    """Squared."""
    return squared(a.x - b.x, a.y - b.y, a.z - b.z)
