"""What transformers, diffusers, PEFT and accelerate need to know of 8-bit layers. Each is imported once in use."""

import sys
from importlib import import_module

from torch.nn import Module

from onepass.models.libraries import peft
from onepass.models.recipe import Recipe
from onepass.nn.linear import QuantLinear

# Where each library's base class of models is, once that library has made one.
_BASES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}

peft.watch()


def make_savable(model: Module, recipe: Recipe | None) -> None:
    """Give a quantizer to each library's model within `model` that has 8-bit layers, for its `save_pretrained`."""
    for library, (path, name) in _BASES.items():
        base = getattr(sys.modules.get(path), name, ())
        for module in model.modules():
            if isinstance(module, base) and getattr(module, "hf_quantizer", None) is None:
                if layer := next((inner for inner in module.modules() if isinstance(inner, QuantLinear)), None):
                    usual = recipe or Recipe(layer.codes.dtype, (), 256, rotate=True, quantize_grad=False)
                    import_module(f"{__name__}.{library}").adopt(module, usual)
