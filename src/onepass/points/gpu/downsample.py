"""`voxel_downsample` where nothing traces or differentiates it: one launch follows the wait for the device.

The GPU is idle from that wait until the launch, which is therefore bound beforehand, and reads the count of voxels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import plan
from onepass.points.gpu.voxels import group
from onepass.points.voxels import Downsampled
from onepass.runtime import control, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import aligned, begin, divide, max_nan, widen


class _Lists(NamedTuple):
    starts: tl.tensor
    members: tl.tensor
    count: tl.tensor


@triton.jit
def _pool(
    columns: tl.tensor,
    stride: tl.tensor,
    lists: _Lists,
    voxels: tl.tensor,
    REDUCE: tl.constexpr,
    COMPUTE: tl.constexpr,
    UNROLL: tl.constexpr,
    inside: tl.tensor,
) -> tl.tensor:
    """The bits that `list_pool` gives, in a third of the instructions, since every member is a row that exists."""
    ADDS: tl.constexpr = REDUCE == "sum" or REDUCE == "mean"
    SIGN: tl.constexpr = -1.0 if REDUCE == "min" else 1.0
    start = tl.load(lists.starts + tl.minimum(voxels, lists.count)).to(tl.int32)
    length = tl.load(lists.starts + tl.minimum(voxels + 1, lists.count)).to(tl.int32) - start
    nothing = tl.full((voxels.shape[0], columns.shape[1]), 0.0 if ADDS else float("inf"), COMPUTE) * -1.0
    best, longest = nothing * 1.0, tl.max(length)
    for block in range(0, longest, 64):
        part = nothing * 1.0
        for turn in range(block, tl.minimum(block + 64, longest), UNROLL):
            rows = ()
            for i in tl.static_range(UNROLL):
                rows += (tl.load(lists.members + (start + tl.minimum(turn + i, length - 1))).to(tl.uint32),)
            for i in tl.static_range(UNROLL):
                real = (turn + i < length)[:, None]
                value = widen(tl.load(columns + rows[i].to(tl.int64)[:, None] * stride, real & inside)).to(COMPUTE)
                part = tl.where(real, part + value if ADDS else max_nan(part, value * SIGN), part)
        best = best + part if ADDS else max_nan(best, part)
    return divide(best, tl.maximum(length, 1)[:, None].to(COMPUTE)) if REDUCE == "mean" else best * SIGN


@triton.jit(do_not_specialize=["last"])
def voxel_pool(
    points: tl.tensor,
    features: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    means: tl.tensor,
    pooled: tl.tensor,
    last: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    AXES: tl.constexpr,
    REDUCE: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """The points' means wait for memory and the features fill its bandwidth, so programs take turns with the two."""
    begin()
    EVERY: tl.constexpr = TILE.mean_rows // TILE.rows
    lists, C = _Lists(starts, members, tl.load(offsets + last).to(tl.int32)), aligned(C, ALIGN)
    channels, axes = tl.program_id(1) * TILE.channels + tl.arange(0, TILE.channels)[None, :], tl.arange(0, 4)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(lists.count, TILE.rows), tl.num_programs(0)):
        if features is not None:
            COMPUTE: tl.constexpr = tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32
            voxels = tile * TILE.rows + tl.arange(0, TILE.rows)
            values = _pool(
                features + channels, aligned(stride, ALIGN), lists, voxels, REDUCE, COMPUTE, TILE.unroll, channels < C
            )
            tl.store(
                pooled + voxels.to(tl.int64)[:, None] * C + channels,
                values,
                (voxels < lists.count)[:, None] & (channels < C),
            )
        if (tile % EVERY == 0) & (tl.program_id(1) == 0):
            many = tile * TILE.rows + tl.arange(0, TILE.mean_rows)
            centres = _pool(points + axes, AXES, lists, many, "mean", tl.float64, 4, axes < AXES)
            tl.store(
                means + many.to(tl.int64)[:, None] * AXES + axes, centres, (many < lists.count)[:, None] & (axes < AXES)
            )


@prepared
def _pooler(
    index: int,
    shape: torch.Size,
    dtype: torch.dtype,
    clouds: int,
    features: torch.dtype | None,
    C: int,
    stride: int,
    reduce: str,
    bound: bool,
) -> Callable[..., object]:
    rows, axes = shape
    tile = plan.voxel_tile(C, features.itemsize if features else 0)
    grid = plan.voxel_programs(rows, tile), max(1, layout.cdiv(C, tile.channels))
    constants: dict[str, Any] = {"AXES": axes, "REDUCE": reduce, "TILE": tile, "ALIGN": layout.alignment(C, stride)}
    constants |= {"num_warps": tile.warps, "num_stages": 1}
    launch = Launch(voxel_pool, index, grid, "rows of features, read whole", clouds, C, stride, **constants)
    return launch.bind(dtype, features, *[torch.int64] * 3, dtype, features) if bound else launch


def downsample(
    placed: Tensor, bounds: Tensor | None, side: float, points: Tensor, features: Tensor | None, reduce: str
) -> Downsampled:
    """`placed` decides the voxels. `points` and `features` have a row for each of its points."""
    C, points = 0 if features is None else features.shape[1], layout.packed(points)
    rows, stride = layout.rows(features, C) if features is not None and C else (None, 0)
    clouds = len(placed) if placed.dim() == 3 else 1 if bounds is None else len(bounds) - 1
    kind = None if rows is None else rows.dtype, C, stride, reduce, control.current.get() is None
    pool = _pooler(points.get_device(), points.shape, points.dtype, clouds, *kind)
    voxels = group(placed, bounds, side)
    count = voxels.starts.shape[0] - 1
    means = points.new_empty((count, points.shape[1]))
    pooled = None if features is None else features.new_empty((count, C))
    if count:
        pool(points, rows, *voxels, means, None if rows is None else pooled)
    return Downsampled(means, pooled, voxels)
