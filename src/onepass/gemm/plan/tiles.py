"""The configurations that the product kernels are compiled for, and a plan that names one."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tile:
    """For the portable kernels: `rows` x `cols` of the result, `depth` terms a step."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    matvec: bool = False
    swap: bool = False  # multiply w by a, so that decoded weights are the operand that stays in registers
    partial: bool = False  # leave the sums for the finishing kernel
    promote: bool = False  # add each step's product to float32 apart, because the matrix unit's own sums are short
    wide: bool = False  # 64-bit integer sums
    native_fp8: bool = False
    native_decode: bool = False

    @property
    def name(self) -> str:
        return f"{'matvec ' if self.matvec else ''}{self.rows}x{self.cols}x{self.depth}, {self.warps} warps"


@dataclass(frozen=True)
class HopperTile:
    """For the Hopper kernel: `consumers` warpgroups, each with 64 rows of X by `parts` times `width` rows of Y."""

    consumers: int
    parts: int
    width: int
    stages: int
    spans: int  # parts that lie side by side in the result; a gated pair counts once
    piece: int  # columns that the epilogue handles at once
    staged: bool  # results leave by TMA, a piece at a time; otherwise straight from registers
    swap: bool = False  # X is w and Y is a
    partial: bool = False
    promote: bool = False
    one_w_scale: bool = False  # a part lies within one row of (128, 128) blocks
    depth: int = 1  # blocks in a stage
    resident: int = 1  # programs that fit on a multiprocessor
    movable: bool = True  # a tile may start at any row of Y
    instruction: int = 32  # terms that one matrix instruction adds up: 16 for a 16-bit operand
    overlapped: bool = False  # one part's epilogue runs while the other part is multiplied
    terms: int = 128  # in a block

    @property
    def rows(self) -> int:
        return self.width if self.swap else 64 * self.consumers

    @property
    def cols(self) -> int:
        return 64 * self.consumers if self.swap else self.spans * self.width

    @property
    def name(self) -> str:
        return f"hopper {self.rows}x{self.cols}"


@dataclass(frozen=True)
class Plan:
    tile: Any  # Tile or HopperTile
    splits: int  # shares of K
    reason: str

    @property
    def name(self) -> str:
        return self.tile.name + (f", K in {self.splits}" if self.tile.partial else "")
