"""The public point-cloud ops: checks, registration and autograd."""

from typing import Any

import torch
from torch import Tensor

from onepass.points.constants import MAX_CHANNELS, MAX_POINTS
from onepass.runtime import checks
from onepass.runtime.operator import Gradient, Operator, wants_grad

_COORDINATE_TYPES = (torch.float32, torch.float64)


def _allocate(
    points: Tensor, queries: Tensor, features: Tensor, radius_sq: float, stored_radius_sq: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    shape = (*queries.shape[:2], features.shape[2])
    return features.new_empty(shape), features.new_empty(shape, dtype=torch.int32) if keep else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    points, queries, features, ctx.radius_sq, stored_radius_sq, keep = inputs
    ctx.P, ctx.keep = points.shape[1], keep
    ctx.set_materialize_grads(False)
    if output[1] is not None:
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])
    else:
        ctx.save_for_backward(points, queries, features, stored_radius_sq)


def _backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None or not ctx.needs_input_grad[2]:
        return (None,) * 6
    if ctx.keep:
        (winners,) = ctx.saved_tensors
    else:  # a program that was traced without gradients is being trained
        points, queries, features, stored_radius_sq = ctx.saved_tensors
        winners = _ball_pool(points, queries, features.detach(), ctx.radius_sq, stored_radius_sq, True)[1]
    return None, None, _ball_pool_backward(grad, winners, ctx.P), None, None, None


# A stored squared radius, if there is one, replaces the number. Kernels read it in place, so there is no host sync.
_ball_pool = Operator(
    "ball_pool(Tensor points, Tensor queries, Tensor features, float radius_sq, Tensor? stored_radius_sq, bool keep)"
    " -> (Tensor, Tensor?)",
    "onepass.points",
    _allocate,
    Gradient(_save, _backward),
)
_ball_pool_backward = Operator(
    "ball_pool_backward(Tensor grad, Tensor winners, SymInt P) -> Tensor",
    "onepass.points",
    lambda grad, winners, P: grad.new_empty((grad.shape[0], P, grad.shape[2])),
    is_backward=True,
)


def _check_cloud(points: Tensor, queries: Tensor, features: Tensor) -> None:
    checks.tensor("points", points, _COORDINATE_TYPES)
    checks.tensor("queries", queries, (points.dtype,))
    checks.tensor("features", features)
    if points.dim() != 3 or points.shape[2] != 3:
        raise checks.ShapeError(f"points must have shape (B, P, 3), got {tuple(points.shape)}")
    B, P, _ = points.shape
    if queries.dim() != 3 or queries.shape[0] != B or queries.shape[2] != 3:
        raise checks.ShapeError(f"queries must have shape ({B}, Q, 3), got {tuple(queries.shape)}")
    if features.dim() != 3 or features.shape[0] != B or features.shape[1] != P:
        raise checks.ShapeError(f"features must have shape ({B}, {P}, C), got {tuple(features.shape)}")
    checks.same_device("queries", queries, "points", points)
    checks.same_device("features", features, "points", points)
    for name, count, most, unit in (
        ("points", B * P, MAX_POINTS, "points"),
        ("queries", B * queries.shape[1], MAX_POINTS, "queries"),
        ("features", features.shape[2], MAX_CHANNELS, "channels"),
    ):
        if count > most:
            raise checks.ShapeError(f"{name} must hold at most {most} {unit}, got {count}")


def check_reduce(reduce: str) -> None:
    if reduce != "max":
        raise ValueError(f'reduce must be "max", got {reduce!r}')


def pool_with_radius_sq(points: Tensor, queries: Tensor, features: Tensor, radius_sq: float | Tensor) -> Tensor:
    _check_cloud(points, queries, features)
    number, stored = (0.0, radius_sq) if isinstance(radius_sq, Tensor) else (radius_sq, None)
    if stored is not None:
        checks.companion("radius_sq", stored, (torch.float64,), (), "points", stored if stored.is_cpu else points)
    if wants_grad(points, queries):  # the maximum is piecewise constant in the coordinates
        points, queries = points.detach(), queries.detach()
    return _ball_pool(points, queries, features, number, stored, wants_grad(features))[0]


def ball_pool(points: Tensor, queries: Tensor, features: Tensor, radius: float, *, reduce: str = "max") -> Tensor:
    """For each query, the maximum of each channel over all points within `radius`; zeros if there are none.

    `points` is (B, P, 3), `queries` (B, Q, 3), `features` (B, P, C) and the result (B, Q, C). The boundary is inside.
    Gradients go to the features, and in a tie to the lowest index.
    """
    check_reduce(reduce)
    radius = checks.non_negative("radius", radius)
    return pool_with_radius_sq(points, queries, features, radius * radius)
