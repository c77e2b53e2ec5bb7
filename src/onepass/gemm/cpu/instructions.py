"""The two inner loops of the INT8 GEMM as LLVM code, for each family of CPUs. Nothing in them saturates.

Both work on words of 32 bits. Where the CPU multiplies bytes four at a time, a word holds four codes. Elsewhere it
holds two, widened to 16 bits, which LLVM multiplies by `pmaddwd` on x86.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

ROWS = 6  # of a tile, which leaves registers for a row of weights and an input beside its accumulators
_I8, _I16, _I32, _F64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.DoubleType()


class InstructionSet(NamedTuple):
    feature: str  # as LLVM names it
    lanes: int  # words in a register
    vectors: int  # registers across a tile
    dot: str | None = None  # the intrinsic that adds four products of bytes to each word
    offset: int = 0  # added to each weight, where that takes one operand unsigned

    @property
    def codes_per_word(self) -> int:
        return 4 if self.dot else 2

    @property
    def cols(self) -> int:
        return self.lanes * self.vectors


INSTRUCTION_SETS = [
    InstructionSet("+avx512vnni", 16, 4, "llvm.x86.avx512.vpdpbusd.512", 128),
    InstructionSet("+avxvnni", 8, 2, "llvm.x86.avx512.vpdpbusd.256", 128),
    InstructionSet("+dotprod", 4, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
    InstructionSet("+avx512bw", 16, 4),
    InstructionSet("+avx2", 8, 2),
]


def best(features: Collection[str]) -> InstructionSet:
    return next((each for each in INSTRUCTION_SETS if each.feature in features), InstructionSet("", 4, 2))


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
    if chosen.dot is None:
        halves, wide = (ir.VectorType(kind, 2 * chosen.lanes) for kind in (_I16, _I32))
        product = builder.mul(*(builder.sext(builder.bitcast(each, halves), wide) for each in (inputs, weights)))
        even, odd = (_picked(builder, product, product, list(range(first, wide.count, 2))) for first in (0, 1))
        return builder.add(total, builder.add(even, odd))
    operand = total.type if chosen.offset else ir.VectorType(_I8, 4 * chosen.lanes)
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(total.type, [total.type, operand, operand]), chosen.dot
    )
    return builder.call(function, [total, builder.bitcast(weights, operand), builder.bitcast(inputs, operand)])


def pack_square(builder: Any, chosen: InstructionSet, source: Any, stride: Any, last: Any, target: Any) -> None:
    """Transpose `lanes` words of as many rows of codes into a panel, whose rows have `cols` words.

    All arguments are addresses, or counts of bytes. Rows after the one at `last` repeat it.
    """
    lanes, words = chosen.lanes, ir.VectorType(_I32, chosen.lanes)
    codes, rows = ir.VectorType(_I8, lanes * chosen.codes_per_word), []
    for index in range(lanes):
        start = builder.add(source, builder.mul(stride, stride.type(index)))
        start = builder.select(builder.icmp_unsigned("<", start, last), start, last)
        row = builder.load(_pointer(builder, start, codes), align=1)
        row = builder.xor(row, codes([-chosen.offset] * codes.count))
        rows.append(builder.bitcast(row if chosen.dot else builder.sext(row, ir.VectorType(_I16, codes.count)), words))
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
    starts: Any  # int32, with which each row's sums begin
    input_scales: Any  # float64 for each row
    weight_scales: Any  # and for each column
    out: Any  # ROWS rows of `cols` float64
    out_stride: Any


def multiply_tile(builder: Any, chosen: InstructionSet, tile: Tile) -> None:
    """Add the exact sums of products, times their two scales, to `out`."""
    lanes, size = chosen.lanes, tile.words.type
    words, doubles = ir.VectorType(_I32, lanes), ir.VectorType(_F64, lanes)

    def loaded(address: Any, kind: Any, *offsets: Any) -> Any:
        return builder.load(_pointer(builder, address, kind, *offsets), align=4)

    starts = [_spread(builder, loaded(tile.starts, _I32, 4 * row), lanes) for row in range(ROWS)]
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
            scaled = builder.fmul(builder.sitofp(builder.load(total), doubles), factor)  # which is exact
            product = builder.fmul(scaled, loaded(tile.weight_scales, doubles, 8 * lanes * vector), flags=["contract"])
            out = _pointer(builder, tile.out, doubles, builder.mul(tile.out_stride, size(row)), 8 * lanes * vector)
            builder.store(builder.fadd(product, builder.load(out, align=8), flags=["contract"]), out, align=8)
