"""Pooling the features at given indices. An index outside its cloud reads NaN."""

import math

import torch
from torch import Tensor

from onepass.points.arguments import (
    PoolLists,
    PoolListsBackward,
)
from onepass.runtime.layout import compute_type


def _edges(indices: Tensor, offsets: Tensor | None, B: int, P: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """For each index its list, its row in the batch or else B * P, and whether it counts; and the number of lists."""
    places = torch.arange(indices.numel(), device=indices.device)
    if offsets is None:
        count, owner = math.prod(indices.shape[:-1]), places // max(indices.shape[-1], 1)
    else:
        count = len(offsets) - 1
        owner = (torch.searchsorted(offsets.contiguous(), places, right=True) - 1).clamp(0, max(count - 1, 0))
    flat = indices.flatten()
    rows = torch.where((0 <= flat) & (flat < P), flat + owner // max(count // max(B, 1), 1) * P, B * P)
    return owner, rows, flat != -1, count


def _sums(values: Tensor, owner: Tensor, count: int) -> Tensor:
    total = values.new_full((count, values.shape[1]), -0.0)
    if values.is_cuda:  # where index_add is atomic, so that it adds in any order and flushes subnormals
        return total.index_put((owner,), values, accumulate=True)
    return total.index_add(0, owner, values)


def pool_lists(args: PoolLists) -> tuple[Tensor, Tensor | None, Tensor]:
    features, indices, offsets, weights, reduce, _ = args
    B, (P, C) = math.prod(features.shape[:-2]), features.shape[-2:]
    owner, rows, real, count = _edges(indices, offsets, B, P)
    table = torch.nn.functional.pad(
        features.flatten(0, -2).to(compute_type(features.dtype)), (0, 0, 0, 1), value=torch.nan
    )
    counts, winners = owner.new_zeros(count).index_add(0, owner, real.long()), None
    shape = (*features.shape[:-2], indices.shape[-2] if offsets is None else count // max(B, 1), C)
    if reduce in ("sum", "mean"):
        values = torch.where(real[:, None], table[rows], -0.0)
        values = values if weights is None else values * torch.where(real, weights.flatten(), 1)[:, None]
        gathering = offsets is None and indices.shape[-1] == 1  # which adds nothing, so keeps every bit
        pooled = values if gathering else _sums(values, owner, count)
        pooled = pooled / counts.clamp(min=1)[:, None] if reduce == "mean" else pooled
    else:
        seen = torch.where(real[:, None], table.detach()[rows] * (1 if reduce == "max" else -1), -torch.inf)
        spread, nan = owner[:, None].expand_as(seen), seen.isnan()
        top = seen.new_full((count, C), -torch.inf).scatter_reduce(0, spread, seen.masked_fill(nan, torch.inf), "amax")
        has_nan = torch.zeros_like(top).index_add(0, owner, nan.to(top.dtype)) > 0
        best = real[:, None] & torch.where(has_nan[owner], nan, seen == top[owner])
        lowest = owner.new_full((count, C), B * P).scatter_reduce(
            0, spread, torch.where(best, rows[:, None], B * P), "amin"
        )
        pooled, winners = table.gather(0, lowest), torch.where(lowest < B * P, lowest, -1).int().view(shape)
    return torch.where(counts[:, None] > 0, pooled, 0).to(features.dtype).view(shape), winners, counts.view(shape[:-1])


def pool_lists_backward(args: PoolListsBackward) -> Tensor:
    grad, indices, offsets, weights, counts, P = args
    B, wide = math.prod(grad.shape[:-2]), grad.to(compute_type(grad.dtype))
    owner, rows, _, _ = _edges(indices, offsets, B, P)
    values = (wide if counts is None else wide / counts.clamp(min=1)[..., None]).flatten(0, -2)[owner]
    values = values if weights is None else values * weights.reshape(-1, 1)
    total = wide.new_zeros(B * P + 1, grad.shape[-1]).index_add(0, rows, values)
    return total[:-1].view(*grad.shape[:-2], P, grad.shape[-1]).to(grad.dtype)
