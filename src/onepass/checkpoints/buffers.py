"""Tensors that a model computes for itself, such as rotary frequencies, and so lacks if built on the meta device."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from onepass.checkpoints.converters import library_of
from onepass.checkpoints.files import Files
from onepass.checkpoints.slots import Slot
from onepass.models.names import ancestry
from onepass.runtime.compat.modules import unsaved_buffers

ADVICE = "build the model under accelerate.init_empty_weights(), which leaves only its parameters empty"


def skeleton(model: Any) -> Module:
    """A transformers or diffusers model built again, with its parameters on the meta device and all else on the CPU."""
    thread = threading.get_ident()

    def emptied(module: Module, name: str, parameter: Parameter) -> Any:
        ours = threading.get_ident() == thread and not parameter.is_meta
        return Parameter(parameter.to("meta"), parameter.requires_grad) if ours else None

    with register_module_parameter_registration_hook(emptied), torch.random.fork_rng([]), torch.device("cpu"):
        if library_of(model) == "diffusers":
            return type(model).from_config(model.config)
        return type(model)(copy.deepcopy(model.config))


def rebuilt(model: Module, key: str, like: Tensor, twin: Callable[[], Module]) -> Tensor | None:
    """The tensor at `key` as the model's constructor makes it. `twin` gives the model's `skeleton`."""
    if library_of(model) is None:
        return None
    value: Any = twin()
    for name in key.split("."):
        value = getattr(value, name, None)
    return value if isinstance(value, Tensor) and not value.is_meta and value.shape == like.shape else None


def _computed(model: Module, key: str, slot: Slot) -> Tensor | None:
    """By the `_init_weights` of the nearest transformers model, as that library does after its own loading."""
    owners = map(model.get_submodule, reversed(ancestry(key)[:-1]))
    owner = next((owner for owner in owners if hasattr(owner, "base_model_prefix")), None)
    if owner is None:
        return None
    results = []
    for filler in 0, 1:  # two fillers show a buffer that was not written
        module = copy.deepcopy(slot.module)
        for name in list(unsaved_buffers(module)):
            if (buffer := getattr(module, name, None)) is not None:
                setattr(module, name, torch.full_like(buffer, filler, device="cpu"))
        with torch.no_grad():
            owner._init_weights(module)  # type: ignore[operator]
        results.append(getattr(module, slot.name))
    return results[0] if torch.equal(*results) else None


def unsaved(model: Module, files: Files, key: str, slot: Slot, twin: Callable[[], Module]) -> Tensor:
    """The stored one gives the same bits, but is stale if the model is now configured to compute something else."""
    computed = _computed(model, key, slot)
    if key in files.keys and files.shape(key) == slot.tensor.shape:
        files.check_values(key, slot.tensor, cast=False)
        stored = files.read(key)
        if computed is None or _alike(stored, computed):
            return stored
    if computed is None and (computed := rebuilt(model, key, slot.tensor, twin)) is None:
        raise files.error(key, f"is missing, and the model has it on the meta device: {ADVICE}")
    return computed


def _alike(stored: Tensor, computed: Tensor) -> bool:
    """Apart from a cast to 16 bits."""
    casts = (computed.dtype, torch.bfloat16, torch.float16) if computed.is_floating_point() else (computed.dtype,)
    return any(torch.allclose(stored.double(), computed.to(dtype).double(), rtol=1e-6, atol=0) for dtype in casts)
