"""The operators that give indices, and so have no derivative. `constants.py` describes the grid and the tree.

With no `queries`, each point is a query that leaves itself out. Given no grid or tree, a backend builds what it needs.
"""

import math
from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds
from onepass.runtime import shards
from onepass.runtime.operator import Operator, unknown_size

_FAMILY = "onepass.points"
_CLOUDS = "Tensor points, Tensor? queries, Tensor? point_bounds, Tensor? query_bounds"
_BALLS = f"{_CLOUDS}, Tensor? starts, Tensor? cells, float radius_sq, float grid_radius_sq, bool inclusive"


def _lists(points: Tensor, queries: Tensor | None, k: int, dtype: torch.dtype) -> Tensor:
    return points.new_empty((*(points if queries is None else queries).shape[:-1], k), dtype=dtype)


def _indices(like: Tensor, *counts: Any) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(count, dtype=torch.int64) for count in counts)


def _allocate_graph(points: Tensor, queries: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    return _indices(points, math.prod((points if queries is None else queries).shape[:-1]) + 1, unknown_size(points))


def _allocate_voxels(points: Tensor, bounds: Tensor | None, size: float) -> tuple[Tensor, ...]:
    return _indices(points, clouds.sizes(points, bounds).clouds + 1, unknown_size(points, 1), unknown_size(points))


def _sharding(points: Tensor, queries: Tensor | None, point_bounds: Any, query_bounds: Any, *_: Any) -> shards.Rule:
    cloud, query = clouds.by_cloud(points, queries, query_bounds)
    return shards.Rule(int(queries is not None), [cloud, query, cloud, cloud, 0, 0])


point_grid = Operator(
    "point_grid(Tensor points, Tensor? bounds, float radius_sq) -> (Tensor, Tensor)",
    _FAMILY,
    lambda points, bounds, radius_sq: tuple(clouds.empty_grid(points, bounds)),
)
point_tree = Operator(
    "point_tree(Tensor points, Tensor? bounds) -> (Tensor, Tensor)",
    _FAMILY,
    lambda points, bounds: tuple(clouds.empty_tree(points, bounds)),
)
ball_neighbors = Operator(
    f"ball_neighbors({_BALLS}, SymInt k, str select) -> Tensor",
    _FAMILY,
    lambda points, queries, *rest: _lists(points, queries, rest[-2], torch.int64),
    sharding=_sharding,
)
ball_graph = Operator(f"ball_graph({_BALLS}) -> (Tensor, Tensor)", _FAMILY, _allocate_graph)
nearest_neighbors = Operator(
    f"nearest_neighbors({_CLOUDS}, Tensor? records, Tensor? boxes, SymInt k) -> (Tensor, Tensor)",
    _FAMILY,
    lambda points, queries, *rest: tuple(_lists(points, queries, rest[-1], t) for t in (points.dtype, torch.int64)),
    sharding=_sharding,
)
# The `total` samples are a batch themselves: shared out evenly among the clouds, or packed by `sample_bounds`.
farthest_samples = Operator(
    "farthest_samples(Tensor points, Tensor? bounds, Tensor? records, Tensor? starts, Tensor? sample_bounds,"
    " SymInt start, SymInt total) -> Tensor",
    _FAMILY,
    lambda points, *rest: points.new_empty(rest[-1], dtype=torch.int64),
)
# Where each cloud's voxels start, where each voxel's members start, and the members as rows of the whole batch.
voxel_members = Operator(
    "voxel_members(Tensor points, Tensor? bounds, float size) -> (Tensor, Tensor, Tensor)", _FAMILY, _allocate_voxels
)
