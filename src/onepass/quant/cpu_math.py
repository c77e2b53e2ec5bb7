"""Encoding to and decoding from 8 bits as scalar Numba functions, for any kernel to call. FP8 codes travel as uint8."""

from typing import Any

import numpy as np
from numba import types

from onepass.quant.constants import LEAST_SCALE, NAN_CODE, Group
from onepass.quant.formats import Encoding, Format
from onepass.runtime.cpu.lanes import LANES, Vector, exchanged, fused, load, peek, poke, store
from onepass.runtime.cpu.math import (
    bits_of,
    by_type,
    f32,
    float_of,
    i16,
    i32,
    inline,
    outline,
    round_to_small_float,
    row,
    widen,
)
from onepass.runtime.cpu.rows import row_at


def code_model(format: Format) -> Any:
    """A code as it is stored, to specialise a kernel on."""
    return np.int8(0) if format.integer else np.uint8(0)


@inline
def largest_magnitude(values: Any) -> Any:
    """As the bits of a float32. Those sort like the floats, with NaN on top."""
    amax = i32(0)
    for i in range(len(values)):
        amax = max(amax, i32(bits_of(f32(widen(values[i]))) & 0x7FFFFFFF))
    return amax


@inline
def scale_for(amax_bits: Any, largest: float) -> Any:
    if amax_bits >= 0x7F800000:
        return f32(np.nan)
    return max(float_of(i32(amax_bits)) / f32(largest), f32(LEAST_SCALE))


@by_type
def _encode(x: Any, into: Any, largest: Any, mantissa: Any, bias: Any) -> Any:
    """The nearest code to float32 `x`, ties to even, saturating, as array `into` stores it."""

    def integer(x: Any, into: Any, largest: Any, mantissa: Any, bias: Any) -> Any:
        clamped = min(max(x, f32(-127)), f32(127)) if x == x else f32(0)
        return np.int8(bits_of(clamped + f32(12582912)))  # 1.5 * 2**23 has an ulp of 1

    def floating(x: Any, into: Any, largest: Any, mantissa: Any, bias: Any) -> Any:
        code = round_to_small_float(min(abs(x), f32(largest)), mantissa, bias) | bits_of(x) >> 24 & 0x80
        return np.uint8(code if x == x else NAN_CODE)

    return integer if into.dtype == types.int8 else floating


@by_type
def decode(code: Any, mantissa: Any) -> Any:
    """As float32. INT8 codes, and values that are decoded already, stand for themselves."""

    def floating(code: Any, mantissa: Any) -> Any:
        """e5m2 is the top of a float16. e4m3 is one place lower, and so 256 times too small, and has its own NaN."""
        e4m3 = mantissa == 3
        bits = i16(i16(i16(np.int8(code)) * i16(128 if e4m3 else 256)) & i16(~0x4000 if e4m3 else -1))
        carry = i16(i16(bits + i16(0x80)) & i16(0x4000 if e4m3 else 0))
        return widen(i16(bits | carry)) * f32(256 if e4m3 else 1)

    return floating if code == types.uint8 else lambda code, mantissa: f32(code)


@inline
def encode_run(source: Any, scale: Any, target: Any, encoding: Encoding) -> None:
    largest, mantissa, bias = encoding
    for i in range(len(source)):
        target[i] = _encode(f32(widen(source[i])) / scale, target, largest, mantissa, bias)


@inline
def _rotated_lanes(x: Vector, size: int) -> Vector:
    """The steps within a vector."""
    pairs = x + exchanged(x, 1)
    x = fused(pairs + exchanged(pairs, 2), 0.5, x * -1.0)
    if size > 4:
        pairs = x + exchanged(x, 4)
        x = fused(pairs + exchanged(pairs, 8), 0.5, x * -1.0)
    return x


@inline
def _rotate_four(target: Any, start: int, stride: int, w: Vector, x: Vector, y: Vector, z: Vector) -> None:
    half = ((w + x) + (y + z)) * 0.5
    poke(target, start, half - w)
    poke(target, start + stride, half - x)
    poke(target, start + 2 * stride, half - y)
    poke(target, start + 3 * stride, half - z)


@outline
def rotate(source: Any, target: Any, size: int) -> None:
    """The rotation of `constants.py`, into `target` of the compute type, which may be `source`. Size 1 does nothing."""
    if size <= LANES:
        for start in range(0, len(source) if size > 1 else 0, LANES):
            store(target, start, _rotated_lanes(load(source, start, 0), size))
        return
    for start in range(0, len(source), 4 * LANES):
        run = row(source, start, 1, 4 * LANES)
        w, x = _rotated_lanes(load(run, 0, 0), LANES), _rotated_lanes(load(run, LANES, 0), LANES)
        y, z = _rotated_lanes(load(run, 2 * LANES, 0), LANES), _rotated_lanes(load(run, 3 * LANES, 0), LANES)
        _rotate_four(target, start, LANES, w, x, y, z)
    stride = size // 4
    for group in range(0, len(source) if stride > LANES else 0, size):
        for i in range(group, group + stride, LANES):
            w, x = peek(target, i), peek(target, i + stride)
            _rotate_four(target, i, stride, w, x, peek(target, i + 2 * stride), peek(target, i + 3 * stride))


@outline
def encode_row(values: Any, codes_at: int, scale_at: int, encoding: Encoding) -> None:
    """Quantise a row under a scale of its own, to these addresses."""
    scale = scale_for(largest_magnitude(values), encoding.largest)
    row_at(scale_at, scale, 0, 1)[0] = scale
    if encoding.mantissa:
        encode_run(values, scale, row_at(codes_at, np.uint8(0), 0, len(values)), encoding)
    else:
        encode_run(values, scale, row_at(codes_at, np.int8(0), 0, len(values)), encoding)


@inline
def scale_at(scale: Any, m: int, n: int, N: int, group: Group) -> Any:
    if group.cols:
        return scale[m // group.rows * ((N + group.cols - 1) // group.cols) + n // group.cols]
    return scale[m * group.rows]
