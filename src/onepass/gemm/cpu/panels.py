"""A product of many rows: Numba decodes panels and finishes them, and PyTorch's float32 product multiplies.

Codes are exact in float32, and so is a sum of up to 1024 INT8 products. Panels keep the extra memory bounded.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.gemm.cpu.finish import Epilogue, finish
from onepass.gemm.cpu.operand import Operand, read_row, scale_of
from onepass.runtime import control
from onepass.runtime.cpu.compile import address, kernel
from onepass.runtime.cpu.math import f32
from onepass.runtime.cpu.rows import release, workspace
from onepass.runtime.cpu.threads import spreading

PANEL = 1024


@kernel
def gemm_decode(begin: int, end: int, panel: Any, codes_at: int, of: Operand, top: int, k: int) -> None:
    for i in range(begin, end):
        read_row(panel[i], codes_at, of, top + i, k)


@kernel
def gemm_accumulate(
    begin: int, end: int, part: Any, sums: Any, addresses: Any, a: Operand, w: Operand, top: int, left: int, k: int
) -> None:
    memory, (scales,) = workspace(0.0, part.shape[1], (True,))
    for n in range(len(scales)):
        scales[n] = scale_of(addresses[3], w, left + n, k)
    for i in range(begin, end):
        source, target, factor = part[i], sums[i], scale_of(addresses[1], a, top + i, k)
        for n in range(len(source)):
            target[n] = (target[n] if k else 0.0) + source[n] * (factor * scales[n])
    release(memory)


@kernel
def gemm_finish(begin: int, end: int, sums: Any, addresses: Any, e: Epilogue, top: int, left: int) -> None:
    """`sums` is (1, rows, columns) of one panel, or (2, ...) for the gate and up halves."""
    memory, working = workspace(f32(0), sums.shape[2], (True, True))
    for i in range(begin, end):
        finish(sums[0, i], sums[-1, i], top + i, left, addresses, e, working)
    release(memory)


def bind(like: Sequence[Any], a: Operand, w: Operand, e: Epilogue, M: int, step: int) -> Callable[..., None]:
    spread = cache(spreading)

    def decoded(codes_at: int, of: Operand, top: int, rows: int, k: int) -> Tensor:
        panel = np.empty((rows, min(step, of.K - k)), np.float32)
        spread(gemm_decode, *panel.shape)(panel, codes_at, of, top, k)
        return torch.from_numpy(panel)

    def add_up(sums: Any, addresses: tuple[int, ...], top: int, left: int) -> None:
        (rows, cols), part = sums.shape, np.empty(sums.shape, np.float32)
        for k in range(0, a.K, step):
            x, y = decoded(addresses[0], a, top, rows, k), decoded(addresses[2], w, left, cols, k)
            control.note_kernel(
                "torch.mm", "PyTorch's float32 product multiplies the decoded panels", {"K": x.shape[1]}
            )
            torch.mm(x, y.T, out=torch.from_numpy(part))
            spread(gemm_accumulate, rows, cols)(part, sums, addresses, a, w, top, left, k)

    def fill(*tensors: Tensor | None) -> None:
        addresses = tuple(map(address, tensors))
        for top in range(0, M, PANEL):
            for left in range(0, e.N, PANEL):
                rows, cols = min(PANEL, M - top), min(PANEL, e.N - left)
                sums = (np.empty if a.K else np.zeros)((e.halves, rows, cols))
                for half in range(e.halves):
                    add_up(sums[half], addresses, top, half * e.N + left)
                spread(gemm_finish, rows, 4 * cols)(sums, addresses, e, top, left)

    return fill
