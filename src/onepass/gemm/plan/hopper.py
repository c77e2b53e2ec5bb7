"""The tiles that the Hopper kernel can use for a problem, and how each would cut the work up."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from onepass.gemm.constants import MAX_INT32_K, MAX_SIZE, MAX_WORKSPACE, OVERLAPPED_STEPS
from onepass.gemm.plan.tiles import WARPGROUP_ROWS, HopperTile, Plan
from onepass.gemm.problem import Problem
from onepass.quant.constants import BLOCK
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv

_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 3584  # the system's kilobyte, the barriers, and the scratch space of layout conversions
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
MAX_FUSED_RANK = 64  # 16-bit values in a row of a stage


class Shape(NamedTuple):
    consumers: int
    parts: int
    y_size: int


class Counts(NamedTuple):
    """The fields of the same names in the scheduler's `Schedule`."""

    down: int
    across: int
    whole: int
    items: int
    steps: int


def k_steps(tile: HopperTile, splits: int, K: int) -> int:
    return cdiv(cdiv(K, tile.block_k * tile.blocks), splits)


def column_tiles(tile: HopperTile, N: int, halves: int) -> int:
    return cdiv(N * halves if tile.partial else N, tile.cols)


def halved_tiles(tiles: int, spans: int, units: int) -> int:
    """A last wave that would leave half the units idle runs as half tiles instead."""
    return tiles % units if spans == 2 and tiles % units <= units // 2 else 0


def counts(tile: HopperTile, splits: int, M: int, N: int, K: int, halves: int, units: int) -> Counts:
    down, across = cdiv(M, tile.rows), column_tiles(tile, N, halves)
    if tile.swap:
        down, across = across, down
    tiles = down * across * splits
    halved = halved_tiles(tiles, tile.spans, units)
    return Counts(down, across, tiles - halved, tiles + halved, k_steps(tile, splits, K))


