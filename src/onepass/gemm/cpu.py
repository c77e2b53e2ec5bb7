"""The product on the CPU: Numba decodes panels and finishes them, and PyTorch's float32 product multiplies.

Codes are exact in float32, and so is a sum of up to 1024 INT8 products. Panels keep the extra memory bounded.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from onepass.activation.constants import GATED, PLAIN
from onepass.activation.cpu_math import activate
from onepass.gemm.operands import gate_rows, low_rank_as_residual, residual_rows
from onepass.quant.constants import FORMATS
from onepass.quant.cpu_math import decode, encode_run, largest_magnitude, scale_at, scale_for
from onepass.runtime import control, layout
from onepass.runtime.cpu_compile import array, kernel
from onepass.runtime.cpu_math import add_any_order, by_type, f32, inline, narrow, row, widen
from onepass.runtime.cpu_pages import expect_write
from onepass.runtime.cpu_rows import release, workspace
from onepass.runtime.cpu_threads import spread

_PANEL = 1024
_FEW_ROWS = 12  # up to here, a run of weights is decoded into the nearest cache and multiplied by each row in turn


@by_type
def _value(stored: Any, mantissa: Any) -> Any:
    if stored in (types.int8, types.uint8):
        return lambda stored, mantissa: decode(stored, mantissa)
    return lambda stored, mantissa: widen(stored)


@inline
def _decode_run(source: Any, target: Any, mantissa: int) -> None:
    for k in range(len(source)):
        target[k] = _value(source[k], mantissa)


@kernel
def gemm_decode(begin: int, end: int, codes: Any, panel: Any, stride: int, mantissa: int) -> None:
    for m in range(begin, end):
        _decode_run(row(codes, m, stride, panel.shape[1]), panel[m], mantissa)


@kernel
def gemm_matvec(
    begin: int, end: int, x: Any, x_scales: Any, codes: Any, w_scales: Any, sums: Any, stride: int, step: int,
    mantissa: int,
) -> None:  # fmt: skip
    """Each operand has a scale for each `step` of terms and row."""
    K, (memory, (weights,)) = x.shape[1], workspace(f32(0), step, (True,))
    for n in range(begin, end):
        for block in range(len(x_scales)):
            source = row(codes, n * stride + block * step, 1, min(step, K - block * step))
            _decode_run(source, weights, mantissa)
            for m in range(len(x)):
                values, total = row(x[m], block, step, len(source)), f32(0)
                for k in range(len(source)):
                    total = add_any_order(total, values[k] * weights[k])
                sums[m, n] = (sums[m, n] if block else 0.0) + total * (x_scales[block, m] * w_scales[block, n])
    release(memory)


@kernel
def gemm_accumulate(begin: int, end: int, part: Any, x_scales: Any, y_scales: Any, sums: Any, first: bool) -> None:
    for m in range(begin, end):
        source, target, factor = part[m], sums[m], x_scales[m]
        for n in range(len(source)):
            target[n] = (0.0 if first else target[n]) + source[n] * (factor * y_scales[n])


@kernel
def gemm_scales(
    begin: int, end: int, scale: Any, out: Any, top: int, step: int, K: int, group_rows: int, group_cols: int
) -> None:
    for block in range(len(out)):
        for m in range(begin, end):
            out[block, m] = scale_at(scale, top + m, block * step, K, group_rows, group_cols)


@inline
def _biased(sums: Any, bias: Any, start: int, values: Any) -> None:
    for n in range(len(values)):
        values[n] = sums[n]
    if bias is not None:
        mine = bias[start:]
        for n in range(len(values)):
            values[n] += f32(widen(mine[n]))


@by_type
def _emit(values: Any, target: Any, scales: Any, at: Any, format: Any) -> Any:
    def plain(values: Any, target: Any, scales: Any, at: Any, format: Any) -> None:
        for n in range(len(values)):
            target[n] = narrow(values[n], target)

    def quantised(values: Any, target: Any, scales: Any, at: Any, format: Any) -> None:
        for start in range(0, len(values), 128):
            strip = values[start : start + 128]
            scales[at + start // 128] = scale = scale_for(largest_magnitude(strip), format[0])
            encode_run(strip, scale, target[start:], format[0], format[1], format[2])

    return plain if scales == types.none else quantised


@kernel
def gemm_finish(
    begin: int, end: int, sums: Any, bias: Any, gate: Any, residual: Any, out: Any, out_scale: Any, top: int,
    left: int, N: int, activation: int, gate_repeat: int, gate_stride: int, residual_stride: int, format: Any,
) -> None:  # fmt: skip
    """`sums` is (1, rows, columns) of one panel, or (2, ...) for the gate and up halves."""
    width = sums.shape[2]
    memory, (values, up) = workspace(np.float32(0), width, (True, True))
    for i in range(begin, end):
        m = top + i
        _biased(sums[0, i], bias, left, values)
        activate(values, activation)
        if len(sums) == 2:
            _biased(sums[1, i], bias, N + left, up)
            for n in range(width):
                values[n] *= up[n]
        if gate is not None:
            factors = row(gate[left:], m // gate_repeat, gate_stride, width)
            for n in range(width):
                values[n] *= f32(widen(factors[n]))
        if residual is not None:
            terms = row(residual[left:], m, residual_stride, width)
            for n in range(width):
                values[n] += f32(widen(terms[n]))
        _emit(values, row(out[left:], m, N, width), out_scale, m * ((N + 127) // 128) + left // 128, format)
    release(memory)


class _Operand:
    def __init__(self, codes: Tensor, scale: Tensor | None, group: Sequence[int]) -> None:
        self.K = codes.shape[-1]
        found, self.stride = layout.rows(codes, self.K)
        self.codes, self.scale, self.group = array(found), array(layout.packed(scale)), group
        self.mantissa = FORMATS[codes.dtype].mantissa if codes.dtype in FORMATS else 0

    def panel(self, top: int, rows: int, k: int, depth: int) -> Any:
        panel = np.empty((rows, depth), np.float32)
        spread(gemm_decode, rows, depth, self.codes[top * self.stride + k :], panel, self.stride, self.mantissa)
        return panel

    def scales(self, top: int, rows: int, step: int) -> Any:
        """For each `step` of terms, one for each row."""
        scales = np.ones((layout.cdiv(self.K, step), rows))
        if self.scale is not None:
            spread(gemm_scales, rows, len(scales), self.scale, scales, top, step, self.K, *self.group)
        return scales


def _sum_panel(a: _Operand, w: _Operand, top: int, left: int, sums: Any) -> None:
    (rows, cols), step = sums.shape, a.group[1] or w.group[1] or _PANEL
    x_scales, y_scales = a.scales(top, rows, step), w.scales(left, cols, step)
    if rows <= _FEW_ROWS:
        x, codes = a.panel(top, rows, 0, a.K), w.codes[left * w.stride :]
        spread(gemm_matvec, cols, rows * a.K, x, x_scales, codes, y_scales, sums, w.stride, step, w.mantissa)
        return
    part = np.empty((rows, cols), np.float32)
    for block, k in enumerate(range(0, a.K, step)):
        depth = min(step, a.K - k)
        x, y = a.panel(top, rows, k, depth), w.panel(left, cols, k, depth)
        control.note_kernel("torch.mm", "PyTorch's float32 product multiplies the decoded panels", {"K": depth})
        torch.mm(torch.from_numpy(x), torch.from_numpy(y).T, out=torch.from_numpy(part))
        spread(gemm_accumulate, rows, cols, part, x_scales[block], y_scales[block], sums, k == 0)


def _multiply(
    a: Tensor, a_scale: Tensor | None, w: Tensor, w_scale: Tensor, bias: Tensor | None, gate: Tensor | None,
    residual: Tensor | None, a_group: Sequence[int], w_group: Sequence[int], activation: str | None, dtype: torch.dtype,
    fast: bool, output: Tensor, out_scale: Tensor | None,
) -> None:  # fmt: skip
    if output.numel() == 0:
        return
    N, raw = output.shape[-1], dtype == torch.int32
    M, halves, name = output.numel() // N, 2 if activation in GATED else 1, GATED.get(activation or "", activation)
    x, y = _Operand(a, None if raw else a_scale, a_group), _Operand(w, None if raw else w_scale, w_group)
    (gate, gate_repeat, gate_stride), (residual, residual_stride) = gate_rows(gate, output), residual_rows(residual)
    arrays = [array(tensor) for tensor in (layout.packed(bias), gate, residual, output, out_scale)]
    options = PLAIN.index(name) if name else -1, gate_repeat, gate_stride, residual_stride
    expect_write(output)
    format = FORMATS[dtype].numbers if dtype in FORMATS else None
    width = _PANEL * (16 if M <= _FEW_ROWS else 1)
    for top in range(0, M, _PANEL):
        for left in range(0, N, width):
            rows, cols = min(_PANEL, M - top), min(width, N - left)
            sums = (np.empty if x.K else np.zeros)((halves, rows, cols))
            for half in range(halves):
                _sum_panel(x, y, top, half * N + left, sums[half])
            if raw:
                arrays[3].reshape(M, N)[top : top + rows, left : left + cols] = sums[0]
            else:
                spread(gemm_finish, rows, 4 * cols, sums, *arrays, top, left, N, *options, format)


def scaled_linear(*args: Any) -> Callable[..., None]:
    settings = args[7:12]
    return lambda *tensors: _multiply(*tensors[:7], *settings, *tensors[7:])


low_rank_linear = partial(low_rank_as_residual, _multiply)
