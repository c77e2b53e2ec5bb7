"""The operators that give indices, and so have no derivative. `arguments.py` describes their arguments."""

import math

import torch
from torch import Tensor

from onepass.points import clouds
from onepass.points.arguments import (
    BallGraph,
    BallNeighbors,
    FarthestSamples,
    Graph,
    ManhattanNeighbors,
    NearestNeighbors,
    Neighbors,
    Searching,
)
from onepass.runtime import shards
from onepass.runtime.operator import Operator, unknown_size

_FAMILY = "onepass.points"
_CLOUDS = "Tensor points, Tensor? queries, Tensor? point_bounds, Tensor? query_bounds"
_BALLS = f"{_CLOUDS}, Tensor? starts, Tensor? cells, float radius_sq, float grid_radius_sq, bool inclusive"


def _lists(args: BallNeighbors | NearestNeighbors | ManhattanNeighbors, dtype: torch.dtype = torch.int64) -> Tensor:
    centres = args.points if args.queries is None else args.queries
    return centres.new_empty((*centres.shape[:-1], args.k), dtype=dtype)


def _allocate_neighbors(args: NearestNeighbors | ManhattanNeighbors) -> Neighbors:
    return Neighbors(_lists(args, args.points.dtype), _lists(args))


def _indices(like: Tensor, *counts: int) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(count, dtype=torch.int64) for count in counts)


def _allocate_graph(args: BallGraph) -> Graph:
    centres = args.points if args.queries is None else args.queries
    return Graph(*_indices(centres, math.prod(centres.shape[:-1]) + 1, unknown_size(centres)))


def _allocate_voxels(points: Tensor, bounds: Tensor | None, size: float) -> tuple[Tensor, ...]:
    return _indices(points, clouds.sizes(points, bounds).clouds + 1, unknown_size(points, 1), unknown_size(points))


def _sharding(args: Searching) -> shards.Rule:
    cloud, query = clouds.by_cloud(args.points, args.queries, args.query_bounds)
    structures = [] if isinstance(args, ManhattanNeighbors) else [0, 0]
    return shards.Rule(int(args.queries is not None), [cloud, query, cloud, cloud, *structures])


point_grid = Operator(
    "point_grid(Tensor points, Tensor? bounds, float radius_sq) -> (Tensor, Tensor)",
    _FAMILY,
    lambda points, bounds, radius_sq: clouds.empty_grid(points, bounds),
)
point_tree = Operator("point_tree(Tensor points, Tensor? bounds) -> (Tensor, Tensor)", _FAMILY, clouds.empty_tree)
ball_neighbors = Operator(
    f"ball_neighbors({_BALLS}, SymInt k, str select) -> Tensor",
    _FAMILY,
    _lists,
    arguments=BallNeighbors,
    sharding=_sharding,
)
ball_graph = Operator(f"ball_graph({_BALLS}) -> (Tensor, Tensor)", _FAMILY, _allocate_graph, arguments=BallGraph)
nearest_neighbors = Operator(
    f"nearest_neighbors({_CLOUDS}, Tensor? records, Tensor? boxes, SymInt k) -> (Tensor, Tensor)",
    _FAMILY,
    _allocate_neighbors,
    arguments=NearestNeighbors,
    sharding=_sharding,
)
manhattan_neighbors = Operator(
    f"manhattan_neighbors({_CLOUDS}, SymInt k) -> (Tensor, Tensor)",
    _FAMILY,
    _allocate_neighbors,
    arguments=ManhattanNeighbors,
    sharding=_sharding,
)
farthest_samples = Operator(
    "farthest_samples(Tensor points, Tensor? bounds, Tensor? records, Tensor? starts, Tensor? sample_bounds,"
    " SymInt start, SymInt total) -> Tensor",
    _FAMILY,
    lambda args: args.points.new_empty(args.total, dtype=torch.int64),
    arguments=FarthestSamples,
)
# Where each cloud's voxels start, where each voxel's members start, and the members as rows of the whole batch.
voxel_members = Operator(
    "voxel_members(Tensor points, Tensor? bounds, float size) -> (Tensor, Tensor, Tensor)", _FAMILY, _allocate_voxels
)
