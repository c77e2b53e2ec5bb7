"""The Numba kernel for the forward of the norms."""

from typing import Any, NamedTuple

import numpy as np

from onepass.norm.cpu.rows import NO_OFFSET, PIECE, Place, extents, is_usual, refresh, shrink_factor
from onepass.quant.cpu_math import encode_row, rotate
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.lanes import LANES, fused, load, peek, prefetch, splat, store, total
from onepass.runtime.cpu.math import inline, like, outline, widen
from onepass.runtime.cpu.rows import fetch, release, row_at, workspace


class Problem(NamedTuple):
    model: Any  # a value of the type that is normalised
    out_model: Any  # and one of the type that the norm is written in
    N: int
    centred: bool
    eps: float
    offset: float
    x: Place
    weight: Place
    bias: Place
    residual: Place
    gate: Place


class _Rows(NamedTuple):
    """Where a norm reads and writes."""

    x_at: int
    stride: int
    y_at: Any
    y_stride: int
    stats_at: int


@inline
def _piece_sums(x: Any, i: int, stop: int, factor: Any, origin: Any, ahead: Any) -> Any:
    plain = squares = splat(like(0, origin))
    while i < stop:
        centred = fused(load(x, i, origin), factor, -origin * factor)
        plain, squares = plain + centred, fused(centred, centred, squares)
        prefetch(ahead, i)
        i += LANES
    return total(plain), total(squares)


@outline
def _sums(x: Any, factor: Any, origin: Any, ahead: Any) -> tuple[float, float]:
    """The sums of `(x - origin) * factor` and of its square."""
    plain, squares = 0.0, 0.0
    for start in range(0, len(x), PIECE):
        a, b = _piece_sums(x, start, min(start + PIECE, len(x)), factor, origin, ahead)
        plain, squares = plain + a, squares + b
    return plain, squares


@outline
def _careful_moments(x: Any, first: Any, centred: bool, eps: float, ahead: Any) -> Any:
    """The factor, the split mean and the inverse deviation of any row."""
    factor = like(1, first)
    while True:
        origin = like(0, first)
        if centred:
            shifted, _ = _sums(x, factor, first, ahead)
            origin = like(first + shifted / len(x) / factor, first)
        rest, squares = _sums(x, factor, origin, ahead)
        if squares < np.inf or factor != 1:
            break
        factor = shrink_factor(first)
    rest = rest / len(x) if centred else 0.0
    variance = squares / len(x) - rest * rest
    rstd = 1 / np.sqrt((0.0 if variance < 0 else variance) + eps * factor * factor)
    return factor, origin * factor, rest, like(rstd, first)


@inline
def _normalise(
    m: int, stop: int, problem: Problem, rows: _Rows, weight: Any, bias: Any, centred: bool, usual: bool
) -> None:
    """One pass takes the moments about the mean of the first few values. If that is too far out, three more follow."""
    (x_at, stride, y_at, y_stride, stats_at), (N, extent) = rows, extents(problem.N, usual)
    model, eps, one = problem.model, problem.eps, like(1, widen(problem.model))
    per_N, ahead = 1 / N, max(stride, 1024)
    while m < stop:
        x, y = row_at(x_at, model, m * stride, extent), row_at(y_at, problem.out_model, m * y_stride, extent)
        first = centre = like(0, one)
        if centred:
            first = widen(x[0])
            centre = first + total(load(x, 0, first) - first) * like(1 / LANES, one)
        if N <= PIECE:
            a, b = _piece_sums(x, 0, N, one, centre, y)
            plain, squares = np.float64(a), np.float64(b)
        else:
            plain, squares = _sums(x, one, centre, y)
        factor, rest, square = one, plain * per_N if centred else 0.0, squares * per_N
        rstd = like(1 / np.sqrt(square - rest * rest + eps), one)
        if not 3 * rest * rest <= square < np.inf:
            factor, centre, rest, rstd = _careful_moments(row_at(x_at, model, m * stride, N), first, centred, eps, y)
        shift, i = like(-rest * rstd, one), 0
        while i < N:
            values = fused(fused(load(x, i, 0), factor, -centre), rstd, shift)
            if usual or (len(weight) and len(bias)):
                values = fused(values, peek(weight, i), peek(bias, i))
            elif len(weight):
                values = values * peek(weight, i)
            elif len(bias):
                values = values + peek(bias, i)
            store(y, i, values)
            prefetch(x, ahead + i)
            i += LANES
        if stats_at:
            stats = row_at(stats_at, one, 2 * m, 2)
            stats[0], stats[1] = (np.float64(centre) - first * factor) + rest, rstd if factor == one else -rstd
        m += 1


@outline
def _add(target: Any, residual: Any, values: Any, gate: Any) -> None:
    for i in range(0, len(target), LANES):
        x = peek(values, i)
        store(target, i, fused(x, peek(gate, i), load(residual, i, 0)) if len(gate) else x + load(residual, i, 0))


@kernel
def norm_forward(begin: int, end: int, addresses: Any, problem: Problem, encoding: Any, rotation: int) -> None:
    """`encoding` is None, or that of the result's codes."""
    x_at, weight_at, bias_at, residual_at, gate_at, y_at, total_at, stats_at, scale_at = addresses
    model, N = problem.model, problem.N
    wanted = weight_at != 0, bias_at != 0, gate_at != 0, residual_at != 0 or encoding is not None
    memory, (weight, bias, gate, work) = workspace(widen(model), N, wanted)
    source_at, stride = (total_at, N) if residual_at else (x_at, problem.x.stride)
    target_at, target_stride = (y_at, N) if encoding is None else (np.int64(work.ctypes.data), 0)
    rows = _Rows(source_at, stride, target_at, target_stride, stats_at)
    weight_until = bias_until = gate_until = m = begin
    while m < end:
        weight_until = refresh(weight, weight_at, problem.weight, m, weight_until, problem.offset)
        bias_until = refresh(bias, bias_at, problem.bias, m, bias_until, NO_OFFSET)
        stop = m + 1 if len(work) else min(end, weight_until, bias_until)
        if residual_at:
            gate_until = refresh(gate, gate_at, problem.gate, m, gate_until, NO_OFFSET)
            fetch(work, x_at, problem.x.kind, m * problem.x.stride, NO_OFFSET)
            residual = row_at(residual_at, model, m * problem.residual.stride, N)
            _add(row_at(total_at, model, m * N, N), residual, work, gate)
        if problem.centred and weight_at and bias_at and is_usual(N):
            _normalise(m, stop, problem, rows, weight, bias, np.bool_(True), np.bool_(True))
        else:
            _normalise(m, stop, problem, rows, weight, bias, problem.centred, np.bool_(False))
        if encoding is not None:
            rotate(work, work, rotation)
            encode_row(work, y_at + m * N, scale_at + 4 * m, encoding)
        m = stop
    release(memory)
