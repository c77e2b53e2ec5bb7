"""The point family's Triton backend."""

from onepass.points.gpu.backward import ball_pool_backward
from onepass.points.gpu.pool import ball_pool

__all__ = ["ball_pool", "ball_pool_backward"]
