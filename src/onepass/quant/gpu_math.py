"""Encoding to and decoding from 8 bits as Triton functions, for any kernel to call. FP8 codes travel as uint8."""

import triton
import triton.language as tl

from onepass.quant import constants
from onepass.runtime.gpu_math import constant, divide

_LEAST_SCALE, _NAN_CODE = tl.constexpr(constants.LEAST_SCALE), tl.constexpr(constants.NAN_CODE)
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """|x| as an integer. Those sort like the floats, with NaN on top, whereas `tl.max` of floats drops NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax_bits: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    amax = amax_bits.to(tl.float32, bitcast=True)
    scale = tl.maximum(divide(amax, constant(FORMAT.largest, amax)), constant(_LEAST_SCALE, amax))
    return tl.where(amax_bits < _INFINITY_BITS, scale, float("nan"))


@triton.jit
def quotient(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale, correctly rounded wherever it could change a code, with one division for each scale.

    Two corrections by the exact remainder make `x * (1 / scale)` correctly rounded (Markstein's theorem). Extreme
    scales first move towards 1, so that no remainder underflows. Zeros, infinities and NaN need no correction.
    """
    shift = tl.where(tl.abs(scale) < 2.0**-60, 2.0**90, tl.where(tl.abs(scale) > 2.0**60, 2.0**-90, 1.0))
    x, scale = x * shift, scale * shift
    inverse, minus_scale = divide(constant(1.0, scale), scale), scale * -1.0
    rough = x * inverse
    exact = tl.fma(tl.fma(rough, minus_scale, x), inverse, rough)
    exact = tl.fma(tl.fma(exact, minus_scale, x), inverse, exact)
    return tl.where(tl.abs(exact) > 0, exact, rough)


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The nearest code to float32 `x`, ties to even, saturating."""
    if FORMAT.name == "int8":
        clamped = tl.where(x == x, tl.minimum(tl.maximum(x, -127.0), 127.0), 0.0)
        return (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # 1.5 * 2**23 has an ulp of 1
    elif NATIVE:
        return x.to(tl.float8e4nv if FORMAT.name == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 23 - FORMAT.mantissa
        size = tl.minimum(tl.abs(x), FORMAT.largest)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + ((1 << (DROPPED - 1)) - 1 - ((127 - FORMAT.bias) << 23)) + ((bits >> DROPPED) & 1)) >> DROPPED
        # Adding a float whose ulp is the format's least subnormal leaves the rounded code in the low bits.
        subnormal = (size + 2.0 ** (1 - FORMAT.bias + DROPPED)).to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(size < 2.0 ** (1 - FORMAT.bias), subnormal, normal)
        return tl.where(x == x, code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80), _NAN_CODE).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The values of codes as float16, which holds them all exactly. INT8 codes stay as they are."""
    if FORMAT.name == "int8":
        return codes
    elif FORMAT.name == "e5m2":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Sign extension and a mask put the fields in place; the product corrects the exponent's bias.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        bits |= ((bits & 0x3F80) + 0x80) & 0x4000  # only NaN carries, which fills its exponent
        return bits.to(tl.float16, bitcast=True) * 256.0
