"""Building the tree on the CPU. `constants.py` describes it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.clouds import Batch, Tree
from onepass.points.constants import FAN, FRAME, FRAME_HALF, NOBODY, SAMPLE
from onepass.points.cpu.batches import FlatBatch, Point, flat_batch, located, squared
from onepass.points.cpu.frames import closed, tree_frames
from onepass.runtime import control, layout
from onepass.runtime.cpu.compile import Array, array, kernel
from onepass.runtime.cpu.lanes import Vector, lesser, peek, splat
from onepass.runtime.cpu.math import bits_of, expanded, float_of, i32, inline, like, outline, row
from onepass.runtime.cpu.rows import release, workspace
from onepass.runtime.cpu.threads import spread

_CHUNK = 256  # points that go down the curve together, in vectors


class Table(NamedTuple):
    """The tree's records or its boxes: a row for each field."""

    flat: Array
    stride: int


@expanded
def field(table: Table, which: int, start: int, count: int) -> Array:
    return row(table.flat, which * table.stride + start, 1, count)


@inline
def box_distances(boxes: Table, at: int, place: Point) -> Vector:
    """Squared, from a point to a vector of boxes."""
    return squared(_gap(boxes, 0, at, place.x), _gap(boxes, 1, at, place.y), _gap(boxes, 2, at, place.z))


@inline
def _gap(boxes: Table, axis: int, at: int, coordinate: float) -> Vector:
    """Negated."""
    low, high = peek(boxes.flat, axis * boxes.stride + at), peek(boxes.flat, (3 + axis) * boxes.stride + at)
    return lesser(lesser(splat(coordinate) - low, splat(-coordinate) - high), 0)


@inline
def point_distances(records: Table, at: int, place: Point) -> Vector:
    flat, stride = records
    return squared(peek(flat, at) - place.x, peek(flat, stride + at) - place.y, peek(flat, 2 * stride + at) - place.z)


@inline
def enclose(records: Table, start: int, stop: int, boxes: Table, at: int) -> None:
    """Write the box of some records."""
    xs, tags, lowest = field(records, 0, start, stop - start), field(records, 3, start, stop - start), NOBODY
    for axis in range(3):
        values, low, high = field(records, axis, start, stop - start), like(np.inf, xs[0]), like(-np.inf, xs[0])
        for i in range(stop - start):
            if xs[i] == xs[i]:
                low, high, lowest = min(low, values[i]), max(high, values[i]), min(lowest, bits_of(tags[i]))
        field(boxes, axis, at, 1)[0], field(boxes, 3 + axis, at, 1)[0] = low, -high
    field(boxes, 6, at, 1)[0] = float_of(like(lowest, bits_of(xs[0])))


@inline
def _cell(coordinate: float, frame: Array, axis: int, bits: int) -> np.int64:
    scaled = (closed(coordinate, frame, axis) - frame[axis]) / frame[FRAME_HALF]
    squeezed = scaled if abs(scaled) <= 1 else (-2 if scaled < 0 else 2) - 1 / scaled
    return min(np.int64((squeezed + 2) * (1 << bits - 2)), np.int64((1 << bits) - 1))


@outline
def _descend(xs: Array, ys: Array, zs: Array, digits: Array, level: int) -> None:
    """One level of a Hilbert curve. Each octant reflects and turns what lies within it."""
    below = i32((1 << level) - 1)
    bit = i32(below + 1)
    for i in range(_CHUNK):
        x, y, z = xs[i], ys[i], zs[i]
        a, b, c = i32(x & bit) != 0, i32(y & bit) != 0, i32(z & bit) != 0
        digits[i] = digits[i] << 3 | a << 2 | b << 1 | c
        x = i32(x ^ below) if a else x
        x, y = (i32(x ^ below), y) if b else (i32(x ^ (x ^ y) & below), i32(y ^ (x ^ y) & below))
        xs[i], zs[i] = (i32(x ^ below), z) if c else (i32(x ^ (x ^ z) & below), i32(z ^ (x ^ z) & below))
        ys[i] = y


