"""Ball pooling in plain PyTorch, by brute force over a few queries at a time."""

import torch
from torch import Tensor

from onepass.points.arguments import (
    PoolBalls,
)
from onepass.points.reference.pairs import inside_ball, pairs
from onepass.runtime.layout import compute_type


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


def pool_balls(args: PoolBalls) -> tuple[Tensor, Tensor | None, Tensor | None]:
    features, queries, weight, reduce = args.features, args.queries, args.weight, args.reduce
    radius_sq = args.radius_sq if args.stored_radius_sq is None else args.stored_radius_sq
    shape, wide = (*queries.shape[:-1], features.shape[-1]), compute_type(features.dtype)
    values, found = torch.nn.functional.pad(features.to(wide), (0, 0, 0, 1)), []
    for offsets, distance, real in pairs(args, shape[-1]):
        inside = real & inside_ball(distance, radius_sq, args.inclusive)
        inside, terms = inside[..., None], values[..., None, :, :]
        if weight is not None:
            for offset, row in zip(torch.where(inside, offsets, 0).split(1, -1), weight, strict=True):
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


def pool_balls_weight_backward(grad: Tensor, winners: Tensor, points: Tensor, queries: Tensor) -> Tensor:
    columns = torch.cat([points.new_zeros(1, points.shape[-1]), points.flatten(0, -2)]).unbind(1)
    found, axes = winners >= 0, zip(columns, queries.split(1, -1), strict=True)
    offsets = (torch.where(found, column[winners + 1] - centre, 0).to(grad.dtype) for column, centre in axes)
    return torch.stack([(torch.where(found, grad, 0) * offset).flatten(0, -2).sum(0) for offset in offsets])
