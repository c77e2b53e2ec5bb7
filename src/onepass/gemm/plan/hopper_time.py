"""A model of the Hopper kernel's time, good enough to rank its tiles. All times are in µs.

Four things can set the pace: a program's own chain of steps, its copy engine, the L2 cache and the memory. The
constants are a least-squares fit to the times of every candidate on an H100 and an H200, over the benchmark's shapes
and about 480 random ones. `onepass bench gemm --sweep` checks the ranking on others.
"""

from typing import NamedTuple

from onepass.gemm.plan import hopper
from onepass.gemm.plan.tiles import WARPGROUP_ROWS, HopperTile, Plan
from onepass.gemm.problem import Problem
from onepass.quant.constants import BLOCK


class _Times(NamedTuple):
    """Of a block of K in each main loop, and of the epilogue."""

    promoted: float
    chained: float
    decoded: float
    four_bits: float  # from 30 other shapes on an H100
    epilogue: float


_TILES = {  # by rows of X and of Y
    (64, 16): _Times(0.075, 0.062, 0.238, 0.238, 0.001),
    (64, 32): _Times(0.084, 0.069, 0.239, 0.239, 0.082),
    (64, 64): _Times(0.109, 0.075, 0.270, 0.30, 0.221),
    (64, 128): _Times(0.191, 0.126, 0.0, 0.0, 0.429),
    (128, 64): _Times(0.126, 0.141, 0.440, 0.54, 0.447),
    (128, 128): _Times(0.278, 0.266, 0.690, 0.76, 0.719),
    (128, 256): _Times(0.539, 0.467, 1.170, 1.2, 1.698),
    (192, 128): _Times(0.400, 0.384, 0.0, 0.0, 1.038),
}
_FOUR_BITS_ALONE = 1.16  # the smallest tiles are slower with no second program beside them
# What an activation adds for 128 x 256 results. A third consumer hides some of its latency.
_ACTIVATION, _ACTIVATION_BY_THREE, _ACTIVATION_OVERLAPPED = 2.8, 2.2, 1.9
_START = 1.87
_HALF_TILE = 0.563  # of a whole round
_ENGINE_ROW, _ENGINE_MISSING_ROW = 0.000633, 0.000711  # for 128 bytes
_L2_ROW, _L2_MISSING_ROW = 0.00115, 0.00408
_ENGINE_STRADDLING, _L2_STRADDLING = 1.188, 1.349  # when K is no multiple of a block, most rows touch two cache lines
_MEMORY_BYTE, _CACHED_BYTES = 3.23e-7, 32.9e6
_ONLY_HALVES = 1.449  # half tiles fill half of each stage, so fewer bytes are on their way from memory
_FINISH, _FINISH_SPLIT, _FINISH_SUM = 1.09, 0.107, 1.83e-6
_BLEND = 2.98  # the limits overlap only in part, so they add as a p-norm


class Model:
    """The time of one plan, with all that does not depend on M worked out once."""

    def __init__(self, plan: Plan, problem: Problem, N: int, K: int, units: int) -> None:
        tile = plan.tile
        assert isinstance(tile, HopperTile)
        self.plan, self.most_rows = plan, hopper.most_rows(tile, plan.splits, N, problem.halves, units)
        self._tile, self._N, self._units, self._rows, self._cols = tile, N, units, tile.rows, tile.cols
        self._across = hopper.column_tiles(tile, N, problem.halves) * plan.splits
        x, y, self._a_bytes = WARPGROUP_ROWS * tile.consumers, tile.parts * tile.y_size, problem.a_bytes(1)
        times = _TILES[x, y]
        self._blocks = hopper.k_steps(tile, plan.splits, K) * tile.blocks * tile.block_k / BLOCK
        self._epilogue = times.epilogue
        if problem.activation and not tile.partial:
            cost = _ACTIVATION_OVERLAPPED if tile.overlapped else _ACTIVATION_BY_THREE if x == 192 else _ACTIVATION
            self._epilogue += cost * tile.rows * tile.cols / (128 * 256)
        decoded = times.four_bits if tile.x_bits == 4 else times.decoded
        step = decoded if problem.a is None else times.promoted if tile.promote else times.chained
        self._alone = _FOUR_BITS_ALONE if tile.x_bits == 4 and tile.resident == 2 else 1
        self._round = self._blocks * step + self._epilogue
        self._tile_rows = x * tile.x_bits // 8 + y * self._a_bytes
        self._engine_row = _ENGINE_ROW * (_ENGINE_STRADDLING if K % BLOCK else 1)
        self._cache_row = _L2_ROW * (_L2_STRADDLING if K % BLOCK else 1)
        self._weight_bytes = N * problem.halves * problem.w.row_bytes(K)
        self._row_bytes = problem.a_bytes(K) + N * problem.out_bytes
        self._finish = _FINISH + plan.splits * _FINISH_SPLIT if tile.partial else 0
        self._finish_row = plan.splits * _FINISH_SUM * N * problem.halves if tile.partial else 0

    def microseconds(self, M: int, limit: float = float("inf")) -> float:
        """Or no less than `limit`, as soon as it is clear that the time will pass that."""
        tile, units = self._tile, self._units
        tiles = -(-M // self._rows) * self._across
        halved = hopper.halved_tiles(tiles, tile.spans, units)
        whole = tiles - halved
        rounds = -(-whole // units) + _HALF_TILE * (halved > 0)
        fixed, chain = _START + self._finish + M * self._finish_row, rounds * self._round
        chain *= self._alone if tiles <= units else 1
        if fixed + chain >= limit:
            return limit
        missing = max(self._rows - M, 0) * self._a_bytes if tile.swap else max(WARPGROUP_ROWS - M, 0) * tile.consumers
        missing += max(self._cols // (1 if whole else 2) - self._N, 0)
        loaded, size = self._tile_rows - missing, self._weight_bytes + M * self._row_bytes
        engine = rounds * (self._blocks * (loaded * self._engine_row + missing * _ENGINE_MISSING_ROW) + self._epilogue)
        cache = tiles / units * (self._blocks * (loaded * self._cache_row + missing * _L2_MISSING_ROW) + self._epilogue)
        memory = size * _MEMORY_BYTE * (1 if whole else _ONLY_HALVES) / (1 + (_CACHED_BYTES / size) ** 4)
        return fixed + (chain**_BLEND + engine**_BLEND + cache**_BLEND + memory**_BLEND) ** (1 / _BLEND)
