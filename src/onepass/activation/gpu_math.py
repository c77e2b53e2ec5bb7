"""Activations as Triton functions, for any kernel to call. `constants.py` explains the formulas."""

import math

import triton
import triton.language as tl

from onepass.activation import constants
from onepass.runtime.gpu_math import constant, min_nan, reciprocal

_LINEAR, _CUBIC, _LIMIT = tl.constexpr(constants.LINEAR), tl.constexpr(constants.CUBIC), tl.constexpr(constants.LIMIT)
_SILU_LIMIT, _ERF_P = tl.constexpr(constants.SILU_LIMIT), tl.constexpr(constants.ERF_P)
_ERF_POWERS = tl.constexpr(constants.ERF_POWERS)
_HALF_LOG2_E = tl.constexpr(0.5 / math.log(2))


@triton.jit
def _gelu_terms(x: tl.tensor) -> tl.tuple:
    a = min_nan(tl.abs(x), constant(_LIMIT, x))
    # exp2 flushes subnormal results, which the tail needs; squaring its square root keeps them.
    root = tl.exp2(a * tl.fma(a * a, constant(-_CUBIC * _HALF_LOG2_E, x), constant(-_LINEAR * _HALF_LOG2_E, x)))
    return a, root * root, reciprocal(tl.fma(root, root, constant(1.0, x)))


@triton.jit
def gelu_tanh_value(x: tl.tensor) -> tl.tensor:
    a, e, r = _gelu_terms(x)
    return tl.fma(a * -1.0, e * r, tl.maximum(x, constant(0.0, x)))


@triton.jit
def gelu_tanh_slope(x: tl.tensor) -> tl.tensor:
    a, e, r = _gelu_terms(x)
    minus_dz = tl.fma(a * a, constant(-3 * _CUBIC, x), constant(-_LINEAR, x))
    slope = (tl.fma(a, minus_dz, constant(1.0, x)) + e) * (r * r) * e
    return tl.where(x < 0, slope, 1.0 - slope)


@triton.jit
def _gelu_value(x: tl.tensor) -> tl.tensor:
    a = min_nan(tl.abs(x), constant(_LIMIT, x))
    t = reciprocal(tl.fma(a, constant(_ERF_P, x), constant(1.0, x)))
    tail = tl.fma(t, constant(_ERF_POWERS[0], x), constant(_ERF_POWERS[1], x))
    for i in tl.static_range(2, 8):
        tail = tl.fma(tail, t, constant(_ERF_POWERS[i], x))
    return tl.fma(a * -1.0 * (tail * t), tl.exp2(a * a * -_HALF_LOG2_E), tl.maximum(x, constant(0.0, x)))


@triton.jit
def _silu_value(x: tl.tensor) -> tl.tensor:
    a = min_nan(tl.abs(x), constant(_SILU_LIMIT, x))
    root = tl.exp2(a * -_HALF_LOG2_E)
    r = reciprocal(tl.fma(root, root, constant(1.0, x)))
    return tl.fma(a * -1.0 * root, root * r, tl.maximum(x, constant(0.0, x)))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One of `constants.PLAIN`, or None, on float32."""
    if NAME == "gelu_tanh":
        return gelu_tanh_value(x)
    elif NAME == "gelu":
        return _gelu_value(x)
    elif NAME == "silu":
        return _silu_value(x)
    else:
        return x


@triton.jit
def activate_for_codes(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """`activate` in fewer instructions, for a result that is about to be rounded to 8 bits.

    It flushes results below 2e-36 to zero, and gives NaN for -inf; +inf makes a block's scale NaN in any case.
    """
    if NAME == "gelu_tanh":
        minus_z = x * tl.fma(x * x, constant(-2 * _CUBIC * _HALF_LOG2_E, x), constant(-2 * _LINEAR * _HALF_LOG2_E, x))
        return x * reciprocal(1.0 + tl.exp2(minus_z))
    elif NAME == "silu":
        return x * reciprocal(1.0 + tl.exp2(x * (-2 * _HALF_LOG2_E)))
    else:
        return activate(x, NAME)