@kernel
def tree_keys(begin: int, end: int, points: FlatBatch, frames: Array, keys: Array, bits: int) -> None:
    memory, (xs, ys, zs, high, low) = workspace(i32(0), _CHUNK, (True,) * 5)
    for start in range(begin, end, _CHUNK):
        mine = keys[start : min(start + _CHUNK, end)]
        for i in range(len(mine)):
            cloud, x, y, z = located(points, start + i)
            mine[i], frame = 2 * cloud + (x != x) << 3 * bits, row(frames, cloud, FRAME, FRAME)
            xs[i] = ys[i] = zs[i] = high[i] = low[i] = 0
            if x == x:
                xs[i], ys[i] = _cell(x, frame, 0, bits), _cell(y, frame, 1, bits)
                zs[i] = _cell(z, frame, 2, bits)
        for level in range(bits - 1, -1, -1):
            _descend(xs, ys, zs, high if level >= 10 else low, level)
        for i in range(len(mine)):
            key = np.int64(high[i]) << 30 | low[i]
            for shift in 1, 2, 4, 8, 16, 32:  # the digits are a Gray code
                key ^= key >> shift
            mine[i] |= key
    release(memory)


@kernel
def tree_leaves(begin: int, end: int, points: FlatBatch, order: Array, records: Table, boxes: Table) -> None:
    flat, stride = records
    for leaf in range(begin, end):
        stop = min((leaf + 1) * FAN, len(order))
        for at in range(leaf * FAN, stop):
            _, flat[at], flat[stride + at], flat[2 * stride + at] = located(points, order[at])
            flat[3 * stride + at] = float_of(like(order[at], bits_of(flat[at])))
        enclose(records, leaf * FAN, stop, boxes, leaf)


@kernel
def tree_boxes(begin: int, end: int, boxes: Table, source: int, count: int) -> None:
    """The level after the `count` boxes from `source` on."""
    for node in range(begin, end):
        for side in range(7):
            below = field(boxes, side, source + node * FAN, min(FAN, count - node * FAN))
            least = below[0]
            for value in below:
                least = value if (value < least if side < 6 else bits_of(value) < bits_of(least)) else least
            field(boxes, side, source + count + node, 1)[0] = least


def as_table(tensor: Tensor) -> Table:
    return Table(array(tensor), tensor.stride(0))


def _build(batch: Batch, tree: Tree) -> None:
    size = batch.size
    if size.rows == 0 or size.clouds == 0:
        return
    points, frames, keys = flat_batch(batch), np.empty(FRAME * size.clouds), np.empty(size.rows, np.int64)
    spread(tree_frames, size.clouds, SAMPLE * SAMPLE, points, frames)
    spread(tree_keys, size.rows, 100, points, frames, keys, plan.curve_bits(size.clouds))
    control.note_kernel("sort", "PyTorch's stable sort", {})
    order, source, count = torch.from_numpy(keys).sort(stable=True).indices, 0, layout.cdiv(size.rows, FAN)
    records, boxes = as_table(tree.records), as_table(tree.boxes)
    spread(tree_leaves, count, 30 * FAN, points, array(order), records, boxes)
    for _ in range(plan.depth(size.width or size.rows) - 1):
        spread(tree_boxes, layout.cdiv(count, FAN), 10 * FAN, boxes, source, count)
        source, count = source + count, layout.cdiv(count, FAN)


def build(batch: Batch) -> Tree:
    tree = clouds.empty_tree(batch.points, batch.bounds)
    _build(batch, tree)
    return tree


def point_tree(points: Tensor, bounds: Tensor | None, records: Tensor, boxes: Tensor) -> None:
    _build(clouds.batch(points, bounds), Tree(records, boxes))
