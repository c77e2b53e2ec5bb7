"""Pooling over balls, and its derivative."""

import math
from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds
from onepass.runtime import shards
from onepass.runtime.gradients import Gradient
from onepass.runtime.layout import compute_type
from onepass.runtime.operator import Operator, define_alias

EXTREMES = ("max", "min")


def _allocate(
    features: Tensor,
    points: Tensor,
    queries: Tensor,
    weight: Tensor | None,
    point_bounds: Tensor | None,
    query_bounds: Tensor | None,
    stored_radius_sq: Tensor | None,
    starts: Tensor | None,
    cells: Tensor | None,
    radius_sq: float,
    grid_radius_sq: float,
    inclusive: bool,
    reduce: str,
    keep: bool,
    counted: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    shape = (*queries.shape[:-1], features.shape[-1])
    winners = features.new_empty(shape, dtype=torch.int32) if keep and reduce in EXTREMES else None
    counts = features.new_empty(shape[:-1], dtype=torch.int64) if counted or (keep and winners is None) else None
    return features.new_empty(shape), winners, counts


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    features, points, queries, weight, *rest = inputs[:9]
    ctx.settings, ctx.shape, ctx.dtype, keep = inputs[9:13], features.shape, features.dtype, inputs[13]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[tensor for tensor in output[1:] if tensor is not None])
    if keep and output[1] is not None and weight is None:
        points = queries = None
        rest = [None] * len(rest)
    ctx.save_for_backward(*output[1:], None if keep else features, points, queries, weight, *rest)


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 15
    winners, counts, features, *tensors = ctx.saved_tensors
    points, queries, weight, point_bounds, query_bounds, stored_radius_sq, _, _ = tensors
    (radius_sq, _, inclusive, reduce), needs = ctx.settings, ctx.needs_input_grad
    if features is not None:  # a program that was traced without gradients is being trained
        with torch.no_grad():
            _, winners, counts = pool_balls(features, *tensors, *ctx.settings, True, False)
    if weight is not None or reduce == "mean":  # more arithmetic follows, and rounding should come last
        grad = grad.to(compute_type(grad.dtype))
    if winners is not None:
        d_features = scatter_to_winners(grad, winners, math.prod(ctx.shape[:-1])).view(ctx.shape)
    else:  # the predicate is symmetric, so this is the sum over each point's ball of queries
        grad = grad / counts.clamp(min=1)[..., None] if reduce == "mean" else grad
        swapped = queries.detach(), points.detach(), None, query_bounds, point_bounds, stored_radius_sq, None, None
        d_features = pool_balls(grad, *swapped, radius_sq, radius_sq, inclusive, "sum", False, False)[0]
    if weight is None:
        return d_features.to(ctx.dtype), *(None,) * 14

    d_weight = None
    if needs[3] and winners is not None:
        d_weight = _winners_moments(grad, winners, points, queries)
    elif needs[3]:  # pooling the position term alone, with unit weights, sums `points - queries` over each ball
        axes = torch.eye(points.shape[-1], dtype=grad.dtype, device=points.device)
        zeros = torch.zeros_like(points, dtype=grad.dtype)
        offsets = pool_balls(zeros, points, queries, axes, *tensors[3:], *ctx.settings[:3], "sum", False, False)[0]
        found = torch.where(counts[..., None] > 0, grad, 0)
        d_weight = torch.stack([(found * offset).flatten(0, -2).sum(0) for offset in offsets.split(1, -1)])
    d_points, d_queries = _times(d_features, weight) if needs[1] else None, None
    if needs[2]:
        uses = winners >= 0 if winners is not None else counts[..., None]
        d_queries = -_times(torch.where(uses > 0, grad * uses, 0), weight)
    return d_features.to(ctx.dtype), d_points, d_queries, d_weight, *(None,) * 11


def _times(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight.T`, which neither autocast nor TF32 can lower."""
    return torch.stack([(grad * row).sum(-1) for row in weight], -1)


def _sharding(features: Tensor, points: Tensor, queries: Tensor, *rest: Any) -> shards.Rule:
    cloud, query = clouds.by_cloud(points, queries, rest[2])
    return shards.Rule(2, [cloud, cloud, query, 0, cloud, cloud, 0, 0, 0])


# A stored squared radius, if there is one, replaces the number. Kernels read it in place, so there is no host sync.
# `starts` and `cells` are a grid that was built for `grid_radius_sq`. Winners are rows of the whole batch.
pool_balls = Operator(
    "pool_balls(Tensor features, Tensor points, Tensor queries, Tensor? weight, Tensor? point_bounds,"
    " Tensor? query_bounds, Tensor? stored_radius_sq, Tensor? starts, Tensor? cells, float radius_sq,"
    " float grid_radius_sq, bool inclusive, str reduce, bool keep, bool counted) -> (Tensor, Tensor?, Tensor?)",
    "onepass.points",
    _allocate,
    Gradient(_save, _backward),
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
    return pool_balls.overload(*tensors, radius_sq, radius_sq, True, "max", keep, False)[:2]


define_alias(
    "ball_pool(Tensor points, Tensor queries, Tensor features, float radius_sq, Tensor? stored_radius_sq, bool keep)"
    " -> (Tensor, Tensor?)",
    _exported_ball_pool,
)
