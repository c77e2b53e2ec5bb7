"""Benchmarks of the point-cloud ops, on points that are uniform in the unit cube."""

import importlib
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

import onepass
from onepass.bench.case import Case, Race, bound, compiled

Sizes = tuple[int, int, int, int, float]  # B, P, Q, C and the radius

_SIZES: list[Sizes] = [
    (4, 512, 64, 32, 0.12), (32, 1024, 512, 64, 0.2), (8, 24000, 6000, 64, 0.07), (1, 10**6, 250_000, 64, 0.02),
]  # fmt: skip
_LARGEST_MASKED = {"cuda": 2**31, "cpu": 2**26}  # elements of the (B, Q, P, C) tensor that composed PyTorch makes
_LARGEST_SCANNED = 2**31  # pairs


def _masked(points: Tensor, queries: Tensor, features: Tensor, radius: float) -> Tensor:
    inside = (queries[:, :, None] - points[:, None]).square().sum(-1, keepdim=True) <= radius * radius
    return torch.where(inside.any(2), torch.where(inside, features[:, None], -torch.inf).amax(2), 0)


def _with_tree(points: Tensor, queries: Tensor, features: Tensor, radius: float) -> list[Any]:
    """SciPy's search and NumPy's pooling. Every query is a point of the cloud, so no ball is empty."""
    pooled = []
    for cloud, centres, values in zip(points.numpy(), queries.numpy(), features.numpy(), strict=True):
        tree = importlib.import_module("scipy.spatial").cKDTree(cloud)
        balls = tree.query_ball_point(centres, radius, workers=torch.get_num_threads(), return_sorted=False)
        starts = np.cumsum([0, *map(len, balls[:-1])])
        pooled.append(np.maximum.reduceat(values[np.concatenate(balls)], starts))
    return pooled


def _wrong_share(result: Tensor, points: Tensor, queries: Tensor, features: Tensor, radius: float) -> float:
    """Of 32 queries, how many fall outside what float64 gives for radii a millionth smaller and larger."""
    wrong = 0
    for q in torch.linspace(0, queries.shape[1] - 1, 32).long().tolist():
        distances = (points[-1].double() - queries[-1, q]).norm(dim=1)
        low, high = (features[-1, distances <= radius * factor].amax(0) for factor in (1 - 1e-6, 1 + 1e-6))
        wrong += not ((low <= result[-1, q]) & (result[-1, q] <= high)).all()
    return wrong / 32


def _pool(sizes: Sizes, device: torch.device) -> Race:
    B, P, Q, C, radius = sizes
    points, features = torch.rand(B, P, 3, device=device), torch.randn(B, P, C, device=device)
    args = points, points[:, :Q].contiguous(), features, radius
    peers: dict[str, Any] = {"floor": lambda: torch.randn(B * (P + Q) * (C + 3) // 2, device=device).clone}
    if B * P * Q * C <= _LARGEST_MASKED[device.type]:
        peers |= {"eager": lambda: bound(_masked, *args), "compiled": lambda: bound(compiled(_masked), *args)}
    if device.type == "cuda" and B * P * Q <= _LARGEST_SCANNED:
        peers["scan"] = lambda: bound(importlib.import_module("onepass.bench.scan").scan, *args)
    if device.type == "cpu" and find_spec("scipy"):
        peers["cKDTree"] = lambda: bound(_with_tree, *args)
    return Race(partial(onepass.ball_pool, *args), lambda: _wrong_share(onepass.ball_pool(*args), *args), 0, peers)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    sizes = _SIZES if device.type == "cuda" else _SIZES[:3]
    for B, P, Q, C, radius in [_SIZES[0], _SIZES[2 if device.type == "cuda" else 1]] if quick else sizes:
        yield Case("ball_pool", f"{B}x{P}x{Q}x{C}, r {radius}", partial(_pool, (B, P, Q, C, radius), device))
