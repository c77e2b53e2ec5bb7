"""Keeping one query's k best candidates in order: the least distances, and in a tie the lowest rows."""

from typing import Any

import numpy as np

from onepass.points.constants import NOBODY
from onepass.runtime.cpu_math import inline


@inline
def clear(distances: Any, rows: Any) -> None:
    for i in range(len(rows)):
        distances[i], rows[i] = np.inf, NOBODY


@inline
def beats(distance: Any, row: Any, other: Any, other_row: Any) -> bool:
    return distance < other or (distance == other and row < other_row)


@inline
def offer(distances: Any, rows: Any, distance: Any, row: Any) -> None:
    one, at = np.uint64(1), np.uint64(len(rows) - 1)
    if beats(distance, row, distances[at], rows[at]):
        while at and beats(distance, row, distances[at - one], rows[at - one]):
            distances[at], rows[at] = distances[at - one], rows[at - one]
            at -= one
        distances[at], rows[at] = distance, row


@inline
def count_from(rows: Any, base: int) -> None:
    for i in range(len(rows)):
        rows[i] = -1 if rows[i] == NOBODY else rows[i] - base
