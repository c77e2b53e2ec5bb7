"""Launch configurations for the norm kernels, from sizes and device facts alone."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from onepass.runtime.device import Device
from onepass.runtime.gpu.tiling import Rows, Tiling, cut_rows, held_rows
from onepass.runtime.layout import cdiv, next_power_of_2

SEGMENT = 4096  # of a row that is split between programs
_LONGEST_STREAMED = 1 << 18  # bytes; a longer row would not stay in a multiprocessor's cache
_CACHED_RESULT = 30 << 20  # bytes that stay in an H100's L2 cache, if the input makes way
_FEW_STEPS = 3  # of a backward: one program takes them sooner than a second kernel could add up several programs' sums
_STAGE_BYTES = 200 << 10  # of a multiprocessor's shared memory, for the backward to load ahead into


@dataclass(frozen=True)
class ForwardTile(Rows):
    streamed: bool = False  # the pieces are one step along the row
    spares_cache: bool = False  # the input is evicted first


@dataclass(frozen=True)
class BackwardTile(Rows):
    """With a `segment`, a program takes a strip of each row, and an earlier kernel leaves up to `segments` sums."""

    stages: int  # it loads one fewer steps ahead
    holds_weight: bool = True
    segment: int = 0
    segments: int = 0


class ForwardPlan(NamedTuple):
    tile: ForwardTile
    reason: str


class BackwardPlan(NamedTuple):
    tile: BackwardTile
    reason: str
    walkers: int  # the programs that share a group of rows
    resident: int  # threads that must fit on a multiprocessor


class Load(NamedTuple):
    """What the backward moves for each element."""

    itemsize: int  # the largest
    streamed_bytes: int  # all that is read, but the weight
    weight_bytes: int
    weight_changes: bool  # with every row
    sums: int  # gradients that are added up over rows


def forward(M: int, N: int, itemsize: int, rotation: int = 1) -> ForwardPlan | None:
    """None for a row that is split. M has no say in the arithmetic, so a row's result cannot depend on its batch."""
    if held := held_rows(N, itemsize):
        if rotation > 1 and itemsize == 2 and 2048 < N <= 10240:  # idle registers would be rotated too
            held = cut_rows(N, next_power_of_2(cdiv(N, 40)), 8, least_threads=64)
        if held.block < rotation:  # a piece must hold whole groups
            held = cut_rows(N, rotation * itemsize // 16, 16 // itemsize)
        tile = ForwardTile(**asdict(held), spares_cache=M * N * itemsize <= _CACHED_RESULT)
        return ForwardPlan(tile, "each row is read once and held in registers")
    if N * itemsize > _LONGEST_STREAMED:
        return None
    tile = ForwardTile(1, 1024 * 16 // itemsize, 4, 4, 1024, streamed=True)
    return ForwardPlan(tile, "the row does not fit in registers, so it is read again from the cache")


def _walked_rows(N: int, load: Load) -> tuple[Rows, int, bool] | None:
    """The cut, the threads that fit on a multiprocessor, and whether the weight stays in registers.

    Each column needs registers for its sums, its weight and two values of the row.
    """
    vector, words = 16 // load.itemsize, max(load.itemsize, 4) // 4
    row_threads, few_registers = next_power_of_2(cdiv(N * words, 16)), words == 1 and load.sums < 3
    if few_registers and N <= 1024 and load.itemsize == 2 and N > 128:  # these do best within one warp
        return cut_rows(N, row_threads // 2, vector), 256, True
    if few_registers and 128 <= row_threads <= 1024 and N <= 9 * row_threads:  # just above a power of two
        return cut_rows(N, row_threads // 4, 4), 256, True
    if row_threads <= 512:
        return cut_rows(N, row_threads, vector), 512, True
    return (cut_rows(N, 512, 4), 512, False) if few_registers and N <= 512 * 20 else None


def backward(groups: int, group_rows: int, N: int, load: Load, gpu: Device) -> BackwardPlan:
    walked = _walked_rows(N, load)
    cut, resident, holds = walked or (Rows(1, 256 * 16 // load.itemsize, 1, 1, 256), 512, True)
    loaded = load.streamed_bytes + load.weight_bytes * (load.weight_changes or not holds)
    step_bytes = resident // cut.threads * cut.rows * cut.block * cut.chunks * loaded
    stages, strips = min(3, 1 + _STAGE_BYTES // step_bytes) if gpu.sm >= 90 else 1, cdiv(N, cut.block * cut.chunks)
    walkers = min(cdiv(group_rows, cut.rows), max(1, gpu.units * resident // cut.threads // (groups * strips)))
    if cdiv(group_rows, cut.rows) <= _FEW_STEPS:
        walkers = 1
    if walked:
        reason = "resident programs walk the rows and keep the weight gradients in registers"
        return BackwardPlan(BackwardTile(**asdict(cut), stages=stages, holds_weight=holds), reason, walkers, resident)
    segment = max(16384, 4096 * cdiv(N, 4096 * 256))
    tile = BackwardTile(**asdict(cut), stages=stages, segment=segment, segments=next_power_of_2(cdiv(N, segment)))
    return BackwardPlan(tile, "the row does not fit in registers, so it is read twice", walkers, resident)


def parameter_grads(parts: int) -> Tiling:
    """The tile of the kernel that adds up the backward programs' parts."""
    rows = next((rows for rows in (8, 32, 128) if parts <= rows), 512)
    return Tiling(rows, max(16, 2048 // rows), 8 if rows == 512 else 4, "narrow strips, so that all parts load at once")
