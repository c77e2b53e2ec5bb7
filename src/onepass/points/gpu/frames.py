"""Fitting the tree's curve to each cloud, from a sample. `constants.py` describes a frame."""

import triton
import triton.language as tl

from onepass.points import constants
from onepass.points.clouds import Sizes
from onepass.points.gpu.batches import Point, coordinates, rows_of
from onepass.runtime.gpu.math import begin

FRAME, FRAME_HALF = tl.constexpr(constants.FRAME), tl.constexpr(constants.FRAME_HALF)
_FRAME_MARGIN, _FRAME_GAPS = tl.constexpr(constants.FRAME_MARGIN), tl.constexpr(constants.FRAME_GAPS)
_AXIS_GAPS, _GAPS = tl.constexpr(constants.AXIS_GAPS), tl.constexpr(constants.GAPS)
_MARGIN, _VAST = tl.constexpr(constants.MARGIN), tl.constexpr(constants.VAST)
_SAMPLE, _TRIMMED, _GOLDEN = (tl.constexpr(value) for value in (constants.SAMPLE, constants.TRIMMED, constants.GOLDEN))


@triton.jit
def closed(x: tl.tensor, frames: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Coordinates once the gaps on their axis are closed. Each has its frame, and counts from its first gap if any."""
    gaps = frames + (_FRAME_GAPS + axis * _AXIS_GAPS)
    count, margin = tl.load(gaps).to(tl.int32), tl.load(frames + _FRAME_MARGIN)
    moved, base = x - tl.load(gaps + 1, count > 0, 0.0), tl.zeros_like(x)
    for gap in range(tl.max(count)):
        live = gap < count
        low, high = tl.load(gaps + 1 + 2 * gap, live, 0.0), tl.load(gaps + 2 + 2 * gap, live, 1.0)
        base += tl.where(live & (gap > 0), margin + (low - tl.load(gaps + 2 * gap, live, 0.0)), 0.0)
        beyond = base + margin * tl.minimum((x - low) / (high - low), 1.0) + tl.maximum(x - high, 0.0)
        moved = tl.where(live & (x > low), beyond, moved)
    return moved


@triton.jit
def _lowest(values: tl.tensor, real: tl.tensor, skipped: tl.tensor) -> tl.tensor:
    """The lowest of the real values after `skipped` of them, or infinity."""
    values = tl.where(real, values, float("inf"))
    reached = tl.sum((values[:, None] <= values[None, :]).to(tl.int32), 0)
    return tl.min(tl.where(reached > skipped, values, float("inf")))


@triton.jit
def _spacing(sample: Point, real: tl.tensor) -> tl.tensor:
    """Points that coincide with another, as padding does, have no say. With no others, it is infinite."""
    distances, turns = tl.zeros((_SAMPLE, _SAMPLE), sample.x.dtype), tl.arange(0, _SAMPLE)
    for axis in tl.static_range(3):
        distances = tl.maximum(distances, tl.abs(sample[axis][:, None] - sample[axis][None, :]))
    nearest = tl.min(tl.where(real[:, None] & (turns[:, None] != turns[None, :]), distances, float("inf")), 0)
    counted = real & (nearest > 0)
    return _lowest(nearest, counted, (tl.sum(counted.to(tl.int32)) - 1) // 2)


@triton.jit
def _store_gaps(gaps: tl.tensor, x: tl.tensor, real: tl.tensor, margin: tl.tensor) -> None:
    """A gap belongs to the point before it, and of equal ones to the last."""
    turns = tl.arange(0, _SAMPLE)
    after = (x[:, None] > x[None, :]) | ((x[:, None] == x[None, :]) & (turns[:, None] > turns[None, :]))
    following = tl.min(tl.where(real[:, None] & after, x[:, None], float("inf")), 0)
    vast = real & (following < float("inf")) & (following - x > _VAST * margin)
    rank = tl.sum((vast[None, :] & after).to(tl.int32), 1)
    tl.store(gaps + 1 + 2 * rank, x + margin, vast & (rank < _GAPS))
    tl.store(gaps + 2 + 2 * rank, following - margin, vast & (rank < _GAPS))
    tl.store(gaps, tl.minimum(tl.sum(vast.to(tl.int32)), _GAPS).to(x.dtype))


@triton.jit(do_not_specialize=["clouds", "width", "rows"])
def tree_frames(
    points: tl.tensor,
    bounds: tl.tensor,
    frames: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    begin()
    first, last = rows_of(bounds, Sizes(clouds, width, rows), tl.program_id(0), PACKED)
    turns = (tl.arange(0, _SAMPLE) * _GOLDEN & 0xFFFF).to(tl.int64)
    sample = coordinates(points, tl.minimum(first + (turns * (last - first) >> 16), rows - 1), AXES)
    real, frames = sample.x == sample.x, frames + FRAME * tl.program_id(0).to(tl.int64)
    margin = _MARGIN * _spacing(sample, real)
    tl.store(frames + _FRAME_MARGIN, margin)
    for axis in tl.static_range(3):
        _store_gaps(frames + (_FRAME_GAPS + axis * _AXIS_GAPS), sample[axis], real, margin)
    tl.debug_barrier()
    trimmed, half = tl.sum(real.to(tl.int32)) // _TRIMMED, tl.full((), 1e-30, margin.dtype)
    for axis in tl.static_range(3):
        moved = closed(sample[axis], frames + turns * 0, axis)
        low, minus_high = _lowest(moved, real, trimmed) * 0.5, _lowest(-moved, real, trimmed) * 0.5
        tl.store(frames + axis, low - minus_high)
        half = tl.maximum(half, -minus_high - low)
    tl.store(frames + FRAME_HALF, half)
