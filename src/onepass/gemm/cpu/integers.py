"""An INT8 GEMM in integers, on the codes as they are stored. Nothing saturates, and no weight is copied.

With AVX-512 VNNI, bytes are multiplied four at a time. That instruction takes one operand unsigned, so 128 is added to
each weight, and 128 times the sum of the inputs is taken off again. Elsewhere the inputs are widened to 16 bits and
products are added in pairs, which LLVM turns into `vpmaddwd` on x86. A few rows of `a` stay in the nearest cache while
a block of `w` passes by them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.operand import scale_of
from onepass.gemm.cpu.problem import Addresses, Problem
from onepass.quant.constants import BLOCK
from onepass.runtime.compat.numba import COMPILER
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.math import f32, i32, outline, row
from onepass.runtime.cpu.rows import release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

_VNNI = "+avx512vnni" in COMPILER.cpu_features.split(",")
_INPUT = np.int8(0) if _VNNI else np.int16(0)  # the type in which `a` is multiplied
_OFFSET = 128 if _VNNI else 0
# A tile has an accumulator register for each result, and as many results as a register has 32-bit lanes.
_LANES = 16 if "+avx512bw" in COMPILER.cpu_features.split(",") else 8
ROWS = 4
_COLS, _DEPTH = _LANES // ROWS, 4 * _LANES // _INPUT.itemsize  # of a tile, and the elements of K in one of its steps
_ITEM_ROWS = 128
_I32 = ir.IntType(32)


def _picked(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _pair_sums(builder: Any, first: Any, second: Any, count: int, apart: int = 1) -> Any:
    """Of the `count` lanes of two vectors, in groups of twice `apart`: each one's first half plus its second."""
    lower = [lane for lane in range(count) if not lane & apart]
    halves = (_picked(builder, first, second, [lane + offset for lane in lower]) for offset in (0, apart))
    return builder.add(*halves)


def _add_products(builder: Any, total: Any, inputs: Any, weights: Any) -> Any:
    if not _VNNI:
        product = builder.mul(*(builder.sext(each, ir.VectorType(_I32, _DEPTH)) for each in (inputs, weights)))
        return builder.add(total, _pair_sums(builder, product, product, _DEPTH))
    signature = ir.FunctionType(total.type, [total.type] * 3)
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512.vpdpbusd.512")
    unsigned = builder.xor(weights, weights.type([-_OFFSET] * _DEPTH))
    return builder.call(function, [total, *(builder.bitcast(each, total.type) for each in (unsigned, inputs))])


