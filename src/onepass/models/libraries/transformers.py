"""The quantizer that transformers' `from_pretrained` and `save_pretrained` call. Pickles name these classes."""

import re
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from onepass.models.floats import dequantize_model
from onepass.models.libraries import stored, transformers_attention  # noqa: F401  (which registers itself)
from onepass.models.libraries.config import Method, Settings, recipe_of
from onepass.models.libraries.loading import Loading
from onepass.models.recipe import Recipe
from onepass.models.report import Report
from onepass.quant.formats import PACKED


@register_quantization_config(Method.ONEPASS.value)
class OnepassConfig(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    """For `from_pretrained(name, quantization_config=...)`, which then converts as `quantize_model` does."""


class _Quantize:
    """The last of the operations that transformers applies to a weight that it has read."""

    def __init__(self, loading: Loading) -> None:
        self._loading = loading

    def convert(self, tensors: dict[str, Any], *, model: Any, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        converted = {}
        for key, value in tensors.items():
            (weight,) = value if isinstance(value, list) else [value]
            if self._loading.is_stack(key):
                converted[key] = self._loading.convert_stack(model, key, weight)
            elif self._loading.converts(key) and (layer := self._loading.convert(model, key, weight)) is not None:
                missing_keys.discard(key)
                converted[key.removesuffix("weight") + "codes"] = codes = layer.codes
                layer.codes = codes.to("meta")  # until transformers has put them where the device map says
            else:
                converted[key] = weight
        return converted


@register_quantizer(Method.ONEPASS.value)
class OnepassQuantizer(HfQuantizer):
    quantization_config: Any
    report: Report | None = None
    _loading: Loading | None = None
    _handover: Any = None
    foreign: Any = None  # gives what loads another library's files, if they are such; the integration sets it

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, device_map: Any = None, **_: Any
    ) -> None:
        if self.pre_quantized and not checkpoint_files:
            raise ValueError("a model that onepass converted must be loaded from its files, got a state_dict")
        if checkpoint_files and self.foreign and (handover := self.foreign(model, checkpoint_files, device_map)):
            self._handover, self.pre_quantized = handover, True
            return
        layers = {_own_name(model, name): layer for name, layer in stored.read_layers(checkpoint_files or ()).items()}
        ties = model.all_tied_weights_keys
        self._loading = Loading(model, recipe_of(self.quantization_config), layers, {*ties, *ties.values()})
        self.pre_quantized = bool(layers)
        if layers:
            ends = "|".join(sorted({re.escape(".".join(name.split(".")[-2:])) for name in layers}))
            known = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*known, rf"({ends})\.(weight|rotation)$"}
            mixtures = {re.escape(name.split(".")[-2]) for name in layers if name.endswith(".gate_up")}
            model._keys_to_ignore_on_load_unexpected |= {rf"{name}\.down_proj$" for name in mixtures}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._loading is not None and self._loading.converts(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        packed = PACKED.get(self.quantization_config.dtype)
        return 1 if packed is None else packed.bits / 8 + 1 / 16  # with its scales

    def get_quantize_ops(self) -> _Quantize:
        assert self._loading is not None
        return _Quantize(self._loading)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        work = self._handover or self._loading
        assert work is not None
        self.report, self._loading, self._handover = work.finish(model), None, None
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # its adapter alone is saved
            return None, {}
        model.config.quantization_config = self.quantization_config
        model._weight_conversions = []  # a checkpoint's older names, and its splits and joins, are for float weights
        return stored.with_settings(model, model.state_dict()), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_model(model)
        for module in model.modules():
            if module is not model and isinstance(getattr(module, "hf_quantizer", None), OnepassQuantizer):
                self.remove_quantization_config(module)
        return model if dtype is None else model.to(dtype)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """By default each layer gets the dtype that it works in, where transformers would read that of the config."""
        self.remove_quantization_config(self._dequantize(model, dtype))
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _own_name(model: Any, name: str) -> str:
    """A checkpoint with a head loads into the model without it, and the other way round."""
    prefix = f"{model.base_model_prefix}."
    for candidate in name, name.removeprefix(prefix), prefix + name:
        try:
            model.get_submodule(re.sub(r"\.(gate_up|down)$", "", candidate))  # experts have no such children yet
        except AttributeError:
            continue
        return candidate
    return name


def adopt(model: Any, recipe: Recipe) -> None:
    """Its config, which other models may share, is left until it is saved."""
    config = OnepassConfig(**asdict(recipe))
    model.hf_quantizer = OnepassQuantizer(config)
