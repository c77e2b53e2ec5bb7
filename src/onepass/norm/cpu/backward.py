"""The Numba kernels for the backward of the norms."""

from typing import Any, NamedTuple

import numpy as np

from onepass.norm.cpu.rows import NO_OFFSET, PIECE, Place, extents, is_usual, refresh, shrink_factor
from onepass.norm.form import Slots
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.lanes import LANES, fused, load, peek, poke, prefetch, splat, store, total
from onepass.runtime.cpu.math import inline, like, outline, widen
from onepass.runtime.cpu.rows import count_off, fetch, put, release, row_at, workspace

_BATCH = 32  # rows whose gradients are added in the compute type before they move to float64
STRIP = 512
COUNTER = 8  # the partial sums follow a cache line that counts the items done, and is zero between calls


class _Addresses(NamedTuple):
    dy: int
    d_later: int  # the gradient from the other uses of `x`
    x: int  # what was normalised
    weight: int
    bias: int
    gate: int
    source: int  # what the gate scaled
    stats: int
    dx: int
    d_weight: int
    d_bias: int
    d_gate: int
    d_source: int
    counter: int  # which the partial sums follow


class Places(NamedTuple):
    dy: Place
    d_later: Place
    x: Place
    weight: Place
    bias: Place
    gate: Place
    source: Place
    d_source: Place


class Problem(NamedTuple):
    """A part is up to `part_rows` rows of one group. It has a row of float64 partial sums for each of the `slots`."""

    model: Any  # a value of the type of `x`
    dy_model: Any
    N: int
    centred: bool
    offset: float
    places: Places
    group_rows: int
    part_rows: int
    parts: int
    slots: Slots
    shares: tuple[int, int, int]  # how many parts add up to one row of the gradient of weight, bias and gate


