"""The one operator behind every norm, and its derivative.

    total  = residual + input * gate, rounded to the residual's dtype; with no residual, the input
    result = normalise(total) * (weight + offset) + bias

The leading dimensions of `weight`, `bias` and `gate` line up with the input's *first* ones, and may stop early or end
in ones. So (N,), (B, N), (B, 1, N) and (B, T, N) all suit (B, T, N), and `vmap` only has to add a dimension in front.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.norm.reference import aligned, reduced
from onepass.runtime.layout import compute_type, dense_like
from onepass.runtime.operator import Gradient, Operator, define_alias
from onepass.runtime.shortcut import Shortcut


def _allocate(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, dims: int,
    centre: bool, offset: float, eps: float, dtype: torch.dtype, keep: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return (
        dense_like(input, dtype),
        None if residual is None else dense_like(residual, residual.dtype),
        input.new_empty((*input.shape[:-dims], 2), dtype=compute_type(input.dtype)) if keep else None,
        input.new_empty((*input.shape[:-1], 1), dtype=torch.float32) if dtype.itemsize == 1 else None,
    )


def _allocate_gradients(
    grad: Tensor, total_grad: Tensor | None, total: Tensor, weight: Tensor | None, bias: Tensor | None,
    gate: Tensor | None, input: Tensor | None, stats: Tensor, dims: int, centre: bool, offset: float, eps: float,
    wanted: Sequence[bool], input_dtype: torch.dtype | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    pairs = zip((total, weight, bias, gate), wanted, strict=True)
    gradients = [dense_like(tensor, tensor.dtype) if want and tensor is not None else None for tensor, want in pairs]
    return *gradients, None if input_dtype is None else dense_like(total, input_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    input, weight, bias, residual, gate, dims, centre, offset, eps, dtype, _ = inputs
    result, total, stats, scale = output
    ctx.settings, ctx.input_dtype, ctx.added = (dims, centre, offset, eps), input.dtype, residual is not None
    ctx.constants = (2,) if scale is None else (0, 2, 3)
    # A bias as large as the input has the result's own gradient, so it need not be kept.
    ctx.whole_bias = bias is not None and bias.dim() == input.dim() and bias.shape == input.shape
    gated = input if gate is not None and ctx.needs_input_grad[4] else None
    ctx.save_for_backward(
        input if total is None else total, weight, None if ctx.whole_bias else bias, gate, gated, stats
    )
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[output[i] for i in ctx.constants if output[i] is not None])


def _backward(ctx: Any, grad: Tensor | None, total_grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    total, weight, bias, gate, input, stats = ctx.saved_tensors
    needs_input, needs_weight, needs_bias, needs_residual, needs_gate = ctx.needs_input_grad[:5]
    if grad is None or 0 in ctx.constants:
        return *_through_total(total_grad, gate, input, ctx.settings[0]), *(None,) * 6
    if stats is None:  # a program that was traced without gradients is being trained
        stats = norm(total.detach(), None, None, None, None, *ctx.settings, total.dtype, True)[2]
    apart = gate is not None or ctx.input_dtype != total.dtype  # otherwise input and total have one gradient
    wanted = needs_residual or (needs_input and not apart), needs_weight, needs_bias, needs_gate
    d_total, d_weight, d_bias, d_gate, d_input = _gradients(
        (grad, total_grad, total, weight, bias, gate, input, stats),
        (*ctx.settings, wanted, ctx.input_dtype if apart and needs_input else None),
    )
    d_bias = grad if ctx.whole_bias else d_bias
    return d_input if apart else d_total, d_weight, d_bias, d_total if ctx.added else None, d_gate, *(None,) * 6


def _through_total(
    grad: Tensor | None, gate: Tensor | None, input: Tensor | None, dims: int
) -> tuple[Tensor | None, ...]:
    """The gradients when only the sum has one."""
    if grad is None or gate is None:
        return grad, None, None, grad, None
    wide = grad.to(compute_type(grad.dtype))
    d_gate = None if input is None else reduced(wide * input, gate, dims)
    return wide * aligned(gate, grad, dims), None, None, grad, d_gate


norm = Operator(
    "norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, int dims, bool centre,"
    " float offset, float eps, ScalarType dtype, bool keep) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    "onepass.norm",
    _allocate,
    Gradient(_save, _backward),
    batches=True,
)
_gradients = Shortcut(
    Operator(
        "norm_backward(Tensor grad, Tensor? total_grad, Tensor total, Tensor? weight, Tensor? bias, Tensor? gate,"
        " Tensor? input, Tensor stats, int dims, bool centre, float offset, float eps, bool[4] wanted,"
        " ScalarType? input_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
        "onepass.norm",
        _allocate_gradients,
        is_backward=True,
        batches=True,
    )
)


def _exported_layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, dtype: torch.dtype, keep: bool
) -> tuple[Tensor, Tensor | None]:
    result, _, stats, _ = norm.overload(input, weight, bias, None, None, dims, True, 0.0, eps, dtype, keep)
    return result, None if stats is None else stats.view(math.prod(input.shape[:-dims]), 2)


define_alias(
    "layer_norm(Tensor input, Tensor? weight, Tensor? bias, int dims, float eps, ScalarType dtype, bool keep)"
    " -> (Tensor, Tensor?)",
    _exported_layer_norm,
)
