"""The forward kernel of the norms, for rows that one program takes whole."""

import triton
import triton.language as tl

from onepass.norm.gpu import rows as steps
from onepass.norm.gpu.rows import Divisors, Numbers, Operands, Strides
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
    operands: Operands, live: tl.tensor, numbers: Numbers, FORM: tl.constexpr, TILE: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """Normalise rows that fit in registers. Returns which rows overflowed, and were left out."""
    PRECISE: tl.constexpr = operands.y.dtype.element_ty.primitive_bitwidth > 16  # the first sum's rounding would show
    where, first = (
        spans(0, every(TILE.rows), numbers.N, TILE.block, TILE.chunks, TILE.edges),
        steps.first_values(operands),
    )
    pieces = steps.load(operands, where, TILE.spares_cache)
    steps.store_total(operands, where, pieces, live)
    centre, rest, square = steps.held_moments(pieces, where, first, numbers.per_N, FORM, PRECISE)
    rstd, fits = steps.inverse_deviation(square - rest * rest, numbers.eps, PRECISE), square < float("inf")
    pieces = steps.results(pieces, where, (centre, rest, rstd), operands, numbers, FORM)
    scale = None
    if FORM.codes is not None:
        scale = scale_for(largest_magnitude(magnitudes(None, pieces, where), 1), FORM.codes, False)
    steps.store(operands, where, pieces, scale, live & fits, FORM, NATIVE)
    steps.save(operands, (centre - first) + rest if FORM.centre else rest, rstd, scale, live & fits)
    return live & ~fits


@triton.jit
def _times(pieces: tl.tuple, factor: tl.tensor) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(pieces)):
        found += (pieces[i] * factor,)
    return found


