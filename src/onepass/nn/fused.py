"""Steps of a block that run as one kernel each, around `QuantLinear` layers that `fusable` accepts. For inference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from onepass.activation.constants import GATED
from onepass.gemm import scaled_linear
from onepass.nn.linear import QuantLinear, result_type
from onepass.norm import operators
from onepass.quant import Quantized
from onepass.quant.quantized import unchecked

_GATED_FORM = {plain: gated for gated, plain in GATED.items()}


class Norm(NamedTuple):
    """`normalise(x) * (weight + offset) + bias` over the last dimension. They may be per sample, as (B, N)."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centre: bool = True
    offset: float = 0.0


def unwatched(*modules: Module) -> bool:
    """Whether nothing would notice that they were not called. Offloading, for one, replaces `forward`."""
    return not any(m._forward_hooks or m._forward_pre_hooks or "forward" in m.__dict__ for m in modules)


def fusable(*layers: Any) -> bool:
    return all(isinstance(layer, QuantLinear) and len(layer.adapters) == 0 and unwatched(layer) for layer in layers)


def read_alike(first: QuantLinear, *others: QuantLinear) -> bool:
    """Whether one quantised input serves them all."""
    kinds = [(layer.inputs, layer.rotation, layer.codes.dtype == torch.int8) for layer in (first, *others)]
    return all(kind == kinds[0] for kind in kinds) and (first.inputs != "stored" or not others)


def _input_codes(layer: QuantLinear) -> torch.dtype | None:
    integer = layer.codes.dtype == torch.int8
    return None if layer.inputs != "row" else torch.int8 if integer else torch.float8_e4m3fn


def normed(
    layer: QuantLinear, x: Tensor, norm: Norm, residual: Tensor | None = None, gate: Tensor | None = None
) -> tuple[Tensor | Quantized, Tensor]:
    """The norm of `residual + x * gate` as `layer` would quantise it, and that sum; with no residual, of `x` itself."""
    codes, args = (
        _input_codes(layer),
        (x, norm.weight, norm.bias, residual, gate, 1, norm.centre, norm.offset, norm.eps),
    )
    if codes and layer.rotation:
        result, total, _, scale = operators.rotated_norm(*args, codes, False, layer.rotation)
    else:
        result, total, _, scale = operators.norm(*args, codes or x.dtype, False)
    return unchecked(result, scale, "row", x.dtype, layer.rotation) if codes else result, x if total is None else total


def join(gate: QuantLinear, up: QuantLinear) -> None:
    """Lay the two weights end to end, if one product can serve both. Each layer's tensors become views."""
    if gate.per != "row" or up.per != "row" or gate.bias is not None or up.bias is not None or _joint(gate, up):
        return
    kinds = [(layer.codes.dtype, layer.codes.shape, layer.codes.device) for layer in (gate, up)]
    if kinds[0] == kinds[1] and read_alike(gate, up):
        with torch.inference_mode(False):
            codes, scale = torch.cat([gate.codes, up.codes]), torch.cat([gate.scale, up.scale])
            (gate.codes, up.codes), (gate.scale, up.scale) = codes.chunk(2), scale.chunk(2)
        gate._joint = codes, scale, gate.codes, gate.scale, up.codes, up.scale


def _joint(gate: QuantLinear, up: QuantLinear) -> Quantized | None:
    if gate._joint is None:
        return None
    codes, scale, *parts = gate._joint
    same = parts[0] is gate.codes and parts[1] is gate.scale and parts[2] is up.codes and parts[3] is up.scale
    return unchecked(codes, scale, "row", gate._dtype, gate.rotation) if same else None


def hidden(
    a: Tensor | Quantized, up: QuantLinear, activation: str, down: QuantLinear, gate: QuantLinear | None = None
) -> Tensor | Quantized:
    """`activation(up(a))`, or `activation(gate(a)) * up(a)`: as codes, unless `down` must quantise it itself.

    A gate and `up` must `read_alike`, unless `a` is a plain tensor.
    """
    options = {"quantize_to": None if down.rotation else _input_codes(down)}
    if gate is None:
        return up._product(a, activation=activation, **options)
    if activation in _GATED_FORM and (both := _joint(gate, up)) is not None:
        form, dtype = _GATED_FORM[activation], result_type(a)
        return scaled_linear(up._encoded(a), both, activation=form, out_dtype=dtype, **options)
    return gate._product(a, activation=activation, gate=up._product(a), **options)
