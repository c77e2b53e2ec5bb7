"""Fitting the tree's curve to each cloud, from a sample. `constants.py` describes a frame."""

import numpy as np

from onepass.points.constants import (
    AXIS_GAPS,
    FRAME,
    FRAME_GAPS,
    FRAME_HALF,
    FRAME_MARGIN,
    GAPS,
    GOLDEN,
    MARGIN,
    SAMPLE,
    TRIMMED,
    VAST,
)
from onepass.points.cpu.batches import FlatBatch, coordinates, rows_of
from onepass.runtime.cpu.compile import Array, kernel
from onepass.runtime.cpu.math import inline, outline, row
from onepass.runtime.cpu.rows import release, workspace


@inline
def closed(coordinate: float, frame: Array, axis: int) -> float:
    """The coordinate once the gaps on its axis are closed. If there are any, it counts from the first."""
    gaps, margin, x = row(frame, FRAME_GAPS + axis * AXIS_GAPS, 1, AXIS_GAPS), frame[FRAME_MARGIN], float(coordinate)
    moved, base = x, 0.0
    for gap in range(int(gaps[0])):
        low, high = gaps[1 + 2 * gap], gaps[2 + 2 * gap]
        base += margin + (low - gaps[2 * gap]) if gap else 0.0
        if x > low:
            moved = base + margin * min((x - low) / (high - low), 1.0) + max(x - high, 0.0)
        elif gap == 0:
            moved = x - low
    return moved


@outline
def _sort(values: Array) -> None:
    for i in range(1, len(values)):
        value, at = values[i], i
        while at and values[at - 1] > value:
            values[at], at = values[at - 1], at - 1
        values[at] = value


@outline
def _spacing(xs: Array, ys: Array, zs: Array, distances: Array) -> float:
    """Points that coincide with another, as padding does, have no say. With no others, it is infinite."""
    count = 0
    for i in range(len(xs)):
        nearest = np.inf
        for j in range(len(xs)):
            distance = max(abs(xs[i] - xs[j]), abs(ys[i] - ys[j]), abs(zs[i] - zs[j]))
            nearest = min(nearest, distance if i != j else np.inf)
        distances[count], count = nearest, count + (nearest > 0)
    _sort(distances[:count])
    return distances[(count - 1) // 2] if count else np.inf


@outline
def _fit_axis(values: Array, frame: Array, axis: int) -> None:
    _sort(values)
    gaps, margin, count = row(frame, FRAME_GAPS + axis * AXIS_GAPS, 1, AXIS_GAPS), frame[FRAME_MARGIN], 0
    for i in range(1, len(values)):
        if values[i] - values[i - 1] > VAST * margin and count < GAPS:
            gaps[1 + 2 * count], gaps[2 + 2 * count], count = values[i - 1] + margin, values[i] - margin, count + 1
    gaps[0], trimmed = count, len(values) // TRIMMED
    low, high = closed(values[trimmed], frame, axis) / 2, closed(values[len(values) - 1 - trimmed], frame, axis) / 2
    frame[axis], frame[FRAME_HALF] = low + high, max(frame[FRAME_HALF], high - low)


@kernel
def tree_frames(begin: int, end: int, points: FlatBatch, frames: Array) -> None:
    memory, (xs, ys, zs, distances) = workspace(0.0, SAMPLE, (True, True, True, True))
    for cloud in range(begin, end):
        (first, last), frame, count = rows_of(points, cloud), row(frames, cloud, FRAME, FRAME), 0
        for turn in range(min(SAMPLE, last - first)):  # a small cloud is its own sample
            spread_out = (turn * GOLDEN & 0xFFFF) * (last - first) >> 16
            x, y, z = coordinates(points, first + (spread_out if last - first > SAMPLE else turn))
            xs[count], ys[count], zs[count], count = x, y, z, count + (x == x)
        frame[FRAME_HALF], frame[FRAME_MARGIN] = 1e-30, MARGIN * _spacing(xs[:count], ys[:count], zs[:count], distances)
        if count:
            _fit_axis(xs[:count], frame, 0)
            _fit_axis(ys[:count], frame, 1)
            _fit_axis(zs[:count], frame, 2)
    release(memory)
