"""Adapters on any linear layer. A `QuantLinear` applies its own, and a plain layer gets a hook that does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleDict

from onepass.nn.linear import Adapter, QuantLinear, is_linear, weight_of


def adaptable(model: Module) -> dict[str, Any]:
    """The linear layers by name, but for those that `nn.MultiheadAttention` reads and never calls."""
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, torch.nn.MultiheadAttention)}
    linear = {n: m for n, m in model.named_modules() if isinstance(m, QuantLinear) or is_linear(m)}
    return {name: layer for name, layer in linear.items() if layer not in uncalled}


def weight_like(layer: Any) -> Any:
    """Has the (N, K) shape, the device and the dtype that the layer works in."""
    return layer._quantized() if isinstance(layer, QuantLinear) else weight_of(layer)


def held_by(layer: Any) -> Any:
    return layer.adapters if isinstance(layer, QuantLinear) or hasattr(layer, "_adapters_hook") else ModuleDict()


def _add_updates(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    x = (*args, *kwargs.values())[0].to(output.dtype)
    for adapter in layer.adapters.values():
        if adapter.strength:
            low = F.linear(x, adapter.down.to(x.dtype)) * (adapter.scaling * adapter.strength)
            output = output + F.linear(low, adapter.up.to(x.dtype))
    return output


def attach(layer: Any, name: str, adapter: Adapter) -> None:
    if not isinstance(layer, QuantLinear) and not hasattr(layer, "_adapters_hook"):
        layer.adapters = ModuleDict()
        layer._adapters_hook = layer.register_forward_hook(_add_updates, prepend=True, with_kwargs=True)
    layer.adapters[name] = adapter


def detach(layer: Any, name: str) -> None:
    del layer.adapters[name]
    if not isinstance(layer, QuantLinear) and not layer.adapters:
        layer._adapters_hook.remove()
        del layer.adapters, layer._adapters_hook
