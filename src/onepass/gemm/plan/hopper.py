"""The tiles that the Hopper kernel can use for a problem, and how each would cut the work up."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from onepass.gemm.constants import MAX_INT32_TERMS, OVERLAPPED_STEPS, WORKSPACE_SUMS
from onepass.gemm.plan.tiles import HopperTile, Plan
from onepass.gemm.problem import Problem
from onepass.runtime.layout import cdiv

Shape = tuple[int, int, int]  # consumers, parts and width

_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 3584  # the system's kilobyte, the barriers, and the scratch space of layout conversions


class Schedule(NamedTuple):
    """The kernel's arguments of the same names."""

    down: int
    across: int
    whole: int
    items: int
    steps: int


def schedule(tile: HopperTile, splits: int, M: int, N: int, K: int, halves: int, units: int) -> Schedule:
    down, across = cdiv(M, tile.rows), cdiv(N * halves if tile.partial else N, tile.cols)
    if tile.swap:
        down, across = across, down
    tiles = down * across * splits
    # A last wave that would leave half the units idle runs as half tiles instead.
    halved = tiles % units if tile.spans == 2 and tiles % units <= units // 2 else 0
    return Schedule(down, across, tiles - halved, tiles + halved, cdiv(cdiv(K, tile.terms * tile.depth), splits))


def _piece(problem: Problem, N: int, consumers: int, width: int) -> int:
    if problem.out:
        return 128
    if N % 128:  # at a ragged edge each column has an address of its own, so take fewer at a time
        width = min(width, 32 if consumers == 3 else 64)
    return min(width, 256 // max(2 * problem.halves, problem.out_bytes))


def make_tile(
    problem: Problem, N: int, consumers: int, parts: int, width: int, *, swap: bool = False, partial: bool = False
) -> HopperTile:
    """Fill in what follows from the shape of a tile."""
    area, spans = 64 * consumers * parts * width, 1 if problem.gated else parts
    y_bytes = 2 if problem.a is None else 1
    # The producer issues a stage in about 200 cycles, which small tiles would wait for, so theirs are twice as deep.
    depth = 2 if area <= 64 * 128 // y_bytes and parts == 1 else 1
    # The smallest tiles leave room for a second program: of the same kernel, or the start of the next.
    resident = 2 if area <= 64 * 32 else 1
    staged = not partial and not (swap and width < 64) and N * problem.out_bytes % 16 == 0 and problem.out_bytes <= 4
    piece = width if swap or partial else _piece(problem, N, consumers, width)
    room = _SHARED_BYTES // resident - _RESERVED_BYTES - staged * consumers * 64 * piece * problem.out_bytes
    terms = 64 if width * y_bytes > 256 else 128  # or only two stages would fit
    stages = room // ((64 * consumers + parts * width * y_bytes) * terms * depth)
    promote = problem.blocked or not (problem.integer or problem.fast)
    one_w_scale = problem.w_rows == 128 and not swap and (partial or not problem.gated or N % 128 == 0)
    movable = swap or N % 128 == 0 or not (one_w_scale or (problem.out and not partial))
    return HopperTile(
        consumers, parts, width, stages, spans, piece, staged, swap, partial, promote, one_w_scale, depth, resident,
        movable, 32 // y_bytes, terms=terms,
    )  # fmt: skip


def _upright_shapes(problem: Problem, lean: bool) -> list[Shape]:
    """Tiles that finish their own results, less those whose registers would spill. Codes need 128 columns."""
    if problem.gated and problem.out:
        return [(2, 2, 128)] if lean else []
    if problem.gated:
        return [(2, 2, 64), (1, 2, 32)] + ([] if problem.blocked or problem.extras else [(2, 2, 128)])
    wide = [(2, 2, 128), (3, 1, 128), (2, 1, 128), (1, 1, 128)] if lean else []
    return wide if problem.out else [*wide, (2, 1, 64), (1, 1, 64), (1, 1, 32)]


def _overlaps(problem: Problem, N: int, K: int) -> bool:
    simple = problem.activation is not None and not problem.extras and problem.out_bytes <= 2
    return simple and N % 128 == 0 and N >= 256 and K >= 2 * OVERLAPPED_STEPS * 128


def fuses_low_rank(M: int, N: int, K: int, rank: int) -> bool:
    """Rows of up to 64 16-bit values fill one more stage. Small products are better off with their own tiles."""
    return M >= 512 and N % 128 == 0 and N >= 256 and 0 < K <= MAX_INT32_TERMS and 0 < rank <= 64 and rank % 8 == 0


def _tiles(problem: Problem, M: int, N: int, K: int) -> Iterator[HopperTile]:
    if problem.low_rank:
        yield from (make_tile(problem, N, *shape) for shape in ((2, 2, 128), (3, 1, 128), (2, 1, 128)))
        return
    swapped: list[Shape] = [(1, 1, 16 if M <= 16 else 32)] if M < 64 else []
    if problem.a is None:
        swapped += [(1, 1, 64), (2, 1, 64), (2, 1, 128)]
        # Twice the rows share each decoded weight, but leave no registers for more than a simple epilogue.
        if not (problem.blocked or problem.gated or problem.extras) and problem.out_bytes == 2 and N % 8 == 0:
            yield make_tile(problem, N, 2, 1, 256, swap=True)
    else:
        # A scale for each column and step would take 32 more registers for a part of 128.
        lean = not problem.w_cols or (problem.w_rows == 128 and not (problem.gated and N % 128))
        for shape in _upright_shapes(problem, lean):
            tile = make_tile(problem, N, *shape)
            if tile.spans == 2 and not tile.promote and _overlaps(problem, N, K):
                tile = replace(tile, overlapped=True, piece=128 // problem.out_bytes)
            yield tile
        for shape in [(1, 1, 64), (2, 1, 128)] if lean else [(1, 1, 64)]:
            yield make_tile(problem, N, *shape, partial=True)
    for shape in swapped:
        if not (problem.gated or problem.out):  # those need the finishing kernel
            yield make_tile(problem, N, *shape, swap=True)
        yield make_tile(problem, N, *shape, swap=True, partial=True)


def candidates(problem: Problem, M: int, N: int, K: int, units: int) -> list[Plan]:
    plans = []
    for tile in _tiles(problem, M, N, K):
        if not tile.partial:
            plans.append(Plan(tile, 1, "the least modelled time"))
            continue
        tiles, steps = schedule(tile, 1, M, N, K, problem.halves, units).items, cdiv(K, tile.terms * tile.depth)
        for wanted in (1, 2, 3, 4, 6, 8, 12, 16):
            splits = cdiv(steps, cdiv(steps, wanted))
            useful = problem.gated or problem.out if splits == 1 else tiles * splits <= units * tile.resident
            if useful and splits == wanted and splits * M * N * problem.halves <= WORKSPACE_SUMS:
                plans.append(Plan(tile, splits, "few tiles: a second kernel adds the shares of K and finishes them"))
    return plans
