"""Building the cell grid on the CPU, and looking a query up in it. `constants.py` describes the grid."""

import math
from typing import Any

import numpy as np

from onepass.points.constants import FAR, FAR_BITS, FAR_SHIFT, HASH_Y, HASH_Z, WIDTH_MARGIN
from onepass.runtime.cpu_compile import kernel
from onepass.runtime.cpu_math import bits_of, inline, like, row
from onepass.runtime.cpu_rows import release, workspace


def cells_per_unit(r2: np.floating) -> float:
    # A square that underflows passes the test even at radius 0, so the least normal number is within reach too.
    return 1 / (math.sqrt(float(r2) + float(np.finfo(r2.dtype).tiny)) * WIDTH_MARGIN)


@inline
def coordinates(points: Any, index: int) -> Any:
    """x, y and z, with x made NaN if any is not finite. Such a point then fails every test, even at radius inf."""
    x, y, z = points[3 * index], points[3 * index + 1], points[3 * index + 2]
    zero = like(0, x)
    return x + (x * zero + y * zero + z * zero), y, z


@inline
def _cell(coordinate: Any, per_unit: float) -> Any:
    scaled = np.float64(coordinate) * per_unit
    number = (bits_of(abs(scaled) + FAR) - FAR_BITS) >> FAR_SHIFT
    return ~number if scaled < 0 else number


@inline
def hashed(x: Any, y: Any, z: Any, per_unit: float) -> Any:
    return _cell(x, per_unit), _across(_cell(y, per_unit), _cell(z, per_unit))


@inline
def _across(y: Any, z: Any) -> Any:
    """Unsigned, because Numba lets LLVM assume that signed arithmetic never wraps."""
    return np.uint64(y) * np.uint64(HASH_Y) + np.uint64(z) * np.uint64(HASH_Z)


@inline
def bucket(along: Any, across: Any, dy: int, dz: int, bits: int) -> Any:
    return (np.int64((across + _across(dy, dz)) >> np.uint64(64 - bits)) + along) & ((1 << bits) - 1)


@kernel
def grid_build(
    begin: int, end: int, points: Any, starts: Any, cells: Any, order: Any, P: int, bits: int, per_unit: float
) -> None:
    """Sort each cloud by bucket. `cells` gets all x, then all y, then all z. With 0 bits the order stays."""
    memory, (buckets,) = workspace(np.int32(0), P, (True,))
    for cloud in range(begin, end):
        table, target = row(starts, cloud, (1 << bits) + 1, (1 << bits) + 1), row(cells, cloud, 3 * P, 3 * P)
        table[:] = 0
        for p in range(P if bits else 0):
            x, y, z = coordinates(points, cloud * P + p)
            along, across = hashed(x, y, z, per_unit)
            buckets[p] = bucket(along, across, 0, 0, bits) if x == x else p  # NaN padding is dealt out evenly
        for p in range(P):
            table[buckets[p]] += 1
        for b in range(1 << bits):
            table[b + 1] += table[b]
        for p in range(P - 1, -1, -1):
            table[buckets[p]] -= 1
            at = table[buckets[p]]
            target[at], target[P + at], target[2 * P + at] = coordinates(points, cloud * P + p)
            order[cloud * P + at] = p
    release(memory)
