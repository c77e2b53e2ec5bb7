"""Ball pooling in plain PyTorch, by brute force over a few queries at a time."""

import torch
from torch import Tensor

from onepass.runtime.layout import compute_type

_STEP_ELEMENTS = 1 << 24


def _winners(points: Tensor, queries: Tensor, features: Tensor, radius_sq: Tensor) -> Tensor:
    dx, dy, dz = (points[:, None] - queries[:, :, None]).unbind(-1)
    inside = (dx * dx + dy * dy) + dz * dz <= radius_sq
    inside = (inside & points.isfinite().all(-1)[:, None] & queries.isfinite().all(-1)[:, :, None])[..., None]
    seen = torch.where(inside, features[:, None], -torch.inf)
    best = inside & ((seen == seen.amax(2, keepdim=True)) | seen.isnan())
    P = points.shape[1]
    lowest = torch.where(best, torch.arange(P, device=points.device, dtype=torch.int32)[:, None], P).amin(2)
    return torch.where(lowest < P, lowest, -1)


def ball_pool(
    points: Tensor, queries: Tensor, features: Tensor, radius_sq: float, stored_radius_sq: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    (B, P, C), Q = features.shape, queries.shape[1]
    if features.numel() == 0 or Q == 0:
        winners = features.new_full((B, Q, C), -1, dtype=torch.int32)
        return features.sum(1, keepdim=True).mul(0).expand(B, Q, C), winners if keep else None
    limit = torch.tensor(radius_sq, dtype=torch.float64, device="cpu") if stored_radius_sq is None else stored_radius_sq
    parts = queries.split(max(1, _STEP_ELEMENTS // (B * P * max(C, 3))), 1)
    winners = torch.cat([_winners(points, part, features.detach(), limit.to(points.dtype)) for part in parts], 1)
    return torch.where(winners >= 0, features.gather(1, winners.clamp(min=0).long()), 0), winners if keep else None


def ball_pool_backward(grad: Tensor, winners: Tensor, P: int) -> Tensor:
    wide = torch.where(winners >= 0, grad.to(compute_type(grad.dtype)), 0)
    total = wide.new_zeros(grad.shape[0], P, grad.shape[2])
    return (total.scatter_add(1, winners.clamp(min=0).long(), wide) if P else total).to(grad.dtype)