@inline
def _differentiate(
    m: int, stop: int, at: _Addresses, problem: Problem, working: Any, centred: bool, usual: bool
) -> None:
    """Write the gradients of some rows, also to `work` if that has room, and add to the sums over rows."""
    model, places, one = problem.model, problem.places, like(1, widen(problem.model))
    (weight, by_weight, by_bias, work), (N, extent) = working, extents(problem.N, usual)
    dy_stride, x_stride, per_N = places.dy.stride, places.x.stride, 1 / N
    dy_ahead, x_ahead = max(dy_stride, 1024), max(x_stride, 1024)
    while m < stop:
        dy, x = row_at(at.dy, problem.dy_model, m * dy_stride, extent), row_at(at.x, model, m * x_stride, extent)
        stats, dx = row_at(at.stats, one, 2 * m, 2), row_at(at.dx, model, m * N, extent)
        shifted_mean, signed_rstd = stats[0], stats[1]
        factor, rstd = shrink_factor(one) if signed_rstd < 0 else one, abs(signed_rstd)
        first = widen(x[0]) if centred else like(0, one)
        centre = first * factor + shifted_mean
        shift = -((first * factor - centre) + shifted_mean) * rstd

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

        later, i = row_at(at.d_later, model, m * places.d_later.stride, N), 0 if usual or at.dx or len(work) else N
        while i < N:
            g, normed = load(dy, i, 0), fused(fused(load(x, i, 0), factor, -centre), rstd, shift)
            d_total = fused(normed, slope, (g * peek(weight, i) if usual or len(weight) else g) - mean) * (
                rstd * factor
            )
            if not usual and at.d_later:
                d_total = d_total + load(later, i, 0)
            if usual or at.dx:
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
def _add_parts(begin: int, end: int, at: _Addresses, problem: Problem) -> None:
    """An item is a strip of columns of the gradients. Each of their rows is the sum of a share of the parts."""
    wide_memory, (sums,) = workspace(0.0, STRIP, (True,))
    memory, (rounded,) = workspace(widen(problem.model), STRIP, (True,))
    N, slots, places = problem.N, problem.slots, problem.places
    slot_count = max(slots.weight, slots.bias, slots.gate) + 1
    gradients, kinds = (at.d_weight, at.d_bias, at.d_gate), (places.weight.kind, places.bias.kind, places.gate.kind)
    for left in range(begin * STRIP, min(end * STRIP, N), STRIP):
        width = min(STRIP, N - left)
        for which in range(3):
            slot, share = slots[which], problem.shares[which]
            for part in range(problem.parts if slot >= 0 else 0):
                partial = row_at(at.counter, 0.0, COUNTER + (part * slot_count + slot) * N + left, width)
                within = part % share
                for i in range(width):
                    sums[i] = partial[i] + (sums[i] if within else 0.0)
                if within == share - 1:
                    for i in range(width):
                        rounded[i] = sums[i]
                    put(rounded[:width], gradients[which], kinds[which], part // share * N + left)
    release(wide_memory)
    release(memory)


@kernel
def norm_parameter_grads(begin: int, end: int, addresses: Any, problem: Problem) -> None:
    _add_parts(begin, end, _Addresses(*addresses), problem)


@kernel
def norm_backward(begin: int, end: int, addresses: Any, problem: Problem, finishes: bool) -> None:
    """An item is a part. If it `finishes`, the last thread adds the parts up."""
    at, N, places, slots = _Addresses(*addresses), problem.N, problem.places, problem.slots
    group_rows, part_rows = problem.group_rows, problem.part_rows
    gated, extras = at.source != 0, at.source != 0 or at.d_source != 0
    wanted = at.weight != 0, at.gate != 0, extras, gated, at.d_weight != 0, at.d_bias != 0, gated
    memory, (weight, gate, work, source, by_weight, by_bias, by_gate) = workspace(widen(problem.model), N, wanted)
    usual = problem.centred and is_usual(N) and min(at.dx, at.d_weight, at.d_bias) != 0 and not (at.d_later or extras)
    per_group, slot_count = (group_rows + part_rows - 1) // part_rows, max(slots.weight, slots.bias, slots.gate) + 1
    own_rows = (
        (at.d_weight != 0 and slots.weight < 0) or (at.d_bias != 0 and slots.bias < 0) or (gated and slots.gate < 0)
    )
    working, weight_until, gate_until = (weight, by_weight, by_bias, work), 0, 0
    for item in range(begin, end):
        top = m = item // per_group * group_rows + item % per_group * part_rows
        bottom = min(top + part_rows, (item // per_group + 1) * group_rows)
        while m < bottom:
            weight_until, fresh = refresh(weight, at.weight, places.weight, m, weight_until, problem.offset), m == top
            batch_end = min(m + (1 if own_rows else _BATCH), bottom, weight_until)
            while m < batch_end:
                stop = m + 1 if extras else batch_end
                if usual:
                    _differentiate(m, stop, at, problem, working, np.bool_(True), np.bool_(True))
                else:
                    _differentiate(m, stop, at, problem, working, problem.centred, np.bool_(False))
                if gated:
                    fetch(source, at.source, places.source.kind, m * places.source.stride, NO_OFFSET)
                    _add_products(by_gate, work, source)
                if at.d_source:
                    gate_until = refresh(gate, at.gate, places.gate, m, gate_until, NO_OFFSET)
                    _multiply(work, gate)
                    put(work, at.d_source, places.d_source.kind, m * N)
                m = stop
            mine = at.counter + 8 * (COUNTER + N * item * slot_count)
            _flush(by_weight, slots.weight, mine, fresh, at.d_weight, places.weight.kind, m - 1)
            _flush(by_bias, slots.bias, mine, fresh, at.d_bias, places.bias.kind, m - 1)
            _flush(by_gate, slots.gate, mine, fresh, at.d_gate, places.gate.kind, m - 1)
    release(memory)
    if finishes and count_off(at.counter, end - begin) == problem.parts:
        count_off(at.counter, -problem.parts)
        _add_parts(0, N, at, problem)
