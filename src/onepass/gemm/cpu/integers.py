"""An INT8 GEMM in integers, with exact sums. No second copy of the weights is kept.

A thread transposes the weights of its block of columns into panels that stay in its cache, which costs about as much
as multiplying them by six rows. Then the rows pass by, a few tiles at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu import instructions
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.instructions import ROWS, Tile
from onepass.gemm.cpu.operand import scale_of
from onepass.gemm.cpu.problem import Addresses, Problem
from onepass.quant.constants import BLOCK
from onepass.runtime.compat.numba import COMPILER
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.math import f32, i32, outline, row
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

LEAST_ROWS = 3
CHOSEN = instructions.best(COMPILER.cpu_features.split(","))
_LANES, _COLS, _OFFSET = CHOSEN.lanes, CHOSEN.cols, CHOSEN.offset
_INPUT = np.int8(0) if CHOSEN.dot else np.int16(0)  # the type in which codes are multiplied
_CODE_BYTES = _INPUT.itemsize
_DEPTH = _LANES * CHOSEN.codes_per_word  # elements of K that are packed at once
_CHUNK = 4 * ROWS  # rows that share each reading of a panel
_MOST_ITEM_ROWS = 22 * _CHUNK


@intrinsic
def _pack_square(_: Any, source: Any, stride: Any, last: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        instructions.pack_square(builder, CHOSEN, *args)

    return types.void(*[types.intp] * 4), generate


@intrinsic
def _multiply_tile(_: Any, tile: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fields = (builder.extract_value(args[0], index) for index in range(len(Tile._fields)))
        instructions.multiply_tile(builder, CHOSEN, Tile._make(fields))

    return types.void(tile), generate


class _Chunk(NamedTuple):
    """_CHUNK rows of the input over one block of K, as `multiply_tile` takes them."""

    inputs: Any
    starts: Any
    scales: Any


@outline
def _pack(source: int, stride: int, width: int, K: int, panels: int, panel_bytes: int, spare: Any) -> None:
    """`width` rows of weights into panels. The end of a row goes through `spare`, so nothing past it is read."""
    whole = K // _DEPTH * _DEPTH
    for n in range(0, width, _LANES):
        first, count = source + n * stride, min(_LANES, width - n)
        target = panels + n // _COLS * panel_bytes + n % _COLS * 4
        for k in range(0, whole, _DEPTH):
            _pack_square(first + k, stride, first + (count - 1) * stride + k, target + k * _COLS * _CODE_BYTES)
        if whole < K:
            for r in range(count):
                rest = row_at(first, np.int8(0), r * stride + whole, K - whole)
                for k in range(len(rest)):
                    spare[r * _DEPTH + k] = rest[k]
            start = np.intp(spare.ctypes.data)
            _pack_square(start, _DEPTH, start + (count - 1) * _DEPTH, target + whole * _COLS * _CODE_BYTES)


@outline
def _take(codes: Any, inputs: Any) -> Any:
    """Copy codes, with zeros after them. Returns what takes the weights' offset out of their sums again."""
    total = i32(0)
    for k in range(len(codes)):
        inputs[k] = codes[k]
        total = i32(total + i32(codes[k]))
    for k in range(len(codes), len(inputs)):
        inputs[k] = 0
    return i32(-_OFFSET * total)


@outline
def _multiply(chunk: _Chunk, rows: int, words: int, panel: int, scales: int, out: int) -> None:
    stride, out_stride = len(chunk.inputs) // _CHUNK * _CODE_BYTES, 2 * BLOCK * 8
    inputs, starts = np.intp(chunk.inputs.ctypes.data), np.intp(chunk.starts.ctypes.data)
    for r in range(0, rows, ROWS):
        own, factors = inputs + r * stride, np.intp(chunk.scales.ctypes.data) + 8 * r
        _multiply_tile(
            Tile(own, stride, panel, words, starts + 4 * r, factors, scales, out + r * out_stride, out_stride)
        )


