"""The public ball pooling, and its checks."""

from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds, operators, wide
from onepass.points.clouds import DENSE, Ragged
from onepass.points.index import PointIndex, search
from onepass.runtime import checks
from onepass.runtime.gradients import wants_grad


def pool_with_radius_sq(
    points: Tensor | PointIndex,
    queries: Tensor,
    features: Tensor,
    radius_sq: float | Tensor,
    reduce: str = "max",
    inclusive: bool = True,
    weight: Tensor | None = None,
    counted: bool = False,
    of_points: Ragged = DENSE,
    of_queries: Ragged = DENSE,
) -> Any:
    clouds.check_reduction(reduce)
    if queries is None:  # which other searches take
        checks.tensor("queries", queries)
    found = search(points, queries, of_points, of_queries)
    cloud, centres = found.points, found.queries
    clouds.check_features(features, cloud)
    if weight is not None:
        if wide.is_wide(cloud):
            raise checks.ShapeError(f"position_weight needs points of 2 or 3 axes, got {cloud.shape[-1]}")
        shape = cloud.shape[-1], features.shape[-1]
        checks.companion("position_weight", weight, checks.alike(features.dtype), shape, "points", cloud)
    elif wants_grad(cloud, centres):  # the result is then piecewise constant in the coordinates
        cloud, centres, _, _ = found.constants
    if isinstance(radius_sq, Tensor):
        checks.companion(
            "radius_sq", radius_sq, (torch.float64,), (), "points", radius_sq if radius_sq.is_cpu else cloud
        )
    grid = (radius_sq, None, None, 0.0, 0.0) if isinstance(radius_sq, Tensor) else (None, *found.grid(radius_sq))
    pooled, _, counts = operators.pool_balls(
        features,
        cloud,
        centres,
        weight,
        found.point_bounds,
        found.query_bounds,
        *grid,
        bool(inclusive),
        reduce,
        wants_grad(features, cloud, centres, weight),
        bool(counted),
    )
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
    other axes. Padded batches add lengths, (B,). Packed ones drop B and add offsets, (B + 1,). With `position_weight`,
    (3, C), what is pooled is `features[p] + (points[p] - queries[q]) @ position_weight`, and the coordinates get
    gradients too. In a tie, the gradient goes to the lowest index.
    """
    radius = checks.non_negative("radius", radius)
    of_points, of_queries = Ragged(point_lengths, point_offsets), Ragged(query_lengths, query_offsets)
    return pool_with_radius_sq(
        points,
        queries,
        features,
        radius * radius,
        reduce,
        inclusive,
        position_weight,
        return_counts,
        of_points,
        of_queries,
    )
