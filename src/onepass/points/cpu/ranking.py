"""Keeping one query's k best candidates: the least distances, and in a tie the lowest rows.

Candidates pile up unsorted, since placing each as it comes costs two mispredicted branches. A pile is their distances,
their rows, and working rows of float32 and int32, each with `room(k)` places.
"""

from typing import Any

import numpy as np

from onepass.points.constants import FAN, NOBODY
from onepass.runtime.cpu.lanes import LANES, at_most, bit_count, peek, poke, splat
from onepass.runtime.cpu.math import bits_of, f32, float_of, i32, inline, outline

_PLACES = 4096  # a power of two above any `room`


@inline
def room(k: int) -> int:
    """For a pile that is settled once it holds 2 * k, and grows by FAN at a time."""
    return 2 * k + 2 * FAN


@inline
def clear(distances: Any, rows: Any) -> None:
    for i in range(len(rows)):
        distances[i], rows[i] = np.inf, NOBODY


@inline
def beats(distance: Any, row: Any, other: Any, other_row: Any) -> bool:
    return distance < other or (distance == other and row < other_row)


@inline
def _order_roughly(keys: Any, codes: Any, order: Any, count: int) -> None:
    """By counting, in vectors. A code is a normal float: the top bits of a key and then its place."""
    for i in range(count):
        codes[i] = float_of(i32((bits_of(min(f32(keys[i]), f32(2.0**126))) & -_PLACES) + 2**23 + i))
    poke(codes, count, splat(f32(np.inf)))
    for i in range(count):
        rank, code, at = -1, codes[i], 0
        while at < count:
            rank, at = rank + bit_count(at_most(peek(codes, at), code)), at + LANES
        order[np.uint64(rank)] = i


@outline
def settle(pile: Any, count: int, distances: Any, rows: Any) -> int:
    """Write the best of the pile in order, leave only them on it, and return how many they are."""
    (keys, owners, codes, order), one, k = pile, np.uint64(1), len(rows)
    _order_roughly(keys, codes, order, count)
    for i in range(count):
        key, owner, at = keys[np.uint32(order[i])], owners[np.uint32(order[i])], np.uint64(min(i, k - 1))
        if i < k or beats(key, owner, distances[at], rows[at]):
            while at and beats(key, owner, distances[at - one], rows[at - one]):
                distances[at], rows[at] = distances[at - one], rows[at - one]
                at -= one
            distances[at], rows[at] = key, owner
    for i in range(min(count, k)):
        keys[i], owners[i] = distances[i], rows[i]
    return min(count, k)


@inline
def count_from(rows: Any, base: int) -> None:
    for i in range(len(rows)):
        rows[i] = -1 if rows[i] == NOBODY else rows[i] - base
