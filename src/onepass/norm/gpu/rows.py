"""The steps of a norm on pieces of rows, which the kernels put together."""

from typing import Any, NamedTuple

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


class Strides(NamedTuple):
    """Between the rows of each operand."""

    x: Any
    weight: Any
    bias: Any
    residual: Any
    gate: Any


class Divisors(NamedTuple):
    """From a row of the input to the row that it shares, as `shared_start` takes them."""

    weight: tl.tensor
    bias: tl.tensor
    gate: tl.tensor


class Numbers(NamedTuple):
    N: tl.tensor
    per_N: tl.tensor
    eps: tl.tensor
    offset: tl.tensor
    strides: Strides
    divisors: Divisors


@triton.jit
def numbers_of(x: tl.tensor, given: Numbers, ALIGN: tl.constexpr) -> Numbers:
    """In the compute type, and with what is known of their alignment."""
    COMPUTE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    strides = Strides(
        aligned(given.strides.x, ALIGN),
        aligned(given.strides.weight, ALIGN),
        aligned(given.strides.bias, ALIGN),
        aligned(given.strides.residual, ALIGN),
        aligned(given.strides.gate, ALIGN),
    )
    per_N, eps = tl.full((), given.per_N, COMPUTE), tl.full((), given.eps, COMPUTE)
    return Numbers(aligned(given.N, ALIGN), per_N, eps, tl.full((), given.offset, COMPUTE), strides, given.divisors)


