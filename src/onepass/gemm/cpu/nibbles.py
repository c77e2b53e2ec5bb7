"""The sum of products over a row of 4-bit codes, as LLVM code.

A lane holds a word of eight codes, so that none moves between lanes and all of a lane's share one scale. With AVX-512
a permutation looks codes up in a table of their values. Elsewhere they are decoded by arithmetic.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import F32, I8, I32, LINE
from onepass.runtime.cpu.lanes import LANES

CHUNK = 8 * LANES  # codes in a vector of words, which is a cache line
_AHEAD = 2048  # bytes. Rows follow one another, so the work on each hides the wait for the next.
_WORDS, _FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
_E2M1_SIZES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_INTEGER_VALUES, _E2M1_VALUES = [float(code) for code in range(16)], _E2M1_SIZES + [-size for size in _E2M1_SIZES]


class Row(NamedTuple):
    """Addresses and counts. All three rows are read in whole chunks."""

    codes: Any
    inputs: Any  # for each chunk, a vector for the first code of every word, one for the second, and so on
    scales: Any  # float32
    chunks: Any
    groups: Any  # in a chunk: 1, 2, 4 or 8
    integer: Any  # 1 for INT4, and 0 for e2m1


def _each(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def _integer(builder: Any, words: Any, i: int) -> Any:
    """Code i where it lies, which is 16**i times too large; but the last, whose top bit would be the sign."""
    code = builder.and_(words, _each(_WORDS, 15 << 4 * i)) if i < 7 else builder.lshr(words, _each(_WORDS, 28))
    return builder.sitofp(code, _FLOATS)


def _e2m1(builder: Any, words: Any, i: int) -> Any:
    """Read as a normal number, the two least codes are 0.5 and 0.75. Twice that less 1 is then the lesser."""
    top = builder.shl(words, _each(_WORDS, 28 - 4 * i))
    fields = builder.and_(builder.lshr(top, _each(_WORDS, 6)), _each(_WORDS, 7 << 22))
    normal = builder.bitcast(builder.add(fields, _each(_WORDS, 126 << 23)), _FLOATS)
    small = builder.fsub(builder.fadd(normal, normal), _each(_FLOATS, 1.0))
    size = builder.bitcast(builder.select(builder.fcmp_ordered("<", small, normal), small, normal), _WORDS)
    return builder.bitcast(builder.or_(size, builder.and_(top, _each(_WORDS, -(1 << 31)))), _FLOATS)


def _chunk(builder: Any, by_table: bool, integer: bool, words: Any, inputs: Any) -> Any:
    """For each word, the sum of its codes times their inputs."""
    table, sums = _FLOATS(_INTEGER_VALUES if integer else _E2M1_VALUES), []
    for i in range(8):
        if by_table:
            codes = builder.lshr(words, _each(_WORDS, 4 * i))
            values = emit.call(builder, "llvm.x86.avx512.permvar.sf.512", _FLOATS, table, codes)
        else:
            values = (_integer if integer else _e2m1)(builder, words, i)
        own = emit.load(builder, inputs, _FLOATS, LINE * i)
        sums.append(builder.fmul(values, own) if i < 2 else emit.fused(builder, values, own, sums[i - 2]))
    return builder.fadd(*sums[-2:])


def row_product(builder: Any, by_table: bool, row: Row) -> Any:
    total = cgutils.alloca_once_value(builder, _FLOATS(None))
    for integer, groups in (True, 1), (True, 2), (True, 4), (False, 4), (False, 8):
        wanted = builder.and_(emit.equals(builder, row.integer, integer), emit.equals(builder, row.groups, groups))
        with builder.if_then(wanted), cgutils.for_range(builder, row.chunks) as loop:
            along = emit.times(builder, loop.index, LINE)
            emit.prefetch(builder, emit.pointer(builder, row.codes, I8, along, _AHEAD), level=2)
            inputs = builder.add(row.inputs, emit.times(builder, loop.index, 4 * CHUNK))
            sums = _chunk(builder, by_table, integer, emit.load(builder, row.codes, _WORDS, along), inputs)
            scales = emit.load(
                builder, row.scales, ir.VectorType(F32, groups), emit.times(builder, loop.index, 4 * groups)
            )
            scales = emit.shuffled(builder, scales, scales, [lane * groups // LANES for lane in range(LANES)])
            builder.store(emit.fused(builder, sums, scales, builder.load(total)), total)
    return emit.sum_of_lanes(builder, builder.load(total))
