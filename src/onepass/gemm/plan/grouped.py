"""Choosing a tile for a grouped GEMM. The host knows the number of rows and of groups, but no group's size."""

from dataclasses import replace

from onepass.gemm.plan import few_rows, hopper, portable
from onepass.gemm.plan.hopper import Shape
from onepass.gemm.plan.tiles import WARPGROUP_ROWS, HopperTile, Plan, Tile
from onepass.gemm.problem import Problem
from onepass.quant.constants import BLOCK
from onepass.quant.plan import native_decode
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv

# Each in the order of preference. Short groups are bound by reading weights, which small tiles spread more evenly.
_FOR_LONG_GROUPS = (Shape(2, 2, 128), Shape(2, 1, 128), Shape(2, 2, 64), Shape(2, 1, 64))
_FOR_SHORT_GROUPS = (Shape(1, 2, 64), Shape(1, 1, 128), Shape(1, 1, 64))
_SWAPPED = (Shape(1, 1, 16), Shape(1, 1, 32), Shape(2, 1, 64), Shape(2, 1, 128), Shape(2, 1, 256))


def most_row_tiles(M: int, groups: int, rows: int) -> int:
    """Each group may end with a tile that holds one row."""
    return (M + min(groups, M) * (rows - 1)) // rows


def grouped(tile: HopperTile) -> HopperTile:
    """It never moves back from a group's last row, since the rows before may be another group's."""
    return replace(tile, grouped=True, shifts_x=tile.swap, shifts_y=tile.shifts_y and not tile.swap)


def portable_tile(shape: portable.Shape, problem: Problem, N: int, K: int, gpu: Device) -> Tile:
    if problem.out and shape.rows < WARPGROUP_ROWS:  # which would leave its codes to the finishing kernel
        shape = portable.Shape(WARPGROUP_ROWS, BLOCK, 64, 4)
    tile = portable.fit(shape, problem, 0, N, K, gpu)
    spills = problem.blocked and 0 < gpu.sm < 89 and not problem.integer and tile.rows >= WARPGROUP_ROWS
    return replace(tile, grouped=True, block_k=32 if spills else tile.block_k)


class GroupedPlanner:
    """As `Planner`. K is never split, so every tile finishes its own results."""

    def __init__(self, problem: Problem, N: int, K: int, groups: int, gpu: Device, gluon: bool = True) -> None:
        self._problem, self._N, self._K, self._groups, self._gpu = problem, N, K, groups, gpu
        self._shapes: list[Shape] = []  # of the Hopper kernel
        self._has_few_rows = few_rows.serves(problem, N, K, gpu, gluon)
        if hopper.serves(problem, K, gpu, gluon):
            if problem.a is not None:
                self._shapes = hopper.unswapped_shapes(problem, N)
                self._shapes += [Shape(1, 2, 64)] * (problem.gated and not problem.out)
            elif hopper.finishes_swapped(problem):
                self._shapes = list(_SWAPPED if hopper.has_widest_swap(problem, N) else _SWAPPED[:-1])

    def candidates(self, M: int) -> list[Plan]:
        """Every plan that `choose` could give for such a problem."""
        return list(dict.fromkeys(self.choose(self._groups << shift) for shift in range(14)))

    def choose(self, M: int) -> Plan:
        problem, mean = self._problem, cdiv(M, self._groups)
        if self._has_few_rows and 2 * mean <= few_rows.MOST_ROWS:
            return few_rows.choose(problem, 2 * mean, self._N, self._K, self._gpu, max(min(M, self._groups), 1))
        if not self._shapes:
            shape, reason = portable.rule(2 * mean, self._N * self._groups, self._K, self._gpu)
            return Plan(portable_tile(shape, problem, self._N, self._K, self._gpu), 1, reason)
        if problem.a is None:
            shape_ = next((shape for shape in self._shapes if shape.y_size >= 2 * mean), self._shapes[-1])
            tile = hopper.make_tile(problem, self._N, shape_, swap=True)
            return Plan(grouped(tile), 1, "a tile holds twice the rows of a mean group")
        short = 2 * mean <= WARPGROUP_ROWS
        wanted = (*_FOR_SHORT_GROUPS * short, *_FOR_LONG_GROUPS)
        tile = hopper.make_tile(problem, self._N, next(shape for shape in wanted if shape in self._shapes))
        return Plan(grouped(tile), 1, "short groups: reading weights takes the time" if short else "long groups")


def gradient_tile(rotation: int, value_bytes: int, gpu: Device) -> Tile:
    """For the gradient of a grouped GEMM's input. A row of it holds whole rotations."""
    large = gpu.sm in (90, 100) and value_bytes == 2 and rotation <= BLOCK
    rows, cols, block_k = (128, 128, 64) if large else (64, 64, 32) if rotation <= 64 else (16, rotation, 16)
    warps = 256 // gpu.warp
    return Tile(rows, cols, block_k, warps, 2 if gpu.amd else 3, native_decode=native_decode(gpu), grouped=True)
