"""The epilogue on its own, for a panel of accumulators that PyTorch's GEMM has made."""

from typing import Any

from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.problem import Addresses, Epilogue
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.math import f32
from onepass.runtime.cpu.rows import release, workspace


@kernel
def gemm_finish(
    begin: int, end: int, accumulators: Any, at: Addresses, epilogue: Epilogue, top: int, left: int
) -> None:
    """`accumulators` is (1, rows, columns) of one panel, or (2, ...) for the gate and up halves."""
    memory, working = workspace(f32(0), accumulators.shape[2], (True, True))
    for i in range(begin, end):
        finish(accumulators[0, i], accumulators[-1, i], top + i, left, at, epilogue, working)
    release(memory)
