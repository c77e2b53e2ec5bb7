"""Writing a transformers model as a compressed-tensors folder, which vLLM and plain transformers read."""

import copy
import json
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from onepass.checkpoints.compressed import pack_int8
from onepass.checkpoints.converters import library_of
from onepass.checkpoints.files import WEIGHTS, write
from onepass.checkpoints.slots import modules_of, once_each, slots_of
from onepass.checkpoints.staging import staged_folder
from onepass.models.experts import ConvertedExperts, layouts
from onepass.models.names import dotted
from onepass.nn.experts import ExpertWeights, QuantExperts
from onepass.nn.linear import QuantLinear
from onepass.quant import Quantized
from onepass.quant.constants import BLOCK, group_of
from onepass.quant.formats import E4M3, E5M2

MAX_SHARD = 5 * 10**9
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|" + re.escape(WEIGHTS))
_JOINED_BY_VLLM = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_OTHERWISE = 'or save with format="onepass"'


def _check_layer(name: str, layer: QuantLinear) -> None:
    if layer._packing:
        raise ValueError(f'{name} must have 8 bits for compressed-tensors, got {layer._packing}: use format="onepass"')
    if layer._was_conv1d:
        raise ValueError(f'{name} was a Conv1D, which compressed-tensors does not quantise: save with format="onepass"')
    if layer.rotation:
        raise ValueError(
            f"{name} is rotated, which compressed-tensors cannot say: convert with torch.float8_e4m3fn, or to INT8"
            f" with rotate=False, {_OTHERWISE}"
        )
    if layer.weight.format == E5M2:
        raise ValueError(
            f"{name} is e5m2, which compressed-tensors cannot say: convert with torch.float8_e4m3fn, {_OTHERWISE}"
        )
    if group_of(layer.per).rows == 1 and group_of(layer.per).cols and layer.in_features % BLOCK:
        raise ValueError(
            f"{name} has {layer.in_features} inputs, and compressed-tensors needs whole groups of {BLOCK}: convert with"
            f' per="row", {_OTHERWISE}'
        )


def _scheme(layer: QuantLinear) -> dict[str, Any]:
    integer, group = layer.weight.format.integer, group_of(layer.per)
    common = {"num_bits": 8, "type": "int" if integer else "float", "symmetric": True}
    weights: dict[str, Any] = {"strategy": "tensor" if layer.per == "tensor" else "channel"}
    inputs: dict[str, Any] = {"strategy": "token", "dynamic": True}
    if group.rows > 1:  # vLLM's kernels for blocks scale their inputs in groups
        weights = {"strategy": "block", "block_structure": [group.rows, group.cols]}
        inputs = inputs if layer.in_features % BLOCK else {"strategy": "group", "group_size": BLOCK, "dynamic": True}
    elif group.cols:
        weights = {"strategy": "group", "group_size": group.cols}
    if layer.input_scale is not None:
        inputs = {"strategy": "tensor", "dynamic": False}
    return {
        "weights": common | weights | {"dynamic": False},
        "input_activations": None if layer.inputs is None else common | inputs,
        "output_activations": None,
        "format": "pack-quantized" if _is_packed(layer) else "int-quantized" if integer else "float-quantized",
    }


def _is_packed(layer: QuantLinear) -> bool:
    """vLLM reads INT8 weights for 16-bit inputs only so."""
    return layer.inputs is None and layer.weight.format.integer


def _tensors(layer: QuantLinear) -> dict[str, Tensor]:
    codes = layer.codes.detach()
    tensors = {"weight_scale": layer.scale.reshape(1) if layer.per == "tensor" else layer.scale}
    if layer.input_scale is not None and layer.inputs is not None:
        tensors["input_scale"] = layer.input_scale.reshape(1)
    if _is_packed(layer):
        return tensors | {"weight_packed": pack_int8(codes), "weight_shape": torch.tensor(codes.shape, device="cpu")}
    return tensors | {"weight": codes}


def _warn_of_partly_converted(schemes: dict[str, dict[str, Any]], modules: dict[str, Module]) -> None:
    for name in schemes:
        parent, _, leaf = name.rpartition(".")
        joined = next((group for group in _JOINED_BY_VLLM if leaf in group), ())
        for other in (dotted(parent, each) for each in joined):
            if other in modules and schemes.get(other) != schemes[name]:
                message = f"vLLM joins {name} and {other}, and needs them converted alike: see min_features and skip"
                return warnings.warn(message, stacklevel=5)