@intrinsic
def _multiply_tile(_: Any, a: Any, a_stride: Any, w: Any, steps: Any, out: Any) -> Any:
    """Multiply ROWS rows of inputs at address `a` by the rows of int8 at the addresses `w`, over `steps` of K.

    The results go to rows of int32 at `out`. `a_stride` is in bytes, and the rows at `out` are BLOCK apart.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (a, a_stride, w, steps, out), size = args, context.get_value_type(types.intp)

        def vector_at(address: Any, bits: int, count: int) -> Any:
            return builder.inttoptr(address, ir.VectorType(ir.IntType(bits), count).as_pointer())

        def loaded(start: Any, bits: int, step: Any) -> Any:
            return builder.load(builder.gep(vector_at(start, bits, _DEPTH), [step]), align=1)

        rows = [builder.add(a, builder.mul(a_stride, size(index))) for index in range(ROWS)]
        totals = [cgutils.alloca_once_value(builder, ir.VectorType(_I32, _LANES)(None)) for _ in range(_LANES)]
        with cgutils.for_range(builder, steps) as loop:
            weights = [loaded(start, 8, loop.index) for start in cgutils.unpack_tuple(builder, w)]
            inputs = (loaded(start, 8 * _INPUT.itemsize, loop.index) for start in rows)
            for total, pair in zip(totals, ((x, y) for x in inputs for y in weights), strict=True):
                builder.store(_add_products(builder, builder.load(total), *pair), total)
        vectors = [builder.load(total) for total in totals]
        while len(vectors) > 1:  # each round halves the lanes of every result, until one vector has them all
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [_pair_sums(builder, *pair, 2 * _LANES, len(vectors) // 2) for pair in pairs]
        (results,) = vectors
        for index in range(ROWS):
            part = _picked(builder, results, results, list(range(index * _COLS, (index + 1) * _COLS)))
            builder.store(part, vector_at(builder.add(out, size(4 * BLOCK * index)), 32, _COLS), align=4)

    return types.void(types.intp, types.intp, w, types.intp, types.intp), generate


@outline
def _multiply(sums: Any, inputs: Any, depth: int, w_at: int, w_stride: int, width: int) -> None:
    """ROWS rows of `depth` in `inputs`, by `width` rows of weights. The rows of `sums` are BLOCK apart."""
    steps, last, a_stride = depth // _DEPTH, w_at + (width - 1) * w_stride, len(inputs) // ROWS
    for n in range(0, width, _COLS):
        first = w_at + n * w_stride  # past the edge, the last row is read again
        rows = first, min(first + w_stride, last), min(first + 2 * w_stride, last), min(first + 3 * w_stride, last)
        _multiply_tile(inputs.ctypes.data, inputs.itemsize * a_stride, rows[:_COLS], steps, sums.ctypes.data + 4 * n)
    for r in range(ROWS if _OFFSET else 0):
        values, mine, total = row(inputs, r, a_stride, steps * _DEPTH), row(sums, r, BLOCK, width), i32(0)
        for k in range(len(values)):
            total = i32(total + i32(values[k]))
        for n in range(width):
            mine[n] -= i32(_OFFSET * total)
    for n in range(width if depth % _DEPTH else 0):
        codes = row_at(w_at, np.int8(0), n * w_stride, depth)
        for r in range(ROWS):
            for k in range(steps * _DEPTH, depth):
                sums[r * BLOCK + n] += i32(inputs[r * a_stride + k]) * i32(codes[k])


@outline
def _copy(source: Any, target: Any) -> None:
    for k in range(len(source)):
        target[k] = source[k]


@outline
def _accumulate(target: Any, sums: Any, factor: float, scales: Any, first: bool) -> None:
    for n in range(len(target)):
        target[n] = (0.0 if first else target[n]) + sums[n] * (factor * scales[n])


@kernel
def gemm_integers(begin: int, end: int, addresses: Any, problem: Problem) -> None:
    """An item is up to _ITEM_ROWS rows of BLOCK columns."""
    at, (M, step, a, w, epilogue) = Addresses(*addresses), problem
    N, K, halves, down = epilogue.N, a.K, epilogue.halves, (M + _ITEM_ROWS - 1) // _ITEM_ROWS
    blocks = (K + step - 1) // step
    input_memory, (inputs,) = workspace(_INPUT, ROWS * step, (True,))
    sum_memory, (sums,) = workspace(i32(0), ROWS * BLOCK, (True,))
    wide_memory, (accumulators, scales) = workspace(0.0, 2 * BLOCK * max(ROWS, blocks), (True, True))
    run_memory, working = workspace(f32(0), BLOCK, (True, True))
    for item in range(begin, end):
        top, left = item % down * _ITEM_ROWS, item // down * BLOCK
        bottom, width = min(top + _ITEM_ROWS, M), min(BLOCK, N - left)
        for part in range(halves * blocks):
            for n in range(width):
                scales[part * BLOCK + n] = scale_of(at.w_scale, w, part % halves * N + left + n, part // halves * step)
        for m in range(top, bottom, ROWS):
            count = min(ROWS, bottom - m)
            for block in range(blocks):
                k, depth = block * step, min(step, K - block * step)
                for r in range(count):
                    _copy(row_at(at.a, np.int8(0), (m + r) * a.stride + k, depth), row(inputs, r, step, depth))
                for half in range(halves):
                    _multiply(sums, inputs, depth, at.w + (half * N + left) * w.stride + k, w.stride, width)
                    by_column = row(scales, block * halves + half, BLOCK, width)
                    for r in range(count):
                        target, factor = (
                            row(accumulators, 2 * r + half, BLOCK, width),
                            scale_of(at.a_scale, a, m + r, k),
                        )
                        _accumulate(target, row(sums, r, BLOCK, width), factor, by_column, block == 0)
            for r in range(count):
                first, second = row(accumulators, 2 * r, BLOCK, width), row(accumulators, 2 * r + 1, BLOCK, width)
                finish(first, second, m + r, left, at, epilogue, working)
    release(run_memory)
    release(wide_memory)
    release(sum_memory)
    release(input_memory)


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    items = cdiv(problem.M, _ITEM_ROWS) * cdiv(problem.epilogue.N, BLOCK)
    work = min(problem.M, _ITEM_ROWS) * BLOCK * problem.epilogue.halves * (problem.a.K // 16 + 8)
    return spreading(gemm_integers, items, work, (*args.tensors, *results), (problem,))
