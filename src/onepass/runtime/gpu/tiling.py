"""The plans that families share: which part of a matrix one program gets."""

from dataclasses import dataclass, replace
from typing import Any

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


@dataclass(frozen=True)
class Rows:
    """A program takes `rows` rows as `chunks` pieces of `block` columns, of which the last `edges` may pass the end."""

    rows: int
    block: int
    chunks: int
    edges: int
    threads: int


def cut_rows(N: int, row_threads: int, vector: int, least_threads: int = 128) -> Rows:
    """For `row_threads` threads to a row, which each take `vector` neighbours in a piece."""
    row_threads = max(row_threads, min(4, next_power_of_2(cdiv(N, vector))))  # neighbours should share 64 bytes
    block, threads = row_threads * vector, max(row_threads, least_threads)
    return Rows(threads // row_threads, block, cdiv(N, block), int(N % block > 0), threads)


def held_rows(N: int, itemsize: int) -> Rows | None:
    """64 bytes a thread, or 80 to stay within a warp or to halve a large program.

    None if the row would take over half of a multiprocessor's registers.
    """
    if N * max(itemsize, 4) > 128 * 1024:
        return None
    row_threads = next_power_of_2(cdiv(N * itemsize, 64))
    if (row_threads == 64 or row_threads >= 512) and N * itemsize <= 40 * row_threads:
        row_threads //= 2
    cut = cut_rows(N, min(row_threads, 1024), min(16 // itemsize, 4 if N % 2 else 8))
    return replace(cut, rows=2 * cut.rows) if cut.chunks == 1 else cut
