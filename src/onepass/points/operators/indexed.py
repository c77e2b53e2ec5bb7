"""Pooling the features at given indices, and its derivative. Gathering is pooling lists of one."""

import math
from typing import Any

import torch
from torch import Tensor

from onepass.points.arguments import (
    Pooled,
    PoolLists,
    PoolListsBackward,
)
from onepass.points.operators.pool import EXTREMES, scatter_to_winners
from onepass.runtime import shards
from onepass.runtime.gradients import Gradient, wants_grad
from onepass.runtime.layout import compute_type
from onepass.runtime.operator import Operator


def _allocate(args: PoolLists) -> Pooled:
    features, indices, offsets, _, reduce, keep = args
    *batch, _, C = features.shape
    lists = indices.shape[-2] if offsets is None else (offsets.shape[0] - 1) // max(math.prod(batch), 1)
    shape = (*batch, lists, C)
    winners = features.new_empty(shape, dtype=torch.int32) if keep and reduce in EXTREMES else None
    counts = features.new_empty(shape[:-1], dtype=torch.int64) if keep and reduce == "mean" else None
    return Pooled(features.new_empty(shape), winners, counts)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (features, indices, offsets, weights, ctx.reduce, ctx.kept), (_, winners, counts) = inputs, output
    ctx.shape, needed = features.shape, not ctx.kept or (weights is not None and weights.requires_grad)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[tensor for tensor in (winners, counts) if tensor is not None])
    lists = (indices, offsets, weights) if winners is None else (None, None, None)
    ctx.save_for_backward(winners, counts, features if needed else None, *lists)


def _backward(ctx: Any, grad: Tensor | None, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    (winners, counts, features, indices, offsets, weights), rows = ctx.saved_tensors, math.prod(ctx.shape[:-1])
    if not ctx.kept and ctx.reduce != "sum":  # a program that was traced without gradients is being trained
        _, winners, counts = _pool(features.detach(), indices, offsets, None, ctx.reduce, True)
    d_features, d_weights, (of_features, _, _, of_weights, *_) = None, None, ctx.needs_input_grad
    if winners is not None:
        d_features = scatter_to_winners(grad, winners, rows).view(ctx.shape)
    elif of_features:
        d_features = _scatter(grad, indices, offsets, weights, counts, ctx.shape[-2])
    if weights is not None and of_weights:
        wide = grad.to(compute_type(grad.dtype))
        columns = [(gathered(features, column) * wide).sum(-1) for column in indices.unbind(-1)]
        d_weights = torch.stack(columns, -1) if columns else torch.zeros_like(weights)
    return d_features, None, None, d_weights, None, None


_pool = Operator(
    "pool_lists(Tensor features, Tensor indices, Tensor? offsets, Tensor? weights, str reduce, bool keep)"
    " -> (Tensor, Tensor?, Tensor?)",
    "onepass.points",
    _allocate,
    Gradient(_save, _backward),
    arguments=PoolLists,
    sharding=lambda args: shards.Rule(1, [1, 2, 0, 2] if args.indices.dim() == 3 else [0] * 4),
)
_scatter = Operator(
    "pool_lists_backward(Tensor grad, Tensor indices, Tensor? offsets, Tensor? weights, Tensor? counts, SymInt points)"
    " -> Tensor",
    "onepass.points",
    lambda args: args.grad.new_empty((*args.grad.shape[:-2], args.points, args.grad.shape[-1])),
    arguments=PoolListsBackward,
    is_backward=True,
)


def pooled(features: Tensor, indices: Tensor, offsets: Tensor | None, weights: Tensor | None, reduce: str) -> Tensor:
    output, _, _ = _pool(features, indices, offsets, weights, reduce, wants_grad(features, weights))
    return output


def gathered(features: Tensor, indices: Tensor) -> Tensor:
    (*batch, _, C), shape = features.shape, indices.shape
    lists = indices.reshape(*batch, math.prod(shape[len(batch) :]), 1)
    rows = pooled(features, lists, None, None, "sum")
    return rows if len(shape) == len(batch) + 1 else rows.view(*shape, C)
