"""Benchmarks of searching, sampling and reading at indices. Points are uniform in the unit cube, but for "lidar"."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import onepass
from onepass.bench.case import Case, Race, Timed, bound, compiled, copying, relative_error
from onepass.bench.points import lidar

_CHECKED = 32  # queries of the last cloud that are compared with float64
_CHUNK = 1 << 28  # distances that PyTorch's search holds at once


def _scale(device: torch.device) -> tuple[int, int, int, float]:
    """B, P, Q and a radius for about 32 neighbours."""
    return (8, 24000, 6000, 0.07) if device.type == "cuda" else (2, 4096, 1024, 0.125)


def _distances(points: Tensor, queries: Tensor) -> Tensor:
    return (queries[-1, :_CHECKED, None].double() - points[-1]).square().sum(-1)


def _waited(run: Timed, device: torch.device) -> Timed:
    """An op that syncs cannot go in a CUDA graph, so the host times it."""
    return lambda: (run(), torch.get_device_module(device).synchronize())


def _topk(points: Tensor, queries: Tensor, k: int) -> list[Any]:
    step = max(1, _CHUNK // points[..., 0].numel())
    return [torch.cdist(some, points).topk(k, largest=False) for some in queries.split(step, 1)]


def _scipy(method: str, points: Tensor, queries: Tensor, *args: Any) -> Timed | None:
    if not (points.is_cpu and find_spec("scipy")):
        return None
    tree, pairs = (
        importlib.import_module("scipy.spatial").cKDTree,
        list(zip(points.numpy(), queries.numpy(), strict=True)),
    )
    return lambda: [getattr(tree(cloud), method)(some, *args, workers=torch.get_num_threads()) for cloud, some in pairs]


def _knn(B: int, P: int, k: int, uneven: bool, device: torch.device, axes: int = 3) -> Race:
    points = lidar(device) if uneven else torch.rand(B, P, axes, device=device)
    ours, brute = partial(onepass.knn, points, None, k), B * P * P <= (2**34 if device.type == "cuda" else 2**26)
    true = _distances(points, points).topk(k + 1, largest=False).values[:, 1:]
    peers: dict[str, Any] = {
        "cdist + topk": lambda: bound(_topk if brute else None, points, points, k + 1),
        "cKDTree": lambda: _scipy("query", points, points, k + 1) if axes == 3 else None,
    }
    return Race(ours, lambda: relative_error([ours()[0][-1, :_CHECKED]], [true]), 1e-6, peers)


def knn(device: torch.device, quick: bool) -> Iterator[Case]:
    shapes = [(*_scale(device)[:2], 16, False), (1, 120_000, 16, True), (32, 1024, 16, False), (1, 10**6, 16, False)]
    for B, P, k, uneven in shapes[: 1 if quick else None if device.type == "cuda" else 2]:
        yield Case("knn", f"{B}x{P}, k {k}{', lidar' * uneven}", partial(_knn, B, P, k, uneven, device))
    for B, P in [] if quick else [(32, 1024), (1, 100_000 if device.type == "cuda" else 8192)]:
        yield Case("knn", f"{B}x{P}, k 20, 64 axes", partial(_knn, B, P, 20, False, device, 64), memory=True)


def _chamfer_by_cdist(x: Tensor, y: Tensor) -> Tensor:
    distances = torch.cdist(x, y)
    return distances.min(2).values.square().mean() + distances.min(1).values.square().mean()


def _chamfer(B: int, P: int, device: torch.device) -> Race:
    x, y = (torch.rand(B, P, 3, device=device) for _ in range(2))

    def both_ways(loss: Callable[[Tensor, Tensor], Tensor], step: int) -> list[Any]:
        """`step` clouds at a time, so that PyTorch's distances fit in memory."""
        parts = [[part.detach().requires_grad_() for part in each.split(step)] for each in (x, y)]
        return [torch.autograd.grad(loss(*pair), pair) for pair in zip(*parts, strict=True)]

    true = _chamfer_by_cdist(x[-1:].double(), y[-1:].double())
    peers: dict[str, Any] = {"eager": lambda: bound(both_ways, _chamfer_by_cdist, max(1, _CHUNK // P**2))}
    ours = partial(both_ways, onepass.chamfer_distance, B)
    return Race(ours, lambda: relative_error([onepass.chamfer_distance(x[-1:], y[-1:])], [true]), 1e-6, peers)


def chamfer_distance(device: torch.device, quick: bool) -> Iterator[Case]:
    B, P = (32, 16384) if device.type == "cuda" and not quick else (2, 2048)
    yield Case("chamfer_distance, both ways", f"{B}x{P}", partial(_chamfer, B, P, device))


def _ball(select: str, device: torch.device) -> Race:
    B, P, Q, radius = _scale(device)
    points, queries = torch.rand(B, P, 3, device=device), torch.rand(B, Q, 3, device=device)
    true = (_distances(points, queries) <= radius * radius).sum(1)
    if select == "all":
        graph = partial(onepass.radius_graph, points, queries, radius)
        peers: dict[str, Any] = {"cKDTree": lambda: _scipy("query_ball_point", points, queries, radius)}
        return Race(
            _waited(graph, device),
            lambda: relative_error([graph()[0].diff()[-Q:][:_CHECKED]], [true.double()]),
            0,
            peers,
        )
    ours = partial(onepass.ball_query, points, queries, radius, 32, select=select)
    found, peers = (ours()[-1, :_CHECKED] >= 0).sum(1), {"cdist + topk": lambda: bound(_topk, points, queries, 32)}
    return Race(ours, lambda: relative_error([found], [true.clamp(max=32).double()]), 0, peers)


def ball_query(device: torch.device, quick: bool) -> Iterator[Case]:
    for select in ["nearest"] if quick else ["nearest", "first"]:
        yield Case(
            "ball_query", "{}x{}x{}, r {}, {} 32".format(*_scale(device), select), partial(_ball, select, device)
        )


def radius_graph(device: torch.device, quick: bool) -> Iterator[Case]:
    shape = "{}x{}x{}, r {}".format(*_scale(device))
    yield Case("radius_graph", shape, partial(_ball, "all", device), host=device.type == "cuda")


def _sampled(points: Tensor, count: int) -> Tensor:
    nearest, picks = torch.full_like(points[..., 0], torch.inf), [points.new_zeros(len(points), 1, dtype=torch.int64)]
    for _ in range(count - 1):
        nearest = nearest.minimum((points - points.take_along_dim(picks[-1][..., None], 1)).square().sum(-1))
        picks.append(nearest.argmax(1, keepdim=True))
    return torch.cat(picks, 1)


def _farthest(B: int, P: int, count: int, device: torch.device) -> Race:
    points = torch.rand(B, P, 3, device=device)
    ours, true = partial(onepass.farthest_points, points, count), _sampled(points[-1:].double(), _CHECKED)
    peers: dict[str, Any] = {"eager": lambda: bound(_sampled if count <= 1024 else None, points, count)}
    return Race(ours, lambda: (ours()[-1:, :_CHECKED] != true).double().mean().item(), 0, peers)


def farthest_points(device: torch.device, quick: bool) -> Iterator[Case]:
    shapes = [(8, 1024, 256), (8, 4096, 1024), (8, 24000, 1024), (8, 24000, 6000), (1, 10**6, 4096)]
    for shape in shapes[: 1 if quick else None if device.type == "cuda" else 3]:
        yield Case("farthest_points", "{}x{}, {} samples".format(*shape), partial(_farthest, *shape, device))


def _voxel_means(points: Tensor, size: float, features: Tensor) -> list[Tensor]:
    x, y, z = (points.double() / size).long().unbind(1)
    _, voxel, counts = (x << 40 | y << 20 | z).unique(return_inverse=True, return_counts=True)
    return [t.new_zeros(len(counts), t.shape[1]).index_add_(0, voxel, t) / counts[:, None] for t in (points, features)]


def _voxels(P: int, size: float, device: torch.device) -> Race:
    points, features = torch.rand(P, 3, device=device), torch.randn(P, 64, device=device)
    ours, true = (
        partial(onepass.voxel_downsample, points, size, features),
        _voxel_means(points.double(), size, features.double()),
    )
    peers: dict[str, Any] = {"eager": lambda: _waited(partial(_voxel_means, points, size, features), device)}
    return Race(_waited(ours, device), lambda: relative_error(ours()[:2], true), 1e-6, peers)


def voxel_downsample(device: torch.device, quick: bool) -> Iterator[Case]:
    P, size = (10**6, 2**-6) if device.type == "cuda" else (10**5, 2**-5)
    yield Case(
        "voxel_downsample", f"{P}x64, size {size}", partial(_voxels, P, size, device), host=device.type == "cuda"
    )


def _gathered(features: Tensor, indices: Tensor) -> Tensor:
    return features[torch.arange(len(features), device=features.device)[:, None, None], indices]


def _interpolated(points: Tensor, queries: Tensor, features: Tensor) -> Tensor:
    distances, near = torch.cdist(queries, points).topk(3, largest=False)
    weights = 1 / distances
    return (_gathered(features, near) * (weights / weights.sum(2, keepdim=True))[..., None]).sum(2)


def _interpolate(device: torch.device) -> Race:
    B, Q, P, _ = _scale(device)
    args = torch.rand(B, P, 3, device=device), torch.rand(B, Q, 3, device=device), torch.randn(B, P, 64, device=device)
    ours, true = (
        partial(onepass.interpolate, *args),
        _interpolated(args[0].double(), args[1][:, :8].double(), args[2].double()),
    )
    return Race(
        ours, lambda: relative_error([ours()[:, :8]], [true]), 1e-6, {"eager": lambda: bound(_interpolated, *args)}
    )


def interpolate(device: torch.device, quick: bool) -> Iterator[Case]:
    yield Case("interpolate", "{0}x{2}x{1}x64".format(*_scale(device)), partial(_interpolate, device))


def _indexed(name: str, device: torch.device) -> Race:
    B, P, Q, _ = _scale(device)
    args = torch.randn(B, P, 64, device=device), torch.randint(P, (B, Q, 32), device=device)
    ours, eager = (
        partial(getattr(onepass, name), *args),
        _gathered if "gather" in name else lambda *a: _gathered(*a).amax(2),
    )
    peers: dict[str, Any] = {
        "floor": lambda: copying(ours().nbytes + args[0].nbytes + args[1].nbytes, device),
        "eager": lambda: bound(eager, *args),
        "compiled": lambda: bound(compiled(eager), *args),
    }
    return Race(ours, lambda: relative_error([ours()], [eager(args[0].double(), args[1])]), 0, peers)


def indexed(name: str, device: torch.device, quick: bool) -> Iterator[Case]:
    yield Case(name, "{}x{}x{}x64, k 32".format(*_scale(device)), partial(_indexed, name, device))
