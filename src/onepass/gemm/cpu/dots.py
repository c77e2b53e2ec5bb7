"""The inner loop of the INT8 GEMM of a few rows, as LLVM code. Its lanes run along K."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from onepass.gemm.cpu.instructions import InstructionSet, accumulate
from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import I8, I32, LINE

DOT_COLS = 4  # rows of weights that are read together


class Dots(NamedTuple):
    """DOT_COLS rows of weights times some rows of the input, over a block of K. Strides are in bytes.

    The weights are read in whole lines, of which the last moves back to end with the row. The inputs must match that.
    """

    inputs: Any
    input_stride: Any
    rows: Any
    weights: Any  # INT8 codes, to which the instructions' offset is added
    weight_stride: Any
    last: Any  # the address of the last row, which stands for any after it
    ahead: Any  # how far ahead of the weights to prefetch
    begin: Any  # a multiple of LINE
    end: Any
    sums: Any  # int32
    row_stride: Any
    col_stride: Any


def multiply_rows(builder: Any, chosen: InstructionSet, dots: Dots) -> None:
    size = dots.rows.type
    with cgutils.for_range_slice(builder, size(0), dots.rows, size(chosen.vectors)) as (top, _):
        height = emit.least(builder, builder.sub(dots.rows, top), size(chosen.vectors))
        inputs = builder.add(dots.inputs, builder.mul(top, dots.input_stride))
        part = dots._replace(inputs=inputs, sums=builder.add(dots.sums, builder.mul(top, dots.row_stride)))
        for rows in range(1, chosen.vectors + 1):
            with builder.if_then(emit.equals(builder, height, rows)):
                _in_registers(builder, chosen, part, rows)


def _in_registers(builder: Any, chosen: InstructionSet, dots: Dots, rows: int) -> None:
    size, count = dots.end.type, 4 * chosen.lanes // chosen.itemsize
    stored, wide = ir.VectorType(I8, count), ir.VectorType(ir.IntType(8 * chosen.itemsize), count)
    totals = [[cgutils.alloca_once_value(builder, chosen.words(None)) for _ in range(DOT_COLS)] for _ in range(rows)]
    starts = [builder.add(dots.weights, emit.times(builder, dots.weight_stride, col)) for col in range(DOT_COLS)]
    starts = [emit.least(builder, start, dots.last) for start in starts]
    with cgutils.for_range_slice(builder, dots.begin, dots.end, size(LINE)) as (k, _):
        line = emit.least(builder, k, builder.sub(dots.end, size(LINE)))
        inputs = builder.add(dots.inputs, emit.times(builder, k, chosen.itemsize))
        for start in starts:
            emit.prefetch(builder, emit.pointer(builder, start, I8, line, dots.ahead), level=2)
        for i in range(0, LINE, count):
            downs = (emit.times(builder, dots.input_stride, row) for row in range(rows))
            values = [emit.load(builder, inputs, chosen.words, down, i * chosen.itemsize) for down in downs]
            for col, start in enumerate(starts):
                weights = builder.bitcast(builder.sext(emit.load(builder, start, stored, line, i), wide), chosen.words)
                for own, each in zip(totals, values, strict=True):
                    accumulate(builder, chosen, own[col], builder.xor(weights, chosen.offsets), each)
    for row, own in enumerate(totals):
        sums = emit.sums_of_lanes(builder, [builder.load(total) for total in own])
        for col in range(DOT_COLS):
            place = emit.times(builder, dots.row_stride, row), emit.times(builder, dots.col_stride, col)
            emit.store(builder, builder.extract_element(sums, I32(col)), dots.sums, *place)
