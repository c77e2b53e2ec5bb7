"""The Numba kernels for the backward of the norms. `rows.py` explains the arguments."""

from typing import Any

import numpy as np

from onepass.norm.cpu.rows import NO_OFFSET, PIECE, extents, is_usual, refresh, shrink_factor
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.lanes import LANES, fused, load, peek, poke, prefetch, splat, store, total
from onepass.runtime.cpu.math import inline, like, outline, widen
from onepass.runtime.cpu.rows import count_off, fetch, put, release, row_at, workspace

_BATCH = 32  # rows whose gradients are added in the compute type before they move to float64
STRIP = 512
COUNTER = 8  # the partial sums follow a cache line that counts the items done, and is zero between calls


@inline
def _differentiate(
    m: int, stop: int, models: Any, at: Any, places: Any, N: int, working: Any, centred: bool, usual: bool
) -> None:
    """Write the gradients of some rows, also to `work` if that has room, and add to the sums over rows."""
    dy_at, later_at, x_at, stats_at, dx_at = at[0], at[1], at[2], at[7], at[8]
    (weight, by_weight, by_bias, work), (N, extent), one = working, extents(N, usual), like(1, widen(models[0]))
    dy_stride, x_stride, per_N = places[0][1], places[2][1], 1 / N
    dy_ahead, x_ahead = max(dy_stride, 1024), max(x_stride, 1024)
    while m < stop:
        dy, x = row_at(dy_at, models[1], m * dy_stride, extent), row_at(x_at, models[0], m * x_stride, extent)
        stats, dx = row_at(stats_at, one, 2 * m, 2), row_at(dx_at, models[0], m * N, extent)
        factor, rstd = shrink_factor(one) if stats[1] < 0 else one, abs(stats[1])
        first = widen(x[0]) if centred else like(0, one)
        centre = first * factor + stats[0]
        shift = -((first * factor - centre) + stats[0]) * rstd

        plain, weighted, i = 0.0, 0.0, 0
        while True:
            a = b = splat(like(0, one))
            piece_end = N if usual else min(i + PIECE, N)
            while i < piece_end:
                g, normed = load(dy, i, 0), fused(fused(load(x, i, first), factor, -centre), rstd, shift)
                if usual or len(by_weight):
                    poke(by_weight, i, fused(g, normed, peek(by_weight, i)))
                if usual or len(by_bias):
                    poke(by_bias, i, g + peek(by_bias, i))
                if usual or len(weight):
                    g = g * peek(weight, i)
                a, b = a + g, fused(g, normed, b)
                prefetch(dx, i)
                i += LANES
            plain, weighted = plain + total(a), weighted + total(b)
            if usual or i >= N:
                break
        mean, slope = like(plain * per_N if centred else 0, one), like(-weighted * per_N, one)

        later, i = row_at(later_at, models[0], m * places[1][1], N), 0 if usual or dx_at or len(work) else N
        while i < N:
            g, normed = load(dy, i, 0), fused(fused(load(x, i, 0), factor, -centre), rstd, shift)
            d_total = fused(normed, slope, (g * peek(weight, i) if usual or len(weight) else g) - mean) * (
                rstd * factor
            )
            if not usual and later_at:
                d_total = d_total + load(later, i, 0)
            if usual or dx_at:
                store(dx, i, d_total)
            if not usual and len(work):
                poke(work, i, d_total)
            prefetch(dy, dy_ahead + i)
            prefetch(x, x_ahead + i)
            i += LANES
        m += 1


@outline
def _add_products(sums: Any, a: Any, b: Any) -> None:
    for i in range(0, len(sums), LANES):
        poke(sums, i, fused(peek(a, i), peek(b, i), peek(sums, i)))


@outline
def _multiply(values: Any, factors: Any) -> None:
    for i in range(0, len(factors), LANES):
        poke(values, i, peek(values, i) * peek(factors, i))


@outline
def _flush(sums: Any, slot: int, partials_at: int, fresh: bool, gradient_at: int, kind: int, m: int) -> None:
    """Move a gradient's sums on: to its row of partial sums, or with no slot, to its own row `m`."""
    partial = row_at(partials_at, 0.0, slot * len(sums), len(sums))
    if slot >= 0:
        for i in range(len(sums)):
            partial[i] = sums[i] + (0.0 if fresh else partial[i])
    elif gradient_at:
        put(sums, gradient_at, kind, m * len(sums))
    for i in range(len(sums)):
        sums[i] = 0


