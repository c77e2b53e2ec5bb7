"""A model of the Hopper kernel's time, good enough to rank its tiles. All times are in µs.

Four things can set the pace: a program's own chain of steps, its copy engine, the L2 cache and the memory. The
constants are a least-squares fit to the times of every candidate on an H100 and an H200, over the benchmark's shapes
and about 480 random ones. `onepass bench gemm --sweep` checks the ranking on others.
"""

from onepass.gemm.plan.hopper import schedule
from onepass.gemm.plan.tiles import Plan
from onepass.gemm.problem import Problem
from onepass.runtime.layout import cdiv

# By rows of X and of Y: 128 terms with promoted sums, with chained sums and with decoded weights; then the epilogue.
_TILES = {
    (64, 16): (0.075, 0.062, 0.238, 0.001),
    (64, 32): (0.084, 0.069, 0.239, 0.082),
    (64, 64): (0.109, 0.075, 0.270, 0.221),
    (64, 128): (0.191, 0.126, 0.0, 0.429),
    (128, 64): (0.126, 0.141, 0.440, 0.447),
    (128, 128): (0.278, 0.266, 0.690, 0.719),
    (128, 256): (0.539, 0.467, 1.170, 1.698),
    (192, 128): (0.400, 0.384, 0.0, 1.038),
}
# What an activation adds for 128 x 256 results. A third consumer hides some of its latency.
_ACTIVATION, _ACTIVATION_BY_THREE, _ACTIVATION_OVERLAPPED = 2.8, 2.2, 1.9
_START = 1.87
_HALF_TILE = 0.563  # of a whole round
_ENGINE_ROW, _ENGINE_MISSING_ROW = 0.000633, 0.000711  # for 128 bytes
_L2_ROW, _L2_MISSING_ROW = 0.00115, 0.00408
_ENGINE_STRADDLING, _L2_STRADDLING = 1.188, 1.349  # when K is no multiple of 128, most rows touch two cache lines
_MEMORY_BYTE, _CACHED_BYTES = 3.23e-7, 32.9e6
_ONLY_HALVES = 1.449  # half tiles fill half of each stage, so fewer bytes are on their way from memory
_FINISH, _FINISH_SPLIT, _FINISH_SUM = 1.09, 0.107, 1.83e-6
_BLEND = 2.98  # the limits overlap only in part, so they add as a p-norm


def microseconds(plan: Plan, problem: Problem, M: int, N: int, K: int, units: int) -> float:
    tile = plan.tile
    work = schedule(tile, plan.splits, M, N, K, problem.halves, units)
    x, y, a_bytes = 64 * tile.consumers, tile.parts * tile.width, 1 if problem.a else 2
    *steps, epilogue = _TILES[x, y]
    step = steps[2 if problem.a is None else 0 if tile.promote else 1]
    blocks = work.steps * tile.depth * tile.terms / 128
    halves = work.items - work.whole
    rounds = cdiv(work.whole, units) + _HALF_TILE * (halves > 0)
    if problem.activation and not tile.partial:
        cost = _ACTIVATION_OVERLAPPED if tile.overlapped else _ACTIVATION_BY_THREE if x == 192 else _ACTIVATION
        epilogue += cost * tile.rows * tile.cols / (128 * 256)
    missing = max(y - M, 0) * a_bytes if tile.swap else max(64 - M, 0) * tile.consumers
    missing += max(tile.cols // (1 if work.whole else 2) - N, 0)
    loaded = x + y * a_bytes - missing
    engine = loaded * _ENGINE_ROW * (_ENGINE_STRADDLING if K % 128 else 1) + missing * _ENGINE_MISSING_ROW
    cache = loaded * _L2_ROW * (_L2_STRADDLING if K % 128 else 1) + missing * _L2_MISSING_ROW
    size = (M * a_bytes + N * problem.halves) * K + M * N * problem.out_bytes
    limits = (
        rounds * (blocks * step + epilogue),
        rounds * (blocks * engine + epilogue),
        (work.whole + halves / 2) / units * (blocks * cache + epilogue),
        size * _MEMORY_BYTE * (1 if work.whole else _ONLY_HALVES) / (1 + (_CACHED_BYTES / size) ** 4),
    )
    finish = _FINISH + plan.splits * (_FINISH_SPLIT + _FINISH_SUM * M * N * problem.halves) if tile.partial else 0
    return _START + sum(limit**_BLEND for limit in limits) ** (1 / _BLEND) + finish
