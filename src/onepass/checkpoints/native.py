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
from onepass.checkpoints.packed import SCALE_KINDS, Part, packed_layer
from onepass.checkpoints.slots import modules_of, once_each, slots_of
from onepass.models.names import dotted, holders
from onepass.models.trace import is_swapped
from onepass.nn.holder import CodesHolder
from onepass.quant.constants import ROTATIONS, Per
from onepass.quant.formats import NVFP4, PACKED
from onepass.quant.quantized import OPTIONAL
from onepass.runtime.layout import cdiv

KEY, VERSION = "onepass", 2  # version 1 had no checksums
_PER: dict[str, Per] = {"tensor": "tensor", "row": "row", "1x128": (1, 128), "128x128": (128, 128)}
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "per": tuple(_PER),
    "inputs": ("row", "stored", None),
    "rotation": (None, *ROTATIONS),
    "dtype": ("bfloat16", "float16", "float32", "float64"),
}


_PACKED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "format": tuple(PACKED),
    "group": (16, 32, 64, 128),
    "zero_point": (False, True),
    "order": (False, True),
    "inputs": ("row", None),
    "dtype": _SETTINGS["dtype"],
}


def _described(
    per: Per, inputs: str | None, rotation: int | None, packing: str | None, optional: tuple[str, ...]
) -> dict[str, Any]:
    if packing:
        return {"format": packing, "group": per[1], "inputs": inputs} | {
            name: name in optional for name in ("zero_point", "order")
        }
    return {"per": next(text for text, each in _PER.items() if each == per), "inputs": inputs, "rotation": rotation}


def _settings(layer: CodesHolder, inputs: str | None) -> dict[str, Any]:
    dtype = str(layer._dtype).removeprefix("torch.")
    return _described(layer.per, inputs, layer.rotation, layer._packing, layer._optional) | {"dtype": dtype}


def save_native(model: Module, path: PathLike) -> None:
    modules = modules_of(model)
    tensors, tied = once_each({key: slot.tensor for key, slot in slots_of(model).items()})
    about = {
        "version": VERSION,
        "layers": {name: _settings(*each) for name, each in holders(modules).items()},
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
    layers: dict[str, Layer]  # the quantised ones, by name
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
    original = files.frozen()
    return Contents(
        {name: _layer(files, original, name, settings) for name, settings in layers.items()}, tied, bool(fused)
    )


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
    layers, original = {}, files.frozen()
    for name, stored in found.items():
        packing = stored.codes if isinstance(stored.codes, str) else None
        settings = _described(stored.per, stored.inputs, stored.rotation, packing, stored.optional)
        layers[name] = replace(_layer(files, original, name, settings | {"dtype": "float32"}), dtype=None)
        for leaf in "weight", "rotation":
            files.keys.pop(dotted(name, leaf), None)
        if name.endswith(".gate_up") and len(files.shape(layers[name].codes)) == 3:
            files.keys.pop(name.removesuffix("gate_up") + "down_proj", None)
    return Contents(layers, {alias: key for alias, key in ties.items() if alias not in files.keys}, fused=True)


def _packed(files: Files, original: Files, name: str, settings: dict[str, Any]) -> Layer:
    format, size, key = PACKED[settings["format"]], int(settings["group"]), dotted(name, "codes")
    if size not in format.groups or (settings["zero_point"] and not format.integer):
        raise files.error(name, f"must have settings that {format.label} can have, got {settings}")
    if len(stored := files.shape(key)) not in (2, 3):
        raise files.error(key, f"must be a matrix or a stack of them, got shape {stored}")
    *rows, width = stored
    K = width * format.packing
    groups = ((*rows, cdiv(K, size)),)
    parts = {
        "codes": Part(key, ("U8" if format.bits == 4 else "F8_E4M3",), (stored,)),
        "scale": Part(dotted(name, "scale"), SCALE_KINDS[format.name], groups),
        "zero_point": Part(dotted(name, "zero_point"), ("U8",), groups),
        "global_scale": Part(dotted(name, "global_scale"), ("F32",), ((*rows, 1),)),
        "order": Part(dotted(name, "order"), ("I32",), ((K,),)),
    }
    wanted = {leaf: part for leaf, part in parts.items() if leaf not in OPTIONAL or settings.get(leaf, format is NVFP4)}
    layer = packed_layer(files, original, key, format, (*rows, K), size, settings["inputs"], **wanted)
    return replace(layer, dtype=getattr(torch, settings["dtype"]))


def _layer(files: Files, original: Files, name: str, settings: Any) -> Layer:
    known = (
        _PACKED_SETTINGS if "format" in json_object(f"{files.path}: the settings of {name}", settings) else _SETTINGS
    )
    if settings.keys() != known.keys():
        raise files.error(name, f"must have the settings {list(known)}, got {list(settings)}")
    for setting, allowed in known.items():
        if settings[setting] not in allowed:
            raise files.error(name, f"must have one of {allowed} as its {setting}, got {settings[setting]!r}")
    if known is _PACKED_SETTINGS:
        return _packed(files, original, name, settings)
    return Layer(
        dotted(name, "codes"),
        dotted(name, "scale"),
        (_PER[settings["per"]],),
        inputs=settings["inputs"],
        input_scale=dotted(name, "input_scale") if settings["inputs"] == "stored" else None,
        rotation=settings["rotation"],
        dtype=getattr(torch, settings["dtype"]),
    )