def _subtile(problem: Problem, N: int, shape: Shape) -> int:
    if problem.out:
        return BLOCK
    width = shape.y_size
    if N % BLOCK:  # at a ragged edge each column has an address of its own, so take fewer at a time
        width = min(width, 32 if shape.consumers == 3 else 64)
    return min(width, 256 // max(2 * problem.halves, problem.out_bytes))


def make_tile(problem: Problem, N: int, shape: Shape, *, swap: bool = False, partial: bool = False) -> HopperTile:
    """Fill in what follows from the shape of a tile."""
    consumers, parts, y_size = shape
    x_size, y_bytes = WARPGROUP_ROWS * consumers, problem.a_bytes(1)
    area = x_size * parts * y_size
    # The producer issues a stage in about 200 cycles, which small tiles would wait for, so theirs are twice as deep.
    blocks = 2 if area <= 64 * 128 // y_bytes and parts == 1 else 1
    # The smallest tiles leave room for a second program: of the same kernel, or the start of the next.
    resident = 2 if area <= 64 * 32 else 1
    by_tma = not partial and not (swap and y_size < 64) and N * problem.out_bytes % 16 == 0 and problem.out_bytes <= 4
    subtile = y_size if swap or partial else _subtile(problem, N, shape)
    paired = swap and problem.gated and not partial
    room = _SHARED_BYTES // resident - _RESERVED_BYTES - by_tma * x_size // (1 + paired) * subtile * problem.out_bytes
    block_k = BLOCK // 2 if y_size * y_bytes > 256 else BLOCK  # or only two stages would fit
    stage_bytes = blocks * (x_size * problem.w.row_bytes(block_k) + parts * y_size * problem.a_bytes(block_k))
    one_w_scale = problem.w_rows == BLOCK and not swap and (partial or not problem.gated or N % BLOCK == 0)
    return HopperTile(
        consumers=consumers,
        parts=parts,
        y_size=y_size,
        stages=room // stage_bytes,
        spans=1 if problem.gated else parts,
        subtile=subtile,
        tma_store=by_tma,
        swap=swap,
        partial=partial,
        promote=problem.blocked or not (problem.integer or problem.fast),
        one_w_scale=one_w_scale,
        blocks=blocks,
        block_k=block_k,
        resident=resident,
        shifts_y=swap or N % BLOCK == 0 or not (one_w_scale or (problem.out and not partial)),
        instruction_k=32 // y_bytes,
        paired=paired,
        x_bits=problem.w.bits if swap else 8,
    )


def _has_wide_parts(problem: Problem, N: int) -> bool:
    """A scale for each column and step would take 32 more registers than there are for a part of 128."""
    return not problem.w_cols or (problem.w_rows == BLOCK and not (problem.gated and N % BLOCK))


def has_widest_swap(problem: Problem, N: int) -> bool:
    """Twice the rows share each decoded weight, but leave no registers for more than a simple epilogue."""
    simple = finishes_swapped(problem) and not (problem.blocked or problem.extras)
    return simple and problem.out_bytes == 2 and N % 8 == 0


def finishes_swapped(problem: Problem) -> bool:
    """Whether a swapped tile can do without the finishing kernel."""
    return problem.out is None and (not problem.gated or problem.w_group > 0)


def serves(problem: Problem, K: int, gpu: Device, gluon: bool) -> bool:
    whole_strips = not problem.w_group or K % 64 == 0
    return gluon and gpu.sm == 90 and K > 0 and whole_strips and not problem.overflows(K)


def unswapped_shapes(problem: Problem, N: int) -> list[Shape]:
    """Tiles that finish their own results, less those whose registers would spill. Codes need a block of columns."""
    wide_parts = _has_wide_parts(problem, N)
    if problem.gated and problem.out:
        return [Shape(2, 2, 128)] if wide_parts else []
    if problem.gated:
        return [Shape(2, 2, 64), Shape(1, 2, 32)] + ([] if problem.blocked or problem.extras else [Shape(2, 2, 128)])
    wide = [Shape(2, 2, 128), Shape(3, 1, 128), Shape(2, 1, 128), Shape(1, 1, 128)] if wide_parts else []
    if problem.a_cols and problem.w_cols and not problem.integer:  # ptxas spills two parts under most epilogues
        wide = wide[1:]
    return wide if problem.out else [*wide, Shape(2, 1, 64), Shape(1, 1, 64), Shape(1, 1, 32)]


def _overlaps(problem: Problem, N: int, K: int) -> bool:
    simple = problem.activation is not None and not problem.extras and problem.out_bytes <= 2
    return simple and N % BLOCK == 0 and N >= 2 * BLOCK and K >= 2 * OVERLAPPED_STEPS * BLOCK


def fuses_low_rank(M: int, N: int, K: int, rank: int) -> bool:
    """The two factors fill one more stage. Small GEMMs are better off with their own tiles."""
    sizes_suit = M >= 512 and N % BLOCK == 0 and N >= 2 * BLOCK and 0 < K <= MAX_INT32_K
    return sizes_suit and 0 < rank <= MAX_FUSED_RANK and rank % 8 == 0


def few_rows(M: int) -> int:
    """The size of the swapped tile that suits fewer rows than a warpgroup takes, or 0."""
    return 0 if M >= WARPGROUP_ROWS else 16 if M <= 16 else 32


def _tiles(problem: Problem, few: int, N: int, K: int) -> Iterator[HopperTile]:
    if problem.low_rank:
        yield from (make_tile(problem, N, shape) for shape in (Shape(2, 2, 128), Shape(3, 1, 128), Shape(2, 1, 128)))
        return
    swapped = [Shape(1, 1, few)] if few else []
    if problem.a is None:
        swapped += [Shape(1, 1, 64), Shape(2, 1, 64), Shape(2, 1, 128)]
        if has_widest_swap(problem, N):
            yield make_tile(problem, N, Shape(2, 1, 256), swap=True)
    else:
        for shape in unswapped_shapes(problem, N):
            tile = make_tile(problem, N, shape)
            if tile.spans == 2 and not tile.promote and _overlaps(problem, N, K):
                tile = replace(tile, overlapped=True, subtile=BLOCK // problem.out_bytes)
            yield tile
        for shape in [Shape(1, 1, 64), Shape(2, 1, 128)] if _has_wide_parts(problem, N) else [Shape(1, 1, 64)]:
            yield make_tile(problem, N, shape, partial=True)
    for shape in swapped:
        if finishes_swapped(problem):
            yield make_tile(problem, N, shape, swap=True)
        yield make_tile(problem, N, shape, swap=True, partial=True)


def plans(problem: Problem, few: int, N: int, K: int) -> Iterator[Plan]:
    """For any M with these `few_rows`, up to each plan's `most_rows`."""
    for tile in _tiles(problem, few, N, K):
        if not tile.partial:
            yield Plan(tile, 1, "the least modelled time")
            continue
        steps = k_steps(tile, 1, K)
        for splits in _SPLITS:
            if cdiv(steps, cdiv(steps, splits)) == splits and (splits > 1 or problem.gated or problem.out):
                yield Plan(tile, splits, "few tiles: a second kernel adds the splits of K and finishes them")


def most_rows(tile: HopperTile, splits: int, N: int, halves: int, units: int) -> int:
    """A split of K pays only while all its tiles run at once, and any partial result must fit in the workspace."""
    if not tile.partial:
        return MAX_SIZE
    fitting = MAX_WORKSPACE // (splits * N * halves)
    if splits == 1:
        return fitting
    return min(fitting, units * tile.resident // (splits * column_tiles(tile, N, halves)) * tile.rows)