@triton.jit
def shared_start(
    rows: tl.tensor, stride: tl.tensor, divisor: tl.tensor, KIND: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    if KIND == OWN:
        return rows * stride
    elif KIND == GROUPED:  # a division would hold up the whole program
        return (rows // divisor if FORM.many_rows else (rows * (divisor >> 6)) >> (divisor & 63)) * stride
    else:
        return 0


@triton.jit
def starts(rows: tl.tensor, numbers: Numbers, FORM: tl.constexpr) -> Starts:
    return Starts(
        rows,
        rows * numbers.strides.x,
        shared_start(rows, numbers.strides.weight, numbers.divisors.weight, FORM.weight, FORM),
        shared_start(rows, numbers.strides.bias, numbers.divisors.bias, FORM.bias, FORM),
        rows * numbers.strides.residual,
        shared_start(rows, numbers.strides.gate, numbers.divisors.gate, FORM.gate, FORM),
        rows * numbers.N,
    )


@triton.jit
def shrink_factor(like: tl.tensor) -> tl.tensor:
    return constant(_SHRINK_64 if like.dtype == tl.float64 else _SHRINK_32, like)


@triton.jit
def _summed(x: tl.tensor, residual: tl.tensor, gate: tl.tensor, operands: Operands) -> tl.tensor:
    return widen((x + residual if gate is None else tl.fma(x, gate, residual)).to(operands.total.dtype.element_ty))


@triton.jit
def first_values(operands: Operands) -> tl.tensor:
    x = widen(tl.load(operands.x + operands.at.x))
    if operands.residual is not None:
        gate = (
            None if operands.gate is None else widen(tl.load(operands.gate + operands.at.gate + 0 * operands.at.rows))
        )
        x = _summed(x, widen(tl.load(operands.residual + operands.at.residual)), gate, operands)
    return x


@triton.jit
def load(operands: Operands, where: tl.tuple, LAST_USE: tl.constexpr = False) -> tl.tuple:
    """What is to be normalised."""
    pieces = ()
    for i in tl.static_range(len(where)):
        x = read(operands.x + operands.at.x, where[i], LAST_USE)
        if operands.residual is not None:
            gate = None if operands.gate is None else read(operands.gate + operands.at.gate, where[i])
            x = _summed(x, read(operands.residual + operands.at.residual, where[i], LAST_USE), gate, operands)
        pieces += (x,)
    return pieces


@triton.jit
def store_total(operands: Operands, where: tl.tuple, pieces: tl.tuple, live: tl.tensor) -> None:
    if operands.total is not None:
        for i in tl.static_range(len(where)):
            write(operands.total + operands.at.dense, where[i], pieces[i], live)


@triton.jit
def add_shifted(total: tl.tensor, pieces: tl.tuple, where: tl.tuple, first: tl.tensor) -> tl.tensor:
    for i in tl.static_range(len(where)):
        total += trimmed(pieces[i] - first[:, None], where[i])
    return total


@triton.jit
def add_centred(sums: tl.tuple, pieces: tl.tuple, where: tl.tuple, centre: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Add to the sums of centred values and of their squares."""
    total, squares = sums
    for i in tl.static_range(len(where)):
        centred = trimmed(pieces[i] - centre[:, None], where[i]) if FORM.centre else pieces[i]
        total, squares = total + centred, tl.fma(centred, centred, squares)
    return total, squares


@triton.jit
def split_mean(first: tl.tensor, shifted_mean: tl.tensor) -> tl.tuple:
    """The mean as the float nearest to it, and what that leaves out. Subtracting the former is exact near the mean."""
    centre = first + shifted_mean
    return centre, (first - centre) + shifted_mean


@triton.jit
def held_moments(
    pieces: tl.tuple, where: tl.tuple, first: tl.tensor, per_count: tl.tensor, FORM: tl.constexpr, PRECISE: tl.constexpr
) -> tl.tuple:
    """The mean, split, and the mean square about its first part. Unless PRECISE, the mean is only summed once."""
    zeros = tl.zeros_like(pieces[0])
    if FORM.centre:
        centre, rest = split_mean(first, tl.sum(add_shifted(zeros * -1.0, pieces, where, first), 1) * per_count)
    else:
        centre, rest = tl.zeros_like(first), tl.zeros_like(first)
    total, squares = add_centred((zeros * -1.0, zeros), pieces, where, centre, FORM)
    if FORM.centre and PRECISE:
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
def weights(rows: tl.tensor, span: tl.tuple, offset: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return read(rows, span) + offset if FORM.offset else read(rows, span)


@triton.jit
def results(
    pieces: tl.tuple, where: tl.tuple, moments: tl.tuple, operands: Operands, numbers: Numbers, FORM: tl.constexpr
) -> tl.tuple:
    """All loads come before any store, which they could not overtake."""
    centre, rest, rstd = moments
    found = ()
    for i in tl.static_range(len(where)):
        if FORM.centre:
            y = tl.fma(pieces[i] - centre[:, None], rstd[:, None], (-rest * rstd)[:, None])
        else:
            y = pieces[i] * rstd[:, None]
        if operands.weight is not None and operands.bias is not None:
            y = tl.fma(
                y,
                weights(operands.weight + operands.at.weight, where[i], numbers.offset, FORM),
                read(operands.bias + operands.at.bias, where[i]),
            )
        elif operands.weight is not None:
            y *= weights(operands.weight + operands.at.weight, where[i], numbers.offset, FORM)
        elif operands.bias is not None:
            y += read(operands.bias + operands.at.bias, where[i])
        found += (y if FORM.rotation == 1 else rotate(y.to(tl.float32), FORM.rotation),)
    return found


@triton.jit
def store(
    operands: Operands,
    where: tl.tuple,
    pieces: tl.tuple,
    scale: tl.tensor,
    good: tl.tensor,
    FORM: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    for i in tl.static_range(len(where)):
        y = (
            pieces[i]
            if FORM.codes is None
            else encode_scaled(pieces[i].to(tl.float32), scale[:, None], FORM.codes, NATIVE)
        )
        write(operands.y + operands.at.dense, where[i], y, good)


@triton.jit
def save(operands: Operands, mean: tl.tensor, rstd: tl.tensor, scale: tl.tensor, good: tl.tensor) -> None:
    if operands.stats is not None:
        tl.store(
            operands.stats + 2 * operands.at.rows[:, None] + tl.arange(0, 2)[None, :],
            tl.join(mean, rstd),
            good[:, None],
        )
    if operands.scale is not None:
        tl.store(operands.scale + operands.at.rows, scale, good)
