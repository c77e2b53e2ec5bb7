"""Building the cell grid on the CPU, and looking a query up in it. `constants.py` describes the grid."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from onepass.points import clouds
from onepass.points.clouds import Batch, Grid
from onepass.points.constants import FAR, FAR_BITS, FAR_SHIFT, HASH_CLOUD, HASH_Y, HASH_Z, WIDTH_MARGIN
from onepass.points.cpu.batches import FlatBatch, Located, coordinates, flat_batch, located
from onepass.runtime.cpu.compile import Array, array, kernel
from onepass.runtime.cpu.math import bits_of, float_of, inline, like
from onepass.runtime.cpu.threads import spread


@lru_cache(maxsize=256)
def rounded(r2: float, dtype: torch.dtype, inclusive: bool = True) -> np.floating:
    """The largest squared distance in a ball. Where that is strict, it is the float just below."""
    kind = np.float64 if dtype == torch.float64 else np.float32
    with np.errstate(over="ignore"):
        return kind(r2) if inclusive else np.nextafter(kind(r2), kind(-1))


@lru_cache(maxsize=256, typed=True)
def cells_per_unit(r2: np.floating) -> float:
    # A square that underflows passes the test even at radius 0, so the least normal number is within reach too.
    return 1 / (math.sqrt(float(r2) + float(np.finfo(r2.dtype).tiny)) * WIDTH_MARGIN)


@inline
def _cell(coordinate: float, per_unit: float) -> int:
    scaled = np.float64(coordinate) * per_unit
    number = (bits_of(abs(scaled) + FAR) - FAR_BITS) >> FAR_SHIFT
    return ~number if scaled < 0 else number


@inline
def hashed(place: Located, per_unit: float) -> tuple[int, np.uint64]:
    """The cell's number along x, and a hash of its numbers across."""
    across = _across(_cell(place.y, per_unit), _cell(place.z, per_unit))
    return _cell(place.x, per_unit), across + np.uint64(place.cloud) * np.uint64(HASH_CLOUD)


@inline
def _across(y: int, z: int) -> np.uint64:
    """Unsigned, because Numba lets LLVM assume that signed arithmetic never wraps."""
    return np.uint64(y) * np.uint64(HASH_Y) + np.uint64(z) * np.uint64(HASH_Z)


@inline
def bucket(along: int, across: np.uint64, dy: int, dz: int, bits: int) -> np.int64:
    return (np.int64((across + _across(dy, dz)) >> np.uint64(64 - bits)) + along) & ((1 << bits) - 1)


@kernel
def grid_buckets(begin: int, end: int, points: FlatBatch, buckets: Array, bits: int, per_unit: float) -> None:
    for row in range(begin, end):
        place = located(points, row)
        along, across = hashed(place, per_unit)
        # Padding is dealt out evenly.
        buckets[row] = bucket(along, across, 0, 0, bits) if place.x == place.x else row % (points.width or points.rows)


@kernel
def grid_sort(begin: int, end: int, points: FlatBatch, buckets: Array, starts: Array, cells: Array, bits: int) -> None:
    held = points.width or points.rows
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


def _build(batch: Batch, r2: float, grid: Grid) -> None:
    size, points, buckets = batch.size, flat_batch(batch), np.empty(batch.size.rows, np.int32)
    spread(grid_buckets, size.rows, 16, points, buckets, size.bits, cells_per_unit(rounded(r2, batch.points.dtype)))
    spread(grid_sort, size.tables, 32 * size.width, points, buckets, array(grid.starts), array(grid.cells), size.bits)


def build(batch: Batch, r2: float) -> Grid:
    grid = clouds.empty_grid(batch.points, batch.bounds)
    _build(batch, r2, grid)
    return grid


def point_grid(points: Tensor, bounds: Tensor | None, r2: float, starts: Tensor, cells: Tensor) -> None:
    _build(clouds.batch(points, bounds), r2, Grid(starts, cells))
