"""Farthest-point sampling, and grouping by voxel."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from onepass.points import clouds
from onepass.points.arguments import (
    FarthestSamples,
)
from onepass.points.reference.pairs import clouds_of, lengths


def farthest_samples(args: FarthestSamples) -> Tensor:
    points, bounds, _, starts, sample_bounds, start, total = args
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
        distance = lengths(flat - flat[winner.clamp(max=len(rows) - 1)][cloud])
        nearest = torch.where(rows == winner[cloud], -1, torch.where(distance < nearest, distance, nearest))
    picked = torch.stack(picks, 1)
    return picked.flatten() if sample_bounds is None else picked[torch.arange(len(picks)).to(device) < counts[:, None]]


def _extents(columns: Tensor) -> tuple[Tensor, list[float]]:
    low = columns.amin(1, keepdim=True)
    return low, (columns.amax(1) - low[:, 0] + 1).tolist()


def _numbered(columns: Tensor, low: Tensor, extents: list[float]) -> Tensor:
    """One integer for each column of whole numbers, in their order. Ranks stand in for numbers that would not fit."""
    if math.prod(extents) < 2**53:  # which float64 counts exactly
        keys, *others = columns.sub_(low)
        for row, extent in zip(others, extents[1:], strict=True):
            keys = torch.add(row, keys, alpha=extent)
        return keys.int() if math.prod(extents) < 2**31 else keys.long()  # fewer bits shorten the sort
    keys = torch.zeros_like(columns[0], dtype=torch.int64)
    for row in columns:
        keys = keys.unique(return_inverse=True)[1] * len(row) + row.unique(return_inverse=True)[1]
    return keys


def voxel_members(points: Tensor, bounds: Tensor | None, size: float) -> tuple[Tensor, Tensor, Tensor]:
    """Every backend uses this, as sorting is nearly all the work."""
    B, device, members = clouds.sizes(points, bounds).clouds, points.device, None
    flat = (points.cpu() if points.is_mps else points).flatten(0, -2).T
    flat = flat.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    columns = flat.div_(flat.new_full((), size)).floor_()  # a GPU would multiply by the reciprocal of a plain number
    if B > 1 or bounds is not None or not columns.numel() or not math.isfinite(sum((seen := _extents(columns))[1])):
        owner = clouds_of(points, bounds).flatten()
        members = (owner >= 0).nonzero()[:, 0]
        if len(members) == 0:
            return members.new_zeros(B + 1), members.new_zeros(1), members
        columns = torch.cat([owner.to(columns)[None], columns]).index_select(1, members.to(columns.device))
        seen = _extents(columns)
    keys, order = _numbered(columns, *seen).to(device).sort(stable=True)
    starts, numbers = pad(keys.diff() != 0, (1, 1), value=True).nonzero()[:, 0], torch.arange(B + 1, device=device)
    if members is None:
        return numbers * (len(starts) - 1), starts, order
    members = members.index_select(0, order)
    return torch.searchsorted(owner[members[starts[:-1]]], numbers), starts, members
