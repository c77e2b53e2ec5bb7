"""`save_quantized`: the checks that every format needs."""

from pathlib import Path

from torch.nn import Module

from onepass.checkpoints.export import save_compressed
from onepass.checkpoints.files import PathLike
from onepass.checkpoints.native import save_native
from onepass.checkpoints.slots import modules_of, slots_of
from onepass.models.names import dotted, unwrapped
from onepass.nn.holder import CodesHolder
from onepass.nn.linear import Adapter

FORMATS = ("onepass", "compressed-tensors")


def _check(model: Module) -> None:
    modules = modules_of(model)
    if adapter := next((name for name, module in modules.items() if isinstance(module, Adapter)), None):
        raise ValueError(f"model must have no adapters, got {adapter}: use onepass.lora.save, then onepass.lora.remove")
    if empty := next((key for key, slot in slots_of(model).items() if slot.tensor.is_meta), None):
        raise ValueError(f"{empty} must hold values, got a tensor on the meta device")
    for name, layer in modules.items():
        if isinstance(layer, CodesHolder) and not layer.scale.float().isfinite().all():
            raise ValueError(
                f"{dotted(name, 'scale')} must be finite, but the layer's weight held a NaN or an infinity"
            )


def save_quantized(model: Module, path: PathLike, *, format: str = "onepass") -> None:
    """Write `model` as one safetensors file, which appears whole or not at all. A folder gets quantized.safetensors.

    With `format="compressed-tensors"`, `path` is a folder, which vLLM and plain transformers can then load.
    """
    if format not in FORMATS:
        raise ValueError(f'format must be "onepass" or "compressed-tensors", got {format!r}')
    model = unwrapped(model)
    _check(model)
    if format == "onepass":
        save_native(model, path)
    else:
        save_compressed(model, Path(path))
