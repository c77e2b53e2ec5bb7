"""Farthest-point sampling, and grouping by voxel."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from onepass.points import clouds
from onepass.points.reference.pairs import clouds_of, squared


def farthest_samples(
    points: Tensor, bounds: Tensor | None, records: Tensor | None, starts: Tensor | None,
    sample_bounds: Tensor | None, start: int, total: int,
) -> Tensor:  # fmt: skip
    B, device = clouds.sizes(points, bounds).clouds, points.device
    if total == 0 or points.numel() == 0:
        return torch.full((total,), -1, device=device)
    owner, rows, flat = (
        clouds_of(points, bounds).flatten(),
        torch.arange(points[..., 0].numel()).to(device),
        points.flatten(0, -2),
    )
    cloud, nearest = owner.clamp(min=0), torch.where(owner >= 0, torch.inf, -1.0).to(points.dtype)
    firsts = bounds[:-1] if points.dim() == 2 and bounds is not None else torch.arange(B).to(device) * points.shape[-2]
    counts = torch.full((B,), total // B, device=device) if sample_bounds is None else sample_bounds.diff()
    wanted, picks = rows == (firsts + (start if starts is None else starts))[cloud], []
    for turn in range(total // B if sample_bounds is None else int(counts.max())):
        keys = nearest if turn else torch.where(owner >= 0, wanted.to(nearest.dtype), -1)
        top = keys.new_zeros(B).scatter_reduce(0, cloud, keys, "amax")
        last = torch.full_like(firsts, len(rows))
        winner = last.scatter_reduce(0, cloud, torch.where(keys == top[cloud], rows, len(rows)), "amin")
        picks.append(torch.where(winner < last, winner - (firsts if points.dim() == 3 else 0), -1))
        distance = squared(flat - flat[winner.clamp(max=len(rows) - 1)][cloud])
        nearest = torch.where(rows == winner[cloud], -1, torch.where(distance < nearest, distance, nearest))
    picked = torch.stack(picks, 1)
    return picked.flatten() if sample_bounds is None else picked[torch.arange(len(picks)).to(device) < counts[:, None]]


def _numbered(columns: Tensor) -> Tensor:
    """One int64 for each column of whole numbers, in their order. Ranks stand in for numbers that would not fit."""
    low, high = columns.amin(1), columns.amax(1)
    keys, span = torch.zeros_like(columns[0], dtype=torch.int64), 1
    for row, origin, extent in zip(columns, low, (high - low + 1).tolist(), strict=True):
        fits = extent < 2**31  # and is not NaN
        digits, base = ((row - origin).long(), int(extent)) if fits else (row.unique(return_inverse=True)[1], len(row))
        if span * base >= 2**63:
            keys, span = keys.unique(return_inverse=True)[1], len(keys)
        keys, span = keys * base + digits, span * base
    return keys


def voxel_members(points: Tensor, bounds: Tensor | None, size: float) -> tuple[Tensor, Tensor, Tensor]:
    """Every backend uses this, as sorting is nearly all the work."""
    owner, B = clouds_of(points, bounds).flatten(), clouds.sizes(points, bounds).clouds
    members = (owner >= 0).nonzero()[:, 0]
    if len(members) == 0:
        return members.new_zeros(B + 1), members.new_zeros(1), members
    real = points.flatten(0, -2)
    if len(members) < len(owner):
        owner, real = owner.index_select(0, members), real.index_select(0, members)
    real = (real.cpu() if real.is_mps else real).T.double()
    voxels = (real / real.new_full((), size)).floor()  # a GPU would multiply by the reciprocal of a plain number
    keys, order = _numbered(torch.cat([owner.to(real)[None], voxels])).to(owner).sort(stable=True)
    starts = pad(keys.diff() != 0, (1, 1), value=True).nonzero()[:, 0]
    return (
        torch.searchsorted(owner[order[starts[:-1]]], torch.arange(B + 1).to(owner)),
        starts,
        members.index_select(0, order),
    )
