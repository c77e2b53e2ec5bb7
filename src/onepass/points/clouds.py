"""A batch of clouds, as the operators take it, and the checks on it.

A batch is *dense*, (B, P, D); *padded*, the same with `bounds` (B,) that are lengths; or *packed*, (P, D) with `bounds`
(B + 1,) that are offsets. Kernels number points by their row in the whole batch. They clamp the bounds, so that wrong
ones on a GPU, where checking would need a sync, cause no access outside the tensors.
"""

import math
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from onepass.points import plan
from onepass.points.arguments import (
    Searching,
)
from onepass.points.constants import FAN, MAX_AXES, MAX_CHANNELS, MAX_POINTS, REDUCTIONS
from onepass.runtime import backends, checks, layout
from onepass.runtime.compat.pytorch import is_plain, transformed, watched

_Number = TypeVar("_Number", int, float)
INTEGERS = (torch.int64, torch.int32)
WHOLE = (*INTEGERS, torch.int16, torch.int8, torch.uint8)
COORDINATES = (*checks.FLOATS, *WHOLE)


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

    @property
    def parts(self) -> int:
        """The equal clouds that planners should assume. One cloud of a packed batch may hold nearly all of it."""
        return max(1, self.clouds if self.width else min(self.clouds, 64))

    @property
    def each(self) -> int:
        return -(-self.rows // self.parts)


class Batch(NamedTuple):
    """Contiguous, as kernels read it."""

    points: Tensor
    bounds: Tensor | None
    size: Sizes


class Grid(NamedTuple):
    starts: Tensor  # of each bucket, among the cells
    cells: Tensor  # the records, in the order of their buckets


class Tree(NamedTuple):
    records: Tensor
    boxes: Tensor


class Ragged(NamedTuple):
    """The sizes of a batch's clouds, as the user gave them."""

    lengths: Tensor | None = None
    offsets: Tensor | None = None

    @property
    def given(self) -> bool:
        return self.lengths is not None or self.offsets is not None


DENSE = Ragged()


def sizes(points: Tensor, bounds: Tensor | None) -> Sizes:
    shape = points.shape
    if len(shape) == 3:
        return Sizes(shape[0], shape[1], shape[0] * shape[1])
    rows = shape[0]
    return Sizes(1, rows, rows) if bounds is None else Sizes(bounds.shape[0] - 1, 0, rows)


def batch(points: Tensor, bounds: Tensor | None) -> Batch:
    return Batch(layout.packed(points), layout.packed(bounds), sizes(points, bounds))


def batches(args: Searching) -> tuple[Batch, Batch]:
    """The points and the queries, which are the points again if there are none."""
    searched = batch(args.points, args.point_bounds)
    return searched, searched if args.queries is None else batch(args.queries, args.query_bounds)


def list_sizes(pooled: Tensor, P: int, indices: Tensor, stride: int) -> plan.ListSizes:
    *batch_shape, Q, C = pooled.shape
    k = indices.shape[-1] if indices.dim() > 1 else 0
    return plan.ListSizes(math.prod(batch_shape) * Q, Q, P, k, indices.numel(), C, stride)


def empty_grid(points: Tensor, bounds: Tensor | None) -> Grid:
    size = Sizes(*map(int, sizes(points, bounds)))
    return Grid(points.new_empty(size.tables << size.bits, dtype=torch.int32), points.new_empty((size.rows, 4)))


def record_stride(rows: int) -> int:
    return (rows // FAN + 2) * FAN


def empty_tree(points: Tensor, bounds: Tensor | None) -> Tree:
    """With room to read a whole node from any record or box on."""
    rows = sizes(points, bounds).rows
    return Tree(points.new_empty((4, record_stride(rows))), points.new_empty((7, rows // (FAN - 1) + 2 * FAN)))


def by_cloud(points: Tensor, queries: Tensor | None, query_bounds: Tensor | None) -> tuple[int, int]:
    """How many first dimensions of the points, and of the queries, may be sharded. None of a packed batch may."""
    batched = int(points.dim() == 3)
    return batched, batched * (2 if queries is not None and query_bounds is None else 1)


def readable(values: Tensor) -> bool:
    """Whether they can be checked with no sync, and with no tracer to mislead."""
    return values.is_cpu and not torch.compiler.is_compiling() and is_plain(values) and not watched()


def plain_number(value: _Number | Tensor) -> _Number:
    """Other libraries take a tensor of one value for a number. On a GPU, reading it waits for the device."""
    return cast(_Number, value.item() if isinstance(value, Tensor) and value.numel() == 1 else value)


def coordinates(name: str, value: Tensor) -> Tensor:
    """Checked. Floats of 16 bits become float32, and integers float64."""
    checks.tensor(name, value, COORDINATES)
    shape, dtype = value.shape, value.dtype
    if len(shape) not in (2, 3) or not 1 <= shape[-1] <= MAX_AXES:
        wanted = "(B, {0}, D) or ({0}, D)".format(name[0].upper())
        raise checks.ShapeError(f"{name} must have shape {wanted}, with D from 1 to {MAX_AXES}, got {tuple(shape)}")
    if (rows := value.numel() // shape[-1]) > MAX_POINTS:
        raise checks.ShapeError(f"{name} must hold at most {MAX_POINTS} {name}, got {rows}")
    if not dtype.is_floating_point:
        return value.double()
    if dtype.itemsize > 2:
        return value
    if shape[-1] <= 3 and not torch.compiler.is_compiling():
        backends.warn_once(f"onepass got {dtype} coordinates, too coarse to tell near points apart", UserWarning)
    return value.float()


def bounds_of(name: str, points: Tensor, ragged: Ragged) -> Tensor | None:
    """`name` is "point", "query" or that of the argument. Values are checked too where that needs no sync."""
    if ragged.lengths is None and ragged.offsets is None:
        return None
    packed, owner = points.dim() == 2, {"point": "points", "query": "queries"}.get(name, name)
    kind, other = ("offsets", "lengths") if packed else ("lengths", "offsets")
    bounds, unused = (ragged.offsets, ragged.lengths) if packed else (ragged.lengths, ragged.offsets)
    if unused is not None or bounds is None:
        shape = tuple(points.shape)
        raise checks.ShapeError(f"{name}_{other} does not go with {owner} of shape {shape}: give {name}_{kind}")
    count = None if packed else points.shape[0]
    return checked_bounds(f"{name}_{kind}", bounds, count, points.shape[-2], owner, points)


def capturing(device: torch.device) -> bool:
    """Whether work on `device` is going into a CUDA graph, and so does not run until a replay."""
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def runs_now(*tensors: Tensor) -> bool:
    """Whether an operator on these tensors would run at once, with nothing that traces or transforms it."""
    return not (torch.compiler.is_compiling() or transformed() or watched()) and all(map(is_plain, tensors))


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Integers on `device`, as int64, with the values that they have now.

    A GPU would read pinned memory whenever it reached the copy, and the caller may have refilled it by then. A clone
    is not pinned, so it is staged before this returns. Only a CUDA graph reads the original, at each replay.
    """
    if values.device == device or torch.compiler.is_compiling():  # a compiler would drop the clone
        return values.to(device, torch.int64)
    return (values if capturing(device) else values.clone()).to(device, torch.int64, non_blocking=True)


def checked_bounds(argument: str, bounds: Tensor, count: int | None, rows: int, owner: str, main: Tensor) -> Tensor:
    """The lengths of `count` clouds, or with no count, offsets; as int64, on the device of `main`."""
    checks.tensor(argument, bounds, INTEGERS)
    if bounds.dim() != 1 or (bounds.shape[0] < 1 if count is None else bounds.shape[0] != count):
        wanted = "(B + 1,)" if count is None else (count,)
        raise checks.ShapeError(f"{argument} must have shape {wanted}, got {tuple(bounds.shape)}")
    if not bounds.is_cpu:
        checks.same_device(argument, bounds, owner, main)
    elif readable(bounds):
        _check_values(argument, bounds, rows, count is None)
    return sent(bounds, main.device)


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
    """For checked coordinates."""
    if queries.dtype != points.dtype:
        checks.tensor("queries", queries, (points.dtype,))
    ours, theirs = points.shape, queries.shape
    if len(ours) != len(theirs) or ours[-1] != theirs[-1] or (len(ours) == 3 and ours[0] != theirs[0]):
        wanted = ", ".join(map(str, (*points.shape[:-2], "Q", points.shape[-1])))
        raise checks.ShapeError(f"queries must have shape ({wanted}), got {tuple(queries.shape)}")
    checks.same_device("queries", queries, "points", points)
    if len(ours) == 2 and (B := sizes(points, point_bounds).clouds) != (other := sizes(queries, query_bounds).clouds):
        raise checks.ShapeError(f"query_offsets must describe as many clouds as point_offsets, {B}, got {other}")


def check_features(features: Tensor, points: Tensor) -> None:
    checks.tensor("features", features)
    if features.shape[:-1] != points.shape[:-1]:
        wanted = ", ".join(map(str, (*points.shape[:-1], "C")))
        raise checks.ShapeError(f"features must have shape ({wanted}), got {tuple(features.shape)}")
    checks.same_device("features", features, "points", points)
    check_feature_limits(features)


def check_feature_limits(features: Tensor) -> None:
    *leading, C = features.shape
    if C > MAX_CHANNELS:
        raise checks.ShapeError(f"features must hold at most {MAX_CHANNELS} channels, got {C}")
    if (rows := math.prod(leading)) > MAX_POINTS:
        raise checks.ShapeError(f"features must hold at most {MAX_POINTS} points, got {rows}")


def check_reduction(reduce: str) -> None:
    if reduce not in REDUCTIONS:
        raise ValueError(f'reduce must be "max", "min", "mean" or "sum", got {reduce!r}')
