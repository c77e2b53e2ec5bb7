"""The public ops that group points by voxel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.points import clouds, operators
from onepass.points.clouds import Ragged
from onepass.points.index import PointIndex, Search, search
from onepass.runtime import checks

Size = float | Sequence[float] | Tensor


class _Voxels(NamedTuple):
    offsets: Tensor  # where each cloud's voxels start
    starts: Tensor  # where each voxel's members start
    members: Tensor  # rows of the whole batch


def _checked_size(size: Size, axes: int) -> list[float]:
    given = size.tolist() if hasattr(size, "tolist") else size
    sides = [checks.number("size", side) for side in (given if isinstance(given, (list, tuple)) else [given])]
    if len(sides) not in (1, axes):
        raise ValueError(f"size must be one number, or one for each of {axes} axes, got {len(sides)}")
    if not all(0 < side < math.inf for side in sides):
        raise ValueError(f"size must be positive and finite, got {given}")
    return sides


def _scaled(points: Tensor, sides: list[float]) -> Tensor:
    """In float64, which MPS lacks."""
    wide = (points.cpu() if points.is_mps else points).detach().double()
    return wide / wide.new_tensor(sides)


def _grouped(found: Search, sides: list[float]) -> _Voxels:
    points, bounds = found.points.detach(), found.point_bounds
    if len(sides) == 1:
        return _Voxels(*operators.voxel_members(points, bounds, *sides))
    scaled = _scaled(points, sides)
    voxels = operators.voxel_members(scaled, None if bounds is None else bounds.to(scaled.device), 1.0)
    return _Voxels(*(each.to(points.device) for each in voxels))


def voxelize(
    points: Tensor | PointIndex, size: Size, *, point_lengths: Tensor | None = None, point_offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`(voxels, coordinates, offsets)`: each point's voxel, each voxel's `floor(points / size)`, each cloud's first.

    Voxels are numbered through the whole batch, as the rows of `voxel_downsample` are. Padding and points that are not
    finite get -1. `size` may be one for each axis. This waits for the device.
    """
    found = search(points, None, Ragged(point_lengths, point_offsets))
    sides, cloud = _checked_size(size, found.points.shape[-1]), found.points.flatten(0, -2)
    offsets, starts, members = _grouped(found, sides)
    numbers = torch.repeat_interleave(starts.diff(), output_size=members.shape[0])
    voxels = members.new_full(cloud.shape[:1], -1).scatter(0, members, numbers).view(found.points.shape[:-1])
    coordinates = _scaled(cloud[members[starts[:-1]]], sides).floor().clamp(-(2.0**62), 2.0**62)
    return voxels, coordinates.long().to(cloud.device), offsets


def voxel_downsample(
    points: Tensor | PointIndex,
    size: Size,
    features: Tensor | None = None,
    *,
    reduce: str = "mean",
    return_counts: bool = False,
    point_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
) -> Any:
    """`(points, features, offsets)`: a packed batch of the means in each occupied voxel, `floor(points / size)`.

    `reduce` pools the features another way, and `return_counts` adds the number of points in each voxel. Voxels are in
    order of x, then y, then z. The size of the result depends on the data, so this waits for the device.
    """
    found = search(points, None, Ragged(point_lengths, point_offsets))
    sides, cloud = _checked_size(size, found.points.shape[-1]), found.points.flatten(0, -2)
    clouds.check_reduction(reduce)
    if features is not None:
        clouds.check_features(features, found.points)
    offsets, starts, members = _grouped(found, sides)
    # The long kernel goes first, and the host queues the rest while it runs.
    pooled = None if features is None else operators.pooled(features.flatten(0, -2), members, starts, None, reduce)
    means = operators.pooled(cloud if cloud.is_mps else cloud.double(), members, starts, None, "mean").to(cloud.dtype)
    return (means, pooled, offsets, starts.diff()) if return_counts else (means, pooled, offsets)
