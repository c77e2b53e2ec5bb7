"""Building the tree on the device. `constants.py` describes it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, constants, plan
from onepass.points.clouds import Batch, Sizes, Tree
from onepass.points.gpu.batches import (
    NOBODY,
    Point,
    bits_of,
    located,
    row_in,
    squared,
    tag_of,
)
from onepass.points.gpu.frames import FRAME, FRAME_HALF, closed, tree_frames
from onepass.runtime import control, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin

FAN, FAN_BITS = tl.constexpr(constants.FAN), tl.constexpr(constants.FAN_BITS)


@triton.jit
def read_records(records: tl.tensor, stride: tl.tensor, at: tl.tensor, mask: tl.tensor, point: Point) -> tl.tuple:
    """Their squared distances from a point, NaN for padding, and their rows."""
    wide = stride.to(tl.int64)
    x, y, z = tl.load(records + at, mask), tl.load(records + wide + at, mask), tl.load(records + 2 * wide + at, mask)
    return squared(x - point.x, y - point.y, z - point.z), row_in(tl.load(records + 3 * wide + at, mask))


@triton.jit
def box_key(box: tl.tuple, point: Point) -> tl.tensor:
    """The bits of the squared distance from a point to boxes."""
    gaps = ()
    for axis in tl.static_range(3):
        gaps += (tl.maximum(tl.maximum(box[axis] - point[axis], box[3 + axis] + point[axis]), 0.0),)
    return bits_of(squared(*gaps))


@triton.jit
def corners(x: tl.tensor, y: tl.tensor, z: tl.tensor, real: tl.tensor) -> tl.tuple:
    """The boxes of single points; an empty box is infinite."""
    box, sides = (), (x, y, z, -x, -y, -z)
    for i in tl.static_range(6):
        box += (tl.where(real, sides[i], float("inf")),)
    return box


@triton.jit
def _along_curve(x: tl.tensor, y: tl.tensor, z: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The place on a Hilbert curve. Each octant reflects and turns what lies within it; the digits are a Gray code."""
    key = tl.zeros(x.shape, tl.int64)
    for level in range(bits - 1, -1, -1):
        a, b, c, below = x >> level & 1, y >> level & 1, z >> level & 1, (1 << level) - 1
        key = key << 3 | (a << 2 | b << 1 | c)
        x ^= below & -a
        swap = (x ^ y) & below & b - 1
        x, y = x ^ swap ^ below & -b, y ^ swap
        swap = (x ^ z) & below & c - 1
        x, z = x ^ swap ^ below & -c, z ^ swap
    for i in tl.static_range(6):
        key ^= key >> (1 << i)
    return key


@triton.jit(do_not_specialize=["clouds", "width", "rows", "bits"])
def tree_keys(
    points: tl.tensor,
    bounds: tl.tensor,
    frames: tl.tensor,
    keys: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    bits: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), rows - 1)
    place = located(points, bounds, Sizes(clouds, width, rows), row, AXES, PACKED)
    point, cells = Point(place.x, place.y, place.z), ()
    frames += FRAME * place.cloud.to(tl.int64)
    for axis in tl.static_range(3):
        moved = closed(tl.where(place.x == place.x, point[axis], 0.0), frames, axis)
        scaled = ((moved - tl.load(frames + axis)) / tl.load(frames + FRAME_HALF)).to(tl.float32)
        squeezed = tl.where(tl.abs(scaled) <= 1, scaled, tl.where(scaled < 0, -2.0, 2.0) - 1 / scaled)
        cell = tl.where(squeezed == squeezed, (squeezed + 2) * (1 << bits - 2).to(tl.float32), 0.0).to(tl.int32)
        cells += (tl.minimum(cell, (1 << bits) - 1),)
    top = (2 * place.cloud.to(tl.int64) + (place.x != place.x).to(tl.int64)) << 3 * bits
    x, y, z = cells
    tl.store(keys + row, top | tl.where(place.x == place.x, _along_curve(x, y, z, bits), 0))


@triton.jit(do_not_specialize=["clouds", "width", "rows", "source", "count", "target", "box_stride"])
def tree_boxes(
    points: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    records: tl.tensor,
    boxes: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    stride: tl.tensor,
    box_stride: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    """The boxes from `target` on: of `count` boxes from `source` on, or given `order`, of records that it writes."""
    begin()
    node = tl.program_id(0) * NODES + tl.arange(0, NODES)
    at = node[:, None] * FAN + tl.arange(0, FAN)[None, :]
    if order is None:
        box = ()
        for side in tl.static_range(6):
            box += (tl.load(boxes + side * box_stride + source + at, at < count, float("inf")),)
        lowest = tl.where(at < count, row_in(tl.load(boxes + 6 * box_stride + source + at, at < count)), NOBODY)
    else:
        row = tl.load(order + at, at < count, 0).to(tl.int32)
        _, x, y, z = located(points, bounds, Sizes(clouds, width, rows), row, AXES, PACKED)
        fields, real = (x, y, z, tag_of(row, x)), (at < count) & (x == x)
        for field in tl.static_range(4):
            tl.store(records + field * stride.to(tl.int64) + at, fields[field], at < count)
        box, lowest = corners(x, y, z, real), tl.where(real, row, NOBODY)
    for side in tl.static_range(6):
        tl.store(boxes + side * box_stride + target + node, tl.min(box[side], 1), node * FAN < count)
    tl.store(boxes + 6 * box_stride + target + node, tag_of(tl.min(lowest, 1), box[0]), node * FAN < count)


@prepared
def _launches(index: int, size: Sizes, axes: int, strides: tuple[int, int]) -> tuple[Launch, ...]:
    bits = plan.curve_bits(size.clouds)
    kind: dict[str, Any] = {"AXES": axes, "PACKED": size.width == 0}
    reason = f"a Hilbert curve of {bits} bits an axis"
    launches = [
        Launch(tree_frames, index, (size.clouds,), reason, *size, **kind, num_warps=16),
        Launch(tree_keys, index, (layout.cdiv(size.rows, 256),), reason, *size, bits, **kind, BLOCK=256),
    ]
    source, count, target = 0, size.rows, 0
    for _ in range(plan.depth(size.width or size.rows)):
        nodes = layout.cdiv(count, constants.FAN)
        scalars = *size, source, count, target, *strides
        launches.append(Launch(tree_boxes, index, (layout.cdiv(nodes, 8),), reason, *scalars, **kind, NODES=8))
        source, count, target = target, nodes, target + nodes
    return tuple(launches)


def _build(batch: Batch, tree: Tree) -> None:
    (points, bounds, size), (records, boxes) = batch, tree
    if size.rows == 0 or size.clouds == 0:
        return
    strides = records.stride(0), boxes.stride(0)
    frame, key, leaves, *levels = _launches(points.get_device(), size, points.shape[-1], strides)
    frames, keys = points.new_empty(size.clouds, constants.FRAME), points.new_empty(size.rows, dtype=torch.int64)
    frame(points, bounds, frames)
    key(points, bounds, frames, keys)
    control.note_kernel("sort", "PyTorch's stable sort", {})
    leaves(points, bounds, keys.sort(stable=True).indices, records, boxes)
    for level in levels:
        level(None, None, None, None, boxes)


def build(batch: Batch) -> Tree:
    tree = clouds.empty_tree(batch.points, batch.bounds)
    _build(batch, tree)
    return tree


def point_tree(points: Tensor, bounds: Tensor | None, records: Tensor, boxes: Tensor) -> None:
    _build(clouds.batch(points, bounds), Tree(records, boxes))
