"""A GEMM of many rows. INT8 has exact sums, and all else float32 ones. No second copy of the weights is kept.

A thread transposes the weights of its block of columns into panels that stay in its cache, which costs about as much
as multiplying them by six rows. Then the rows pass by, a few tiles at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu import instructions
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.instructions import ROWS, InstructionSet, Tile
from onepass.gemm.cpu.operand import read_row, scale_of
from onepass.gemm.cpu.problem import FLOAT_CODES, INTEGER_CODES, Addresses, Operand, Problem
from onepass.quant.constants import BLOCK
from onepass.quant.cpu_math import decode
from onepass.runtime.compat.numba import COMPILER
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.math import bits_of, by_type, f32, i32, outline, row
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

_FEATURES = COMPILER.cpu_features.split(",")
_INTEGERS, _CODES, _FLOATS = (
    instructions.best(each, _FEATURES) for each in (instructions.INTEGERS, instructions.FP8, instructions.FLOATS)
)
# The kernel is compiled for the type of the elements that it multiplies, which tells these apart.
_BY_ELEMENT = {numba.from_dtype(np.dtype(each.element)): each for each in (_INTEGERS, _CODES, _FLOATS)}
_CHUNK = 4 * ROWS  # rows that share each reading of a panel
_MOST_ITEM_ROWS = 22 * _CHUNK
_RUN = 256  # elements of K that are made ready for packing at once


@intrinsic
def _pack_square(_: Any, element: Any, source: Any, stride: Any, last: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        instructions.pack_square(builder, _BY_ELEMENT[element], *args[1:])

    return types.void(element, *[types.intp] * 4), generate


@intrinsic
def _multiply_tile(_: Any, element: Any, tile: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fields = (builder.extract_value(args[1], index) for index in range(len(Tile._fields)))
        instructions.multiply_tile(builder, _BY_ELEMENT[element], Tile._make(fields))

    return types.void(element, tile), generate


class _Sizes(NamedTuple):
    lanes: int
    cols: int
    depth: int  # elements of K in a packed square
    itemsize: int
    offset: int
    in_place: bool  # whether squares are packed from the stored codes


@by_type
def _sizes(element: Any) -> Any:
    chosen = _BY_ELEMENT[element]
    lanes, cols, itemsize, offset = chosen.lanes, chosen.cols, np.dtype(chosen.element).itemsize, chosen.offset
    in_place = chosen.integer and itemsize == 1
    return lambda element: _Sizes(lanes, cols, 4 * lanes // itemsize, itemsize, offset, in_place)


@by_type
def _read(target: Any, address: Any, of: Any, m: Any, k: Any) -> Any:
    """Fill `target` from column `k` of row `m`. Returns the sum of integers."""

    def integers(target: Any, address: int, of: Operand, m: int, k: int) -> Any:
        codes, total = row_at(address, np.int8(0), m * of.stride + k, len(target)), i32(0)
        for i in range(len(target)):
            target[i] = codes[i]
            total = i32(total + i32(codes[i]))
        return total

    def bfloat16(target: Any, address: int, of: Operand, m: int, k: int) -> Any:
        codes = row_at(address, np.uint8(0), m * of.stride + k, len(target))
        for i in range(len(target)):
            target[i] = bits_of(decode(codes[i], of.mantissa)) >> 16
        return i32(0)

    def floats(target: Any, address: int, of: Operand, m: int, k: int) -> Any:
        read_row(target, address, of, m, k)
        return i32(0)

    return {types.uint16: bfloat16, types.float32: floats}.get(target.dtype, integers)


@outline
def _take(target: Any, count: int, address: int, of: Operand, m: int, k: int) -> Any:
    """`_read` of `count` elements, with zeros after them."""
    for i in range(count, len(target)):
        target[i] = 0
    return _read(row(target, 0, 0, count), address, of, m, k)


@outline
def _pack(address: int, w: Operand, first: int, width: int, panels: int, panel_bytes: int, spare: Any) -> None:
    """`width` rows of weights into panels. What needs decoding goes through `spare`, as does the end of a row."""
    element, start = spare[0], np.intp(spare.ctypes.data)
    lanes, cols, depth, itemsize, _, in_place = _sizes(element)
    direct = w.K // depth * depth if in_place else 0
    for n in range(0, width, lanes):
        source, count = address + (first + n) * w.stride, min(lanes, width - n)
        target = panels + n // cols * panel_bytes + n % cols * 4
        for k in range(0, direct, depth):
            _pack_square(
                element, source + k, w.stride, source + (count - 1) * w.stride + k, target + k * cols * itemsize
            )
        for k in range(direct, w.K, _RUN):
            length = min(_RUN, w.K - k)
            for r in range(count):
                _take(row(spare, r, _RUN, (length + depth - 1) // depth * depth), length, address, w, first + n + r, k)
            for i in range(0, length, depth):
                square, stride = start + i * itemsize, _RUN * itemsize
                _pack_square(element, square, stride, square + (count - 1) * stride, target + (k + i) * cols * itemsize)


class _Chunk(NamedTuple):
    """_CHUNK rows of the input as `multiply_tile` takes them, with their starts and scales for each block of K."""

    inputs: Any
    starts: Any
    scales: Any


@outline
def _take_rows(chunk: _Chunk, at: Addresses, a: Operand, top: int, rows: int, step: int) -> None:
    stride, sizes = len(chunk.inputs) // _CHUNK, _sizes(chunk.inputs[0])
    per_word = 4 // sizes.itemsize
    for r in range(rows):
        for block, k in enumerate(range(0, a.K, step)):
            depth = min(step, a.K - k)
            words = row(chunk.inputs, r * stride + k, 1, (depth + per_word - 1) // per_word * per_word)
            total = _take(words, depth, at.a, a, top + r, k)
            chunk.starts[block * _CHUNK + r] = -sizes.offset * total  # which takes the weights' offset out again
            chunk.scales[block * _CHUNK + r] = scale_of(at.a_scale, a, top + r, k)


@outline
def _multiply(chunk: _Chunk, rows: int, block: int, k: int, depth: int, panel: int, scales: int, out: int) -> None:
    """Over the `block` that has `depth` elements from `k` on."""
    element, itemsize, out_stride = chunk.inputs[0], chunk.inputs.itemsize, 2 * BLOCK * 8
    stride, words = len(chunk.inputs) // _CHUNK * itemsize, (depth * itemsize + 3) // 4
    for r in range(0, rows, ROWS):
        inputs = np.intp(chunk.inputs.ctypes.data) + r * stride + k * itemsize
        starts = np.intp(chunk.starts.ctypes.data) + 4 * (block * _CHUNK + r)
        factors = np.intp(chunk.scales.ctypes.data) + 8 * (block * _CHUNK + r)
        tile = Tile(inputs, stride, panel, words, starts, factors, scales, out + r * out_stride, out_stride)
        _multiply_tile(element, tile)


@kernel
def gemm_many_rows(begin: int, end: int, addresses: Any, element: Any, problem: Problem, item_rows: int) -> None:
    """An item is `item_rows` rows of BLOCK columns."""
    at, (M, step, a, w, epilogue) = Addresses(*addresses), problem
    N, K, halves, down = epilogue.N, a.K, epilogue.halves, (M + item_rows - 1) // item_rows
    lanes, cols, square_depth, itemsize, _, _ = _sizes(element)
    blocks, panel_bytes = (
        (K + step - 1) // step,
        (K + square_depth - 1) // square_depth * square_depth * cols * itemsize,
    )
    half_bytes, input_stride = BLOCK // cols * panel_bytes, (K + 127 & -128) + 64  # rows in different cache sets
    panel_memory, (packed,) = workspace(i32(0), halves * half_bytes // 4, (True,))
    spare_memory, (spare,) = workspace(element, lanes * _RUN, (True,))
    input_memory, (inputs,) = workspace(element, _CHUNK * input_stride, (True,))
    start_memory, (starts,) = workspace(i32(0), _CHUNK * blocks, (True,))
    wide_memory, (accumulators, scales, factors) = workspace(0.0, 2 * BLOCK * max(_CHUNK, blocks), (True, True, True))
    run_memory, working = workspace(f32(0), BLOCK, (True, True))
    panels, chunk = np.intp(packed.ctypes.data), _Chunk(inputs, starts, factors)
    for item in range(begin, end):
        top, left = item % down * item_rows, item // down * BLOCK
        bottom, width = min(top + item_rows, M), min(BLOCK, N - left)
        for half in range(halves if item == begin or top == 0 else 0):
            first = half * N + left
            _pack(at.w, w, first, width, panels + half * half_bytes, panel_bytes, spare)
            for block in range(blocks):
                for n in range(width):
                    scales[(2 * block + half) * BLOCK + n] = scale_of(at.w_scale, w, first + n, block * step)
        for m in range(top, bottom, _CHUNK):
            rows = min(_CHUNK, bottom - m)
            for r in range(rows):
                sums = row(accumulators, r, 2 * BLOCK, halves * BLOCK)
                for n in range(len(sums)):
                    sums[n] = 0.0
            _take_rows(chunk, at, a, m, rows, step)
            for block in range(blocks):
                k, depth = block * step, min(step, K - block * step)
                for half in range(halves):
                    for n in range(0, width, cols):
                        panel = panels + half * half_bytes + n // cols * panel_bytes + k * cols * itemsize
                        by_column = np.intp(scales.ctypes.data) + 8 * ((2 * block + half) * BLOCK + n)
                        out = np.intp(accumulators.ctypes.data) + 8 * (half * BLOCK + n)
                        _multiply(chunk, rows, block, k, depth, panel, by_column, out)
            for r in range(rows):
                gates, ups = row(accumulators, 2 * r, BLOCK, width), row(accumulators, 2 * r + 1, BLOCK, width)
                finish(gates, ups, m + r, left, at, epilogue, working)
    for memory in run_memory, wide_memory, start_memory, input_memory, spare_memory, panel_memory:
        release(memory)


def _chosen(problem: Problem) -> InstructionSet:
    return {INTEGER_CODES: _INTEGERS, FLOAT_CODES: _CODES}.get(problem.a.kind, _FLOATS)


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    across, element = cdiv(problem.epilogue.N, BLOCK), _chosen(problem).element(0)
    for_the_threads = min(cdiv(2 * torch.get_num_threads(), across), problem.M // (2 * _CHUNK))
    item_rows = cdiv(cdiv(problem.M, max(cdiv(problem.M, _MOST_ITEM_ROWS), for_the_threads)), ROWS) * ROWS
    work = (item_rows + ROWS) * BLOCK * problem.epilogue.halves * (problem.a.K * element.itemsize // 64 + 4)
    items = cdiv(problem.M, item_rows) * across
    return spreading(gemm_many_rows, items, work, (*args.tensors, *results), (element, problem, item_rows))
