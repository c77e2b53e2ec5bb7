"""The point family's Triton backend."""

from onepass.points.gpu.backward import pool_balls_backward
from onepass.points.gpu.grid import point_grid
from onepass.points.gpu.pool import pool_balls

__all__ = ["point_grid", "pool_balls", "pool_balls_backward"]
