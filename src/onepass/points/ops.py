"""The public point-cloud ops and their checks."""

from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds, operators
from onepass.points.constants import MAX_CHANNELS, REDUCTIONS
from onepass.points.index import PointIndex
from onepass.runtime import checks
from onepass.runtime.operator import wants_grad


def _check_features(features: Any, points: Tensor, weight: Any) -> None:
    checks.tensor("features", features)
    if features.shape[:-1] != points.shape[:-1]:
        wanted = ", ".join(map(str, (*points.shape[:-1], "C")))
        raise checks.ShapeError(f"features must have shape ({wanted}), got {tuple(features.shape)}")
    checks.same_device("features", features, "points", points)
    if features.shape[-1] > MAX_CHANNELS:
        raise checks.ShapeError(f"features must hold at most {MAX_CHANNELS} channels, got {features.shape[-1]}")
    if weight is not None:
        allowed = checks.alike(features.dtype)
        checks.companion("position_weight", weight, allowed, (points.shape[-1], features.shape[-1]), "points", points)


def pool_with_radius_sq(
    points: Tensor | PointIndex, queries: Tensor, features: Tensor, radius_sq: float | Tensor, reduce: str = "max",
    inclusive: bool = True, weight: Tensor | None = None, counted: bool = False,
    bounds: tuple[Tensor | None, ...] = (None,) * 4,
) -> Any:  # fmt: skip
    """`bounds` are the lengths and offsets of the points, then those of the queries."""
    if reduce not in REDUCTIONS:
        raise ValueError(f'reduce must be "max", "min", "mean" or "sum", got {reduce!r}')
    number, stored = (0.0, radius_sq) if isinstance(radius_sq, Tensor) else (radius_sq, None)
    if isinstance(points, PointIndex) and stored is None:
        index = points
        index._check(number, *bounds[:2])
        points, point_bounds, grid, grid_number = index.points, index._bounds, index._grid, index.radius * index.radius
    else:
        points, grid, grid_number = clouds.coordinates("points", points), (None, None), number
        point_bounds = clouds.bounds_of("point", points, *bounds[:2])
    queries = clouds.coordinates("queries", queries)
    query_bounds = clouds.bounds_of("query", queries, *bounds[2:])
    clouds.check_match(points, point_bounds, queries, query_bounds)
    _check_features(features, points, weight)
    if stored is not None:
        checks.companion("radius_sq", stored, (torch.float64,), (), "points", stored if stored.is_cpu else points)
    if weight is None and wants_grad(points, queries):  # the result is then piecewise constant in the coordinates
        points, queries = points.detach(), queries.detach()
    pooled, _, counts = operators.pool_balls(
        features, points, queries, weight, point_bounds, query_bounds, stored, *grid, number, grid_number,
        bool(inclusive), reduce, wants_grad(features, points, queries, weight), bool(counted),
    )  # fmt: skip
    return (pooled, counts) if counted else pooled


def ball_pool(
    points: Tensor | PointIndex,
    queries: Tensor,
    features: Tensor,
    radius: float,
    *,
    reduce: str = "max",
    inclusive: bool = True,
    position_weight: Tensor | None = None,
    return_counts: bool = False,
    point_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> Any:
    """For each query, the max, min, mean or sum of each channel over all points within `radius`; zeros if none are.

    `points` is (B, P, 3), `queries` (B, Q, 3), `features` (B, P, C) and the result (B, Q, C); coordinates may also have
    2 axes. Padded batches add lengths, (B,). Packed ones drop B and add offsets, (B + 1,). With `position_weight`,
    (3, C), what is pooled is `features[p] + (points[p] - queries[q]) @ position_weight`, and the coordinates get
    gradients too. In a tie, the gradient goes to the lowest index.
    """
    radius, bounds = checks.non_negative("radius", radius), (point_lengths, point_offsets, query_lengths, query_offsets)
    return pool_with_radius_sq(
        points, queries, features, radius * radius, reduce, inclusive, position_weight, return_counts, bounds
    )
