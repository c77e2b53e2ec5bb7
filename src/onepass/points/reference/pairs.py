"""Every query against every point, a few queries at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from onepass.points.arguments import Searching

_STEP_ELEMENTS = 1 << 24


def clouds_of(points: Tensor, bounds: Tensor | None) -> Tensor:
    """For each point its cloud, or -1 if it is padding or not finite. Shape (B, P); B is 1 for a packed batch."""
    rows = torch.arange(points.shape[-2], device=points.device)
    if points.dim() == 3:
        cloud = torch.arange(len(points), device=points.device)[:, None]
        cloud = cloud if bounds is None else torch.where(rows < bounds[:, None], cloud, -1)
    elif bounds is None:
        cloud = torch.zeros_like(rows)
    else:
        cloud = torch.where(rows < bounds[-1], torch.searchsorted(bounds.contiguous(), rows, right=True) - 1, -1)
    return torch.where(points.isfinite().all(-1), cloud, -1).view(math.prod(points.shape[:-2]), points.shape[-2])


def lengths(offsets: Tensor, norm: int = 2) -> Tensor:
    """Squared, or L1; summed in the order of the axes."""
    first, *others = (offset.abs() if norm == 1 else offset * offset for offset in offsets.unbind(-1))
    return sum(others, first)


def inside_ball(distance: Tensor, radius_sq: float | Tensor, inclusive: bool) -> Tensor:
    limit = radius_sq if isinstance(radius_sq, Tensor) else torch.tensor(radius_sq, dtype=torch.float64, device="cpu")
    return distance <= limit.to(distance.dtype) if inclusive else distance < limit.to(distance.dtype)


def pairs(args: Searching, width: int = 0, norm: int = 2) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Offsets (B, q, P + 1, 3), their squared or L1 lengths, and which pairs count. The added point is in no pair."""
    points, queries, point_bounds, query_bounds = args.points, args.queries, args.point_bounds, args.query_bounds
    ours, centres = clouds_of(points, point_bounds), points if queries is None else queries
    theirs = ours if queries is None else clouds_of(queries, query_bounds)
    ours, cloud = pad(ours, (0, 1), value=-1)[:, None], pad(points, (0, 0, 0, 1))[..., None, :, :]
    step, rows = (
        max(1, _STEP_ELEMENTS // max(1, ours.numel() * max(width, 4, points.shape[-1]))),
        torch.arange(ours.shape[2]).to(ours),
    )
    for at in range(0, max(theirs.shape[1], 1), step):
        offsets, owners = cloud - centres[..., at : at + step, None, :], theirs[:, at : at + step, None]
        offsets, real = offsets if points.dim() == 3 else offsets[None], (ours == owners) & (owners >= 0)
        if queries is None:
            real = real & (rows != rows[at : at + owners.shape[1], None])
        yield offsets, lengths(offsets.detach(), norm), real
