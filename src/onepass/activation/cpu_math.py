"""Activations as scalar Numba functions, for any kernel to call. `constants.py` explains the formulas."""

import math
from typing import Any

import numpy as np
from numba import types

from onepass.activation.constants import CUBIC, ERF_P, ERF_POWERS, LIMIT, LINEAR, SILU_LIMIT
from onepass.runtime.cpu_math import bits_of, by_type, float_of, fma, inline, like

_LOG2_E = 1 / math.log(2)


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
def _less_tail(x: Any, a: Any, tail: Any) -> Any:
    return fma(-a, tail, like(0, x) if x < like(0, x) else x)


@inline
def _gelu_terms(x: Any) -> Any:
    a = _size(x, LIMIT)
    return a, exp2_negative(a * fma(a * a, like(-CUBIC * _LOG2_E, x), like(-LINEAR * _LOG2_E, x)))


@inline
def gelu_tanh_value(x: Any) -> Any:
    a, e = _gelu_terms(x)
    return _less_tail(x, a, e / (like(1, x) + e))


@inline
def gelu_tanh_slope(x: Any) -> Any:
    a, e = _gelu_terms(x)
    one, minus_dz = like(1, x), fma(a * a, like(-3 * CUBIC, x), like(-LINEAR, x))
    slope = (fma(a, minus_dz, one) + e) / ((one + e) * (one + e)) * e
    return slope if x < like(0, x) else one - slope


@inline
def _gelu_value(x: Any) -> Any:
    a = _size(x, LIMIT)
    t, tail = like(1, x) / fma(a, like(ERF_P, x), like(1, x)), like(0, x)
    for power in ERF_POWERS:
        tail = fma(tail, t, like(power, x))
    return _less_tail(x, a, tail * t * exp2_negative(a * a * like(-_LOG2_E / 2, x)))


@inline
def _silu_value(x: Any) -> Any:
    a = _size(x, SILU_LIMIT)
    e = exp2_negative(a * like(-_LOG2_E, x))
    return _less_tail(x, a, e / (like(1, x) + e))


@inline
def activate(values: Any, which: int) -> None:
    """Apply `constants.PLAIN[which]` in place to float32 values; -1 leaves them alone."""
    if which == 0:
        for i in range(len(values)):
            values[i] = gelu_tanh_value(values[i])
    elif which == 1:
        for i in range(len(values)):
            values[i] = _gelu_value(values[i])
    elif which == 2:
        for i in range(len(values)):
            values[i] = _silu_value(values[i])
