"""The forward kernel of the norms, for rows that one program takes whole."""

import triton
import triton.language as tl

from onepass.norm.gpu import rows as steps
from onepass.norm.gpu.rows import Numbers, Operands
from onepass.quant.gpu_math import largest_magnitude, magnitudes, scale_for
from onepass.runtime.gpu.math import begin, constant, reciprocal
from onepass.runtime.gpu.rows import every, my_rows, row_sums, spans, trimmed


@triton.jit
def _interleaved(program: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    """Walk WAYS stretches of the rows at once. In plain order all programs would miss the same few cache lines of
    modulation together, at the start of each sample, which costs an H100 a microsecond each time."""
    stretch = tl.num_programs(0) // WAYS
    return tl.where(program < WAYS * stretch, program % WAYS * stretch + program // WAYS, program)


@triton.jit
def _hold(
    o: Operands, live: tl.tensor, n: Numbers, F: tl.constexpr, T: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Normalise rows that fit in registers. Returns which rows overflowed, and were left out."""
    PRECISE: tl.constexpr = o.y.dtype.element_ty.primitive_bitwidth > 16  # the first sum's rounding would show
    where, first = spans(0, every(T.rows), n.N, T.block, T.chunks, T.edges), steps.first_values(o)
    pieces = steps.load(o, where, T.spares_cache)
    steps.store_total(o, where, pieces, live)
    centre, rest, square = steps.held_moments(pieces, where, first, n.per_N, F, PRECISE)
    rstd, fits = steps.inverse_deviation(square - rest * rest, n.eps, PRECISE), square < float("inf")
    pieces = steps.results(pieces, where, (centre, rest, rstd), o, n, F)
    scale = None
    if F.codes is not None:
        scale = scale_for(largest_magnitude(magnitudes(None, pieces, where), 1), F.codes, False)
    steps.store(o, where, pieces, scale, live & fits, F, NATIVE)
    steps.save(o, (centre - first) + rest if F.centre else rest, rstd, scale, live & fits)
    return live & ~fits


@triton.jit
def _times(pieces: tl.tuple, factor: tl.tensor) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(pieces)):
        found += (pieces[i] * factor,)
    return found


@triton.jit
def _sums_about(
    origins: tl.tensor, factor: tl.tensor, o: Operands, N: tl.tensor, BLOCK: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """For each of BLOCK lanes, the sums of its values less its origin, if there is one, and of their squares."""
    total, squares = tl.zeros((1, BLOCK), factor.dtype), tl.zeros((1, BLOCK), factor.dtype)
    for start in range(0, N, BLOCK * CHUNKS):
        where = spans(start, every(1), N, BLOCK, CHUNKS, CHUNKS)
        pieces = _times(steps.load(o, where), factor)
        for i in tl.static_range(CHUNKS):
            shifted = pieces[i] if origins is None else trimmed(pieces[i] - origins, where[i])
            total, squares = total + shifted, tl.fma(shifted, shifted, squares)
    return total, squares


@triton.jit
def _streamed_moments(
    first: tl.tensor, factor: tl.tensor, o: Operands, n: Numbers, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
    SHRUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `steps.held_moments`."""
    if SHRUNK:
        centre = first + tl.sum(_sums_about(first[:, None], factor, o, n.N, BLOCK, CHUNKS)[0], 1) * n.per_N
        total, squares = _sums_about(centre[:, None], factor, o, n.N, BLOCK, CHUNKS)
    else:  # one read: each lane has so few values that it can shift them by its own first
        where = spans(0, every(1), n.N, BLOCK, 1, 0)
        origins, count = steps.load(o, where)[0], tl.cdiv(n.N - where[0][0], BLOCK).to(first.dtype)
        total, squares = _sums_about(origins, factor, o, n.N, BLOCK, CHUNKS)
        centre = first + tl.sum(tl.fma(origins - first[:, None], count, total), 1) * n.per_N
        away, offset = origins - centre[:, None], total * reciprocal(count)
        squares = tl.fma(-total, offset, squares) + count * (away + offset) * (away + offset)
        total = tl.fma(away, count, total)
    rest, square = row_sums(total, squares)
    return centre, rest * n.per_N, square * n.per_N


@triton.jit
def stream(
    o: Operands, n: Numbers, F: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, NATIVE: tl.constexpr,
    SHRUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `_hold`, for one longer row; if SHRUNK, of any length. Every read but the first comes from the cache."""
    factor = steps.shrink_factor(n.eps) if SHRUNK else constant(1.0, n.eps)
    if F.centre:
        first = steps.first_values(o) * factor
        centre, rest, square = _streamed_moments(first, factor, o, n, BLOCK, CHUNKS, SHRUNK)
    else:
        square = tl.sum(_sums_about(None, factor, o, n.N, BLOCK, CHUNKS)[1], 1) * n.per_N
        first, centre, rest = tl.zeros_like(square), tl.zeros_like(square), tl.zeros_like(square)
    rstd = steps.inverse_deviation(square - rest * rest, n.eps * factor * factor, True)
    good = every(1) if SHRUNK else square < float("inf")
    scale = None

    if F.codes is not None:
        sizes = tl.zeros((1, BLOCK), tl.float32)
        for start in range(0, n.N, BLOCK * CHUNKS):
            where = spans(start, every(1), n.N, BLOCK, CHUNKS, CHUNKS)
            pieces = _times(steps.load(o, where), factor)
            sizes = magnitudes(sizes, steps.results(pieces, where, (centre, rest, rstd), o, n, F), where)
        scale = scale_for(largest_magnitude(sizes, 1), F.codes, False)
    for start in range(0, n.N, BLOCK * CHUNKS):
        where = spans(start, every(1), n.N, BLOCK, CHUNKS, CHUNKS)
        pieces = steps.load(o, where, True)
        finished = steps.results(_times(pieces, factor), where, (centre, rest, rstd), o, n, F)
        steps.store_total(o, where, pieces, None)
        steps.store(o, where, finished, scale, good, F, NATIVE)
    steps.save(o, (centre - first) + rest, -rstd if SHRUNK else rstd, scale, good)
    return ~good


@triton.jit(do_not_specialize=["M", "weight_divisor", "bias_divisor", "gate_divisor"])
def norm_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, gate: tl.tensor, y: tl.tensor,
    total: tl.tensor, stats: tl.tensor, scale: tl.tensor, M: tl.tensor, N: tl.tensor, per_N: tl.float64,
    eps: tl.float64, offset: tl.float64, strides: tl.tuple, weight_divisor: tl.tensor, bias_divisor: tl.tensor,
    gate_divisor: tl.tensor, F: tl.constexpr, T: tl.constexpr, ALIGN: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    tensors = x, weight, bias, residual, gate, y, total, stats, scale
    n = steps.numbers(x, N, (per_N, eps, offset), strides, (weight_divisor, bias_divisor, gate_divisor), ALIGN)
    program = tl.program_id(0)
    if F.weight == steps.GROUPED or (F.bias == steps.GROUPED or F.gate == steps.GROUPED):
        program = _interleaved(program, 32)
    rows, live = my_rows(program, M, T.rows)
    o = Operands(*tensors, steps.starts(rows, n, F))
    left = stream(o, n, F, T.block, T.chunks, NATIVE, False) if T.streamed else _hold(o, live, n, F, T, NATIVE)
    # Rare: values near the type's limit, infinities and NaN. A row at a time, so that it adds no registers.
    pending = tl.where(left, tl.arange(0, T.rows), -1)
    last = tl.max(pending, 0)
    while last >= 0:
        row = program.to(tl.int64) * T.rows + last + tl.arange(0, 1)
        stream(Operands(*tensors, steps.starts(row, n, F)), n, F, 512, 1, NATIVE, True)
        last = tl.max(tl.where(pending < last, pending, -1), 0)
