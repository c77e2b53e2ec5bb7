"""A batch of clouds, as the operators take it, and the checks on it.

A batch is *dense*, (B, P, D); *padded*, the same with `bounds` (B,) that are lengths; or *packed*, (P, D) with `bounds`
(B + 1,) that are offsets. Kernels number points by their row in the whole batch. They clamp the bounds, so that wrong
ones on a GPU, where checking would need a sync, cause no access outside the tensors.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.points import plan
from onepass.points.constants import MAX_POINTS
from onepass.runtime import backends, checks
from onepass.runtime.operator import is_plain, watched


class Sizes(NamedTuple):
    clouds: int
    width: int  # rows for each cloud; 0 if the batch is packed
    rows: int

    @property
    def tables(self) -> int:
        """Clouds of one width get a table of the grid each, and packed ones share one."""
        return self.clouds if self.width else 1

    @property
    def bits(self) -> int:
        return plan.table_bits(self.width or self.rows)


def sizes(points: Tensor, bounds: Tensor | None) -> Sizes:
    if points.dim() == 3:
        return Sizes(points.shape[0], points.shape[1], points.shape[0] * points.shape[1])
    return (Sizes(1, points.shape[0], points.shape[0]) if bounds is None
            else Sizes(bounds.shape[0] - 1, 0, points.shape[0]))  # fmt: skip


def coordinates(name: str, value: Any) -> Tensor:
    """Checked, and in float32 if they came in 16 bits."""
    checks.tensor(name, value)
    if value.dim() not in (2, 3) or value.shape[-1] not in (2, 3):
        count = name[0].upper()
        raise checks.ShapeError(
            f"{name} must have shape (B, {count}, 3) or ({count}, 3), or 2 in place of 3, got {tuple(value.shape)}"
        )
    if math.prod(value.shape[:-1]) > MAX_POINTS:
        raise checks.ShapeError(f"{name} must hold at most {MAX_POINTS} {name}, got {math.prod(value.shape[:-1])}")
    if value.dtype.itemsize == 2 and not torch.compiler.is_compiling():
        backends.warn_once(f"onepass got {value.dtype} coordinates, too coarse to tell near points apart", UserWarning)
    return value.float() if value.dtype.itemsize == 2 else value


def bounds_of(name: str, points: Tensor, lengths: Any, offsets: Any) -> Tensor | None:
    """`name` is "point" or "query". Values are checked too where that needs no sync."""
    packed, owner = points.dim() == 2, "points" if name == "point" else "queries"
    (argument, bounds), (other, unused) = [(f"{name}_lengths", lengths), (f"{name}_offsets", offsets)][
        :: -1 if packed else 1
    ]
    if unused is not None:
        raise checks.ShapeError(f"{other} does not go with {owner} of shape {tuple(points.shape)}: give {argument}")
    if bounds is None:
        return None
    checks.tensor(argument, bounds, (torch.int64, torch.int32))
    if bounds.dim() != 1 or (bounds.shape[0] < 1 if packed else bounds.shape[0] != points.shape[0]):
        wanted = "(B + 1,)" if packed else (points.shape[0],)
        raise checks.ShapeError(f"{argument} must have shape {wanted}, got {tuple(bounds.shape)}")
    if not bounds.is_cpu:
        checks.same_device(argument, bounds, owner, points)
    elif not torch.compiler.is_compiling() and is_plain(bounds) and not watched():
        _check_values(argument, bounds, points.shape[-2], packed)
    return bounds.to(points.device, torch.int64, non_blocking=bounds.is_cpu)


def _check_values(argument: str, bounds: Tensor, rows: int, packed: bool) -> None:
    if not packed:
        if (wrong := bounds[(bounds < 0) | (bounds > rows)]).numel():
            raise ValueError(f"{argument} must be from 0 to {rows}, got {wrong[0].item()}")
    elif (falls := (bounds.diff() < 0).nonzero()).numel():
        at = int(falls[0])
        raise ValueError(f"{argument} must never fall, got {bounds[at].item()} and then {bounds[at + 1].item()}")
    elif bounds[0] != 0 or bounds[-1] != rows:
        raise ValueError(f"{argument} must run from 0 to {rows}, got {bounds[0].item()} to {bounds[-1].item()}")


def check_match(points: Tensor, point_bounds: Tensor | None, queries: Tensor, query_bounds: Tensor | None) -> None:
    checks.tensor("queries", queries, (points.dtype,))
    if queries.shape[:-2] != points.shape[:-2] or queries.shape[-1] != points.shape[-1]:
        wanted = ", ".join(map(str, (*points.shape[:-2], "Q", points.shape[-1])))
        raise checks.ShapeError(f"queries must have shape ({wanted}), got {tuple(queries.shape)}")
    checks.same_device("queries", queries, "points", points)
    ours, theirs = sizes(points, point_bounds).clouds, sizes(queries, query_bounds).clouds
    if ours != theirs:
        raise checks.ShapeError(f"query_offsets must describe as many clouds as point_offsets, {ours}, got {theirs}")
