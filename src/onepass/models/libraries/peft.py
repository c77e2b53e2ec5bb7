"""PEFT's layers around 8-bit ones. They work as they are, through `QuantLinear.weight`; this makes them fast, and lets
`modules_to_save` train.

PEFT asks no library but those it knows, so PyTorch's hook on the registration of modules tells us of its wrappers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.floats import dequantize_model, float_layer
from onepass.nn.linear import QuantLinear, low_rank
from onepass.nn.swapping import has_foreign_forward, is_observed, swap
from onepass.runtime.compat.modules import children, has_backward_hooks, has_global_forward_hooks, member

_TRAINED = "_holds_trained_copies"


def _skippable(module: nn.Module, cls: type) -> bool:
    return type(module) is cls and not is_observed(module) and not has_backward_hooks(module)


def _lora_forward(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Plain LoRA, added in the GEMM's epilogue. DoRA and the like are left to PEFT. Pickles name this function."""
    base = member(layer, "base_layer")
    if layer.lora_variant and torch.compiler.is_dynamo_compiling():  # they read the weight's values, as no graph can
        return torch.compiler.disable(type(layer).forward)(layer, *args, **kwargs)
    if kwargs or len(args) != 1 or layer.disable_adapters or layer.merged or has_global_forward_hooks():
        return None
    (input,), downs, ups = args, children(member(layer, "lora_A")), children(member(layer, "lora_B"))
    names = [name for name in layer.active_adapters if name in downs]
    if type(input) is not Tensor or not _skippable(base, QuantLinear):
        return None
    for name in names:
        plain = _skippable(downs[name], nn.Linear) and _skippable(ups[name], nn.Linear) and ups[name].bias is None
        if not plain or name in layer.lora_variant:
            return None
    updates = [
        low_rank(layer.lora_dropout[name](input), downs[name].weight, ups[name].weight, layer.scaling[name])
        for name in names
    ]
    return base._adapted(input, *updates)


def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    if name == "base_layer" and isinstance(child, QuantLinear) and _is_from_peft(parent):
        if getattr(parent, "fan_in_fan_out", False):  # it was made around a Conv1D
            vars(parent)["fan_in_fan_out"] = False
        is_lora = (type(parent).__module__, type(parent).__name__) == ("peft.tuners.lora.layer", "Linear")
        if is_lora and not has_foreign_forward(parent):
            swap(parent, _lora_forward)
    elif name == "modules_to_save" and child is not None and _is_from_peft(parent):
        vars(child)[_TRAINED] = True
    elif child is not None and _TRAINED in vars(parent):  # codes cannot be trained, so the copy gets floats
        return float_layer(child) if isinstance(child, QuantLinear) else dequantize_model(child)
    return None


def _is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")
