"""The k nearest points, by descending the tree."""

from typing import Any

import numpy as np
from torch import Tensor

from onepass.points import clouds, plan
from onepass.points.constants import FAN, FAN_BITS, NOBODY
from onepass.points.cpu import ranking, tree
from onepass.points.cpu.batches import batch, coordinates, located, rows_of, squared
from onepass.points.cpu.tree import box_distances, field, point_distances
from onepass.runtime.cpu.compile import array, kernel
from onepass.runtime.cpu.lanes import LANES, at_most, least, lesser, lowest_bit, peek, poke, splat
from onepass.runtime.cpu.math import bits_of, inline, like, row
from onepass.runtime.cpu.rows import release, workspace
from onepass.runtime.cpu.threads import spread


@inline
def _nearest(keys: Any, worst: Any) -> int:
    """The place of the least of FAN keys, or -1 if that is above `worst`. NaN marks those that are done."""
    left, right = peek(keys, 0), peek(keys, LANES)
    key = least(lesser(left, lesser(right, worst)))
    bits = at_most(left, key) | at_most(right, key) << LANES
    return lowest_bit(bits) if bits else -1


@inline
def _pile_up(records: Any, start: int, query: Any, worst: Any, keys: Any, pile: Any, count: int) -> int:
    """Add the points of a leaf that are no further than `worst`."""
    (place, first, last, own), tags, bits = query, field(records, 3, start, FAN), 0
    for at in 0, LANES:
        distances = point_distances(records, start + at, place)
        poke(keys, at, distances)
        bits |= at_most(distances, worst) << at
    bits &= (1 << min(last - start, FAN)) - (1 << max(first - start, 0))
    while bits:
        i, bits = np.uint64(lowest_bit(bits)), bits & bits - 1
        pile[0][np.uint64(count)], pile[1][np.uint64(count)] = keys[i], bits_of(tags[i])
        count += bits_of(tags[i]) != own
    return count


@inline
def _search(records: Any, boxes: Any, depth: int, query: Any, work: Any, pile: Any, distances: Any, rows: Any) -> None:
    """Depth first, and nearest first within each node."""
    (place, first, last, _), (all_keys, starts, levels), k = query, work, len(rows)
    level, piled, fresh, starts[depth] = depth, 0, True, first >> FAN_BITS * depth
    while level <= depth:
        keys, start = row(all_keys, level, 2 * FAN, 2 * FAN), starts[level]
        if fresh:
            for at in 0, LANES:
                poke(keys, at, box_distances(boxes, levels[level] + start + at, place))
            for at in range((first >> FAN_BITS * level) - start):
                keys[at] = np.nan
            stop = min((last - 1 >> FAN_BITS * level) + 1 - start, FAN)
            for at in 0, LANES:
                poke(keys, stop + at, splat(like(np.nan, place[0])))
        child, fresh = _nearest(keys, distances[k - 1]), False
        if child < 0:
            level += 1
            continue
        key, keys[child] = keys[child], np.nan
        if key == distances[k - 1] and bits_of(field(boxes, 6, levels[level] + start, FAN)[child]) >= rows[k - 1]:
            continue
        if level > 1:
            starts[level - 1], level, fresh = (start + child) * FAN, level - 1, True
        else:
            piled = _pile_up(records, (start + child) * FAN, query, distances[k - 1], all_keys, pile, piled)
            if piled >= (k if distances[k - 1] == np.inf else 2 * k):
                piled = ranking.settle(pile, piled, distances, rows)
    if piled != k or rows[k - 1] == NOBODY:
        distances[k - 1] = np.inf
        ranking.settle(pile, piled, distances, rows)


@inline
def _bound(points: Any, query: Any, base: int, known: Any, spare: int) -> Any:
    """The distance within which another query's neighbours lie. `spare` stands in for this query's own point."""
    (qx, qy, qz), own, most = query[0], query[3], like(0, query[0][0])
    for index in known:
        x, y, z = coordinates(points, spare if index + base == own else index + base)
        most = max(most, squared(x - qx, y - qy, z - qz))
    return most


@kernel
def nearest_search(
    begin: int, end: int, points: Any, queries: Any, records: Any, boxes: Any, depth: int, own: bool, k: int,
    distances: Any, indices: Any,
) -> None:  # fmt: skip
    size = max((depth + 1) * 2 * FAN, ranking.room(k))
    keys_memory, (keys, piled) = workspace(distances.dtype.type(0), size, (True, True))
    codes_memory, (codes,) = workspace(np.float32(0), size, (True,))
    pile_memory, (owners, order) = workspace(np.int32(0), size, (True, True))
    memory, (starts, levels) = workspace(0, depth + 1, (True, True))
    for level in range(1, depth):
        levels[level + 1] = levels[level] + (points[5] - 1 >> FAN_BITS * level) + 1
    before, its_cloud = np.int64(0), -1
    for turn in range(begin, end):
        q: Any = bits_of(field(records, 3, turn, 1)[0]) if own else turn  # along the curve
        cloud, x, y, z = located(queries, q)
        (first, last), mine, rows = rows_of(points, cloud), row(distances, q, k, k), row(indices, q, k, k)
        ranking.clear(mine, rows)
        if x == x and first < last:
            query = (x, y, z), first, last, q if own else -1
            if its_cloud == cloud and indices[before * k + k - 1] >= 0:  # queries mostly follow a neighbour
                bound = _bound(points, query, cloud * points[4], row(indices, before, k, k), before)
                mine[k - 1] = bound if bound <= 9 * distances[before * k + k - 1] else np.inf
            _search(records, boxes, depth, query, (keys, starts, levels), (piled, owners, codes, order), mine, rows)
        ranking.count_from(rows, cloud * points[4])
        before, its_cloud = q, cloud
    release(keys_memory)
    release(codes_memory)
    release(pile_memory)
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
