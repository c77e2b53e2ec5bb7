"""Activations as Triton functions, for any kernel to call. `constants.py` explains the formulas."""

import math

import triton
import triton.language as tl

from onepass.activation import constants
from onepass.runtime.gpu.math import constant, min_nan, reciprocal

_LINEAR, _CUBIC, _ERF_P = tl.constexpr(constants.LINEAR), tl.constexpr(constants.CUBIC), tl.constexpr(constants.ERF_P)
_TANH_LIMIT, _ERF_LIMIT, _SILU_LIMIT = (tl.constexpr(constants.LIMITS[name]) for name in constants.PLAIN)
_ERF_POWERS, _ERF_POWERS_64 = tl.constexpr(constants.ERF_POWERS), tl.constexpr(constants.ERF_POWERS_64)
_ERF_SLOPE_POWERS, _ERF_ZERO = tl.constexpr(constants.ERF_SLOPE_POWERS), tl.constexpr(constants.ERF_ZERO)
_TAIL_LOG_POWERS, _TAIL_LIMIT = tl.constexpr(constants.TAIL_LOG_POWERS), tl.constexpr(constants.TAIL_LIMIT)
_HALF_LOG2_E, _DENSITY = tl.constexpr(0.5 / math.log(2)), tl.constexpr(math.sqrt(0.5 / math.pi))


@triton.jit
def _polynomial(t: tl.tensor, POWERS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    value = tl.fma(t, constant(POWERS[0], t), constant(POWERS[1], t))
    for i in tl.static_range(2, COUNT):
        value = tl.fma(value, t, constant(POWERS[i], t))
    return value


@triton.jit
def _normal_half(x: tl.tensor) -> tl.tuple:
    a = min_nan(tl.abs(x), constant(_ERF_LIMIT, x))
    t = reciprocal(tl.fma(a, constant(_ERF_P, x), constant(1.0, x)))
    root = tl.exp2(a * a * constant(-_HALF_LOG2_E / 2, x))
    if x.dtype == tl.float64:
        tail = _polynomial(2 * t - 1, _ERF_POWERS_64, 22) * t
        slope = tl.fma(a, constant(-_DENSITY, x), tail)
    else:
        tail = _polynomial(t, _ERF_POWERS, 8) * t
        slope = _polynomial(t, _ERF_SLOPE_POWERS, 8) * ((_ERF_ZERO[0] - a) + _ERF_ZERO[1])
    return a, tail * (root * root), slope * (root * root)


@triton.jit
def _logistic_half(x: tl.tensor, NAME: tl.constexpr) -> tl.tuple:
    if NAME == "silu":
        a = min_nan(tl.abs(x), constant(_SILU_LIMIT, x))
        root, rest = tl.exp2(a * constant(-_HALF_LOG2_E, x)), 1.0 - a
    else:
        a = min_nan(tl.abs(x), constant(_TANH_LIMIT, x))
        root = tl.exp2(a * tl.fma(a * a, constant(-_CUBIC * _HALF_LOG2_E, x), constant(-_LINEAR * _HALF_LOG2_E, x)))
        rest = tl.fma(a, tl.fma(a * a, constant(-3 * _CUBIC, x), constant(-_LINEAR, x)), constant(1.0, x))
    e, r = root * root, reciprocal(tl.fma(root, root, constant(1.0, x)))
    return a, e * r, (rest + e) * (r * r) * e


@triton.jit
def value_and_slope(x: tl.tensor, NAME: tl.constexpr) -> tl.tuple:
    """One of `constants.PLAIN`, in the compute type. The compiler drops whichever is not used.

    exp2 flushes subnormal results, which the tails need; squaring its square root keeps them.
    """
    a, tail, slope = _normal_half(x) if NAME == "gelu" else _logistic_half(x, NAME)
    return tl.fma(a * -1.0, tail, tl.maximum(x, constant(0.0, x))), tl.where(x < 0, slope, 1.0 - slope)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return x if NAME is None else value_and_slope(x, NAME)[0]


@triton.jit
def activate_for_codes(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """`activate` in fewer instructions, for a result that is about to be rounded to 8 bits.

    It flushes results below 2e-36 to zero, and may give NaN for -inf; +inf makes a block's scale NaN in any case.
    """
    if NAME == "gelu_tanh":
        minus_z = x * tl.fma(x * x, constant(-2 * _CUBIC * _HALF_LOG2_E, x), constant(-2 * _LINEAR * _HALF_LOG2_E, x))
        return x * reciprocal(1.0 + tl.exp2(minus_z))
    elif NAME == "silu":
        return x * reciprocal(1.0 + tl.exp2(x * (-2 * _HALF_LOG2_E)))
    elif NAME == "gelu" and x.dtype == tl.float32:
        a = min_nan(tl.abs(x), constant(_TAIL_LIMIT, x))
        return tl.fma(a * -1.0, tl.exp2(_polynomial(a, _TAIL_LOG_POWERS, 9)), tl.maximum(x, 0.0))
    else:
        return activate(x, NAME)
