"""The public activations: checks, registration and autograd."""

from typing import Any

import torch
from torch import Tensor

from onepass.runtime import checks
from onepass.runtime.operator import Gradient, Operator


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    return _gelu_tanh_backward(grad, *ctx.saved_tensors)


_gelu_tanh = Operator(
    "gelu_tanh(Tensor input) -> Tensor",
    "onepass.activation",
    lambda input: torch.empty_like(input),
    Gradient(_save, _backward),
)
_gelu_tanh_backward = Operator(
    "gelu_tanh_backward(Tensor grad, Tensor input) -> Tensor",
    "onepass.activation",
    lambda grad, input: torch.empty_like(input),
    is_backward=True,
)


def gelu_tanh(input: Tensor) -> Tensor:
    """`F.gelu(input, approximate="tanh")`, within one ulp in 16 bits all the way down the negative tail."""
    checks.tensor("input", input)
    return _gelu_tanh(input)
