"""The backward kernels of the norms."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from onepass.norm.gpu.rows import OWN, shared_start, shrink_factor, split_mean, weights
from onepass.runtime.gpu.math import aligned, begin, widen
from onepass.runtime.gpu.rows import every, read, row_sums, spans, trimmed, write


class Strides(NamedTuple):
    """Between the rows of each operand."""

    dy: Any
    d_later: Any
    x: Any
    weight: Any
    gate: Any
    source: Any


class _Row(NamedTuple):
    """normed = (x * factor - centre) * rstd + rest, and `true_rstd` undoes the factor."""

    factor: tl.tensor
    minus_centre: tl.tensor
    rstd: tl.tensor
    rest: tl.tensor
    true_rstd: tl.tensor


@triton.jit
def _fetch(x: tl.tensor, stats: tl.tensor, rows: tl.tensor, stride: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Each row's first element, and its two saved numbers."""
    at = stats + 2 * rows
    return tl.load(x + rows * stride, live, 0.0), tl.load(at, live, 0.0), tl.load(at + 1, live, 0.0)


@triton.jit
def _recall(fetched: tl.tuple) -> _Row:
    first, mean, signed = fetched
    factor, rstd = tl.where(signed < 0, shrink_factor(signed), 1.0), tl.abs(signed)
    centre, rest = split_mean(widen(first) * factor, mean)
    return _Row(factor[:, None], -centre[:, None], rstd[:, None], (-rest * rstd)[:, None], (rstd * factor)[:, None])


@triton.jit
def _normed(x: tl.tensor, row: _Row, span: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    if FORM.centre:  # past the edge it could overflow, and 0 * inf is NaN
        return trimmed(tl.fma(tl.fma(read(x, span), row.factor, row.minus_centre), row.rstd, row.rest), span)
    else:
        return read(x, span) * row.factor * row.rstd


@triton.jit
def _column_sums(tile: tl.tensor) -> tl.tensor:
    """By halving. `tl.sum(tile, 0)` across warps meets 32-way bank conflicts, which cost up to 20 µs on an H100."""
    if tile.shape[0] == 1:
        return tl.sum(tile, 0)
    else:
        top, bottom = tl.split(tl.permute(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), (1, 2, 0)))
        return _column_sums(top + bottom)


