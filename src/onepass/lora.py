"""Low-rank adapters, kept unmerged: rounding a merged weight to 8 bits would lose most of a small update.

A model can hold several under different names, and their updates add. An error leaves the model as it was.
"""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import is_parametrized

from onepass.checkpoints import image_lora, peft
from onepass.checkpoints.files import PathLike, brief_errors
from onepass.models import adapters
from onepass.models.names import unwrapped
from onepass.nn.linear import Adapter, QuantLinear
from onepass.nn.weight import requantize
from onepass.quant import dequantize
from onepass.runtime import checks
from onepass.runtime.compat.modules import plain_name
from onepass.runtime.layout import compute_type

__all__ = ["add", "load", "merge", "remove", "save", "set_strength"]


def _held(model: Module) -> dict[str, dict[str, Module]]:
    """For each adapter's name, the layers that hold it, by theirs."""
    found: dict[str, dict[str, Module]] = {}
    for path, layer in adapters.adaptable(model).items():
        for name in adapters.held_by(layer):
            found.setdefault(name, {})[path] = layer
    return found


def _holders(model: Module, name: str) -> dict[str, Module]:
    held = _held(unwrapped(model))
    if not isinstance(name, str) or name not in held:
        raise ValueError(f"name must be that of one of the model's adapters, {sorted(held)}, got {name!r}")
    return held[name]


def _check_new(model: Module, name: str) -> None:
    if not isinstance(name, str) or not name or "." in name or hasattr(torch.nn.ModuleDict(), name):
        raise ValueError(f"name must be a string with no dot that is not an attribute of nn.ModuleDict, got {name!r}")
    if name in _held(model):
        raise ValueError(f"name must be new to the model, got {name!r}: remove that adapter, or give another name")


def _finite(name: str, value: float) -> float:
    if not math.isfinite(value := checks.number(name, value)):
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def _attach(model: Module, found: dict[Module, Adapter], name: str, trainable: bool) -> list[Parameter]:
    for layer, adapter in found.items():
        like = adapters.weight_like(layer)
        if like.device.type == "meta":
            raise ValueError("model must have its weights before it gets an adapter, got a layer on the meta device")
        # Small steps would vanish in 16 bits. Frozen ones are cast now, and not in every call.
        adapter.to(like.device, compute_type(like.dtype) if trainable else like.dtype).requires_grad_(trainable)
    if trainable:
        for module in model.modules():
            for parameter in () if isinstance(module, Adapter) else module.parameters(recurse=False):
                parameter.requires_grad_(False)
    for layer, adapter in found.items():
        adapters.attach(layer, name, adapter.train(layer.training))
    return [parameter for adapter in found.values() for parameter in adapter.parameters()]


def _read(model: Module, path: Path) -> dict[Module, Adapter]:
    if path.name in (peft.WEIGHTS, peft.CONFIG) and (path.parent / peft.CONFIG).is_file():
        path = path.parent
    if (path / image_lora.WEIGHTS).is_file() and not (path / peft.CONFIG).exists():
        path = path / image_lora.WEIGHTS
    if not path.exists():
        raise FileNotFoundError(
            f"path must be a folder that holds {peft.CONFIG} and {peft.WEIGHTS}, or a LoRA's one file, got {path}"
        )
    return peft.read(model, path) if path.is_dir() else image_lora.read(model, path)


def load(
    model: Module,
    path: PathLike | None = None,
    *,
    name: str = "default",
    strength: float = 1.0,
    trainable: bool = False,
    folder: PathLike | None = None,
) -> list[Parameter]:
    """Put an adapter on `model`, and give its parameters. `trainable` is as in `add`.

    `path` is a folder of PEFT's or, for a diffusers model, one file of diffusers' or kohya's. `folder` is its old name.
    """
    model, strength = unwrapped(model), _finite("strength", strength)
    _check_new(model, name)
    if len(given := [each for each in (path, folder) if each is not None]) != 1:
        raise TypeError(f"load takes one path, got {len(given)}")
    with brief_errors():
        found = _read(model, Path(*given))
    for adapter in found.values():
        adapter.strength = strength
    return _attach(model, found, name, trainable)


