"""Decoding 4-bit codes two at a time, into the 16-bit pairs that NVIDIA's tensor cores take from registers.

Setting a float's bits and two fused multiply-adds give each weight its value, rounded once. NVFP4 can do with
one, since its scales have few enough exponents to take over the first. Its values then *shrink* by a power of two,
which leaves them exact, and `at_full_size` makes up for it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.quant.packed.gpu_math import MIDDLE, Groups, scale_value

_NVFP4_SHRINK = gl.constexpr(128.0)  # the least with which a scale of 448 stays finite, in either 16-bit type


class Factors(NamedTuple):
    """Of one group. Each is an int32 that holds a 16-bit float twice."""

    offset: gl.tensor  # takes away INT4's zero point
    scale: gl.tensor
    rest: gl.tensor  # what rounding took from a scale of another type


@gluon.constexpr_function
def results(dtype: gl.dtype, count: int) -> tuple[gl.dtype, ...]:
    """As inline assembly takes their types."""
    return (dtype,) * count


@gluon.constexpr_function
def _integer(size: int) -> gl.dtype:
    return getattr(gl, f"uint{8 * size}")


@triton.jit
def _several(values: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT neighbours as one integer. `index` counts in such runs."""
    return tl.load(
        values.to(tl.pointer_type(_integer(COUNT * values.dtype.element_ty.primitive_bitwidth // 8))) + index
    )


@triton.jit
def fetch_groups(groups: Groups, rows: tl.tensor, k: tl.tensor, RUN: tl.constexpr, PROBLEM: tl.constexpr) -> tl.tuple:
    """The scales and zero points of RUN columns from `k`, as they are stored. RUN divides both `k` and K."""
    COUNT: tl.constexpr = (RUN + PROBLEM.w_group - 1) // PROBLEM.w_group
    runs = groups.count // COUNT
    index = rows * runs + tl.minimum(k // (COUNT * PROBLEM.w_group), runs - 1)
    scales = _several(groups.scale, index, COUNT)
    return scales, scales if groups.zero_point is None else _several(groups.zero_point, index, COUNT)


@gluon.jit
def _twice(value: gl.tensor, BFLOAT: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if BFLOAT else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return gl.inline_asm_elementwise(text, "=r,f", [value], gl.int32, True, 1)


@gluon.constexpr_function
def _e2m1_factor(bfloat: bool) -> float:
    """Between an e2m1 value and the 16-bit float with the same fields, whose exponent has another bias."""
    return 2.0**126 if bfloat else 2.0**14


@gluon.constexpr_function
def _shrinks(name: str, rows: int) -> bool:
    """On an H100 it saves 3 to 5% with up to 128 rows of `a` in a tile, but costs 8% with 256."""
    return name == "nvfp4" and rows <= 128


@gluon.jit
def scale_of(
    fetched: gl.tuple, INDEX: gl.constexpr, groups: Groups, PROBLEM: gl.constexpr, NATIVE: gl.constexpr
) -> gl.tensor:
    """Of the group numbered INDEX among those fetched, in float32."""
    STORED: gl.constexpr = groups.scale.dtype.element_ty
    bits = (fetched[0] >> INDEX * STORED.primitive_bitwidth).to(_integer(STORED.primitive_bitwidth // 8))
    return scale_value(bits.to(STORED, bitcast=True), PROBLEM.w, NATIVE)


@gluon.jit
def factors_of(
    fetched: gl.tuple,
    INDEX: gl.constexpr,
    groups: Groups,
    DTYPE: gl.constexpr,
    PROBLEM: gl.constexpr,
    TILE: gl.constexpr,
) -> Factors:
    BFLOAT: gl.constexpr = DTYPE == gl.bfloat16
    exact = scale_of(fetched, INDEX, groups, PROBLEM, TILE.native_decode)
    if groups.scale.dtype.element_ty == DTYPE:
        scale = ((fetched[0] >> 16 * INDEX) & 0xFFFF).to(gl.int32) * 0x10001
    elif _shrinks(PROBLEM.w.name, TILE.rows):
        scale = _twice(exact * (_e2m1_factor(BFLOAT) / _NVFP4_SHRINK), BFLOAT)
    else:
        scale = _twice(exact, BFLOAT)
    zero = gl.full_like(scale, MIDDLE) if groups.zero_point is None else ((fetched[1] >> 8 * INDEX) & 255).to(gl.int32)
    offset = zero * 0x10001 + (-0x3CFF3D00 if BFLOAT else -0x1BFF1C00)  # -(128 + zero), or -(1024 + zero)
    return Factors(offset, scale, _twice(exact - exact.to(DTYPE).to(gl.float32), BFLOAT))


@gluon.constexpr_function
def _codes(integer: bool, bfloat: bool, high: bool, shrinks: bool) -> str:
    """Leaves the values of two codes in `t`. For the high halves of INT4's bytes in bfloat16, a quarter of them.

    Those that shrink are yet to be multiplied by `_e2m1_factor`.
    """
    fma, mask = f"fma.rn.{'bf16x2' if bfloat else 'f16x2'} t, t, u", "0x00F000F0" if high else "0x000F000F"
    if integer and bfloat and high:  # as a subnormal number, since the mantissa has only seven bits
        return f"and.b32 t, $2, {mask}; mov.b32 u, 0x7F007F00; {fma}, $3;"
    if integer:  # (128 + code) - (128 + zero), or the same with 1024, or with 64
        base, unit = ("0x43004300", "0x3F803F80") if bfloat else ("0x64006400", "0x2C002C00" if high else "0x3C003C00")
        return f"lop3.b32 t, $2, {mask}, {base}, 0xEA; mov.b32 u, {unit}; {fma}, $3;"
    # The sign and the other three bits go to their places, and the product corrects the exponent's bias.
    if bfloat:
        placed = f"mul.lo.u32 t, t, {0x1040 >> 4 * high}; and.b32 t, t, 0x81C081C0;"
    else:
        placed = f"shl.b32 u, t, {9 - 4 * high}; shl.b32 t, t, {12 - 4 * high}; lop3.b32 t, t, u, 0x8E008E00, 0xA8;"
    corrected = f"mov.b32 u, {'0x7E807E80' if bfloat else '0x74007400'}; {fma}, z;"
    return f"and.b32 t, $2, {mask}; {placed} {'' if shrinks else corrected}"


@gluon.constexpr_function
def _program(codes: str, bfloat: bool, two_terms: bool) -> str:
    fma = f"fma.rn.{'bf16x2' if bfloat else 'f16x2'}"
    steps = codes + f" {fma} z, t, $5, z;" * two_terms + f" {fma} t, t, $4, z;"
    return f"{{ .reg .b32 t, u, z; mov.b32 z, 0x80008000; {steps} mov.b32 {{$0, $1}}, t; }}"


@gluon.jit
def _fma(pair: gl.tensor, FACTOR: gl.constexpr, TERM: gl.constexpr, BFLOAT: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if BFLOAT else "fma.rn.f16x2 $0, $1, $2, $3;"
    factor, term = gl.full_like(pair, FACTOR, dtype=gl.float32), gl.full_like(pair, TERM, dtype=gl.float32)
    operands = [pair, _twice(factor, BFLOAT), _twice(term, BFLOAT)]
    return gl.inline_asm_elementwise(text, "=r,r,r,r", operands, gl.int32, True, 1)


@gluon.jit
def decode_pair(
    nibbles: gl.tensor,
    factors: Factors,
    groups: Groups,
    DTYPE: gl.constexpr,
    PROBLEM: gl.constexpr,
    TILE: gl.constexpr,
    HIGH: gl.constexpr = False,
) -> gl.tuple:
    """The values of the lowest four bits of each half of `nibbles`, or with HIGH of the next four."""
    BFLOAT: gl.constexpr = DTYPE == gl.bfloat16
    TWO_TERMS: gl.constexpr = PROBLEM.w.integer and groups.scale.dtype.element_ty != DTYPE
    codes: gl.constexpr = _codes(PROBLEM.w.integer, BFLOAT, HIGH, _shrinks(PROBLEM.w.name, TILE.rows))
    text: gl.constexpr = _program(codes, BFLOAT, TWO_TERMS)
    offset, scale, rest = factors
    if HIGH and PROBLEM.w.integer and BFLOAT:  # -zero / 4, and four times the scale
        offset, scale, rest = _fma(offset, 0.25, 32.0, True), _fma(scale, 4.0, 0.0, True), _fma(rest, 4.0, 0.0, True)
    elif HIGH and PROBLEM.w.integer:  # -(64 + zero)
        offset = _fma(offset, 1.0, 960.0, False)
    operands = [nibbles, offset if PROBLEM.w.integer else scale, scale, rest if TWO_TERMS else scale]
    return gl.inline_asm_elementwise(text, "=h,=h,r,r,r,r", operands, results(DTYPE, 2), True, 1)


@gluon.jit
def at_full_size(acc: gl.tensor, PROBLEM: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """The true sums, from those of the products with `decode_pair`'s values."""
    return acc * _NVFP4_SHRINK if _shrinks(PROBLEM.w.name, TILE.rows) else acc
