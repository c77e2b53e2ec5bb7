"""A row of 4-bit codes as LLVM code: its sum of products with one input, or its values, for many.

In the sum, a lane holds a word of eight codes, so that none moves between lanes and all of a lane's share one scale.
With AVX-512 a permutation looks codes up in a table of their values, which are bfloat16 where the CPU multiplies those
in pairs and the input allows it. With AVX2, INT4 is multiplied by `digits` of the input, and e2m1 is looked up as
bytes. Elsewhere codes are decoded by arithmetic.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from onepass.gemm.cpu import digits, e2m1
from onepass.gemm.cpu.instructions import BFLOAT16_PAIRS, add_products
from onepass.quant.packed.arguments import MIDDLE
from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import AHEAD, F32, I8, I16, I32, LINE, each
from onepass.runtime.cpu.lanes import LANES

CHUNK = 8 * LANES  # codes in a vector of words, which is a cache line
ARITHMETIC, BYTES, TABLE, PAIRS = range(4)  # ways to decode
_WORDS, _FLOATS, _HALVES = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES), ir.VectorType(I16, 2 * LANES)
_AHEAD_FOR_AVX2 = 2048  # which reads more slowly; 6% faster than AHEAD on Zen 3
_INTEGER_VALUES = [float(code) for code in range(16)]


def way_for_any_input(features: Collection[str]) -> int:
    return TABLE if "+avx512f" in features else BYTES if "+avx2" in features else ARITHMETIC


class Inputs(NamedTuple):
    """A row of float32, in whole chunks, and where it goes."""

    source: Any
    target: Any
    chunks: Any
    groups: Any  # in a chunk
    integer: Any  # 1 for INT4, and 0 for e2m1


class Row(NamedTuple):
    """Addresses and counts. All three rows are read in whole chunks."""

    codes: Any
    inputs: Any  # as `arrange` leaves them
    scales: Any  # float32
    chunks: Any
    groups: Any  # in a chunk: 1, 2, 4 or 8
    integer: Any


def _arrange_floats(builder: Any, way: int, values: Any, integer: Any, target: Any) -> None:
    """A vector for the first code of every word or half word, one for the second, and so on."""
    floats, in_lane = values.type, 4 if way == PAIRS else 8
    if way == PAIRS:
        top = builder.lshr(builder.bitcast(values, words := ir.VectorType(I32, CHUNK)), each(words, 16))
        values = builder.trunc(top, ir.VectorType(I16, CHUNK))
    elif way == ARITHMETIC:
        factors = floats([16.0 ** -(k % 4) for k in range(CHUNK)])
        values = builder.select(integer, builder.fmul(values, factors), values)
    emit.store(builder, emit.shuffled(builder, values, values, sorted(range(CHUNK), key=lambda k: k % in_lane)), target)


def _chunk_of(builder: Any, way: int, inputs: Any, index: Any) -> Any:
    """The address of those arranged inputs."""
    return builder.add(inputs, emit.times(builder, index, CHUNK * (2 if way == PAIRS else 4)))


def arrange(builder: Any, way: int, inputs: Inputs) -> None:
    floats, integer = ir.VectorType(F32, CHUNK), cgutils.as_bool_bit(builder, inputs.integer)
    with cgutils.for_range(builder, inputs.chunks) as loop:
        values = emit.load(builder, inputs.source, floats, emit.times(builder, loop.index, 4 * CHUNK))
        target = _chunk_of(builder, way, inputs.target, loop.index)
        if way == BYTES:
            with builder.if_else(integer) as (for_int4, for_e2m1):
                with for_int4:
                    digits.arrange(builder, values, inputs.groups, target)
                with for_e2m1:
                    _arrange_floats(builder, way, values, integer, target)
        else:
            _arrange_floats(builder, way, values, integer, target)


def _integer(builder: Any, words: Any, i: int) -> Any:
    """Code i where it lies in its half word, so up to 16**3 times too large: 16-bit inputs divide by that exactly."""
    half = builder.lshr(words, each(_WORDS, i // 4 * 16))
    return builder.sitofp(builder.and_(half, each(_WORDS, 15 << i % 4 * 4)), _FLOATS)


def _e2m1(builder: Any, way: int, words: Any, i: int) -> Any:
    return (e2m1.looked_up if way == BYTES else e2m1.computed)(builder, words, i)


def _chunk_in_pairs(builder: Any, words: Any, inputs: Any, table: Any) -> Any:
    """The permutation reads five bits of an index, so the table stands twice."""
    halves, table, total = builder.bitcast(words, _HALVES), builder.bitcast(table, _HALVES), _FLOATS(None)
    table = emit.shuffled(builder, table, table, [2 * (code % 16) + 1 for code in range(_HALVES.count)])
    for i in range(4):
        codes = builder.lshr(halves, each(_HALVES, 4 * i))
        values = emit.call(builder, "llvm.x86.avx512.permvar.hi.512", _HALVES, table, codes)
        total = add_products(builder, BFLOAT16_PAIRS, total, values, emit.load(builder, inputs, _HALVES, LINE * i))
    return total


def _chunk(builder: Any, way: int, integer: bool, words: Any, inputs: Any) -> Any:
    """For each word, the sum of its codes times their inputs."""
    table = _FLOATS(_INTEGER_VALUES if integer else e2m1.VALUES)
    if way == PAIRS:
        return _chunk_in_pairs(builder, words, inputs, table)
    sums: list[Any] = []
    for i in range(8):
        if way == TABLE:
            codes = builder.lshr(words, each(_WORDS, 4 * i))
            values = emit.call(builder, "llvm.x86.avx512.permvar.sf.512", _FLOATS, table, codes)
        else:
            values = _integer(builder, words, i) if integer else _e2m1(builder, way, words, i)
        own = emit.load(builder, inputs, _FLOATS, LINE * i)
        sums.append(builder.fmul(values, own) if i < 2 else emit.fused(builder, values, own, sums[i - 2]))
    return builder.fadd(*sums[-2:])


def _sum_of_chunks(builder: Any, way: int, row: Row, integer: bool, groups: int) -> Any:
    in_digits = way == BYTES and integer
    kind = ir.VectorType(F32, LANES // 2 if in_digits and groups == 1 else LANES)
    total = cgutils.alloca_once_value(builder, kind(None))
    with cgutils.for_range(builder, row.chunks) as loop:
        codes = builder.add(row.codes, emit.times(builder, loop.index, LINE))
        inputs = _chunk_of(builder, way, row.inputs, loop.index)
        emit.prefetch(builder, emit.pointer(builder, codes, I8, _AHEAD_FOR_AVX2 if way == BYTES else AHEAD), level=2)
        if in_digits:
            sums = digits.chunk(builder, codes, inputs, groups)
        else:
            sums = _chunk(builder, way, integer, emit.load(builder, codes, _WORDS), inputs)
        scales = emit.load(builder, row.scales, ir.VectorType(F32, groups), emit.times(builder, loop.index, 4 * groups))
        scales = emit.repeated(builder, scales, kind.count // groups)
        builder.store(emit.fused(builder, sums, scales, builder.load(total)), total)
    return builder.extract_element(emit.sums_of_lanes(builder, [builder.load(total)]), I32(0))


def row_product(builder: Any, way: int, row: Row) -> Any:
    product = cgutils.alloca_once_value(builder, F32(0))
    for integer, groups in (True, 1), (True, 2), (True, 4), (False, 4), (False, 8):
        wanted = builder.and_(emit.equals(builder, row.integer, integer), emit.equals(builder, row.groups, groups))
        with builder.if_then(wanted):
            builder.store(_sum_of_chunks(builder, way, row, integer, groups), product)
    return builder.load(product)


class Decoding(NamedTuple):
    """Part of a row of codes, which starts a group, and where their values go."""

    codes: Any
    count: Any  # a multiple of LANES
    integer: Any
    zero_points: Any  # or 0, for INT4 that has none
    group: Any
    scales: Any  # NVFP4's, as float32, which bfloat16 has the bits and the range to take in; or 0 to leave them out
    target: Any
    ahead: Any  # as many codes, which are prefetched meanwhile


class Decoder(NamedTuple):
    way: int  # any but PAIRS
    itemsize: int  # of float32 or bfloat16, both of which hold the values exactly


def _in_lanes(builder: Any, address: Any, k: Any) -> Any:
    """LANES codes from the one numbered `k`, each in the lowest bits of a word. Higher bits are left as they come."""
    two = emit.load(builder, address, ir.VectorType(I32, 2), builder.lshr(k, k.type(1)))
    words = emit.repeated(builder, two, 8)
    return builder.lshr(words, _WORDS([4 * (lane % 8) for lane in range(LANES)]))


def _decode_groups(builder: Any, decoder: Decoder, run: Decoding, integer: bool, scaled: bool) -> None:
    size, zero = run.count.type, cgutils.alloca_once_value(builder, I8(MIDDLE))
    with cgutils.for_range_slice(builder, size(0), run.count, run.group if integer else size(CHUNK)) as (begin, number):
        emit.prefetch(builder, emit.pointer(builder, run.ahead, I8, builder.lshr(begin, size(1))), level=2)
        if integer:
            with builder.if_then(cgutils.as_bool_bit(builder, run.zero_points)):
                builder.store(emit.load(builder, run.zero_points, I8, number), zero)
        zeros = emit.broadcast(builder, builder.uitofp(builder.load(zero), F32), LANES)
        table = builder.fsub(_FLOATS(_INTEGER_VALUES), zeros) if integer else _FLOATS(e2m1.VALUES)
        end = emit.least(builder, builder.add(begin, run.group if integer else size(CHUNK)), run.count)
        with cgutils.for_range_slice(builder, begin, end, size(LANES)) as (k, _):
            codes = _in_lanes(builder, run.codes, k)
            if decoder.way == TABLE:
                values = emit.call(builder, "llvm.x86.avx512.permvar.sf.512", _FLOATS, table, codes)
            elif integer:
                values = builder.fsub(_integer(builder, codes, 0), zeros)
            else:
                values = _e2m1(builder, decoder.way, codes, 0)
            if scaled:
                scale = emit.load(builder, run.scales, F32, builder.lshr(k, size(2)))  # four bytes for each 16
                values = builder.fmul(values, emit.broadcast(builder, scale, LANES))
            if decoder.itemsize == 2:
                halves = builder.bitcast(values, _HALVES)
                values = emit.shuffled(builder, halves, halves, range(1, _HALVES.count, 2))
            emit.store(builder, values, run.target, emit.times(builder, k, decoder.itemsize))


def decode(builder: Any, decoder: Decoder, run: Decoding) -> None:
    """Less any zero points."""
    has_scales = cgutils.as_bool_bit(builder, run.scales)
    for integer, scaled in (True, False), (False, False), (False, True):
        wanted = builder.and_(emit.equals(builder, run.integer, integer), emit.equals(builder, has_scales, scaled))
        with builder.if_then(wanted):
            _decode_groups(builder, decoder, run, integer, scaled)
