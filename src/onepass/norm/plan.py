"""Launch configurations for the norm kernels, from sizes and device facts alone."""

from dataclasses import dataclass
from typing import Any

from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv, next_power_of_2
from onepass.runtime.tiling import Tiling


@dataclass(frozen=True)
class Plan:
    """A program holds `rows` rows, each as `chunks` pieces of `block` columns; with no chunks it streams them.

    Chunks let a width such as 3072 or 5120 fill its registers, where one power of two would leave up to half idle.
    """

    rows: int
    block: int
    chunks: int
    warps: int
    reason: str
    programs: int = 0  # backward: how many programs share the rows
    stages: int = 1  # backward: how many steps ahead it loads

    @property
    def constants(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "BLOCK": self.block, "CHUNKS": self.chunks, "num_warps": self.warps}


def _cut(N: int, vector: int, per_thread: int) -> tuple[int, int, int]:
    """Threads for a row, block and chunks: the fewest threads that hold it with at most `per_thread` values each."""
    threads = next_power_of_2(cdiv(N, per_thread))
    threads = max(threads, min(4, next_power_of_2(cdiv(N, vector))))  # neighbours should share 64 bytes
    return threads, threads * vector, cdiv(N, threads * vector)


def forward(N: int, itemsize: int, gpu: Device) -> Plan:
    """The number of rows plays no part, so a row's result cannot depend on the size of its batch."""
    vector, per_thread = 16 // itemsize, 128 // max(itemsize, 4)
    if N > 1024 * per_thread:  # half of a multiprocessor's registers
        return Plan(1, 4096, 0, 512 // gpu.warp, "the row does not fit in registers, so it is streamed")
    threads, block, chunks = _cut(N, vector, per_thread)
    total = max(threads, 128)
    rows = total // threads * (2 if 2 * chunks * vector <= per_thread else 1)
    return Plan(rows, block, chunks, total // gpu.warp, "each row is read once and held in registers")


def backward(M: int, N: int, itemsize: int, gpu: Device) -> Plan:
    """With `block * chunks < N`, programs take strips of columns, and an earlier kernel sums each row."""
    # Five values a column are live: two sums, the weight, and two of the row. Narrow rows do best within one warp.
    vector, per_thread = 16 // itemsize, (128 if N <= 1024 and itemsize == 2 else 64) // max(itemsize, 4)
    if N > 512 * per_thread:
        block = 256 * vector
        programs = min(M, cdiv(4 * gpu.units, cdiv(N, block)))
        return Plan(1, block, 1, 256 // gpu.warp, "the row does not fit in registers, so it is read twice", programs)
    threads, block, chunks = _cut(N, vector, per_thread)
    total, resident = max(threads, 128), 512 if chunks * vector * max(itemsize, 4) <= 64 else 256
    programs = min(cdiv(M, total // threads), gpu.units * resident // total)
    reason = "resident programs walk the rows and keep the weight gradients in registers"
    return Plan(total // threads, block, chunks, total // gpu.warp, reason, programs, 3 if gpu.sm >= 90 else 1)


def parameter_grads(N: int) -> Tiling:
    """The tile of the kernel that adds up the backward programs' parts."""
    if N > 16384:
        return Tiling(8, 256, 4, "few parts, many columns")
    return Tiling(512, 16, 8, "narrow strips, so that all parts load at once")
