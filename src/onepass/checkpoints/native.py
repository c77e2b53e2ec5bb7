"""onepass's own format, which docs/checkpoints.md sets out. Files of version 1 must always stay readable."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from onepass.checkpoints.checksums import checksum
from onepass.checkpoints.files import WEIGHTS, Files, PathLike, json_object, parse_json, write
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.slots import modules_of, once_each, slots_of
from onepass.models.names import dotted
from onepass.models.trace import is_swapped
from onepass.nn.linear import QuantLinear
from onepass.quant.constants import ROTATIONS, Per

KEY, VERSION = "onepass", 2  # version 1 had no checksums
_PER: dict[str, Per] = {"tensor": "tensor", "row": "row", "1x128": (1, 128), "128x128": (128, 128)}
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "per": tuple(_PER),
    "inputs": ("row", "stored", None),
    "rotation": (None, *ROTATIONS),
    "dtype": ("bfloat16", "float16", "float32", "float64"),
}


def _settings(layer: QuantLinear) -> dict[str, Any]:
    per = next(text for text, per in _PER.items() if per == layer.per)
    dtype = str(layer.weight.dtype).removeprefix("torch.")
    return {"per": per, "inputs": layer._scaling(), "rotation": layer.rotation, "dtype": dtype}


def save_native(model: Module, path: PathLike) -> None:
    modules = modules_of(model)
    tensors, tied = once_each({key: slot.tensor for key, slot in slots_of(model).items()})
    about = {
        "version": VERSION,
        "layers": {name: _settings(module) for name, module in modules.items() if isinstance(module, QuantLinear)},
        "tied": tied,
        # Fused kernels round differently, so a model that was put together by hand must come back unfused.
        "fused": any(map(is_swapped, modules.values())),
        "checksums": {key: checksum(tensor) for key, tensor in tensors.items()},
    }
    if os.fspath(path).endswith(("/", os.sep)):
        Path(path).mkdir(exist_ok=True)
    file = Path(path, WEIGHTS) if Path(path).is_dir() else Path(path)
    write(file, tensors, {KEY: json.dumps(about, separators=(",", ":"))})


class Contents(NamedTuple):
    layers: dict[str, Layer]  # the 8-bit ones, by name
    tied: dict[str, str]  # for each name that is not stored, the one that is
    fused: bool


def describe(files: Files) -> Contents:
    layers: dict[str, Any] = {}
    tied: dict[str, Any] = {}
    for text in [metadata[KEY] for metadata in files.metadata if KEY in metadata]:
        about = parse_json(f"{files.path}: the metadata {KEY!r}", str(text))
        if type(version := about.get("version")) is not int or not 1 <= version <= VERSION:
            raise files.error("format version", f"must be 1 or {VERSION}, got {version!r}; a newer onepass may read it")
        if version > 1:
            files.checksums = (files.checksums or {}) | json_object(f"{files.path}: checksums", about.get("checksums"))
        layers |= json_object(f"{files.path}: layers", about.get("layers"))
        tied |= json_object(f"{files.path}: tied", about.get("tied"))
        if not isinstance(fused := about.get("fused"), bool):
            raise files.error("fused", f"must be true or false, got {fused!r}")
    for alias, key in tied.items():
        if not isinstance(key, str) or key not in files.keys:
            raise files.error(str(key), f"is missing, and {alias} is tied to it")
        files.keys.setdefault(alias, files.keys[key])
    return Contents({name: _layer(files, name, settings) for name, settings in layers.items()}, tied, bool(fused))


def is_from_save_pretrained(files: Files) -> bool:
    """There, an 8-bit layer's settings take the place of its weight."""
    settings = (key.removesuffix("codes") + "weight" for key in files.keys if key.endswith(".codes"))
    return any(key in files.keys and files.kind(key) == "U8" for key in settings)


def describe_pretrained(files: Files, ties: dict[str, str]) -> Contents:
    """`ties` are those that the model declares, whose tensors `save_pretrained` leaves out."""
    from onepass.models.libraries.stored import read_layers

    try:
        found = read_layers({stored.path for stored in files.keys.values()})
    except ValueError as error:
        raise ValueError(f"{files.path}: {error}") from None
    layers = {}
    for name, stored in found.items():
        per = next(text for text, per in _PER.items() if per == stored.per)
        settings = {"per": per, "inputs": stored.inputs, "rotation": stored.rotation, "dtype": "float32"}
        layers[name] = replace(_layer(files, name, settings), dtype=None)
        for leaf in "weight", "rotation":
            files.keys.pop(dotted(name, leaf), None)
    return Contents(layers, {alias: key for alias, key in ties.items() if alias not in files.keys}, fused=True)


def _layer(files: Files, name: str, settings: Any) -> Layer:
    if json_object(f"{files.path}: the settings of {name}", settings).keys() != _SETTINGS.keys():
        raise files.error(name, f"must have the settings {list(_SETTINGS)}, got {list(settings)}")
    for setting, allowed in _SETTINGS.items():
        if settings[setting] not in allowed:
            raise files.error(name, f"must have one of {allowed} as its {setting}, got {settings[setting]!r}")
    return Layer(
        dotted(name, "codes"),
        dotted(name, "scale"),
        (_PER[settings["per"]],),
        inputs=settings["inputs"],
        input_scale=dotted(name, "input_scale") if settings["inputs"] == "stored" else None,
        rotation=settings["rotation"],
        dtype=getattr(torch, settings["dtype"]),
    )
