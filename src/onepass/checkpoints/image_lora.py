"""A LoRA for a diffusers model in one file, by whatever names diffusers' own converters can read, such as kohya's."""

import math
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.files import Files
from onepass.checkpoints.peft import Scaling, checked_config
from onepass.models.adapters import adaptable, weight_like
from onepass.nn.linear import Adapter
from onepass.runtime.compat.modules import plain_name

WEIGHTS = "pytorch_lora_weights.safetensors"
_PREFIXES = ("transformer.", "unet.")
_INSTEAD = "use the pipeline's load_lora_weights"


class _Converted(NamedTuple):
    tensors: dict[str, Tensor]
    alphas: dict[str, Any]
    config: dict[str, Any]  # PEFT's, if the file has it


def _loader(model: Module, path: Path) -> Any:
    """The pipelines' mixin for this model: `FluxLoraLoaderMixin` for a `FluxTransformer2DModel`, and so on."""
    names = [cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("diffusers.models.")]
    if "ModelMixin" not in names:
        raise ValueError(f"path must be a folder of PEFT's, as a {type(model).__name__} is not diffusers', got {path}")
    loaders = vars(import_module("diffusers.loaders.lora_pipeline"))
    name = {"UNet2DConditionModel": "StableDiffusionXL", "ChromaTransformer2DModel": "Flux"}.get(names[0], names[0])
    for end in range(len(name), 0, -1):
        if (loader := loaders.get(name[:end] + "LoraLoaderMixin")) is not None:
            return loader
    raise ValueError(f"{path} cannot be read for a {names[0]}, which has no LoRA loader by its name: {_INSTEAD}")


def _own(values: dict[str, Any] | None) -> dict[str, Any]:
    """Without the model's prefix, or what is for a text encoder."""
    kept = {key: value for key, value in (values or {}).items() if not key.startswith("text_encoder")}
    return {key.partition(".")[2] if key.startswith(_PREFIXES) else key: value for key, value in kept.items()}


def _converted(model: Any, path: Path) -> _Converted:
    loader, files = _loader(model, path), Files(path)
    if dora := next((key for key in files.keys if "dora_scale" in key), None):  # which diffusers would drop
        raise files.error(dora, "is unexpected: only plain LoRA can be applied")
    options = {"return_alphas": True, "return_lora_metadata": True, "unet_config": model.config}
    tensors, *alphas, config = loader.lora_state_dict(
        str(path.parent), weight_name=path.name, use_safetensors=True, local_files_only=True, **options
    )
    if any(key.startswith("text_encoder") for key in tensors):
        warnings.warn(f"{path} also adapts a text encoder, which is left as it is: for both, {_INSTEAD}", stacklevel=1)
    to_peft = import_module("diffusers.utils").convert_unet_state_dict_to_peft
    tensors = _own(tensors)
    tensors = tensors if any(".lora_A." in key for key in tensors) else to_peft(tensors)
    return _Converted(tensors, to_peft(_own(alphas[0] if alphas else None)), _own(config))


def read(model: Module, path: Path) -> dict[Module, Adapter]:
    """For each layer that the file adapts, its adapter: on the CPU, and in the file's dtype."""
    tensors, alphas, config = _converted(model, path)
    layers, found = {plain_name(name): layer for name, layer in adaptable(model).items()}, {}
    scaling = Scaling(path, checked_config(path, config)) if config else None
    alphas = {key.partition(".lora_")[0].removesuffix(".alpha"): float(value) for key, value in alphas.items()}
    for key, tensor in tensors.items():
        name, _, leaf = key.partition(".lora_")
        if leaf == "B.bias" and not tensor.any():
            continue
        if leaf not in ("A.weight", "B.weight") or name not in layers:
            raise ValueError(f"{path}: {key} is not a LoRA matrix of one of the model's linear layers: {_INSTEAD}")
        if layers[name] in found:
            continue
        down, up = (tensors.get(f"{name}.lora_{half}.weight") for half in "AB")
        if down is None or up is None:
            raise ValueError(f"{path}: {name}.lora_{'A' if down is None else 'B'}.weight is missing")
        (N, K), rank = weight_like(layers[name]).shape, len(down)
        if (down.shape, up.shape) != ((rank, K), (N, rank)):
            got = f"{tuple(down.shape)} and {tuple(up.shape)}"
            raise ValueError(f"{path}: the matrices of {name} must have shapes {(rank, K)} and {(N, rank)}, got {got}")
        factor = scaling.of(name, rank) if scaling else alphas.get(name, rank) / rank
        if not (math.isfinite(factor) and down.float().isfinite().all() and up.float().isfinite().all()):
            raise ValueError(f"{path}: the adapter of {name} must be finite, got a NaN or an infinity")
        found[layers[name]] = Adapter(down.clone(), up.clone(), factor)
    if not found:
        raise ValueError(f"{path} must hold some LoRA matrices for a {type(model).__name__}, got none")
    return found
