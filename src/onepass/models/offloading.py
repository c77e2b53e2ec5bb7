"""Modules under accelerate's hooks, which `device_map` and sequential offloading put on a model."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from onepass.nn.holder import CodesHolder
from onepass.nn.linear import QuantLinear


def placing_hook(module: nn.Module) -> Any:
    """Its hook, if all that does is bring its own tensors and its arguments to a device."""
    hook: Any = vars(module).get("_hf_hook")
    plain = type(hook).__name__ == "AlignDevicesHook" and not (hook.offload and hook.place_submodules)
    return hook if plain and "_old_forward" in vars(module) else None


def is_offloaded_whole(module: nn.Module) -> bool:
    """Whether its hook fetches the tensors of all that it holds, by names that a conversion would change."""
    hook = vars(module).get("_hf_hook")
    return bool(getattr(hook, "offload", False) and getattr(hook, "place_submodules", False))


@contextmanager
def onloaded(block: nn.Module, inputs: Sequence[Tensor]) -> Iterator[None]:
    """Fetch the weights of all that `block` holds, and set their hooks aside, so that it can run fused.

    Where the hooks would also move its `inputs`, or do anything more, they are left to work one by one.
    """
    hooked = {
        inner: placing_hook(inner) for inner in block.modules() if inner is not block and "_hf_hook" in vars(inner)
    }
    places = {getattr(hook, "execution_device", None) for hook in hooked.values()}
    devices = {torch.empty(0, device=place).device for place in places} | {input.device for input in inputs}
    hidden = []
    try:
        for module, hook in hooked.items() if len(devices) == 1 and all(hooked.values()) else ():
            attributes = vars(module)
            hidden.append((module, hook, attributes["forward"]))
            if hook.offload:
                hook.pre_forward(module)
            attributes["forward"] = attributes["_old_forward"]
            attributes.pop("_hf_hook", None)
        yield
    finally:
        for module, hook, forward in hidden:
            vars(module).update(forward=forward, _hf_hook=hook)
            if hook.offload:
                hook.post_forward(module, None)


def _on_disk(tensor: Tensor, folder: str | None) -> Tensor:
    """A copy in a mapped file, which the system reads in when it is used and removes with the tensor."""
    handle, path = tempfile.mkstemp(".codes", dir=folder if folder and os.path.isdir(folder) else None)
    os.close(handle)
    copy = torch.from_file(path, shared=True, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
    with suppress(PermissionError):  # Windows keeps a file that is mapped
        os.unlink(path)
    return copy.view(tensor.shape).copy_(tensor)


def converted(layer: nn.Module, convert: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """`convert(layer)`, placed or offloaded as `layer` is."""
    if (hook := placing_hook(layer)) is None:
        return convert(layer)
    hooks = import_module("accelerate.hooks")
    hook.pre_forward(layer)
    try:
        new = convert(layer)
    finally:
        hook.post_forward(layer, None)
    weights, whole = None, not isinstance(new, QuantLinear)  # experts keep their tensors in two children
    if hook.offload:
        store, prefix = getattr(hook.weights_map, "dataset", None), getattr(hook.weights_map, "prefix", "")
        keys = [prefix + name for name, _ in layer.named_parameters(recurse=False) if not name.endswith("bias")]
        new.cpu()
        if keys[0] in (getattr(store, "index", None) or ()):
            for holder in (each for each in new.modules() if isinstance(each, CodesHolder)):
                holder.codes = _on_disk(holder.codes, getattr(store, "save_folder", None))
        weights = {name: tensor.detach() for name, tensor in new.named_parameters()}
        if isinstance(held := getattr(store, "state_dict", store), dict):  # let go of the floats
            held.update({key: held[key].to("meta") for key in keys if key in held})
    placing = hooks.AlignDevicesHook(
        hook.execution_device, hook.offload, hook.io_same_device, weights, place_submodules=whole
    )
    return hooks.add_hook_to_module(new, placing)
