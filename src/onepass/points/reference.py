"""Ball pooling in plain PyTorch, by brute force over a few queries at a time."""

import math

import torch
from torch import Tensor

from onepass.points import clouds
from onepass.runtime.layout import compute_type

_STEP_ELEMENTS = 1 << 24


def point_grid(points: Tensor, bounds: Tensor | None, radius_sq: float) -> tuple[Tensor, Tensor]:
    """The reference reads no grid. `PointIndex` keeps none for it, so these only have the shapes of one."""
    size = clouds.sizes(points, bounds)
    return points.new_zeros(size.tables << size.bits, dtype=torch.int32), points.new_zeros((size.rows, 4))


def _clouds_of(points: Tensor, bounds: Tensor | None) -> Tensor:
    """For each point its cloud, or -1 if it is padding or not finite. Shape (B, P); B is 1 for a packed batch."""
    rows = torch.arange(points.shape[-2], device=points.device)
    if bounds is None:
        cloud = torch.zeros_like(rows)
    elif points.dim() == 3:
        cloud = torch.where(rows < bounds[:, None], 0, -1)
    else:
        cloud = torch.searchsorted(bounds.contiguous(), rows, right=True) - 1
    return torch.where(points.isfinite().all(-1), cloud, -1).view(math.prod(points.shape[:-2]), points.shape[-2])


def _pool(values: Tensor, inside: Tensor, reduce: str) -> tuple[Tensor, Tensor | None]:
    """Over the third dimension of (B, Q, P, C), which ends with a point that is in no ball."""
    if reduce in ("sum", "mean"):
        total = torch.where(inside, values, 0).sum(2)
        return total / inside.sum(2).clamp(min=1) if reduce == "mean" else total, None
    seen = torch.where(inside, values.detach() if reduce == "max" else -values.detach(), -torch.inf)
    best, last = inside & ((seen == seen.amax(2, keepdim=True)) | seen.isnan()), seen.shape[2] - 1
    lowest = torch.where(best, torch.arange(last + 1, device=seen.device)[:, None], last).amin(2, keepdim=True)
    pooled, lowest = values.expand_as(seen).gather(2, lowest).squeeze(2), lowest.squeeze(2)
    first_rows = torch.arange(len(seen), device=seen.device)[:, None, None] * last
    return torch.where(lowest < last, pooled, 0), torch.where(lowest < last, lowest + first_rows, -1).int()


def pool_balls(
    features: Tensor, points: Tensor, queries: Tensor, weight: Tensor | None, point_bounds: Tensor | None,
    query_bounds: Tensor | None, stored_radius_sq: Tensor | None, starts: Tensor | None, cells: Tensor | None,
    radius_sq: float, grid_radius_sq: float, inclusive: bool, reduce: str, keep: bool, counted: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    shape, wide = (*queries.shape[:-1], features.shape[-1]), compute_type(features.dtype)
    limit = torch.tensor(radius_sq, dtype=torch.float64, device="cpu") if stored_radius_sq is None else stored_radius_sq
    limit, pad = limit.to(points.dtype), torch.nn.functional.pad
    ours, theirs = pad(_clouds_of(points, point_bounds), (0, 1), value=-1), _clouds_of(queries, query_bounds)
    cloud, values = (pad(t if t.dim() == 3 else t[None], (0, 0, 0, 1))[:, None] for t in (points, features.to(wide)))
    step, found = max(1, _STEP_ELEMENTS // max(1, ours.numel() * max(shape[-1], 3))), []
    for centres, owners in zip(
        (queries if queries.dim() == 3 else queries[None]).split(step, 1), theirs.split(step, 1), strict=True
    ):
        offsets = cloud - centres[:, :, None]
        squares = [offset * offset for offset in offsets.detach().unbind(-1)]
        distance = sum(squares[1:], squares[0])
        inside = (distance <= limit if inclusive else distance < limit) & (ours[:, None] == owners[:, :, None])
        inside, terms = (inside & (owners >= 0)[:, :, None])[..., None], values
        for offset, row in (
            () if weight is None else zip(torch.where(inside, offsets, 0).split(1, -1), weight, strict=True)
        ):
            terms = terms + offset.to(wide) * row
        found.append((*_pool(terms, inside, reduce), inside.sum((2, 3))))
    pooled, winners, counts = (None if part[0] is None else torch.cat(part, 1) for part in zip(*found, strict=True))
    assert pooled is not None and counts is not None
    return (
        pooled.view(shape).to(features.dtype),
        None if winners is None else winners.view(shape),
        counts.view(shape[:-1]),
    )


def pool_balls_backward(grad: Tensor, winners: Tensor, rows: int) -> Tensor:
    wide = torch.where(winners >= 0, grad.to(compute_type(grad.dtype)), 0).flatten(0, -2)
    total = wide.new_zeros(rows, grad.shape[-1])
    return (total.scatter_add(0, winners.flatten(0, -2).clamp(min=0).long(), wide) if rows else total).to(grad.dtype)
