"""Grouping points by voxel, for both kernel backends."""

from typing import NamedTuple

from torch import Tensor

from onepass.points import reference
from onepass.runtime import control


class Voxels(NamedTuple):
    offsets: Tensor  # where each cloud's voxels start
    starts: Tensor  # where each voxel's members start
    members: Tensor  # rows of the whole batch


class Downsampled(NamedTuple):
    means: Tensor
    features: Tensor | None
    voxels: Voxels


def by_sorting(points: Tensor, bounds: Tensor | None, size: float) -> Voxels:
    control.note_kernel("sort", "PyTorch's stable sort, which is nearly all the work", {})
    return Voxels(*reference.voxel_members(points, bounds, size))


def voxel_members(points: Tensor, bounds: Tensor | None, size: float, *results: Tensor) -> None:
    for result, value in zip(results, by_sorting(points, bounds, size), strict=True):
        result.resize_(value.shape).copy_(value)
