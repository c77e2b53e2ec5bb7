"""The forward of the norms for very long rows, in three launches: measure segments, combine them, normalise them.

`parts` has three numbers for each segment: its mean, split, and its sum of squares about the mean. A last triple for
each row then takes the row's split mean and inverse deviation, or NaN once the row has been written already.
"""

import triton
import triton.language as tl

from onepass.norm.gpu import rows as steps
from onepass.norm.gpu.forward import stream
from onepass.norm.gpu.rows import Divisors, Numbers, Operands, Strides
from onepass.runtime.gpu.math import begin, divide
from onepass.runtime.gpu.rows import every, read, spans


@triton.jit
def _store_triple(at: tl.tensor, values: tl.tuple) -> None:
    for i in tl.static_range(3):
        tl.store(at + i, values[i])


@triton.jit
def _measure(operands: Operands, where: tl.tuple, count: tl.tensor, at: tl.tensor, FORM: tl.constexpr) -> None:
    pieces = steps.load(operands, where)
    steps.store_total(operands, where, pieces, None)
    per_count = divide(tl.full((), 1, count.dtype), count)
    centre, rest, square = steps.held_moments(pieces, where, steps.first_values(operands), per_count, FORM, True)
    _store_triple(at, (centre, rest, (square - rest * rest) * count))


@triton.jit
def _segments(parts: tl.tensor, start: tl.tensor, origin: tl.tensor, N: tl.tensor, SEGMENT: tl.constexpr) -> tl.tuple:
    """Of 512 segments: their lengths, their means less `origin`, and their sums of squares."""
    index = start + tl.arange(0, 512)[None, :]
    at, exists = parts[:, None] + 3 * index, index * SEGMENT < N
    mean = (tl.load(at, exists, 0.0) - origin[:, None]) + tl.load(at + 1, exists, 0.0)
    count = tl.minimum(N - index * SEGMENT, SEGMENT).to(mean.dtype)
    return tl.where(exists, count, 0.0), tl.where(exists, mean, 0.0), tl.load(at + 2, exists, 0.0)


@triton.jit
def _combine(operands: Operands, numbers: Numbers, parts: tl.tensor, FORM: tl.constexpr, SEGMENT: tl.constexpr) -> None:
    segments, origin = tl.cdiv(numbers.N, SEGMENT), tl.load(parts)
    total, squares = tl.zeros((1, 512), origin.dtype), tl.zeros((1, 512), origin.dtype)
    for start in range(0, segments, 512):
        count, mean, _ = _segments(parts, start, origin, numbers.N, SEGMENT)
        total = tl.fma(count, mean, total)
    shifted = tl.sum(total, 1) * numbers.per_N
    for start in range(0, segments, 512):
        count, mean, within = _segments(parts, start, origin, numbers.N, SEGMENT)
        squares += tl.fma(count * (mean - shifted[:, None]), mean - shifted[:, None], within)
    variance = tl.sum(squares, 1) * numbers.per_N
    centre, rest = steps.split_mean(origin, shifted)
    rstd, fits = steps.inverse_deviation(variance, numbers.eps, True), variance < float("inf")
    _store_triple(parts + 3 * segments, (tl.where(fits, centre, float("nan")), rest, rstd))
    steps.save(operands, (centre - steps.first_values(operands)) + rest if FORM.centre else rest, rstd, None, fits)
    if tl.max(fits.to(tl.int32), 0) == 0:
        stream(operands, numbers, FORM, 4096, 1, False, True)


@triton.jit(do_not_specialize=["M", "weight_divisor", "bias_divisor", "gate_divisor"])
def norm_split(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    stats: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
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
    SEGMENT: tl.constexpr,
    ALIGN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    begin()
    divisors = Divisors(weight_divisor, bias_divisor, gate_divisor)
    numbers = steps.numbers_of(x, Numbers(N, per_N, eps, offset, strides, divisors), ALIGN)
    segments = tl.cdiv(numbers.N, SEGMENT)
    # The last step runs backwards, to start with what the first one left in the cache.
    item = tl.num_programs(0) - 1 - tl.program_id(0) if STEP == "normalise" else tl.program_id(0)
    row = (item if STEP == "combine" else item // segments).to(tl.int64) + tl.arange(0, 1)
    operands = Operands(x, weight, bias, residual, gate, y, total, stats, scale, steps.starts(row, numbers, FORM))
    start, parts = item % segments * SEGMENT, parts + 3 * (segments + 1) * row
    where = spans(start, every(1), numbers.N, SEGMENT, 1, 1)
    if STEP == "measure":
        count = tl.minimum(numbers.N - start, SEGMENT).to(numbers.eps.dtype)
        _measure(operands, where, count, parts + 3 * (item % segments), FORM)
    elif STEP == "combine":
        _combine(operands, numbers, parts, FORM, SEGMENT)
    else:
        at = parts + 3 * segments
        centre, rest, rstd = tl.load(at), tl.load(at + 1), tl.load(at + 2)
        values = steps.load(operands, where) if total is None else (read(total + operands.at.dense, where[0]),)
        finished = steps.results(values, where, (centre, rest, rstd), operands, numbers, FORM)
        steps.store(operands, where, finished, None, centre == centre, FORM, False)
