"""A cloud's search structures, built once for many calls, and the arguments that every search takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.points import clouds, operators, wide
from onepass.points.clouds import DENSE, Grid, Ragged, Tree
from onepass.points.streams import StreamHandoff
from onepass.runtime import checks, shards
from onepass.runtime.compat.pytorch import is_plain, transformed, write_count
from onepass.runtime.gradients import wants_grad


class PointIndex:
    """Stands in for `points`, and for their lengths or offsets, in every op; in balls, for radii up to `radius`.

    It searches its own copy of them, so build a new one when they change. A much smaller radius is served, but no
    faster than `radius` itself.
    """

    __module__ = "onepass"

    def __init__(
        self, points: Tensor, radius: float, *, point_lengths: Tensor | None = None, point_offsets: Tensor | None = None
    ) -> None:
        self.radius = checks.non_negative("radius", radius)
        self.points = clouds.coordinates("points", points)
        if shards.is_sharded(points):
            raise TypeError("points must be a plain tensor, got a DTensor: index its to_local(), or use no index")
        bounds = clouds.bounds_of("point", self.points, Ragged(point_lengths, point_offsets))
        # Writes through NumPy or `.data`, and any under inference mode, leave no trace.
        self._copy = self.points.clone(memory_format=torch.contiguous_format)
        self._bounds = None if bounds is None else bounds.clone()
        self._grid: Grid | None = None
        self._tree: Tree | None = None  # built by the first call that needs it
        kernels = torch.compiler.is_compiling() or operators.point_grid.binder(self.points.device) is not None
        if kernels and not wide.is_wide(self.points):
            self._grid = Grid(*operators.point_grid(self._copy.detach(), self._bounds, self.radius * self.radius))
        self._start_watching()

    def _start_watching(self) -> None:
        self._version = self._current_version()
        self._handoffs: list[StreamHandoff] = []
        self._hand_off(self._copy, self._bounds, *(self._grid or ()), *(self._tree or ()))

    def _current_version(self) -> int | None:
        return None if torch.compiler.is_compiling() else write_count(self.points)

    def _runs_now(self) -> bool:
        """Whether an operator called now gives real tensors, which may be kept for later calls."""
        return clouds.runs_now(self._copy) and not clouds.capturing(self._copy.device)

    def _hand_off(self, *tensors: Tensor | None) -> None:
        if self._copy.is_cuda and not torch.compiler.is_compiling():
            if is_plain(self._copy) and not transformed() and not clouds.capturing(self._copy.device):
                self._handoffs.append(StreamHandoff(self._copy.device, *tensors))

    def _wait(self) -> None:
        if self._handoffs and not torch.compiler.is_compiling():
            for handoff in self._handoffs:
                handoff.wait()

    def _cloud(self) -> Tensor:
        """The points as they were, ready on the current stream. Their gradient goes to the user's tensor."""
        if None not in (self._version, now := self._current_version()) and now != self._version:
            raise RuntimeError("points must not change under a PointIndex, but were written to: build a new one")
        self._wait()
        if self._copy.requires_grad or not wants_grad(self.points):
            return self._copy
        attached = self.points.clone()
        attached.detach().copy_(self._copy)
        return attached

    def _kept_tree(self) -> Tree | None:
        tree = self._tree
        if tree is None and wide.is_wide(self._copy):
            return None
        if tree is None and self._runs_now() and operators.point_tree.binder(self._copy.device) is not None:
            tree = Tree(*operators.point_tree(self._copy.detach(), self._bounds))
            self._hand_off(*tree)
            self._tree = tree
        self._wait()
        return tree

    def __getstate__(self) -> dict[str, Any]:
        state = {"radius": self.radius, "points": self.points, "_copy": self._cloud().detach(), "_bounds": self._bounds}
        return state | {"_grid": tuple(self._grid or (None, None)), "_tree": tuple(self._tree or (None, None))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.radius, self.points, self._bounds = state["radius"], state["points"], state["_bounds"]
        self._copy = state["_copy"] if "_copy" in state else self.points.detach().clone()  # as release 0.1 pickled it
        (starts, cells), (records, boxes) = state["_grid"], state.get("_tree", (None, None))
        self._grid = None if starts is None else Grid(starts, cells)
        self._tree = None if records is None else Tree(records, boxes)
        self._start_watching()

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
    def constants(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The first arguments of every search operator, hidden from autograd."""
        points, queries = self.points, self.queries
        queries = queries.detach() if queries is not None and queries.requires_grad else queries
        return points.detach() if points.requires_grad else points, queries, self.point_bounds, self.query_bounds

    def grid(self, radius_sq: float) -> tuple[Tensor | None, Tensor | None, float, float]:
        """The operators' `starts`, `cells`, `radius_sq` and `grid_radius_sq`."""
        if self.kept is None:
            return None, None, radius_sq, radius_sq
        if radius_sq > self.kept.radius * self.kept.radius:
            raise ValueError(f"radius must be at most the PointIndex's, {self.kept.radius}, got {radius_sq**0.5}")
        starts, cells = (None, None) if self.kept._grid is None else self.kept._grid
        return starts, cells, radius_sq, self.kept.radius * self.kept.radius

    def tree(self) -> tuple[Tensor | None, Tensor | None]:
        """The operators' `records` and `boxes`."""
        tree = None if self.kept is None else self.kept._kept_tree()
        return (None, None) if tree is None else tree


def search(
    points: Tensor | PointIndex, queries: Tensor | None, of_points: Ragged = DENSE, of_queries: Ragged = DENSE
) -> Search:
    if isinstance(points, PointIndex):
        if of_points.given:
            raise ValueError("point_lengths and point_offsets must be given to the PointIndex, not beside it")
        kept, cloud, point_bounds = points, points._cloud(), points._bounds
    else:
        kept, cloud = None, clouds.coordinates("points", points)
        point_bounds = clouds.bounds_of("point", cloud, of_points)
    if queries is None:
        if of_queries.given:
            raise ValueError("query_lengths and query_offsets must be None when queries is None, got a tensor")
        return Search(cloud, None, point_bounds, None, kept)
    queries = clouds.coordinates("queries", queries)
    query_bounds = clouds.bounds_of("query", queries, of_queries)
    clouds.check_match(cloud, point_bounds, queries, query_bounds)
    return Search(cloud, queries, point_bounds, query_bounds, kept)
