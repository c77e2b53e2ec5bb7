"""The public activations: checks, registration and autograd. One operator serves all: `name(input) * up`.

Each takes `quantize_to`, a code type, and then gives a `Quantized` with row scales.
"""

from typing import Any

import torch
from torch import Tensor

from onepass.activation.arguments import ActivationArgs, ActivationResults, BackwardArgs, Gradients
from onepass.quant.formats import CODE_TYPES
from onepass.quant.quantized import unchecked
from onepass.runtime import checks, shards
from onepass.runtime.call_cache import CallCache
from onepass.runtime.gradients import BackwardSpec, SpecifiedGradient
from onepass.runtime.layout import dense_like
from onepass.runtime.operator import Operator, define_alias


def _allocate(args: ActivationArgs) -> ActivationResults:
    if args.codes is None:
        return ActivationResults(torch.empty_like(args.input), None)
    scale = args.input.new_empty((*args.input.shape[:-1], 1), dtype=torch.float32)
    return ActivationResults(dense_like(args.input, args.codes), scale)


def _allocate_gradients(args: BackwardArgs) -> Gradients:
    return Gradients(*[torch.empty_like(args.input) if want else None for want in args.wanted])


def _backward_spec(args: ActivationArgs, needs: set[str]) -> BackwardSpec:
    differentiable = args.codes is None
    return BackwardSpec(
        differentiable=("out",) if differentiable else (),
        call=_gradients.for_options((args.name, ("input" in needs, "up" in needs))),
        tensors=("grad_out", "input", "up") if differentiable else (),
        returns=Gradients._fields,
        gradients={"input": "d_input", "up": "d_up"},
    )


def _validate(input: Tensor, up: Tensor | None, name: str, gated: bool, codes: torch.dtype | None) -> ActivationArgs:
    first = "gate" if gated else "input"
    checks.tensor(first, input)
    if gated:
        checks.companion("up", up, (input.dtype,), input.shape, first, input)
    if codes is not None:
        checks.dtype("quantize_to", codes, CODE_TYPES)
        if input.dim() == 0:
            raise checks.ShapeError(f"{first} must have at least one dimension beside quantize_to, got shape ()")
    return ActivationArgs(input, up, name, codes)


_operator = Operator(
    "activation(Tensor input, Tensor? up, str name, ScalarType? codes) -> (Tensor, Tensor?)",
    "onepass.activation",
    _allocate,
    SpecifiedGradient(_backward_spec, ActivationArgs, ActivationResults),
    arguments=ActivationArgs,
    cached=True,
    batches=True,
    sharding=lambda args: shards.Rule(0, [args.input.dim() - (args.codes is not None)] * 2),
)
_backward = Operator(
    "activation_backward(Tensor grad, Tensor input, Tensor? up, str name, bool[2] wanted) -> (Tensor?, Tensor?)",
    "onepass.activation",
    _allocate_gradients,
    arguments=BackwardArgs,
    cached=True,
    is_backward=True,
    batches=True,
)
_activation, _gradients = CallCache(_operator, _validate).call, CallCache(_backward, BackwardArgs)


def _exported_gelu_tanh(input: Tensor) -> Tensor:
    result, _ = _operator.overload(input, None, "gelu_tanh", None)
    return result


define_alias("gelu_tanh(Tensor input) -> Tensor", _exported_gelu_tanh)


def _activated(input: Tensor, up: Tensor | None, name: str, gated: bool, codes: torch.dtype | None) -> Any:
    result, scale = _activation((input, up), (name, gated, codes))
    return result if scale is None else unchecked(result, scale, "row", input.dtype)


def gelu_tanh(input: Tensor, *, quantize_to: torch.dtype | None = None) -> Any:
    """`F.gelu(input, approximate="tanh")`, within one ulp in 16 bits all the way down the negative tail."""
    return _activated(input, None, "gelu_tanh", False, quantize_to)


def gelu(input: Tensor, approximate: str = "none", *, quantize_to: torch.dtype | None = None) -> Any:
    """`F.gelu`: `input` times the normal distribution function, or with `approximate="tanh"`, `gelu_tanh`."""
    if approximate not in ("none", "tanh"):
        raise checks.ShapeError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return _activated(input, None, "gelu" if approximate == "none" else "gelu_tanh", False, quantize_to)


def geglu(gate: Tensor, up: Tensor, *, quantize_to: torch.dtype | None = None) -> Any:
    """`gelu_tanh(gate) * up`, rounded once. The two halves of one tensor are read in place."""
    return _activated(gate, up, "gelu_tanh", True, quantize_to)


def swiglu(gate: Tensor, up: Tensor, *, quantize_to: torch.dtype | None = None) -> Any:
    """`F.silu(gate) * up`, rounded once. The two halves of one tensor are read in place."""
    return _activated(gate, up, "silu", True, quantize_to)
