"""Stands in for `torch_cluster`, as that behaves on a GPU: packed clouds, told apart by a sorted `batch` vector.

Points have 1, 2 or 3 axes. `num_workers` is ignored, as PyTorch's threads are used.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.points import PointIndex, ball_pool, clouds, neighbors, operators
from onepass.points.constants import MAX_NEIGHBOURS
from onepass.runtime import checks

__all__ = ["fps", "knn", "knn_graph", "radius", "radius_graph"]

_LISTED = 1 << 20  # neighbours that may always be listed at once


def _points(name: str, value: Tensor) -> Tensor:
    checks.tensor(name, value, (*checks.FLOATS, *clouds.WHOLE))
    value = value.detach()[:, None] if value.dim() == 1 else value.detach()
    if value.dim() != 2 or not 1 <= value.shape[1] <= 3:
        raise checks.ShapeError(f"{name} must have shape (N, 3), (N, 2), (N, 1) or (N,), got {tuple(value.shape)}")
    return clouds.coordinates(name, torch.nn.functional.pad(value, (0, 1)) if value.shape[1] == 1 else value)


def _pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = _points("x", x), _points("y", y)
    checks.companion("y", y, (x.dtype,), (len(y), x.shape[1]), "x", x)
    return x, y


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
    count = top + 1 if batch_size is None else checks.count("batch_size", clouds.plain_number(batch_size))
    if count <= top:
        raise ValueError(f"batch_size must be above the last cloud's number, {top}, got {count}")
    if count == 1:
        return [None] * len(batches)
    if missing := [name for name in batches if name not in given]:
        raise ValueError(f"{missing[0]} must be a tensor when there are {count} clouds, got None")
    numbers = torch.arange(count + 1, device=next(iter(given.values()))[1].device)
    return [torch.searchsorted(batch.contiguous(), numbers) for batch, _ in given.values() if batch is not None]


def _edges(indices: Tensor) -> Tensor:
    rows, columns = (indices >= 0).nonzero().unbind(1)
    return torch.stack([rows, indices[rows, columns]])


def _capped(edges: Tensor, most: int, without_loops: bool) -> Tensor:
    """The first `most` edges of each query."""
    edges = edges[:, edges[0] != edges[1]].contiguous() if without_loops else edges
    queries, _ = edges
    return edges[:, torch.arange(len(queries), device=edges.device) - torch.searchsorted(queries, queries) < most]


def _flowing(edges: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f'flow must be "source_to_target" or "target_to_source", got {flow!r}')
    return edges.flip(0) if flow == "source_to_target" else edges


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
    (x, y), r = _pair(x, y), checks.non_negative("r", clouds.plain_number(r))
    most = checks.count("max_num_neighbors", clouds.plain_number(max_num_neighbors))
    ours, theirs = _offsets(batch_size, batch_x=(batch_x, x), batch_y=(batch_y, y))
    cap = min(most + ignore_same_index, len(x))
    if cap <= MAX_NEIGHBOURS:
        edges = _edges(
            neighbors.ball_query(
                x, y, r, cap, select="first", inclusive=False, point_offsets=ours, query_offsets=theirs
            )
        )
        return _capped(edges, most, True) if ignore_same_index else edges
    # Whole balls are listed and then cut, for so few queries at a time that memory follows the cap.
    index = PointIndex(x, r, point_offsets=ours)
    _, counts = ball_pool(index, y, x[:, :0], r, inclusive=False, return_counts=True, query_offsets=theirs)
    _, sizes = (counts.cumsum(0) // max(len(y) * cap // 8, _LISTED)).unique_consecutive(return_counts=True)
    parts, first = [x.new_empty((2, 0), dtype=torch.int64)], 0
    for some in y.split(sizes.tolist()):
        bounds = None if theirs is None else (theirs - first).clamp(0, len(some))
        starts, found = neighbors.radius_graph(index, some, r, inclusive=False, query_offsets=bounds)
        owners = torch.repeat_interleave(starts.diff(), output_size=len(found)) + first
        parts.append(_capped(torch.stack([owners, found]), most, ignore_same_index))
        first += len(some)
    return torch.cat(parts, 1)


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
    x, y = _pair(x, y)
    ours, theirs = _offsets(batch_size, batch_x=(batch_x, x), batch_y=(batch_y, y))
    if cosine:  # between unit vectors, distance has the order of the angle
        x, y = x / x.norm(dim=1, keepdim=True), y / y.norm(dim=1, keepdim=True)
    return _edges(neighbors.knn(x, y, clouds.plain_number(k), point_offsets=ours, query_offsets=theirs)[1])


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
    k = checks.count("k", clouds.plain_number(k), MAX_NEIGHBOURS - (not loop))
    edges = knn(x, x, k + (not loop), batch, batch, cosine, num_workers, batch_size)
    return _flowing(edges if loop else edges[:, edges[0] != edges[1]], flow)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Rows of `src`: `ceil(ratio * size)` farthest points of each cloud in turn. `ratio` defaults to a half."""
    src = _points("src", src)
    if ptr is None:
        (ptr,) = _offsets(batch_size, batch=(batch, src))
    offsets = torch.as_tensor([0, len(src)] if ptr is None else ptr).cpu()
    offsets = clouds.checked_bounds("ptr", offsets, None, len(src), "src", src)
    sizes, shares = offsets.diff(), torch.as_tensor(0.5 if ratio is None else ratio, dtype=src.dtype, device=src.device)
    if shares.shape not in ((), (1,), sizes.shape) or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"ratio must be from 0 to 1, for all clouds or for each of {len(sizes)}, got {ratio}")
    bounds = torch.nn.functional.pad((sizes * shares).ceil().long().minimum(sizes).cumsum(0), (1, 0))
    starts = torch.randint_like(sizes, 2**62) % sizes.clamp(min=1) if random_start else None
    rows = operators.farthest_samples(src, offsets, None, starts, bounds, 0, int(bounds[-1]))
    return rows[rows >= 0]
