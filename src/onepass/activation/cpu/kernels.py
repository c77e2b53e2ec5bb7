"""The Numba kernels of the activations. `at` holds addresses, 0 for what is absent, and `model` gives their type."""

from typing import Any

import numpy as np
from numba import types

from onepass.activation.cpu_math import value_and_slope
from onepass.quant.cpu_math import encode_row
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.lanes import LANES, load, look_up, store
from onepass.runtime.cpu.math import by_type, inline, narrow, segment, widen
from onepass.runtime.cpu.rows import release, row_at, workspace

_PANEL = 1024


@inline
def _compute(x: Any, found: Any, which: int, slopes: bool) -> None:
    for i in range(len(x)):
        pair = value_and_slope(x[i], which)
        found[i] = pair[1] if slopes else pair[0]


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
def activation_forward_lookup(begin: int, end: int, at: Any, table: Any, N: int, strides: Any) -> None:
    for item in range(begin, end):
        m, left, width = segment(item, N)
        x = row_at(at[0], table[0], m * strides[0] + left, width)
        y = row_at(at[2], table[0], m * strides[2] + left, width)
        for i in range(width):
            y[i] = table[x[i]]


@kernel
def activation_backward_lookup(begin: int, end: int, at: Any, model: Any, table: Any, N: int, strides: Any) -> None:
    slopes = table[1]
    for item in range(begin, end):
        m, left, width = segment(item, N)
        dy = row_at(at[0], model, m * strides[0] + left, width)
        x = row_at(at[1], model, m * strides[1] + left, width)
        dx = row_at(at[3], model, m * strides[3] + left, width)
        for i in range(0, width & -LANES, LANES):
            store(dx, i, load(dy, i, 0) * look_up(slopes, x, i))
        for i in range(width & -LANES, width):
            dx[i] = narrow(widen(dy[i]) * slopes[np.uint16(x[i])], dx)


@kernel
def activation_forward(begin: int, end: int, at: Any, model: Any, function: Any, N: int, strides: Any) -> None:
    memory, (values,) = workspace(widen(model), _PANEL, (True,))
    for item in range(begin, end):
        m, start, length = segment(item, N)
        for left in range(start, start + length, _PANEL):
            width = min(_PANEL, start + length - left)
            x = row_at(at[0], model, m * strides[0] + left, width)
            up = row_at(at[1], model, m * strides[1] + left, width)
            y = row_at(at[2], model, m * strides[2] + left, width)
            _evaluate(x, values, function, False)
            for i in range(width):
                y[i] = narrow(values[i] * widen(up[i]) if at[1] else values[i], y)
    release(memory)


@kernel
def activation_codes(
    begin: int, end: int, at: Any, model: Any, function: Any, N: int, strides: Any, codes: Any
) -> None:
    memory, (values,) = workspace(widen(model), N, (True,))
    for m in range(begin, end):
        _evaluate(row_at(at[0], model, m * strides[0], N), values, function, False)
        up = row_at(at[1], model, m * strides[1], N if at[1] else 0)
        for i in range(len(up)):
            values[i] *= widen(up[i])
        encode_row(values, at[2] + m * N, at[3] + 4 * m, codes)
    release(memory)


@kernel
def activation_backward(begin: int, end: int, at: Any, model: Any, function: Any, N: int, strides: Any) -> None:
    memory, (found,) = workspace(widen(model), _PANEL, (True,))
    for item in range(begin, end):
        m, start, length = segment(item, N)
        for left in range(start, start + length, _PANEL):
            width = min(_PANEL, start + length - left)
            dy = row_at(at[0], model, m * strides[0] + left, width)
            x = row_at(at[1], model, m * strides[1] + left, width)
            up = row_at(at[2], model, m * strides[2] + left, width)
            dx = row_at(at[3], model, m * strides[3] + left, width)
            d_up = row_at(at[4], model, m * strides[4] + left, width)
            if at[3]:
                _evaluate(x, found, function, True)
                for i in range(width):
                    dx[i] = narrow(widen(dy[i]) * found[i] * widen(up[i]) if at[2] else widen(dy[i]) * found[i], dx)
            if at[4]:
                _evaluate(x, found, function, False)
                for i in range(width):
                    d_up[i] = narrow(widen(dy[i]) * found[i], d_up)
    release(memory)


@kernel
def activation_table(begin: int, end: int, x: Any, which: int, table: Any) -> None:
    for i in range(begin, end):
        table[0, i], table[1, i] = value_and_slope(x[i], which)
