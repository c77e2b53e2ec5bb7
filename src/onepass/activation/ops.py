"""The public activations: checks, registration and autograd. One operator serves all: `name(input) * up`.

Each takes `quantize_to`, a code type, and then gives a `Quantized` with row scales.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.quant.constants import CODE_TYPES
from onepass.quant.quantized import unchecked
from onepass.runtime import checks
from onepass.runtime.layout import dense_like
from onepass.runtime.operator import Gradient, Operator, define_alias
from onepass.runtime.shortcut import Shortcut


def _allocate(input: Tensor, up: Tensor | None, name: str, codes: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    if codes is None:
        return torch.empty_like(input), None
    return dense_like(input, codes), input.new_empty((*input.shape[:-1], 1), dtype=torch.float32)


def _allocate_gradients(
    grad: Tensor, input: Tensor, up: Tensor | None, name: str, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    return tuple(torch.empty_like(input) if want else None for want in wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    input, up, ctx.activation, codes = inputs
    ctx.constants = () if codes is None else (0, 1)
    if codes is None:
        ctx.save_for_backward(input, up)
    else:
        ctx.mark_non_differentiable(*output)


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    input, up = ctx.saved_tensors
    wanted = ctx.needs_input_grad[0], up is not None and ctx.needs_input_grad[1]
    return *_gradients((grad, input, up), (ctx.activation, wanted)), None, None


def _settle(input: Tensor, up: Tensor | None, name: str, gated: bool, codes: torch.dtype | None) -> tuple[Any, ...]:
    first = "gate" if gated else "input"
    checks.tensor(first, input)
    if gated:
        checks.companion("up", up, (input.dtype,), input.shape, first, input)
    if codes is not None:
        checks.dtype("quantize_to", codes, CODE_TYPES)
        if input.dim() == 0:
            raise checks.ShapeError(f"{first} must have at least one dimension beside quantize_to, got shape ()")
    return input, up, name, codes


_operator = Operator(
    "activation(Tensor input, Tensor? up, str name, ScalarType? codes) -> (Tensor, Tensor?)",
    "onepass.activation",
    _allocate,
    Gradient(_save, _backward),
    batches=True,
)
_activation = Shortcut(_operator, _settle)
_gradients = Shortcut(
    Operator(
        "activation_backward(Tensor grad, Tensor input, Tensor? up, str name, bool[2] wanted) -> (Tensor?, Tensor?)",
        "onepass.activation",
        _allocate_gradients,
        is_backward=True,
        batches=True,
    )
)
define_alias("gelu_tanh(Tensor input) -> Tensor", lambda input: _operator.overload(input, None, "gelu_tanh", None)[0])


def _activated(tensors: tuple[Any, Any], *options: Any) -> Any:
    result, scale = _activation(tensors, options)
    return result if scale is None else unchecked(result, scale, "row", tensors[0].dtype)


def gelu_tanh(input: Tensor, *, quantize_to: torch.dtype | None = None) -> Any:
    """`F.gelu(input, approximate="tanh")`, within one ulp in 16 bits all the way down the negative tail."""
    return _activated((input, None), "gelu_tanh", False, quantize_to)


def gelu(input: Tensor, approximate: str = "none", *, quantize_to: torch.dtype | None = None) -> Any:
    """`F.gelu`: `input` times the normal distribution function, or with `approximate="tanh"`, `gelu_tanh`."""
    if approximate not in ("none", "tanh"):
        raise checks.ShapeError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return _activated((input, None), "gelu" if approximate == "none" else "gelu_tanh", False, quantize_to)


def geglu(gate: Tensor, up: Tensor, *, quantize_to: torch.dtype | None = None) -> Any:
    """`gelu_tanh(gate) * up`, rounded once. The two halves of one tensor are read in place."""
    return _activated((gate, up), "gelu_tanh", True, quantize_to)


def swiglu(gate: Tensor, up: Tensor, *, quantize_to: torch.dtype | None = None) -> Any:
    """`F.silu(gate) * up`, rounded once. The two halves of one tensor are read in place."""
    return _activated((gate, up), "silu", True, quantize_to)