@triton.jit(do_not_specialize=["weight_divisor"])
def norm_row_sums(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    sums: tl.tensor,
    N: tl.tensor,
    offset: tl.float64,
    strides: Strides,
    weight_divisor: tl.tensor,
    FORM: tl.constexpr,
    SEGMENT: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """For each segment of a long row, its share of the two sums that every element of the input gradient needs."""
    begin()
    # Backwards, so that the next kernel starts with what this one leaves in the cache.
    item, segments = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(N, SEGMENT)
    rows, start = (item // segments).to(tl.int64) + tl.arange(0, 1), item % segments * SEGMENT
    row, offset = _recall(_fetch(x, stats, rows, strides.x, every(1))), tl.full((), offset, stats.dtype.element_ty)
    plain, weighted = tl.zeros((1, 4096), offset.dtype), tl.zeros((1, 4096), offset.dtype)
    for left in range(start, tl.minimum(start + SEGMENT, N), 4096):
        (span,) = spans(left, every(1), aligned(N, ALIGN), 4096, 1, 1)
        g = read(dy + rows * aligned(strides.dy, ALIGN), span)
        if weight is not None:
            mine = weight + shared_start(rows, aligned(strides.weight, ALIGN), weight_divisor, FORM.weight, FORM)
            g *= weights(mine, span, offset, FORM)
        plain, weighted = plain + g, tl.fma(g, _normed(x + rows * aligned(strides.x, ALIGN), row, span, FORM), weighted)
    plain, weighted = row_sums(plain, weighted)
    tl.store(sums + 2 * item.to(tl.int64) + tl.arange(0, 2)[None, :], tl.join(plain, weighted))


@triton.jit
def _gathered(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor, at: tl.tensor, span: tl.tuple, SLOT: tl.constexpr
) -> tl.tensor:
    """`total + a * b`; but an operand with a row for each of the input's has its gradient `out` written at once."""
    if out is not None and SLOT < 0:
        write(out + at, span, a * b)
    return tl.fma(a, b, total)


@triton.jit
def _leave(
    pieces: tl.tuple,
    out: tl.tensor,
    partials: tl.tensor,
    part: tl.tensor,
    left: tl.tensor,
    N: tl.tensor,
    SLOT: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    if SLOT >= 0:
        row = tl.cast(part, tl.int64)
        mine = out + row * N if partials is None else partials + (row * COUNT + SLOT) * N
        for i in tl.static_range(len(pieces)):
            cols = left + i * pieces[i].shape[1] + tl.arange(0, pieces[i].shape[1])
            tl.store(mine + cols, _column_sums(pieces[i]), cols < N)


@triton.jit(do_not_specialize=["group_rows", "walkers", "weight_divisor", "gate_divisor"])
def norm_backward(
    dy: tl.tensor,
    d_later: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,
    source: tl.tensor,
    stats: tl.tensor,
    sums: tl.tensor,
    dx: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    d_gate: tl.tensor,
    d_source: tl.tensor,
    partials: tl.tensor,
    group_rows: tl.tensor,
    walkers: tl.tensor,
    N: tl.tensor,
    per_N: tl.float64,
    offset: tl.float64,
    strides: Strides,
    weight_divisor: tl.tensor,
    gate_divisor: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHT_SLOT: tl.constexpr,
    BIAS_SLOT: tl.constexpr,
    GATE_SLOT: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """`x` is what was normalised, and `d_later` the gradient from its other uses. `source` is what the gate scaled.

    Each group of rows has `walkers` programs for each strip of columns. They leave their parts of the gradients that
    have a slot in `partials`; with no `partials`, each part is a whole row of its gradient.
    """
    begin()
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    N, per_N, offset = aligned(N, ALIGN), tl.full((), per_N, COMPUTE), tl.full((), offset, COMPUTE)
    dy_stride, later_stride = aligned(strides.dy, ALIGN), aligned(strides.d_later, ALIGN)
    x_stride = aligned(strides.x, ALIGN)
    weight_stride, gate_stride = aligned(strides.weight, ALIGN), aligned(strides.gate, ALIGN)
    one = tl.full((), 1, COMPUTE)
    strips = tl.cdiv(N, TILE.block * TILE.chunks) if TILE.segment else 1
    part, left = tl.program_id(0) // strips, tl.program_id(0) % strips * (TILE.block * TILE.chunks)
    top = (part // walkers).to(tl.int64) * group_rows
    if weight is not None and FORM.weight != OWN:
        weight += shared_start(top, weight_stride, weight_divisor, FORM.weight, FORM)
    if gate is not None and FORM.gate != OWN:
        gate += shared_start(top, gate_stride, gate_divisor, FORM.gate, FORM)
    HELD: tl.constexpr = weight is not None and FORM.weight != OWN and TILE.holds_weight
    where = spans(left, every(TILE.rows), N, TILE.block, TILE.chunks, TILE.edges)
    held, by_weight, by_bias, by_gate = (), (), (), ()
    for i in tl.static_range(TILE.chunks):
        if HELD:
            held += (weights(weight, where[i], offset, FORM),)
        by_weight += (tl.zeros((TILE.rows, TILE.block), COMPUTE),)
        by_bias += (tl.zeros((TILE.rows, TILE.block), COMPUTE),)
        by_gate += (tl.zeros((TILE.rows, TILE.block), COMPUTE),)

    end, rows = top + group_rows, top + part % walkers * TILE.rows + tl.arange(0, TILE.rows)
    fetched = _fetch(x, stats, rows, x_stride, rows < end)
    steps = tl.cast((group_rows - 1) // TILE.rows + 1, tl.int32)
    for step in tl.range(part % walkers, steps, walkers, num_stages=TILE.stages):
        rows = top + tl.cast(step, tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
        where = spans(left, rows < end if TILE.rows > 1 else every(1), N, TILE.block, TILE.chunks, TILE.edges)
        row, ahead = _recall(fetched), rows + walkers * TILE.rows
        fetched = _fetch(x, stats, ahead, x_stride, ahead < end)  # by hand: Triton cannot pipeline a 16-bit load
        normed, g, next_weight, next_bias, next_gate = (), (), (), (), ()
        for i in tl.static_range(TILE.chunks):
            grad = read(dy + rows * dy_stride, where[i])
            normed += (_normed(x + rows * x_stride, row, where[i], FORM),)
            if weight is None:
                g += (grad,)
            elif HELD:
                g += (grad * held[i],)
            else:
                g += (
                    grad
                    * weights(weight + rows * weight_stride if FORM.weight == OWN else weight, where[i], offset, FORM),
                )
            next_weight += (_gathered(by_weight[i], grad, normed[i], d_weight, rows * N, where[i], WEIGHT_SLOT),)
            next_bias += (_gathered(by_bias[i], grad, one, d_bias, rows * N, where[i], BIAS_SLOT),)
        by_weight, by_bias = next_weight, next_bias

        if sums is None:
            plain, weighted = g[0], g[0] * normed[0]
            for i in tl.static_range(1, TILE.chunks):
                plain, weighted = plain + g[i], tl.fma(g[i], normed[i], weighted)
        else:
            segments, index = tl.cdiv(N, TILE.segment), tl.arange(0, TILE.segments)[None, :]
            at = sums + 2 * (rows[:, None] * segments + index)
            plain, weighted = tl.load(at, index < segments, 0.0), tl.load(at + 1, index < segments, 0.0)
        plain, weighted = row_sums(plain, weighted) if FORM.centre else (tl.sum(plain, 1), tl.sum(weighted, 1))
        for i in tl.static_range(TILE.chunks):
            centred = g[i] - (plain * per_N)[:, None] if FORM.centre else g[i]
            d_total = tl.fma(normed[i], (-weighted * per_N)[:, None], centred) * row.true_rstd
            if d_later is not None:
                d_total += read(d_later + rows * later_stride, where[i])
            if source is not None:
                gated = read(source + rows * aligned(strides.source, ALIGN), where[i])
                next_gate += (_gathered(by_gate[i], d_total, gated, d_gate, rows * N, where[i], GATE_SLOT),)
            if d_source is not None and gate is not None:
                factor = read(gate + rows * gate_stride if FORM.gate == OWN else gate, where[i])
                write(d_source + rows * N, where[i], d_total * factor)
            elif d_source is not None:
                write(d_source + rows * N, where[i], d_total)
            if dx is not None:
                write(dx + rows * N, where[i], d_total)
        if source is not None:
            by_gate = next_gate

    COUNT: tl.constexpr = (WEIGHT_SLOT >= 0) + (BIAS_SLOT >= 0) + (GATE_SLOT >= 0)
    _leave(by_weight, d_weight, partials, part, left, N, WEIGHT_SLOT, COUNT)
    _leave(by_bias, d_bias, partials, part, left, N, BIAS_SLOT, COUNT)
    _leave(by_gate, d_gate, partials, part, left, N, GATE_SLOT, COUNT)


@triton.jit(do_not_specialize=["parts", "first_share", "second_share", "third_share"])
def norm_parameter_grads(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    parts: tl.tensor,
    N: tl.tensor,
    first_share: tl.tensor,
    second_share: tl.tensor,
    third_share: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up the programs' parts, in a fixed order, and round once. Each row of a gradient has a `share` of them."""
    begin()
    slot, across = tl.program_id(1), tl.cdiv(N, BLOCK)
    row, cols = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    share = tl.where(slot == 0, first_share, tl.where(slot == 1, second_share, third_share))
    exists, total = (cols < N) & (row * share < parts), tl.zeros((ROWS, BLOCK), partials.dtype.element_ty)
    for start in range(0, tl.where(row * share < parts, share, 0), ROWS):
        index = start + tl.arange(0, ROWS)[:, None]
        at = partials + ((row * share + index) * tl.num_programs(1) + slot) * N + cols[None, :]
        total += tl.load(at, (index < share) & exists[None, :], 0.0)
    summed = tl.sum(total, 0)
    tl.store(first + row * N + cols, summed, exists & (slot == 0))
    if second is not None:
        tl.store(second + row * N + cols, summed, exists & (slot == 1))
    if third is not None:
        tl.store(third + row * N + cols, summed, exists & (slot == 2))
