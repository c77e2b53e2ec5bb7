"""transformers' and diffusers' own conversions from the names and layouts in files to those of their models."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

Converter = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def library_of(model: Module) -> str | None:
    """For a model of transformers or diffusers, that name. Neither is imported."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__}
    known = {("transformers", "PreTrainedModel"), ("diffusers", "ModelMixin")}
    return next((library for library, _ in bases & known), None)


def _by_transformers(model: Any, own: Collection[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The steps of `from_pretrained`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms, names = get_model_conversion_mapping(model), dict.fromkeys(own, True)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    converted, pending = {}, {}
    for key in sorted(tensors, key=dot_natural_key):  # so that experts are stacked in order
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            converted[key if name in converted else name] = tensors[key]
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(by_pattern[pattern])
        tensor: Any = tensors[key]  # in place of a future, as when transformers saves
        pending[name].add_tensor(name, key, pattern, tensor)
    for name, converter in pending.items():
        for target, value in converter.convert(name, model=model, config=model.config).items():
            converted[target] = value[0] if isinstance(value, list) else value
    return converted


class _SplitsInProportion(TorchFunctionMode):
    """diffusers cuts Flux's joined layers at sizes that suit its published width alone."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.split and len(args) == 2 and not (kwargs or {}).get("dim"):
            tensor, sizes = args
            if not isinstance(sizes, int) and sum(sizes):
                args = tensor, [size * len(tensor) // sum(sizes) for size in sizes]
        return func(*args, **(kwargs or {}))


def _by_diffusers(model: Any, prefix: str) -> Converter | None:
    """The converter of `from_single_file`."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    entry: Any = next((known[base.__name__] for base in type(model).__mro__ if base.__name__ in known), None)

    def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        checkpoint = {prefix + key: tensor for key, tensor in tensors.items()}
        with _SplitsInProportion():
            converted = entry["checkpoint_mapping_fn"](checkpoint=checkpoint, config=dict(model.config))
        return {key.removeprefix(prefix): tensor for key, tensor in converted.items()}

    return None if entry is None else convert


def converter_for(model: Module, own: Collection[str], prefix: str) -> Converter | None:
    """`own` are the model's names for its tensors. The file has `prefix` before each of the names that are given."""
    library = library_of(model)
    if library == "transformers":
        return lambda tensors: _by_transformers(model, own, tensors)
    return _by_diffusers(model, prefix) if library == "diffusers" else None
