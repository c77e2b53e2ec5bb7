"""The steps of a block, as one kernel each around its 8-bit layers. For inference.

A layer that is not 8-bit, or that has adapters or hooks, is simply called.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from onepass.activation.constants import GATED_FORM
from onepass.nn import joined
from onepass.nn.linear import Input, QuantLinear, result_type
from onepass.nn.swapping import is_observed
from onepass.norm import operators
from onepass.norm.arguments import NormArgs, RotatedNormArgs
from onepass.quant import Quantized
from onepass.quant.formats import CODE_TYPES, format_of
from onepass.quant.quantized import unchecked
from onepass.runtime.call_cache import CallCache
from onepass.runtime.compat.modules import children, members

_INPUT_TYPES = {dtype: format_of(dtype).input_format.storage for dtype in CODE_TYPES}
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


def fusable(layer: Module) -> bool:
    return isinstance(layer, QuantLinear) and not children(children(layer)["adapters"]) and not is_observed(layer)


def share_input(layers: Sequence[Any]) -> bool:
    """Whether they are fusable, and one quantised input serves them all."""
    if len(layers) == 1:
        return fusable(layers[0])
    kinds = set()
    for layer in layers:
        if not fusable(layer):
            return False
        parameters, buffers, _ = members(layer)
        if layer.inputs is not None and buffers["input_scale"] is not None:
            return False
        kinds.add(
            (layer.inputs is None, layer.rotation, bool(layer._packing) or _INPUT_TYPES[parameters["codes"].dtype])
        )
    return len(kinds) == 1


def _input_type(layer: QuantLinear) -> torch.dtype | None:
    """Of the codes that a kernel before `layer` may write for it."""
    parameters, buffers, _ = members(layer)
    by_row = layer.inputs is not None and buffers["input_scale"] is None and not layer._packing
    return _INPUT_TYPES[parameters["codes"].dtype] if by_row else None


def reader(layers: Sequence[Any]) -> QuantLinear | None:
    """A layer that speaks for all of them, if they `share_input`."""
    return layers[0] if share_input(layers) else None


def normed(
    layer: QuantLinear | None, x: Tensor, norm: Norm, residual: Tensor | None = None, gate: Tensor | None = None
) -> Normed:
    """The norm of `residual + x * gate` as the fusable `layer` would quantise it, and that sum; or else of `x`."""
    dtype, rotation = (None, None) if layer is None else (_input_type(layer), layer.rotation)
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
    if name is None or not (isinstance(a, Quantized) or all(map(fusable, ups))):
        first, *others = projected(a, ups)
        return activate(first) * others[0] if others else activate(first)
    quantize_to = _input_type(down) if fusable(down) and not down.rotation else None
    if len(ups) == 1:
        return ups[0]._gemm(a, activation=name, quantize_to=quantize_to)
    (gate, up), dtype = ups, result_type(a)
    if name in GATED_FORM and (isinstance(a, Quantized) or share_input(ups)):
        a = up._encoded(a)
        if (result := joined.gemm(a, ups, dtype, GATED_FORM[name], quantize_to)) is not None:
            return result
    # Left unrounded, it gives the bits of the joined GEMM, wherever an offloader has put the weights.
    factor = up._gemm(a, torch.float32 if up.per == "row" or up._packing else dtype)
    return gate._gemm(a, dtype, activation=name, gate=factor, quantize_to=quantize_to)


def added(layer: Any, a: Input, residual: Tensor, gate: Tensor | None = None) -> Tensor:
    """`residual + layer(a) * gate`."""
    if fusable(layer):
        return layer._gemm(a, residual.dtype, residual=residual, gate=gate)
    return residual + (layer(a) if gate is None else layer(a) * gate)
