"""A cloud's search structure, built once for many calls."""

import torch
from torch import Tensor

from onepass.points import clouds, operators
from onepass.runtime import checks


class PointIndex:
    """Stands in for `points`, and for their lengths or offsets, in searches of up to `radius`.

    Build a new one when the points change. A much smaller radius is served, but no faster than `radius` itself.
    """

    __module__ = "onepass"

    def __init__(
        self, points: Tensor, radius: float, *, point_lengths: Tensor | None = None, point_offsets: Tensor | None = None
    ) -> None:
        self.radius = checks.non_negative("radius", radius)
        self.points = clouds.coordinates("points", points)
        self._bounds = clouds.bounds_of("point", self.points, point_lengths, point_offsets)
        self._grid: tuple[Tensor | None, Tensor | None] = None, None
        if torch.compiler.is_compiling() or operators.point_grid.binder(self.points.device) is not None:
            self._grid = operators.point_grid(self.points.detach(), self._bounds, self.radius * self.radius)
        self._version = self._current_version()

    def _current_version(self) -> int | None:
        return None if torch.compiler.is_compiling() or self.points.is_inference() else self.points._version

    def _check(self, radius_sq: float, *bounds: Tensor | None) -> None:
        if radius_sq > self.radius * self.radius:
            raise ValueError(f"radius must be at most the PointIndex's, {self.radius}, got {radius_sq**0.5}")
        if any(given is not None for given in bounds):
            raise ValueError("point_lengths and point_offsets must be given to the PointIndex, not beside it")
        if None not in (self._version, now := self._current_version()) and now != self._version:
            raise RuntimeError("points must not change under a PointIndex, but were written to: build a new one")

    def __repr__(self) -> str:
        return f"PointIndex(shape={tuple(self.points.shape)}, radius={self.radius:g})"
