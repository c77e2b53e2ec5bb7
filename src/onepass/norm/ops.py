"""The public norms: checks, registration and autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.norm.constants import MAX_WIDTH
from onepass.runtime import checks
from onepass.runtime.layout import compute_type, dense_like
from onepass.runtime.operator import Gradient, Operator, wants_grad


def _allocate(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, dtype: torch.dtype, keep: bool
) -> tuple[Tensor, Tensor | None]:
    stats = input.new_empty((math.prod(input.shape[:-dims]), 2), dtype=compute_type(input.dtype)) if keep else None
    return dense_like(input, dtype), stats


def _allocate_gradients(
    grad: Tensor, input: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dims: int, eps: float,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return tuple(
        dense_like(tensor, tensor.dtype) if want and tensor is not None else None
        for tensor, want in zip((input, weight, bias), wanted, strict=True)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    input, weight, bias, ctx.dims, ctx.eps, ctx.dtype, _ = inputs
    ctx.save_for_backward(input, weight, bias, output[1])
    ctx.set_materialize_grads(False)
    if output[1] is not None:
        ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    input, weight, bias, stats = ctx.saved_tensors
    if stats is None:  # a program that was traced without gradients is being trained
        stats = _layer_norm(input.detach(), None, None, ctx.dims, ctx.eps, ctx.dtype, True)[1]
    grads = _layer_norm_backward(grad, input, weight, bias, stats, ctx.dims, ctx.eps, list(ctx.needs_input_grad[:3]))
    return *grads, None, None, None, None


_layer_norm = Operator(
    "layer_norm(Tensor input, Tensor? weight, Tensor? bias, int dims, float eps, ScalarType dtype, bool keep)"
    " -> (Tensor, Tensor?)",
    "onepass.norm",
    _allocate,
    Gradient(_save, _backward),
)
_layer_norm_backward = Operator(
    "layer_norm_backward(Tensor grad, Tensor input, Tensor? weight, Tensor? bias, Tensor stats, int dims, float eps,"
    " bool[3] wanted) -> (Tensor?, Tensor?, Tensor?)",
    "onepass.norm",
    _allocate_gradients,
    is_backward=True,
)


def _trailing_shape(input: Tensor, normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(normalized_shape, (tuple, list)):
        shape = tuple(normalized_shape)
    elif isinstance(normalized_shape, (int, torch.SymInt)):
        shape = (normalized_shape,)
    else:
        raise TypeError(f"normalized_shape must be an int or a tuple of ints, got {type(normalized_shape).__name__}")
    if not shape or input.shape[-len(shape) :] != shape:
        raise checks.ShapeError(
            f"normalized_shape must be one or more last dimensions of input's shape {tuple(input.shape)}, got {shape}"
        )
    if math.prod(shape) > MAX_WIDTH:
        raise checks.ShapeError(f"normalized_shape must hold at most {MAX_WIDTH} elements, got {shape}")
    return shape


_PARAMETER_TYPES = {
    torch.float64: (torch.float64,),
    torch.float32: (torch.float32,),
    torch.bfloat16: (torch.bfloat16, torch.float32),
    torch.float16: (torch.float16, torch.float32),
}
_AUTOCAST_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) * rsqrt(var + eps) * weight + bias` over the last dimensions, as `F.layer_norm` takes them.

    `weight` and `bias` have the dtype of `input`, or float32 beside 16-bit input. Under GPU autocast the result is
    float32, as PyTorch's is.
    """
    checks.tensor("input", input)
    shape = _trailing_shape(input, normalized_shape)
    dtype = input.dtype
    allowed: tuple[torch.dtype, ...] = _PARAMETER_TYPES[dtype]
    if input.is_cuda and torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype, allowed = torch.float32, _AUTOCAST_TYPES
    if weight is not None:
        checks.companion("weight", weight, allowed, shape, "input", input)
    if bias is not None:
        checks.companion("bias", bias, allowed, shape, "input", input)
    eps = checks.non_negative("eps", eps)
    return _layer_norm(input, weight, bias, len(shape), eps, dtype, wants_grad(input, weight, bias))[0]
