"""Buffers that a model computes for itself, such as rotary frequencies, and so lacks if built on the meta device."""

import copy

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.files import Files
from onepass.checkpoints.slots import Slot
from onepass.models.names import ancestry


def _computed(model: Module, key: str, slot: Slot) -> Tensor | None:
    """By the `_init_weights` of the nearest transformers model, as that library does after its own loading."""
    owners = map(model.get_submodule, reversed(ancestry(key)[:-1]))
    owner = next((owner for owner in owners if hasattr(owner, "base_model_prefix")), None)
    if owner is None:
        return None
    results = []
    for filler in 0, 1:  # two fillers show a buffer that was not written
        module = copy.deepcopy(slot.module)
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.full_like(buffer, filler, device="cpu")
        with torch.no_grad():
            owner._init_weights(module)  # type: ignore[operator]
        results.append(getattr(module, slot.name))
    return results[0] if torch.equal(*results) else None


def unsaved(model: Module, files: Files, key: str, slot: Slot) -> Tensor:
    """The stored one gives the same bits, but is stale if the model is now configured to compute something else."""
    computed = _computed(model, key, slot)
    if key in files.keys and files.shape(key) == slot.tensor.shape:
        files.check_values(key, slot.tensor, cast=False)
        stored = files.read(key)
        if computed is None or _alike(stored, computed):
            return stored
    if computed is None:
        raise files.error(key, "is missing, and the model has it on the meta device: build that buffer on a real one")
    return computed


def _alike(stored: Tensor, computed: Tensor) -> bool:
    """Apart from a cast to 16 bits."""
    casts = (computed.dtype, torch.bfloat16, torch.float16) if computed.is_floating_point() else (computed.dtype,)
    return any(torch.allclose(stored.double(), computed.to(dtype).double(), rtol=1e-6, atol=0) for dtype in casts)
