"""The plans that families share: which part of a matrix one program gets."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from onepass.runtime.device import Device
from onepass.runtime.layout import alignment, cdiv, next_power_of_2


@dataclass(frozen=True)
class Tiling:
    rows: int
    block: int
    warps: int
    reason: str

    def programs(self, M: int, N: int) -> int:
        return cdiv(M, self.rows) * cdiv(N, self.block)

    @property
    def constants(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "BLOCK": self.block, "num_warps": self.warps}


def row_alignment(M: int, N: int, *strides: int) -> int:
    """The ALIGN constant of a tiled kernel. A single row needs none, which spares a compilation for each length."""
    return alignment(N, *strides) if M > 1 else 1


def elementwise(M: int, N: int, per_thread: int, gpu: Device) -> Tiling:
    """Tiles of four warps with `per_thread` elements for each thread. A dense tensor comes as one long row."""
    size = 4 * gpu.warp * per_thread
    if M == 1:
        return Tiling(1, size, 4, "dense memory, read as one row")
    block = min(size, max(16, next_power_of_2(N)))
    while block > 128 and cdiv(N, block) * block > 1.15 * N:  # the last tile of each row would be too empty
        block //= 2
    return Tiling(size // block, block, 4, "rows, read in place")


class HeldRows(NamedTuple):
    """A program holds `rows` rows, each as `chunks` pieces of `block` columns."""

    rows: int
    block: int
    chunks: int
    warps: int


def cut_row(N: int, itemsize: int, align: int, per_thread: int) -> tuple[int, int, int]:
    """Threads for a row, block and chunks: the fewest threads that hold it with at most `per_thread` values each."""
    vector = min(16 // itemsize, max(align, 4))
    threads = next_power_of_2(cdiv(N, per_thread))
    threads = max(threads, min(4, next_power_of_2(cdiv(N, vector))))  # neighbours should share 64 bytes
    return threads, threads * vector, cdiv(N, threads * vector)


def held_rows(N: int, itemsize: int, align: int, gpu: Device) -> HeldRows | None:
    """None if a row would take more than half of a multiprocessor's registers."""
    per_thread = 128 // max(itemsize, 4)
    if N > 1024 * per_thread:
        return None
    threads, block, chunks = cut_row(N, itemsize, align, per_thread)
    total = max(threads, 128)
    rows = total // threads * (2 if 2 * chunks * block <= per_thread * threads else 1)
    return HeldRows(rows, block, chunks, total // gpu.warp)
