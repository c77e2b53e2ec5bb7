"""The norm family's Numba backend. A row comes from memory once; its later passes run in the cache."""

import math
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from onepass.norm.constants import SHRINK_32, SHRINK_64
from onepass.runtime import layout
from onepass.runtime.cpu_compile import array, kernel
from onepass.runtime.cpu_math import add_any_order, by_type, fma, inline, like, narrow, row, widen
from onepass.runtime.cpu_threads import spread

_PIECE = 1024  # terms added in the compute type before a sum moves to float64
_BATCH = 32  # likewise for the rows of a weight gradient
_MAX_PARTS = 64  # of a weight gradient; set by the shape alone, so that the thread count cannot change the bits
_PART_SIZE = 1 << 17


@by_type
def _shrink_factor(model: Any) -> Any:
    return (lambda model: SHRINK_64) if model == types.float64 else (lambda model: np.float32(SHRINK_32))


@by_type
def _element(values: Any, i: Any, default: Any) -> Any:
    if values == types.none:
        return lambda values, i, default: default
    return lambda values, i, default: widen(values[i])


@inline
def _moments(x: Any, factor: Any, centre: Any) -> Any:
    """The means of `x * factor - centre` and of its square."""
    total, squares = 0.0, 0.0
    for start in range(0, len(x), _PIECE):
        piece, a, b = x[start : start + _PIECE], like(0, centre), like(0, centre)
        for i in range(len(piece)):
            centred = fma(widen(piece[i]), factor, -centre)
            a, b = add_any_order(a, centred), add_any_order(b, centred * centred)
        total, squares = total + a, squares + b
    return total / len(x), squares / len(x)


@kernel
def norm_forward(
    begin: int, end: int, x: Any, weight: Any, bias: Any, y: Any, stats: Any, N: int, stride: int, eps: float
) -> None:
    for m in range(begin, end):
        source, target = row(x, m, stride, N), row(y, m, N, N)
        one = like(1, widen(source[0]))
        factor = one
        while True:
            first = widen(source[0]) * factor
            centre = like(first + _moments(source, factor, first)[0], one)
            rest, squares = _moments(source, factor, centre)
            if squares < np.inf or factor != one:
                break
            factor = _shrink_factor(one)
        rstd = like(1 / np.sqrt(max(squares - rest * rest, 0.0) + eps * factor * factor), one)
        offset = like(-rest * rstd, one)
        for i in range(N):
            normed = fma(fma(widen(source[i]), factor, -centre), rstd, offset)
            target[i] = narrow(fma(normed, _element(weight, i, one), _element(bias, i, like(-0.0, one))), y)
        if stats is not None:
            stats[2 * m], stats[2 * m + 1] = (np.float64(centre) - first) + rest, rstd if factor == one else -rstd


@kernel
def norm_backward(
    begin: int, end: int, dy: Any, x: Any, weight: Any, stats: Any, dx: Any, partials: Any, M: int, N: int,
    dy_stride: int, x_stride: int, part_rows: int,
) -> None:  # fmt: skip
    one = like(1, stats[0])
    d_weight, d_bias = np.zeros(N, stats.dtype), np.zeros(N, stats.dtype)
    for m in range(begin * part_rows, min(end * part_rows, M)):
        grad, source = row(dy, m, dy_stride, N), row(x, m, x_stride, N)
        factor, rstd = _shrink_factor(one) if stats[2 * m + 1] < 0 else one, abs(stats[2 * m + 1])
        first = widen(source[0]) * factor
        centre = first + stats[2 * m]
        offset = -((first - centre) + stats[2 * m]) * rstd
        if dx is not None:
            plain, weighted = _row_sums(grad, source, weight, factor, centre, rstd, offset)
            target = row(dx, m, N, N)
            for i in range(N):
                normed = fma(fma(widen(source[i]), factor, -centre), rstd, offset)
                g = widen(grad[i]) * _element(weight, i, one)
                target[i] = narrow(fma(normed, -weighted, g - plain) * (rstd * factor), dx)
        if partials is not None:
            for i in range(N):
                normed = fma(fma(widen(source[i]), factor, -centre), rstd, offset)
                d_weight[i] = fma(widen(grad[i]), normed, d_weight[i])
                d_bias[i] += widen(grad[i])
            if (m + 1) % _BATCH == 0 or m + 1 == M:
                _move(d_weight, row(partials, 2 * (m // part_rows), N, N))
                _move(d_bias, row(partials, 2 * (m // part_rows) + 1, N, N))


@inline
def _row_sums(grad: Any, source: Any, weight: Any, factor: Any, centre: Any, rstd: Any, offset: Any) -> Any:
    """The means of `grad * weight`, plain and times the normalised row."""
    plain, weighted = 0.0, 0.0
    for start in range(0, len(source), _PIECE):
        a, b = like(0, rstd), like(0, rstd)
        for j in range(min(_PIECE, len(source) - start)):
            i = np.uint64(start + j)
            g = widen(grad[i]) * _element(weight, i, like(1, rstd))
            normed = fma(fma(widen(source[i]), factor, -centre), rstd, offset)
            a, b = add_any_order(a, g), add_any_order(b, g * normed)
        plain, weighted = plain + a, weighted + b
    return like(plain / len(source), rstd), like(weighted / len(source), rstd)


@inline
def _move(part: Any, total: Any) -> None:
    for i in range(len(part)):
        total[i] += part[i]
        part[i] = 0


@kernel
def norm_parameter_grads(begin: int, end: int, partials: Any, d_weight: Any, d_bias: Any, N: int) -> None:
    for i in range(begin, end):
        if d_weight is not None:
            d_weight[i] = narrow(partials[i :: 2 * N].sum(), d_weight)
        if d_bias is not None:
            d_bias[i] = narrow(partials[N + i :: 2 * N].sum(), d_bias)


def layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, dtype: torch.dtype, keep: bool,
    output: Tensor, stats: Tensor | None,
) -> None:  # fmt: skip
    if input.numel() == 0:
        layout.zero(stats)
        return
    N = math.prod(input.shape[-dims:])
    x, stride = layout.rows(input, N)
    arrays = map(array, (x, layout.packed(weight), layout.packed(bias), output, stats))
    spread(norm_forward, x.numel() // N, N + 32, *arrays, N, stride, eps)


def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
    layer_norm(input, weight, bias, 1, eps, output.dtype, False, output, None)


def layer_norm_backward(
    grad: Tensor, input: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dims: int, eps: float,
    wanted: list[bool], d_input: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    if input.numel() == 0:
        layout.zero(d_weight, d_bias)
        return
    N = math.prod(input.shape[-dims:])
    M = input.numel() // N
    (dy, dy_stride), (x, x_stride) = layout.rows(grad, N), layout.rows(input, N)
    part_rows = _BATCH * layout.cdiv(max(layout.cdiv(M, _MAX_PARTS), _PART_SIZE // N, 1), _BATCH)
    parts = layout.cdiv(M, part_rows)
    partials = None if d_weight is None and d_bias is None else np.zeros(parts * 2 * N)
    arrays = map(array, (dy, x, layout.packed(weight), stats, d_input))
    spread(norm_backward, parts, 2 * part_rows * (N + 32), *arrays, partials, M, N, dy_stride, x_stride, part_rows)
    if partials is not None:
        spread(norm_parameter_grads, N, 4 * parts, partials, array(d_weight), array(d_bias), N)
