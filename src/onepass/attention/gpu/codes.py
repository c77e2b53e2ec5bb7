"""Reading rows of q, k and v, and making their codes, as `constants.py` defines them."""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.attention import constants
from onepass.quant.gpu_math import largest_magnitude
from onepass.runtime.gpu.math import BIAS, max_nan, reciprocal

BLOCK, GROUPS, RECORD = (tl.constexpr(each) for each in (constants.BLOCK, constants.GROUPS, constants.RECORD))
IRREGULAR, VALUE_SCALE = tl.constexpr(constants.IRREGULAR), tl.constexpr(constants.VALUE_SCALE)
KEY_SCALES, LEAST = tl.constexpr(constants.KEY_SCALES), tl.constexpr(constants.LEAST)
_STANDS_OUT, _SIGNS = tl.constexpr(constants.STANDS_OUT), tl.constexpr(constants.SIGNS)


class Strides(NamedTuple):
    batch: int
    head: int
    token: int
    channel: int


@triton.jit
def rows_of(x: tl.tensor, strides: Strides, head: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Where some rows of one head start. Heads are counted through the whole batch."""
    x += (head // HEADS).to(tl.int64) * strides.batch + (head % HEADS).to(tl.int64) * strides.head
    return x + tokens.to(tl.int64) * strides.token


@triton.jit
def read(rows: tl.tensor, strides: Strides, live: tl.tensor, channels: tl.tensor, D: tl.constexpr) -> tl.tensor:
    at = rows[:, None] + channels.to(tl.int64)[None, :] * strides.channel
    return tl.load(at, live[:, None] & (channels < D)[None, :], 0.0)


@triton.jit
def is_shown(mask: tl.tensor, strides: tl.tuple, batch: tl.tensor, keys: tl.tensor, S: tl.tensor) -> tl.tensor:
    if mask is None:
        return keys < S
    else:
        batch_stride, key_stride = strides
        return tl.load(mask + batch.to(tl.int64) * batch_stride + keys.to(tl.int64) * key_stride, keys < S, 0) != 0


@triton.jit
def shown_range(mask: tl.tensor, strides: tl.tuple, batch: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """The first key from `start` to `stop` that the mask shows, and the last. Both are `start` if it shows none."""
    if mask is None:
        return start, stop - 1
    else:
        first, last = tl.full((1024,), 2**31 - 1, tl.int32), tl.zeros((1024,), tl.int32) + start
        for left in range(start, stop, 1024):
            keys = left + tl.arange(0, 1024)
            shown = is_shown(mask, strides, batch, keys, stop)
            first, last = tl.where(shown, tl.minimum(first, keys), first), tl.where(shown, keys, last)
        return tl.minimum(tl.min(first, 0), tl.max(last, 0)), tl.max(last, 0)


@triton.jit
def evenly(places: tl.tensor, first: tl.tensor, last: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return first + (places.to(tl.int64) * (last + 1 - first) // COUNT).to(tl.int32)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x.to(tl.float32)) < float("inf"), x.to(tl.float32), 0.0)


@triton.jit
def hadamard(HALF: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    ONE: tl.constexpr = 0x3F80 if DTYPE == tl.bfloat16 else 0x3C00
    half = tl.arange(0, HALF)
    shared = half[:, None] & half[None, :]
    parity = 0x6996 >> ((shared ^ (shared >> 4)) & 15)  # bit n of 0x6996 is n's parity
    negative = parity ^ (tl.full((HALF, 1), _SIGNS, tl.int32) >> half[:, None] % 31)
    return (negative << 15 | ONE).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def rotated(low: tl.tensor, high: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """Rows in float32, longer by the square root of their width. Their two halves share one small matrix."""
    low, high = tl.dot(low, matrix), tl.dot(high, matrix)
    return tl.reshape(tl.join(low + high, low - high), (low.shape[0], 2 * low.shape[1]))


@triton.jit
def scale_for(amax: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.where(amax < float("inf"), tl.maximum(amax, LEAST) * (1 / LARGEST), float("nan"))


@triton.jit
def integers(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.fma(x, factor, BIAS).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def write_queries(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, at: tl.tensor, live: tl.tensor, factor: tl.tensor
) -> None:
    """`factor` turns a product of rotated rows into log2 of a weight. Its sign goes into the codes."""
    scale, cols = scale_for(largest_magnitude(x, 1), 127), tl.arange(0, x.shape[1])
    inverse = reciprocal(tl.where(factor < 0, -scale, scale))
    tl.store(codes + at[:, None] * x.shape[1] + cols[None, :], integers(x, inverse[:, None]), live[:, None])
    tl.store(scales + at, max_nan(scale * tl.abs(factor), 2.0**-120), live)


@triton.jit
def group_keys(groups: tl.tensor) -> tl.tensor:
    """The keys of some groups of a block, one group after another."""
    members = tl.arange(0, BLOCK // GROUPS)[None, :]
    keys = members // 2 * (2 * GROUPS) + groups[:, None] * 2 + members % 2
    return tl.reshape(keys, (groups.shape[0] * (BLOCK // GROUPS),))


@triton.jit
def write_keys(
    x: tl.tensor, codes: tl.tensor, record: tl.tensor, groups: tl.tensor, shown: tl.tensor, live: tl.tensor
) -> None:
    """The rows of `group_keys`, less their mean. Those that are not `live` are another program's to write."""
    keys, cols = group_keys(groups), tl.arange(0, x.shape[1])
    amax = tl.reshape(tl.where(shown, largest_magnitude(x, 1), float("nan")), (groups.shape[0], BLOCK // GROUPS))
    shared = tl.reduce(amax, 1, max_nan)
    regular = (shared < float("inf")) & (shared <= tl.sum(amax * (_STANDS_OUT * GROUPS / BLOCK), 1))
    scales = scale_for(tl.reshape(tl.where(regular[:, None], shared[:, None], amax), (x.shape[0],)), 127)
    factors = tl.where(shown, reciprocal(scales), 0.0)
    tl.store(codes + keys[:, None] * x.shape[1] + cols[None, :], integers(x, factors[:, None]), live[:, None])
    tl.store(record + KEY_SCALES + keys, tl.where(shown, scales, -1.0), live)
    tl.store((record + IRREGULAR).to(tl.pointer_type(tl.int8)) + groups, (~regular).to(tl.int8))
