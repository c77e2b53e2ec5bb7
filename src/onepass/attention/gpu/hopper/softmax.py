"""From a block's scores to the codes of its weights. Tensors are grouped, as `layouts.py` says."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.attention.constants import TOP_FP8_CODE, TOP_FP8_WEIGHT, TOP_INT8_WEIGHT
from onepass.attention.gpu.hopper.layouts import ROWS, as_operand, by_group, places, spread
from onepass.runtime.gpu.math import BIAS, BIAS_BITS, max_nan, reciprocal

# log2 of a block's largest weight. INT8 weights are made as float16 subnormals, whose low byte is then their code.
_TOP_FP8, _TOP_INT8 = gl.constexpr(math.log2(TOP_FP8_WEIGHT)), gl.constexpr(math.log2(TOP_INT8_WEIGHT) - 24)
_TOP_CODE = gl.constexpr(TOP_FP8_CODE)

# From four registers to one of four codes.
_TOP_BYTES = gl.constexpr(
    "{ .reg .b32 a, b; prmt.b32 a, $1, $2, 0x73; prmt.b32 b, $3, $4, 0x73; prmt.b32 $0, a, b, 0x5410; }"
)
_TO_FP8 = gl.constexpr(
    "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
    " mov.b32 $0, {a, b}; }"
)
_TO_INT8 = gl.constexpr(
    "{ .reg .b32 a, b; cvt.rn.f16x2.f32 a, $3, $1; cvt.rn.f16x2.f32 b, $4, $2; mad.lo.s32 a, b, 256, a;"
    " xor.b32 $0, a, 0x80808080; }"
)


class Scores(NamedTuple):
    """`raw * scale` is log2 of a weight. `best` is the largest `raw` of each group."""

    raw: gl.tensor
    scale: gl.tensor
    best: gl.tensor


@gluon.jit
def regular(products: gl.tensor, scale: gl.tensor) -> Scores:
    """Integers have a maximum of three operands, which floats lack."""
    return Scores(products, scale, by_group(gl.max(products, 2)))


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
    """Rounded up, as the exponentials' offset is rounded down, so that no weight exceeds the largest code."""
    operands = [scores.best.to(gl.float32), scores.scale]
    return gl.inline_asm_elementwise("mul.rp.f32 $0, $1, $2;", "=f,f,f", operands, gl.float32, True, 1)


@gluon.jit
def _packed(words: gl.tensor, PTX: gl.constexpr, FORM: gl.constexpr) -> gl.tuple:
    codes = gl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [as_operand(words, FORM.width)], gl.int8, True, 4)
    return codes.to(gl.float8e4nv if FORM.fp8 else gl.int8, bitcast=True), words.to(gl.float32, bitcast=True)


@gluon.jit
def _by_exponential(scores: Scores, unit: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    top, raw = gl.full_like(unit, _TOP_FP8 if FORM.fp8 else _TOP_INT8), scores.raw
    offset = gl.inline_asm_elementwise("sub.rm.f32 $0, $1, $2;", "=f,f,f", [top, unit], gl.float32, True, 1)
    weights = gl.exp2(gl.fma(raw.to(gl.float32), spread(scores.scale, raw), spread(offset, raw)))
    return _packed(weights.to(gl.int32, bitcast=True), _TO_FP8 if FORM.fp8 else _TO_INT8, FORM)


@gluon.jit
def _by_logarithm(scores: Scores, below: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """An FP8 code is nearly 8 times log2 of its value, so it is a linear function of the score, with no exponential.

    It is worked out in the top byte of an integer. `below` is how far each group's best lies under the unit.
    """
    biased = gl.fma(gl.minimum(gl.maximum(scores.scale, 2.0**-27), 2.0**-5), 2.0**27, BIAS)
    best_word = gl.maximum(gl.fma(below, -(2.0**27), (_TOP_CODE + 0.5) * 2.0**24), 0.0)
    shift = (best_word * reciprocal(biased - BIAS)).to(gl.int32) - scores.best
    slope, raw = biased.to(gl.int32, bitcast=True) - BIAS_BITS, scores.raw
    # One instruction, unless LLVM takes the sum apart.
    above = gl.inline_asm_elementwise(
        "add.s32 $0, $1, $2; max.s32 $0, $0, 0;", "=r,r,r", [raw, spread(shift, raw)], gl.int32, True, 1
    )
    return _packed(above * spread(slope, raw), _TOP_BYTES, FORM)


@gluon.jit
def weights_of(scores: Scores, tops: gl.tensor, unit: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """Their codes, as the left operand of the product with the values; and the scores' registers, now spent."""
    if FORM.fp8 and scores.raw.dtype == gl.int32:
        return _by_logarithm(scores, unit - tops, FORM)
    else:
        return _by_exponential(scores, unit, FORM)


@gluon.jit
def integer_total(codes: gl.tensor) -> gl.tensor:
    """Each query's sum of INT8 weights. The tensor cores would be slower at it, for want of registers."""
    sums = gl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $4, 0x01010101, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;",
        "=r,=r,=r,=r,r",
        [codes],
        gl.int32,
        True,
        4,
    )
    groups = by_group(gl.sum(gl.sum(gl.reshape(sums, (ROWS, 8, 4, 4)), 3), 1))
    return (gl.sum(groups, 1) + 128 * codes.shape[1]).to(gl.float32)[:, None]
