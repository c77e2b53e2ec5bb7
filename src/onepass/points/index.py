"""A cloud's search structures, built once for many calls, and the arguments that every search takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.points import clouds, operators
from onepass.runtime import checks, shards
from onepass.runtime.operator import is_plain, transformed, watched

Structure = tuple[Tensor | None, Tensor | None]
NONE: Structure = None, None


class PointIndex:
    """Stands in for `points`, and for their lengths or offsets, in every op; in balls, for radii up to `radius`.

    Build a new one when the points change. A much smaller radius is served, but no faster than `radius` itself.
    """

    __module__ = "onepass"
    _tree = NONE  # built by the first call that needs it

    def __init__(
        self, points: Tensor, radius: float, *, point_lengths: Tensor | None = None, point_offsets: Tensor | None = None
    ) -> None:
        self.radius = checks.non_negative("radius", radius)
        self.points = clouds.coordinates("points", points)
        if shards.is_sharded(points):
            raise TypeError("points must be a plain tensor, got a DTensor: index its to_local(), or use no index")
        self._bounds = clouds.bounds_of("point", self.points, point_lengths, point_offsets)
        if not torch.compiler.is_compiling() and self.points.is_inference():  # writes to these leave no trace
            self.points = self.points.clone()
        self._grid = NONE
        if torch.compiler.is_compiling() or operators.point_grid.binder(self.points.device) is not None:
            self._grid = operators.point_grid(self.points.detach(), self._bounds, self.radius * self.radius)
        self._version = self._current_version()

    def _current_version(self) -> int | None:
        return None if torch.compiler.is_compiling() or self.points.is_inference() else self.points._version

    def _check(self, *bounds: Tensor | None) -> None:
        if any(given is not None for given in bounds):
            raise ValueError("point_lengths and point_offsets must be given to the PointIndex, not beside it")
        if None not in (self._version, now := self._current_version()) and now != self._version:
            raise RuntimeError("points must not change under a PointIndex, but were written to: build a new one")

    def _kept_tree(self) -> Structure:
        if self._tree[0] is not None or torch.compiler.is_compiling() or transformed() or watched():
            return self._tree
        points = self.points
        recording = points.is_cuda and torch.cuda.is_current_stream_capturing()  # nothing runs until a replay
        if is_plain(points) and not recording and operators.point_tree.binder(points.device) is not None:
            self._tree = operators.point_tree(points.detach(), self._bounds)
        return self._tree

    def __repr__(self) -> str:
        return f"PointIndex(shape={tuple(self.points.shape)}, radius={self.radius:g})"


class Search(NamedTuple):
    """Checked arguments. With no `queries`, the points are searched against themselves."""

    points: Tensor
    queries: Tensor | None
    point_bounds: Tensor | None
    query_bounds: Tensor | None
    kept: PointIndex | None

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        queries = None if self.queries is None else self.queries.detach()
        return self.points.detach(), queries, self.point_bounds, self.query_bounds

    def grid(self, radius_sq: float) -> tuple[Any, ...]:
        """The grid if there is one, this squared radius, and the grid's."""
        if self.kept is None:
            return *NONE, radius_sq, radius_sq
        if radius_sq > self.kept.radius * self.kept.radius:
            raise ValueError(f"radius must be at most the PointIndex's, {self.kept.radius}, got {radius_sq**0.5}")
        return *self.kept._grid, radius_sq, self.kept.radius * self.kept.radius

    def tree(self) -> Structure:
        return NONE if self.kept is None else self.kept._kept_tree()


def search(points: Tensor | PointIndex, queries: Tensor | None, *bounds: Tensor | None) -> Search:
    """`bounds` are the lengths and offsets of the points, then those of any queries."""
    if isinstance(points, PointIndex):
        points._check(*bounds[:2])
        kept, cloud, point_bounds = points, points.points, points._bounds
    else:
        kept, cloud = None, clouds.coordinates("points", points)
        point_bounds = clouds.bounds_of("point", cloud, *bounds[:2])
    if queries is None:
        if any(given is not None for given in bounds[2:]):
            raise ValueError("query_lengths and query_offsets must be None when queries is None, got a tensor")
        return Search(cloud, None, point_bounds, None, kept)
    queries = clouds.coordinates("queries", queries)
    query_bounds = clouds.bounds_of("query", queries, *bounds[2:])
    clouds.check_match(cloud, point_bounds, queries, query_bounds)
    return Search(cloud, queries, point_bounds, query_bounds, kept)
