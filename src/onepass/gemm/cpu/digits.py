"""INT4 with AVX2, which multiplies four times as many bytes at once as floats, as LLVM code.

Each group of inputs becomes integers of 24 bits under a power of two, its step, and each integer three signed bytes.
Their products with codes add up exactly. An input loses only what lies below 2**-22 of its group's largest, which is
about what float32 would round off a sum with that largest.

A chunk takes a cache line for each digit of the even inputs and of the odd, and one for the step of each word of codes.
"""

from functools import reduce
from typing import Any

from llvmlite import ir

from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import F32, I8, I16, I32, LINE, each

_DIGITS = 3
_REGISTER = 32  # bytes
_STEPS = 2 * _DIGITS * LINE  # their offset in a chunk
_BYTES, _HALVES, _WORDS = (ir.VectorType(kind, 8 * _REGISTER // kind.width) for kind in (I8, I16, I32))
_FLOATS = ir.VectorType(F32, _WORDS.count)


def _largest_in_groups(builder: Any, values: Any, groups: Any) -> Any:
    """For each word of codes, the bits of its group's largest magnitude."""
    largest = builder.bitcast(values, ir.VectorType(I32, values.type.count))
    largest = builder.and_(largest, each(largest.type, 0x7FFFFFFF))
    while (count := largest.type.count) > 4:  # down to one for each quarter
        even, odd = (emit.shuffled(builder, largest, largest, range(start, count, 2)) for start in (0, 1))
        largest = emit.greatest(builder, even, odd)
    for distance, most_groups in (1, 2), (2, 1):
        beside = emit.shuffled(builder, largest, largest, [lane ^ distance for lane in range(4)])
        in_one_group = builder.icmp_signed("<=", groups, groups.type(most_groups))
        largest = builder.select(in_one_group, emit.greatest(builder, largest, beside), largest)
    return emit.repeated(builder, largest, 4)


def _times_power_of_two(builder: Any, values: Any, exponent: Any) -> Any:
    """In two factors, since the power may be beyond float32's range."""
    half = builder.ashr(exponent, each(exponent.type, 1))
    for part in half, builder.sub(exponent, half):
        bits = builder.shl(builder.add(part, each(part.type, 127)), each(part.type, 23))
        factor = emit.repeated(builder, bits, values.type.count // part.type.count)
        values = builder.fmul(values, builder.bitcast(factor, values.type))
    return values


def arrange(builder: Any, values: Any, groups: Any, target: Any) -> None:
    """Store a chunk of float32 `values`, in 1, 2 or 4 groups. One that is not finite has a step of NaN."""
    largest = _largest_in_groups(builder, values, groups)
    kind, steps = largest.type, ir.VectorType(F32, largest.type.count)
    finite = builder.icmp_signed("<", largest, each(kind, 0x7F800000))
    # Three signed bytes end at 0x7F7F7F, so the very largest mantissas take the next exponent.
    exponent = builder.sub(builder.lshr(builder.add(largest, each(kind, 0x20000)), each(kind, 23)), each(kind, 149))
    # Zeros need no subnormal step, by which Intel's CPUs multiply slowly.
    exponent = builder.select(builder.icmp_signed("==", largest, kind(None)), kind(None), exponent)
    step = _times_power_of_two(builder, each(steps, 1.0), exponent)
    emit.store(builder, builder.select(finite, step, each(steps, float("nan"))), target, _STEPS)

    scaled = _times_power_of_two(builder, values, builder.sub(kind(None), exponent))
    scaled = builder.select(emit.repeated(builder, finite, 8), scaled, values.type(None))
    count = values.type.count
    whole = builder.fptosi(emit.call(builder, f"llvm.rint.v{count}f32", values.type, scaled), ir.VectorType(I32, count))
    signed = builder.xor(builder.add(whole, each(whole.type, 0x8080)), each(whole.type, 0x8080))
    signed = emit.shuffled(builder, signed, signed, sorted(range(count), key=lambda k: k % 2))
    for place in range(_DIGITS):
        digits = builder.trunc(builder.lshr(signed, each(whole.type, 8 * place)), ir.VectorType(I8, count))
        emit.store(builder, digits, target, 2 * LINE * place)


def _word_sums(builder: Any, codes: Any, inputs: Any, starts: list[int]) -> Any:
    """Of the registers of codes at `starts`, added together. Neither the halves nor the words can overflow."""
    products: list[list[Any]] = [[] for _ in range(_DIGITS)]
    for start in starts:
        words = emit.load(builder, codes, _WORDS, start)
        for odd in range(2):
            nibbles = builder.bitcast(builder.lshr(words, each(_WORDS, 4 * odd)), _BYTES)
            nibbles = builder.and_(nibbles, each(_BYTES, 15))
            for place in range(_DIGITS):
                digits = emit.load(builder, inputs, _BYTES, (2 * place + odd) * LINE + start)
                products[place].append(emit.call(builder, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, nibbles, digits))
    low, middle, high = (
        emit.call(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, reduce(builder.add, parts), each(_HALVES, factor))
        for parts, factor in zip(products, (1, 256, 256), strict=True)
    )
    sums = builder.add(builder.add(low, middle), builder.shl(high, each(_WORDS, 8)))
    return builder.fmul(builder.sitofp(sums, _FLOATS), emit.load(builder, inputs, _FLOATS, _STEPS + starts[0]))


def chunk(builder: Any, codes: Any, inputs: Any, groups: int) -> Any:
    """For each word of codes, the sum of their products with the inputs; or in one group, for each two words."""
    if groups == 1:
        return _word_sums(builder, codes, inputs, [0, _REGISTER])
    first, second = (_word_sums(builder, codes, inputs, [start]) for start in (0, _REGISTER))
    return emit.shuffled(builder, first, second, range(2 * _WORDS.count))
