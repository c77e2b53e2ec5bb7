"""Quantised layers as `save_pretrained` stores them: their state dict, and their settings as JSON under `NAME.weight`.

A library that does not know onepass finds a weight of the wrong shape there, and raises. It would give a missing
weight random values.
"""

import json
import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass.models import experts
from onepass.models.experts import ConvertedExperts
from onepass.models.names import dotted, holders
from onepass.nn.linear import Adapter, QuantLinear, weight_of
from onepass.quant import Quantized, quantize
from onepass.quant.constants import Per, checked_per
from onepass.quant.formats import CODE_TYPES, E8M0, INT4, INT4_SCALES, NVFP4, PACKED
from onepass.quant.quantized import OPTIONAL, packed_group
from onepass.runtime.compat.modules import plain_name
from onepass.runtime.control import backend

VERSION = 1
_CODES = {str(dtype).removeprefix("torch."): dtype for dtype in CODE_TYPES}
_SCALES = {str(dtype).removeprefix("torch."): dtype for dtype in (*INT4_SCALES, NVFP4.scale_dtype, E8M0)}


class Stored(NamedTuple):
    codes: torch.dtype | str
    per: Per
    inputs: str | None
    rotation: int | None
    scale: torch.dtype = torch.float32
    optional: tuple[str, ...] = ()  # the further tensors of a packed format

    def empty(self, like: Tensor) -> Quantized:
        """On the meta device. It gets its rotation after loading, as loaders take each key for a tensor to set."""
        options: dict[str, Any] = {"zero_point": "zero_point" in self.optional}
        with backend("reference"):  # the one that takes meta tensors, whichever the caller has forced
            made = quantize(torch.empty(like.shape, dtype=like.dtype, device="meta"), self.codes, self.per, **options)
        order = (
            {"order": torch.empty(like.shape[-1], dtype=torch.int32, device="meta")} if "order" in self.optional else {}
        )
        return made._with(made._tensors() | order | {"scale": torch.empty_like(made.scale, dtype=self.scale)})

    def empty_layer(self, linear: Any) -> QuantLinear:
        weight: Any = weight_of(linear)
        inputs = 1.0 if self.inputs == "stored" else self.inputs
        layer = QuantLinear.from_quantized(self.empty(weight), linear.bias, inputs=inputs)
        layer._was_conv1d = not isinstance(linear, nn.Linear)
        return layer


def empty_experts(module: Any, stacks: Mapping[str, Stored]) -> ConvertedExperts:
    like = {role: each.matrices(getattr(module, each.name)) for role, each in experts.layouts(module).items()}
    weights = {role: stacks[role].empty(like[role]) for role in like}
    return ConvertedExperts.around(module, weights, experts.biases_of(module), stacks["down"].inputs)


def _as_bytes(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def with_settings(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What to save of `model`, whose state dict is `state`."""
    saved = dict(state)
    for name, (layer, inputs) in holders(dict(model.named_modules(remove_duplicate=False))).items():
        codes = layer._packing or str(layer.codes.dtype).removeprefix("torch.")
        settings: dict[str, Any] = {"codes": codes, "per": layer.per, "inputs": inputs, "rotation": layer.rotation}
        if layer._packing:
            settings |= {"scale": str(layer.scale.dtype).removeprefix("torch."), "optional": layer._optional}
        saved[dotted(name, "weight")] = _as_bytes(json.dumps({"version": VERSION, **settings}))
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ConvertedExperts):  # which would otherwise get random weights
            saved[dotted(name, "down_proj")] = torch.zeros((1, 1, 1), device="cpu")
    if any(isinstance(module, Adapter) for module in model.modules()):
        warnings.warn(
            "from_pretrained will not read this model's adapters: save them with onepass.lora.save, or merge them"
            " with onepass.lora.merge",
            stacklevel=1,
        )
    return {plain_name(key): tensor for key, tensor in saved.items()}


def _parsed(key: str, tensor: Tensor) -> Stored:
    try:
        found = json.loads(tensor.numpy().tobytes())
        version = found["version"]
        if version == VERSION and found["codes"] in PACKED:
            format, scale = PACKED[found["codes"]], _SCALES[found["scale"]]
            optional = tuple(name for name in OPTIONAL if name in found["optional"])
            if scale not in (INT4_SCALES if format is INT4 else (format.scale_dtype,)):
                raise ValueError(f"{format.label} has no scales of {scale}")
            return Stored(
                format.name, (1, packed_group("per", found["per"], format)), found["inputs"], None, scale, optional
            )
        if version == VERSION:
            per = checked_per(found["per"] if isinstance(found["per"], str) else tuple(found["per"]))
            return Stored(_CODES[found["codes"]], per, found["inputs"], found["rotation"])
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{key} must hold the settings of an 8-bit layer, but is damaged: {error!r}") from error
    raise ValueError(f"{key} must be of format version {VERSION}, got {version!r}; a newer onepass may read it")


def read_layers(files: Iterable[str | PathLike[str]]) -> dict[str, Stored]:
    """The 8-bit layers in some safetensors files, by name. All their tensors must be there."""
    from safetensors import safe_open  # which `import onepass` does without

    places: dict[str, Any] = {}
    for path in files:
        if str(path).endswith(".safetensors"):
            file = safe_open(path, "pt")
            places |= dict.fromkeys(file.keys(), file)
    layers = {}
    for name in sorted({key.rpartition(".")[0] for key in places if key.endswith((".codes", ".weight"))}):
        key = f"{name}.weight"
        if key not in places and f"{name}.scale" in places:
            raise ValueError(
                f"{key} is missing: the model was saved with 8-bit layers that it had not been told of. Call"
                " onepass.quantize_model on the whole model before save_pretrained, or use onepass.save_quantized"
            )
        if (
            key in places
            and (header := places[key].get_slice(key)).get_dtype() == "U8"
            and len(header.get_shape()) == 1
        ):
            layers[name] = _parsed(key, places[key].get_tensor(key))
            for leaf in "codes", "scale", *layers[name].optional, *["input_scale"] * (layers[name].inputs == "stored"):
                if f"{name}.{leaf}" not in places:
                    raise ValueError(f"{name}.{leaf} is missing from the checkpoint, which has that layer in 8 bits")
    return layers
