"""From a block's scores to the codes of its weights. Tensors are grouped, as `layouts.py` says."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.attention.constants import TOP_FP8_WEIGHT, TOP_INT8_WEIGHT
from onepass.attention.gpu.hopper.layouts import ROWS, as_operand, by_group, places, spread
from onepass.runtime.gpu.math import max_nan

# log2 of a block's largest weight. INT8 weights are made as float16 subnormals, whose low byte is then their code.
_TOP_FP8, _TOP_INT8 = gl.constexpr(math.log2(TOP_FP8_WEIGHT)), gl.constexpr(math.log2(TOP_INT8_WEIGHT) - 24)


class Scores(NamedTuple):
    """`raw * scale` is log2 of a weight. `best` is the largest `raw` of each group."""

    raw: gl.tensor
    scale: gl.tensor
    best: gl.tensor


@gluon.jit
def regular(products: gl.tensor, scale: gl.tensor) -> Scores:
    """Integers have a maximum of three operands, which floats lack."""
    return Scores(products, scale, by_group(gl.max(products, 2)).to(gl.float32))


@gluon.jit
def irregular(products: gl.tensor, q_scale: gl.tensor, key_scales: gl.tensor, lead: gl.tensor) -> Scores:
    """Under a causal mask, the first query is `lead` tokens after the block's first key; otherwise that is None."""
    group, column = places(products)
    scales = gl.load(key_scales + group + column)[None, :, :]
    hidden = scales < 0
    if lead is not None:
        rows = lead + gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, products.type.layout)))
        hidden |= column[None, :, :] > rows[:, None][:, :, None] - group[None, :, :]
    # Exact in any rounding mode. In the usual one, it would be done before the branch, in twice the registers.
    floats = gl.inline_asm_elementwise("cvt.rz.f32.s32 $0, $1;", "=f,r", [products], gl.float32, True, 1)
    raw = gl.where(hidden, -float("inf"), floats * scales)
    return Scores(raw, q_scale, by_group(gl.reduce(raw, 2, max_nan)))


@gluon.jit
def group_tops(scores: Scores) -> gl.tensor:
    """Rounded up, as `offset_for` is rounded down, so that no weight exceeds the largest code."""
    return gl.inline_asm_elementwise(
        "mul.rp.f32 $0, $1, $2;", "=f,f,f", [scores.best, scores.scale], gl.float32, True, 1
    )


@gluon.jit
def offset_for(unit: gl.tensor, FP8: gl.constexpr) -> gl.tensor:
    top = gl.full_like(unit, _TOP_FP8 if FP8 else _TOP_INT8)
    return gl.inline_asm_elementwise("sub.rm.f32 $0, $1, $2;", "=f,f,f", [top, unit], gl.float32, True, 1)


@gluon.jit
def exponentials(raw: gl.tensor, scale: gl.tensor, offset: gl.tensor) -> gl.tensor:
    return gl.exp2(gl.fma(raw.to(gl.float32), spread(scale, raw), spread(offset, raw)))


@gluon.jit
def encoded(weights: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """The left operand of the product with the values, and each group's sum of weights."""
    operand = as_operand(weights, FORM.width)
    if FORM.fp8:
        codes = gl.inline_asm_elementwise(
            "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
            " mov.b32 $0, {a, b}; }",
            "=r,f,f,f,f",
            [operand],
            gl.int8,
            True,
            4,
        )
        return codes.to(gl.float8e4nv, bitcast=True), by_group(gl.sum(weights, 2))
    else:
        codes, sums = gl.inline_asm_elementwise(
            "{ .reg .b32 a, b; cvt.rn.f16x2.f32 a, $7, $5; cvt.rn.f16x2.f32 b, $8, $6; mad.lo.s32 a, b, 256, a;"
            " xor.b32 $0, a, 0x80808080; dp4a.u32.u32 $1, a, 0x01010101, 0;"
            " mov.b32 $2, 0; mov.b32 $3, 0; mov.b32 $4, 0; }",
            "=r,=r,=r,=r,=r,f,f,f,f",
            [operand],
            (gl.int8, gl.int32),
            True,
            4,
        )
        return codes, by_group(gl.sum(gl.sum(gl.reshape(sums, (ROWS, 8, 4, 4)), 3), 1)).to(gl.float32)
