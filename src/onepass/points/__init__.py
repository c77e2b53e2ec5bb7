"""Searching, sampling and pooling point clouds."""

from onepass.points.index import PointIndex
from onepass.points.indexed import gather_neighbors, interpolate, pool_neighbors
from onepass.points.neighbors import ball_query, knn, radius_graph
from onepass.points.ops import ball_pool
from onepass.points.sampling import farthest_points, voxel_downsample

__all__ = [
    "PointIndex",
    "ball_pool",
    "ball_query",
    "farthest_points",
    "gather_neighbors",
    "interpolate",
    "knn",
    "pool_neighbors",
    "radius_graph",
    "voxel_downsample",
]
