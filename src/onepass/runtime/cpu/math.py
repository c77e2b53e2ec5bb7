"""Scalar arithmetic for Numba kernels, written so that LLVM vectorises the loops around it.

bfloat16 travels as uint16 and float16 as int16.
"""

import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from onepass.runtime.compat.numba import COMPILER
from onepass.runtime.cpu import emit

STRICT = {"error_model": "numpy", "fastmath": False}
_OPTIONS = {**STRICT, **COMPILER.helper_options}
inline, outline = numba.njit(forceinline=True, **_OPTIONS), numba.njit(**_OPTIONS)  # for kernels to call
# For a helper that returns a view, or a large one that a kernel calls once, which would otherwise be compiled twice.
expanded = numba.njit(inline="always", **_OPTIONS)
f32, i16, i32, u32 = np.float32, np.int16, np.int32, np.uint32

# Without F16C, LLVM turns a float16 cast into a call to a library that Numba does not link.
NATIVE_HALF = "+f16c" in COMPILER.cpu_features or platform.machine() in ("arm64", "aarch64")


def by_type(chooser: Callable[..., Any]) -> Any:
    """Make a jitted function from `chooser`, which gets the types of the arguments and returns the implementation."""

    def generic(*args: Any) -> Any:
        raise TypeError(f"{chooser.__name__} can only be called from a Numba kernel")

    overload(generic, jit_options={"forceinline": True, **_OPTIONS}, strict=False)(chooser)
    return generic


def _bitcast(targets: dict[Any, Any]) -> Any:
    @intrinsic
    def cast(_: Any, value: Any) -> Any:
        target = targets[value]
        return target(value), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(target))

    return cast


bits_of = _bitcast({types.float32: types.int32, types.float64: types.int64})
float_of = _bitcast({types.int32: types.float32, types.int64: types.float64})


@intrinsic
def keep_loops_short(_: Any) -> Any:
    """Stop LLVM from unrolling the loops of the calling function, which takes long and gains nothing on vectors."""
    return types.none(), lambda context, builder, *_: builder.function.attributes.add("optsize")


@intrinsic
def like(_: Any, value: Any, model: Any) -> Any:
    """`value` in the type of `model`. A bare literal would turn float32 arithmetic into float64."""
    return model(value, model), lambda context, builder, _, args: context.cast(builder, args[0], value, model)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c in the type of `a`, fused where the CPU can."""

    return a(a, a, a), lambda context, builder, _, args: emit.fused(builder, *args)


@intrinsic
def add_any_order(_: Any, total: Any, term: Any) -> Any:
    """An addition that may be reordered, which lets a sum use vector lanes while the rest of its loop stays strict."""
    return total(total, total), lambda context, builder, _, args: builder.fadd(*args, flags=["reassoc", "nsz"])


@intrinsic
def _from_half(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), generate


@intrinsic
def _to_half(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.int16(types.float32), generate


@inline
def round_to_small_float(magnitude: Any, mantissa: int, bias: int) -> Any:
    """The bits of a non-negative float32, rounded to nearest even, in a format with fewer bits. No overflow check."""
    bits, dropped = bits_of(magnitude), 23 - mantissa & 31  # the mask lets LLVM shift in 32-bit lanes
    normal = i32(i32(bits - ((127 - bias) << 23) + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped)
    # Adding a float whose ulp is the format's least subnormal leaves the rounded code in the low bits.
    anchor = i32((128 - bias + dropped) << 23)
    subnormal = i32(bits_of(magnitude + float_of(anchor)) - anchor)
    return subnormal if bits < i32((128 - bias) << 23) else normal


@inline
def _from_half_by_bits(bits: Any) -> Any:
    size = i32(bits & 0x7FFF)
    normal = float_of(i32((size << 13) + (0x38000000 if size < 0x7C00 else 0x70000000)))
    value = f32(size) * f32(2**-24) if size < 0x400 else normal
    return -value if bits < 0 else value


@inline
def _to_half_by_bits(value: Any) -> Any:
    size = min(round_to_small_float(abs(value), 10, 15), 0x7C00) if value == value else 0x7E00
    return np.int16(size | bits_of(value) >> 16 & 0x8000)


@inline
def _to_bfloat16(value: Any) -> Any:
    bits = u32(bits_of(value))
    rounded = u32(u32(bits + u32(0x7FFF) + u32(bits >> u32(16) & u32(1))) >> u32(16))
    return np.uint16(rounded if value == value else u32(0x7FC0))


@by_type
def widen(stored: Any) -> Any:
    """A stored float in its compute type."""
    if stored == types.uint16:
        return lambda stored: float_of(i32(u32(stored) << u32(16)))
    if stored == types.int16:
        return (lambda stored: _from_half(stored)) if NATIVE_HALF else (lambda stored: _from_half_by_bits(stored))
    return lambda stored: stored


@inline
def widen_run(source: Any, target: Any) -> None:
    """Fill `target` with the values that `source` stores. Unlike `rows.fetch`, it needs no padding."""
    for i in range(len(target)):
        target[i] = widen(source[i])


@by_type
def narrow(value: Any, into: Any) -> Any:
    """`value` rounded to nearest even, as array `into` stores it."""
    if into.dtype == types.uint16:
        return lambda value, into: _to_bfloat16(f32(value))
    if into.dtype == types.int16 and NATIVE_HALF:
        return lambda value, into: _to_half(f32(value))
    if into.dtype == types.int16:
        return lambda value, into: _to_half_by_bits(f32(value))
    return lambda value, into: value


@intrinsic
def row(_: Any, flat: Any, index: Any, stride: Any, width: Any) -> Any:
    """One row of a flat array that the kernel was given.

    Indexing it from 0 spares the test for negative indices, which stops vectorising.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        whole, view = context.make_array(flat)(context, builder, args[0]), context.make_array(flat)(context, builder)
        data = builder.gep(whole.data, [builder.mul(args[1], args[2])])
        step = whole.itemsize
        context.populate_array(view, data=data, shape=[args[3]], strides=[step], itemsize=step, meminfo=None)
        return view._getvalue()

    return flat(flat, types.intp, types.intp, types.intp), generate


@intrinsic
def copy(_: Any, source: Any, target: Any) -> Any:
    """Between rows of one type and length that do not overlap."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        given, made = (context.make_array(source)(context, builder, arg) for arg in args)
        cgutils.raw_memcpy(builder, made.data, given.data, given.nitems, given.itemsize)

    return types.none(source, source), generate


@inline
def round_up(count: int, unit: int) -> int:
    """`unit` is a power of two."""
    return count + unit - 1 & -unit


SEGMENT = 8192


@inline
def segment(item: int, N: int) -> tuple[int, int, int]:
    """Row, first column and width of work item `item`, where each row of N is cut into pieces of SEGMENT."""
    across = (N + SEGMENT - 1) // SEGMENT
    left = item % across * SEGMENT
    return item // across, left, min(SEGMENT, N - left)
