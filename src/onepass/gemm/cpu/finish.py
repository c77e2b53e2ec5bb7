"""The epilogue: from a run of one row's scaled sums to the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.activation.constants import GATED, PLAIN
from onepass.activation.cpu_math import activate
from onepass.quant.constants import STRIP
from onepass.quant.cpu_math import encode_row
from onepass.quant.formats import Encoding, format_or_none
from onepass.runtime.cpu.math import f32, outline, row, widen_run
from onepass.runtime.cpu.rows import KINDS, fetch, put, row_at

_FLOAT64, _CODES, _RAW = KINDS[torch.float64], -1, -2
STRIP_COLS = STRIP[1]


class Epilogue(NamedTuple):
    N: int
    halves: int
    activation: int
    bias_kind: int
    gate_kind: int
    residual_kind: int
    out_kind: int
    gate_repeat: int
    gate_stride: int
    residual_stride: int
    numbers: Encoding


def epilogue(extras: Sequence[Tensor | None], output: Tensor, activation: str | None, steps: Sequence[int]) -> Epilogue:
    """`extras` are the bias, the gate and the residual."""
    gate_repeat, gate_stride, residual_stride = steps
    name, codes = GATED.get(activation or "", activation), format_or_none(output.dtype)
    bias_kind, gate_kind, residual_kind = (0 if each is None else KINDS[each.dtype] for each in extras)
    return Epilogue(
        output.shape[-1], 2 if activation in GATED else 1, PLAIN.index(name) if name else -1, bias_kind, gate_kind,
        residual_kind, _CODES if codes else KINDS.get(output.dtype, _RAW), gate_repeat, gate_stride, residual_stride,
        codes.encoding if codes else Encoding(0.0, 0, 0),
    )  # fmt: skip


@outline
def _read(target: Any, address: int, kind: int, start: int) -> None:
    if kind == _FLOAT64:
        widen_run(row_at(address, 0.0, start, len(target)), target)
    else:
        fetch(target, address, kind, start, -0.0)


@outline
def _biased(values: Any, sums: Any, bias: int, kind: int, start: int) -> None:
    if not bias:
        widen_run(sums, values)
        return
    _read(values, bias, kind, start)
    for n in range(len(values)):
        values[n] += f32(sums[n])


@outline
def finish(sums: Any, up_sums: Any, m: int, left: int, addresses: Any, e: Epilogue, working: Any) -> None:
    """`sums` are of row `m` from column `left`, which for codes starts a strip. `working` is two such rows."""
    (bias, gate, residual, out, out_scale), width, start = addresses[4:], len(sums), m * e.N + left
    if e.out_kind == _RAW:
        widen_run(sums, row_at(out, np.int32(0), start, width))
        return
    values, other = row(working[0], 0, 0, width), row(working[1], 0, 0, width)
    _biased(values, sums, bias, e.bias_kind, left)
    activate(values, e.activation)
    if e.halves == 2:
        _biased(other, up_sums, bias, e.bias_kind, e.N + left)
        for n in range(width):
            values[n] *= other[n]
    if gate:
        _read(other, gate, e.gate_kind, m // e.gate_repeat * e.gate_stride + left)
        for n in range(width):
            values[n] *= other[n]
    if residual:
        _read(other, residual, e.residual_kind, m * e.residual_stride + left)
        for n in range(width):
            values[n] += other[n]
    if e.out_kind == _CODES:
        for n in range(0, width, STRIP_COLS):
            strip = m * ((e.N + STRIP_COLS - 1) // STRIP_COLS) + (left + n) // STRIP_COLS
            encode_row(row(values, n, 1, min(STRIP_COLS, width - n)), out + start + n, out_scale + 4 * strip, e.numbers)
    elif e.out_kind == _FLOAT64:
        widen_run(values, row_at(out, 0.0, start, width))
    else:
        put(values, out, e.out_kind, start)
