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
from onepass.runtime.call_cache import CallCache
from onepass.runtime.layout import compute_type, dense_like
from onepass.runtime.operator import Operator, define_alias
from onepass.runtime.wiring import NOTHING, Wired, Wiring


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


def _wire(
    needs: Sequence[bool], input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    gate: Tensor | None, dims: int, centre: bool, offset: float, eps: float, dtype: torch.dtype, keep: bool,
) -> Wiring:  # fmt: skip
    added, plain = residual is not None, dtype.itemsize > 1
    # A bias as large as the input has the result's own gradient, so it need not be kept.
    whole_bias = bias is not None and bias.dim() == input.dim() and bias.shape == input.shape
    apart = residual is not None and (gate is not None or input.dtype != residual.dtype)  # or they share one gradient
    wanted = needs[3] or (needs[0] and not apart), needs[1], needs[2], needs[4]
    return Wiring(
        moving=(0,) * plain + (1,) * added,
        saved=(6 if added else 0, 1, NOTHING if whole_bias else 2, 4, 0 if needs[4] else NOTHING, 7),
        backward=_gradients if keep and not added else _gradients_from_what_there_is,
        settings=(dims, centre, offset, eps, wanted, input.dtype if apart and needs[0] else None),
        returned=(4 if apart else 0, 1, 5 if whole_bias else 2, 0 if added else NOTHING, 3),
    )


def _gradients_from_what_there_is(tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    grad, total_grad, total, _, _, gate, input, stats = tensors
    if grad is None:  # only the sum was used, if anything
        if total_grad is None or gate is None:
            return total_grad, None, None, None, total_grad
        wide = total_grad.to(compute_type(total_grad.dtype))
        d_gate = None if input is None else reduced(wide * input, gate, settings[0])
        return total_grad, None, None, d_gate, wide * aligned(gate, wide, settings[0])
    if stats is None:  # a program that was traced without gradients is being trained
        stats = norm(total.detach(), None, None, None, None, *settings[:4], total.dtype, True)[2]
    return _gradients((*tensors[:-1], stats), settings)


norm = Operator(
    "norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, int dims, bool centre,"
    " float offset, float eps, ScalarType dtype, bool keep) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    "onepass.norm",
    _allocate,
    Wired(_wire, grads=2, results=5),
    batches=True,
    sharding=lambda *args: (0, [0 if tensor is None else tensor.dim() - args[5] for tensor in args[:5]]),
)
# For inference: the same, but the result is rotated before it becomes codes.
rotated_norm = Operator(
    "rotated_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, int dims, bool centre,"
    " float offset, float eps, ScalarType dtype, bool keep, int rotation) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    "onepass.norm",
    lambda *args: _allocate(*args[:-1]),
)
_gradients = CallCache(
    Operator(
        "norm_backward(Tensor grad, Tensor? total_grad, Tensor total, Tensor? weight, Tensor? bias, Tensor? gate,"
        " Tensor? input, Tensor stats, int dims, bool centre, float offset, float eps, bool[4] wanted,"
        " ScalarType? input_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
        "onepass.norm",
        _allocate_gradients,
        is_backward=True,
        batches=True,
    )
).call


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
