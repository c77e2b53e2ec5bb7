"""Building the cell grid on the CPU, and looking a query up in it. `constants.py` describes the grid."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.points import clouds
from onepass.points.constants import FAR, FAR_BITS, FAR_SHIFT, HASH_CLOUD, HASH_Y, HASH_Z, WIDTH_MARGIN
from onepass.points.cpu.batches import batch, coordinates, located
from onepass.runtime import layout
from onepass.runtime.cpu.compile import array, kernel
from onepass.runtime.cpu.math import bits_of, float_of, inline, like
from onepass.runtime.cpu.threads import spread


def rounded(r2: float, points: Tensor) -> Any:
    with np.errstate(over="ignore"):
        return (np.float64 if points.dtype == torch.float64 else np.float32)(r2)


def cells_per_unit(r2: np.floating) -> float:
    # A square that underflows passes the test even at radius 0, so the least normal number is within reach too.
    return 1 / (math.sqrt(float(r2) + float(np.finfo(r2.dtype).tiny)) * WIDTH_MARGIN)


@inline
def _cell(coordinate: Any, per_unit: float) -> Any:
    scaled = np.float64(coordinate) * per_unit
    number = (bits_of(abs(scaled) + FAR) - FAR_BITS) >> FAR_SHIFT
    return ~number if scaled < 0 else number


@inline
def hashed(cloud: int, x: Any, y: Any, z: Any, per_unit: float) -> Any:
    return _cell(x, per_unit), _across(_cell(y, per_unit), _cell(z, per_unit)) + np.uint64(cloud) * np.uint64(
        HASH_CLOUD
    )


@inline
def _across(y: Any, z: Any) -> Any:
    """Unsigned, because Numba lets LLVM assume that signed arithmetic never wraps."""
    return np.uint64(y) * np.uint64(HASH_Y) + np.uint64(z) * np.uint64(HASH_Z)


@inline
def bucket(along: Any, across: Any, dy: int, dz: int, bits: int) -> Any:
    return (np.int64((across + _across(dy, dz)) >> np.uint64(64 - bits)) + along) & ((1 << bits) - 1)


@kernel
def grid_buckets(begin: int, end: int, points: Any, buckets: Any, bits: int, per_unit: float) -> None:
    for row in range(begin, end):
        cloud, x, y, z = located(points, row)
        along, across = hashed(cloud, x, y, z, per_unit)
        buckets[row] = (
            bucket(along, across, 0, 0, bits) if x == x else row % (points[4] or points[5])
        )  # padding is dealt out evenly


@kernel
def grid_sort(begin: int, end: int, points: Any, buckets: Any, starts: Any, cells: Any, bits: int) -> None:
    held = points[4] or points[5]
    for number in range(begin, end):
        table, base = starts[number << bits : number + 1 << bits], number * held
        table[:] = 0
        for row in range(base, base + held):
            table[buckets[row]] += 1
        for b in range(1, len(table)):
            table[b] += table[b - 1]
        for row in range(base + held - 1, base - 1, -1):
            table[buckets[row]] -= 1
            at = 4 * (base + table[buckets[row]])
            cells[at], cells[at + 1], cells[at + 2] = coordinates(points, row)
            cells[at + 3] = float_of(like(row, bits_of(cells[at])))


def point_grid(points: Tensor, bounds: Tensor | None, r2: float, starts: Tensor, cells: Tensor) -> None:
    bounds, buckets, size = layout.packed(bounds), np.empty(len(cells), np.int32), clouds.sizes(points, bounds)
    given, per_unit = batch(points, bounds), cells_per_unit(rounded(r2, points))
    spread(grid_buckets, size.rows, 16, given, buckets, size.bits, per_unit)
    spread(grid_sort, size.tables, 32 * size.width, given, buckets, array(starts), array(cells), size.bits)
