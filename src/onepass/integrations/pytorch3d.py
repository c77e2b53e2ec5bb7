"""Stands in for the point ops of `pytorch3d.ops`, and for `pytorch3d.loss.chamfer_distance`.

from onepass.integrations.pytorch3d import chamfer_distance, knn_points
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.points import clouds, gather_neighbors, neighbors, sampling
from onepass.points.constants import MAX_POINTS
from onepass.points.index import Search
from onepass.runtime import checks

__all__ = ["ball_query", "chamfer_distance", "knn_gather", "knn_points", "sample_farthest_points"]


class KNN(NamedTuple):
    dists: Tensor
    idx: Tensor
    knn: Tensor | None


def _batch(name: str, points: Tensor, lengths_name: str, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
    points = clouds.coordinates(name, points)
    if points.dim() != 3:
        raise checks.ShapeError(f"{name} must have shape (N, P, D), got {tuple(points.shape)}")
    if lengths is not None:
        lengths = clouds.checked_bounds(lengths_name, lengths, len(points), points.shape[1], name, points)
    return points, lengths


def _search(p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None) -> Search:
    """`p1` are the queries."""
    (p1, lengths1), (p2, lengths2) = _batch("p1", p1, "lengths1", lengths1), _batch("p2", p2, "lengths2", lengths2)
    checks.companion("p2", p2, (p1.dtype,), (len(p1), p2.shape[1], p1.shape[2]), "p1", p1)
    return Search(p2, p1, lengths2, lengths1, None)


def _within(lengths: Tensor | None, count: int, like: Tensor) -> Tensor:
    """(N or 1, count): which places come before each length."""
    places = torch.arange(count, device=like.device)[None]
    return places < (count if lengths is None else lengths.to(like.device)[:, None])


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """(N, L, K, U): the rows of `x` at `idx` (N, L, K), and zeros for the neighbours that a short cloud lacks."""
    checks.tensor("idx", idx, clouds.INTEGERS)
    if idx.dim() != 3 or x.dim() != 3 or len(idx) != len(x):
        raise checks.ShapeError(f"x and idx must be (N, M, U) and (N, L, K), got {tuple(x.shape)}, {tuple(idx.shape)}")
    lengths = idx.new_full((1,), x.shape[1]) if lengths is None else lengths
    return gather_neighbors(x, idx.masked_fill(~_within(lengths, idx.shape[2], idx)[:, None], -1))


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> KNN:
    """The K points of `p2` nearest each of `p1`, always in order; zeros where there are none. `version` is ignored."""
    found = _search(p1, p2, lengths1, lengths2)
    distances, indices = neighbors.nearest(found, K, neighbors.checked_norm(norm))
    # A point that is not finite has no neighbour here, and must not pass for one at no distance.
    lacking = ~_within(found.query_bounds, p1.shape[1], indices)[:, :, None]
    sizes = indices.new_full((1,), p2.shape[1]) if found.point_bounds is None else found.point_bounds
    lacking = lacking | ~_within(sizes, K, indices)[:, None]
    distances, indices = distances.masked_fill(indices < 0, torch.nan).masked_fill(lacking, 0), indices.clamp(min=0)
    return KNN(distances, indices, knn_gather(p2, indices, found.point_bounds) if return_nn else None)


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> KNN:
    """The first K points of `p2` strictly within `radius` of each of `p1`; then -1, with zeros. No option is faster."""
    found = _search(p1, p2, lengths1, lengths2)
    indices = neighbors.ball_query(
        found.points,
        found.queries,
        clouds.plain_number(radius),
        K,
        select="first",
        inclusive=False,
        point_lengths=found.point_bounds,
        query_lengths=found.query_bounds,
    )
    near = gather_neighbors(found.points, indices)
    offsets = torch.where(indices[..., None] >= 0, near - p1[:, :, None], 0)
    return KNN(offsets.square().sum(-1), indices, near if return_nn else None)


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | Sequence[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """The points (N, K, D) and their indices (N, K); zeros and -1 after a cloud's own K, or once it has run out."""
    cloud, lengths = _batch("points", points, "lengths", lengths)
    (N, P, _), counts = cloud.shape, torch.as_tensor(K)
    if counts.shape not in ((), (N,)):
        raise ValueError(f"K must be one number, or one for each of {N} clouds, got shape {tuple(counts.shape)}")
    most, start = checks.count("K", counts.max().item() if N else 0, MAX_POINTS // max(N, 1)), None
    if random_start_point:
        start = torch.randint(2**62, (N,), device=cloud.device) % (
            max(P, 1) if lengths is None else lengths.clamp(min=1)
        )
    indices = sampling.sampled(Search(cloud, None, lengths, None, None), most, 0 if start is None else start)
    if counts.dim():
        indices = indices.masked_fill(~_within(counts, most, indices), -1)
    return gather_neighbors(cloud, indices), indices


class _Side(NamedTuple):
    points: Tensor
    lengths: Tensor | None
    normals: Tensor | None


def _side(name: str, points: Any, lengths: Tensor | None, normals: Tensor | None) -> _Side:
    if hasattr(points, "points_padded"):  # that library's Pointclouds
        points, lengths, normals = points.points_padded(), points.num_points_per_cloud(), points.normals_padded()
    if not isinstance(points, Tensor):
        raise ValueError(f"{name} must be a tensor or Pointclouds, got {type(points).__name__}")
    points, lengths = _batch(name, points, f"{name}_lengths", lengths)
    if normals is not None and normals.shape[:-1] != points.shape[:-1]:
        raise checks.ShapeError(f"{name}_normals must have one row for each point, got {tuple(normals.shape)}")
    return _Side(points, lengths, normals)


def _one_way(ours: _Side, theirs: _Side, norm: int, abs_cosine: bool) -> list[Tensor]:
    """(N, P): the distance of each of our points, and if there are normals, how far its own is from its neighbour's."""
    distances, indices, _ = knn_points(ours.points, theirs.points, ours.lengths, theirs.lengths, norm)
    if ours.normals is None or theirs.normals is None:
        return [distances[..., 0]]
    real = _within(ours.lengths, indices.shape[1], indices)
    mine, other = ours.normals.masked_fill(~real[..., None], 0), knn_gather(theirs.normals, indices, theirs.lengths)
    cosines = torch.nn.functional.cosine_similarity(mine, other[:, :, 0], dim=2, eps=1e-6)
    return [distances[..., 0], torch.where(real, 1 - (cosines.abs() if abs_cosine else cosines), 0)]


def _over_points(terms: Tensor, lengths: Tensor | None, reduction: str | None) -> Tensor:
    if reduction is None or reduction == "max":
        return terms if reduction is None else terms.amax(1)
    count = 1 if reduction == "sum" else max(terms.shape[1], 1) if lengths is None else lengths.clamp(min=1)
    return terms.sum(1) / count


def chamfer_distance(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Any, Any]:
    """The distance, and that of the normals or None. With no `point_reduction`, each is a pair: from x, and from y."""
    if point_reduction not in ("mean", "sum", "max", None):
        raise ValueError(f'point_reduction must be "mean", "sum", "max" or None, got {point_reduction!r}')
    if batch_reduction not in (("mean", "sum", None) if point_reduction else (None,)):
        wanted = '"mean", "sum" or None' if point_reduction else "None when point_reduction is"
        raise ValueError(f"batch_reduction must be {wanted}, got {batch_reduction!r}")
    first, second = _side("x", x, x_lengths, x_normals), _side("y", y, y_lengths, y_normals)
    if point_reduction == "max":
        if x_normals is not None or y_normals is not None:
            raise ValueError('x_normals and y_normals must be None when point_reduction is "max", got a tensor')
        first = first._replace(normals=None)
    N = len(first.points)
    if weights is not None and (weights.shape != (N,) or (weights < 0).any()):
        raise ValueError(f"weights must be {N} values that are not negative, got {weights}")

    ways = []
    for ours, theirs in [(first, second)] if single_directional else [(first, second), (second, first)]:
        terms = _one_way(ours, theirs, norm, abs_cosine)
        terms = terms if weights is None else [each * weights[:, None] for each in terms]
        ways.append([_over_points(each, ours.lengths, point_reduction) for each in terms])

    def joined(*parts: Tensor) -> Tensor | tuple[Tensor, ...]:
        if point_reduction is None:
            return parts[0] if single_directional else parts
        total = torch.stack(parts).amax(0) if point_reduction == "max" else torch.stack(parts).sum(0)
        if batch_reduction != "mean":
            return total if batch_reduction is None else total.sum()
        return total.sum() / (max(N, 1) if weights is None else torch.where(weights.any(), weights.sum(), 1))

    distance, *of_normals = map(joined, *ways)
    return distance, of_normals[0] if of_normals else None
