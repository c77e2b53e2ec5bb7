"""Benchmarks of pooling over balls. Points are uniform in the unit cube, unless a case says otherwise."""

import importlib
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

import onepass
from onepass.bench.case import Case, Race, bound, compiled, relative_error

Sizes = tuple[int, int, int, int, float]  # B, P, Q, C and the radius

_SIZES: list[Sizes] = [
    (4, 512, 64, 32, 0.12),
    (32, 1024, 512, 64, 0.2),
    (8, 24000, 6000, 64, 0.07),
    (1, 10**6, 250_000, 64, 0.02),
]
_TEN_TIMES: Sizes = (1, 10**7, 2_500_000, 64, 0.00928)  # at the density of the last
_LARGEST_MASKED = {"cuda": 2**31, "cpu": 2**26}  # elements of the (B, Q, P, C) tensor that composed PyTorch makes
_LARGEST_SCANNED = 2**31  # pairs


def _label(sizes: Sizes) -> str:
    return f"{'x'.join(map(str, sizes[:4]))}, r {sizes[4]}"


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


def _backward(sizes: Sizes, reduce: str, device: torch.device) -> Race:
    B, P, Q, C, radius = sizes
    points, features = torch.rand(B, P, 3, device=device), torch.randn(B, P, C, device=device, requires_grad=True)
    forward = partial(onepass.ball_pool, points, points[:, :Q].contiguous(), features, radius, reduce=reduce)
    pooled, grad = forward(), torch.rand(B, Q, C, device=device)
    ours = partial(torch.autograd.grad, pooled, features, grad, retain_graph=True)

    def error() -> float:
        """A maximum and a mean both scale with the features, so these two inner products are equal."""
        return relative_error([(ours()[0].double() * features).sum((0, 1))], [(grad.double() * pooled).sum((0, 1))])

    return Race(ours, error, 1e-5, {"forward": lambda: forward})


def lidar(device: torch.device) -> Tensor:
    angle, distance = torch.rand(2, 1, 120_000, device=device)
    return torch.nn.functional.pad(torch.view_as_real(torch.polar(80**distance, 2 * torch.pi * angle)), (0, 1))


def _lidar(device: torch.device) -> Race:
    """A plane seen from one spot, beside an even plane with as many neighbours in all."""
    points, features = lidar(device), torch.randn(1, 120_000, 64, device=device)
    mean_count = onepass.ball_pool(points, points, features, 0.5, return_counts=True)[1].double().mean()
    even = torch.rand_like(points) * torch.tensor([1, 1, 0], device=device)
    even *= (120_000 * torch.pi * 0.5**2 / mean_count).sqrt()
    ours = partial(onepass.ball_pool, points, points, features, 0.5)
    peers: dict[str, Any] = {"even": lambda: bound(onepass.ball_pool, even, even, features, 0.5)}
    return Race(ours, lambda: _wrong_share(ours(), points, points, features, 0.5), 0, peers)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    sizes = _SIZES if device.type == "cuda" else _SIZES[:3]
    for B, P, Q, C, radius in [_SIZES[0], _SIZES[2 if device.type == "cuda" else 1]] if quick else sizes:
        yield Case("ball_pool", _label((B, P, Q, C, radius)), partial(_pool, (B, P, Q, C, radius), device))
    if quick or device.type != "cuda":
        return
    yield Case("ball_pool", _label(_TEN_TIMES), partial(_pool, _TEN_TIMES, device))
    yield Case("ball_pool, lidar", _label((1, 120_000, 120_000, 64, 0.5)), partial(_lidar, device))
    for reduce in "max", "mean":
        for each in sizes[1:]:
            yield Case(f"ball_pool backward, {reduce}", _label(each), partial(_backward, each, reduce, device))


def _set_abstraction(sizes: Sizes, sampling: bool, device: torch.device) -> Race:
    """Beside the same layer on the first 32 neighbours, grouped. Both give gradients to features and parameters."""
    B, P, Q, C, radius = sizes
    layer = onepass.nn.SetAbstraction(C, C, radius, Q).to(device)
    points, features = torch.rand(B, P, 3, device=device), torch.randn(B, P, C, device=device, requires_grad=True)
    given, grad = None if sampling else points[:, :Q].contiguous(), torch.randn(B, Q, C, device=device)

    def grouped(layer: Any, features: Tensor, queries: Tensor | None = given, k: int = 32) -> Tensor:
        queries = onepass.gather_neighbors(points, onepass.farthest_points(points, Q)) if queries is None else queries
        near = onepass.ball_query(points, queries, radius, k, select="first")
        near = torch.where(near >= 0, near, near[..., :1])
        offsets = (onepass.gather_neighbors(points, near) - queries[:, :, None]).to(features.dtype) / radius
        lifted = layer.linear(onepass.gather_neighbors(features, near)).flatten(0, 2)
        lifted = lifted.addmm_(offsets.flatten(0, 2), layer.position_weight).view(*near.shape, C)
        return layer.mlp(lifted.max(2).values + layer.bias)

    def trained(forward: Any) -> Any:
        return lambda: torch.autograd.grad(forward(), [features, *layer.parameters()], grad)

    def error() -> float:
        queries, got = layer(points, features, given)
        return relative_error(
            [got[:, :16]], [grouped(deepcopy(layer).double(), features.double(), queries[:, :16], 256)]
        )

    peers: dict[str, Any] = {"grouped": lambda: trained(partial(grouped, layer, features))}
    return Race(trained(lambda: layer(points, features, given)[1]), error, 1e-5, peers)


def set_abstraction(device: torch.device, quick: bool) -> Iterator[Case]:
    sizes: Sizes = (8, 24000, 6000, 128, 0.07) if device.type == "cuda" else (2, 4096, 1024, 128, 0.125)
    for sampling in [False] if quick else [False, True]:
        shape, build = _label(sizes) + ", sampling" * sampling, partial(_set_abstraction, sizes, sampling, device)
        yield Case("SetAbstraction forward + backward", shape, build, memory=True)
