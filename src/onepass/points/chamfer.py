"""The Chamfer distance between two batches of clouds."""

import torch
from torch import Tensor

from onepass.points import clouds
from onepass.points.clouds import Ragged
from onepass.points.index import Search
from onepass.points.neighbors import checked_norm, nearest
from onepass.runtime import checks


def _counts(points: Tensor, bounds: Tensor | None) -> Tensor:
    """The size of each cloud."""
    size = clouds.sizes(points, bounds)
    if bounds is None:
        return points.new_full((size.clouds,), size.width, dtype=torch.int64)
    return bounds if points.dim() == 3 else bounds.diff()


def _one_way(found: Search, queries: Tensor, norm: int) -> Tensor:
    """The sum over clouds of the mean distance from a query to its nearest point."""
    distances, indices = (each[..., 0] for each in nearest(found, 1, norm))
    distances = distances.masked_fill(indices < 0, torch.nan)  # so that a prediction that has diverged shows
    bounds, rows = found.query_bounds, queries.shape[-2]
    if bounds is None and found.point_bounds is None:
        return distances.sum() / max(rows, 1) if found.points.shape[-2] else distances[..., :0].sum()
    counts, places = _counts(queries, bounds), torch.arange(rows, device=queries.device)
    shares = (_counts(found.points, found.point_bounds) > 0).to(distances.dtype) / counts.clamp(min=1)
    if queries.dim() == 3:
        shares = shares[:, None] * (places < counts[:, None])
    elif bounds is not None:
        shares = shares[torch.searchsorted(bounds[1:-1].contiguous(), places, right=True)]
    return (torch.where(shares > 0, distances, 0) * shares).sum()


def chamfer_distance(
    x: Tensor,
    y: Tensor,
    *,
    norm: int = 2,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_offsets: Tensor | None = None,
    y_offsets: Tensor | None = None,
) -> Tensor:
    """The mean distance from each point of `x` to its nearest in `y`, plus the same the other way; a mean over clouds.

    `x` is (B, P, D) and `y` (B, Q, D), or both are packed. Distances are squared, or with `norm=1` sums of absolute
    differences. An empty cloud adds 0, and a point that is not finite makes the result NaN. Both get gradients.
    """
    x, y, norm = clouds.coordinates("x", x), clouds.coordinates("y", y), checked_norm(norm)
    checks.companion("y", y, (x.dtype,), (*x.shape[:-2], y.shape[-2], x.shape[-1]), "x", x)
    ours = clouds.bounds_of("x", x, Ragged(x_lengths, x_offsets))
    theirs = clouds.bounds_of("y", y, Ragged(y_lengths, y_offsets))
    if (B := clouds.sizes(x, ours).clouds) != (other := clouds.sizes(y, theirs).clouds):
        raise checks.ShapeError(f"y_offsets must describe as many clouds as x_offsets, {B}, got {other}")
    there, back = Search(y, x, theirs, ours, None), Search(x, y, ours, theirs, None)
    return (_one_way(there, x, norm) + _one_way(back, y, norm)) / max(B, 1)
