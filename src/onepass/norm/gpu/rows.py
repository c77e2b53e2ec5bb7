"""The steps of a norm on pieces of rows, which the kernels put together."""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.norm import constants, form
from onepass.quant.gpu_math import encode_scaled, rotate
from onepass.runtime.gpu.math import aligned, constant, divide, widen
from onepass.runtime.gpu.rows import read, row_sums, trimmed, write

_SHRINK_32, _SHRINK_64 = tl.constexpr(constants.SHRINK_32), tl.constexpr(constants.SHRINK_64)
GROUPED, OWN = tl.constexpr(form.GROUPED), tl.constexpr(form.OWN)


class Starts(NamedTuple):
    """Where some rows start in each operand, and in the dense results."""

    rows: tl.tensor
    x: tl.tensor
    weight: tl.tensor
    bias: tl.tensor
    residual: tl.tensor
    gate: tl.tensor
    dense: tl.tensor


class Operands(NamedTuple):
    x: tl.tensor
    weight: tl.tensor
    bias: tl.tensor
    residual: tl.tensor
    gate: tl.tensor
    y: tl.tensor
    total: tl.tensor
    stats: tl.tensor
    scale: tl.tensor
    at: Starts


class Numbers(NamedTuple):
    """`strides` are those of the first five operands, and `divisors` those of weight, bias and gate."""

    N: tl.tensor
    per_N: tl.tensor
    eps: tl.tensor
    offset: tl.tensor
    strides: tl.tuple
    divisors: tl.tuple


@triton.jit
def numbers(
    x: tl.tensor, N: tl.tensor, reals: tl.tuple, strides: tl.tuple, divisors: tl.tuple, ALIGN: tl.constexpr
) -> Numbers:
    COMPUTE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    known = ()
    for i in tl.static_range(len(strides)):
        known += (aligned(strides[i], ALIGN),)
    per_N, eps, offset = tl.full((), reals[0], COMPUTE), tl.full((), reals[1], COMPUTE), tl.full((), reals[2], COMPUTE)
    return Numbers(aligned(N, ALIGN), per_N, eps, offset, known, divisors)


