"""The k nearest points, by descending the tree."""

from typing import NamedTuple

import numpy as np

from onepass.points import clouds, plan, wide
from onepass.points.arguments import (
    ManhattanNeighbors,
    NearestNeighbors,
    Neighbors,
)
from onepass.points.constants import FAN, FAN_BITS, NOBODY
from onepass.points.cpu import ranking, tree
from onepass.points.cpu.batches import FlatBatch, Point, coordinates, distance_between, flat_batch, located, rows_of
from onepass.points.cpu.ranking import Candidates
from onepass.points.cpu.tree import Table, as_table, box_distances, field, point_distances
from onepass.points.cpu.wide import scanner
from onepass.runtime.cpu.compile import Array, array, kernel
from onepass.runtime.cpu.lanes import LANES, at_most, least, lesser, lowest_bit, peek, poke, splat
from onepass.runtime.cpu.math import bits_of, inline, like, row
from onepass.runtime.cpu.rows import release, workspace
from onepass.runtime.cpu.threads import spread


class _Query(NamedTuple):
    """It searches the rows from `first` to `last`, except `own`."""

    point: Point
    first: int
    last: int
    own: int


class _Stack(NamedTuple):
    """The node in hand at each level of the tree."""

    keys: Array  # the squared distances of its children
    starts: Array  # its first child
    levels: Array  # where the level starts among the boxes


@inline
def _nearest(keys: Array, worst: float) -> int:
    """The place of the least of FAN keys, or -1 if that is above `worst`. NaN marks those that are done."""
    left, right = peek(keys, 0), peek(keys, LANES)
    key = least(lesser(left, lesser(right, worst)))
    bits = at_most(left, key) | at_most(right, key) << LANES
    return lowest_bit(bits) if bits else -1


@inline
def _add_leaf(
    records: Table, start: int, query: _Query, worst: float, keys: Array, candidates: Candidates, count: int
) -> int:
    """Add the points of a leaf that are no further than `worst`."""
    (place, first, last, own), tags, bits = query, field(records, 3, start, FAN), 0
    for at in 0, LANES:
        distances = point_distances(records, start + at, place)
        poke(keys, at, distances)
        bits |= at_most(distances, worst) << at
    bits &= (1 << min(last - start, FAN)) - (1 << max(first - start, 0))
    while bits:
        i, bits = np.uint64(lowest_bit(bits)), bits & bits - 1
        candidates.keys[np.uint64(count)], candidates.rows[np.uint64(count)] = keys[i], bits_of(tags[i])
        count += bits_of(tags[i]) != own
    return count


@inline
def _search(
    records: Table,
    boxes: Table,
    depth: int,
    query: _Query,
    work: _Stack,
    candidates: Candidates,
    distances: Array,
    rows: Array,
) -> None:
    """Depth first, and nearest first within each node."""
    (place, first, last, _), (all_keys, starts, levels), k = query, work, len(rows)
    level, count, fresh, starts[depth] = depth, 0, True, first >> FAN_BITS * depth
    while level <= depth:
        keys, start = row(all_keys, level, 2 * FAN, 2 * FAN), starts[level]
        if fresh:
            for at in 0, LANES:
                poke(keys, at, box_distances(boxes, levels[level] + start + at, place))
            for at in range((first >> FAN_BITS * level) - start):
                keys[at] = np.nan
            stop = min((last - 1 >> FAN_BITS * level) + 1 - start, FAN)
            for at in 0, LANES:
                poke(keys, stop + at, splat(like(np.nan, place.x)))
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
            count = _add_leaf(records, (start + child) * FAN, query, distances[k - 1], all_keys, candidates, count)
            if count >= (k if distances[k - 1] == np.inf else 2 * k):
                count = ranking.select_top_k(candidates, count, distances, rows)
    if count != k or rows[k - 1] == NOBODY:
        distances[k - 1] = np.inf
        ranking.select_top_k(candidates, count, distances, rows)


@inline
def _bound(points: FlatBatch, query: _Query, base: int, known: Array, spare: int) -> float:
    """The distance within which another query's neighbours lie. `spare` stands in for this query's own point."""
    most = like(0, query.point.x)
    for index in known:
        neighbour = coordinates(points, spare if index + base == query.own else index + base)
        most = max(most, distance_between(neighbour, query.point))
    return most


@kernel
def nearest_search(
    begin: int,
    end: int,
    points: FlatBatch,
    queries: FlatBatch,
    records: Table,
    boxes: Table,
    depth: int,
    own: bool,
    k: int,
    distances: Array,
    indices: Array,
) -> None:
    size = max((depth + 1) * 2 * FAN, ranking.room(k))
    keys_memory, (keys, candidate_keys) = workspace(distances.dtype.type(0), size, (True, True))
    codes_memory, (codes,) = workspace(np.float32(0), size, (True,))
    rows_memory, (owners, order) = workspace(np.int32(0), size, (True, True))
    memory, (starts, levels) = workspace(0, depth + 1, (True, True))
    for level in range(1, depth):
        levels[level + 1] = levels[level] + (points.rows - 1 >> FAN_BITS * level) + 1
    stack, candidates = _Stack(keys, starts, levels), Candidates(candidate_keys, owners, codes, order)
    before, its_cloud = np.int64(0), -1
    for turn in range(begin, end):
        q = bits_of(field(records, 3, turn, 1)[0]) if own else turn  # along the curve
        cloud, x, y, z = located(queries, q)
        (first, last), mine, rows = rows_of(points, cloud), row(distances, q, k, k), row(indices, q, k, k)
        ranking.clear(mine, rows)
        if x == x and first < last:
            query = _Query(Point(x, y, z), first, last, q if own else -1)
            if its_cloud == cloud and indices[before * k + k - 1] >= 0:  # queries mostly follow a neighbour
                bound = _bound(points, query, cloud * points.width, row(indices, before, k, k), before)
                mine[k - 1] = bound if bound <= 9 * distances[before * k + k - 1] else np.inf
            _search(records, boxes, depth, query, stack, candidates, mine, rows)
        ranking.count_from(rows, cloud * points.width)
        before, its_cloud = np.int64(q), cloud
    release(keys_memory)
    release(codes_memory)
    release(rows_memory)
    release(memory)


def nearest_neighbors(args: NearestNeighbors, results: Neighbors) -> None:
    if wide.is_wide(args.points):
        return wide.nearest_neighbors(scanner, args, results)
    (_, queries, _, _, records, boxes, k), (distances, indices) = args, results
    cloud, query = clouds.batches(args)
    searched = cloud.size
    if 0 in (searched.rows, searched.clouds, indices.numel()):
        distances.fill_(np.inf)
        indices.fill_(-1)
        return
    if records is None or boxes is None:
        records, boxes = tree.build(cloud)
    depth = plan.depth(searched.width or searched.rows)
    search = flat_batch(cloud), flat_batch(query), as_table(records), as_table(boxes), depth, queries is None
    spread(nearest_search, query.size.rows, 1000 + 100 * k, *search, k, array(distances), array(indices))


def manhattan_neighbors(args: ManhattanNeighbors, results: Neighbors) -> None:
    wide.nearest_neighbors(scanner, args, results)
