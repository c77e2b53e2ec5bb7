"""Telling other libraries' formats apart. In those of 8 bits, codes sit in `weight`, and are multiplied by a scale."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints import awq, comfy, compressed, experts, gptq, modelopt
from onepass.checkpoints.converters import library_of
from onepass.checkpoints.files import Files, Stored, json_object, read_json
from onepass.checkpoints.layers import CODE_KINDS, Layer, undescribed
from onepass.models.names import dotted
from onepass.quant.constants import SQUARE

_METHODS = ("compressed-tensors", "fp8", "modelopt", "awq", "gptq", "mxfp4")
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
_OF_ATTENTION = [f"{part}_{kind}" for part in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")]
_OF_CACHE = ("k_bias", "v_bias")  # ModelOpt's offsets of a quantised KV cache, kept with the projections


def _with_codes(files: Files) -> list[str]:
    """The owners of matrices in 8 bits, and of packed ones."""
    found = []
    for key, stored in files.keys.items():
        owner, _, leaf = key.rpartition(".")
        if leaf == "weight_packed" or (leaf == "weight" and len(stored.shape) == 2 and stored.kind in CODE_KINDS):
            found.append(owner)
    return found


def _drop_attention_scales(files: Files, modules: dict[str, Module]) -> None:
    for key in list(files.keys):
        owner, _, leaf = key.rpartition(".")
        of_cache = leaf in _OF_CACHE and owner.endswith(("k_proj", "v_proj"))
        if (leaf in _OF_ATTENTION or of_cache) and not hasattr(modules.get(owner), leaf):
            files.drop(key, "attention and its KV cache stay in floats")


def _unit_scale(files: Files, key: str) -> Tensor:
    codes = files.read(key)
    # Scaling takes a matrix up to the end of the type's range, which no trained weight comes near.
    top = torch.tensor(torch.finfo(codes.dtype).max).to(codes.dtype).view(torch.uint8)
    if codes.numel() and (codes.view(torch.uint8) & 127).max() >= top:
        raise files.error(key, f"reaches the largest FP8 value, so it was scaled, but {key}_scale is missing")
    return torch.ones(())


def _cast_to_fp8(files: Files, names: list[str]) -> dict[str, Layer]:
    """Diffusion models are often shared so, with no scale anywhere."""
    files.plain_fp8, original, layers = True, files.frozen(), {}
    for name in [name for name in names if files.kind(dotted(name, "weight")) != "I8"]:
        layer = layers[name] = Layer(weight := dotted(name, "weight"), weight + "_scale")
        stored = files.keys[weight]
        files.keys[layer.scale] = Stored(stored.path, stored.name, "F32", (), partial(_unit_scale, original, weight))
    return layers


def settings_beside(folder: Path) -> tuple[str, dict[str, Any] | None]:
    """Where a folder's settings are, and they. Older releases of GPTQ and ModelOpt keep them in a file of their own."""
    where = f"{(path := folder / 'config.json')}: quantization_config"
    if path.exists() and (config := read_json(path).get("quantization_config")) is not None:
        return where, json_object(where, config)
    if (path := folder / "quantize_config.json").exists():
        return str(path), {"quant_method": "gptq"} | read_json(path)
    if (path := folder / "hf_quant_config.json").exists():
        return str(path), json_object(f"{path}: quantization", read_json(path).get("quantization")) | {
            "quant_method": "modelopt"
        }
    return where, None


def _by_method(files: Files, modules: dict[str, Module], described: dict[str, Layer]) -> dict[str, Layer]:
    """The layers that ComfyUI's descriptors leave."""
    names = [name for name in _with_codes(files) if name not in described]
    where, config = ("", None) if described else settings_beside(files.path.parent)
    if config is None:
        if key := next((key for key in files.keys if key.endswith(("__nf4", "__fp4", ".absmax", ".qweight"))), None):
            if key.endswith(".qweight"):
                raise files.error(key, "needs the config.json that says whether it is GPTQ's or AWQ's")
            raise files.error(key, "is of bitsandbytes' NF4 or FP4, which onepass does not run")
        scaled = described or any(key.rpartition(".")[2] in _SCALES for key in files.keys)
        if not scaled and library_of(modules[""]) == "diffusers":
            return _cast_to_fp8(files, names)
        return {name: undescribed(files, name, False) for name in names}
    method = config.get("quant_method", config.get("quant_library"))
    if method == "compressed-tensors":
        return compressed.describe(files, where, config, {name: modules.get(name) for name in names})
    if method == "modelopt":
        return modelopt.describe(files, where, config, modules, names)
    if method == "awq":
        return awq.describe(files, where, config, modules)
    if method == "gptq":
        return gptq.describe(files, where, config, modules)
    if method == "mxfp4":
        return experts.describe_mxfp4(files, modules)
    if method != "fp8":
        hint = ": onepass does not run its NF4, FP4 or LLM.int8" * (method == "bitsandbytes")
        raise ValueError(f"{where} must have quant_method {' or '.join(map(repr, _METHODS))}, got {method!r}{hint}")
    if (block := config.get("weight_block_size")) not in (None, list(SQUARE)):
        raise ValueError(f"{where} must have weight_block_size [128, 128] or None, got {block!r}")
    return {name: undescribed(files, name, bool(block)) for name in names}


def describe(files: Files, modules: dict[str, Module]) -> dict[str, Layer]:
    """The quantised layers, by their names in the file. Keys that only describe them are taken out of `files`."""
    if comfy.PREFIX[:-1] not in modules:
        comfy.narrow(files)
    layers = comfy.describe(files)
    layers |= _by_method(files, modules, layers)
    _drop_attention_scales(files, modules)
    for key in [dotted(name, part + "_zero_point") for name in layers for part in ("weight", "input")]:
        if key in files.keys:
            if files.kind(key) == "C64":
                raise files.error(key, "must be real, got C64")
            if (points := files.read(key).float()).any():
                raise files.error(key, f"must be 0, as codes are symmetric here, got {points[points != 0][0].item():g}")
            del files.keys[key]
    return layers
