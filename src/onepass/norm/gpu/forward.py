"""The forward kernel of the norms, for rows that one program takes whole."""

import triton
import triton.language as tl

from onepass.norm.gpu import rows as steps
from onepass.norm.gpu.rows import Numbers, Operands
from onepass.quant.gpu_math import largest_magnitude, magnitudes, scale_for
from onepass.runtime.gpu_math import begin, prefetch
from onepass.runtime.gpu_rows import row_sums, spans


@triton.jit
def _hold(
    o: Operands, live: tl.tensor, n: Numbers, F: tl.constexpr, T: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """Normalise rows that fit in registers. Returns which rows overflowed, and were left out."""
    PRECISE: tl.constexpr = (
        o.y.dtype.element_ty.primitive_bitwidth > 16 and T.precise
    )  # the first sum's rounding would show
    where, first = spans(0, live, n.N, T.block, T.chunks), steps.first_values(o, live)
    pieces = steps.load(o, where, T.policy)
    steps.store_total(o, where, pieces)
    centre, rest, square = steps.held_moments(pieces, where, first, n.per_N, F, PRECISE)
    rstd, fits = steps.inverse_deviation(square - rest * rest, n.eps, PRECISE), square < float("inf")
    pieces = steps.results(pieces, where, (centre, rest, rstd), o, n, F)
    scale = None if F.codes is None else scale_for(largest_magnitude(magnitudes(None, pieces, where), 1), F.codes)
    steps.store(o, where, pieces, scale, fits, F, NATIVE)
    steps.save(o, (centre - first) + rest if F.centre else rest, rstd, scale, live & fits)
    return live & ~fits


@triton.jit
def _times(pieces: tl.tuple, factor: tl.tensor) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(pieces)):
        found += (pieces[i] * factor,)
    return found


@triton.jit
def stream(
    o: Operands, live: tl.tensor, n: Numbers, ahead: tl.tensor, F: tl.constexpr, BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr, NATIVE: tl.constexpr, SHRUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `_hold`, for one row of any length. Every read but the first comes from the cache."""
    factor = steps.shrink_factor(n.eps) if SHRUNK else 1.0
    total, squares = tl.zeros((1, BLOCK), n.eps.dtype), tl.zeros((1, BLOCK), n.eps.dtype)
    first, centre = tl.zeros((1,), n.eps.dtype), tl.zeros((1,), n.eps.dtype)
    if F.centre:
        first, shifted = steps.first_values(o, live) * factor, tl.zeros((1, BLOCK), n.eps.dtype)
        for start in range(0, n.N, BLOCK * CHUNKS):
            where = spans(start, live, n.N, BLOCK, CHUNKS, True)
            shifted = steps.add_shifted(shifted, _times(steps.load(o, where), factor), where, first)
        centre = first + tl.sum(shifted, 1) * n.per_N
    for start in range(0, n.N, BLOCK * CHUNKS):
        where = spans(start, live, n.N, BLOCK, CHUNKS, True)
        total, squares = steps.add_centred((total, squares), _times(steps.load(o, where), factor), where, centre, F)
        if ahead is not None:
            LINE: tl.constexpr = 1024 // o.x.dtype.element_ty.primitive_bitwidth
            prefetch(o.x + o.at.x + ahead + tl.minimum(start + LINE * tl.arange(0, BLOCK * CHUNKS // LINE), n.N - 1))
    rest, square = row_sums(total, squares)
    rest, square = rest * n.per_N if F.centre else tl.zeros_like(rest), square * n.per_N
    rstd = steps.inverse_deviation(square - rest * rest, n.eps * factor * factor, True)
    good = live if SHRUNK else live & (square < float("inf"))
    scale = None

    if F.codes is not None:
        sizes = tl.zeros((1, BLOCK), tl.float32)
        for start in range(0, n.N, BLOCK * CHUNKS):
            where = spans(start, live, n.N, BLOCK, CHUNKS, True)
            pieces = _times(steps.load(o, where), factor)
            sizes = magnitudes(sizes, steps.results(pieces, where, (centre, rest, rstd), o, n, F), where)
        scale = scale_for(largest_magnitude(sizes, 1), F.codes)
    for start in range(0, n.N, BLOCK * CHUNKS):
        where = spans(start, live, n.N, BLOCK, CHUNKS, True)
        pieces = steps.load(o, where, True)
        finished = steps.results(_times(pieces, factor), where, (centre, rest, rstd), o, n, F)
        steps.store_total(o, where, pieces)
        steps.store(o, where, finished, scale, good, F, NATIVE)
    steps.save(o, (centre - first) + rest, -rstd if SHRUNK else rstd, scale, good)
    return live & ~good


@triton.jit(do_not_specialize=["M", "weight_repeat", "bias_repeat", "gate_repeat"])
def norm_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, y: tl.tensor,
    total: tl.tensor, stats: tl.tensor, scale: tl.tensor, M: tl.tensor, N: tl.tensor, per_N: tl.float64,
    eps: tl.float64, offset: tl.float64, strides: tl.tuple, weight_repeat: tl.tensor, bias_repeat: tl.tensor,
    gate_repeat: tl.tensor, F: tl.constexpr, T: tl.constexpr, ALIGN: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    tensors = x, weight, bias, residual, gate, y, total, stats, scale
    n = steps.numbers(x, N, (per_N, eps, offset), strides, (weight_repeat, bias_repeat, gate_repeat), ALIGN)
    top = tl.program_id(0).to(tl.int64) * T.rows
    rows = top + tl.arange(0, T.rows)
    o = Operands(*tensors, steps.starts(rows, n, F))
    if T.streamed:
        ahead = tl.minimum(T.ahead, M - 1 - top) * n.strides[0] if T.ahead else None
        left = stream(o, rows < M, n, ahead, F, T.block, T.chunks, NATIVE, False)
    else:
        left = _hold(o, rows < M, n, F, T, NATIVE)
    # Rare: values near the type's limit, infinities and NaN. A row at a time, so that it adds no registers.
    if T.rare:
        pending = tl.where(left, tl.arange(0, T.rows), -1)
        last = tl.max(pending, 0)
        while last >= 0:
            row = top + last + tl.arange(0, 1)
            stream(Operands(*tensors, steps.starts(row, n, F)), row < M, n, None, F, 512, 1, NATIVE, True)
            last = tl.max(tl.where(pending < last, pending, -1), 0)
