"""Launch configurations for the conversion kernels."""

from dataclasses import dataclass
from typing import Any

from onepass.quant.constants import Group
from onepass.runtime.device import Device
from onepass.runtime.gpu.tiling import Tiling, elementwise
from onepass.runtime.layout import cdiv, next_power_of_2

LONGEST_HELD_ROW = 32768  # 32 values for each of 1024 threads


@dataclass(frozen=True)
class Pieces(Tiling):
    """One row, whose `block` is held as `chunks` pieces."""

    chunks: int

    @property
    def constants(self) -> dict[str, Any]:
        return {"BLOCK": self.block // self.chunks, "CHUNKS": self.chunks, "num_warps": self.warps}


def native_encode(gpu: Device) -> bool:
    """Whether Triton's cast to FP8 is known to round correctly. On sm_80 and sm_89 it truncates to float16 first."""
    return gpu.sm >= 90


def native_decode(gpu: Device) -> bool:
    return gpu.sm >= 89


def convert(M: int, N: int, group: Group, gpu: Device) -> Tiling:
    """For known scales. A tile never spans two columns of scales."""
    if group.cols:
        return Tiling(16 * gpu.warp // 32, group.cols, 4, "one column of scales to a tile")
    return elementwise(M, N, 16, gpu)


def measure_and_encode(N: int, group: Group, gpu: Device) -> Tiling | None:
    """A tile that holds whole groups, so that the input is read once; None if a group is too large for that."""
    if group.rows == 0 or (group.cols == 0 and N > LONGEST_HELD_ROW):
        return None
    reason = "each group is read once and held in registers"
    if group.rows > 1:
        return Tiling(group.rows, group.cols, 256 // gpu.warp, reason)
    block = group.cols or max(16, next_power_of_2(N))
    threads = max(128, block // (64 if gpu.sm >= 90 else 32))
    if block >= 4096 and N % 8 == 0 and (chunks := cdiv(N, 8 * threads)) * 8 * threads < block:
        return Pieces(1, chunks * 8 * threads, threads // gpu.warp, "each row is read once and held in pieces", chunks)
    threads = max(128, block // 32)
    return Tiling(max(1, 4096 // block), block, threads // gpu.warp, reason)


def measure(M: int, N: int, per_row: bool, gpu: Device) -> Tiling:
    """For the first of two reads. Large tiles leave few partial maxima to combine."""
    if per_row:
        return Tiling(1, 8192, 4, "the row does not fit in registers, so it is read twice")
    return elementwise(M, N, 64 if gpu.sm >= 90 else 32, gpu)  # 64 spills on sm_80
