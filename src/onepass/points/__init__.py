"""Radius search fused with pooling, for point clouds."""

from onepass.points.ops import ball_pool

__all__ = ["ball_pool"]
