"""A product of a few rows, in one kernel that reads each weight once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import types

from onepass.gemm.cpu.finish import STRIP_COLS, Epilogue, finish
from onepass.gemm.cpu.operand import Operand, decode_run, read_row, scale_of
from onepass.quant.cpu_math import code_model, decode
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.math import add_any_order, by_type, f32, i32, row, widen_run
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

MOST_ROWS = 12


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
def gemm_few_rows(
    begin: int, end: int, addresses: Any, models: Any, a: Operand, w: Operand, e: Epilogue, M: int, step: int, cols: int
) -> None:
    """An item is `cols` columns. `models` are of a value of `a` as it is multiplied, and of a code of `w`."""
    K, blocks = a.K, (a.K + step - 1) // step
    input_memory, (inputs,) = workspace(models[0], M * K, (True,))
    sum_memory, (sums, scales) = workspace(0.0, M * max(2 * cols, blocks), (True, True))
    run_memory, working = workspace(f32(0), max(step, cols), (True, True))
    decoding = M > 1 and inputs.itemsize == 4  # once for all rows, into the nearest cache
    for m in range(M):
        _read(row(inputs, m, K, K), addresses[0], a, m)
        for block in range(blocks):
            scales[block * M + m] = scale_of(addresses[1], a, m, block * step)
    for left in range(begin * cols, min(end * cols, e.N), cols):
        width = min(cols, e.N - left)
        for i in range(2 * M * cols):
            sums[i] = 0.0
        for half in range(e.halves):
            for i in range(width):
                n = half * e.N + left + i
                for block in range(blocks):
                    k, depth = block * step, min(step, K - block * step)
                    codes = row_at(addresses[2], models[1], n * w.stride + k, depth)
                    scale, decoded = scale_of(addresses[3], w, n, k), row(working[0], 0, 0, depth)
                    if decoding:
                        decode_run(codes, decoded, w.mantissa)
                    for m in range(M):
                        values = row(inputs, m * K + k, 1, depth)
                        total = _dot(values, decoded, 0) if decoding else _dot(values, codes, w.mantissa)
                        sums[(2 * m + half) * cols + i] += total * (scales[block * M + m] * scale)
        for m in range(M):
            finish(row(sums, 2 * m, cols, width), row(sums, 2 * m + 1, cols, width), m, left, addresses, e, working)
    release(run_memory)
    release(sum_memory)
    release(input_memory)


def bind(like: Sequence[Any], a: Operand, w: Operand, e: Epilogue, M: int, step: int) -> Callable[..., None]:
    value = np.int16(0) if like[0].dtype == torch.int8 else np.float32(0)
    code, cols = code_model(like[2].dtype), 32 if like[8] is None else STRIP_COLS
    work = cols * e.halves * M * (a.K // 4 + 16)
    return spreading(gemm_few_rows, cdiv(e.N, cols), work, like, ((value, code), a, w, e, M, step, cols))
