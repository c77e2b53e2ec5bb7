"""Keeping one query's k best candidates in registers: the least keys, and in a tie the lowest rows.

A key is the bits of a squared distance.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.points.gpu.batches import NOBODY


class TopK(NamedTuple):
    """The candidates kept so far, in no order, and the worst of them."""

    keys: tl.tensor
    rows: tl.tensor
    worst_key: tl.tensor
    worst_row: tl.tensor


@triton.jit
def beyond(like: tl.tensor) -> tl.tensor:
    """The key of what is no candidate. An empty place has the one before."""
    return tl.full((), 2 ** (like.dtype.primitive_bitwidth - 1) - 1, like.dtype)


@triton.jit
def empty(k: tl.tensor, key: tl.tensor, K: tl.constexpr) -> TopK:
    slots, worst = tl.arange(0, K), beyond(key) - 1
    return TopK(
        tl.where(slots < k, worst, -1), tl.where(slots < k, slots ^ NOBODY, -1), worst, tl.full((), NOBODY, tl.int32)
    )


@triton.jit
def beats(key: tl.tensor, row: tl.tensor, best: TopK) -> tl.tensor:
    return (key < best.worst_key) | ((key == best.worst_key) & (row < best.worst_row))


@triton.jit
def best_of(keys: tl.tensor, rows: tl.tensor) -> tl.tuple:
    key = tl.min(keys)
    return key, tl.min(tl.where(keys == key, rows, NOBODY))


@triton.jit
def _with_worst(keys: tl.tensor, rows: tl.tensor) -> TopK:
    key = tl.max(keys)
    return TopK(keys, rows, key, tl.max(tl.where(keys == key, rows, -1)))


@triton.jit
def offer(best: TopK, keys: tl.tensor, rows: tl.tensor) -> TopK:
    """Best first, so that none is let in only to be put out by another of these."""
    key, row = best_of(keys, rows)
    while beats(key, row, best):
        out = best.rows == best.worst_row
        best = _with_worst(tl.where(out, key, best.keys), tl.where(out, row, best.rows))
        keys = tl.where(rows == row, beyond(key), keys)
        key, row = best_of(keys, rows)
    return best


@triton.jit
def write(best: TopK, distances: tl.tensor, indices: tl.tensor, at: tl.tensor, k: tl.tensor, base: tl.tensor) -> None:
    """In order, from `at` on, with rows counted from `base`."""
    keys, rows = best.keys, best.rows
    ranks = tl.zeros_like(rows)
    for rank in range(k - 1, 0, -1):
        out = best.rows == best.worst_row
        ranks = tl.where(out, rank, ranks)
        best = _with_worst(tl.where(out, -1, best.keys), best.rows)
    found, used = keys < beyond(keys) - 1, rows >= 0
    tl.store(indices + at + ranks, tl.where(found, rows - base, -1), used)
    if distances is not None:
        values = keys.to(distances.dtype.element_ty, bitcast=True)
        tl.store(distances + at + ranks, tl.where(found, values, float("inf")), used)
