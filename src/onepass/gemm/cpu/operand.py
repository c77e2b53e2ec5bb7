"""Reading the codes and scales of either operand."""

from typing import Any

import numpy as np

from onepass.gemm.cpu.problem import BFLOAT16, FLOAT_CODES, INTEGER_CODES, Operand
from onepass.quant.cpu_math import decode, scale_at
from onepass.runtime.cpu.math import f32, inline, outline, widen_run
from onepass.runtime.cpu.rows import row_at


@inline
def decode_run(source: Any, target: Any, mantissa: int) -> None:
    for k in range(len(source)):
        target[k] = decode(source[k], mantissa)


@outline
def read_row(target: Any, address: int, of: Operand, m: int, k: int) -> None:
    """Fill `target` with the unscaled values of row `m`, from column `k` on."""
    start, count = m * of.stride + k, len(target)
    if of.kind == INTEGER_CODES:
        decode_run(row_at(address, np.int8(0), start, count), target, 0)
    elif of.kind == FLOAT_CODES:
        decode_run(row_at(address, np.uint8(0), start, count), target, of.mantissa)
    elif of.kind == BFLOAT16:
        widen_run(row_at(address, np.uint16(0), start, count), target)
    else:
        widen_run(row_at(address, np.int16(0), start, count), target)


@inline
def scale_of(address: int, of: Operand, m: int, k: int) -> float:
    """In float64, where the product of two scales is exact."""
    if not of.scaled:
        return 1.0
    return np.float64(scale_at(row_at(address, f32(0), 0, 0), m, k, of.K, of.group))
