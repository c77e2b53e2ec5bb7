"""What transformers, diffusers, PEFT and accelerate need to know of 8-bit layers. Each is imported once in use."""

import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from weakref import WeakValueDictionary

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from onepass.models.libraries import peft
from onepass.models.recipe import Recipe
from onepass.nn.experts import QuantExperts
from onepass.nn.holder import CodesHolder
from onepass.nn.linear import QuantLinear
from onepass.nn.mlp import QuantMLP

# Where each library's base class of models is, once that library has made one.
_BASES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}
_PLACED = "_placed"
_MODELS: WeakValueDictionary[int, Module] = WeakValueDictionary()  # those made so far: a part does not know its whole


def _on_registration(parent: Module, name: str, child: Module | None) -> Module | None:
    if hasattr(type(parent), "save_pretrained"):
        _MODELS[id(parent)] = parent
    if isinstance(child, (QuantLinear, QuantMLP, QuantExperts)) and not vars(child).get(
        _PLACED
    ):  # so it is being placed by hand
        vars(child)[_PLACED] = True
        _adopt(list(_MODELS.values()), {id(parent)}, _usual(child))
    return peft.on_registration(parent, name, child)


register_module_module_registration_hook(_on_registration)  # type: ignore[arg-type]


def place(model: Module, names: Iterable[str], layer: Module) -> None:
    """Put `layer` in `model`. The caller ends with `make_savable`, which spares a search for each layer."""
    vars(layer)[_PLACED] = True
    for name in names:
        model.set_submodule(name, layer)


def make_savable(model: Module, recipe: Recipe | None) -> None:
    """Give a quantizer, for its `save_pretrained`, to each library's model that holds 8-bit layers of `model`."""
    if ours := {id(module) for module in model.modules() if isinstance(module, CodesHolder)}:
        _adopt([*model.modules(), *_MODELS.values()], ours, recipe or _usual(model))


def _usual(holder: Module) -> Recipe:
    layer = next(module for module in holder.modules() if isinstance(module, CodesHolder))
    return Recipe(layer._packing or layer.codes.dtype, (), 256, rotate=True, quantize_grad=False)


def _adopt(models: Sequence[Module], held: set[int], recipe: Recipe) -> None:
    for library, (path, name) in _BASES.items():
        base = getattr(sys.modules.get(path), name, ())
        for model in models:
            if isinstance(model, base) and getattr(model, "hf_quantizer", None) is None:
                if any(id(module) in held for module in model.modules()):
                    import_module(f"{__name__}.{library}").adopt(model, recipe)
