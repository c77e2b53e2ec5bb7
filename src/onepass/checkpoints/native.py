"""onepass's own format, which docs/checkpoints.md sets out. Files of version 1 must always stay readable."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.files import WEIGHTS, Files, PathLike, json_object, parse_json, write
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.slots import slots_of
from onepass.models.names import dotted, unwrapped
from onepass.models.trace import is_swapped
from onepass.nn.linear import Adapter, QuantLinear
from onepass.quant.constants import ROTATIONS, Per

KEY, VERSION = "onepass", 1
_PER: dict[str, Per] = {"tensor": "tensor", "row": "row", "1x128": (1, 128), "128x128": (128, 128)}
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "per": tuple(_PER),
    "inputs": ("row", "stored", None),
    "rotation": (None, *ROTATIONS),
    "dtype": ("bfloat16", "float16", "float32", "float64"),
}


def _settings(name: str, layer: QuantLinear) -> dict[str, Any]:
    if not layer.scale.isfinite().all():
        raise ValueError(f"{dotted(name, 'scale')} must be finite, but the layer's weight held a NaN or an infinity")
    per = next(text for text, per in _PER.items() if per == layer.per)
    dtype = str(layer.weight.dtype).removeprefix("torch.")
    return {"per": per, "inputs": layer._scaling(), "rotation": layer.rotation, "dtype": dtype}


def _once_each(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What safetensors will take, which is no overlaps, and the names that are ties to those."""
    kept, tied = {}, {}
    first: dict[int, str] = {}
    spans: dict[int, list[range]] = defaultdict(list)
    for key, tensor in tensors.items():
        if first.setdefault(id(tensor), key) != key:
            tied[key] = first[id(tensor)]
            continue
        tensor = tensor.detach().contiguous()
        span = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        taken = spans[tensor.untyped_storage().data_ptr()]
        kept[key] = tensor.clone() if any(span.start in other or other.start in span for other in taken) else tensor
        taken.append(span)
    return kept, tied


def save_quantized(model: Module, path: PathLike) -> None:
    """Write `model` as one safetensors file, which appears whole or not at all. A folder gets quantized.safetensors."""
    model = unwrapped(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    if adapter := next((name for name, module in modules.items() if isinstance(module, Adapter)), None):
        raise ValueError(f"model must have no adapters, got {adapter}: use onepass.lora.save, then onepass.lora.remove")
    tensors = {key: slot.tensor for key, slot in slots_of(model).items()}
    if empty := next((key for key, tensor in tensors.items() if tensor.is_meta), None):
        raise ValueError(f"{empty} must hold values, got a tensor on the meta device")
    layers = {name: _settings(name, module) for name, module in modules.items() if isinstance(module, QuantLinear)}
    tensors, tied = _once_each(tensors)
    # Fused kernels round differently, so a model that was put together by hand must come back unfused.
    fused = any(map(is_swapped, modules.values()))
    about = json.dumps({"version": VERSION, "layers": layers, "tied": tied, "fused": fused}, separators=(",", ":"))
    if os.fspath(path).endswith(("/", os.sep)):
        Path(path).mkdir(exist_ok=True)
    write(Path(path, WEIGHTS) if Path(path).is_dir() else Path(path), tensors, {KEY: about})


def describe(files: Files) -> tuple[dict[str, Layer], dict[str, str], bool]:
    """The 8-bit layers by name, for each tied name the one that is stored, and whether the model was fused."""
    layers: dict[str, Any] = {}
    tied: dict[str, Any] = {}
    for text in [metadata[KEY] for metadata in files.metadata if KEY in metadata]:
        about = parse_json(f"{files.path}: the metadata {KEY!r}", str(text))
        if type(version := about.get("version")) is not int or version != VERSION:
            raise files.error("format version", f"must be {VERSION}, got {version!r}; a newer onepass may read it")
        layers |= json_object(f"{files.path}: layers", about.get("layers"))
        tied |= json_object(f"{files.path}: tied", about.get("tied"))
        if not isinstance(fused := about.get("fused"), bool):
            raise files.error("fused", f"must be true or false, got {fused!r}")
    for alias, key in tied.items():
        if not isinstance(key, str) or key not in files.keys:
            raise files.error(str(key), f"is missing, and {alias} is tied to it")
        files.keys.setdefault(alias, files.keys[key])
    return {name: _layer(files, name, settings) for name, settings in layers.items()}, tied, bool(fused)


def _layer(files: Files, name: str, settings: Any) -> Layer:
    if json_object(f"{files.path}: the settings of {name}", settings).keys() != _SETTINGS.keys():
        raise files.error(name, f"must have the settings {list(_SETTINGS)}, got {list(settings)}")
    for setting, allowed in _SETTINGS.items():
        if settings[setting] not in allowed:
            raise files.error(name, f"must have one of {allowed} as its {setting}, got {settings[setting]!r}")
    return Layer(
        dotted(name, "codes"), dotted(name, "scale"), (_PER[settings["per"]],), inputs=settings["inputs"],
        input_scale=dotted(name, "input_scale") if settings["inputs"] == "stored" else None,
        rotation=settings["rotation"], dtype=getattr(torch, settings["dtype"]),
    )  # fmt: skip
