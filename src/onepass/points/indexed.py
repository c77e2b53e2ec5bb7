"""The public ops that read features at given indices."""

import math

import torch
from torch import Tensor

from onepass.points import clouds, operators
from onepass.points.clouds import Ragged
from onepass.points.constants import MAX_POINTS
from onepass.points.index import PointIndex, search
from onepass.points.neighbors import nearest
from onepass.runtime import checks
from onepass.runtime.layout import compute_type

LABELS = (*checks.FLOATS, *clouds.WHOLE, torch.bool)


def checked_indices(
    features: Tensor,
    indices: Tensor,
    flat: bool = False,
    name: str = "indices",
    least: int = -1,
    dtypes: tuple[torch.dtype, ...] = checks.FLOATS,
) -> Tensor:
    """As int64. Their values are checked too where that needs no sync."""
    checks.tensor("features", features, dtypes)
    if features.dim() not in (2, 3):
        raise checks.ShapeError(f"features must have shape (B, P, C) or (P, C), got {tuple(features.shape)}")
    clouds.check_feature_limits(features)
    checks.tensor(name, indices, clouds.INTEGERS)
    checks.same_device(name, indices, "features", features)
    if flat and indices.dim() != 1:
        raise checks.ShapeError(f"{name} must have one dimension beside offsets, got shape {tuple(indices.shape)}")
    if not flat and features.dim() == 3 and (indices.dim() < 2 or indices.shape[0] != features.shape[0]):
        raise checks.ShapeError(f"{name} must have shape ({features.shape[0]}, Q, ...), got {tuple(indices.shape)}")
    if clouds.readable(indices) and indices.numel():
        (lowest, highest), last = torch.aminmax(indices), features.shape[-2] - 1
        low, high = lowest.item(), highest.item()
        if low < least or high > last:
            raise ValueError(f"{name} must be from {least} to {last}, got {low if low < least else high}")
    return indices if indices.dtype == torch.int64 else indices.long()


def _check_rows(count: int) -> None:
    if count > MAX_POINTS:
        raise checks.ShapeError(f"indices must ask for at most {MAX_POINTS} rows of results, got {count}")


def _gathered_labels(labels: Tensor, indices: Tensor) -> Tensor:
    """By PyTorch's gather. There is no NaN to read at a wrong index, so that gives zeros too."""
    *batch, P, C = labels.shape
    flat = indices.reshape(*batch, math.prod(indices.shape[len(batch) :]), 1)
    if P == 0:
        return labels.new_zeros(*indices.shape, C)
    rows = labels.gather(-2, flat.clamp(0, P - 1).expand(*flat.shape[:-1], C))
    return rows.masked_fill((flat < 0) | (flat >= P), 0).view(*indices.shape, C)


def gather_neighbors(features: Tensor, indices: Tensor) -> Tensor:
    """The rows of `features` (B, P, C) at `indices` (B, ...), as (B, ..., C); zeros at -1. Packed batches drop B.

    `features` may also be integer or boolean labels.
    """
    if isinstance(indices, Tensor):
        _check_rows(indices.numel())  # before their values are read, which would expand them
    indices = checked_indices(features, indices, dtypes=LABELS)
    return (
        operators.gathered(features, indices) if features.is_floating_point() else _gathered_labels(features, indices)
    )


def pool_neighbors(features: Tensor, indices: Tensor, reduce: str = "max", *, offsets: Tensor | None = None) -> Tensor:
    """The max, min, mean or sum of `features` (B, P, C) over each row of `indices` (B, Q, k), as (B, Q, C).

    -1 is skipped, and a row with nothing else gives zeros. With `offsets`, the two are what `radius_graph` gives.
    """
    clouds.check_reduction(reduce)
    if isinstance(indices, Tensor):
        _check_rows(math.prod(indices.shape[:-1]))
    indices = checked_indices(features, indices, offsets is not None)
    if offsets is not None:
        checks.tensor("offsets", offsets, clouds.INTEGERS)
        _check_rows(offsets.numel() - 1)
        offsets = clouds.checked_bounds("offsets", offsets, None, len(indices), "indices", indices)
        if features.dim() == 3 and (offsets.shape[0] - 1) % max(features.shape[0], 1):
            wanted = f"({features.shape[0]} * Q + 1,)"
            raise checks.ShapeError(f"offsets must have shape {wanted}, got {tuple(offsets.shape)}")
    elif indices.dim() != features.dim():
        wanted = ", ".join(map(str, (*features.shape[:-2], "Q", "k")))
        raise checks.ShapeError(f"indices must have shape ({wanted}), got {tuple(indices.shape)}")
    return operators.pooled(features, indices, offsets, None, reduce)


def _weights(distances: Tensor, found: Tensor) -> Tensor:
    """1 / distance, scaled to a sum of 1. Points at no distance share it all, as do those that are all at infinity."""
    least = distances.detach()[..., :1]
    usual = (least >= torch.finfo(least.dtype).tiny) & distances.isfinite()
    ratios = torch.where(usual, distances, 1) / torch.where(usual, least, 1)
    weights = torch.where(usual, ratios.rsqrt(), found & (distances == least))
    return weights / weights.sum(-1, keepdim=True).clamp(min=0.5)


def interpolate(
    points: Tensor | PointIndex,
    queries: Tensor,
    features: Tensor,
    k: int = 3,
    *,
    point_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> Tensor:
    """(B, Q, C): the mean of the features of each query's k nearest points, weighted by 1 / distance.

    A query that is itself a point gets that point's features, and one whose cloud is empty gets zeros.
    """
    checks.tensor("queries", queries, clouds.COORDINATES)
    found = search(points, queries, Ragged(point_lengths, point_offsets), Ragged(query_lengths, query_offsets))
    clouds.check_features(features, found.points)
    distances, indices = nearest(found, k)
    wide = compute_type(features.dtype)
    weights = _weights(distances.to(torch.promote_types(distances.dtype, wide)), indices >= 0)
    return operators.pooled(features, torch.where(weights > 0, indices, -1), None, weights.to(wide), "sum")
