"""Walking over the candidates of a query: the cells around it, or with no grid, all of its cloud.

A query's place is single numbers, or has an element for each candidate that is tested at once.
"""

import triton
import triton.language as tl

from onepass.points.gpu.batches import bits_of, coordinates, rows_of, squared
from onepass.points.gpu.grid import candidates, runs_around, squared_radius


@triton.jit
def limit(r2: tl.tensor, stored_r2: tl.tensor, points: tl.tensor, INCLUSIVE: tl.constexpr) -> tl.tensor:
    """`d < r2` is `d <=` the float just below. Below zero come the bits of a NaN, which nothing is under."""
    rounded = squared_radius(r2, stored_r2, points)
    return rounded if INCLUSIVE else (bits_of(rounded) - 1).to(rounded.dtype, bitcast=True)


@triton.jit
def around(
    bounds: tl.tensor, starts: tl.tensor, size: tl.tuple, place: tl.tuple, per_unit: tl.tensor, bits: tl.tensor,
    AXES: tl.constexpr, PACKED: tl.constexpr, SHARED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """How many candidates the query has, the rows of its cloud, and where `tested` finds them."""
    first, last = rows_of(bounds, size, place[0], PACKED)
    if starts is None:
        return tl.where(place[1] == place[1], last - first, 0), first, last
    else:
        table, held = (place[0] * 0 if SHARED else place[0]).to(tl.int64), size[2] if SHARED else size[1]
        ends, offsets, count = runs_around(starts + (table << bits), place, per_unit, held, bits, AXES)
        return tl.where(place[1] == place[1], count, 0), first, last, ends, offsets, 4 * table * held, held


@triton.jit
def tested(
    points: tl.tensor, cells: tl.tensor, walk: tl.tuple, place: tl.tuple, n: tl.tensor, r2: tl.tensor,
    AXES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For candidates `n`: whether they are in the ball, their rows and their squared distances."""
    live, first, last = n < walk[0], walk[1], walk[2]
    if cells is None:
        row = tl.maximum(tl.minimum(first + n, last - 1), 0)
        x, y, z = coordinates(points, row, AXES)
    else:
        x, y, z, row = candidates(cells + walk[5], n, live, walk[3], walk[4], walk[6])
        live &= (first <= row) & (row < last)
    distance = squared(x - place[1], y - place[2], z - place[3])
    return live & (distance <= r2), row, distance
