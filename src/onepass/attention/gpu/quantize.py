"""The two launches that make attention's codes. Each input is read once."""

import triton
import triton.language as tl

from onepass.attention import constants
from onepass.attention.gpu import codes
from onepass.attention.gpu.codes import BLOCK, GROUPS, LEAST, RECORD, VALUE_SCALE, Strides
from onepass.quant.gpu_math import largest_magnitude
from onepass.runtime.gpu.math import BIAS_BITS, begin, max_nan, reciprocal

_SAMPLE, _LEAST_CHANNEL = tl.constexpr(constants.SAMPLE), tl.constexpr(constants.LEAST_CHANNEL)


@triton.jit
def _rotated(rows: tl.tensor, strides: Strides, live: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    half = tl.arange(0, FORM.width // 2)
    low = codes.read(rows, strides, live, half, FORM.channels)
    high = codes.read(rows, strides, live, half + FORM.width // 2, FORM.channels)
    return codes.rotated(low, high, codes.hadamard(FORM.width // 2, low.dtype))


@triton.jit
def _write_sample(
    x: tl.tensor,
    strides: Strides,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    channels: tl.tensor,
    head: tl.tensor,
    span: tl.tuple,
    KEYS: tl.constexpr,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The rotated mean of a head's keys, or the sizes of its values' channels."""
    first, last = span
    cols = tl.arange(0, FORM.width)
    sums, counts = tl.zeros((ROWS, FORM.width), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, _SAMPLE, ROWS):
        keys = codes.evenly(start + tl.arange(0, ROWS), first, last, _SAMPLE)
        shown = codes.is_shown(mask, mask_strides, head // FORM.key_heads, keys, last + 1)
        rows = codes.rows_of(x, strides, head, keys, FORM.key_heads)
        if KEYS:
            sums += codes.finite(_rotated(rows, strides, shown, FORM)) * (1 / _SAMPLE)
        else:
            sums += tl.abs(codes.finite(codes.read(rows, strides, shown, cols, FORM.channels))) * (1 / _SAMPLE)
        counts += shown.to(tl.float32)
    mean = tl.sum(sums, 0) * (_SAMPLE / tl.maximum(tl.sum(counts, 0), 1.0))
    if not KEYS:
        largest = tl.max(mean, 0)
        mean = tl.where(largest > LEAST, tl.maximum(mean / tl.maximum(largest, LEAST), _LEAST_CHANNEL), 1.0)
    tl.store(channels + (head.to(tl.int64) * 2 + (0 if KEYS else 1)) * FORM.width + cols, mean)


@triton.jit(do_not_specialize=["L", "S", "key_heads"])
def attention_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    q_codes: tl.tensor,
    q_scales: tl.tensor,
    channels: tl.tensor,
    ranges: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    mask_strides: tl.tuple,
    L: tl.tensor,
    S: tl.tensor,
    key_heads: tl.tensor,
    factor: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The first programs each sample a head of values, and the next a head of keys. The rest quantise ROWS queries.

    `channels` gets two rows for each key head, and `ranges` the first and last key that the mask shows.
    """
    begin()
    program = tl.program_id(0)
    if program < 2 * key_heads:
        head = program % key_heads
        span = codes.shown_range(mask, mask_strides, head // FORM.key_heads, S * 0, S)
        if program < key_heads:
            _write_sample(v, v_strides, mask, mask_strides, channels, head, span, False, FORM, ROWS)
            if mask is not None:
                tl.store(ranges + 2 * head + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, *span))
        elif k is not None:
            _write_sample(k, k_strides, mask, mask_strides, channels, head, span, True, FORM, ROWS)
    elif q is not None:
        tile, tiles = program - 2 * key_heads, tl.cdiv(L, ROWS)
        tokens = tile % tiles * ROWS + tl.arange(0, ROWS)
        x = _rotated(codes.rows_of(q, q_strides, tile // tiles, tokens, FORM.heads), q_strides, tokens < L, FORM)
        codes.write_queries(x, q_codes, q_scales, (tile // tiles).to(tl.int64) * L + tokens, tokens < L, factor)


@triton.jit
def _channel_row(channels: tl.tensor) -> tl.tensor:
    """Where a channel lies in a block of values: so that a thread's accumulators are 8 neighbouring channels."""
    return (channels & ~30) | (channels & 6) << 2 | (channels & 24) >> 2


@triton.jit
def _write_values(
    values: tl.tensor, sizes: tl.tensor, v_codes: tl.tensor, v_starts: tl.tensor, record: tl.tensor, STEP: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = values.shape[1]
    inverse, places = reciprocal(sizes), _channel_row(tl.arange(0, WIDTH))[None, :]
    amax = tl.reduce(largest_magnitude(values, 0) * inverse, 0, max_nan)
    scale = codes.scale_for(amax, 448 if v_starts is None else 127)
    factors = (inverse * reciprocal(scale))[None, :]
    if v_starts is None:
        scaled = values * factors
        error = tl.sum(scaled.to(tl.float8e4nv).to(tl.float32) - scaled, 0) * (1 / BLOCK)
        coded = (scaled - error[None, :]).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        coded = codes.integers(values, factors)
        sums = tl.sum(tl.reshape(coded.to(tl.int32), (BLOCK // STEP, STEP, WIDTH)), 1)
        tl.store(v_starts + tl.arange(0, BLOCK // STEP)[:, None] * WIDTH + places, sums * 128 + BIAS_BITS)
    tl.store(v_codes + places * BLOCK + tl.arange(0, BLOCK)[:, None], coded)
    tl.store(record + VALUE_SCALE, tl.log2(scale))


@triton.jit(do_not_specialize=["S"])
def attention_keys(
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    channels: tl.tensor,
    k_codes: tl.tensor,
    v_codes: tl.tensor,
    v_starts: tl.tensor,
    records: tl.tensor,
    k_strides: Strides,
    v_strides: Strides,
    mask_strides: tl.tuple,
    S: tl.tensor,
    FORM: tl.constexpr,
    RENAMED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program quantises one block, of values or, if there are any, of keys. What is hidden becomes zeros.

    A block of values is stored transposed. If RENAMED, its keys are in the order in which NVIDIA's tensor cores take
    the weights from the accumulators of the scores, with no exchange between threads. For each STEP of keys,
    `v_starts` gets what the accumulator of INT8 values starts at, with the bias.
    """
    begin()
    WIDTH: tl.constexpr = FORM.width
    KINDS: tl.constexpr = 1 if k is None else 2
    block, blocks, cols = tl.program_id(0) // KINDS, tl.cdiv(S, BLOCK), tl.arange(0, WIDTH)
    head, start, offset = block // blocks, block % blocks * BLOCK, block.to(tl.int64) * (BLOCK * WIDTH)
    channels += head.to(tl.int64) * (2 * WIDTH) + cols
    record = records + block.to(tl.int64) * RECORD
    if tl.program_id(0) % KINDS == 0:
        places = tl.arange(0, BLOCK)
        keys = start + ((places & ~14) | (places & 2) << 2 | (places & 12) >> 1 if RENAMED else places)
        seen = codes.is_shown(mask, mask_strides, head // FORM.key_heads, keys, S)
        values = codes.read(
            codes.rows_of(v, v_strides, head, keys, FORM.key_heads), v_strides, seen, cols, FORM.channels
        )
        starts = None if v_starts is None else v_starts + offset // STEP
        _write_values(values.to(tl.float32), tl.load(channels + WIDTH), v_codes + offset, starts, record, STEP)
    elif k is not None:
        groups = tl.arange(0, GROUPS)
        tokens = start + codes.group_keys(groups)
        shown = codes.is_shown(mask, mask_strides, head // FORM.key_heads, tokens, S)
        x = _rotated(codes.rows_of(k, k_strides, head, tokens, FORM.key_heads), k_strides, shown, FORM)
        codes.write_keys(x - tl.load(channels)[None, :], k_codes + offset, record, groups, shown, tokens >= 0)
