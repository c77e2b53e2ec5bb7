"""What the kernel backends share for *wide* points: those with other than 2 or 3 axes, such as learnt features.

No grid or tree helps there, so each query meets every point of its cloud, and no P x Q matrix is stored. L1 distances
take the same way whatever the axes. A distance is summed in the order of the axes, as for narrow points.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.points import clouds
from onepass.points.arguments import (
    BallNeighbors,
    Graph,
    InBalls,
    ManhattanNeighbors,
    NearestNeighbors,
    Neighbors,
    PoolBalls,
    Pooled,
    PoolLists,
    Searching,
)
from onepass.points.clouds import Batch
from onepass.points.reference.pairs import clouds_of


class Task(IntEnum):
    NEAREST = 0  # the k least distances in the ball
    FIRST = 1  # its k lowest rows
    COUNT = 2  # its size
    ALL = 3  # its rows, from the query's offset on


class Scan(NamedTuple):
    """A search of every pair."""

    searched: Batch
    columns: Tensor  # (axes, rows): the searched points, all NaN where one is not finite
    queries: Tensor  # (rows, axes)
    owners: Tensor  # each query's cloud, or -1 for padding and for what is not finite
    own: bool  # whether each query is a point, which it leaves out
    packed: bool
    norm: int
    radius_sq: float
    inclusive: bool


# A backend's kernel. It takes a task, k, and the distances, indices and offsets that the task writes or reads.
Scanner = Callable[[Scan, Task, int, Tensor | None, Tensor | None, Tensor | None], None]


def is_wide(points: Tensor) -> bool:
    return points.shape[-1] not in (2, 3)


def columns_of(points: Tensor) -> Tensor:
    flat = points.detach().flatten(0, -2)
    return flat.masked_fill(~flat.isfinite().all(-1, keepdim=True), torch.nan).T.contiguous()


def _scan(args: Searching, norm: int = 2, radius_sq: float = torch.inf, inclusive: bool = True) -> Scan:
    points, (searched, centres) = args.points, clouds.batches(args)
    owners = clouds_of(centres.points, centres.bounds).flatten().clamp(max=searched.size.clouds - 1)
    flat, own, packed = centres.points.detach().flatten(0, -2), args.queries is None, points.dim() == 2
    return Scan(searched, columns_of(points), flat, owners, own, packed, norm, radius_sq, inclusive)


def _has_pairs(search: Scan) -> bool:
    return 0 not in (search.searched.size.rows, search.searched.size.clouds, len(search.queries))


def _best_k(scanner: Scanner, search: Scan, task: Task, distances: Tensor | None, indices: Tensor) -> None:
    if _has_pairs(search) and indices.numel():
        return scanner(search, task, indices.shape[-1], distances, indices, None)
    indices.fill_(-1)
    if distances is not None:
        distances.fill_(torch.inf)


def nearest_neighbors(scanner: Scanner, args: NearestNeighbors | ManhattanNeighbors, results: Neighbors) -> None:
    _best_k(scanner, _scan(args, 1 if isinstance(args, ManhattanNeighbors) else 2), Task.NEAREST, *results)


def ball_neighbors(scanner: Scanner, args: BallNeighbors, indices: Tensor) -> None:
    _best_k(scanner, _scan(args, 2, args.radius_sq, args.inclusive), Task[args.select.upper()], None, indices)


def ball_graph(scanner: Scanner, args: InBalls, graph: Graph) -> None:
    search, (offsets, indices) = _scan(args, 2, args.radius_sq, args.inclusive), graph
    offsets.zero_()
    if _has_pairs(search):
        scanner(search, Task.COUNT, 0, None, None, offsets)
        if indices.resize_(int(offsets.cumsum_(0)[-1])).numel():
            scanner(search, Task.ALL, 0, None, indices, offsets)


def pool_balls(
    scanner: Scanner, pool_lists: Callable[[PoolLists, Pooled], None], args: PoolBalls, results: Pooled
) -> None:
    """It lists the balls, so it waits for the device. There is no position term."""
    if args.stored_radius_sq is not None:
        args = args._replace(radius_sq=args.stored_radius_sq.item())
    offsets = args.points.new_empty(math.prod(args.queries.shape[:-1]) + 1, dtype=torch.int64)
    ball_graph(scanner, args, graph := Graph(offsets, offsets.new_empty(0)))
    pool_lists(PoolLists(args.features, graph.indices, offsets, None, args.reduce, True), results._replace(counts=None))
    if results.counts is not None:
        results.counts.copy_(offsets.diff().view_as(results.counts))
