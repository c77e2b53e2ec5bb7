"""Reading the codes and scales of either operand."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onepass.quant.cpu_math import decode, scale_at
from onepass.quant.formats import CODE_TYPES, format_of
from onepass.runtime.cpu.math import f32, inline, outline, widen_run
from onepass.runtime.cpu.rows import row_at

_INT8, _FP8, _BFLOAT16, _FLOAT16 = range(4)
_KINDS = {torch.int8: _INT8, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16}


class Operand(NamedTuple):
    kind: int
    mantissa: int
    stride: int
    K: int
    scaled: bool
    group_rows: int
    group_cols: int


def operand(codes: torch.Tensor, stride: int, scaled: bool, group: Sequence[int]) -> Operand:
    mantissa = format_of(codes.dtype).mantissa if codes.dtype in CODE_TYPES else 0
    return Operand(_KINDS.get(codes.dtype, _FP8), mantissa, stride, codes.shape[-1], scaled, *group)


@inline
def decode_run(source: Any, target: Any, mantissa: int) -> None:
    for k in range(len(source)):
        target[k] = decode(source[k], mantissa)


@outline
def read_row(target: Any, address: int, of: Operand, m: int, k: int) -> None:
    """Fill `target` with the unscaled values of row `m`, from term `k` on."""
    start, count = m * of.stride + k, len(target)
    if of.kind == _INT8:
        decode_run(row_at(address, np.int8(0), start, count), target, 0)
    elif of.kind == _FP8:
        decode_run(row_at(address, np.uint8(0), start, count), target, of.mantissa)
    elif of.kind == _BFLOAT16:
        widen_run(row_at(address, np.uint16(0), start, count), target)
    else:
        widen_run(row_at(address, np.int16(0), start, count), target)


@inline
def scale_of(address: int, of: Operand, m: int, k: int) -> float:
    """In float64, where the product of two scales is exact."""
    if not of.scaled:
        return 1.0
    return np.float64(scale_at(row_at(address, f32(0), 0, 0), m, k, of.K, of.group_rows, of.group_cols))
