"""The public farthest-point sampling."""

import torch
from torch import Tensor

from onepass.points import clouds, operators
from onepass.points.clouds import Ragged
from onepass.points.constants import MAX_POINTS
from onepass.points.index import PointIndex, Search, search
from onepass.runtime import checks, shards


def _check_sizes(found: Search, count: int, start: int | Tensor, counts: Tensor | None) -> None:
    """An empty cloud of a ragged batch has nothing to give, and no start."""
    P, bounds = found.points.shape[-2], found.point_bounds
    if bounds is not None and clouds.readable(bounds):
        sizes = bounds if found.points.dim() == 3 else bounds.diff()
        P = int(sizes[sizes > 0].min()) if sizes.any() else max(count, P)
    else:
        sizes = None
    if counts is not None:
        each = torch.full_like(counts, P) if sizes is None else sizes
        if (wrong := ((each > 0) & (counts > each)).nonzero()).numel():
            at = int(wrong[0])
            raise ValueError(
                f"count[{at}] must be at most the size of its cloud, {int(each[at])}, got {int(counts[at])}"
            )
    elif count > P:
        raise ValueError(f"count must be at most the number of points in a cloud, {P}, got {count}")
    if not isinstance(start, Tensor):
        if count and start >= P:
            raise ValueError(f"start must be below the number of points in a cloud, {P}, got {start}")
    elif count and clouds.readable(start):
        sizes = torch.full_like(start, P) if sizes is None else sizes
        if (wrong := ((sizes > 0) & ((start < 0) | (start >= sizes))).nonzero()).numel():
            at = int(wrong[0])
            raise ValueError(f"start[{at}] must be from 0 to {int(sizes[at]) - 1}, got {int(start[at])}")


def sampled(found: Search, count: int, start: int | Tensor = 0) -> Tensor:
    """With no checks: clouds that run out of points end in -1."""
    points, _, bounds, _ = found.constants
    if any(shards.is_sharded(each) for each in (points, bounds, start)):

        def mine(points: Tensor, bounds: Tensor | None, starts: Tensor | None) -> Tensor:
            return sampled(Search(points, None, bounds, None, None), count, start if starts is None else starts)

        given = points, bounds, start if isinstance(start, Tensor) else None
        return shards.on_shards(mine, given, shards.Rule(0, [int(found.points.dim() == 3)] * 3))
    B, (records, _) = clouds.sizes(found.points, bounds).clouds, found.tree()
    starts, first = (start, 0) if isinstance(start, Tensor) else (None, start)
    return operators.farthest_samples(points, bounds, records, starts, None, first, B * count).view(B, count)


def farthest_points(
    points: Tensor | PointIndex,
    count: int | Tensor,
    *,
    start: int | Tensor = 0,
    point_lengths: Tensor | None = None,
    point_offsets: Tensor | None = None,
) -> Tensor:
    """(B, count) different indices: `start`, then each time the point farthest from all so far, the lowest in a tie.

    `start` counts within a cloud, and may be a tensor (B,). So may `count`: rows then end in -1, and reading it from
    a GPU is a sync. Points that are not finite are never chosen. An empty cloud gives -1, as does one that runs out of
    points where that could not be seen without a sync.
    """
    found = search(points, None, Ragged(point_lengths, point_offsets))
    B, counts = clouds.sizes(found.points, found.point_bounds).clouds, None
    if isinstance(count, Tensor):
        checks.companion("count", count, clouds.INTEGERS, (B,), "points", count if count.is_cpu else found.points)
        counts = count.cpu()
        checks.count("count", int(counts.min()) if B else 0)
        count = int(counts.max()) if B else 0
    count = checks.count("count", count, MAX_POINTS)
    if isinstance(start, Tensor):
        checks.companion("start", start, clouds.INTEGERS, (B,), "points", start if start.is_cpu else found.points)
    else:
        start = checks.count("start", start, MAX_POINTS)
    given = point_lengths if point_offsets is None else point_offsets  # perhaps on the CPU, where they can be read
    _check_sizes(found if given is None else found._replace(point_bounds=given), count, start, counts)
    if B * count > MAX_POINTS:
        raise ValueError(f"count must be at most {MAX_POINTS // B} for {B} clouds, got {count}")
    if isinstance(start, Tensor):
        start = clouds.sent(start, found.points.device)
    indices = sampled(found, count, start)
    if counts is not None:  # fewer samples are the first of more
        wanted = clouds.sent(counts, indices.device)[:, None]
        indices = indices.masked_fill(torch.arange(count, device=indices.device) >= wanted, -1)
    return indices[0] if found.points.dim() == 2 and found.point_bounds is None else indices
