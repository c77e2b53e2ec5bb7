"""Radius search fused with pooling, for point clouds."""

from onepass.points.index import PointIndex
from onepass.points.ops import ball_pool

__all__ = ["PointIndex", "ball_pool"]
