"""The kernels around the two grouped GEMMs: sorting the routes, sending tokens to their rows, and adding up results.

The sort counts. Within an expert's group, atomics on integers decide the order, on which no result depends.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.experts import plan
from onepass.gemm.gpu.scheduler import list_row_tiles
from onepass.quant.gpu_math import encode_measured, largest_magnitude, rotate, scale_for
from onepass.runtime.gpu.math import begin

CHUNK = tl.constexpr(plan.CHUNK)


class Sorting(NamedTuple):
    """The parts of one workspace of integers."""

    ranks: tl.tensor  # of each route, among those of its chunk to its expert
    places: tl.tensor  # its row among all, or -1 if it goes to no expert
    starts: tl.tensor  # of each expert's rows
    counts: tl.tensor  # of each chunk's routes to each expert
    before: tl.tensor  # and of those of the chunks before it


def sorting_size(routes: int, bins: int) -> int:
    return 2 * -(-routes // plan.CHUNK) * (plan.CHUNK + bins) + bins


@triton.jit
def _parts(workspace: tl.tensor, routes: tl.tensor, BINS: tl.constexpr) -> Sorting:
    chunks = tl.cdiv(routes, CHUNK).to(tl.int64)
    starts = workspace + 2 * CHUNK * chunks
    return Sorting(workspace, workspace + CHUNK * chunks, starts, starts + BINS, starts + BINS + BINS * chunks)


@triton.jit(do_not_specialize=["routes"])
def experts_sort(
    indices: tl.tensor,
    workspace: tl.tensor,
    up_tiles: tl.tensor,
    down_tiles: tl.tensor,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    UP_ROWS: tl.constexpr,
    DOWN_ROWS: tl.constexpr,
    COUNT: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """A program for each chunk will COUNT, and then one will SCAN. If there is one chunk, one launch does both."""
    begin()
    sorting, bins = _parts(workspace, routes, BINS), tl.arange(0, BINS)
    if COUNT:
        route, counts = (
            tl.program_id(0) * CHUNK + tl.arange(0, CHUNK),
            sorting.counts + tl.program_id(0).to(tl.int64) * BINS,
        )
        expert = tl.load(indices + route, route < routes, -1)
        tl.store(counts + bins, 0)
        tl.debug_barrier()
        chosen = (expert >= 0) & (expert < EXPERTS)
        tl.store(sorting.ranks + route, tl.atomic_add(counts + expert, 1, chosen, sem="relaxed"), chosen)
        tl.debug_barrier()
    if SCAN:
        AT_ONCE: tl.constexpr = 1 if COUNT else (BINS + 4095) // BINS
        sizes, chunks = tl.zeros((BINS,), tl.int32), tl.cdiv(routes, CHUNK)
        for first in range(0, chunks, AT_ONCE):
            chunk = first + tl.arange(0, AT_ONCE)[:, None]
            at = chunk.to(tl.int64) * BINS + bins[None, :]
            some = tl.load(sorting.counts + at, chunk < chunks, 0, volatile=True)
            tl.store(sorting.before + at, sizes[None, :] + tl.cumsum(some, 0) - some, chunk < chunks)
            sizes += tl.sum(some, 0)
        ends = tl.cumsum(sizes, 0)
        tl.store(sorting.starts + bins, ends - sizes)
        list_row_tiles(up_tiles, routes, ends - sizes, ends, UP_ROWS)
        list_row_tiles(down_tiles, routes, ends - sizes, ends, DOWN_ROWS)


@triton.jit(do_not_specialize=["routes"])
def experts_dispatch(
    input: tl.tensor,
    indices: tl.tensor,
    workspace: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    """A program quantises one token, as `quantize` does, and writes it to the row of each of its routes."""
    begin()
    sorting, token, cols = _parts(workspace, routes, BINS), tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    values = tl.load(input + token.to(tl.int64) * WIDTH + cols, cols < WIDTH, 0.0)
    places = ()
    for j in tl.static_range(CHOICES):
        route = token * CHOICES + j
        expert = tl.load(indices + route)
        chosen = (expert >= 0) & (expert < EXPERTS)
        before = tl.load(sorting.before + (route // CHUNK).to(tl.int64) * BINS + expert, chosen, 0)
        places += (tl.load(sorting.starts + expert, chosen, -1) + before + tl.load(sorting.ranks + route, chosen, 0),)
    if FORMAT is not None:
        values = rotate(values.to(tl.float32), ROTATION)
        scale = scale_for(largest_magnitude(largest_magnitude(values, 1), 0), FORMAT)
        values = encode_measured(values, scale, FORMAT, NATIVE, ROTATION)
    for j in tl.static_range(CHOICES):
        tl.store(sorting.places + token * CHOICES + j, places[j])
        tl.store(rows + places[j].to(tl.int64) * WIDTH + cols, values, (cols < WIDTH) & (places[j] >= 0))
        if FORMAT is not None:
            tl.store(scales + places[j], scale, places[j] >= 0)


@triton.jit(do_not_specialize=["routes"])
def experts_combine(
    results: tl.tensor,
    weights: tl.tensor,
    workspace: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each token's weighted results, added in the order of its choices."""
    begin()
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, cols = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    places, total = _parts(workspace, routes, 1).places + token * CHOICES, tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(CHOICES):
        place = tl.load(places + j)
        weight = tl.where(place >= 0, tl.load(weights + token * CHOICES + j).to(tl.float32), 0.0)
        values = tl.load(results + place.to(tl.int64) * WIDTH + cols, (cols < WIDTH) & (place >= 0), 0.0)
        total = tl.fma(values.to(tl.float32), weight, total)
    tl.store(out + token.to(tl.int64) * WIDTH + cols, total, cols < WIDTH)
