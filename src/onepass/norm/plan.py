"""Launch configurations for the norm kernels, from sizes and device facts alone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from onepass.norm.form import Form
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv, next_power_of_2
from onepass.runtime.tiling import Tiling, cut_row, held_rows

SEGMENT = 4096  # of a row that is split between programs
_LONGEST_STREAMED = 1 << 18  # bytes; a longer row would not stay in a multiprocessor's cache
_STAGE_BYTES = 200 << 10  # of a multiprocessor's shared memory, for the backward to load ahead into


@dataclass(frozen=True)
class ForwardTile:
    """A program takes `rows` rows, `chunks` pieces of `block` columns at a time: the whole row, unless `streamed`."""

    rows: int
    block: int
    chunks: int
    streamed: bool = False
    ahead: int = 0
    policy: bool = True
    precise: bool = True
    rare: bool = True


@dataclass(frozen=True)
class BackwardTile:
    """A program takes `rows` rows of `chunks` pieces of `block` columns at a time, loading `stages` - 1 steps ahead.

    With a `segment`, that is a strip of each row, and an earlier kernel has left at most `segments` sums for the row.
    """

    rows: int
    block: int
    chunks: int
    stages: int
    holds_weight: bool
    segment: int = 0
    segments: int = 0


class Plan(NamedTuple):
    tile: Any
    warps: int
    reason: str
    walkers: int = 0  # backward: the programs that share a group of rows
    resident: int = 256  # backward: threads that must fit on a multiprocessor


class Load(NamedTuple):
    """What the backward moves for each element."""

    itemsize: int  # the largest
    streamed_bytes: int  # all that is read, but the weight
    weight_bytes: int
    weight_changes: bool  # with every row
    sums: int  # gradients that are added up over rows


def forward(N: int, itemsize: int, align: int, F: Form, gpu: Device) -> Plan | None:
    """None for a row that is split. The number of rows plays no part, so a row cannot depend on its batch."""
    if held := held_rows(N, itemsize, align, gpu):
        return Plan(ForwardTile(*held[:3]), held.warps, "each row is read once and held in registers")
    if N * itemsize > _LONGEST_STREAMED:
        return None
    tile = ForwardTile(1, 1024 * 16 // itemsize, 2, streamed=True)
    return Plan(tile, 1024 // gpu.warp, "the row does not fit in registers, so it is read again from the cache")


def backward(groups: int, group_rows: int, N: int, load: Load, align: int, gpu: Device) -> Plan:
    # Live for each column: the sums, the weight, and two values of the row. Narrow rows do best within one warp.
    words = max(load.itemsize, 4) // 4
    per_thread = (32 if N <= 1024 and load.itemsize == 2 and load.sums < 3 else 16) // words
    if N > 512 * per_thread:
        block, segment = 256 * 16 // load.itemsize, max(16384, 4096 * cdiv(N, 4096 * 256))
        tile = BackwardTile(1, block, 1, 1, True, segment, next_power_of_2(cdiv(N, segment)))
        walkers = min(group_rows, cdiv(4 * gpu.units, groups * cdiv(N, block)))
        return Plan(tile, 256 // gpu.warp, "the row does not fit in registers, so it is read twice", walkers)
    threads, block, chunks = cut_row(N, load.itemsize, align, per_thread)
    total, resident = max(threads, 128), 512 if block // threads * chunks * words <= 16 else 256
    step_bytes = resident // threads * block * chunks * (load.streamed_bytes + load.weight_bytes * load.weight_changes)
    stages = min(3, 1 + _STAGE_BYTES // step_bytes) if gpu.sm >= 90 else 1
    walkers = min(cdiv(group_rows, total // threads), max(1, gpu.units * resident // total // groups))
    reason = "resident programs walk the rows and keep the weight gradients in registers"
    return Plan(BackwardTile(total // threads, block, chunks, stages, True), total // gpu.warp, reason, walkers, resident)


def parameter_grads(parts: int, N: int) -> Tiling:
    """The tile of the kernel that adds up the backward programs' parts."""
    if parts <= 32:
        return Tiling(8, 256, 4, "few parts, many columns")
    return Tiling(512, 16, 8, "narrow strips, so that all parts load at once")
