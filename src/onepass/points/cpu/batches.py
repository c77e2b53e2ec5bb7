"""Reading a batch of clouds in a kernel, as a tuple: flat coordinates, their axes, the bounds' address, its `Sizes`."""

from typing import Any

import numpy as np
from torch import Tensor

from onepass.points import clouds
from onepass.runtime import layout
from onepass.runtime.cpu.compile import address, array
from onepass.runtime.cpu.math import inline, like
from onepass.runtime.cpu.rows import row_at


def batch(points: Tensor, bounds: Tensor | None) -> tuple[Any, ...]:
    """For contiguous bounds, which the caller keeps alive."""
    return array(layout.packed(points)), points.shape[-1], address(bounds), *clouds.sizes(points, bounds)


@inline
def rows_of(batch: Any, cloud: int) -> tuple[int, int]:
    _, _, bounds_at, count, width, rows = batch
    bounds = row_at(bounds_at, np.int64(0), 0, count + 1)
    if bounds_at == 0:
        return cloud * width, cloud * width + width
    if width or rows == 0:
        return cloud * width, cloud * width + min(max(bounds[cloud], 0), width)
    start = min(max(bounds[cloud], 0), rows)
    return start, min(max(bounds[cloud + 1], start), rows)


@inline
def coordinates(batch: Any, row: int) -> Any:
    """x, y and z, with x made NaN if any is not finite. Such a point then fails every test, even at radius inf."""
    points, axes = batch[:2]
    x, y = points[axes * row], points[axes * row + 1]
    z, zero = points[3 * row + 2] if axes == 3 else like(0, x), like(0, x)
    return x + (x * zero + y * zero + z * zero), y, z


@inline
def located(batch: Any, row: int) -> Any:
    """A row's cloud and coordinates. Padding is not finite."""
    _, _, bounds_at, count, width, _ = batch
    cloud, above = row // width if width else 0, 0 if width else count
    while above - cloud > 1:
        middle = (cloud + above) // 2
        cloud, above = (middle, above) if row_at(bounds_at, np.int64(0), middle, 1)[0] <= row else (cloud, middle)
    (start, stop), (x, y, z) = rows_of(batch, cloud) if count else (0, 0), coordinates(batch, row)
    return cloud, x if start <= row < stop else like(np.nan, x), y, z


@inline
def squared(dx: Any, dy: Any, dz: Any) -> Any:
    return (dx * dx + dy * dy) + dz * dz
