"""The k nearest points, by descending the tree."""

from typing import Any

import numpy as np
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.constants import FAN, FAN_BITS
from onepass.points.cpu import ranking, tree
from onepass.points.cpu.batches import batch, located, rows_of, squared
from onepass.points.cpu.tree import box_distances, field
from onepass.runtime.cpu_compile import array, kernel
from onepass.runtime.cpu_math import bits_of, inline, row
from onepass.runtime.cpu_rows import release, workspace
from onepass.runtime.cpu_threads import spread


@inline
def _within(keys: Any, places: Any, start: int, span: Any, worst: Any) -> int:
    """Move to the front those of FAN keys that are in `span` and no worse than `worst`, and note where they were."""
    count = np.uint64(0)
    for i in range(np.uint64(max(span[0] - start, 0)), np.uint64(min(span[1] + 1 - start, FAN))):
        key = keys[i]
        keys[count], places[count] = key, start + np.int64(i)
        count += np.uint64(key <= worst)
    return np.int64(count)


@inline
def _search(records: Any, boxes: Any, depth: int, query: Any, work: Any, distances: Any, rows: Any) -> None:
    """Depth first, nearest box first. Each level keeps the boxes that may still matter."""
    (place, first, last, own), (all_keys, all_places, counts, levels), k = query, work, len(rows)
    level, start = depth, first >> FAN_BITS * depth
    while True:
        keys, places = row(all_keys, level, FAN, FAN), row(all_places, level, FAN, FAN)
        if level:
            box_distances(boxes, levels[level] + start, place, keys, FAN)
        else:
            xs, ys, zs = field(records, 0, start, FAN), field(records, 1, start, FAN), field(records, 2, start, FAN)
            for i in range(FAN):
                keys[i] = squared(xs[i] - place[0], ys[i] - place[1], zs[i] - place[2])
        span = first >> FAN_BITS * level, last - 1 >> FAN_BITS * level
        counts[level] = _within(keys, places, start, span, distances[k - 1])
        if level == 0:
            for i in range(counts[0]):
                point = bits_of(field(records, 3, places[i], 1)[0])
                if point != own:
                    ranking.offer(distances, rows, keys[i], point)
            level = 1
        while level <= depth:
            keys, places, count = row(all_keys, level, FAN, FAN), row(all_places, level, FAN, FAN), counts[level]
            best, key = 0, keys[0]
            for i in range(1, count):
                best, key = (
                    (i, keys[i]) if keys[i] < key or (keys[i] == key and places[i] < places[best]) else (best, key)
                )
            if count == 0 or key > distances[k - 1]:
                level += 1
                continue
            child, counts[level] = places[best], count - 1
            keys[best], places[best] = keys[count - 1], places[count - 1]
            if ranking.beats(key, bits_of(field(boxes, 6, levels[level] + child, 1)[0]), distances[k - 1], rows[k - 1]):
                break
        if level > depth:
            return
        level, start = level - 1, child * FAN


@kernel
def nearest_search(
    begin: int, end: int, points: Any, queries: Any, records: Any, boxes: Any, depth: int, own: bool, k: int,
    distances: Any, indices: Any,
) -> None:  # fmt: skip
    keys_memory, (keys,) = workspace(distances.dtype.type(0), (depth + 1) * FAN, (True,))
    memory, (places, counts, levels) = workspace(0, (depth + 1) * FAN, (True, True, True))
    for level in range(1, depth):
        levels[level + 1] = levels[level] + (points[5] - 1 >> FAN_BITS * level) + 1
    for turn in range(begin, end):
        q = (
            np.int64(bits_of(field(records, 3, turn, 1)[0])) if own else turn
        )  # neighbours find their boxes in the cache
        cloud, x, y, z = located(queries, q)
        (first, last), mine, rows = rows_of(points, cloud), row(distances, q, k, k), row(indices, q, k, k)
        ranking.clear(mine, rows)
        if x == x and first < last:
            query = (x, y, z), first, last, q if own else -1
            _search(records, boxes, depth, query, (keys, places, counts, levels), mine, rows)
        ranking.count_from(rows, cloud * points[4])
    release(keys_memory)
    release(memory)


def nearest_neighbors(
    points: Tensor, queries: Tensor | None, point_bounds: Tensor | None, query_bounds: Tensor | None,
    records: Tensor | None, boxes: Tensor | None, k: int, distances: Tensor, indices: Tensor,
) -> None:  # fmt: skip
    given, searched, centres = clouds.laid_out(points, queries, point_bounds, query_bounds)
    if 0 in (searched.rows, searched.clouds, indices.numel()):
        distances.fill_(np.inf)
        indices.fill_(-1)
        return
    if records is None or boxes is None:
        records, boxes = tree.build(*given[:2])
    spread(
        nearest_search, centres.rows, 1000 + 100 * k, batch(*given[:2]), batch(*given[2:]), tree.flat(records),
        tree.flat(boxes), plan.depth(searched.width or searched.rows), queries is None, k, array(distances),
        array(indices),
    )  # fmt: skip
