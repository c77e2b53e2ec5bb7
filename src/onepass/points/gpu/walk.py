"""Walking over the candidates of a query: the cells around it, or with no grid, all of its cloud.

A query's place is single numbers, or has an element for each candidate that is tested at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.points.clouds import Sizes
from onepass.points.gpu.batches import Located, bits_of, coordinates, rows_of, squared
from onepass.points.gpu.grid import candidates, runs_around, squared_radius


class CloudWalk(NamedTuple):
    """Over all `total` rows of a cloud, from `first` to `last`."""

    total: tl.tensor
    first: tl.tensor
    last: tl.tensor


class GridWalk(NamedTuple):
    """Over the `total` records in the runs around a query. Only those of rows from `first` to `last` count."""

    total: tl.tensor
    first: tl.tensor
    last: tl.tensor
    ends: tl.tuple  # of the runs, laid end to end
    offsets: tl.tuple  # from a candidate's number to its record, for each run
    table_start: tl.tensor  # in elements of `cells`
    table_rows: tl.tensor


class Tested(NamedTuple):
    hit: tl.tensor  # whether the candidate is in the ball
    row: tl.tensor
    distance: tl.tensor  # squared


@triton.jit
def limit(r2: tl.tensor, stored_r2: tl.tensor, points: tl.tensor, INCLUSIVE: tl.constexpr) -> tl.tensor:
    """`d < r2` is `d <=` the float just below. Below zero come the bits of a NaN, which nothing is under."""
    rounded = squared_radius(r2, stored_r2, points)
    return rounded if INCLUSIVE else (bits_of(rounded) - 1).to(rounded.dtype, bitcast=True)


@triton.jit
def around(
    bounds: tl.tensor,
    starts: tl.tensor,
    size: Sizes,
    place: Located,
    per_unit: tl.tensor,
    bits: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    SHARED: tl.constexpr,
) -> CloudWalk | GridWalk:
    """How many candidates the query has, the rows of its cloud, and where `tested` finds them."""
    first, last = rows_of(bounds, size, place.cloud, PACKED)
    if starts is None:
        return CloudWalk(tl.where(place.x == place.x, last - first, 0), first, last)
    else:
        table, held = (place.cloud * 0 if SHARED else place.cloud).to(tl.int64), size.rows if SHARED else size.width
        ends, offsets, count = runs_around(starts + (table << bits), place, per_unit, held, bits, AXES)
        return GridWalk(tl.where(place.x == place.x, count, 0), first, last, ends, offsets, 4 * table * held, held)


@triton.jit
def tested(
    points: tl.tensor,
    cells: tl.tensor,
    walk: tl.tuple,
    place: Located,
    n: tl.tensor,
    r2: tl.tensor,
    AXES: tl.constexpr,
) -> Tested:
    """Test the candidates numbered `n` of a walk from `around`."""
    live, first, last = n < walk.total, walk.first, walk.last
    if cells is None:
        row = tl.maximum(tl.minimum(first + n, last - 1), 0)
        x, y, z = coordinates(points, row, AXES)
    else:
        x, y, z, row = candidates(cells + walk.table_start, n, live, walk.ends, walk.offsets, walk.table_rows)
        live &= (first <= row) & (row < last)
    distance = squared(x - place.x, y - place.y, z - place.z)
    return Tested(live & (distance <= r2), row, distance)