def add(
    model: Module,
    targets: str | Sequence[str] | None = None,
    *,
    rank: int = 8,
    alpha: float | None = None,
    name: str = "default",
) -> list[Parameter]:
    """Add a trainable adapter that changes nothing yet, freeze the model's own parameters, and give the adapter's.

    `targets` are the ends of linear layers' names, such as "q_proj"; by default, every `QuantLinear`. The update is
    scaled by `alpha / rank`, which is 1 by default.
    """
    model = unwrapped(model)
    _check_new(model, name)
    rank = checks.count("rank", rank, least=1)
    scaling, layers = 1.0 if alpha is None else _finite("alpha", alpha) / rank, adapters.adaptable(model)
    chosen = [layer for layer in layers.values() if targets is None and isinstance(layer, QuantLinear)]
    ends = sorted({path.rpartition(".")[2] for path in layers})
    for target in [targets] if isinstance(targets, str) else targets or ():
        if not (matches := [layer for path, layer in layers.items() if f".{path}".endswith(f".{target}")]):
            raise ValueError(f"targets must each end the name of a linear layer, such as {ends}, got {target!r}")
        chosen += matches
    if not chosen:
        raise ValueError(f"targets must name some of {ends}, or be None for a model with 8-bit layers, got {targets!r}")
    found: dict[Module, Adapter] = {}
    for layer in dict.fromkeys(chosen):
        N, K = adapters.weight_like(layer).shape
        found[layer] = Adapter(torch.empty(rank, K).uniform_(-(K**-0.5), K**-0.5), torch.zeros(N, rank), scaling)
    return _attach(model, found, name, True)


def set_strength(model: Module, strength: float, *, name: str = "default") -> None:
    """Multiply the adapter's update by `strength` from now on: 1 is as trained, and 0 is off."""
    strength = _finite("strength", strength)
    for layer in _holders(model, name).values():
        adapters.held_by(layer)[name].strength = strength


def remove(model: Module, *, name: str = "default") -> None:
    """Take the adapter off. The model then gives the bits that it gave without it."""
    for layer in _holders(model, name).values():
        adapters.detach(layer, name)


def _check_mergeable(model: Module, layers: dict[str, Module]) -> None:
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    for path, layer in layers.items():
        if is_parametrized(layer) or (not isinstance(layer, QuantLinear) and owners[id(layer.weight)] > 1):
            raise ValueError(f"{path} must have a weight of its own to merge into, got a tied or parametrized one")
        if adapters.weight_like(layer).device.type == "meta":
            raise ValueError(f"{path} must hold its weight to be merged into, but it is offloaded")


@torch.no_grad()
def merge(model: Module, *, name: str | None = None) -> None:
    """Add every adapter, or the one named, to the weights at its present strength, and take it off for good.

    An 8-bit weight is dequantised and quantised again, which loses the parts of an update that are below half a step.
    """
    model = unwrapped(model)
    held = _held(model) if name is None else {name: _holders(model, name)}
    if not held:
        raise ValueError("model must have an adapter of onepass.lora to merge, got none; for PEFT's, use its own merge")
    layers = {path: layer for holders in held.values() for path, layer in holders.items()}
    _check_mergeable(model, layers)
    for layer in layers.values():
        weight, names = adapters.weight_like(layer), [each for each in held if each in adapters.held_by(layer)]
        dtype = compute_type(weight.dtype)
        total = dequantize(weight, dtype) if isinstance(layer, QuantLinear) else weight.to(dtype, copy=True)
        for adapter in (adapters.held_by(layer)[each] for each in names):
            total.addmm_(adapter.up.to(dtype), adapter.down.to(dtype), alpha=adapter.scaling * adapter.strength)
        requantize(weight, total) if isinstance(layer, QuantLinear) else weight.copy_(total)
        for each in names:
            adapters.detach(layer, each)


def save(model: Module, folder: PathLike, *, name: str = "default") -> None:
    """Write the adapter into `folder` in PEFT's format, at a strength of 1."""
    held = {path: adapters.held_by(layer)[name] for path, layer in _holders(model, name).items()}
    if "" in held:
        raise ValueError("model must hold the adapted layer under a name, got the layer itself")
    peft.save(unwrapped(model), {plain_name(path): adapter for path, adapter in held.items()}, Path(folder))
    if any(adapter.up.requires_grad for adapter in held.values()) and (lost := _also_trained(unwrapped(model))):
        warnings.warn(
            f"lora.save writes the adapter alone, but {', '.join(lost[:8])}{' and more' * (len(lost) > 8)} can be"
            " trained too: save those with torch.save, or train with PEFT's modules_to_save",
            stacklevel=2,
        )


def _also_trained(model: Module) -> list[str]:
    own = {id(each) for module in model.modules() if isinstance(module, Adapter) for each in module.parameters()}
    return [plain_name(name) for name, each in model.named_parameters() if each.requires_grad and id(each) not in own]
