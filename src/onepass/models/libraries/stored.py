"""8-bit layers as `save_pretrained` stores them: their state dict, and their settings as JSON under `NAME.weight`.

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

from onepass.models.names import dotted
from onepass.nn.linear import Adapter, QuantLinear, weight_of
from onepass.quant import quantize
from onepass.quant.constants import Per, checked_per
from onepass.quant.formats import CODE_TYPES
from onepass.runtime.compat.modules import plain_name
from onepass.runtime.control import backend

VERSION = 1
_CODES = {str(dtype).removeprefix("torch."): dtype for dtype in CODE_TYPES}


class Stored(NamedTuple):
    codes: torch.dtype
    per: Per
    inputs: str | None
    rotation: int | None

    def empty_layer(self, linear: Any) -> QuantLinear:
        """On the meta device. It gets its rotation after loading, as loaders take each key for a tensor to set."""
        weight: Any = weight_of(linear)
        with backend("reference"):  # the one that takes meta tensors, whichever the caller has forced
            codes, inputs = quantize(weight.detach().to("meta"), self.codes, self.per), self.inputs
        layer = QuantLinear.from_quantized(codes, linear.bias, inputs=1.0 if inputs == "stored" else inputs)
        layer._was_conv1d = not isinstance(linear, nn.Linear)
        return layer


def with_settings(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What to save of `model`, whose state dict is `state`."""
    saved = dict(state)
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantLinear):
            settings = {"per": layer.per, "inputs": layer._scaling(), "rotation": layer.rotation}
            text = json.dumps({"version": VERSION, "codes": str(layer.codes.dtype).removeprefix("torch."), **settings})
            saved[dotted(name, "weight")] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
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
            for leaf in "codes", "scale", *["input_scale"] * (layers[name].inputs == "stored"):
                if f"{name}.{leaf}" not in places:
                    raise ValueError(f"{name}.{leaf} is missing from the checkpoint, which has that layer in 8 bits")
    return layers
