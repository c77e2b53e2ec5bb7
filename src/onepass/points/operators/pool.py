"""Pooling over balls, and its derivative."""

import math
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds
from onepass.points.arguments import (
    PoolBalls,
    Pooled,
)
from onepass.runtime import shards
from onepass.runtime.gradients import Gradient
from onepass.runtime.layout import compute_type
from onepass.runtime.operator import Operator, define_alias

EXTREMES = ("max", "min")


def _allocate(args: PoolBalls) -> Pooled:
    features, shape = args.features, (*args.queries.shape[:-1], args.features.shape[-1])
    winners = features.new_empty(shape, dtype=torch.int32) if args.keep and args.reduce in EXTREMES else None
    counted = args.counted or (args.keep and winners is None)
    return Pooled(
        features.new_empty(shape), winners, features.new_empty(shape[:-1], dtype=torch.int64) if counted else None
    )


_TENSORS = PoolBalls._fields[: PoolBalls._fields.index("radius_sq")]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    args, (_, winners, counts) = PoolBalls(*inputs), output
    ctx.settings, ctx.shape, ctx.dtype = inputs[len(_TENSORS) :], args.features.shape, args.features.dtype
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[tensor for tensor in (winners, counts) if tensor is not None])
    _, *others = inputs[: len(_TENSORS)]
    if winners is not None and args.weight is None:  # the winners say it all
        others = [None] * len(others)
    ctx.save_for_backward(winners, counts, None if args.keep else args.features, *others)


def _summed(args: PoolBalls, **changes: Any) -> Tensor:
    output, _, _ = pool_balls(*args._replace(reduce="sum", keep=False, counted=False, **changes))
    return output


def _gradients(**given: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(given.get(name) for name in PoolBalls._fields)


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return _gradients()
    winners, counts, *tensors = ctx.saved_tensors
    args, needs = PoolBalls._make([*tensors, *ctx.settings]), set(compress(_TENSORS, ctx.needs_input_grad))
    points, queries, weight = args.points, args.queries, args.weight
    if not args.keep:  # a program that was traced without gradients is being trained
        with torch.no_grad():
            _, winners, counts = pool_balls(*args._replace(keep=True, counted=False))
    if weight is not None or args.reduce == "mean":  # more arithmetic follows, and rounding should come last
        grad = grad.to(compute_type(grad.dtype))
    if winners is not None:
        d_features = scatter_to_winners(grad, winners, math.prod(ctx.shape[:-1])).view(ctx.shape)
    else:  # the predicate is symmetric, so this is the sum over each point's ball of queries
        grad = grad / counts.clamp(min=1)[..., None] if args.reduce == "mean" else grad
        d_features = _summed(
            args,
            features=grad,
            weight=None,
            points=queries.detach(),
            queries=points.detach(),
            point_bounds=args.query_bounds,
            query_bounds=args.point_bounds,
            starts=None,
            cells=None,
            grid_radius_sq=args.radius_sq,
        )
    if weight is None:
        return _gradients(features=d_features.to(ctx.dtype))

    d_weight = None
    if "weight" in needs and winners is not None:
        d_weight = _winners_moments(grad, winners, points, queries)
    elif (
        "weight" in needs
    ):  # pooling the position term alone, with unit weights, sums `points - queries` over each ball
        axes = torch.eye(points.shape[-1], dtype=grad.dtype, device=points.device)
        offsets = _summed(args, features=torch.zeros_like(points, dtype=grad.dtype), weight=axes)
        found = torch.where(counts[..., None] > 0, grad, 0)
        d_weight = torch.stack([(found * offset).flatten(0, -2).sum(0) for offset in offsets.split(1, -1)])
    d_points, d_queries = _times(d_features, weight) if "points" in needs else None, None
    if "queries" in needs:
        uses = winners >= 0 if winners is not None else counts[..., None]
        d_queries = -_times(torch.where(uses > 0, grad * uses, 0), weight)
    return _gradients(features=d_features.to(ctx.dtype), points=d_points, queries=d_queries, weight=d_weight)


def _times(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight.T`, which neither autocast nor TF32 can lower."""
    return torch.stack([(grad * row).sum(-1) for row in weight], -1)


def _sharding(args: PoolBalls) -> shards.Rule:
    cloud, query = clouds.by_cloud(args.points, args.queries, args.query_bounds)
    return shards.Rule(2, [cloud, cloud, query, 0, cloud, cloud, 0, 0, 0])


pool_balls = Operator(
    "pool_balls(Tensor features, Tensor points, Tensor queries, Tensor? weight, Tensor? point_bounds,"
    " Tensor? query_bounds, Tensor? stored_radius_sq, Tensor? starts, Tensor? cells, float radius_sq,"
    " float grid_radius_sq, bool inclusive, str reduce, bool keep, bool counted) -> (Tensor, Tensor?, Tensor?)",
    "onepass.points",
    _allocate,
    Gradient(_save, _backward),
    arguments=PoolBalls,
    sharding=_sharding,
)
scatter_to_winners = Operator(
    "pool_balls_backward(Tensor grad, Tensor winners, SymInt rows) -> Tensor",
    "onepass.points",
    lambda grad, winners, rows: grad.new_empty((rows, grad.shape[-1])),
    is_backward=True,
)
# For each axis and channel, the sum over queries of `grad * (points[winners] - queries)`.
_winners_moments = Operator(
    "pool_balls_weight_backward(Tensor grad, Tensor winners, Tensor points, Tensor queries) -> Tensor",
    "onepass.points",
    lambda grad, winners, points, queries: grad.new_empty((points.shape[-1], grad.shape[-1])),
    is_backward=True,
)


def _exported_ball_pool(
    points: Tensor, queries: Tensor, features: Tensor, radius_sq: float, stored_radius_sq: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    tensors = features, points, queries, None, None, None, stored_radius_sq, None, None
    output, winners, _ = pool_balls.overload(*tensors, radius_sq, radius_sq, True, "max", keep, False)
    return output, winners


define_alias(
    "ball_pool(Tensor points, Tensor queries, Tensor features, float radius_sq, Tensor? stored_radius_sq, bool keep)"
    " -> (Tensor, Tensor?)",
    _exported_ball_pool,
)
