"""Turning quantised layers back into float ones."""

from importlib import import_module
from typing import Any

import torch
from torch import nn

from onepass.models import adapters
from onepass.models.experts import ConvertedExperts
from onepass.nn.linear import QuantLinear
from onepass.quant import dequantize


def float_layer(layer: QuantLinear) -> nn.Module:
    """Of the class that it was made from, with its bias and its adapters."""
    weight = dequantize(layer._quantized())
    with torch.device("meta"):
        if layer._was_conv1d:
            plain = import_module("transformers.pytorch_utils").Conv1D(layer.out_features, layer.in_features)
        else:
            plain = nn.Linear(layer.in_features, layer.out_features)
    plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if layer._was_conv1d else weight), layer.bias
    for name, adapter in layer.adapters.items():
        adapters.attach(plain, name, adapter)
    return plain.train(layer.training)


def dequantize_model(model: nn.Module) -> nn.Module:
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, (QuantLinear, ConvertedExperts)):
            if (module if isinstance(module, QuantLinear) else module.down).codes.is_meta:
                raise ValueError(f"{name} must hold its weight to be dequantised, but it is offloaded")
            names.setdefault(id(module), []).append(name)
    for known_as in names.values():
        layer: Any = model.get_submodule(known_as[0])
        plain = float_layer(layer) if isinstance(layer, QuantLinear) else layer.in_floats()
        for name in known_as:
            model.set_submodule(name, plain)
    return model
