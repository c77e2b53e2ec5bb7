"""The epilogue: from a run of one row's scaled accumulators to the result."""

from typing import Any

import numpy as np
import torch

from onepass.activation.cpu_math import activate
from onepass.gemm.cpu.problem import ACCUMULATORS, CODES, Addresses, Epilogue
from onepass.quant.constants import BLOCK
from onepass.quant.cpu_math import encode_row
from onepass.runtime.cpu.math import f32, outline, row, widen_run
from onepass.runtime.cpu.rows import KINDS, fetch, put, row_at

_FLOAT64 = KINDS[torch.float64]


@outline
def _read(target: Any, address: int, kind: int, start: int) -> None:
    if kind == _FLOAT64:
        widen_run(row_at(address, 0.0, start, len(target)), target)
    else:
        fetch(target, address, kind, start, -0.0)


@outline
def _biased(values: Any, accumulators: Any, bias: int, kind: int, start: int) -> None:
    if not bias:
        widen_run(accumulators, values)
        return
    _read(values, bias, kind, start)
    for n in range(len(values)):
        values[n] += f32(accumulators[n])


@outline
def finish(accumulators: Any, up: Any, m: int, left: int, at: Addresses, epilogue: Epilogue, working: Any) -> None:
    """`accumulators` are of row `m` from column `left`, which for codes starts a block. `working` is two such rows."""
    N, strides, width = epilogue.N, epilogue.strides, len(accumulators)
    start, (first, second) = m * N + left, working
    if epilogue.out_kind == ACCUMULATORS:
        widen_run(accumulators, row_at(at.out, np.int32(0), start, width))
        return
    values, other = row(first, 0, 0, width), row(second, 0, 0, width)
    _biased(values, accumulators, at.bias, epilogue.bias_kind, left)
    activate(values, epilogue.activation)
    if epilogue.halves == 2:
        _biased(other, up, at.bias, epilogue.bias_kind, N + left)
        for n in range(width):
            values[n] *= other[n]
    if at.gate:
        _read(other, at.gate, epilogue.gate_kind, m // strides.gate_repeat * strides.gate + left)
        for n in range(width):
            values[n] *= other[n]
    if at.residual:
        _read(other, at.residual, epilogue.residual_kind, m * strides.residual + left)
        for n in range(width):
            values[n] += other[n]
    if epilogue.out_kind == CODES:
        for n in range(0, width, BLOCK):
            scale_at = at.out_scale + 4 * (m * ((N + BLOCK - 1) // BLOCK) + (left + n) // BLOCK)
            encode_row(row(values, n, 1, min(BLOCK, width - n)), at.out + start + n, scale_at, epilogue.encoding)
    elif epilogue.out_kind == _FLOAT64:
        widen_run(values, row_at(at.out, 0.0, start, width))
    else:
        put(values, at.out, epilogue.out_kind, start)