def _quantization_config(schemes: dict[str, dict[str, Any]], ignore: list[str]) -> dict[str, Any]:
    members = defaultdict(list)
    for name, scheme in schemes.items():
        members[json.dumps(scheme)].append(name)
    groups = [
        json.loads(text) | {"targets": names if len(members) > 1 else ["Linear"]} for text, names in members.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def _write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for key, tensor in tensors.items():
        if filled + tensor.nbytes > MAX_SHARD and shards[-1]:
            shards, filled = [*shards, {}], 0
        shards[-1][key], filled = tensor, filled + tensor.nbytes
    if len(shards) == 1:
        return write(folder / "model.safetensors", tensors, {})
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        write(folder / (name := f"model-{number:05}-of-{len(shards):05}.safetensors"), shard, {})
        places |= dict.fromkeys(shard, name)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _each_expert(model: Any, name: str, module: QuantExperts) -> dict[str, QuantLinear]:
    """The linear layers that a file has for it, by their names there. They are views."""
    from transformers.core_model_loading import revert_weight_conversion

    refusal = ValueError(
        f"{name} must be in e4m3 with a scale for each row, in a model whose files have a weight for each expert, for"
        f' compressed-tensors: convert with torch.float8_e4m3fn or with skip="experts", {_OTHERWISE}'
    )
    if not isinstance(module, ConvertedExperts):
        raise refusal
    layers = {}
    for role, layout in layouts(module).items():
        weight, bias = getattr(module, role).weight, getattr(module, role).bias
        if weight.format != E4M3 or weight.per != "row" or weight.rotation or bias is not None or layout.transposed:
            raise refusal
        codes, scale = weight.codes.flatten(0, 1), weight.scale.flatten(0, 1)
        numbers = torch.arange(len(codes), device="cpu").view(*weight.shape[:2], 1).expand(-1, -1, 2)
        for key, rows in revert_weight_conversion(model, {dotted(name, layout.name): numbers}).items():
            if rows.dim() != 2 or layout.interleaved:
                raise refusal
            part = slice(int(rows[0, 0]), int(rows[-1, 0]) + 1)
            matrix = Quantized(codes[part], scale[part], "row", dtype=weight.dtype)
            layers[key.removesuffix(".weight")] = QuantLinear.from_quantized(matrix, inputs=module.inputs)
    return layers


def _state(model: Any, layers: dict[str, QuantLinear], experts: dict[str, QuantLinear]) -> dict[str, Tensor]:
    """Under the names that `save_pretrained` gives them."""
    from transformers.core_model_loading import revert_weight_conversion

    slots, tied = slots_of(model), getattr(model, "all_tied_weights_keys", None) or {}
    state = {
        key: slot.tensor.detach()
        for key, slot in slots.items()
        if slot.persistent and (not isinstance(slot.module, QuantLinear | ExpertWeights) or slot.name == "bias")
        if not (tied.get(key) in slots and slots[tied[key]].tensor is slot.tensor)
    }
    for name, layer in layers.items():
        state |= {dotted(name, leaf): tensor for leaf, tensor in _tensors(layer).items()}
    state = once_each({key: tensor.detach() for key, tensor in revert_weight_conversion(model, state).items()}).tensors
    return state | {dotted(name, leaf): each for name in experts for leaf, each in _tensors(experts[name]).items()}


def save_compressed(model: Any, path: Path) -> None:
    if library_of(model) != "transformers":
        kind = type(model).__name__
        raise ValueError(f'model must be a transformers model for compressed-tensors, got {kind}: use format="onepass"')
    if path.suffix == ".safetensors":
        raise ValueError(f"path must be a folder for compressed-tensors, which needs a config.json too, got {path}")
    modules = modules_of(model)
    if wrapped := next((name for name, module in modules.items() if hasattr(module, "base_layer")), None):
        raise ValueError(f"model must have no PEFT adapters for compressed-tensors, got one on {wrapped}: merge them")
    layers = {name: module for name, module in modules.items() if isinstance(module, QuantLinear)}
    experts: dict[str, QuantLinear] = {}
    for name, module in modules.items():
        experts |= _each_expert(model, name, module) if isinstance(module, QuantExperts) else {}
    if not (both := layers | experts):
        raise ValueError("model must have 8-bit layers for compressed-tensors, got none: call quantize_model first")
    for name, layer in layers.items():
        _check_layer(name, layer)
    schemes, state = {name: _scheme(layer) for name, layer in both.items()}, _state(model, layers, experts)
    if experts and (odd := [name for name in schemes if schemes[name] != schemes[next(iter(experts))]]):
        raise ValueError(f"{odd[0]} must be converted as the experts are for compressed-tensors, {_OTHERWISE}")
    _warn_of_partly_converted(schemes, modules)

    # transformers goes by the model's names, and vLLM by the file's, where each expert has linear layers.
    left = [name for name, module in modules.items() if isinstance(module, Linear) and name not in layers]
    matrices = [key for key, tensor in state.items() if key.endswith(".weight") and tensor.dim() == 2]
    left += [key.removesuffix(".weight") for key in matrices if key + "_scale" not in state]
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], next(iter(both.values())).weight.dtype
    config.quantization_config = _quantization_config(schemes, list(dict.fromkeys(left)))
    with staged_folder(path) as folder:
        _write_shards(folder, state)
        config.save_pretrained(folder)
        if model.can_generate() and getattr(model, "generation_config", None) is not None:
            model.generation_config.to_json_file(folder / "generation_config.json")
        written = {file.name for file in folder.iterdir()}
    for file in path.iterdir():  # an earlier save's weights, which a loader might prefer
        if _WEIGHT_FILES.fullmatch(file.name) and file.name not in written:
            file.unlink()
