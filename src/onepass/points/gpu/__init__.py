"""The point family's Triton backend."""

from onepass.points.gpu.backward import pool_balls_backward, pool_balls_weight_backward
from onepass.points.gpu.balls import ball_graph, ball_neighbors, pool_balls
from onepass.points.gpu.grid import point_grid
from onepass.points.gpu.indexed import pool_lists, pool_lists_backward
from onepass.points.gpu.nearest import manhattan_neighbors, nearest_neighbors
from onepass.points.gpu.sampling import farthest_samples
from onepass.points.gpu.tree import point_tree
from onepass.points.gpu.voxels import voxel_members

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
