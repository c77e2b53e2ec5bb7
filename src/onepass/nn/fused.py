"""Steps of a block that run as one kernel each, around `QuantLinear` layers that `fusable` accepts. For inference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from onepass.activation.constants import GATED
from onepass.gemm import scaled_linear
from onepass.gemm.dynamic import input_codes
from onepass.nn.linear import QuantLinear, member, result_type
from onepass.norm import operators
from onepass.quant import Quantized
from onepass.quant.quantized import unchecked
from onepass.runtime.call_cache import CallCache
from onepass.runtime.layout import end_to_end

_GATED_FORM = {plain: gated for gated, plain in GATED.items()}
_norm, _rotated_norm = CallCache(operators.norm).call, CallCache(operators.rotated_norm).call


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
    plain = all(isinstance(layer, QuantLinear) and len(member(layer, "adapters")) == 0 for layer in layers)
    return plain and unwatched(*layers)


def read_alike(first: QuantLinear, *others: QuantLinear) -> bool:
    """Whether one quantised input serves them all."""
    kinds = [(each._scaling(), each.rotation, member(each, "codes").dtype == torch.int8) for each in (first, *others)]
    return all(kind == kinds[0] for kind in kinds) and (first._scaling() != "stored" or not others)


def _input_codes(layer: QuantLinear | None) -> torch.dtype | None:
    return None if layer is None or layer._scaling() != "row" else input_codes(member(layer, "codes"))


def normed(
    layer: QuantLinear | None, x: Tensor, norm: Norm, residual: Tensor | None = None, gate: Tensor | None = None
) -> tuple[Any, Tensor]:
    """The norm of `residual + x * gate` as `layer` would quantise it, and that sum; with no residual, of `x` itself."""
    codes, rotation = _input_codes(layer), None if layer is None else layer.rotation
    tensors, settings = (x, norm.weight, norm.bias, residual, gate), (1, norm.centre, norm.offset, norm.eps)
    if codes and rotation:
        result, total, _, scale = _rotated_norm(tensors, (*settings, codes, False, rotation))
    else:
        result, total, _, scale = _norm(tensors, (*settings, codes or x.dtype, False))
    return unchecked(result, scale, "row", x.dtype, rotation) if codes else result, x if total is None else total


def join(*layers: Any) -> None:
    """Lay the weights end to end, if one product can serve them all. Each layer's tensors become views."""
    if len(set(layers)) < max(2, len(layers)) or not all(type(layer) is QuantLinear for layer in layers):
        return
    kinds = {(each.per, each.in_features, each.codes.dtype, each.codes.device, each.bias is None) for each in layers}
    if len(kinds) == 1 and layers[0].per == "row" and read_alike(*layers):
        with torch.inference_mode(False):
            codes, scale = (
                end_to_end([getattr(each, name) for each in layers]).detach() for name in ("codes", "scale")
            )
            sizes = [layer.out_features for layer in layers]
            for layer, *parts in zip(layers, codes.split(sizes), scale.split(sizes), strict=True):
                layer.codes, layer.scale = (part.detach() for part in parts)
        for whole in codes, scale:  # or a compiler would take them for inputs, and copy them into its CUDA graphs
            torch._dynamo.mark_static(whole)
            torch._dynamo.mark_static_address(whole, guard=False)
        layers[0]._joint = codes, scale, [(layer.codes, layer.scale) for layer in layers]


def _joint(layers: Sequence[QuantLinear]) -> tuple[Quantized, Tensor | None] | None:
    """The weight and the bias of all, if they are as `join` left them."""
    first = layers[0]
    if first._joint is None or len(first._joint[2]) != len(layers):
        return None
    codes, scale, parts = first._joint
    biases = [member(layer, "bias") for layer in layers]
    for layer, part, bias in zip(layers, parts, biases, strict=True):
        moved = part[0] is not member(layer, "codes") or part[1] is not member(layer, "scale")
        if moved or (bias is None) != (biases[0] is None):
            return None
    weight = unchecked(codes, scale, "row", first._dtype, first.rotation)
    return weight, None if biases[0] is None else torch.cat(biases)


def projected(a: Tensor | Quantized, layers: Sequence[QuantLinear]) -> Sequence[Tensor]:
    """Each layer's result, from one product if they are joined. They must `read_alike`."""
    dtype, a = result_type(a), layers[0]._encoded(a)
    if (joint := _joint(layers)) is None:
        return [layer._product(a, dtype) for layer in layers]
    whole: Any = scaled_linear(a, *joint, out_dtype=dtype)
    return whole.split_with_sizes([layer.out_features for layer in layers], -1)


def hidden(
    a: Tensor | Quantized, up: QuantLinear, activation: str, down: QuantLinear | None, gate: QuantLinear | None = None
) -> Tensor | Quantized:
    """`activation(up(a))`, or `activation(gate(a)) * up(a)`: as codes, unless `down` must quantise it itself.

    A gate and `up` must `read_alike`, unless `a` is a plain tensor.
    """
    options: dict[str, Any] = {"quantize_to": None if down is None or down.rotation else _input_codes(down)}
    if gate is None:
        return up._product(a, activation=activation, **options)
    if activation in _GATED_FORM and (joint := _joint((gate, up))) is not None:
        form, dtype = _GATED_FORM[activation], result_type(a)
        return scaled_linear(up._encoded(a), *joint, activation=form, out_dtype=dtype, **options)
    return gate._product(a, activation=activation, gate=up._product(a), **options)
