"""Keeping one query's k best candidates: the least distances, and in a tie the lowest rows.

Candidates are buffered unsorted, since placing each as it comes costs two mispredicted branches.
"""

from typing import NamedTuple

import numpy as np

from onepass.points.constants import FAN, NOBODY
from onepass.runtime.cpu.compile import Array
from onepass.runtime.cpu.lanes import LANES, at_most, bit_count, peek, poke, splat
from onepass.runtime.cpu.math import bits_of, f32, float_of, i32, inline, outline

_PLACES = 4096  # a power of two above any `room`


class Candidates(NamedTuple):
    """Each has `room(k)` places."""

    keys: Array  # squared distances
    rows: Array
    codes: Array  # float32, for `select_top_k` to work in
    order: Array  # int32, likewise


@inline
def room(k: int) -> int:
    """For candidates that are cut down to k once there are 2 * k, and grow by FAN at a time."""
    return 2 * k + 2 * FAN


@inline
def clear(distances: Array, rows: Array) -> None:
    for i in range(len(rows)):
        distances[i], rows[i] = np.inf, NOBODY


@inline
def beats(distance: float, row: int, other: float, other_row: int) -> bool:
    return distance < other or (distance == other and row < other_row)


@inline
def _order_roughly(keys: Array, codes: Array, order: Array, count: int) -> None:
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
def select_top_k(candidates: Candidates, count: int, distances: Array, rows: Array) -> int:
    """Write the best of `count` candidates in order, keep only them, and return how many they are."""
    (keys, owners, codes, order), one, k = candidates, np.uint64(1), len(rows)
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
def count_from(rows: Array, base: int) -> None:
    for i in range(len(rows)):
        rows[i] = -1 if rows[i] == NOBODY else rows[i] - base
