"""One `from_pretrained`, in either library: converting weights as they arrive, or making room for stored codes."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.blocks.choice import KEPT_IN_FLOAT32, TIED
from onepass.models.convert import convert, fuse_blocks
from onepass.models.libraries import mapped, place
from onepass.models.libraries.stored import Stored
from onepass.models.recipe import Recipe, Target
from onepass.models.report import Report
from onepass.nn.linear import QuantLinear, is_linear
from onepass.quant import quantize


class Loading:
    """`model` is on the meta device. It is not kept, since the model keeps its quantizer."""

    def __init__(self, model: nn.Module, recipe: Recipe, stored: Mapping[str, Stored], tied: Collection[str]) -> None:
        self._recipe, self._rotations = recipe, {}
        self._targets: dict[str, Target] = {}  # by the key of the weight
        self._left: dict[str, str] = {}
        self._narrow = any(parameter.dtype == torch.float16 for parameter in model.parameters())
        modules = dict(model.named_modules(remove_duplicate=False))
        made: dict[nn.Module, QuantLinear] = {}
        for name, layer in stored.items():
            if is_linear(linear := modules.get(name)) and linear is not None:
                place(model, [name], made.setdefault(linear, layer.empty_layer(linear)))
                self._rotations[name] = layer.rotation
        if not stored:
            chosen, self._left = recipe.targets(model)
            for target in chosen:
                if any(f"{name}.weight" in tied for name in target.names):  # which is done after loading
                    self._left[target.names[0]] = TIED
                else:
                    self._targets |= {f"{name}.weight": target for name in target.names}

    def converts(self, key: str) -> bool:
        return key in self._targets

    def convert(self, model: nn.Module, key: str, weight: Tensor) -> QuantLinear | None:
        """Put an 8-bit layer in the place of the one whose `weight` this is; or give None, if it should stay."""
        names, rotation = self._targets[key]
        linear: Any = model.get_submodule(names[0])
        if isinstance(linear, QuantLinear):  # under another of its names
            return linear
        if weight.shape != linear.weight.shape:
            raise ValueError(f"{key} must have shape {tuple(linear.weight.shape)}, got {tuple(weight.shape)}")
        if self._narrow and weight.dtype == torch.float32:
            self._left[names[0]] = KEPT_IN_FLOAT32
            return None
        conv1d = not isinstance(linear, nn.Linear)
        codes = quantize(weight.detach().T if conv1d else weight.detach(), self._recipe.dtype, rotation=rotation)
        mapped.release(weight)
        layer = QuantLinear.from_quantized(codes)
        layer.bias, layer._was_conv1d = linear.bias, conv1d  # which may not have been loaded yet
        place(model, names, layer)
        return layer.train(linear.training)

    def finish(self, model: nn.Module) -> Report:
        for name, rotation in self._rotations.items():
            layer: Any = model.get_submodule(name)
            layer.rotation, layer._dtype = rotation, layer._dtype if layer.bias is None else layer.bias.dtype
        # What a loader sent straight to disk, or made anew as the checkpoint lacked it.
        rest = {target.names[0]: target for target in self._targets.values() if target.names[0] not in self._left}
        convert(model, self._recipe, [each for name, each in rest.items() if is_linear(model.get_submodule(name))])
        report = fuse_blocks(model, self._recipe)
        report.left = self._left | report.left
        return report
