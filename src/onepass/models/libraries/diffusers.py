"""The quantizer that diffusers' `from_pretrained` and `save_pretrained` call. Pickles name these classes."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor

from onepass.models.floats import dequantize_model
from onepass.models.libraries import diffusers_attention, stored  # noqa: F401  (which registers itself)
from onepass.models.libraries.config import Method, Settings, recipe_of
from onepass.models.libraries.loading import Loading
from onepass.models.recipe import Recipe
from onepass.models.report import Report
from onepass.runtime.compat import modules


class OnepassConfig(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    """For `from_pretrained(name, quantization_config=...)`, which then converts as `quantize_model` does."""

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class _StateDict(OrderedDict[str, Tensor]):
    """Also answers for an 8-bit layer's `NAME.weight`, whose shape diffusers looks up when it loads a LoRA."""

    model: Any = None

    def __missing__(self, key: str) -> Tensor:
        name, _, leaf = key.rpartition(".")
        for path in (name, f"{name}.base_layer") if leaf == "weight" and self.model is not None else ():
            if f"{path}.codes" in self:
                return self.model.get_submodule(path).weight
        raise KeyError(key)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "model"}
        return OrderedDict, (), state, None, iter(self.items())


def _answering_for_weights(model: Any, state: dict[str, Tensor], prefix: str, _: Any) -> _StateDict | None:
    if prefix:
        return None
    answering = _StateDict(state)
    vars(answering).update(getattr(state, "__dict__", {}), model=model)
    return answering


class OnepassQuantizer(DiffusersQuantizer):
    quantization_config: Any
    use_keep_in_fp32_modules = True
    report: Report | None = None

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._layers: dict[str, stored.Stored] = {}
        self._loading: Loading | None = None

    @property
    def supports_parallel_loading(self) -> bool:
        return False  # as layers are swapped on the way

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Sequence[Any]) -> list[str]:
        self._layers = stored.read_layers(checkpoint_files)
        return [key for key in loaded_keys if not self._is_setting(key)]

    def _is_setting(self, key: str) -> bool:
        name, _, leaf = key.rpartition(".")
        return name in self._layers and leaf in ("weight", "rotation")

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._loading = Loading(model, recipe_of(self.quantization_config), self._layers, ())

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """For the sizes from which a device map is made."""
        return {key: torch.int8 for key, _ in model.named_parameters() if self._converts(key)}

    def _converts(self, key: str) -> bool:
        return self._loading is not None and self._loading.converts(key)

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        name, _, leaf = param_name.rpartition(".")
        return self._converts(param_name) or (name in self._layers and leaf != "bias")

    def check_quantized_param_shape(self, name: str, wanted: Tensor, got: Tensor) -> None:
        raise ValueError(f"{name} must have shape {tuple(wanted.shape)}, got {tuple(got.shape)}")

    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, state_dict: dict[str, Tensor], *args: Any, **kw: Any
    ) -> Any:
        name, _, leaf = key.rpartition(".")
        if self._loading is None or not self._converts(key):
            setattr(model.get_submodule(name), leaf, state_dict[key].to(device))  # `value` was cast
        elif self._loading.convert(model, key, value := value.to(device)) is None:
            model.get_submodule(name).weight = torch.nn.Parameter(value)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if self._layers and isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "device_map must keep a saved 8-bit model off the disk, where diffusers would round its scales: load it"
                " on the CPU, and call enable_group_offload(offload_to_disk_path=...)"
            )

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        assert self._loading is not None
        model.hf_quantizer = self
        self.report, self._loading, self._layers = self._loading.finish(model), None, {}
        _mark(model, self.quantization_config)
        return model

    def get_state_dict_and_metadata(
        self, state_dict: Any, safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        if not safe_serialization:
            raise ValueError("safe_serialization must be True for a model with 8-bit layers, got False")
        return stored.with_settings(state_dict.model, state_dict), {}

    def _dequantize(self, model: Any) -> Any:
        dequantize_model(model)
        ours = "quantization_config", "_pre_quantization_dtype"
        model._internal_dict = FrozenDict({key: value for key, value in model.config.items() if key not in ours})
        vars(model).pop("quantization_method", None)
        return model

    @property
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _mark(model: Any, config: Settings) -> None:
    model.register_to_config(quantization_config=config)
    modules.replace_state_dict(model, _answering_for_weights)


def adopt(model: Any, recipe: Recipe) -> None:
    config = OnepassConfig(**asdict(recipe))
    model.hf_quantizer = OnepassQuantizer(config)
    _mark(model, config)


# diffusers has no function that registers a quantizer.
auto.AUTO_QUANTIZER_MAPPING[Method.ONEPASS.value] = OnepassQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.ONEPASS.value] = OnepassConfig
