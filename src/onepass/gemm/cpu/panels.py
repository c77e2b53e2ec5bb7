"""A GEMM of many rows: Numba decodes panels and finishes them, and PyTorch's float32 GEMM multiplies.

It serves FP8 and 16-bit inputs, whose values are exact in float32. Panels keep the extra memory bounded.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.operand import read_row, scale_of
from onepass.gemm.cpu.problem import Addresses, Epilogue, Operand, Problem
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
    begin: int, end: int, part: Any, accumulators: Any, at: Addresses, problem: Problem, top: int, left: int, k: int
) -> None:
    memory, (scales,) = workspace(0.0, part.shape[1], (True,))
    for n in range(len(scales)):
        scales[n] = scale_of(at.w_scale, problem.w, left + n, k)
    for i in range(begin, end):
        source, target, factor = part[i], accumulators[i], scale_of(at.a_scale, problem.a, top + i, k)
        for n in range(len(source)):
            target[n] = (target[n] if k else 0.0) + source[n] * (factor * scales[n])
    release(memory)


@kernel
def gemm_finish(
    begin: int, end: int, accumulators: Any, at: Addresses, epilogue: Epilogue, top: int, left: int
) -> None:
    """`accumulators` is (1, rows, columns) of one panel, or (2, ...) for the gate and up halves."""
    memory, working = workspace(f32(0), accumulators.shape[2], (True, True))
    for i in range(begin, end):
        finish(accumulators[0, i], accumulators[-1, i], top + i, left, at, epilogue, working)
    release(memory)


def bind(problem: Problem) -> Callable[..., None]:
    (M, step, a, w, epilogue), spread = problem, cache(spreading)

    def decoded(codes_at: int, of: Operand, top: int, rows: int, k: int) -> Tensor:
        panel = np.empty((rows, min(step, of.K - k)), np.float32)
        spread(gemm_decode, *panel.shape)(panel, codes_at, of, top, k)
        return torch.from_numpy(panel)

    def accumulate(accumulators: Any, at: Addresses, top: int, left: int) -> None:
        (rows, cols), part = accumulators.shape, np.empty(accumulators.shape, np.float32)
        for k in range(0, a.K, step):
            x, y = decoded(at.a, a, top, rows, k), decoded(at.w, w, left, cols, k)
            control.note_kernel("torch.mm", "PyTorch's float32 GEMM multiplies the decoded panels", {"K": x.shape[1]})
            torch.mm(x, y.T, out=torch.from_numpy(part))
            spread(gemm_accumulate, rows, cols)(part, accumulators, at, problem, top, left, k)

    def fill(*tensors: Tensor | None) -> None:
        at = Addresses._make(map(address, tensors))
        for top in range(0, M, PANEL):
            for left in range(0, epilogue.N, PANEL):
                rows, cols = min(PANEL, M - top), min(PANEL, epilogue.N - left)
                accumulators = (np.empty if a.K else np.zeros)((epilogue.halves, rows, cols))
                for half in range(epilogue.halves):
                    accumulate(accumulators[half], at, top, half * epilogue.N + left)
                spread(gemm_finish, rows, 4 * cols)(accumulators, at, epilogue, top, left)

    return fill
