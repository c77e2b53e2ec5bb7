"""The public searches that give indices.

Indices count within a cloud, or within the whole of a packed batch, and -1 means none. With `queries=None` the cloud is
searched against itself, and each point's own index is left out.
"""

import torch
from torch import Tensor

from onepass.points import operators
from onepass.points.clouds import Ragged
from onepass.points.constants import MAX_NEIGHBOURS
from onepass.points.index import PointIndex, Search, search
from onepass.points.reference.pairs import lengths
from onepass.runtime import checks
from onepass.runtime.gradients import wants_grad


def ball_query(
    points: Tensor | PointIndex,
    queries: Tensor | None,
    radius: float,
    k: int,
    *,
    select: str = "nearest",
    inclusive: bool = True,
    point_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> Tensor:
    """(B, Q, k) indices of points within `radius`: the nearest k in order, or with `select="first"` the lowest k."""
    radius, k = checks.non_negative("radius", radius), checks.count("k", k, MAX_NEIGHBOURS)
    if select not in ("nearest", "first"):
        raise ValueError(f'select must be "nearest" or "first", got {select!r}')
    found = search(points, queries, Ragged(point_lengths, point_offsets), Ragged(query_lengths, query_offsets))
    return operators.ball_neighbors(*found.constants, *found.grid(radius * radius), bool(inclusive), k, select)


def radius_graph(
    points: Tensor | PointIndex,
    queries: Tensor | None,
    radius: float,
    *,
    inclusive: bool = True,
    point_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(offsets, indices)`: query `i` of the whole batch has the neighbours `indices[offsets[i]:offsets[i + 1]]`.

    They are in rising order. The size of the result depends on the data, so this waits for the device.
    """
    radius = checks.non_negative("radius", radius)
    found = search(points, queries, Ragged(point_lengths, point_offsets), Ragged(query_lengths, query_offsets))
    return operators.ball_graph(*found.constants, *found.grid(radius * radius), bool(inclusive))


def checked_norm(norm: int) -> int:
    if isinstance(norm, bool) or norm not in (1, 2):
        raise ValueError(f"norm must be 1 or 2, got {norm!r}")
    return int(norm)


def differentiable(found: Search, distances: Tensor, indices: Tensor, norm: int) -> Tensor:
    """The `distances` to the points at `indices`, with their gradients."""
    centres, there = found.points if found.queries is None else found.queries, indices >= 0
    offsets = torch.where(there[..., None], operators.gathered(found.points, indices) - centres[..., None, :], 0)
    if offsets.shape[-1] <= 3:
        return torch.where(there, lengths(offsets, norm), distances)
    sums = (offsets.abs() if norm == 1 else offsets * offsets).sum(-1)  # in another order, so only for its gradient
    return distances + torch.where(sums.isfinite(), sums - sums.detach(), 0)


def nearest(found: Search, k: int, norm: int = 2) -> tuple[Tensor, Tensor]:
    k = checks.count("k", k, MAX_NEIGHBOURS)
    if norm == 1:
        distances, indices = operators.manhattan_neighbors(*found.constants, k)
    else:
        distances, indices = operators.nearest_neighbors(*found.constants, *found.tree(), k)
    if wants_grad(found.points, found.queries):
        distances = differentiable(found, distances, indices, norm)
    return distances, indices


def knn(
    points: Tensor | PointIndex,
    queries: Tensor | None,
    k: int,
    *,
    norm: int = 2,
    point_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The squared distances and indices, each (B, Q, k), of the nearest points in order; then infinity and -1.

    With `norm=1`, a distance is the sum of absolute differences. Ties go to the lowest index. The distances have
    gradients to both sets of coordinates.
    """
    found = search(points, queries, Ragged(point_lengths, point_offsets), Ragged(query_lengths, query_offsets))
    return nearest(found, k, checked_norm(norm))
