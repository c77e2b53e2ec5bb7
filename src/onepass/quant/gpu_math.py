"""Encoding to and decoding from 8 bits as Triton functions, for any kernel to call. FP8 codes travel as uint8."""

import triton
import triton.language as tl

from onepass.quant import constants
from onepass.runtime.gpu.math import BIAS, constant, divide, max_nan, min_nan, reciprocal
from onepass.runtime.gpu.rows import trimmed

BLOCK = tl.constexpr(constants.BLOCK)
_LEAST_SCALE, _NAN_CODE = tl.constexpr(constants.LEAST_SCALE), tl.constexpr(constants.NAN_CODE)


@triton.jit
def rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The rotation of `constants.py`, of a tile whose rows hold whole groups."""
    if SIZE == 1:
        return x
    else:
        fours = tl.reshape(rotate(x, SIZE // 4), (x.shape[0] * x.shape[1] // SIZE, 4, SIZE // 4))
        half = tl.broadcast_to(constant(0.5, x), fours.shape)
        return tl.reshape(tl.fma(tl.broadcast_to(tl.sum(fours, 1, keep_dims=True), fours.shape), half, -fours), x.shape)


@triton.jit
def largest_magnitude(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN if any value is, whereas `tl.max` drops NaN."""
    return tl.reduce(tl.abs(x), AXIS, max_nan)


@triton.jit
def magnitudes(sizes: tl.tensor, pieces: tl.tuple, where: tl.tuple) -> tl.tensor:
    """The largest magnitude in each place of some pieces of rows, and of `sizes` unless that is None."""
    for i in tl.static_range(len(pieces)):
        size = tl.abs(trimmed(pieces[i], where[i]).to(tl.float32))
        sizes = size if sizes is None else max_nan(sizes, size)
    return sizes


@triton.jit
def scale_for(amax: tl.tensor, FORMAT: tl.constexpr, EXACT: tl.constexpr = True) -> tl.tensor:
    """Fused kernels, whose `amax` is rounded anyway, can spare the division."""
    scale = divide(amax, constant(FORMAT.largest, amax)) if EXACT else amax * (1 / FORMAT.largest)
    return tl.where(amax < float("inf"), tl.maximum(scale, constant(_LEAST_SCALE, amax)), float("nan"))


@triton.jit
def quotient(x: tl.tensor, scale: tl.tensor, MEASURED: tl.constexpr) -> tl.tensor:
    """x / scale, correctly rounded wherever it could change a code, with one division for each scale.

    Two corrections by the exact remainder make `x * (1 / scale)` correctly rounded (Markstein's theorem). Extreme
    scales first move towards 1, so that no remainder underflows. The signs are arranged to keep that of a zero.
    """
    shift = tl.where(tl.abs(scale) < 2.0**-60, 2.0**90, tl.where(tl.abs(scale) > 2.0**60, 2.0**-90, 1.0))
    minus_x, scale = x * (shift * -1.0), scale * shift
    minus_inverse = divide(constant(-1.0, scale), scale)
    rough = minus_x * minus_inverse
    exact = tl.fma(tl.fma(rough, scale, minus_x), minus_inverse, rough)
    exact = tl.fma(tl.fma(exact, scale, minus_x), minus_inverse, exact)
    # A given scale may be zero, negative or far too small; zeros, infinities and NaN need no correction.
    return exact if MEASURED else tl.where(tl.abs(exact) > 0, exact, rough)


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr, MEASURED: tl.constexpr) -> tl.tensor:
    """The nearest code to float32 `x`, ties to even, saturating. A MEASURED scale leaves nothing to saturate."""
    if FORMAT.integer:
        x = x if MEASURED else min_nan(max_nan(x, -FORMAT.largest), FORMAT.largest)
        # The maximum only replaces NaN, by a number whose low byte is zero.
        return tl.maximum(x + BIAS, BIAS - 256).to(tl.int32, bitcast=True).to(tl.int8)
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
def encode_scaled(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Codes under a measured scale for fused kernels, which may be a step off. Under a NaN scale they mean nothing."""
    if FORMAT.integer:
        return tl.fma(x, reciprocal(scale), BIAS).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return encode(x * reciprocal(scale), FORMAT, NATIVE, True)


@triton.jit
def encode_measured(
    x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr, ROTATION: tl.constexpr
) -> tl.tensor:
    """`quantize`'s codes. Rotated values are rounded already, so an exact quotient would add nothing to them."""
    if ROTATION > 1:
        return encode_scaled(x, scale, FORMAT, NATIVE)
    else:
        return encode(quotient(x, scale, True), FORMAT, NATIVE, True)


@triton.jit
def as_fp8(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """In Triton's own type, for a chip that has it."""
    return codes.to(tl.float8e4nv if FORMAT.name == "e4m3" else tl.float8e5, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The values of codes as float16, which holds them all exactly. INT8 codes stay as they are."""
    if FORMAT.integer:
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
