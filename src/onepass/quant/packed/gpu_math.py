"""Decoding the packed formats as Triton functions, for any kernel to call. Scales of one byte travel as uint8."""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.quant.gpu_math import decode
from onepass.quant.packed import arguments

MIDDLE = tl.constexpr(arguments.MIDDLE)


class Groups(NamedTuple):
    """What belongs to each group of codes, in dense rows of `count`."""

    scale: tl.tensor
    zero_point: tl.tensor
    count: tl.tensor


@triton.jit
def scale_value(stored: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    if FORMAT.integer:
        return stored.to(tl.float32)
    elif FORMAT.name == "nvfp4":
        return decode(stored, FORMAT, NATIVE).to(tl.float32)  # as e4m3
    else:  # the least is a subnormal number, and the greatest NaN
        bits = stored.to(tl.int32)
        return (bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _shifted(words: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Each word once for every STEP of its codes, with that code lowest, in new last dimensions of 2."""
    if STEP == 8:
        return words
    else:
        return tl.join(_shifted(words, 2 * STEP), _shifted(words >> 4 * STEP, 2 * STEP))


@triton.jit
def read_values(
    codes: tl.tensor,
    row_bytes: tl.tensor,
    groups: Groups,
    rows: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """WIDTH values of each of `rows` from column `k`, in float32 and with no global scale. Past the end, any number.

    `codes` must be on a 4-byte boundary.
    """
    RUN: tl.constexpr = WIDTH if WIDTH < GROUP else GROUP
    SHAPE: tl.constexpr = (rows.shape[0], WIDTH // RUN, RUN)
    rows = rows.to(tl.int64)[:, None]
    group = rows * groups.count + tl.minimum(k // GROUP + tl.arange(0, WIDTH // RUN), groups.count - 1)[None, :]
    if FORMAT.bits == 8:
        at = k // WIDTH * WIDTH + tl.arange(0, WIDTH)[None, :]
        stored = tl.load(codes + rows * row_bytes + at, at < row_bytes, 0)
        values = tl.reshape(decode(stored, FORMAT, NATIVE), SHAPE).to(tl.float32)
    else:
        at, row_words = k // WIDTH * (WIDTH // 8) + tl.arange(0, WIDTH // 8)[None, :], row_bytes // 4
        words = tl.load(codes.to(tl.pointer_type(tl.int32)) + rows * row_words + at, at < row_words, 0)
        nibbles = tl.reshape(_shifted(words, 1), SHAPE) & 15
        if FORMAT.integer:  # by the bits of 2**23 + code, since a conversion is slow
            zero = MIDDLE if groups.zero_point is None else tl.load(groups.zero_point + group)[:, :, None]
            values = (nibbles | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)
        else:  # the fields go where a float32 has them, and the product corrects the exponent's bias
            values = (nibbles * 0x10400000 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
    values *= scale_value(tl.load(groups.scale + group), FORMAT, NATIVE)[:, :, None]
    return tl.reshape(values, (rows.shape[0], WIDTH))
