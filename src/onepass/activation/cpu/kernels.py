"""The Numba kernels of the activations. An address is 0 for what is absent, and `model` gives their type."""

from typing import Any

import numpy as np
from numba import types

from onepass.activation.arguments import BackwardTensors, ForwardTensors
from onepass.activation.cpu_math import value_and_slope
from onepass.quant.cpu_math import encode_row
from onepass.quant.formats import Encoding
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.lanes import LANES, load, look_up, store
from onepass.runtime.cpu.math import by_type, inline, narrow, segment, widen
from onepass.runtime.cpu.rows import release, row_at, workspace

_PANEL = 1024


@inline
def _compute(x: Any, found: Any, which: int, slopes: bool) -> None:
    for i in range(len(x)):
        value, slope = value_and_slope(x[i], which)
        found[i] = slope if slopes else value


@by_type
def _evaluate(x: Any, found: Any, function: Any, slopes: Any) -> Any:
    """Values or slopes in the compute type. `function` is a table of both, or else a position in `PLAIN`."""

    def looked_up(x: Any, found: Any, function: Any, slopes: Any) -> None:
        table = function[int(slopes)]
        for i in range(len(x)):
            found[i] = table[np.uint16(x[i])]

    def computed(x: Any, found: Any, function: Any, slopes: Any) -> None:
        if function == 0:
            _compute(x, found, 0, slopes)
        elif function == 1:
            _compute(x, found, 1, slopes)
        else:
            _compute(x, found, 2, slopes)

    return looked_up if isinstance(function, types.Array) else computed


@kernel
def activation_forward_lookup(
    begin: int, end: int, addresses: Any, table: Any, N: int, strides: ForwardTensors
) -> None:
    at = ForwardTensors(*addresses)
    for item in range(begin, end):
        m, left, width = segment(item, N)
        x = row_at(at.x, table[0], m * strides.x + left, width)
        y = row_at(at.y, table[0], m * strides.y + left, width)
        for i in range(width):
            y[i] = table[x[i]]


@kernel
def activation_backward_lookup(
    begin: int, end: int, addresses: Any, model: Any, table: Any, N: int, strides: BackwardTensors
) -> None:
    at = BackwardTensors(*addresses)
    slopes = table[1]
    for item in range(begin, end):
        m, left, width = segment(item, N)
        dy = row_at(at.dy, model, m * strides.dy + left, width)
        x = row_at(at.x, model, m * strides.x + left, width)
        dx = row_at(at.dx, model, m * strides.dx + left, width)
        for i in range(0, width & -LANES, LANES):
            store(dx, i, load(dy, i, 0) * look_up(slopes, x, i))
        for i in range(width & -LANES, width):
            dx[i] = narrow(widen(dy[i]) * slopes[np.uint16(x[i])], dx)


@kernel
def activation_forward(
    begin: int, end: int, addresses: Any, model: Any, function: Any, N: int, strides: ForwardTensors
) -> None:
    at = ForwardTensors(*addresses)
    memory, (values,) = workspace(widen(model), _PANEL, (True,))
    for item in range(begin, end):
        m, start, length = segment(item, N)
        for left in range(start, start + length, _PANEL):
            width = min(_PANEL, start + length - left)
            x = row_at(at.x, model, m * strides.x + left, width)
            up = row_at(at.up, model, m * strides.up + left, width)
            y = row_at(at.y, model, m * strides.y + left, width)
            _evaluate(x, values, function, False)
            for i in range(width):
                y[i] = narrow(values[i] * widen(up[i]) if at.up else values[i], y)
    release(memory)


@kernel
def activation_codes(
    begin: int, end: int, addresses: Any, model: Any, function: Any, N: int, strides: Any, encoding: Encoding
) -> None:
    (x_at, up_at, codes_at, scale_at), (x_stride, up_stride) = addresses, strides
    memory, (values,) = workspace(widen(model), N, (True,))
    for m in range(begin, end):
        _evaluate(row_at(x_at, model, m * x_stride, N), values, function, False)
        up = row_at(up_at, model, m * up_stride, N if up_at else 0)
        for i in range(len(up)):
            values[i] *= widen(up[i])
        encode_row(values, codes_at + m * N, scale_at + 4 * m, encoding)
    release(memory)


@kernel
def activation_backward(
    begin: int, end: int, addresses: Any, model: Any, function: Any, N: int, strides: BackwardTensors
) -> None:
    at = BackwardTensors(*addresses)
    memory, (found,) = workspace(widen(model), _PANEL, (True,))
    for item in range(begin, end):
        m, start, length = segment(item, N)
        for left in range(start, start + length, _PANEL):
            width = min(_PANEL, start + length - left)
            dy = row_at(at.dy, model, m * strides.dy + left, width)
            x = row_at(at.x, model, m * strides.x + left, width)
            up = row_at(at.up, model, m * strides.up + left, width)
            dx = row_at(at.dx, model, m * strides.dx + left, width)
            d_up = row_at(at.d_up, model, m * strides.d_up + left, width)
            if at.dx:
                _evaluate(x, found, function, True)
                for i in range(width):
                    dx[i] = narrow(widen(dy[i]) * found[i] * widen(up[i]) if at.up else widen(dy[i]) * found[i], dx)
            if at.d_up:
                _evaluate(x, found, function, False)
                for i in range(width):
                    d_up[i] = narrow(widen(dy[i]) * found[i], d_up)
    release(memory)


@kernel
def activation_table(begin: int, end: int, x: Any, which: int, values: Any, slopes: Any) -> None:
    for i in range(begin, end):
        values[i], slopes[i] = value_and_slope(x[i], which)