@triton.jit
def shared_start(
    rows: tl.tensor, stride: tl.tensor, divisor: tl.tensor, KIND: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    if KIND == OWN:
        return rows * stride
    elif KIND == GROUPED:  # a division would hold up the whole program
        return (rows // divisor if F.many_rows else (rows * (divisor >> 6)) >> (divisor & 63)) * stride
    else:
        return 0


@triton.jit
def starts(rows: tl.tensor, n: Numbers, F: tl.constexpr) -> Starts:
    return Starts(
        rows,
        rows * n.strides[0],
        shared_start(rows, n.strides[1], n.divisors[0], F.weight, F),
        shared_start(rows, n.strides[2], n.divisors[1], F.bias, F),
        rows * n.strides[3],
        shared_start(rows, n.strides[4], n.divisors[2], F.gate, F),
        rows * n.N,
    )


@triton.jit
def shrink_factor(like: tl.tensor) -> tl.tensor:
    return constant(_SHRINK_64 if like.dtype == tl.float64 else _SHRINK_32, like)


@triton.jit
def _summed(x: tl.tensor, residual: tl.tensor, gate: tl.tensor, o: Operands) -> tl.tensor:
    return widen((x + residual if gate is None else tl.fma(x, gate, residual)).to(o.total.dtype.element_ty))


@triton.jit
def first_values(o: Operands) -> tl.tensor:
    x = widen(tl.load(o.x + o.at.x))
    if o.residual is not None:
        gate = None if o.gate is None else widen(tl.load(o.gate + o.at.gate + 0 * o.at.rows))
        x = _summed(x, widen(tl.load(o.residual + o.at.residual)), gate, o)
    return x


@triton.jit
def load(o: Operands, where: tl.tuple, LAST_USE: tl.constexpr = False) -> tl.tuple:
    """What is to be normalised."""
    pieces = ()
    for i in tl.static_range(len(where)):
        x = read(o.x + o.at.x, where[i], LAST_USE)
        if o.residual is not None:
            gate = None if o.gate is None else read(o.gate + o.at.gate, where[i])
            x = _summed(x, read(o.residual + o.at.residual, where[i], LAST_USE), gate, o)
        pieces += (x,)
    return pieces


@triton.jit
def store_total(o: Operands, where: tl.tuple, pieces: tl.tuple, live: tl.tensor) -> None:
    if o.total is not None:
        for i in tl.static_range(len(where)):
            write(o.total + o.at.dense, where[i], pieces[i], live)


@triton.jit
def add_shifted(total: tl.tensor, pieces: tl.tuple, where: tl.tuple, first: tl.tensor) -> tl.tensor:
    for i in tl.static_range(len(where)):
        total += trimmed(pieces[i] - first[:, None], where[i])
    return total


@triton.jit
def add_centred(sums: tl.tuple, pieces: tl.tuple, where: tl.tuple, centre: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Add to the sums of centred values and of their squares."""
    total, squares = sums
    for i in tl.static_range(len(where)):
        centred = trimmed(pieces[i] - centre[:, None], where[i]) if F.centre else pieces[i]
        total, squares = total + centred, tl.fma(centred, centred, squares)
    return total, squares


@triton.jit
def split_mean(first: tl.tensor, shifted_mean: tl.tensor) -> tl.tuple:
    """The mean as the float nearest to it, and what that leaves out. Subtracting the former is exact near the mean."""
    centre = first + shifted_mean
    return centre, (first - centre) + shifted_mean


@triton.jit
def held_moments(
    pieces: tl.tuple, where: tl.tuple, first: tl.tensor, per_count: tl.tensor, F: tl.constexpr, PRECISE: tl.constexpr
) -> tl.tuple:
    """The mean, split, and the mean square about its first part. Unless PRECISE, the mean is only summed once."""
    zeros = tl.zeros_like(pieces[0])
    if F.centre:
        centre, rest = split_mean(first, tl.sum(add_shifted(zeros * -1.0, pieces, where, first), 1) * per_count)
    else:
        centre, rest = tl.zeros_like(first), tl.zeros_like(first)
    total, squares = add_centred((zeros * -1.0, zeros), pieces, where, centre, F)
    if F.centre and PRECISE:
        rest, squares = row_sums(total, squares)
        rest *= per_count
    else:
        squares = tl.sum(squares, 1)
    return centre, rest, squares * per_count


@triton.jit
def inverse_deviation(variance: tl.tensor, eps: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    variance = tl.where(variance < 0, 0.0, variance) + eps
    if variance.dtype == tl.float64:
        return 1.0 / tl.sqrt(variance)
    elif PRECISE:
        return divide(constant(1.0, variance), tl.sqrt_rn(variance))
    else:
        return tl.rsqrt(variance)


@triton.jit
def weights(rows: tl.tensor, span: tl.tuple, offset: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return read(rows, span) + offset if F.offset else read(rows, span)


@triton.jit
def results(pieces: tl.tuple, where: tl.tuple, moments: tl.tuple, o: Operands, n: Numbers, F: tl.constexpr) -> tl.tuple:
    """All loads come before any store, which they could not overtake."""
    centre, rest, rstd = moments
    found = ()
    for i in tl.static_range(len(where)):
        if F.centre:
            y = tl.fma(pieces[i] - centre[:, None], rstd[:, None], (-rest * rstd)[:, None])
        else:
            y = pieces[i] * rstd[:, None]
        if o.weight is not None and o.bias is not None:
            y = tl.fma(y, weights(o.weight + o.at.weight, where[i], n.offset, F), read(o.bias + o.at.bias, where[i]))
        elif o.weight is not None:
            y *= weights(o.weight + o.at.weight, where[i], n.offset, F)
        elif o.bias is not None:
            y += read(o.bias + o.at.bias, where[i])
        found += (y if F.rotation == 1 else rotate(y.to(tl.float32), F.rotation),)
    return found


@triton.jit
def store(
    o: Operands, where: tl.tuple, pieces: tl.tuple, scale: tl.tensor, good: tl.tensor, F: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(len(where)):
        y = pieces[i] if F.codes is None else encode_scaled(pieces[i].to(tl.float32), scale[:, None], F.codes, NATIVE)
        write(o.y + o.at.dense, where[i], y, good)


@triton.jit
def save(o: Operands, mean: tl.tensor, rstd: tl.tensor, scale: tl.tensor, good: tl.tensor) -> None:
    if o.stats is not None:
        tl.store(o.stats + 2 * o.at.rows[:, None] + tl.arange(0, 2)[None, :], tl.join(mean, rstd), good[:, None])
    if o.scale is not None:
        tl.store(o.scale + o.at.rows, scale, good)
