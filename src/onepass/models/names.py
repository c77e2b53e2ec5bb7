"""A model, and the dotted names of what it holds."""

from typing import Any

from torch.nn import Module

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
