"""Searches by brute force."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from onepass.points import clouds
from onepass.points.arguments import (
    BallGraph,
    BallNeighbors,
    ManhattanNeighbors,
    NearestNeighbors,
)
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


def ball_neighbors(args: BallNeighbors) -> Tensor:
    parts = []
    for _, distance, real in pairs(args):
        keys = distance if args.select == "nearest" else torch.zeros_like(distance)
        _, indices = _least(keys, real & inside_ball(distance, args.radius_sq, args.inclusive), args.k)
        parts.append(indices)
    return _joined(parts, args.points)


def ball_graph(args: BallGraph) -> tuple[Tensor, Tensor]:
    counts, edges = [], []
    for _, distance, real in pairs(args):
        inside = real & inside_ball(distance, args.radius_sq, args.inclusive)
        counts.append(inside.sum(-1))
        edges.append(inside.nonzero())
    cloud, _, indices = torch.cat(edges).unbind(1)
    return pad(torch.cat(counts, 1).flatten().cumsum(0), (1, 0)), indices[cloud.sort(stable=True).indices]


def nearest_neighbors(args: NearestNeighbors | ManhattanNeighbors, norm: int = 2) -> tuple[Tensor, ...]:
    parts = [_least(distance, real, args.k) for _, distance, real in pairs(args, norm=norm)]
    return tuple(_joined(list(each), args.points) for each in zip(*parts, strict=True))


def manhattan_neighbors(args: ManhattanNeighbors) -> tuple[Tensor, ...]:
    return nearest_neighbors(args, norm=1)