@kernel
def gemm_integers(begin: int, end: int, addresses: Any, problem: Problem, item_rows: int) -> None:
    """An item is `item_rows` rows of BLOCK columns."""
    at, (M, step, a, w, epilogue) = Addresses(*addresses), problem
    N, K, halves, down = epilogue.N, a.K, epilogue.halves, (M + item_rows - 1) // item_rows
    blocks, panel_bytes = (K + step - 1) // step, (K + _DEPTH - 1) // _DEPTH * _DEPTH * _COLS * _CODE_BYTES
    half_bytes, input_stride = BLOCK // _COLS * panel_bytes, step + 64  # which keeps rows in different cache sets
    panel_memory, (packed,) = workspace(i32(0), halves * half_bytes // 4, (True,))
    spare_memory, (spare,) = workspace(np.int8(0), _LANES * _DEPTH, (True,))
    input_memory, (inputs,) = workspace(_INPUT, _CHUNK * input_stride, (True,))
    start_memory, (starts,) = workspace(i32(0), _CHUNK, (True,))
    wide_memory, (accumulators, scales, factors) = workspace(0.0, 2 * BLOCK * max(_CHUNK, blocks), (True, True, True))
    run_memory, working = workspace(f32(0), BLOCK, (True, True))
    panels, chunk = np.intp(packed.ctypes.data), _Chunk(inputs, starts, factors)
    for item in range(begin, end):
        top, left = item % down * item_rows, item // down * BLOCK
        bottom, width = min(top + item_rows, M), min(BLOCK, N - left)
        for half in range(halves if item == begin or top == 0 else 0):
            first = half * N + left
            _pack(at.w + first * w.stride, w.stride, width, K, panels + half * half_bytes, panel_bytes, spare)
            for block in range(blocks):
                for n in range(width):
                    scales[(2 * block + half) * BLOCK + n] = scale_of(at.w_scale, w, first + n, block * step)
        for m in range(top, bottom, _CHUNK):
            rows = min(_CHUNK, bottom - m)
            for r in range(rows):
                sums = row(accumulators, r, 2 * BLOCK, halves * BLOCK)
                for n in range(len(sums)):
                    sums[n] = 0.0
            for block in range(blocks):
                k, depth = block * step, min(step, K - block * step)
                words = (depth * _CODE_BYTES + 3) // 4
                for r in range(rows):
                    codes = row_at(at.a, np.int8(0), (m + r) * a.stride + k, depth)
                    starts[r] = _take(codes, row(inputs, r, input_stride, 4 * words // _CODE_BYTES))
                    factors[r] = scale_of(at.a_scale, a, m + r, k)
                for half in range(halves):
                    for n in range(0, width, _COLS):
                        panel = panels + half * half_bytes + n // _COLS * panel_bytes + k * _COLS * _CODE_BYTES
                        by_column = np.intp(scales.ctypes.data) + 8 * ((2 * block + half) * BLOCK + n)
                        out = np.intp(accumulators.ctypes.data) + 8 * (half * BLOCK + n)
                        _multiply(chunk, rows, words, panel, by_column, out)
            for r in range(rows):
                gates, ups = row(accumulators, 2 * r, BLOCK, width), row(accumulators, 2 * r + 1, BLOCK, width)
                finish(gates, ups, m + r, left, at, epilogue, working)
    for memory in run_memory, wide_memory, start_memory, input_memory, spare_memory, panel_memory:
        release(memory)


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    across = cdiv(problem.epilogue.N, BLOCK)
    down = max(
        cdiv(problem.M, _MOST_ITEM_ROWS), min(cdiv(2 * torch.get_num_threads(), across), problem.M // (2 * _CHUNK))
    )
    item_rows = cdiv(cdiv(problem.M, down), ROWS) * ROWS
    work = (item_rows + ROWS) * BLOCK * problem.epilogue.halves * (problem.a.K // 64 + 4)
    items = cdiv(problem.M, item_rows) * across
    return spreading(gemm_integers, items, work, (*args.tensors, *results), (problem, item_rows))
