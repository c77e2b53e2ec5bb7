"""The kernel of 8-bit attention for any GPU, in INT8 throughout. `sums.py` describes its running sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.attention.gpu.codes import BLOCK, KEY_SCALES, RECORD, VALUE_SCALE
from onepass.attention.gpu.schedule import Sizes, result_rows, work_of
from onepass.attention.gpu.sums import NO_VALUES, NOTHING, Sums, final_factor, next_unit, next_value_unit, rounded_up
from onepass.runtime.gpu.math import BIAS, BIAS_BITS, begin, max_nan


class _Head(NamedTuple):
    """A tile of queries, and where the blocks of its keys and values start."""

    queries: tl.tensor
    q_scale: tl.tensor
    rows: tl.tensor
    k: tl.tensor
    v: tl.tensor
    v_starts: tl.tensor
    records: tl.tensor


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, BIASED: tl.constexpr) -> tl.tensor:
    """In float32."""
    if BIASED:
        start = tl.full((a.shape[0], b.shape[1]), BIAS_BITS, tl.int32)
        return tl.dot(a, b, start, out_dtype=tl.int32).to(tl.float32, bitcast=True) - BIAS
    else:
        return tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)


@triton.jit
def _step(sums: Sums, head: _Head, step: tl.tensor, EDGE: tl.constexpr, FORM: tl.constexpr, TILE: tl.constexpr) -> Sums:
    """Before the EDGE, no key is past the end or in a query's future."""
    WIDTH: tl.constexpr = FORM.width
    KEYS: tl.constexpr = TILE.keys
    first = tl.cast(step, tl.int32) * KEYS
    block, left = first // BLOCK, tl.multiple_of(first & (BLOCK - 1), KEYS)
    cols, keys = tl.arange(0, WIDTH), tl.arange(0, KEYS)
    record, start = head.records + block * RECORD, tl.cast(block, tl.int64) * (BLOCK * WIDTH)
    key_codes = tl.load(head.k + (start + left * WIDTH) + (keys[None, :] * WIDTH + cols[:, None]))
    value_codes = tl.load(head.v + (start + left) + (cols[None, :] * BLOCK + keys[:, None]))
    key_scales = tl.load(record + KEY_SCALES + left + keys)[None, :]
    scores = _product(head.queries, key_codes, TILE.biased) * key_scales
    if EDGE or FORM.masked:
        hidden = key_scales < 0
        if EDGE and FORM.causal:
            hidden |= first + keys[None, :] > head.rows[:, None]
        scores = tl.where(hidden, -float("inf"), scores)
    unit = next_unit(sums, rounded_up(tl.reduce(scores, 1, max_nan) * head.q_scale))
    value_unit, value_top = next_value_unit(sums, tl.load(record + VALUE_SCALE))
    logits = tl.fma(scores, head.q_scale[:, None], -unit[:, None])
    codes = tl.fma(tl.exp2(logits), 255.0, BIAS - 128).to(tl.int32, bitcast=True)
    ratio = tl.exp2(sums.unit - unit)
    total = tl.fma(sums.total, ratio, ((tl.sum(codes, 1) + 128 * KEYS) & 0xFFFF).to(tl.float32))
    if TILE.renamed:
        codes = tl.reshape(
            tl.permute(tl.reshape(codes, (TILE.rows, KEYS // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), scores.shape
        )
    ratio *= tl.exp2(sums.value_unit - value_unit)
    starts = tl.load(head.v_starts + tl.cast(step, tl.int64) * WIDTH + cols).to(tl.float32, bitcast=True) - BIAS
    acc = tl.fma(sums.acc, ratio[:, None], _product(codes.to(tl.int8), value_codes, TILE.biased) + starts[None, :])
    return Sums(acc, total, unit, value_unit, value_top)


@triton.jit(do_not_specialize=Sizes._fields)
def attention_portable(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    v_starts: tl.tensor,
    q_scales: tl.tensor,
    records: tl.tensor,
    channels: tl.tensor,
    ranges: tl.tensor,
    out: tl.tensor,
    L: tl.tensor,
    S: tl.tensor,
    heads: tl.tensor,
    section: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    begin()
    WIDTH: tl.constexpr = FORM.width
    ROWS: tl.constexpr = TILE.rows
    work = work_of(tl.program_id(0), Sizes(L, S, heads, section), ranges, ROWS, FORM)
    rows, cols = work.row + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    at, before = work.head.to(tl.int64) * L + tl.minimum(rows, L - 1), work.key_head.to(tl.int64) * tl.cdiv(S, BLOCK)
    queries, start = tl.load(q + at[:, None] * WIDTH + cols[None, :]), before * (BLOCK * WIDTH)
    head = _Head(
        queries,
        tl.load(q_scales + at),
        rows,
        k + start,
        v + start,
        v_starts + start // TILE.keys,
        records + before * RECORD,
    )
    first, end = work.first * (BLOCK // TILE.keys), work.end * (BLOCK // TILE.keys)
    edge = tl.maximum(tl.minimum((tl.minimum(S, work.row + 1) if FORM.causal else S) // TILE.keys, end), first)

    nothing, no_values = tl.full((ROWS,), NOTHING, tl.float32), tl.full((), NO_VALUES, tl.float32)
    sums = Sums(tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros_like(nothing), nothing, no_values, no_values)
    for step in range(first, edge):
        sums = _step(sums, head, step, False, FORM, TILE)
    for step in tl.range(edge, end, num_stages=1):
        sums = _step(sums, head, step, True, FORM, TILE)

    acc = sums.acc * final_factor(sums)[:, None]
    acc = tl.reshape(tl.permute(tl.reshape(acc, (ROWS, WIDTH // 32, 4, 4, 2)), (0, 1, 3, 2, 4)), (ROWS, WIDTH))
    acc *= (tl.load(channels + (work.key_head.to(tl.int64) * 2 + 1) * WIDTH + cols) * tl.exp2(sums.value_unit))[None, :]
    out += result_rows(work.head, rows, L, FORM)[:, None] * FORM.channels + cols[None, :]
    tl.store(out, acc, (rows < L)[:, None] & (cols < FORM.channels)[None, :])
