"""The two inner loops of the GEMM of many rows as LLVM code, for each family of CPUs. Nothing in them saturates.

Both work on words of 32 bits. Where the CPU multiplies bytes four at a time, a word holds four INT8 codes. Elsewhere it
holds two, widened to 16 bits, which LLVM multiplies by `pmaddwd` on x86. It holds two FP8 codes as bfloat16 where the
CPU multiplies those in pairs, and otherwise one float32.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

ROWS = 6  # of a tile, which leaves registers for a row of weights and an input beside its accumulators
_I8, _I16, _I32, _F32, _F64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType(), ir.DoubleType()


class _BFloat16(ir.Type):
    """Which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat16()


class InstructionSet(NamedTuple):
    feature: str | None  # as LLVM names it
    element: Any  # NumPy's type for what is multiplied; uint16 stands for bfloat16
    lanes: int  # words in a register
    vectors: int  # registers across a tile
    dot: str | None = None  # the intrinsic that adds the products of a word's elements
    offset: int = 0  # added to each weight, where that takes one operand unsigned

    @property
    def integer(self) -> bool:
        return self.element in (np.int8, np.int16)

    @property
    def cols(self) -> int:
        return self.lanes * self.vectors


INTEGERS = [
    InstructionSet("+avx512vnni", np.int8, 16, 4, "llvm.x86.avx512.vpdpbusd.512", 128),
    InstructionSet("+avxvnni", np.int8, 8, 2, "llvm.x86.avx512.vpdpbusd.256", 128),
    InstructionSet("+dotprod", np.int8, 4, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
    InstructionSet("+avx512bw", np.int16, 16, 4),
    InstructionSet("+avx2", np.int16, 8, 2),
    InstructionSet(None, np.int16, 4, 2),
]
FLOATS = [
    InstructionSet("+avx512f", np.float32, 16, 4),
    InstructionSet("+avx", np.float32, 8, 2),
    InstructionSet("+neon", np.float32, 4, 4),
    InstructionSet(None, np.float32, 4, 2),
]
# It flushes subnormals, but no FP8 value or product is one in these types.
FP8 = [InstructionSet("+avx512bf16", np.uint16, 16, 4, "llvm.x86.avx512bf16.dpbf16ps.512"), *FLOATS]


def best(choices: Sequence[InstructionSet], features: Collection[str]) -> InstructionSet:
    return next(each for each in choices if each.feature is None or each.feature in features)


def _picked(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
    return _picked(builder, one, one, [0] * lanes)


def _pointer(builder: Any, address: Any, kind: Any, *offsets: Any) -> Any:
    """`offsets` are in bytes."""
    for offset in offsets:
        address = builder.add(address, address.type(offset) if isinstance(offset, int) else offset)
    return builder.inttoptr(address, kind.as_pointer())


def _add_products(builder: Any, chosen: InstructionSet, total: Any, inputs: Any, weights: Any) -> Any:
    if chosen.element is np.float32:
        product = builder.fmul(*(builder.bitcast(each, total.type) for each in (inputs, weights)), flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])
    if chosen.dot is None:
        halves, wide = (ir.VectorType(kind, 2 * chosen.lanes) for kind in (_I16, _I32))
        product = builder.mul(*(builder.sext(builder.bitcast(each, halves), wide) for each in (inputs, weights)))
        even, odd = (_picked(builder, product, product, list(range(first, wide.count, 2))) for first in (0, 1))
        return builder.add(total, builder.add(even, odd))
    operand = total.type if chosen.offset else ir.VectorType(_I8, 4 * chosen.lanes)
    operand = operand if chosen.integer else ir.VectorType(_BF16, 2 * chosen.lanes)
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(total.type, [total.type, operand, operand]), chosen.dot
    )
    return builder.call(function, [total, builder.bitcast(weights, operand), builder.bitcast(inputs, operand)])


