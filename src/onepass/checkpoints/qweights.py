"""What GPTQ's and AWQ's files share. A layer has `qweight`, `qzeros` and `scales`, each with its outputs last."""

from typing import Any, NamedTuple

import torch
from torch.nn import Module

from onepass.checkpoints.compressed import setting
from onepass.checkpoints.files import Files, json_object
from onepass.checkpoints.packed import FLOAT_KINDS, matrix_shape
from onepass.checkpoints.patterns import Patterns
from onepass.models.names import dotted

WORDS = ("I32",)
_OUTPUTS_DIMENSION = {"qweight": 1, "qzeros": 1, "scales": 1, "weight": 0, "bias": 0}


class Settings(NamedTuple):
    """Of one layer."""

    where: str
    values: dict[str, Any]


def _by_layer(files: Files, where: str, config: dict[str, Any]) -> dict[str, Settings]:
    """In GPTQModel's `dynamic`, the first pattern that matches a name overrides settings. "-:" leaves it in floats."""
    overrides: dict[str, dict[str, Any]] = {}
    for pattern, values in json_object(at := f"{where}: dynamic", config.get("dynamic") or {}).items():
        if not pattern.startswith("-:"):
            overrides.setdefault(pattern.removeprefix("+:"), json_object(f"{at}: {pattern}", values))
    patterns, found = Patterns(f"{where}: the keys of dynamic", overrides), {}
    for name in files.owners("qweight"):
        match = patterns.first(name)
        found[name] = (
            Settings(where, config) if match is None else Settings(f"{at}: {match}", config | overrides[match])
        )
    return found


def _join_tensors(files: Files, original: Files, gate: str, up: str, joined: str, dimension: int) -> None:
    original.check_shape(up, shape := original.shape(gate))
    original.check_kind(up, original.kind(gate))
    if len(shape) <= dimension:
        raise files.error(gate, f"must have {dimension + 1} dimensions, got shape {shape}")
    files.keys[joined] = files.keys.pop(gate)._replace(
        shape=(*shape[:dimension], 2 * shape[dimension], *shape[dimension + 1 :]),
        read=lambda: torch.cat([original.read(gate), original.read(up)], dimension),
    )
    del files.keys[up]


def _join_halves(files: Files, original: Files, settings: dict[str, Settings], joined: str) -> None:
    """GPTQModel writes the `gate_up_proj` of such models as Phi and GLM as two layers."""
    gate, up = (joined.removesuffix("gate_up_proj") + half for half in ("gate_proj", "up_proj"))
    if gate in settings and up in settings:
        if settings[gate].values != settings.pop(up).values:
            raise files.error(f"{up}.qweight", f"must have the settings of {gate}, as the model joins them")
        if (outputs := matrix_shape(files, f"{gate}.scales")[1]) % 8:
            raise files.error(f"{gate}.scales", f"must have a multiple of 8 outputs to be joined, got {outputs}")
        settings[joined] = settings.pop(gate)
        if (index := f"{gate}.g_idx") in files.keys:
            files.check_kind(f"{up}.g_idx", files.kind(index))
            files.check_kind(index, "I32", "I64")
            if not torch.equal(files.read(index), files.read(f"{up}.g_idx")):
                raise files.error(f"{up}.g_idx", f"must equal {index}, as the model joins those layers")
            files.keys[f"{joined}.g_idx"] = files.keys.pop(index)
            del files.keys[f"{up}.g_idx"]
    for leaf, dimension in _OUTPUTS_DIMENSION.items():
        if f"{gate}.{leaf}" in files.keys and f"{joined}.{leaf}" not in files.keys:
            _join_tensors(files, original, f"{gate}.{leaf}", f"{up}.{leaf}", f"{joined}.{leaf}", dimension)


def layers_in(files: Files, where: str, config: dict[str, Any], modules: dict[str, Module]) -> dict[str, Settings]:
    """The quantised layers. Their tensors in `files` are first made to suit the model's layers."""
    setting(where + ", since onepass does not rotate inputs as GPTQModel does,", config, "rotation", None)
    settings, original = _by_layer(files, where, config), files.frozen()
    for name in modules:
        if name.rpartition(".")[2] == "gate_up_proj":
            _join_halves(files, original, settings, name)
    for name in settings:  # early files have zeros for a layer with no bias
        key = dotted(name, "bias")
        if key in files.keys and getattr(modules.get(name), "bias", True) is None and files.kind(key) in FLOAT_KINDS:
            if not files.read(key).any():
                del files.keys[key]
    return settings
