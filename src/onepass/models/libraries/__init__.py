"""What transformers, diffusers, PEFT and accelerate need to know of 8-bit layers. Each is imported once in use."""

import sys
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from onepass.models.libraries import peft
from onepass.models.recipe import Recipe
from onepass.nn.linear import QuantLinear

# Where each library's base class of models is, once that library has made one.
_BASES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}

_MODELS: WeakValueDictionary[int, Module] = WeakValueDictionary()  # those made so far: a part does not know its whole


def _on_registration(parent: Module, name: str, child: Module | None) -> Module | None:
    if hasattr(type(parent), "save_pretrained"):
        _MODELS[id(parent)] = parent
    return peft.on_registration(parent, name, child)


register_module_module_registration_hook(_on_registration)  # type: ignore[arg-type]


def make_savable(model: Module, recipe: Recipe | None) -> None:
    """Give a quantizer, for its `save_pretrained`, to each library's model that holds 8-bit layers of `model`."""
    ours = {id(module) for module in model.modules() if isinstance(module, QuantLinear)}
    for library, (path, name) in _BASES.items():
        base = getattr(sys.modules.get(path), name, ())
        for module in *model.modules(), *_MODELS.values():
            if isinstance(module, base) and getattr(module, "hf_quantizer", None) is None:
                layer: Any = next((inner for inner in module.modules() if id(inner) in ours), None)
                if layer is not None:
                    usual = recipe or Recipe(layer.codes.dtype, (), 256, rotate=True, quantize_grad=False)
                    import_module(f"{__name__}.{library}").adopt(module, usual)
