"""LoRA adapters as PEFT stores them: a folder with adapter_config.json and adapter_model.safetensors."""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.files import Files, json_object, read_json, staged, write
from onepass.checkpoints.layers import CODE_KINDS
from onepass.checkpoints.patterns import Patterns
from onepass.models.adapters import adaptable, weight_like
from onepass.nn.linear import Adapter
from onepass.runtime.compat.modules import plain_name

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# Settings that are read here, or that do not change what a saved adapter computes. Any other must be off.
_UNDERSTOOD = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform",
    "lora_alpha", "lora_dropout", "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r",
    "rank_pattern", "revision", "runtime_config", "target_modules", "task_type", "use_rslora",
}  # fmt: skip
# The first is the default. Other starts, such as PiSSA's, change the base weights that the adapter belongs with.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def checked_config(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    for key, allowed in _CHOICES.items():
        if config.get(key, allowed[0]) not in allowed:
            raise ValueError(f"{path}: {key} must be {' or '.join(map(repr, allowed))}, got {config[key]!r}")
    for key, value in config.items():
        if value and key not in _UNDERSTOOD:
            raise ValueError(f"{path}: {key} must be off, as only plain LoRA can be applied, got {value!r:.200}")
    return config


class _Setting:
    """The value at `key`, unless a pattern in `field` matches the end of a layer's name, from a dot on."""

    def __init__(self, path: Path, config: dict[str, Any], key: str, field: str) -> None:
        self._where, self._positive, self._usual = f"{path}: {key}", key == "r", config.get(key, 8)
        self._special = json_object(f"{path}: {field}", config.get(field) or {})
        self._patterns = Patterns(f"{path}: the keys of {field}", self._special, r"(?:(?:.*\.)?(?:{}))\Z")

    def of(self, name: str) -> float:
        value = self._usual if (pattern := self._patterns.first(name)) is None else self._special[pattern]
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max or (self._positive and value < 1):
            wanted = "positive" if self._positive else "finite"
            raise ValueError(f"{self._where} for {name} must be a {wanted} number, got {value!r}")
        return value


class Scaling:
    """What each layer's update is multiplied by."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self._alphas, self._stabilised = _Setting(path, config, "lora_alpha", "alpha_pattern"), config.get("use_rslora")

    def of(self, name: str, rank: float) -> float:
        return self._alphas.of(name) / (math.sqrt(rank) if self._stabilised else rank)


def _matrix(files: Files, key: str, shape: tuple[Any, ...]) -> Tensor:
    files.check_shape(key, shape)
    if "F" not in files.kind(key) or files.kind(key) in CODE_KINDS:
        raise files.error(key, f"must have 16- or 32-bit floats, got {files.kind(key)}")
    if not (matrix := files.read(key)).isfinite().all():
        raise files.error(key, "must be finite, got a NaN or an infinity")
    return matrix


def _unchanged(files: Files, key: str, layer: Any, leaf: str) -> bool:
    """PEFT saves a targeted head's own weight beside its adapter, whether or not it was changed."""
    ours = getattr(layer, leaf, None)
    return isinstance(ours, Tensor) and torch.equal(files.read(key).to(ours.device, ours.dtype), ours)


def read(model: Module, folder: Path) -> dict[Module, Adapter]:
    """For each layer that the folder adapts, its adapter: on the CPU, and in the file's dtype."""
    path, layers, found = folder / CONFIG, {plain_name(name): layer for name, layer in adaptable(model).items()}, {}
    config, files = checked_config(path, read_json(path)), Files(folder / WEIGHTS)
    ranks, scaling = _Setting(path, config, "r", "rank_pattern"), Scaling(path, config)
    for key in files.keys:
        parts = re.fullmatch(r"(.+)\.(lora_A|lora_B|base_layer)\.(weight|bias)", key)
        stem, holder, leaf = parts.groups() if parts else ("", "", "")
        if parts is None or (leaf == "bias" and holder != "base_layer"):
            raise files.error(
                key, "is unexpected: only the lora_A.weight and lora_B.weight of linear layers can be applied"
            )
        name = stem.removeprefix(PREFIX)
        if name not in layers:
            raise files.error(key, f"is unexpected: the model calls no linear layer named {name!r}")
        if holder == "base_layer":
            if not _unchanged(files, key, layers[name], leaf):
                raise files.error(key, "must equal the model's own, since an adapter cannot replace a weight")
        elif layers[name] not in found:
            (N, K), rank = weight_like(layers[name]).shape, ranks.of(name)
            factor = scaling.of(name, rank)
            # These shapes hold for a Conv1D too: fan_in_fan_out describes the base weight alone.
            down = _matrix(files, f"{stem}.lora_A.weight", (rank, K))
            up = _matrix(files, f"{stem}.lora_B.weight", (N, rank))
            found[layers[name]] = Adapter(down, up, factor)
    if not found:
        raise ValueError(f"{files.path} must hold some lora_A and lora_B tensors, got none")
    return found


def _usual(values: dict[str, float]) -> tuple[float, dict[str, float]]:
    usual = Counter(values.values()).most_common(1)[0][0]
    return usual, {"^" + re.escape(name): value for name, value in values.items() if value != usual}


def save(model: Module, adapters: dict[str, Adapter], folder: Path) -> None:
    rank, rank_pattern = _usual({name: len(adapter.down) for name, adapter in adapters.items()})
    alpha, alpha_pattern = _usual({name: adapter.scaling * len(adapter.down) for name, adapter in adapters.items()})
    # A listed name also takes every module whose name ends with it.
    ends = tuple("." + name for name in adapters)
    loose = any(name.endswith(ends) for name in {plain_name(name) for name, _ in model.named_modules()} - set(adapters))
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "target_modules": "|".join(map(re.escape, adapters)) if loose else list(adapters),
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
    }
    tensors = {
        f"{PREFIX}{name}.lora_{half}.weight": matrix.detach().contiguous()
        for name, adapter in adapters.items()
        for half, matrix in (("A", adapter.down), ("B", adapter.up))
    }
    folder.mkdir(parents=True, exist_ok=True)
    with staged(folder / CONFIG) as path:
        path.write_text(json.dumps(config, indent=2) + "\n")
        write(folder / WEIGHTS, tensors, {})
