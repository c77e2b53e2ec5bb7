"""A model, and the dotted names of what it holds."""

import sys
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from onepass.nn.experts import QuantExperts
from onepass.nn.holder import CodesHolder
from onepass.nn.linear import QuantLinear
from onepass.runtime.compat.modules import uncompiled


def checked_model(model: Any) -> Module:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model


def unwrapped(model: Any) -> Module:
    """Names are those of the model itself, and not of `torch.compile`'s wrapper."""
    return uncompiled(checked_model(model))


def dotted(*parts: str) -> str:
    """The model's own name is empty, and takes no dot."""
    return ".".join(filter(None, parts))


def ancestry(name: str) -> list[str]:
    """From the model itself down to `name`."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def outermost(model: Module, transformers_class: str) -> dict[str, Any]:
    """By name, the modules of that class of transformers that lie within no other. It does not import the library."""
    if (library := sys.modules.get("transformers")) is None:
        return {}
    kind = getattr(library, transformers_class)
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, kind) and not any(above in found for above in ancestry(name)):
            found[name] = module
    return found


def holders(modules: Mapping[str, Module]) -> dict[str, tuple[CodesHolder, str | None]]:
    """Each linear layer and each stack of experts that holds codes, with how its inputs are scaled."""
    found: dict[str, tuple[CodesHolder, str | None]] = {}
    for name, module in modules.items():
        if isinstance(module, QuantLinear):
            found[name] = module, module._scaling()
        elif isinstance(module, QuantExperts):
            found |= {
                dotted(name, "gate_up"): (module.gate_up, module.inputs),
                dotted(name, "down"): (module.down, module.inputs),
            }
    return found