def pack_square(builder: Any, chosen: InstructionSet, source: Any, stride: Any, last: Any, target: Any) -> None:
    """Transpose `lanes` words of as many rows into a panel, whose rows have `cols` words.

    All arguments are addresses, or counts of bytes. Rows after the one at `last` repeat it.
    """
    lanes, words = chosen.lanes, ir.VectorType(_I32, chosen.lanes)
    rows = []
    for index in range(lanes):
        start = builder.add(source, builder.mul(stride, stride.type(index)))
        start = builder.select(builder.icmp_unsigned("<", start, last), start, last)
        row = builder.load(_pointer(builder, start, words), align=1)
        rows.append(builder.xor(row, words([chosen.offset * 0x01010101] * lanes)))
    apart = 1
    while apart < lanes:  # each round exchanges one bit of a word's row with that bit of its column
        lower = [lane - apart + lanes if lane & apart else lane for lane in range(lanes)]
        for index in (index for index in range(lanes) if not index & apart):
            pair = rows[index], rows[index + apart]
            rows[index] = _picked(builder, *pair, lower)
            rows[index + apart] = _picked(builder, *pair, [lane + apart for lane in lower])
        apart *= 2
    for index, row in enumerate(rows):
        builder.store(row, _pointer(builder, target, words, 4 * chosen.cols * index), align=4)


class Tile(NamedTuple):
    """Addresses, but for `words` and the strides, which are in bytes."""

    inputs: Any  # ROWS rows of `words`
    input_stride: Any
    panel: Any  # `words` rows of `cols` words
    words: Any
    starts: Any  # the bits with which each row's sums begin
    input_scales: Any  # float64 for each row
    weight_scales: Any  # and for each column
    out: Any  # ROWS rows of `cols` float64
    out_stride: Any


def multiply_tile(builder: Any, chosen: InstructionSet, tile: Tile) -> None:
    """Add the sums of products, times their two scales, to `out`."""
    lanes, size = chosen.lanes, tile.words.type
    words, doubles = ir.VectorType(_I32, lanes), ir.VectorType(_F64, lanes)

    def loaded(address: Any, kind: Any, *offsets: Any) -> Any:
        return builder.load(_pointer(builder, address, kind, *offsets), align=4)

    widen, sum_type = (builder.sitofp, _I32) if chosen.integer else (builder.fpext, _F32)
    starts = [_spread(builder, loaded(tile.starts, sum_type, 4 * row), lanes) for row in range(ROWS)]
    totals = [[cgutils.alloca_once_value(builder, start) for _ in range(chosen.vectors)] for start in starts]
    rows = [builder.add(tile.inputs, builder.mul(tile.input_stride, size(row))) for row in range(ROWS)]
    with cgutils.for_range(builder, tile.words) as loop:
        down, along = builder.mul(loop.index, size(4 * chosen.cols)), builder.mul(loop.index, size(4))
        weights = [loaded(tile.panel, words, down, 4 * lanes * vector) for vector in range(chosen.vectors)]
        for start, own in zip(rows, totals, strict=True):
            inputs = _spread(builder, loaded(start, _I32, along), lanes)
            for total, weight in zip(own, weights, strict=True):
                builder.store(_add_products(builder, chosen, builder.load(total), inputs, weight), total)
    for row, own in enumerate(totals):
        factor = _spread(builder, loaded(tile.input_scales, _F64, 8 * row), lanes)
        for vector, total in enumerate(own):
            scaled = builder.fmul(widen(builder.load(total), doubles), factor)  # which is exact
            product = builder.fmul(scaled, loaded(tile.weight_scales, doubles, 8 * lanes * vector), flags=["contract"])
            out = _pointer(builder, tile.out, doubles, builder.mul(tile.out_stride, size(row)), 8 * lanes * vector)
            builder.store(builder.fadd(product, builder.load(out, align=8), flags=["contract"]), out, align=8)
