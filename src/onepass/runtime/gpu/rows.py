"""Rows held in registers as a tuple of pieces, each of shape (ROWS, BLOCK). What belongs to a row has shape (ROWS,).

Pieces let a width such as 3072 or 5120 fill its registers, where one power of two would leave up to half idle.
A span says where a piece lies: its columns, which elements exist, and which columns do. It is a plain tuple, because
Triton drops the field names of a record that is appended to one.
"""

import triton
import triton.language as tl

from onepass.runtime.gpu.math import widen


@triton.jit
def spans(
    start: tl.tensor, live: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, EDGES: tl.constexpr
) -> tl.tuple:
    """CHUNKS pieces from column `start` of the `live` rows. The last EDGES of them may pass N."""
    found = ()
    for i in tl.static_range(CHUNKS):
        cols, mask = tl.broadcast(start + i * BLOCK + tl.arange(0, BLOCK)[None, :], live[:, None])
        inside = cols < N if i >= CHUNKS - EDGES else tl.full(cols.shape, True, tl.int1)
        found += ((cols, mask & inside, inside),)
    return found


@triton.jit
def my_rows(program: tl.tensor, M: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A program's rows, and which exist. The others repeat the last, so that loads need no mask for them."""
    rows = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if ROWS == 1:
        return rows, every(1)
    else:
        return tl.minimum(rows, M - 1), rows < M


@triton.jit
def every(ROWS: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS,), True, tl.int1)


@triton.jit
def at(rows: tl.tensor, span: tl.tuple) -> tl.tensor:
    """`rows` points to the start of each row, or of one that all share."""
    cols, _, _ = span
    if len(rows.shape) == 0:
        return rows + cols
    else:
        return rows[:, None] + cols


@triton.jit
def read(rows: tl.tensor, span: tl.tuple, LAST_USE: tl.constexpr = False) -> tl.tensor:
    _, mask, _ = span
    return widen(tl.load(at(rows, span), mask, 0.0, eviction_policy="evict_first" if LAST_USE else ""))


@triton.jit
def write(rows: tl.tensor, span: tl.tuple, values: tl.tensor, live: tl.tensor = None) -> None:
    _, mask, _ = span
    tl.store(at(rows, span), values, mask if live is None else mask & live[:, None])


@triton.jit
def trimmed(values: tl.tensor, span: tl.tuple) -> tl.tensor:
    """Zeros past the end of the row."""
    _, _, inside = span
    return tl.where(inside, values, 0.0)


@triton.jit
def row_sums(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Two sums for one round of barriers."""
    return tl.split(tl.sum(tl.join(a, b), 1))
