"""The public activations: checks, registration and autograd. One operator serves all: `name(input) * up`.

Each takes `quantize_to`, a code type, and then gives a `Quantized` with row scales.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.quant.formats import CODE_TYPES
from onepass.quant.quantized import unchecked
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache
from onepass.runtime.layout import dense_like
from onepass.runtime.operator import Operator, define_alias
from onepass.runtime.wiring import Wired, Wiring


def _allocate(input: Tensor, up: Tensor | None, name: str, codes: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    if codes is None:
        return torch.empty_like(input), None
    return dense_like(input, codes), input.new_empty((*input.shape[:-1], 1), dtype=torch.float32)


def _allocate_gradients(
    grad: Tensor, input: Tensor, up: Tensor | None, name: str, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    return tuple(torch.empty_like(input) if want else None for want in wanted)


def _wire(needs: Sequence[bool], input: Tensor, up: Tensor | None, name: str, codes: torch.dtype | None) -> Wiring:
    moving, saved = ((0,), (0, 1)) if codes is None else ((), ())
    return Wiring(moving, saved, _gradients, (name, (needs[0], up is not None and needs[1])), (0, 1))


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
    Wired(_wire, grads=1, results=2),
    batches=True,
    sharding=lambda input, up, name, codes: (0, [input.dim() - (codes is not None)] * 2),
)
_activation = CallCache(_operator, _settle).call
_gradients = CallCache(
    Operator(
        "activation_backward(Tensor grad, Tensor input, Tensor? up, str name, bool[2] wanted) -> (Tensor?, Tensor?)",
        "onepass.activation",
        _allocate_gradients,
        is_backward=True,
        batches=True,
    )
).call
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
