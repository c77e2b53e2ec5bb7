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
    (64, 16): (0.080, 0.064, 0.232, 0.009),
    (64, 32): (0.092, 0.081, 0.241, 0.073),
    (64, 64): (0.116, 0.089, 0.330, 0.205),
    (64, 128): (0.198, 0.143, 0.0, 0.361),
    (128, 64): (0.163, 0.169, 0.503, 0.355),
    (128, 128): (0.286, 0.273, 0.745, 0.568),
    (128, 256): (0.537, 0.452, 0.0, 1.520),
    (192, 128): (0.405, 0.378, 0.0, 0.883),
}
_START = 1.82
_HALF_TILE, _SECOND_RESIDENT = 0.578, 0.906  # of a whole round
_ENGINE_ROW, _MISSING_ROW, _L2_ROW = 0.000297, 0.00126, 0.00103  # for 128 bytes
_STRADDLING = 1.433  # when K is no multiple of 128, most rows of a box touch two cache lines
_MEMORY_BYTE, _CACHED_BYTES = 2.75e-7, 32.7e6
_ONLY_HALVES = 1.82  # half tiles fill half of each stage, so fewer bytes are on their way from memory
_FINISH, _FINISH_SPLIT, _FINISH_SUM = 1.16, 0.117, 1.73e-6
_BLEND = 2.36  # the limits overlap only in part, so they add as a p-norm


def microseconds(plan: Plan, problem: Problem, M: int, N: int, K: int, units: int) -> float:
    tile = plan.tile
    work = schedule(tile, plan.splits, M, N, K, problem.halves, units)
    x, y, a_bytes = 64 * tile.consumers, tile.parts * tile.width, 1 if problem.a else 2
    *steps, epilogue = _TILES[x, y]
    step, blocks = steps[2 if problem.a is None else 0 if tile.promote else 1], work.steps * tile.depth
    halves = work.items - work.whole
    rounds = cdiv(work.whole, units) + _HALF_TILE * (halves > 0)
    waves = cdiv(work.whole, units * tile.resident)
    missing = max(y - M, 0) * a_bytes if tile.swap else max(64 - M, 0) * tile.consumers
    missing += max(tile.cols // (1 if work.whole else 2) - N, 0)
    loaded = (x + y * a_bytes - missing) * (_STRADDLING if K % 128 else 1)
    size = (M * a_bytes + N * problem.halves) * K + M * N * problem.out_bytes
    limits = (
        (waves + (rounds - waves) * (_SECOND_RESIDENT if tile.resident > 1 else 1)) * (blocks * step + epilogue),
        rounds * (blocks * (loaded * _ENGINE_ROW + missing * _MISSING_ROW) + epilogue),
        (work.whole + halves / 2) / units * (blocks * loaded * _L2_ROW + epilogue),
        size * _MEMORY_BYTE * (1 if work.whole else _ONLY_HALVES) / (1 + (_CACHED_BYTES / size) ** 4),
    )
    finish = _FINISH + plan.splits * (_FINISH_SPLIT + _FINISH_SUM * M * N * problem.halves) if tile.partial else 0
    return _START + sum(limit**_BLEND for limit in limits) ** (1 / _BLEND) + finish
