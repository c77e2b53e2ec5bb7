"""Vectors over 4-bit codes. A lane holds a word of eight codes, so that none moves between lanes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from onepass.runtime.cpu.lanes import LANES, _Lanes

CHUNK = 8 * LANES  # codes in a vector of words
_WORDS, _FLOATS = ir.VectorType(ir.IntType(32), LANES), ir.VectorType(ir.FloatType(), LANES)


def _words(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


def _floats_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(
        builder.gep(context.make_array(kind)(context, builder, array).data, [index]), _FLOATS.as_pointer()
    )


def _integer(builder: Any, words: Any, i: int) -> Any:
    """Code i where it lies, which is 16**i times too large; but the last, whose top bit would be the sign."""
    return builder.sitofp(
        builder.and_(words, _words(15 << 4 * i)) if i < 7 else builder.lshr(words, _words(28)), _FLOATS
    )


def _e2m1(builder: Any, words: Any, i: int) -> Any:
    """Read as a normal number, the two least codes are 0.5 and 0.75. Twice that less 1 is then the lesser."""
    top = builder.shl(words, _words(28 - 4 * i))
    fields = builder.and_(builder.lshr(top, _words(6)), _words(7 << 22))
    normal = builder.bitcast(builder.add(fields, _words(126 << 23)), _FLOATS)
    small = builder.fsub(builder.fadd(normal, normal), ir.Constant(_FLOATS, [1.0] * LANES))
    size = builder.bitcast(builder.select(builder.fcmp_ordered("<", small, normal), small, normal), _WORDS)
    return builder.bitcast(builder.or_(size, builder.and_(top, _words(-(1 << 31)))), _FLOATS)


@intrinsic(prefer_literal=True)
def chunk_product(_: Any, codes_at: Any, values: Any, start: Any, integer: Any) -> Any:
    """For each word of the chunk at an address, the sum of its codes times their values.

    From `start` on, `values` has a vector for the first code of every word, then one for the second, and so on.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.load(builder.inttoptr(args[0], _WORDS.as_pointer()), align=1)
        vectors, sums = _floats_at(context, builder, values, args[1], args[2]), [None, None]
        for i in range(8):
            code = (_integer if integer.literal_value else _e2m1)(builder, words, i)
            term = builder.fmul(
                code, builder.load(builder.gep(vectors, [ir.IntType(32)(i)]), align=1), flags=["contract"]
            )
            sums[i % 2] = term if i < 2 else builder.fadd(term, sums[i % 2], flags=["contract"])
        return builder.fadd(*sums)

    return _Lanes(types.float32)(types.intp, values, types.intp, integer), generate


@intrinsic
def for_lanes(_: Any, scales: Any, start: Any, count: Any) -> Any:
    """The `count` scales of a chunk, which is 1, 2, 4 or 8, each in the lanes of its group. `scales` is padded."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(_floats_at(context, builder, scales, args[0], args[1]), align=1)
        result = None
        for groups in 8, 4, 2, 1:
            picked = builder.shuffle_vector(
                loaded, loaded, ir.Constant(_WORDS, [i * groups // LANES for i in range(LANES)])
            )
            wanted = builder.icmp_signed("==", args[2], args[2].type(groups))
            result = picked if result is None else builder.select(wanted, picked, result)
        return result

    return _Lanes(types.float32)(scales, types.intp, types.intp), generate
