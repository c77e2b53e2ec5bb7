"""Grouping points by voxel, for both kernel backends."""

from torch import Tensor

from onepass.points import reference
from onepass.runtime import control


def voxel_members(points: Tensor, bounds: Tensor | None, size: float, *results: Tensor) -> None:
    control.note_kernel("sort", "PyTorch's stable sort, which is nearly all the work", {})
    for result, value in zip(results, reference.voxel_members(points, bounds, size), strict=True):
        result.resize_(value.shape).copy_(value)
