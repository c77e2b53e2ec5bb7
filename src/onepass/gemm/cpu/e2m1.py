"""The values of e2m1 codes as LLVM code, for CPUs without AVX-512. Each way gives code `i` of every word as float32."""

import struct
from typing import Any

from llvmlite import ir

from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import F32, I8, I32, LINE, each
from onepass.runtime.cpu.lanes import LANES

_SIZES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
VALUES = _SIZES + [-size for size in _SIZES]
_TABLES = [[struct.pack("<f", value)[place] for value in VALUES] for place in (2, 3)]
_BYTES, _WORDS, _FLOATS = ir.VectorType(I8, LINE), ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)


def computed(builder: Any, words: Any, i: int) -> Any:
    """Read as a normal number, the two least codes are 0.5 and 0.75. Twice that less 1 is then the lesser."""
    top = builder.shl(words, each(_WORDS, 28 - 4 * i))
    fields = builder.and_(builder.lshr(top, each(_WORDS, 6)), each(_WORDS, 7 << 22))
    normal = builder.bitcast(builder.add(fields, each(_WORDS, 126 << 23)), _FLOATS)
    small = builder.fsub(builder.fadd(normal, normal), each(_FLOATS, 1.0))
    size = builder.bitcast(builder.select(builder.fcmp_ordered("<", small, normal), small, normal), _WORDS)
    return builder.bitcast(builder.or_(size, builder.and_(top, each(_WORDS, -(1 << 31)))), _FLOATS)


def _from_table(builder: Any, table: list[int], codes: Any) -> Any:
    """For each byte of `codes`, that one of 16 bytes."""
    half = ir.VectorType(I8, LINE // 2)
    halves = [emit.shuffled(builder, codes, codes, range(start, start + half.count)) for start in (0, half.count)]
    first, second = (emit.call(builder, "llvm.x86.avx2.pshuf.b", half, half(2 * table), own) for own in halves)
    return emit.shuffled(builder, first, second, range(LINE))


def looked_up(builder: Any, words: Any, i: int) -> Any:
    """With AVX2, as both bytes of a bfloat16. The first shuffle undoes what interleaving those does to the order."""
    stored = builder.bitcast(words, _BYTES)
    stored = emit.shuffled(builder, stored, stored, sorted(range(LINE), key=lambda k: (k // 16, k % 4 // 2)))
    codes = builder.lshr(builder.bitcast(stored, _WORDS), each(_WORDS, i % 2 * 4))
    codes = builder.and_(builder.bitcast(codes, _BYTES), each(_BYTES, 15))
    low, high = (_from_table(builder, table, codes) for table in _TABLES)
    interleaved = [k // 16 * 16 + i // 4 * 8 + k % 16 // 2 + k % 2 * LINE for k in range(LINE)]
    pairs = builder.bitcast(emit.shuffled(builder, low, high, interleaved), _WORDS)
    top = builder.and_(pairs, each(_WORDS, -(1 << 16))) if i % 4 >= 2 else builder.shl(pairs, each(_WORDS, 16))
    return builder.bitcast(top, _FLOATS)
