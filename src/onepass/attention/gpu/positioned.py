"""The kernel that normalises q or k, gives them their rotary positions, and writes their codes, in one pass.

A program takes 32 tokens through many heads, so that it reads their angles once. For keys those are one group of a
block. Their mean is that of 32 keys of the longest segment, for which the kernel is launched first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.attention.gpu import codes
from onepass.attention.gpu.codes import BLOCK, GROUPS, RECORD, Strides
from onepass.runtime.gpu.math import begin

TOKENS = tl.constexpr(BLOCK.value // GROUPS.value)


class _Halves(NamedTuple):
    low: tl.tensor
    high: tl.tensor


@triton.jit
def _halves(rows: tl.tensor, step: tl.tensor, live: tl.tensor, HALF: tl.constexpr) -> _Halves:
    at = rows[:, None] + tl.arange(0, HALF)[None, :] * step
    return _Halves(tl.load(at, live[:, None], 0.0), tl.load(at + HALF * step, live[:, None], 0.0))


@triton.jit
def _squares(x: _Halves) -> tl.tensor:
    low, high = x.low.to(tl.float32), x.high.to(tl.float32)
    return tl.fma(low, low, high * high)


@triton.jit
def _turned(x: tl.tensor) -> tl.tensor:
    """Each pair of neighbours, by a right angle."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(-odd, even), x.shape)


@triton.jit
def _positioned(low: tl.tensor, high: tl.tensor, cos: _Halves, sin: _Halves, INTERLEAVED: tl.constexpr) -> _Halves:
    if INTERLEAVED:
        return _Halves(tl.fma(low, cos.low, _turned(low) * sin.low), tl.fma(high, cos.high, _turned(high) * sin.high))
    else:
        return _Halves(tl.fma(low, cos.low, -high * sin.low), tl.fma(high, cos.high, low * sin.high))


@triton.jit(do_not_specialize=["start", "stop", "total", "tiles"])
def attention_positioned(
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    mask: tl.tensor,
    channels: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    strides: Strides,
    mask_strides: tl.tuple,
    angle_stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    total: tl.tensor,
    tiles: tl.tensor,
    eps: tl.tensor,
    factor: tl.tensor,
    TASK: tl.constexpr,
    NORM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """`x` has the tokens from `start` to `stop` of `total`. `scales` are those of queries, or the blocks' records.

    NORM is None, "head" or "token". A program takes EACH heads.
    """
    begin()
    HALF: tl.constexpr = WIDTH // 2
    part, tile = tl.program_id(0) % (HEADS // EACH), tl.program_id(0) // (HEADS // EACH)
    batch, tile, half = tile // tiles, tile % tiles, tl.arange(0, HALF)
    block, group = start // BLOCK + tile // GROUPS, tile % GROUPS + tl.arange(0, 1)
    if TASK == "queries":
        tokens = start + tile * TOKENS + tl.arange(0, TOKENS)
    elif TASK == "keys":
        tokens = block * BLOCK + codes.group_keys(group)
    else:
        first, last = codes.shown_range(mask, mask_strides, batch, start, stop)
        tokens = codes.evenly(tl.arange(0, TOKENS), first, last, TOKENS)
    shown = (tokens >= start) & codes.is_shown(mask, mask_strides, batch, tokens, stop)
    rows = codes.rows_of(x, strides, batch * HEADS, tokens - start, HEADS)
    if NORM == "token":
        squares = tl.zeros((TOKENS, HALF), tl.float32)
        for head in tl.range(HEADS, loop_unroll_factor=4):
            squares += _squares(_halves(rows + tl.cast(head, tl.int64) * strides.head, strides.channel, shown, HALF))
        inverse = tl.rsqrt(tl.sum(squares, 1) * (1 / (HEADS * WIDTH)) + eps)
    angles = batch.to(tl.int64) * angle_stride + (tokens - start).to(tl.int64) * WIDTH
    cosines, sines = _halves(cos + angles, 1, shown, HALF), _halves(sin + angles, 1, shown, HALF)
    matrix = codes.hadamard(HALF, DTYPE)
    following = _halves(rows + (part * EACH).to(tl.int64) * strides.head, strides.channel, shown, HALF)
    for turn in range(EACH):
        own, current = part * EACH + turn, _Halves(following.low, following.high)
        following = _halves(
            rows + (own + 1).to(tl.int64) * strides.head, strides.channel, shown & (turn + 1 < EACH), HALF
        )
        low, high = current.low.to(tl.float32), current.high.to(tl.float32)
        if NORM == "head":
            inverse = tl.rsqrt(tl.sum(_squares(current), 1) * (1 / WIDTH) + eps)
        if NORM is not None:
            low, high = low * tl.where(shown, inverse, 0.0)[:, None], high * tl.where(shown, inverse, 0.0)[:, None]
        if weight is not None:
            gains = weight + (own * WIDTH if NORM == "token" else 0) + half
            low, high = (
                low * tl.load(gains).to(tl.float32)[None, :],
                high * tl.load(gains + HALF).to(tl.float32)[None, :],
            )
        low, high = _positioned(low, high, cosines, sines, INTERLEAVED)
        y, number = codes.rotated(low.to(DTYPE), high.to(DTYPE), matrix), (batch * HEADS + own).to(tl.int64)
        if TASK == "queries":
            codes.write_queries(y, out, scales, number * total + tokens, shown, factor)
        elif TASK == "keys":
            at, mine = number * tl.cdiv(total, BLOCK) + block, (tokens >= start) & ((tokens < stop) | (stop == total))
            y -= tl.load(channels + number * (2 * WIDTH) + tl.arange(0, WIDTH))[None, :]
            codes.write_keys(y, out + at * (BLOCK * WIDTH), scales + at * RECORD, group, shown, mine)
        else:
            mean = tl.sum(codes.finite(y), 0) / tl.maximum(tl.sum(shown.to(tl.float32), 0), 1.0)
            tl.store(channels + number * (2 * WIDTH) + tl.arange(0, WIDTH), mean)
