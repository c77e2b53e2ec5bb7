"""Which queries a program takes, and which blocks of keys they see."""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.attention.gpu.codes import BLOCK


class Sizes(NamedTuple):
    L: tl.tensor
    S: tl.tensor
    heads: tl.tensor  # of queries, in all batches
    section: tl.tensor  # so many heads are worked on together


class Work(NamedTuple):
    head: tl.tensor
    key_head: tl.tensor
    row: tl.tensor  # the first query
    first: tl.tensor  # block of keys
    end: tl.tensor


@triton.jit
def work_of(item: tl.tensor, sizes: Sizes, ranges: tl.tensor, ROWS: tl.constexpr, FORM: tl.constexpr) -> Work:
    """Within a section the last queries go first: under a causal mask they take longest. There is always a block."""
    tiles = (sizes.L + (ROWS - 1)) // ROWS
    before = item // (sizes.section * tiles) * sizes.section
    within, heads = item - before * tiles, tl.minimum(sizes.section, sizes.heads - before)
    head, row = before + within % heads, (tiles - 1 - within // heads) * ROWS
    key_head = head // (FORM.heads // FORM.key_heads)
    if ranges is None:
        first, last = item * 0, sizes.S - 1
    else:
        first, last = tl.load(ranges + 2 * key_head), tl.load(ranges + 2 * key_head + 1)
    if FORM.causal:
        last = tl.minimum(last, row + (ROWS - 1))
    return Work(head, key_head, row, tl.minimum(first, last) // BLOCK, last // BLOCK + 1)


@triton.jit
def result_rows(head: tl.tensor, rows: tl.tensor, L: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Where the results of some queries lie, counted in heads' widths."""
    if FORM.tokens_first:
        return ((head // FORM.heads).to(tl.int64) * L + rows) * FORM.heads + head % FORM.heads
    else:
        return head.to(tl.int64) * L + rows
