"""The steps of a block, as one kernel each around its 8-bit layers. For inference.

A layer that is not 8-bit, or that has adapters or hooks, is simply called.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from onepass.activation.constants import GATED
from onepass.nn import joined
from onepass.nn.linear import Input, QuantLinear, result_type
from onepass.nn.swapping import is_observed
from onepass.norm import operators
from onepass.norm.arguments import NormArgs, RotatedNormArgs
from onepass.quant import Quantized
from onepass.quant.quantized import unchecked
from onepass.runtime.call_cache import CallCache
from onepass.runtime.compat.modules import children, member

_GATED_FORM = {plain: gated for gated, plain in GATED.items()}
_norm, _rotated_norm = CallCache(operators.norm, NormArgs).call, CallCache(operators.rotated_norm, RotatedNormArgs).call


class Norm(NamedTuple):
    """`normalise(x) * (weight + offset) + bias` over the last dimension. They may be per sample, as (B, N)."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centre: bool = True
    offset: float = 0.0


class Normed(NamedTuple):
    values: Any  # a Quantized, or a tensor for layers that quantise their own input
    total: Tensor  # what was normalised


class Sizes(NamedTuple):
    in_features: int
    out_features: int


def sizes(layer: Any) -> Sizes | None:
    """Of a linear layer, or of what wraps one."""
    for inputs, outputs in ("in_features", "out_features"), ("nx", "nf"):
        if hasattr(layer, inputs) and hasattr(layer, outputs):
            return Sizes(getattr(layer, inputs), getattr(layer, outputs))
    return None


def fusable(*layers: Module) -> bool:
    for layer in layers:
        if not isinstance(layer, QuantLinear) or children(member(layer, "adapters")) or is_observed(layer):
            return False
    return True


def share_input(layers: Sequence[Any]) -> bool:
    """Whether they are fusable, and one quantised input serves them all."""
    if not layers or not fusable(*layers):
        return False
    if len(layers) == 1:
        return True
    first, *others = [(layer._scaling(), layer.rotation, layer._format().integer) for layer in layers]
    return all(other == first for other in others) and layers[0]._scaling() != "stored"


def _input_type(layer: QuantLinear) -> torch.dtype | None:
    """Of the codes that a kernel before `layer` may write for it."""
    return layer._format().input_format.storage if layer._scaling() == "row" else None


def normed(
    layers: Sequence[Any], x: Tensor, norm: Norm, residual: Tensor | None = None, gate: Tensor | None = None
) -> Normed:
    """The norm of `residual + x * gate` as `layers` would quantise it, and that sum; with no residual, of `x`."""
    dtype, rotation = (_input_type(layers[0]), layers[0].rotation) if share_input(layers) else (None, None)
    tensors, settings = (x, norm.weight, norm.bias, residual, gate), (1, norm.centre, norm.offset, norm.eps)
    if dtype and rotation:
        result, total, _, scale = _rotated_norm(tensors, (*settings, dtype, False, rotation))
    else:
        result, total, _, scale = _norm(tensors, (*settings, dtype or x.dtype, False))
    return Normed(
        unchecked(result, scale, "row", x.dtype, rotation) if dtype else result, x if total is None else total
    )


def projected(a: Input, layers: Sequence[Any]) -> Sequence[Tensor]:
    """Each layer's result, from one GEMM if they are joined. `a` is `Quantized` only if they `share_input`."""
    if not (isinstance(a, Quantized) or share_input(layers)):
        return [layer(a) for layer in layers]
    dtype, a = result_type(a), layers[0]._encoded(a)
    if (whole := joined.gemm(a, layers, dtype)) is None:
        return [layer._gemm(a, dtype) for layer in layers]
    return whole.split_with_sizes([layer.out_features for layer in layers], -1)


def hidden(a: Input, ups: Sequence[Any], name: str | None, activate: Callable[[Tensor], Tensor], down: Any) -> Input:
    """An MLP's activation: as codes, unless `down` must quantise it itself.

    `ups` is the one layer, or the gate and then it. `name` is the epilogue's for `activate`, if it has one.
    """
    if name is None or not (isinstance(a, Quantized) or fusable(*ups)):
        first, *others = projected(a, ups)
        return activate(first) * others[0] if others else activate(first)
    quantize_to = _input_type(down) if fusable(down) and not down.rotation else None
    if len(ups) == 1:
        return ups[0]._gemm(a, activation=name, quantize_to=quantize_to)
    (gate, up), dtype = ups, result_type(a)
    if name in _GATED_FORM and (isinstance(a, Quantized) or share_input(ups)):
        a = up._encoded(a)
        if (result := joined.gemm(a, ups, dtype, _GATED_FORM[name], quantize_to)) is not None:
            return result
    # Left unrounded, it gives the bits of the joined GEMM, wherever an offloader has put the weights.
    factor = up._gemm(a, torch.float32 if up.per == "row" else dtype)
    return gate._gemm(a, dtype, activation=name, gate=factor, quantize_to=quantize_to)


def added(layer: Any, a: Input, residual: Tensor, gate: Tensor | None = None) -> Tensor:
    """`residual + layer(a) * gate`."""
    if fusable(layer):
        return layer._gemm(a, residual.dtype, residual=residual, gate=gate)
    return residual + (layer(a) if gate is None else layer(a) * gate)
