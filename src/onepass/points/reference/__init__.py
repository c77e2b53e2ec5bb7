"""The point ops in plain PyTorch."""

from onepass.points.reference.indexed import pool_lists, pool_lists_backward
from onepass.points.reference.pool import pool_balls, pool_balls_backward, pool_balls_weight_backward
from onepass.points.reference.sampling import farthest_samples, voxel_members
from onepass.points.reference.search import (
    ball_graph,
    ball_neighbors,
    manhattan_neighbors,
    nearest_neighbors,
    point_grid,
    point_tree,
)

__all__ = [
    "ball_graph",
    "ball_neighbors",
    "farthest_samples",
    "manhattan_neighbors",
    "nearest_neighbors",
    "point_grid",
    "point_tree",
    "pool_balls",
    "pool_balls_backward",
    "pool_balls_weight_backward",
    "pool_lists",
    "pool_lists_backward",
    "voxel_members",
]