@triton.jit
def _sums_about(
    origins: tl.tensor, factor: tl.tensor, operands: Operands, N: tl.tensor, BLOCK: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tuple:
    """For each of BLOCK lanes, the sums of its values less its origin, if there is one, and of their squares."""
    total, squares = tl.zeros((1, BLOCK), factor.dtype), tl.zeros((1, BLOCK), factor.dtype)
    for start in range(0, N, BLOCK * CHUNKS):
        where = spans(start, every(1), N, BLOCK, CHUNKS, CHUNKS)
        pieces = _times(steps.load(operands, where), factor)
        for i in tl.static_range(CHUNKS):
            shifted = pieces[i] if origins is None else trimmed(pieces[i] - origins, where[i])
            total, squares = total + shifted, tl.fma(shifted, shifted, squares)
    return total, squares


@triton.jit
def _streamed_moments(
    first: tl.tensor,
    factor: tl.tensor,
    operands: Operands,
    numbers: Numbers,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SHRUNK: tl.constexpr,
) -> tl.tuple:
    """As `steps.held_moments`."""
    if SHRUNK:
        shifted, _ = _sums_about(first[:, None], factor, operands, numbers.N, BLOCK, CHUNKS)
        centre = first + tl.sum(shifted, 1) * numbers.per_N
        total, squares = _sums_about(centre[:, None], factor, operands, numbers.N, BLOCK, CHUNKS)
    else:  # one read: each lane has so few values that it can shift them by its own first
        where = spans(0, every(1), numbers.N, BLOCK, 1, 0)
        cols, _, _ = where[0]
        (origins,) = steps.load(operands, where)
        count = tl.cdiv(numbers.N - cols, BLOCK).to(first.dtype)
        total, squares = _sums_about(origins, factor, operands, numbers.N, BLOCK, CHUNKS)
        centre = first + tl.sum(tl.fma(origins - first[:, None], count, total), 1) * numbers.per_N
        away, offset = origins - centre[:, None], total * reciprocal(count)
        squares = tl.fma(-total, offset, squares) + count * (away + offset) * (away + offset)
        total = tl.fma(away, count, total)
    rest, square = row_sums(total, squares)
    return centre, rest * numbers.per_N, square * numbers.per_N


@triton.jit
def stream(
    operands: Operands,
    numbers: Numbers,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    NATIVE: tl.constexpr,
    SHRUNK: tl.constexpr,
) -> tl.tensor:
    """As `_hold`, for one longer row; if SHRUNK, of any length. Every read but the first comes from the cache."""
    factor = steps.shrink_factor(numbers.eps) if SHRUNK else constant(1.0, numbers.eps)
    if FORM.centre:
        first = steps.first_values(operands) * factor
        centre, rest, square = _streamed_moments(first, factor, operands, numbers, BLOCK, CHUNKS, SHRUNK)
    else:
        _, squares = _sums_about(None, factor, operands, numbers.N, BLOCK, CHUNKS)
        square = tl.sum(squares, 1) * numbers.per_N
        first, centre, rest = tl.zeros_like(square), tl.zeros_like(square), tl.zeros_like(square)
    rstd = steps.inverse_deviation(square - rest * rest, numbers.eps * factor * factor, True)
    good = every(1) if SHRUNK else square < float("inf")
    scale = None

    if FORM.codes is not None:
        sizes = tl.zeros((1, BLOCK), tl.float32)
        for start in range(0, numbers.N, BLOCK * CHUNKS):
            where = spans(start, every(1), numbers.N, BLOCK, CHUNKS, CHUNKS)
            pieces = _times(steps.load(operands, where), factor)
            sizes = magnitudes(
                sizes, steps.results(pieces, where, (centre, rest, rstd), operands, numbers, FORM), where
            )
        scale = scale_for(largest_magnitude(sizes, 1), FORM.codes, False)
    for start in range(0, numbers.N, BLOCK * CHUNKS):
        where = spans(start, every(1), numbers.N, BLOCK, CHUNKS, CHUNKS)
        pieces = steps.load(operands, where, True)
        finished = steps.results(_times(pieces, factor), where, (centre, rest, rstd), operands, numbers, FORM)
        steps.store_total(operands, where, pieces, None)
        steps.store(operands, where, finished, scale, good, FORM, NATIVE)
    steps.save(operands, (centre - first) + rest, -rstd if SHRUNK else rstd, scale, good)
    return ~good


@triton.jit(do_not_specialize=["M", "weight_divisor", "bias_divisor", "gate_divisor"])
def norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    stats: tl.tensor,
    scale: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    per_N: tl.float64,
    eps: tl.float64,
    offset: tl.float64,
    strides: Strides,
    weight_divisor: tl.tensor,
    bias_divisor: tl.tensor,
    gate_divisor: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    begin()
    tensors = x, weight, bias, residual, gate, y, total, stats, scale
    divisors = Divisors(weight_divisor, bias_divisor, gate_divisor)
    numbers = steps.numbers_of(x, Numbers(N, per_N, eps, offset, strides, divisors), ALIGN)
    program = tl.program_id(0)
    if FORM.weight == steps.GROUPED or (FORM.bias == steps.GROUPED or FORM.gate == steps.GROUPED):
        program = _interleaved(program, 32)
    rows, live = my_rows(program, M, TILE.rows)
    operands = Operands(*tensors, steps.starts(rows, numbers, FORM))
    left = (
        stream(operands, numbers, FORM, TILE.block, TILE.chunks, NATIVE, False)
        if TILE.streamed
        else _hold(operands, live, numbers, FORM, TILE, NATIVE)
    )
    # Rare: values near the type's limit, infinities and NaN. A row at a time, so that it adds no registers.
    pending = tl.where(left, tl.arange(0, TILE.rows), -1)
    last = tl.max(pending, 0)
    while last >= 0:
        row = program.to(tl.int64) * TILE.rows + last + tl.arange(0, 1)
        stream(Operands(*tensors, steps.starts(row, numbers, FORM)), numbers, FORM, 512, 1, NATIVE, True)
        last = tl.max(tl.where(pending < last, pending, -1), 0)
