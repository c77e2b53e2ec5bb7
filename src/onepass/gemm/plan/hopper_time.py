"""A model of the Hopper kernel's time, good enough to rank its tiles. All times are in µs.

Four things can set the pace: a program's own chain of steps, its copy engine, the L2 cache and the memory. The
constants are a least-squares fit to the times of every candidate on an H100, over the benchmark's shapes and about 300
random ones. `onepass bench gemm --sweep` checks the ranking on others.
"""

from onepass.gemm.plan.hopper import schedule
from onepass.gemm.plan.tiles import Plan
from onepass.gemm.problem import Problem
from onepass.runtime.layout import cdiv

# By rows of X and of Y: 128 terms with promoted sums, with chained sums and with decoded weights; then the epilogue.
_TILES = {
    (64, 16): (0.075, 0.061, 0.220, 0.003),
    (64, 32): (0.086, 0.076, 0.231, 0.062),
    (64, 64): (0.107, 0.087, 0.321, 0.185),
    (64, 128): (0.177, 0.135, 0.0, 0.338),
    (128, 64): (0.143, 0.149, 0.487, 0.329),
    (128, 128): (0.262, 0.245, 0.725, 0.511),
    (128, 256): (0.512, 0.433, 0.0, 1.287),
    (192, 128): (0.382, 0.350, 0.0, 0.816),
}
_START = 1.89
_HALF_TILE, _SECOND_RESIDENT = 0.573, 0.885  # of a whole round
_ENGINE_ROW, _MISSING_ROW, _L2_ROW = 0.000352, 0.000879, 0.000983  # for 128 bytes
_STRADDLING = 1.406  # when K is no multiple of 128, most rows of a box touch two cache lines
_MEMORY_BYTE, _CACHED_BYTES = 2.71e-7, 26.1e6
_FINISH, _FINISH_SPLIT, _FINISH_SUM = 1.13, 0.113, 1.7e-6
_BLEND = 2.16  # the limits overlap only in part, so they add as a p-norm


def microseconds(plan: Plan, problem: Problem, M: int, N: int, K: int, units: int) -> float:
    tile = plan.tile
    work = schedule(tile, plan.splits, M, N, K, problem.halves, units)
    x, y, a_bytes = 64 * tile.consumers, tile.parts * tile.width, 1 if problem.a else 2
    *steps, epilogue = _TILES[x, y]
    step, blocks = steps[2 if problem.a is None else 0 if tile.promote else 1], work.steps * tile.depth
    halves = work.items - work.whole
    rounds = cdiv(work.whole, units) + _HALF_TILE * (halves > 0)
    waves = cdiv(work.whole, units * tile.resident)
    missing = max(tile.rows - M, 0) * a_bytes + max(tile.cols // (1 if work.whole else 2) - N, 0)
    loaded = (x + y * a_bytes - missing) * (_STRADDLING if K % 128 else 1)
    size = (M * a_bytes + N * problem.halves) * K + M * N * problem.out_bytes
    limits = (
        (waves + (rounds - waves) * (_SECOND_RESIDENT if tile.resident > 1 else 1)) * (blocks * step + epilogue),
        rounds * (blocks * (loaded * _ENGINE_ROW + missing * _MISSING_ROW) + epilogue),
        (work.whole + halves / 2) / units * (blocks * loaded * _L2_ROW + epilogue),
        size * _MEMORY_BYTE / (1 + (_CACHED_BYTES / size) ** 4),
    )
    finish = _FINISH + plan.splits * (_FINISH_SPLIT + _FINISH_SUM * M * N * problem.halves) if tile.partial else 0
    return _START + sum(limit**_BLEND for limit in limits) ** (1 / _BLEND) + finish
