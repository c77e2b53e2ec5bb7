"""Searches of packed clouds that give lists of edges, as PyG's libraries do. `offsets` may be None for one cloud."""

import torch
from torch import Tensor

from onepass.points import PointIndex, ball_pool, clouds, neighbors, operators, wide
from onepass.points.constants import MAX_NEIGHBOURS
from onepass.runtime import checks

_LISTED = 1 << 20  # neighbours that may always be listed at once


def points(name: str, value: Tensor) -> Tensor:
    """Checked, as (N, D)."""
    checks.tensor(name, value, clouds.COORDINATES)
    if value.dim() not in (1, 2):
        raise checks.ShapeError(f"{name} must have shape (N, D) or (N,), got {tuple(value.shape)}")
    value = value.detach()[:, None] if value.dim() == 1 else value.detach()
    # A second axis of zeros changes no distance, and lets a line use the grid and the tree.
    return clouds.coordinates(name, torch.nn.functional.pad(value, (0, 1)) if value.shape[1] == 1 else value)


def pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = points("x", x), points("y", y)
    checks.companion("y", y, (x.dtype,), (len(y), x.shape[1]), "x", x)
    return x, y


def _edges(indices: Tensor) -> Tensor:
    rows, columns = (indices >= 0).nonzero().unbind(1)
    return torch.stack([rows, indices[rows, columns]])


def _capped(edges: Tensor, most: int, without_loops: bool) -> Tensor:
    """The first `most` edges of each query."""
    edges = edges[:, edges[0] != edges[1]].contiguous() if without_loops else edges
    queries, _ = edges
    return edges[:, torch.arange(len(queries), device=edges.device) - torch.searchsorted(queries, queries) < most]


def radius(
    x: Tensor, y: Tensor, x_offsets: Tensor | None, y_offsets: Tensor | None, r: float, most: int, without_loops: bool
) -> Tensor:
    """(2, E): rows of `y`, over the first rows of `x` that are strictly within `r` of them."""
    r, most = checks.non_negative("r", r), checks.count("max_num_neighbors", most)
    cap = min(most + without_loops, len(x))
    if cap <= MAX_NEIGHBOURS:
        indices = neighbors.ball_query(
            x, y, r, cap, select="first", inclusive=False, point_offsets=x_offsets, query_offsets=y_offsets
        )
        return _capped(_edges(indices), most, True) if without_loops else _edges(indices)
    # Whole balls are listed and then cut, for so few queries at a time that memory follows the cap.
    index, budget = PointIndex(x, r, point_offsets=x_offsets), max(len(y) * cap // 8, _LISTED)
    if wide.is_wide(x):  # where counting the balls would list them
        counts = y.new_full((len(y),), len(x), dtype=torch.int64)
    else:
        _, counts = ball_pool(index, y, x[:, :0], r, inclusive=False, return_counts=True, query_offsets=y_offsets)
    _, sizes = (counts.cumsum(0) // budget).unique_consecutive(return_counts=True)
    parts, first = [x.new_empty((2, 0), dtype=torch.int64)], 0
    for some in y.split(sizes.tolist()):
        bounds = None if y_offsets is None else (y_offsets - first).clamp(0, len(some))
        starts, found = neighbors.radius_graph(index, some, r, inclusive=False, query_offsets=bounds)
        owners = torch.repeat_interleave(starts.diff(), output_size=len(found)) + first
        parts.append(_capped(torch.stack([owners, found]), most, without_loops))
        first += len(some)
    return torch.cat(parts, 1)


def knn(x: Tensor, y: Tensor, x_offsets: Tensor | None, y_offsets: Tensor | None, k: int, cosine: bool) -> Tensor:
    """(2, E): rows of `y`, over the k rows of `x` that are nearest them, in order."""
    if cosine:  # between unit vectors, distance has the order of the angle
        x, y = x / x.norm(dim=1, keepdim=True), y / y.norm(dim=1, keepdim=True)
    _, indices = neighbors.knn(x, y, k, point_offsets=x_offsets, query_offsets=y_offsets)
    return _edges(indices)


def nearest(x: Tensor, y: Tensor, x_offsets: Tensor | None, y_offsets: Tensor | None) -> Tensor:
    """For each row of `x`, the row of `y` that is nearest."""
    _, indices = neighbors.knn(y, x, 1, point_offsets=y_offsets, query_offsets=x_offsets)
    if (alone := (indices < 0).nonzero()).numel():
        raise ValueError(f"x[{int(alone[0, 0])}] must be finite, and have a finite point of y in its cloud")
    return indices[:, 0]


def fps(src: Tensor, offsets: Tensor, shares: Tensor, random_start: bool) -> Tensor:
    """Rows of `src`: `ceil(share * size)` farthest points of each cloud in turn, counted in the dtype of `shares`."""
    offsets = clouds.checked_bounds("ptr", offsets.cpu(), None, len(src), "src", src)
    sizes = offsets.diff()
    if shares.shape not in ((), (1,), sizes.shape) or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(
            f"ratio must be from 0 to 1, for all clouds or for each of {len(sizes)}, got {shares.tolist()}"
        )
    bounds = torch.nn.functional.pad((sizes * shares).ceil().long().minimum(sizes).cumsum(0), (1, 0))
    starts = torch.randint_like(sizes, 2**62) % sizes.clamp(min=1) if random_start else None
    rows = operators.farthest_samples(src, offsets, None, starts, bounds, 0, int(bounds[-1]))
    return rows[rows >= 0]


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None, end: Tensor | None) -> Tensor:
    """The number of each point's cell in a grid from `start` to `end`, in which the first axis runs fastest."""
    checks.tensor("pos", pos, clouds.COORDINATES)
    pos = pos.detach()[:, None] if pos.dim() == 1 else pos.detach().flatten(1)
    for name, value in ("size", size), ("start", start), ("end", end):
        if value is not None:
            checks.tensor(name, value, clouds.COORDINATES)
            if value.numel() != pos.shape[1]:
                raise checks.ShapeError(
                    f"{name} must have a value for each of {pos.shape[1]} axes, got {value.numel()}"
                )
    if len(pos) == 0:
        return pos.new_empty(0, dtype=torch.int64)
    low, high = pos.amin(0) if start is None else start.flatten(), pos.amax(0) if end is None else end.flatten()
    cells, extents = (torch.div(each - low, size.flatten(), rounding_mode="trunc").long() for each in (pos, high))
    strides = torch.nn.functional.pad(extents + 1, (1, -1), value=1).cumprod(0)
    return (cells * strides).sum(1)
