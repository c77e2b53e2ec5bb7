"""A GEMM of a few rows, in one kernel that reads each weight once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba import types

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu import native
from onepass.gemm.cpu.dots import DOT_COLS, Dots
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.operand import decode_run, dot, read_block, read_scales
from onepass.gemm.cpu.problem import ACCUMULATORS, INTEGER_CODES, Addresses, Block, Problem
from onepass.quant.constants import BLOCK
from onepass.quant.cpu_math import code_model
from onepass.quant.formats import format_of
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.emit import AHEAD, LINE
from onepass.runtime.cpu.lanes import LANES
from onepass.runtime.cpu.math import by_type, f32, float_of, fma, i32, keep_loops_short, outline, round_up, row
from onepass.runtime.cpu.rows import address_of, release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

MOST_ROWS = 6  # of floats
# Rows of INT8 that `many_rows`, which pads them to whole vectors, takes longer over. Short blocks of K favour it.
_INTEGER_ROWS, _INTEGER_ROWS_OF_SHORT_BLOCKS, _SHORT_BLOCK = {*range(13), *range(17, 21)}, range(9), 256
_LONGEST_PADDED, _FEWEST_UNPADDED = 1 << 16, 32
_ITEM_PRODUCTS = 1 << 18  # enough that the wait for an item's first weights counts for little
_MOST_COLS = 512


class _Models(NamedTuple):
    """A value of each type that the kernel is compiled for."""

    input: Any  # as it is multiplied
    code: Any  # of the weights
    sum: Any


@by_type
def _prepare(inputs: Any, excess: Any, problem: Any) -> Any:
    """Integers need their last lines as `Dots` takes them, and what the weights' offset adds to each block's sums."""

    def integers(inputs: Any, excess: Any, problem: Problem) -> None:
        M, step, K, offset = problem.M, problem.step, problem.a.K, native.sizes_of(inputs[0]).offset
        stride = round_up(K, LINE)
        for m in range(M):
            for k in range(0, K if offset else 0, step):
                block, total = row(inputs, m * stride + k, 1, min(step, stride - k)), i32(0)
                for i in range(len(block)):
                    total = i32(total + block[i])
                excess[k // step * M + m] = offset * total
            last = row(inputs, (m + 1) * stride - LINE, 1, LINE)
            for i in range(K % LINE - 1, -1, -1):
                last[i + stride - K], last[i] = last[i], 0

    return (lambda inputs, excess, problem: None) if inputs.dtype == types.float32 else integers


@by_type
def _multiply(sums: Any, inputs: Any, weights: Any, width: Any, problem: Any, spare: Any) -> Any:
    """`weights` starts the first of `width` rows. `sums` gets a padded row for each block of K and each input."""

    def integers(sums: Any, inputs: Any, weights: Any, width: int, problem: Problem, spare: Any) -> None:
        M, step, w, padded = problem.M, problem.step, problem.w, round_up(width, LANES)
        keep_loops_short()
        source, stride = address_of(inputs), round_up(w.K, LINE) * inputs.itemsize
        run = round_up(width, DOT_COLS) // DOT_COLS  # memory is quickest when each stream of addresses is unbroken
        apart, last = run * w.stride, address_of(weights) + (width - 1) * w.stride
        for n in range(run):
            codes, target = address_of(weights) + n * w.stride, address_of(sums) + 4 * n
            ahead = AHEAD if n * w.stride + AHEAD < apart else AHEAD + (DOT_COLS - 1) * apart  # in the next item
            for k in range(0, w.K, step):
                stop = min(k + step, w.K)
                dots = Dots(source, stride, M, codes, apart, last, ahead, k, stop, target, 4 * padded, 4 * run)
                native.multiply_rows(inputs[0], dots)
                target += 4 * M * padded

    def floats(sums: Any, inputs: Any, weights: Any, width: int, problem: Problem, spare: Any) -> None:
        M, step, w, padded = problem.M, problem.step, problem.w, round_up(width, LANES)
        for n in range(width):
            for block, k in enumerate(range(0, w.K, step)):
                depth = min(step, w.K - k)
                codes, decoded = row(weights, n * w.stride + k, 1, depth), row(spare, 0, 0, depth)
                if M > 1:  # once for all rows, into the nearest cache
                    decode_run(codes, decoded, w.mantissa)
                for m in range(M):
                    values = row(inputs, m * round_up(w.K, LINE) + k, 1, depth)
                    total = dot(values, decoded, 0) if M > 1 else dot(values, codes, w.mantissa)
                    sums[(block * M + m) * padded + n] = total

    return floats if inputs.dtype == types.float32 else integers


class _Scaling(NamedTuple):
    """Working rows of float64."""

    excess: Any  # for each block of K and each input
    by_row: Any  # likewise
    by_column: Any
    totals: Any


@outline
def _scale(target: Any, sums: Any, scaling: _Scaling, at: Addresses, problem: Problem, first: int, width: int) -> None:
    """Add up the blocks of `sums`, whose weights start at row `first`, into accumulators as `finish` takes them."""
    M, step, w, padded = problem.M, problem.step, problem.w, round_up(width, LANES)
    totals, by_column = row(scaling.totals, 0, 0, M * padded), scaling.by_column
    for i in range(len(totals)):
        totals[i] = 0.0
    for block, k in enumerate(range(0, w.K, step)):
        if k == 0 or w.group.cols:
            read_scales(row(by_column, 0, 0, width), at.w_scale, w, first, k)
        for m in range(M):
            own, total = row(sums, block * M + m, padded, padded), row(totals, m, padded, padded)
            excess, by_row = scaling.excess[block * M + m], scaling.by_row[block * M + m]
            if w.K <= step:  # with the roundings of `scale_tile`, so that INT8 gives a row the same bits in any batch
                for n in range(padded):
                    total[n] = f32(own[n] - excess) * f32(by_row * by_column[n])
            else:
                for n in range(padded):
                    total[n] = fma((own[n] - excess) * by_row, by_column[n], total[n])
    for i in range(len(totals)):
        target[i] = float_of(i32(totals[i])) if problem.epilogue.out_kind == ACCUMULATORS else f32(totals[i])


@kernel
def gemm_few_rows(begin: int, end: int, addresses: Any, models: _Models, problem: Problem, cols: int) -> None:
    """An item is `cols` columns."""
    keep_loops_short()
    at, (M, step, a, w, epilogue) = Addresses(*addresses), problem
    N, stride, blocks = epilogue.N, round_up(a.K, LINE), (a.K + step - 1) // step
    input_memory, (inputs,) = workspace(models.input, M * stride, (True,))
    sum_memory, (sums,) = workspace(models.sum, blocks * M * cols, (True,))
    wide_memory, wide = workspace(0.0, M * max(blocks, cols), (True, True, True, True))
    run_memory, (gates, ups, spare) = workspace(f32(0), max(step, M * cols), (True, True, True))
    scaling = _Scaling(*wide)
    read_block(models.input, address_of(inputs), stride * inputs.itemsize, at.a, a, Block(0, 0, M, a.K))
    _prepare(inputs, scaling.excess, problem)
    for block in range(blocks):
        read_scales(row(scaling.by_row, block, M, M), at.a_scale, a, 0, block * step)
    for left in range(begin * cols, min(end * cols, N), cols):
        width = min(cols, N - left)
        for half in range(epilogue.halves):
            first = half * N + left
            _multiply(sums, inputs, row_at(at.w, models.code, first * w.stride, 0), width, problem, spare)
            _scale(ups if half else gates, sums, scaling, at, problem, first, width)
        finish(gates, ups, Block(0, left, M, width), at, epilogue, spare)
    for memory in run_memory, wide_memory, sum_memory, input_memory:
        release(memory)


def suits(problem: Problem) -> bool:
    M, K = problem.M, problem.a.K
    if K > _LONGEST_PADDED:  # a panel would be far larger than a few such rows
        return M < _FEWEST_UNPADDED
    if problem.a.kind != INTEGER_CODES:
        return M <= MOST_ROWS
    return K >= LINE and M in (_INTEGER_ROWS if min(K, problem.step) > _SHORT_BLOCK else _INTEGER_ROWS_OF_SHORT_BLOCKS)


def _columns(problem: Problem, unit: int) -> int:
    """Of an item: a multiple of `unit`, such that the threads have equal shares."""
    N, threads = problem.epilogue.N, torch.get_num_threads()
    items = threads * max(cdiv(problem.M * N * problem.a.K, _ITEM_PRODUCTS * threads), cdiv(N, _MOST_COLS * threads))
    return cdiv(N, items * unit) * unit


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    input, sum = (native.INTEGERS.element(0), i32(0)) if problem.a.kind == INTEGER_CODES else (f32(0), f32(0))
    epilogue, cols = problem.epilogue, _columns(problem, 2 * LANES if results.out_scale is None else BLOCK)
    work = cols * epilogue.halves * problem.M * (problem.a.K // 4 + 16)
    fixed = _Models(input, code_model(format_of(args.w.dtype)), sum), problem, cols
    return spreading(gemm_few_rows, cdiv(epilogue.N, cols), work, (*args.tensors, *results), fixed)
