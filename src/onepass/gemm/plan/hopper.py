"""Choosing a tile for the Hopper kernel, by a model of its time."""

from collections.abc import Iterator
from typing import NamedTuple

from onepass.gemm.plan.tiles import HopperTile, Plan
from onepass.gemm.problem import Problem
from onepass.runtime.layout import cdiv

_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 3584  # the system's kilobyte, the barriers, and the scratch space of layout conversions
WORKSPACE_SUMS = 1 << 22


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
    return Schedule(down, across, tiles - halved, tiles + halved, cdiv(cdiv(K, 128 * tile.depth), splits))


def make_tile(
    problem: Problem, N: int, consumers: int, parts: int, width: int, *, swap: bool = False, partial: bool = False
) -> HopperTile:
    """Fill in what follows from the shape of a tile."""
    area, spans = 64 * consumers * parts * width, 1 if problem.gated else parts
    # The producer issues a stage in about 200 cycles, which small tiles would wait for, so theirs are twice as deep.
    depth = 2 if area <= 64 * 128 and parts == 1 else 1
    # The smallest tiles leave room for a second program: of the same kernel, or the start of the next.
    resident = 2 if area <= 64 * 32 else 1
    staged = not (swap or partial) and N * problem.out_bytes % 16 == 0 and problem.out_bytes <= 4
    piece = 128 if problem.out and not partial else min(width, 256 // max(2, problem.out_bytes))
    room = _SHARED_BYTES // resident - _RESERVED_BYTES - staged * consumers * 64 * piece * problem.out_bytes
    stages = room // ((64 * consumers + parts * width) * 128 * depth)
    promote = problem.blocked or not (problem.integer or problem.fast)
    one_w_scale = problem.w_rows == 128 and not swap and (partial or not problem.gated or N % 128 == 0)
    return HopperTile(
        consumers, parts, width, stages, spans, piece, staged, swap, partial, promote, one_w_scale, depth, resident
    )


def _tiles(problem: Problem, M: int, N: int) -> Iterator[HopperTile]:
    """At most eleven, so that with the finishing kernel a weight never needs more than a dozen compilations."""
    # A scale for each column and step takes 32 more registers for a part of 128.
    lean = not problem.w_cols or (problem.w_rows == 128 and not (problem.gated and N % 128))
    if problem.gated:
        shapes = [(2, 2, 128)] * (lean or bool(problem.out)) + [(2, 2, 64), (1, 2, 32)] * (not problem.out)
    else:
        shapes = [(2, 2, 128), (3, 1, 128), (1, 1, 128)] * lean + [(2, 1, 128)]
        shapes += [(2, 1, 64), (1, 1, 64), (1, 1, 32)] * (not problem.out)
    yield from (make_tile(problem, N, *shape) for shape in shapes)
    if M <= 16:
        if not (problem.gated or problem.out):
            yield make_tile(problem, N, 1, 1, 16, swap=True)
        yield make_tile(problem, N, 1, 1, 16, swap=True, partial=True)
    yield make_tile(problem, N, 1, 1, 64, partial=True)
    yield make_tile(problem, N, 2, 1, 128, partial=True)


def candidates(problem: Problem, M: int, N: int, K: int, units: int) -> list[Plan]:
    plans = []
    for tile in _tiles(problem, M, N):
        if not tile.partial:
            plans.append(Plan(tile, 1, "the least modelled time"))
            continue
        tiles, steps = schedule(tile, 1, M, N, K, problem.halves, units).items, cdiv(K, 128 * tile.depth)
        for wanted in (1, 2, 3, 4, 6, 8, 12, 16):
            splits = cdiv(steps, cdiv(steps, wanted))
            useful = problem.gated or problem.out if splits == 1 else tiles * splits <= units * tile.resident
            if useful and splits == wanted and splits * M * N * problem.halves <= WORKSPACE_SUMS:
                plans.append(Plan(tile, splits, "few tiles: a second kernel adds the shares of K and finishes them"))
    return plans


def microseconds(plan: Plan, problem: Problem, M: int, N: int, K: int, units: int) -> float:
    tile = plan.tile
    work = schedule(tile, plan.splits, M, N, K, problem.halves, units)
    waves = cdiv(work.whole, units) + 0.6 * (work.items > work.whole)
    x, y = 64 * tile.consumers, tile.parts * tile.width
    step = max(x * y / 45000, (x + y) / 700, 0.13)
    return waves * (work.steps * step + x * y / 40000) + 2 * tile.partial
