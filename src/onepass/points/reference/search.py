"""Searches by brute force."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from onepass.points import clouds
from onepass.points.reference.pairs import inside_ball, pairs


def point_grid(points: Tensor, bounds: Tensor | None, radius_sq: float) -> tuple[Tensor, ...]:
    """The reference reads no grid or tree. `PointIndex` keeps none for it, so these only have the shapes of one."""
    return tuple(tensor.zero_() for tensor in clouds.empty_grid(points, bounds))


def point_tree(points: Tensor, bounds: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(tensor.zero_() for tensor in clouds.empty_tree(points, bounds))


def _least(keys: Tensor, real: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k least keys that are real and their places, the lowest first in a tie; then infinity and -1."""
    bits = keys.view(torch.int64 if keys.dtype == torch.float64 else torch.int32)  # NaN comes after infinity
    order = pad(torch.where(real, bits, torch.iinfo(bits.dtype).max).sort(stable=True).indices[..., :k], (0, k))[
        ..., :k
    ]
    found = torch.arange(k, device=keys.device) < real.sum(-1, keepdim=True)
    return torch.where(found, keys.gather(-1, order), torch.inf), torch.where(found, order, -1)


def _joined(parts: list[Tensor], points: Tensor) -> Tensor:
    return torch.cat(parts, 1) if points.dim() == 3 else torch.cat(parts, 1)[0]


def ball_neighbors(
    points: Tensor,
    queries: Tensor | None,
    point_bounds: Tensor | None,
    query_bounds: Tensor | None,
    starts: Tensor | None,
    cells: Tensor | None,
    r2: float,
    grid_r2: float,
    inclusive: bool,
    k: int,
    select: str,
) -> Tensor:
    parts = []
    for _, distance, real in pairs(points, queries, point_bounds, query_bounds):
        keys = distance if select == "nearest" else torch.zeros_like(distance)
        parts.append(_least(keys, real & inside_ball(distance, r2, inclusive), k)[1])
    return _joined(parts, points)


def ball_graph(
    points: Tensor,
    queries: Tensor | None,
    point_bounds: Tensor | None,
    query_bounds: Tensor | None,
    starts: Tensor | None,
    cells: Tensor | None,
    r2: float,
    grid_r2: float,
    inclusive: bool,
) -> tuple[Tensor, Tensor]:
    counts, edges = [], []
    for _, distance, real in pairs(points, queries, point_bounds, query_bounds):
        inside = real & inside_ball(distance, r2, inclusive)
        counts.append(inside.sum(-1))
        edges.append(inside.nonzero())
    cloud, _, indices = torch.cat(edges).unbind(1)
    return pad(torch.cat(counts, 1).flatten().cumsum(0), (1, 0)), indices[cloud.sort(stable=True).indices]


def nearest_neighbors(
    points: Tensor,
    queries: Tensor | None,
    point_bounds: Tensor | None,
    query_bounds: Tensor | None,
    records: Tensor | None,
    boxes: Tensor | None,
    k: int,
) -> tuple[Tensor, ...]:
    parts = [_least(distance, real, k) for _, distance, real in pairs(points, queries, point_bounds, query_bounds)]
    return tuple(_joined(list(each), points) for each in zip(*parts, strict=True))
