"""A GEMM of a few rows, in one kernel that reads each weight once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu import native
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.instructions import Dots
from onepass.gemm.cpu.operand import decode_run, read_block, scale_of
from onepass.gemm.cpu.problem import ACCUMULATORS, INTEGER_CODES, Addresses, Block, Problem
from onepass.quant.constants import BLOCK
from onepass.quant.cpu_math import code_model, decode
from onepass.quant.formats import format_of
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.emit import LINE
from onepass.runtime.cpu.lanes import LANES
from onepass.runtime.cpu.math import add_any_order, by_type, f32, float_of, i32, inline, round_up, row
from onepass.runtime.cpu.rows import address_of, release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

MOST_ROWS, MOST_INTEGER_ROWS = 6, 3


@inline
def _dot(values: Any, weights: Any, mantissa: int) -> Any:
    total = f32(0)
    for k in range(len(weights)):
        total = add_any_order(total, values[k] * decode(weights[k], mantissa))
    return total


@by_type
def _multiply(sums: Any, inputs: Any, weights: Any, width: Any, problem: Any, spare: Any) -> Any:
    """`weights` starts the first of `width` rows. For each, `sums` gets those of every block of K for every input."""

    def integers(sums: Any, inputs: Any, weights: Any, width: int, problem: Problem, spare: Any) -> None:
        M, step, w = problem.M, problem.step, problem.w
        dots = Dots(address_of(inputs), M, address_of(weights), width, w.stride, w.K, step, address_of(sums))
        native.dots(inputs[0], dots)

    def floats(sums: Any, inputs: Any, weights: Any, width: int, problem: Problem, spare: Any) -> None:
        M, step, w, done = problem.M, problem.step, problem.w, 0
        for n in range(width):
            for k in range(0, w.K, step):
                depth = min(step, w.K - k)
                codes, decoded = row(weights, n * w.stride + k, 1, depth), row(spare, 0, 0, depth)
                if M > 1:  # once for all rows, into the nearest cache
                    decode_run(codes, decoded, w.mantissa)
                for m in range(M):
                    values = row(inputs, m * round_up(w.K, LINE) + k, 1, depth)
                    sums[done + m] = _dot(values, decoded, 0) if M > 1 else _dot(values, codes, w.mantissa)
                done += M

    return floats if inputs.dtype == types.float32 else integers


@kernel
def gemm_few_rows(begin: int, end: int, addresses: Any, value: Any, code: Any, problem: Problem, cols: int) -> None:
    """An item is `cols` columns. `value` gives the type in which `a` is multiplied, and `code` that of `w`."""
    at, (M, step, a, w, epilogue) = Addresses(*addresses), problem
    N, stride, blocks = epilogue.N, round_up(a.K, LINE), (a.K + step - 1) // step
    input_memory, (inputs,) = workspace(value, M * stride, (True,))
    wide_memory, (sums, scales) = workspace(0.0, cols * blocks * M, (True, True))
    run_memory, (gates, ups, spare) = workspace(f32(0), max(step, M * cols), (True, True, True))
    read_block(value, address_of(inputs), stride * inputs.itemsize, at.a, a, Block(0, 0, M, a.K))
    for m in range(M):
        for block in range(blocks):
            scales[block * M + m] = scale_of(at.a_scale, a, m, block * step)
    for left in range(begin * cols, min(end * cols, N), cols):
        width = min(cols, N - left)
        for half in range(epilogue.halves):
            first, accumulators = half * N + left, ups if half else gates
            _multiply(sums, inputs, row_at(at.w, code, first * w.stride, 0), width, problem, spare)
            for m in range(M):
                for n in range(width):
                    total = 0.0
                    for block in range(blocks):
                        scale = scales[block * M + m] * scale_of(at.w_scale, w, first + n, block * step)
                        total += sums[(n * blocks + block) * M + m] * scale
                    rounded = float_of(i32(total)) if epilogue.out_kind == ACCUMULATORS else f32(total)
                    accumulators[m * round_up(width, LANES) + n] = rounded
        finish(gates, ups, Block(0, left, M, width), at, epilogue, spare)
    release(run_memory)
    release(wide_memory)
    release(input_memory)


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    value = native.INTEGERS.element(0) if problem.a.kind == INTEGER_CODES else np.float32(0)
    cols, epilogue = 32 if results.out_scale is None else BLOCK, problem.epilogue
    work = cols * epilogue.halves * problem.M * (problem.a.K // 4 + 16)
    fixed = value, code_model(format_of(args.w.dtype)), problem, cols
    return spreading(gemm_few_rows, cdiv(epilogue.N, cols), work, (*args.tensors, *results), fixed)
