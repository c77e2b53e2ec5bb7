"""Stands in for `torch_cluster`, as that behaves on a GPU: packed clouds, told apart by a sorted `batch` vector.

`num_workers` is ignored, as PyTorch's threads are used. TorchScript reaches the same code through operators.
"""

import torch
from torch import Tensor

from onepass.integrations import _edges
from onepass.points import clouds
from onepass.points.clouds import plain_number
from onepass.points.constants import MAX_NEIGHBOURS
from onepass.runtime import checks
from onepass.runtime.operator import define_alias

__all__ = ["fps", "grid_cluster", "knn", "knn_graph", "nearest", "radius", "radius_graph"]


def _offsets(batch_size: int | None, **batches: tuple[Tensor | None, Tensor]) -> list[Tensor | None]:
    """For each batch vector, which comes with its points."""
    given = {name: pair for name, pair in batches.items() if pair[0] is not None}
    top = 0
    for name, (batch, points) in given.items():
        checks.companion(name, batch, clouds.INTEGERS, points.shape[:1], "its points", points)
        if batch is not None and len(batch):
            first, last, falls = torch.stack([batch[0], batch[-1], (batch.diff() < 0).sum()]).tolist()
            if falls or first < 0:
                raise ValueError(f"{name} must be sorted and not negative, got {falls} falls and a start of {first}")
            top = max(top, last)
    count = top + 1 if batch_size is None else checks.count("batch_size", plain_number(batch_size))
    if count <= top:
        raise ValueError(f"batch_size must be above the last cloud's number, {top}, got {count}")
    if count == 1:
        return [None] * len(batches)
    if missing := [name for name in batches if name not in given]:
        raise ValueError(f"{missing[0]} must be a tensor when there are {count} clouds, got None")
    numbers = torch.arange(count + 1, device=next(iter(given.values()))[1].device)
    return [torch.searchsorted(batch.contiguous(), numbers) for batch, _ in given.values() if batch is not None]


def _flowing(edges: Tensor, flow: str) -> Tensor:
    if flow not in ["source_to_target", "target_to_source"]:
        raise ValueError('flow must be "source_to_target" or "target_to_source", got \'' + flow + "'")
    return edges.flip(0) if flow == "source_to_target" else edges


def _radius(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
    r: float,
    most: int,
    without_loops: bool,
) -> Tensor:
    x, y = _edges.pair(x, y)
    ours, theirs = _offsets(batch_size, batch_x=(batch_x, x), batch_y=(batch_y, y))
    return _edges.radius(x, y, ours, theirs, plain_number(r), plain_number(most), without_loops)


def _knn(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    batch_size: int | None,
    k: int,
    cosine: bool,
    without_loops: bool,
) -> Tensor:
    k, (x, y) = checks.count("k", plain_number(k), MAX_NEIGHBOURS - without_loops), _edges.pair(x, y)
    ours, theirs = _offsets(batch_size, batch_x=(batch_x, x), batch_y=(batch_y, y))
    edges = _edges.knn(x, y, ours, theirs, k + without_loops, cosine)
    return edges[:, edges[0] != edges[1]] if without_loops else edges


def _nearest(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    x, y = _edges.pair(x, y)
    ours, theirs = _offsets(None, batch_x=(batch_x, x), batch_y=(batch_y, y))
    return _edges.nearest(x, y, ours, theirs)


def _fps(
    src: Tensor, batch: Tensor | None, batch_size: int | None, ptr: Tensor | None, ratio: Tensor, random: bool
) -> Tensor:
    src = _edges.points("src", src)
    if ptr is None:
        (ptr,) = _offsets(batch_size, batch=(batch, src))
    return _edges.fps(src, torch.tensor([0, len(src)]) if ptr is None else ptr, ratio.to(src), random)


_PAIR = "Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y"
define_alias(f"cluster_radius({_PAIR}, int? batch_size, float r, int most, bool without_loops) -> Tensor", _radius)
define_alias(f"cluster_knn({_PAIR}, int? batch_size, int k, bool cosine, bool without_loops) -> Tensor", _knn)
define_alias(f"cluster_nearest({_PAIR}) -> Tensor", _nearest)
define_alias(
    "cluster_fps(Tensor src, Tensor? batch, int? batch_size, Tensor? ptr, Tensor ratio, bool random) -> Tensor", _fps
)
define_alias("cluster_grid(Tensor pos, Tensor size, Tensor? start, Tensor? end) -> Tensor", _edges.grid_cluster)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """(2, E): rows of `y`, over the first rows of `x` that are strictly within `r` of them."""
    args = x, y, batch_x, batch_y, batch_size, r, max_num_neighbors, ignore_same_index
    return torch.ops.onepass.cluster_radius(*args) if torch.jit.is_scripting() else _radius(*args)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    return _flowing(radius(x, x, r, batch, batch, max_num_neighbors, num_workers, batch_size, not loop), flow)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): rows of `y`, over the k rows of `x` that are nearest them, in order."""
    args = x, y, batch_x, batch_y, batch_size, k, cosine, False
    return torch.ops.onepass.cluster_knn(*args) if torch.jit.is_scripting() else _knn(*args)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    args = x, x, batch, batch, batch_size, k, cosine, not loop
    return _flowing(torch.ops.onepass.cluster_knn(*args) if torch.jit.is_scripting() else _knn(*args), flow)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each row of `x`, the row of `y` that is nearest."""
    args = x, y, batch_x, batch_y
    return torch.ops.onepass.cluster_nearest(*args) if torch.jit.is_scripting() else _nearest(*args)


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """The number of each point's cell in a grid from `start` to `end`, which default to the points' own extent."""
    args = pos, size, start, end
    return torch.ops.onepass.cluster_grid(*args) if torch.jit.is_scripting() else _edges.grid_cluster(*args)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Rows of `src`: `ceil(ratio * size)` farthest points of each cloud in turn. `ratio` defaults to a half."""
    shares = torch.tensor(0.5, dtype=torch.float64)
    if isinstance(ratio, Tensor):
        shares = ratio
    elif ratio is not None:
        shares = torch.tensor(ratio, dtype=torch.float64)
    offsets: Tensor | None = None
    if isinstance(ptr, Tensor):
        offsets = ptr
    elif ptr is not None:
        offsets = torch.tensor(ptr)
    args = src, batch, batch_size, offsets, shares, random_start
    return torch.ops.onepass.cluster_fps(*args) if torch.jit.is_scripting() else _fps(*args)
