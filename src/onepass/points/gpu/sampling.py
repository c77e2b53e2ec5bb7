"""Farthest-point sampling, and its kernel for clouds that fit in one program's registers.

A point's key is the bits of its squared distance from the nearest sample, or -1 if it cannot be chosen. Tensors of
shape (WARPS, 32) have one element in each thread, so reducing their last axis needs no barrier.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, plan, wide
from onepass.points.arguments import (
    FarthestSamples,
)
from onepass.points.clouds import Sizes
from onepass.points.gpu import rounds
from onepass.points.gpu.batches import NOBODY, bits_of, coordinates, sampled_by, squared
from onepass.points.gpu.rounds import farthest_of
from onepass.points.gpu.wide import farthest
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin

_SIZES = ["clouds", "width", "rows", "total", "start"]


@triton.jit
def _farthest_of_all(keys: tl.tensor, rows: tl.tensor) -> tl.tuple:
    keys, rows = farthest_of(keys, rows, 1)
    if keys.dtype == tl.int64:
        return farthest_of(keys, rows, 0)
    else:  # one exchange between the warps
        both = tl.max(keys.to(tl.int64) << 32 | (rows ^ NOBODY).to(tl.int64), 0)
        return (both >> 32).to(tl.int32), both.to(tl.int32) ^ NOBODY


@triton.jit
def _farthest_held(keys: tl.tensor, rows: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    HELD: tl.constexpr = keys.shape[0] // WARPS // 32
    keys, rows = farthest_of(tl.reshape(keys, (HELD, WARPS, 32)), tl.reshape(rows, (HELD, WARPS, 32)), 0)
    return _farthest_of_all(keys, rows)


@triton.jit(do_not_specialize=_SIZES)
def farthest_held(
    points: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    sample_bounds: tl.tensor,
    out: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    LOCAL: tl.constexpr,
    HELD: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """A sample's own key becomes 0, so none has to be struck off until all that remain are copies of samples."""
    begin()
    first, last, begun, end, wanted = sampled_by(
        tl.program_id(0), bounds, starts, sample_bounds, Sizes(clouds, width, rows), total, start, PACKED
    )
    end = end if last - first <= HELD * WARPS * 32 else begun
    row, base = first + tl.arange(0, HELD * WARPS * 32), first if LOCAL else 0
    x, y, z = coordinates(points, tl.minimum(row, rows - 1), AXES)
    real = (row < last) & (x == x)
    x, y, z = tl.where(real, x, 0.0), tl.where(real, y, 0.0), tl.where(real, z, 0.0)
    keys = tl.where(real, bits_of(tl.full(x.shape, float("inf"), x.dtype)), -1)
    top, winner = _farthest_held(keys + (real & (row == wanted)).to(keys.dtype), row, WARPS)
    at = begun + 0
    while (at < end) & (top > 0):
        tl.store(out + at, winner - base)
        at, sample = at + 1, points + AXES * winner.to(tl.int64)
        dz = z - tl.load(sample + 2) if AXES == 3 else z
        keys = tl.minimum(keys, bits_of(squared(x - tl.load(sample), y - tl.load(sample + 1), dz)))
        top, winner = _farthest_held(keys, row, WARPS)
    if (at < end) & (top == 0):
        tl.debug_barrier()
        for done in range(begun, at):
            keys = tl.where(row == tl.load(out + done).to(tl.int32) + base, -1, keys)
        for rest in range(at, end):
            top, winner = _farthest_held(keys, row, WARPS)
            tl.store(out + rest, winner - base, top == 0)
            keys = tl.where(row == winner, -1, keys)


class _Launches(NamedTuple):
    held: Launch | None
    rounds: Launch | None


@prepared
def _launch(index: int, size: Sizes, local: bool, axes: int, itemsize: int, total: int, start: int) -> _Launches:
    gpu, largest, launches = device.facts(index), size.width or size.rows, _Launches(None, None)
    kind: dict[str, Any] = {"AXES": axes, "PACKED": size.width == 0, "LOCAL": local, "num_stages": 1}
    held = plan.held_sampling(
        size.clouds, largest, layout.cdiv(size.rows, size.clouds), total // size.clouds, itemsize, gpu
    )
    if held.points:
        tile: dict[str, Any] = {"HELD": held.each, "WARPS": held.warps, "num_warps": held.warps}
        launch = Launch(
            farthest_held, index, (size.clouds,), "a cloud fits in registers", *size, total, start, **kind, **tile
        )
        launches = launches._replace(held=launch)
    if largest > held.points:
        chosen, reason = plan.rounds(size.clouds, largest, gpu), "a large cloud: many samples for each pass over it"
        scalars = *size, total, start, held.points, chosen.programs, chosen.listed
        tile = {"TILE": chosen.tile, "MOST": chosen.candidates, "WARP": gpu.warp, "num_warps": 1, "maxnreg": 128}
        launch = Launch(
            rounds.farthest_rounds, index, (size.clouds * chosen.programs,), reason, *scalars, **kind, **tile
        )
        launches = launches._replace(rounds=launch)
    return launches


def farthest_samples(args: FarthestSamples, indices: Tensor) -> None:
    points, bounds, _, starts, sample_bounds, start, total = args
    cloud = clouds.batch(points, bounds)
    size = cloud.size
    indices.fill_(-1)
    if 0 in (size.rows, size.clouds, total):
        return
    if wide.is_wide(points):
        return farthest(cloud, layout.packed(starts), layout.packed(sample_bounds), start, indices)
    tensors = cloud.points, cloud.bounds, layout.packed(starts), layout.packed(sample_bounds), indices
    local, axes = points.dim() == 3, points.shape[-1]
    held, in_rounds = _launch(points.get_device(), size, local, axes, points.element_size(), total, start)
    if held is not None:
        held(*tensors)
    if in_rounds is not None:
        in_rounds(
            *tensors,
            indices.new_zeros(size.clouds, rounds.COUNTERS),
            points.new_empty(rounds.FLOAT_ROWS, size.rows),
            points.new_empty(rounds.KEY_ROWS, size.rows, dtype=torch.int64 if points.itemsize == 8 else torch.int32),
            points.new_empty(rounds.INDEX_ROWS, size.rows, dtype=torch.int32),
        )
