"""Activations as scalar Numba functions, for any kernel to call. `constants.py` explains the formulas."""

import math
from typing import Any

import numpy as np
from numba import types

from onepass.activation.constants import (
    CUBIC,
    ERF_P,
    ERF_POWERS,
    ERF_POWERS_64,
    ERF_SLOPE_POWERS,
    ERF_ZERO,
    LIMITS,
    LINEAR,
    PLAIN,
)
from onepass.runtime.cpu.math import bits_of, by_type, float_of, fma, inline, like

_LOG2_E, _DENSITY = 1 / math.log(2), math.sqrt(0.5 / math.pi)
_TANH_LIMIT, _ERF_LIMIT, _SILU_LIMIT = (LIMITS[name] for name in PLAIN)


def _exp2_polynomial(degree: int) -> tuple[float, ...]:
    """Coefficients, highest first, of an even degree, of 2**r on [-1/2, 1/2]. The constant term is exactly 1."""
    slope = np.polynomial.Chebyshev.interpolate(lambda r: np.expm1(r / _LOG2_E) / r, degree - 1, (-0.5, 0.5))
    return (*slope.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist(), 1.0)


_POWERS_32 = _exp2_polynomial(6)
_POWERS_64 = tuple(math.log(2) ** k / math.factorial(k) for k in range(14, -1, -1))


@by_type
def exp2_negative(t: Any) -> Any:
    """2**t for t <= 0, subnormal results included. A call to libm would stop the loop from vectorising."""
    if t == types.float64:
        powers, integer, mantissa, bias, least = _POWERS_64, np.int64, 52, 1023, -1080.0
    else:
        powers, integer, mantissa, bias, least = _POWERS_32, np.int32, 23, 127, -152.0  # type: ignore[assignment]
    magic = 1.5 * 2.0**mantissa  # adding it rounds to an integer, which is then in the low bits

    def implementation(t: Any) -> Any:
        t = like(least, t) if t < like(least, t) else t
        rounded = t + like(magic, t)
        r = t - (rounded - like(magic, t))
        even, odd = like(powers[0], t), like(powers[1], t)  # two short chains, as the CPU would wait on one long one
        for k in range(2, len(powers) - 1, 2):
            even, odd = fma(even, r * r, like(powers[k], t)), fma(odd, r * r, like(powers[k + 1], t))
        p = fma(fma(even, r, odd), r, like(1, t))
        return p * float_of(integer(bits_of(rounded) + bias + 64 << mantissa)) * like(2.0**-64, t)

    return implementation


@inline
def _size(x: Any, limit: float) -> Any:
    return like(limit, x) if abs(x) > like(limit, x) else abs(x)


@inline
def _polynomial(t: Any, powers: tuple[float, ...]) -> Any:
    value = like(powers[0], t)
    for i in range(1, len(powers)):
        value = fma(value, t, like(powers[i], t))
    return value


@by_type
def _normal_factors(a: Any, t: Any) -> Any:
    """What multiplies exp(-a² / 2) in the normal tail, and in the slope."""

    def wide(a: Any, t: Any) -> Any:
        tail = _polynomial(2 * t - 1, ERF_POWERS_64) * t
        return tail, fma(a, -_DENSITY, tail)

    def narrow(a: Any, t: Any) -> Any:
        distance = (like(ERF_ZERO[0], a) - a) + like(ERF_ZERO[1], a)
        return _polynomial(t, ERF_POWERS) * t, _polynomial(t, ERF_SLOPE_POWERS) * distance

    return wide if a == types.float64 else narrow


@inline
def value_and_slope(x: Any, which: int) -> Any:
    """Of `constants.PLAIN[which]`. A loop only vectorises if `which` is a constant in it."""
    one = like(1, x)
    if which == 1:
        a = _size(x, _ERF_LIMIT)
        e = exp2_negative(a * a * like(-_LOG2_E / 2, x))
        tail, slope = _normal_factors(a, one / fma(a, like(ERF_P, x), one))
        tail, slope = tail * e, slope * e
    else:
        if which == 0:
            a = _size(x, _TANH_LIMIT)
            exponent = a * fma(a * a, like(-CUBIC * _LOG2_E, x), like(-LINEAR * _LOG2_E, x))
            rest = fma(a, fma(a * a, like(-3 * CUBIC, x), like(-LINEAR, x)), one)
        else:
            a = _size(x, _SILU_LIMIT)
            exponent, rest = a * like(-_LOG2_E, x), one - a
        e = exp2_negative(exponent)
        tail, slope = e / (one + e), (rest + e) / ((one + e) * (one + e)) * e
    negative = x < like(0, x)
    return fma(-a, tail, like(0, x) if negative else x), slope if negative else one - slope


@inline
def activate(values: Any, which: int) -> None:
    """Apply `constants.PLAIN[which]` in place to float32 values; -1 leaves them alone."""
    if which == 0:
        for i in range(len(values)):
            values[i] = value_and_slope(values[i], 0)[0]
    elif which == 1:
        for i in range(len(values)):
            values[i] = value_and_slope(values[i], 1)[0]
    elif which == 2:
        for i in range(len(values)):
            values[i] = value_and_slope(values[i], 2)[0]
