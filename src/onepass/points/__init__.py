"""Searching, sampling and pooling point clouds."""

from onepass.points.chamfer import chamfer_distance
from onepass.points.index import PointIndex
from onepass.points.indexed import gather_neighbors, interpolate, pool_neighbors
from onepass.points.neighbors import ball_query, knn, radius_graph
from onepass.points.ops import ball_pool
from onepass.points.sampling import farthest_points
from onepass.points.voxel_ops import voxel_downsample, voxelize

__all__ = [
    "PointIndex",
    "ball_pool",
    "ball_query",
    "chamfer_distance",
    "farthest_points",
    "gather_neighbors",
    "interpolate",
    "knn",
    "pool_neighbors",
    "radius_graph",
    "voxel_downsample",
    "voxelize",
]
