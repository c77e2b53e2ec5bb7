"""The public ops that group points by voxel."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds, operators, wide
from onepass.points.clouds import Ragged
from onepass.points.index import PointIndex, Search, search
from onepass.points.voxels import Downsampled, Voxels
from onepass.runtime import backends, checks
from onepass.runtime.compat import pytorch
from onepass.runtime.device import on_device
from onepass.runtime.gradients import wants_grad

Size = float | Sequence[float] | Tensor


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
    exact = (points.cpu() if points.is_mps else points).detach().double()
    return exact / exact.new_tensor(sides)


def _grouped(found: Search, sides: list[float]) -> Voxels:
    points, bounds = found.points.detach(), found.point_bounds
    if len(sides) == 1:
        return Voxels(*operators.voxel_members(points, bounds, *sides))
    scaled = _scaled(points, sides)
    voxels = operators.voxel_members(scaled, None if bounds is None else bounds.to(scaled.device), 1.0)
    return Voxels(*(each.to(points.device) for each in voxels))


def _by_operators(found: Search, sides: list[float], features: Tensor | None, reduce: str) -> Downsampled:
    cloud, voxels = found.points.flatten(0, -2), _grouped(found, sides)
    lists = voxels.members, voxels.starts, None
    # The long kernel goes first, and the host queues the rest while it runs.
    pooled = None if features is None else operators.pooled(features, *lists, reduce)
    means = operators.pooled(cloud if cloud.is_mps else cloud.double(), *lists, "mean").to(cloud.dtype)
    return Downsampled(means, pooled, voxels)


def _needs_operators(points: Tensor, features: Tensor | None) -> bool:
    """Tracers and autograd must see them, and only GPUs have another way."""
    tensors = [points] if features is None else [points, features]
    if not clouds.runs_now(*tensors) or pytorch.FAST is None or wants_grad(*tensors):
        return True
    return wide.is_wide(points) or not points.numel() or backends.with_kernels(points.device) != "triton"


def _in_one_call(found: Search, sides: list[float], features: Tensor | None, reduce: str) -> Downsampled:
    points = found.points
    for name, tensor in ("points", points), ("bounds", found.point_bounds), ("features", features):
        if tensor is not None:
            checks.storage(name, tensor)
    operators.voxel_members.binder(points.device)  # for `explain`
    placed, side = (points, sides[0]) if len(sides) == 1 else (_scaled(points, sides), 1.0)
    downsample = importlib.import_module("onepass.points.gpu.downsample").downsample
    with on_device(points.get_device()):
        return downsample(placed, found.point_bounds, side, points.flatten(0, -2), features, reduce)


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
    sides = _checked_size(size, found.points.shape[-1])
    clouds.check_reduction(reduce)
    if features is not None:
        clouds.check_features(features, found.points)
        features = features.flatten(0, -2)
    run = _by_operators if _needs_operators(found.points, features) else _in_one_call
    means, pooled, (offsets, starts, _) = run(found, sides, features, reduce)
    return (means, pooled, offsets, starts.diff()) if return_counts else (means, pooled, offsets)
