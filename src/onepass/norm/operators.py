"""The one operator behind every norm, and its derivative.

    total  = residual + input * gate, rounded to the residual's dtype; with no residual, the input
    result = normalise(total) * (weight + offset) + bias

The leading dimensions of `weight`, `bias` and `gate` line up with the input's *first* ones, and may stop early or end
in ones. So (N,), (B, N), (B, 1, N) and (B, T, N) all suit (B, T, N), and `vmap` only has to add a dimension in front.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.norm.arguments import (
    BackwardArgs,
    ForwardArgs,
    Gradients,
    NormArgs,
    NormResults,
    RotatedNormArgs,
    operands,
)
from onepass.norm.reference import aligned, reduced
from onepass.runtime import shards
from onepass.runtime.call_cache import CallCache
from onepass.runtime.gradients import BackwardSpec, SpecifiedGradient, Tensors
from onepass.runtime.layout import compute_type, dense_like
from onepass.runtime.operator import Operator, define_alias


def _allocate(args: ForwardArgs) -> NormResults:
    input, residual = args.input, args.residual
    return NormResults(
        dense_like(input, args.dtype),
        None if residual is None else dense_like(residual, residual.dtype),
        input.new_empty((*input.shape[: -args.dims], 2), dtype=compute_type(input.dtype)) if args.keep else None,
        input.new_empty((*input.shape[:-1], 1), dtype=torch.float32) if args.dtype.itemsize == 1 else None,
    )


def _allocate_gradients(args: BackwardArgs) -> Gradients:
    pairs = zip((args.total, args.weight, args.bias, args.gate), args.wanted, strict=True)
    gradients = [dense_like(tensor, tensor.dtype) if want and tensor is not None else None for tensor, want in pairs]
    return Gradients._make([*gradients, None if args.input_dtype is None else dense_like(args.total, args.input_dtype)])


def _backward_spec(args: NormArgs, needs: set[str]) -> BackwardSpec:
    input, bias, residual = args.input, args.bias, args.residual
    added = residual is not None
    # A bias as large as the input has the result's own gradient, so it need not be kept.
    whole_bias = bias is not None and bias.dim() == input.dim() and bias.shape == input.shape
    # Otherwise the input and the residual share one gradient.
    apart = residual is not None and (args.gate is not None or input.dtype != residual.dtype)
    total_wanted = "residual" in needs or ("input" in needs and not apart)
    wanted = total_wanted, "weight" in needs, "bias" in needs, "gate" in needs
    input_dtype = input.dtype if apart and "input" in needs else None
    options = args.dims, args.centre, args.offset, args.eps, wanted, input_dtype
    whole = args.keep and not added  # the backward is sure of the result's gradient and of the statistics
    return BackwardSpec(
        differentiable=("out",) * (args.dtype.itemsize > 1) + ("total",) * added,
        call=_gradients.for_options(options) if whole else partial(_gradients_from_what_there_is, options),
        tensors=(
            *("grad_out", "grad_total", "total" if added else "input"),
            *("weight", None if whole_bias else "bias", "gate"),
            *("input" if "gate" in needs else None, "stats"),
        ),
        returns=Gradients._fields,
        gradients={
            "input": "d_input" if apart else "d_total",
            "weight": "d_weight",
            "bias": "grad_out" if whole_bias else "d_bias",
            "gate": "d_gate",
            **({"residual": "d_total"} if added else {}),
        },
    )


def _gradients_from_what_there_is(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Tensors:
    grad, total_grad, total, weight, bias, gate, input, stats = tensors
    dims, centre, offset, eps, _, _ = options
    if grad is None:  # only the total was used, if anything
        if total_grad is None or gate is None:
            return Gradients(total_grad, None, None, None, total_grad)
        wide = total_grad.to(compute_type(total_grad.dtype))
        d_gate = None if input is None else reduced(wide * input, gate, dims)
        return Gradients(total_grad, None, None, d_gate, wide * aligned(gate, wide, dims))
    if stats is None:  # a program that was traced without gradients is being trained
        _, _, stats, _ = norm(total.detach(), None, None, None, None, dims, centre, offset, eps, total.dtype, True)
        tensors = grad, total_grad, total, weight, bias, gate, input, stats
    return _gradients.call(tensors, options)


def _sharding(args: NormArgs) -> shards.Rule:
    return shards.Rule(0, [0 if tensor is None else tensor.dim() - args.dims for tensor in operands(args)])


norm = Operator(
    "norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, int dims, bool centre,"
    " float offset, float eps, ScalarType dtype, bool keep) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    "onepass.norm",
    _allocate,
    SpecifiedGradient(_backward_spec, NormArgs, NormResults),
    arguments=NormArgs,
    cached=True,
    batches=True,
    sharding=_sharding,
)
# For inference only.
rotated_norm = Operator(
    "rotated_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, int dims, bool centre,"
    " float offset, float eps, ScalarType dtype, bool keep, int rotation) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    "onepass.norm",
    _allocate,
    arguments=RotatedNormArgs,
    cached=True,
)
_backward = Operator(
    "norm_backward(Tensor grad, Tensor? total_grad, Tensor total, Tensor? weight, Tensor? bias, Tensor? gate,"
    " Tensor? input, Tensor stats, int dims, bool centre, float offset, float eps, bool[4] wanted,"
    " ScalarType? input_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    "onepass.norm",
    _allocate_gradients,
    arguments=BackwardArgs,
    cached=True,
    is_backward=True,
    batches=True,
)
_gradients = CallCache(_backward, BackwardArgs)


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
