"""The configurations that the GEMM kernels are compiled for, and a plan that names one.

A kernel multiplies rows of X by rows of Y. X is `a` and Y is `w`, unless a Hopper tile swaps them. All kinds of tile
tell the scheduler their `x_size`, `y_size`, `parts`, `spans`, `split_k`, `shifts_x`, `shifts_y`,
`grouped` and `a_is_y`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from onepass.runtime.layout import next_power_of_2

WARPGROUP_ROWS = 64  # of X, in one wgmma instruction
STRIP = 16  # rows of weights, in one mma.sync instruction
ROW_TILE_ENTRY = 4  # integers for each tile in a grouped GEMM's list, and for their number before them


@dataclass(frozen=True)
class Tile:
    """For the portable kernels: `rows` x `cols` of the result, and `block_k` elements of K in a step."""

    rows: int
    cols: int
    block_k: int
    warps: int
    stages: int
    matvec: bool = False
    swap: bool = False  # multiply w by a, so that decoded weights are the operand that stays in registers
    partial: bool = False  # leave the accumulator for the finishing kernel
    promote: bool = False  # add each step's result to float32 apart, because the tensor cores' accumulator is short
    wide: bool = False  # a 64-bit integer accumulator
    native_fp8: bool = False
    native_decode: bool = False
    grouped: bool = False

    parts = spans = 1
    split_k = shifts_x = shifts_y = a_is_y = False

    @property
    def x_size(self) -> int:
        return self.rows

    @property
    def y_size(self) -> int:
        return self.cols

    @property
    def name(self) -> str:
        return f"{'matvec ' if self.matvec else ''}{self.rows}x{self.cols}x{self.block_k}, {self.warps} warps"


@dataclass(frozen=True)
class FewRowsTile:
    """For the kernel of that name: `rows` x `cols` of the result. Each warp takes `unroll` times 128 of K in a step."""

    rows: int
    strips: int  # of weights
    halves: int  # 2 if half of their rows are gates
    K: int  # as a constant, it makes the distances between rows parts of the instructions
    warps: int
    unroll: int
    depth: int  # strips in a batch, of which two are held in registers
    native_decode: bool
    grouped: bool

    parts = spans = stages = 1
    partial = split_k = shifts_x = a_is_y = False
    shifts_y = True

    @property
    def cols(self) -> int:
        return STRIP * self.strips // self.halves

    @property
    def swaps(self) -> int:
        """1 where `a` is so much of what is read that its bank conflicts cost more than putting it back in order."""
        return int(self.rows == 16 and self.strips <= 3)

    @property
    def padded_cols(self) -> int:
        return next_power_of_2(self.cols)

    @property
    def block_k(self) -> int:
        return 128 * self.unroll * self.warps

    @property
    def x_size(self) -> int:
        return self.rows

    @property
    def y_size(self) -> int:
        return self.cols

    @property
    def name(self) -> str:
        return f"few rows {self.rows}x{self.cols}x{self.block_k}, {self.warps} warps"


@dataclass(frozen=True)
class HopperTile:
    """For the Hopper kernel: `consumers` warpgroups, each with 64 rows of X by `parts` times `y_size` rows of Y."""

    consumers: int
    parts: int
    y_size: int
    stages: int
    spans: int  # parts that lie side by side in the result; a gated pair counts once
    subtile: int  # columns that the epilogue handles at once
    tma_store: bool  # results leave by TMA, a subtile at a time; otherwise straight from registers
    swap: bool = False  # X is w and Y is a
    partial: bool = False
    promote: bool = False
    one_w_scale: bool = False  # a part lies within one row of square blocks
    blocks: int = 1  # of K, in a stage
    block_k: int = 128  # elements of K in a block
    resident: int = 1  # programs that fit on a multiprocessor
    shifts_x: bool = True  # a tile at this edge moves back over its neighbour, and is not masked
    shifts_y: bool = True
    instruction_k: int = 32  # elements of K in one wgmma instruction: 16 for a 16-bit operand
    overlapped: bool = False  # one part's epilogue runs while the other part is multiplied
    grouped: bool = False
    paired: bool = False  # swapped, with the gate and up rows of 32 columns for each consumer
    x_bits: int = 8

    native_decode = True

    @property
    def consumer_rows(self) -> int:
        """Of X, that are each a row or a column of the result."""
        return WARPGROUP_ROWS // 2 if self.paired else WARPGROUP_ROWS

    @property
    def a_is_y(self) -> bool:
        return self.swap

    @property
    def x_size(self) -> int:
        return self.consumer_rows * self.consumers

    @property
    def split_k(self) -> bool:
        return self.partial

    @property
    def rows(self) -> int:
        return self.y_size if self.swap else self.x_size

    @property
    def cols(self) -> int:
        return self.x_size if self.swap else self.spans * self.y_size

    @property
    def name(self) -> str:
        return f"hopper {self.rows}x{self.cols}"


AnyTile = Tile | FewRowsTile | HopperTile


class Plan(NamedTuple):
    tile: AnyTile
    splits: int  # of K
    reason: str

    @property
    def name(self) -> str:
        return self.tile.name + (f", K in {self.splits}" if self.tile.partial else "")
