"""Whether a 16-bit input can be multiplied in pairs of bfloat16, which is twice as fast as in float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from onepass.gemm.cpu import native
from onepass.gemm.cpu.instructions import BFLOAT16_PAIRS, InstructionSet
from onepass.gemm.cpu.problem import BFLOAT16, Operand
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.rows import row_at
from onepass.runtime.cpu.threads import spread

LEAST_PAIRED = 2.0**-100  # from which no sum of products with codes is subnormal, and so flushed
_LEAST_BITS = int(np.float32(LEAST_PAIRED).view(np.uint32)) >> 16


@kernel
def find_tiny(begin: int, end: int, address: int, a: Operand, found: Any) -> None:
    for m in range(begin, end):
        values, tiny = row_at(address, np.uint16(0), m * a.stride, a.K), False
        for k in range(len(values)):
            tiny |= bool(np.uint16((values[k] & 0x7FFF) - 1) < np.uint16(_LEAST_BITS - 1))  # a zero wraps round
        if tiny:
            found[0] = True


def by_input(bind: Callable[[InstructionSet], Callable[..., None]], M: int, a: Operand) -> Callable[..., None]:
    """A GEMM whose first tensor is `a`, with the instructions that its values allow."""
    in_floats = bind(native.FLOATS)
    if not native.HAS_PAIRS or a.kind != BFLOAT16:
        return in_floats
    in_pairs = bind(BFLOAT16_PAIRS)

    def run(values: Tensor, *others: Tensor | None) -> None:
        spread(find_tiny, M, a.K // 16, values.data_ptr(), a, found := np.zeros(1, bool))
        (in_floats if found[0] else in_pairs)(values, *others)

    return run
