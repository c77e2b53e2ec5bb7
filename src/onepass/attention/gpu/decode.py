"""The Triton kernels for attention over a cache, which split the keys so that one token still fills the GPU.

The heads that share keys are the rows of one tile, so each key is read once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin

_MOST_SPLITS = 32


@triton.jit
def attention_splits(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    L: tl.tensor,
    split_keys: tl.tensor,
    log2_scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one key head and one split of its keys: each head's attention over those, and log2 of their total weight."""
    begin()
    key_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, cols = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    heads, inside = key_head * GROUP + rows, (rows < GROUP)[:, None] & (cols < D)
    queries = tl.load(q + heads[:, None] * D + cols, inside, 0.0)
    top, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, split_keys, BLOCK):
        keys = split * split_keys + start + tl.arange(0, BLOCK)
        seen = tl.load(mask + key_head // KEY_HEADS * L + keys, keys < L, 0) != 0
        at, read = (key_head * L + keys)[:, None] * D + cols, seen[:, None] & (cols < D)
        key_rows, values = tl.load(k + at, read, 0.0), tl.load(v + at, read, 0.0)
        scores = tl.where(seen[None, :], tl.dot(queries, key_rows.T) * log2_scale, -float("inf"))
        highest = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - highest[:, None]), tl.exp2(top - highest)
        acc = tl.dot(weights.to(values.dtype), values, acc * shrink[:, None])
        top, total = highest, total * shrink + tl.sum(weights, 1)
    at = heads * tl.num_programs(1) + split
    tl.store(parts + at[:, None] * D + cols, acc / tl.where(total == 0, 1.0, total)[:, None], inside)
    tl.store(log_weights + at, tl.where(total == 0, -float("inf"), top + tl.log2(total)), rows < GROUP)


@triton.jit
def attention_combine(
    parts: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program for each head."""
    begin()
    head, split, cols = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    logs = tl.load(log_weights + head * splits + split, split < splits, -float("inf"))
    inside = (split < splits)[:, None] & (cols < D)[None, :]
    values = tl.load(parts + (head * splits + split)[:, None] * D + cols[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 0), -1e30))
    total = tl.sum(weights, 0)
    tl.store(out + head * D + cols, tl.sum(values * weights[:, None], 0) / tl.where(total == 0, 1.0, total), cols < D)


@prepared
def _launches(index: int, B: int, heads: int, key_heads: int, L: int, D: int, scale: float) -> tuple[Launch, Launch]:
    width, group = max(16, layout.next_power_of_2(D)), heads // key_heads
    gpu = device.facts(index)
    block = 64 if width <= 128 and not gpu.amd else 32  # as the registers allow
    wanted = min(_MOST_SPLITS, layout.cdiv(2 * gpu.units, B * key_heads))
    split_keys = layout.cdiv(L, wanted * block) * block
    splits, reason = layout.cdiv(L, split_keys), "the keys are split, for two programs on each multiprocessor"
    first = Launch(
        attention_splits,
        index,
        (B * key_heads, splits),
        reason,
        *(L, split_keys, scale / math.log(2)),
        KEY_HEADS=key_heads,
        GROUP=group,
        D=D,
        ROWS=max(16, layout.next_power_of_2(group)),
        WIDTH=width,
        BLOCK=block,
        num_stages=2,
    )
    most = layout.next_power_of_2(splits)
    return first, Launch(attention_combine, index, (B * heads,), reason, splits, D=D, WIDTH=width, SPLITS=most)


def decode_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, out: Tensor) -> None:
    if not (q.numel() and k.numel()):
        out.zero_()
        return
    (B, heads, D), (_, key_heads, L, _) = q.shape, k.shape
    first, second = _launches(q.get_device(), B, heads, key_heads, L, D, scale)
    _, splits, _ = first.grid
    parts = q.new_empty((B, heads, splits, D), dtype=torch.float32)
    log_weights = parts.new_empty((B, heads, splits))
    first(*map(layout.packed, (q, k, v)), layout.packed(mask).view(torch.uint8), parts, log_weights)
    second(parts, log_weights, out)
