"""The Numba kernels of the norms.

They are compiled for the types of the main tensors, of which `models` has a value each. Other operands pass through
working rows of the compute type. `at` holds addresses, 0 for what is absent, and each `place` is an operand's kind,
its row stride, and how many rows share one of its own.
"""

from typing import Any

import numpy as np
from numba import types

from onepass.norm.constants import SHRINK_32, SHRINK_64
from onepass.quant.cpu_math import encode_row
from onepass.runtime.cpu_compile import kernel
from onepass.runtime.cpu_lanes import LANES, fused, load, peek, poke, prefetch, splat, store, total
from onepass.runtime.cpu_math import by_type, inline, like, narrow, outline, widen
from onepass.runtime.cpu_rows import fetch, put, row_at, workspace

_PIECE = 2048  # terms added in the compute type before a sum moves to float64
_BATCH = 32  # likewise for the rows of a weight gradient
_NO_OFFSET = -0.0  # keeps the sign of a zero


@by_type
def _shrink_factor(model: Any) -> Any:
    return (lambda model: SHRINK_64) if model == types.float64 else (lambda model: np.float32(SHRINK_32))


@inline
def _refresh(values: Any, address: int, place: Any, m: int, until: int, offset: float) -> int:
    """Keep an operand's working row current for row `m`. Returns the row at which it next changes."""
    if m < until or address == 0:
        return until
    kind, stride, repeat = place
    fetch(values, address, kind, m // repeat * stride, offset)
    return (m // repeat + 1) * repeat


@inline
def _shifted_sum(x: Any, factor: Any, first: Any) -> float:
    found = 0.0
    for start in range(0, len(x), _PIECE):
        sums = splat(like(0, first))
        for i in range(start, min(start + _PIECE, len(x)), LANES):
            sums = sums + fused(load(x, i, first), factor, -first * factor)
        found += total(sums)
    return found


@inline
def _centred_sums(x: Any, factor: Any, centre: Any, target: Any) -> tuple[float, float]:
    """The sums of `x * factor - centre` and of its square."""
    plain, squares = 0.0, 0.0
    for start in range(0, len(x), _PIECE):
        a, b = splat(like(0, centre)), splat(like(0, centre))
        for i in range(start, min(start + _PIECE, len(x)), LANES):
            centred = fused(load(x, i, centre / factor), factor, -centre)
            a, b = a + centred, fused(centred, centred, b)
            prefetch(target, i)
        plain, squares = plain + total(a), squares + total(b)
    return plain, squares


@kernel
def norm_forward(
    begin: int, end: int, models: Any, at: Any, places: Any, N: int, centred: bool, eps: float, offset: float,
    codes: Any,
) -> None:  # fmt: skip
    """`codes` is None, or the numbers of a format."""
    x_at, weight_at, bias_at, residual_at, gate_at, y_at, total_at, stats_at, scale_at = at
    one, per_N = like(1, widen(models[0])), 1 / N
    wanted = weight_at != 0, bias_at != 0, gate_at != 0, residual_at != 0 or codes is not None
    memory, (weight, bias, gate, work) = workspace(one, N, wanted)
    weight_until = bias_until = gate_until = 0
    stride = places[3][1] if residual_at else places[0][1]
    for m in range(begin, end):
        weight_until = _refresh(weight, weight_at, places[1], m, weight_until, offset)
        bias_until = _refresh(bias, bias_at, places[2], m, bias_until, _NO_OFFSET)
        source = row_at(x_at, models[0], m * stride, N)
        if residual_at:
            gate_until = _refresh(gate, gate_at, places[4], m, gate_until, _NO_OFFSET)
            fetch(work, x_at, places[0][0], m * places[0][1], _NO_OFFSET)
            residual, source = row_at(residual_at, models[0], m * stride, N), row_at(total_at, models[0], m * N, N)
            for i in range(0, N, LANES):
                store(source, i, fused(peek(work, i), peek(gate, i) if gate_at else splat(one), load(residual, i, 0)))
        target = row_at(y_at if codes is None else np.int64(work.ctypes.data), models[1], m * N * (codes is None), N)

        first, factor = widen(source[0]) if centred else like(0, one), one
        while True:
            centre = like(first * factor + _shifted_sum(source, factor, first) * per_N if centred else 0, one)
            rest, squares = _centred_sums(source, factor, centre, target)
            if squares < np.inf or factor != one:
                break
            factor = _shrink_factor(one)
        rest = rest * per_N if centred else 0.0
        variance = squares * per_N - rest * rest
        rstd = like(1 / np.sqrt((0.0 if variance < 0 else variance) + eps * factor * factor), one)
        shift = like(-rest * rstd, one)
        for i in range(0, N, LANES):
            y = fused(fused(load(source, i, 0), factor, -centre), rstd, shift)
            if weight_at and bias_at:
                y = fused(y, peek(weight, i), peek(bias, i))
            elif weight_at:
                y = y * peek(weight, i)
            elif bias_at:
                y = y + peek(bias, i)
            store(target, i, y)
            prefetch(source, stride + i)
        if stats_at:
            stats = row_at(stats_at, one, 2 * m, 2)
            stats[0], stats[1] = (np.float64(centre) - first * factor) + rest, rstd if factor == one else -rstd
        if codes is not None:
            encode_row(work, y_at + m * N, scale_at + 4 * m, codes)
    memory[0] = one  # keeps it alive until here


@outline
def _flush(sums: Any, partial_at: int, fresh: bool) -> None:
    """Move sums on to float64."""
    partial = row_at(partial_at, 0.0, 0, len(sums))
    for i in range(len(sums)):
        partial[i] = sums[i] + (0.0 if fresh else partial[i])
    sums[:] = 0


@kernel
def norm_backward(
    begin: int, end: int, models: Any, at: Any, places: Any, N: int, centred: bool, offset: float, group_rows: int,
    part_rows: int, partials_at: int, slots: Any,
) -> None:  # fmt: skip
    """An item is up to `part_rows` rows of one group. `places` end with that of the gradient of what the gate scaled.

    For weight, bias and gate, `slots` says which of an item's rows of float64 partial sums takes its gradient; -1 where
    that has a row for each of the input's, or is not wanted.
    """
    dy_at, later_at, x_at, weight_at, _, gate_at, source_at, stats_at, dx_at = at[:9]
    gradients_at, d_source_at = at[9:12], at[12]
    one, per_N = like(1, widen(models[0])), 1 / N
    extras = source_at != 0 or d_source_at != 0
    wanted = weight_at != 0, gate_at != 0, extras, extras, gradients_at[0] != 0, gradients_at[1] != 0, source_at != 0
    memory, (weight, gate, work, source, by_weight, by_bias, by_gate) = workspace(one, N, wanted)
    weight_until = gate_until = 0
    per_group, slot_count = (group_rows + part_rows - 1) // part_rows, max(slots) + 1
    for item in range(begin, end):
        top = item // per_group * group_rows + item % per_group * part_rows
        bottom = min(top + part_rows, (item // per_group + 1) * group_rows)
        for m in range(top, bottom):
            weight_until = _refresh(weight, weight_at, places[3], m, weight_until, offset)
            dy, x = row_at(dy_at, models[1], m * places[0][1], N), row_at(x_at, models[0], m * places[2][1], N)
            stats, dx = row_at(stats_at, one, 2 * m, 2), row_at(dx_at, models[0], m * N, N)
            factor, rstd = _shrink_factor(one) if stats[1] < 0 else one, abs(stats[1])
            first = widen(x[0]) * factor if centred else like(0, one)
            centre = first + stats[0]
            shift = -((first - centre) + stats[0]) * rstd

            plain, weighted = 0.0, 0.0
            for start in range(0, N, _PIECE):
                a, b = splat(like(0, one)), splat(like(0, one))
                for i in range(start, min(start + _PIECE, N), LANES):
                    g, normed = load(dy, i, 0), fused(fused(load(x, i, centre / factor), factor, -centre), rstd, shift)
                    if gradients_at[0]:
                        poke(by_weight, i, fused(g, normed, peek(by_weight, i)))
                    if gradients_at[1]:
                        poke(by_bias, i, g + peek(by_bias, i))
                    if weight_at:
                        g = g * peek(weight, i)
                    a, b = a + g, fused(g, normed, b)
                    prefetch(dx, i)
                plain, weighted = plain + total(a), weighted + total(b)
            mean, slope = like(plain * per_N if centred else 0, one), like(-weighted * per_N, one)

            later = row_at(later_at, models[0], m * places[1][1], N)
            for i in range(0, N if dx_at or extras else 0, LANES):
                g, normed = load(dy, i, 0), fused(fused(load(x, i, 0), factor, -centre), rstd, shift)
                d_total = fused(normed, slope, (g * peek(weight, i) if weight_at else g) - mean) * (rstd * factor)
                if later_at:
                    d_total = d_total + load(later, i, 0)
                if dx_at:
                    store(dx, i, d_total)
                if extras:
                    poke(work, i, d_total)
                prefetch(dy, places[0][1] + i)
                prefetch(x, places[2][1] + i)
            if source_at:
                fetch(source, source_at, places[6][0], m * places[6][1], _NO_OFFSET)
                for i in range(0, N, LANES):
                    poke(by_gate, i, fused(peek(work, i), peek(source, i), peek(by_gate, i)))
            if d_source_at:
                gate_until = _refresh(gate, gate_at, places[5], m, gate_until, _NO_OFFSET)
                for i in range(0, N if gate_at else 0, LANES):
                    poke(work, i, peek(work, i) * peek(gate, i))
                put(work, d_source_at, places[7][0], m * N)

            due = (m + 1 - top) % _BATCH == 0 or m + 1 == bottom
            for which, sums in enumerate((by_weight, by_bias, by_gate)):
                if slots[which] >= 0 and due:
                    _flush(sums, partials_at + 8 * N * (item * slot_count + slots[which]), m - top < _BATCH)
                elif slots[which] < 0 and gradients_at[which]:
                    put(sums, gradients_at[which], places[3 + which][0], m * N)
                    sums[:] = 0
    memory[0] = one  # keeps it alive until here


STRIP = 512


@kernel
def norm_parameter_grads(
    begin: int, end: int, model: Any, partials_at: int, step: int, share: int, N: int, gradient_at: int
) -> None:
    """An item is a strip of one row of the gradient: the sum of `share` partial rows, `step` values apart."""
    sums, across = np.empty(STRIP), (N + STRIP - 1) // STRIP
    for item in range(begin, end):
        row, left = item // across, item % across * STRIP
        width, sums[:] = min(STRIP, N - left), 0
        for part in range(row * share, (row + 1) * share):
            partial = row_at(partials_at, 0.0, part * step + left, width)
            for i in range(width):
                sums[i] += partial[i]
        gradient = row_at(gradient_at, model, row * N + left, width)
        for i in range(width):
            gradient[i] = narrow(sums[i], gradient)