@outline
def _add_parts(
    begin: int, end: int, at: Any, model: Any, places: Any, N: int, parts: int, slots: Any, shares: Any
) -> None:
    """An item is a strip of columns of the gradients. Each of their rows is the sum of a share of the parts."""
    wide_memory, (sums,) = workspace(0.0, STRIP, (True,))
    memory, (rounded,) = workspace(model, STRIP, (True,))
    slot_count = max(slots[0], slots[1], slots[2]) + 1
    for left in range(begin * STRIP, min(end * STRIP, N), STRIP):
        width = min(STRIP, N - left)
        for which in range(3):
            for part in range(parts if slots[which] >= 0 else 0):
                partial, within = (
                    row_at(at[13], 0.0, COUNTER + (part * slot_count + slots[which]) * N + left, width),
                    part % shares[which],
                )
                for i in range(width):
                    sums[i] = partial[i] + (sums[i] if within else 0.0)
                if within == shares[which] - 1:
                    for i in range(width):
                        rounded[i] = sums[i]
                    put(rounded[:width], at[9 + which], places[3 + which][0], part // shares[which] * N + left)
    release(wide_memory)
    release(memory)


@kernel
def norm_parameter_grads(
    begin: int, end: int, at: Any, model: Any, places: Any, N: int, parts: int, slots: Any, shares: Any
) -> None:
    _add_parts(begin, end, at, model, places, N, parts, slots, shares)


@kernel
def norm_backward(
    begin: int, end: int, at: Any, models: Any, places: Any, N: int, parts: int, slots: Any, shares: Any, centred: bool,
    offset: float, group_rows: int, part_rows: int, finishes: bool,
) -> None:  # fmt: skip
    """An item is up to `part_rows` rows of one group. `places` end with that of the gradient of what the gate scaled.

    For weight, bias and gate, `slots` says which of an item's rows of float64 partial sums takes its gradient; -1 where
    that has a row for each of the input's, or is not wanted. If it `finishes`, the last thread adds them up.
    """
    _, later_at, _, weight_at, _, gate_at, source_at, _ = at[:8]
    dx_at, d_weight_at, d_bias_at, d_gate_at, d_source_at, counter_at = at[8:]
    gated, extras = source_at != 0, source_at != 0 or d_source_at != 0
    wanted = weight_at != 0, gate_at != 0, extras, gated, d_weight_at != 0, d_bias_at != 0, gated
    memory, (weight, gate, work, source, by_weight, by_bias, by_gate) = workspace(widen(models[0]), N, wanted)
    usual = centred and is_usual(N) and min(dx_at, d_weight_at, d_bias_at) != 0 and not (later_at or extras)
    per_group, slot_count = (group_rows + part_rows - 1) // part_rows, max(slots[0], slots[1], slots[2]) + 1
    own_rows = (d_weight_at != 0 and slots[0] < 0) or (d_bias_at != 0 and slots[1] < 0) or (gated and slots[2] < 0)
    working, weight_until, gate_until = (weight, by_weight, by_bias, work), 0, 0
    for item in range(begin, end):
        top = m = item // per_group * group_rows + item % per_group * part_rows
        bottom = min(top + part_rows, (item // per_group + 1) * group_rows)
        while m < bottom:
            weight_until, fresh = refresh(weight, weight_at, places[3], m, weight_until, offset), m == top
            batch_end = min(m + (1 if own_rows else _BATCH), bottom, weight_until)
            while m < batch_end:
                stop = m + 1 if extras else batch_end
                if usual:
                    _differentiate(m, stop, models, at, places, N, working, np.bool_(True), np.bool_(True))
                else:
                    _differentiate(m, stop, models, at, places, N, working, centred, np.bool_(False))
                if gated:
                    fetch(source, source_at, places[6][0], m * places[6][1], NO_OFFSET)
                    _add_products(by_gate, work, source)
                if d_source_at:
                    gate_until = refresh(gate, gate_at, places[5], m, gate_until, NO_OFFSET)
                    _multiply(work, gate)
                    put(work, d_source_at, places[7][0], m * N)
                m = stop
            mine = counter_at + 8 * (COUNTER + N * item * slot_count)
            _flush(by_weight, slots[0], mine, fresh, d_weight_at, places[3][0], m - 1)
            _flush(by_bias, slots[1], mine, fresh, d_bias_at, places[4][0], m - 1)
            _flush(by_gate, slots[2], mine, fresh, d_gate_at, places[5][0], m - 1)
    release(memory)
    if finishes and count_off(counter_at, end - begin) == parts:
        count_off(counter_at, -parts)
        _add_parts(0, N, at, widen(models[0]), places, N, parts, slots, shares)
