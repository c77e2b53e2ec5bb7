"""A GEMM of a few rows, in one kernel that reads each weight once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.operand import decode_run, read_row, scale_of
from onepass.gemm.cpu.problem import INTEGER_CODES, Addresses, Operand, Problem
from onepass.quant.constants import BLOCK
from onepass.quant.cpu_math import code_model, decode
from onepass.quant.formats import format_of
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.math import add_any_order, by_type, f32, i32, row, widen_run
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

MOST_ROWS, MOST_INTEGER_ROWS = 6, 3


@by_type
def _read(target: Any, address: Any, of: Any, m: Any) -> Any:
    def integers(target: Any, address: int, of: Operand, m: int) -> None:
        widen_run(row_at(address, np.int8(0), m * of.stride, len(target)), target)

    def floats(target: Any, address: int, of: Operand, m: int) -> None:
        read_row(target, address, of, m, 0)

    return integers if target.dtype == types.int16 else floats


@by_type
def _dot(values: Any, weights: Any, mantissa: Any) -> Any:
    def integers(values: Any, weights: Any, mantissa: int) -> Any:
        total = i32(0)
        for k in range(len(weights)):
            total = i32(total + i32(i32(values[k]) * i32(weights[k])))
        return total

    def floats(values: Any, weights: Any, mantissa: int) -> Any:
        total = f32(0)
        for k in range(len(weights)):
            total = add_any_order(total, values[k] * decode(weights[k], mantissa))
        return total

    return integers if values.dtype == types.int16 else floats


@kernel
def gemm_few_rows(begin: int, end: int, addresses: Any, value: Any, code: Any, problem: Problem, cols: int) -> None:
    """An item is `cols` columns. `value` gives the type in which `a` is multiplied, and `code` that of `w`."""
    at, (M, step, a, w, epilogue) = Addresses(*addresses), problem
    N, K, blocks = epilogue.N, a.K, (a.K + step - 1) // step
    input_memory, (inputs,) = workspace(value, M * K, (True,))
    wide_memory, (accumulators, scales) = workspace(0.0, M * max(2 * cols, blocks), (True, True))
    run_memory, working = workspace(f32(0), max(step, cols), (True, True))
    spare, _ = working
    decoding = M > 1 and inputs.itemsize == 4  # once for all rows, into the nearest cache
    for m in range(M):
        _read(row(inputs, m, K, K), at.a, a, m)
        for block in range(blocks):
            scales[block * M + m] = scale_of(at.a_scale, a, m, block * step)
    for left in range(begin * cols, min(end * cols, N), cols):
        width = min(cols, N - left)
        for i in range(2 * M * cols):
            accumulators[i] = 0.0
        for half in range(epilogue.halves):
            for i in range(width):
                n = half * N + left + i
                for block in range(blocks):
                    k, depth = block * step, min(step, K - block * step)
                    codes = row_at(at.w, code, n * w.stride + k, depth)
                    scale, decoded = scale_of(at.w_scale, w, n, k), row(spare, 0, 0, depth)
                    if decoding:
                        decode_run(codes, decoded, w.mantissa)
                    for m in range(M):
                        values = row(inputs, m * K + k, 1, depth)
                        total = _dot(values, decoded, 0) if decoding else _dot(values, codes, w.mantissa)
                        accumulators[(2 * m + half) * cols + i] += total * (scales[block * M + m] * scale)
        for m in range(M):
            first, second = row(accumulators, 2 * m, cols, width), row(accumulators, 2 * m + 1, cols, width)
            finish(first, second, m, left, at, epilogue, working)
    release(run_memory)
    release(wide_memory)
    release(input_memory)


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    value = np.int16(0) if problem.a.kind == INTEGER_CODES else np.float32(0)
    cols, epilogue = 32 if results.out_scale is None else BLOCK, problem.epilogue
    work = cols * epilogue.halves * problem.M * (problem.a.K // 4 + 16)
    fixed = value, code_model(format_of(args.w.dtype)), problem, cols
    return spreading(gemm_few_rows, cdiv(epilogue.N, cols), work, (*args.tensors, *results), fixed)
