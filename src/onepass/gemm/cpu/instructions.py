"""The instructions that multiply 8-bit codes on each family of CPUs. None of them saturates.

They work on words of 32 bits. Where the CPU multiplies bytes four at a time, a word holds four INT8 codes. Elsewhere it
holds two, widened to 16 bits, which LLVM multiplies by `pmaddwd` on x86. It holds two FP8 codes as bfloat16 where the
CPU multiplies those in pairs, and otherwise one float32.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import BF16, I8, I16, I32


class InstructionSet(NamedTuple):
    feature: str | None  # as LLVM names it
    element: Any  # NumPy's type for what is multiplied; uint16 stands for bfloat16
    lanes: int  # words in a register
    vectors: int  # registers down a tile
    dot: str | None = None  # the intrinsic that adds the products of a word's elements
    offset: int = 0  # added to the first operand, where that intrinsic takes it unsigned

    @property
    def integer(self) -> bool:
        return self.element in (np.int8, np.int16)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.element).itemsize

    @property
    def rows(self) -> int:
        """Of the input, in a tile and in a panel."""
        return self.lanes * self.vectors

    @property
    def words(self) -> Any:
        return ir.VectorType(I32, self.lanes)

    @property
    def offsets(self) -> Any:
        """A register with `offset` in each byte."""
        return emit.each(self.words, self.offset * 0x01010101)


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
# It flushes subnormals, but no FP8 value or product is one in bfloat16 or float32.
BFLOAT16_PAIRS = InstructionSet("+avx512bf16", np.uint16, 16, 4, "llvm.x86.avx512bf16.dpbf16ps.512")
FP8 = [BFLOAT16_PAIRS, *FLOATS]


def best(choices: Sequence[InstructionSet], features: Collection[str]) -> InstructionSet:
    return next(each for each in choices if each.feature is None or each.feature in features)


def add_products(builder: Any, chosen: InstructionSet, total: Any, first: Any, second: Any) -> Any:
    """To each lane of `total`, those of the elements in that word of the two registers."""
    if chosen.element is np.float32:
        return emit.fused(builder, builder.bitcast(first, total.type), builder.bitcast(second, total.type), total)
    if chosen.dot is None:
        halves, wide = (ir.VectorType(kind, 2 * chosen.lanes) for kind in (I16, I32))
        product = builder.mul(*(builder.sext(builder.bitcast(each, halves), wide) for each in (first, second)))
        even, odd = (emit.shuffled(builder, product, product, range(start, wide.count, 2)) for start in (0, 1))
        return builder.add(total, builder.add(even, odd))
    operand = total.type if chosen.offset else ir.VectorType(I8, 4 * chosen.lanes)
    operand = operand if chosen.integer else ir.VectorType(BF16, 2 * chosen.lanes)
    return emit.call(builder, chosen.dot, total.type, total, *(builder.bitcast(x, operand) for x in (first, second)))


def accumulate(builder: Any, chosen: InstructionSet, variable: Any, first: Any, second: Any) -> None:
    builder.store(add_products(builder, chosen, builder.load(variable), first, second), variable)
