"""Reading a batch of clouds on the device. `clouds.py` says how one is given; `size` is its `Sizes`."""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.points import constants
from onepass.points.clouds import Sizes

NOBODY = tl.constexpr(constants.NOBODY)


class Point(NamedTuple):
    x: tl.tensor
    y: tl.tensor
    z: tl.tensor


class Located(NamedTuple):
    """A point, with the number of its cloud."""

    cloud: tl.tensor
    x: tl.tensor
    y: tl.tensor
    z: tl.tensor


class Sampled(NamedTuple):
    """A cloud's rows, the places of its samples, and the row to start at."""

    first: tl.tensor
    last: tl.tensor
    at: tl.tensor
    end: tl.tensor
    wanted: tl.tensor


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    """Floats that are not negative have the order of their bits, and a warp reduces integers in one instruction."""
    return value.to(tl.int64 if value.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def tag_of(row: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A row's number, to be stored among coordinates."""
    return (row.to(tl.int64) if like.dtype == tl.float64 else row).to(like.dtype, bitcast=True)


@triton.jit
def row_in(tag: tl.tensor) -> tl.tensor:
    return bits_of(tag).to(tl.int32)


@triton.jit
def squared(dx: tl.tensor, dy: tl.tensor, dz: tl.tensor) -> tl.tensor:
    return (dx * dx + dy * dy) + dz * dz


@triton.jit
def rows_of(bounds: tl.tensor, size: Sizes, cloud: tl.tensor, PACKED: tl.constexpr) -> tl.tuple:
    """Where a cloud starts and stops."""
    _, width, rows = size
    if bounds is None:
        return cloud * width, cloud * width + width
    elif PACKED:
        start = tl.minimum(tl.maximum(tl.load(bounds + cloud), 0), rows)
        return start.to(tl.int32), tl.minimum(tl.maximum(tl.load(bounds + cloud + 1), start), rows).to(tl.int32)
    else:
        return cloud * width, cloud * width + tl.minimum(tl.maximum(tl.load(bounds + cloud), 0), width).to(tl.int32)


@triton.jit
def coordinates(points: tl.tensor, row: tl.tensor, AXES: tl.constexpr) -> Point:
    """x, y and z, with x made NaN if any is not finite. Such a point then fails every test, even at radius inf."""
    at = points + AXES * tl.cast(row, tl.int64)
    x, y = tl.load(at), tl.load(at + 1)
    z = tl.load(at + 2) if AXES == 3 else tl.zeros_like(x)
    return Point(x + (x * 0.0 + y * 0.0 + z * 0.0), y, z)


@triton.jit
def cloud_of(bounds: tl.tensor, size: Sizes, row: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    if PACKED and bounds is not None:
        cloud, span = row * 0, size.clouds + 0
        while span > 1:
            half = span // 2
            cloud = tl.where(tl.load(bounds + cloud + half) <= row, cloud + half, cloud)
            span -= half
        return cloud
    else:
        return row // size.width


@triton.jit
def located(
    points: tl.tensor, bounds: tl.tensor, size: Sizes, row: tl.tensor, AXES: tl.constexpr, PACKED: tl.constexpr
) -> Located:
    """The cloud and the coordinates of rows that exist. Padding is not finite."""
    cloud = cloud_of(bounds, size, row, PACKED)
    x, y, z = coordinates(points, row, AXES)
    if bounds is not None:
        start, stop = rows_of(bounds, size, cloud, PACKED)
        x = tl.where((start <= row) & (row < stop), x, float("nan"))
    return Located(cloud, x, y, z)


@triton.jit
def sampled_by(
    cloud: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    sample_bounds: tl.tensor,
    size: Sizes,
    total: tl.tensor,
    start: tl.tensor,
    PACKED: tl.constexpr,
) -> Sampled:
    first, last = rows_of(bounds, size, cloud, PACKED)
    at, end = rows_of(sample_bounds, Sizes(size.clouds, total // size.clouds, total), cloud, True)
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + cloud), -1), last - first).to(tl.int32)
    return Sampled(first, last, at, end, first + start)
