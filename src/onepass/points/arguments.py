"""The arguments and results of the point operators. `clouds.py` says how batches are given.

With no `queries`, each point is a query that leaves itself out. `starts` and `cells` are a grid that was built for
`grid_radius_sq`, and `records` and `boxes` a tree. Given none, a backend builds what it needs.
"""

from typing import NamedTuple

from torch import Tensor


class PoolBalls(NamedTuple):
    features: Tensor
    points: Tensor
    queries: Tensor
    weight: Tensor | None
    point_bounds: Tensor | None
    query_bounds: Tensor | None
    stored_radius_sq: Tensor | None  # replaces the numbers; kernels read it in place, so there is no sync
    starts: Tensor | None
    cells: Tensor | None
    radius_sq: float
    grid_radius_sq: float
    inclusive: bool
    reduce: str
    keep: bool  # what the backward needs
    counted: bool


class PoolLists(NamedTuple):
    """Lists are the rows of `indices`, or its runs between `offsets`."""

    features: Tensor
    indices: Tensor
    offsets: Tensor | None
    weights: Tensor | None  # for a sum of rows, in the compute type
    reduce: str
    keep: bool


class Pooled(NamedTuple):
    output: Tensor
    winners: Tensor | None  # rows of the whole batch
    counts: Tensor | None


class PoolListsBackward(NamedTuple):
    grad: Tensor
    indices: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    counts: Tensor | None
    points: int  # in each cloud


class BallGraph(NamedTuple):
    points: Tensor
    queries: Tensor | None
    point_bounds: Tensor | None
    query_bounds: Tensor | None
    starts: Tensor | None
    cells: Tensor | None
    radius_sq: float
    grid_radius_sq: float
    inclusive: bool


class Graph(NamedTuple):
    offsets: Tensor
    indices: Tensor


class BallNeighbors(NamedTuple):
    points: Tensor
    queries: Tensor | None
    point_bounds: Tensor | None
    query_bounds: Tensor | None
    starts: Tensor | None
    cells: Tensor | None
    radius_sq: float
    grid_radius_sq: float
    inclusive: bool
    k: int
    select: str


class NearestNeighbors(NamedTuple):
    points: Tensor
    queries: Tensor | None
    point_bounds: Tensor | None
    query_bounds: Tensor | None
    records: Tensor | None
    boxes: Tensor | None
    k: int


class ManhattanNeighbors(NamedTuple):
    points: Tensor
    queries: Tensor | None
    point_bounds: Tensor | None
    query_bounds: Tensor | None
    k: int


class Neighbors(NamedTuple):
    distances: Tensor
    indices: Tensor


class FarthestSamples(NamedTuple):
    """The `total` samples are a batch themselves: shared out evenly among the clouds, or packed by `sample_bounds`."""

    points: Tensor
    bounds: Tensor | None
    records: Tensor | None
    starts: Tensor | None  # the first sample of each cloud, in place of `start`
    sample_bounds: Tensor | None
    start: int
    total: int


InBalls = PoolBalls | BallGraph | BallNeighbors
Searching = InBalls | NearestNeighbors | ManhattanNeighbors
