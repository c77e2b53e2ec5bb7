"""The point operators and their derivatives. `clouds.py` says how batches are given."""

from onepass.points.operators.indexed import gathered, pooled
from onepass.points.operators.pool import pool_balls
from onepass.points.operators.search import (
    ball_graph,
    ball_neighbors,
    farthest_samples,
    manhattan_neighbors,
    nearest_neighbors,
    point_grid,
    point_tree,
    voxel_members,
)

__all__ = [
    "ball_graph",
    "ball_neighbors",
    "farthest_samples",
    "gathered",
    "manhattan_neighbors",
    "nearest_neighbors",
    "point_grid",
    "point_tree",
    "pool_balls",
    "pooled",
    "voxel_members",
]
