"""The public ops that thin a cloud out."""

import math
from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds, operators
from onepass.points.clouds import Ragged
from onepass.points.constants import MAX_POINTS
from onepass.points.index import PointIndex, Search, search
from onepass.runtime import checks, shards


def _check_sizes(found: Search, count: int, start: int | Tensor) -> None:
    """An empty cloud of a ragged batch has nothing to give, and no start."""
    P, bounds = found.points.shape[-2], found.point_bounds
    if bounds is not None and clouds.readable(bounds):
        sizes = bounds if found.points.dim() == 3 else bounds.diff()
        P = int(sizes[sizes > 0].min()) if sizes.any() else max(count, P)
    else:
        sizes = None
    if count > P:
        raise ValueError(f"count must be at most the number of points in a cloud, {P}, got {count}")
    if not isinstance(start, Tensor):
        if count and start >= P:
            raise ValueError(f"start must be below the number of points in a cloud, {P}, got {start}")
    elif count and clouds.readable(start):
        sizes = torch.full_like(start, P) if sizes is None else sizes
        if (wrong := ((sizes > 0) & ((start < 0) | (start >= sizes))).nonzero()).numel():
            at = int(wrong[0])
            raise ValueError(f"start[{at}] must be from 0 to {int(sizes[at]) - 1}, got {int(start[at])}")


def sampled(found: Search, count: int, start: int | Tensor = 0) -> Tensor:
    """With no checks: clouds that run out of points end in -1."""
    points, _, bounds, _ = found.constants
    if any(shards.is_sharded(each) for each in (points, bounds, start)):

        def mine(points: Tensor, bounds: Tensor | None, starts: Tensor | None) -> Tensor:
            return sampled(Search(points, None, bounds, None, None), count, start if starts is None else starts)

        given = points, bounds, start if isinstance(start, Tensor) else None
        return shards.on_shards(mine, given, shards.Rule(0, [int(found.points.dim() == 3)] * 3))
    B, (records, _) = clouds.sizes(found.points, bounds).clouds, found.tree()
    starts, first = (start, 0) if isinstance(start, Tensor) else (None, start)
    return operators.farthest_samples(points, bounds, records, starts, None, first, B * count).view(B, count)


def farthest_points(
    points: Tensor | PointIndex,
    count: int,
    *,
    start: int | Tensor = 0,
    point_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
) -> Tensor:
    """(B, count) different indices: `start`, then each time the point farthest from all so far, the lowest in a tie.

    `start` counts within a cloud, and may be a tensor (B,). Points that are not finite are never chosen. An empty cloud
    gives -1, as does one that runs out of points where that could not be seen without a sync.
    """
    found = search(points, None, Ragged(point_lengths, point_offsets))
    count = checks.count("count", count, MAX_POINTS)
    B = clouds.sizes(found.points, found.point_bounds).clouds
    if isinstance(start, Tensor):
        checks.companion("start", start, clouds.INTEGERS, (B,), "points", start if start.is_cpu else found.points)
    else:
        start = checks.count("start", start, MAX_POINTS)
    given = point_lengths if point_offsets is None else point_offsets  # perhaps on the CPU, where they can be read
    _check_sizes(found if given is None else found._replace(point_bounds=given), count, start)
    if B * count > MAX_POINTS:
        raise ValueError(f"count must be at most {MAX_POINTS // B} for {B} clouds, got {count}")
    if isinstance(start, Tensor):
        start = clouds.sent(start, found.points.device)
    indices = sampled(found, count, start)
    return indices[0] if found.points.dim() == 2 and found.point_bounds is None else indices


def voxel_downsample(
    points: Tensor | PointIndex,
    size: float,
    features: Tensor | None = None,
    *,
    point_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
) -> tuple[Tensor, Any, Tensor]:
    """`(points, features, offsets)`: a packed batch of the means in each occupied voxel, `floor(points / size)`.

    Voxels are in order of x, then y, then z. The size of the result depends on the data, so this waits for the device.
    """
    found = search(points, None, Ragged(point_lengths, point_offsets))
    size = checks.number("size", size)
    if not 0 < size < math.inf:
        raise ValueError(f"size must be positive and finite, got {size}")
    if features is not None:
        clouds.check_features(features, found.points)
    offsets, starts, members = operators.voxel_members(found.points.detach(), found.point_bounds, size)
    cloud = found.points.flatten(0, -2)
    means = operators.pooled(cloud if cloud.is_mps else cloud.double(), members, starts, None, "mean").to(cloud.dtype)
    pooled = None if features is None else operators.pooled(features.flatten(0, -2), members, starts, None, "mean")
    return means, pooled, offsets
