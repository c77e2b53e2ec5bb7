"""The point family's Numba backend."""

from onepass.points.cpu.backward import pool_balls_backward, pool_balls_weight_backward
from onepass.points.cpu.balls import ball_graph, ball_neighbors, pool_balls
from onepass.points.cpu.grid import point_grid
from onepass.points.cpu.indexed import pool_lists, pool_lists_backward
from onepass.points.cpu.nearest import manhattan_neighbors, nearest_neighbors
from onepass.points.cpu.sampling import farthest_samples
from onepass.points.cpu.tree import point_tree
from onepass.points.voxels import voxel_members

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
