"""Building the tree on the CPU. `constants.py` describes it. Kernels take each of its halves flat, with its stride."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.constants import FAN, GOLDEN, NOBODY, SAMPLE, TRIMMED
from onepass.points.cpu.batches import batch, coordinates, located, rows_of, squared
from onepass.runtime import control, layout
from onepass.runtime.cpu.compile import array, kernel
from onepass.runtime.cpu.lanes import lesser, peek, splat
from onepass.runtime.cpu.math import bits_of, expanded, float_of, i32, inline, like, outline, row
from onepass.runtime.cpu.rows import release, workspace
from onepass.runtime.cpu.threads import spread

_CHUNK = 256  # points that go down the curve together, in vectors


@expanded
def field(half: Any, which: int, start: int, count: int) -> Any:
    return row(half[0], which * half[1] + start, 1, count)


@inline
def box_distances(boxes: Any, at: int, place: Any) -> Any:
    """Squared, from a point to a vector of boxes."""
    return squared(_gap(boxes, 0, at, place[0]), _gap(boxes, 1, at, place[1]), _gap(boxes, 2, at, place[2]))


@inline
def _gap(boxes: Any, axis: int, at: int, coordinate: Any) -> Any:
    """Negated."""
    low, high = peek(boxes[0], axis * boxes[1] + at), peek(boxes[0], (3 + axis) * boxes[1] + at)
    return lesser(lesser(splat(coordinate) - low, splat(-coordinate) - high), 0)


@inline
def point_distances(records: Any, at: int, place: Any) -> Any:
    flat, stride = records
    return squared(
        peek(flat, at) - place[0], peek(flat, stride + at) - place[1], peek(flat, 2 * stride + at) - place[2]
    )


@inline
def enclose(records: Any, start: int, stop: int, boxes: Any, at: int) -> None:
    """Write the box of some records."""
    xs, tags, lowest = field(records, 0, start, stop - start), field(records, 3, start, stop - start), NOBODY
    for axis in range(3):
        values, low, high = field(records, axis, start, stop - start), like(np.inf, xs[0]), like(-np.inf, xs[0])
        for i in range(stop - start):
            if xs[i] == xs[i]:
                low, high, lowest = min(low, values[i]), max(high, values[i]), min(lowest, bits_of(tags[i]))
        field(boxes, axis, at, 1)[0], field(boxes, 3 + axis, at, 1)[0] = low, -high
    field(boxes, 6, at, 1)[0] = float_of(like(lowest, bits_of(xs[0])))


@kernel
def tree_frames(begin: int, end: int, points: Any, frames: Any) -> None:
    """The centre of the bulk of each cloud, and half its longest side."""
    memory, (values,) = workspace(0.0, SAMPLE, (True,))
    for cloud in range(begin, end):
        (first, last), frame = rows_of(points, cloud), row(frames, cloud, 4, 4)
        frame[3] = 1e-30
        for axis in range(3):
            count = 0
            for turn in range(SAMPLE if first < last else 0):
                point, at = coordinates(points, first + ((turn * GOLDEN & 0xFFFF) * (last - first) >> 16)), count
                if point[0] == point[0]:
                    while at and values[at - 1] > point[axis] / 2:
                        values[at], at = values[at - 1], at - 1
                    values[at], count = point[axis] / 2, count + 1
            low, high = values[count // TRIMMED], values[max(count - 1 - count // TRIMMED, 0)]
            frame[axis], frame[3] = low + high, max(frame[3], high - low)
    release(memory)


@inline
def _cell(coordinate: Any, centre: float, half: float, bits: int) -> Any:
    scaled = (coordinate - centre) / half
    squeezed = scaled if abs(scaled) <= 1 else (-2 if scaled < 0 else 2) - 1 / scaled
    return min(np.int64((squeezed + 2) * (1 << bits - 2)), (1 << bits) - 1)


@outline
def _descend(xs: Any, ys: Any, zs: Any, digits: Any, level: Any) -> None:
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
def tree_keys(begin: int, end: int, points: Any, frames: Any, keys: Any, bits: int) -> None:
    memory, (xs, ys, zs, high, low) = workspace(i32(0), _CHUNK, (True,) * 5)
    for start in range(begin, end, _CHUNK):
        mine = keys[start : min(start + _CHUNK, end)]
        for i in range(len(mine)):
            cloud, x, y, z = located(points, start + i)
            mine[i], frame = 2 * cloud + (x != x) << 3 * bits, row(frames, cloud, 4, 4)
            xs[i] = ys[i] = zs[i] = high[i] = low[i] = 0
            if x == x:
                xs[i], ys[i] = _cell(x, frame[0], frame[3], bits), _cell(y, frame[1], frame[3], bits)
                zs[i] = _cell(z, frame[2], frame[3], bits)
        for level in range(bits - 1, -1, -1):
            _descend(xs, ys, zs, high if level >= 10 else low, level)
        for i in range(len(mine)):
            key = np.int64(high[i]) << 30 | low[i]
            for shift in 1, 2, 4, 8, 16, 32:  # the digits are a Gray code
                key ^= key >> shift
            mine[i] |= key
    release(memory)


@kernel
def tree_leaves(begin: int, end: int, points: Any, order: Any, records: Any, boxes: Any) -> None:
    flat, stride = records
    for leaf in range(begin, end):
        stop = min((leaf + 1) * FAN, len(order))
        for at in range(leaf * FAN, stop):
            _, flat[at], flat[stride + at], flat[2 * stride + at] = located(points, order[at])
            flat[3 * stride + at] = float_of(like(order[at], bits_of(flat[at])))
        enclose(records, leaf * FAN, stop, boxes, leaf)


@kernel
def tree_boxes(begin: int, end: int, boxes: Any, source: int, count: int) -> None:
    """The level after the `count` boxes from `source` on."""
    for node in range(begin, end):
        for side in range(7):
            below = field(boxes, side, source + node * FAN, min(FAN, count - node * FAN))
            least = below[0]
            for value in below:
                least = value if (value < least if side < 6 else bits_of(value) < bits_of(least)) else least
            field(boxes, side, source + count + node, 1)[0] = least


def flat(half: Tensor) -> tuple[Any, int]:
    return array(half), half.stride(0)


def point_tree(points: Tensor, bounds: Tensor | None, records: Tensor, boxes: Tensor) -> None:
    bounds, size = layout.packed(bounds), clouds.sizes(points, bounds)
    if size.rows == 0 or size.clouds == 0:
        return
    given, frames, keys = batch(points, bounds), np.empty(4 * size.clouds), np.empty(size.rows, np.int64)
    spread(tree_frames, size.clouds, SAMPLE * SAMPLE, given, frames)
    spread(tree_keys, size.rows, 100, given, frames, keys, plan.curve_bits(size.clouds))
    control.note_kernel("sort", "PyTorch's stable sort", {})
    order, source, count = torch.from_numpy(keys).sort(stable=True).indices, 0, layout.cdiv(size.rows, FAN)
    spread(tree_leaves, count, 30 * FAN, given, array(order), flat(records), flat(boxes))
    for _ in range(plan.depth(size.width or size.rows) - 1):
        spread(tree_boxes, layout.cdiv(count, FAN), 10 * FAN, flat(boxes), source, count)
        source, count = source + count, layout.cdiv(count, FAN)


def build(points: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    point_tree(points, bounds, *(tree := clouds.empty_tree(points, bounds)))
    return tree
