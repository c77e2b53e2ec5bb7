"""One `from_pretrained`, in either library: converting weights as they arrive, or making room for stored codes."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onepass.models import experts, offloading
from onepass.models.blocks.choice import KEPT_IN_FLOAT32, TIED
from onepass.models.convert import convert, converted_experts, fuse_blocks
from onepass.models.libraries import mapped, place
from onepass.models.libraries.stored import Stored, empty_experts
from onepass.models.names import dotted
from onepass.models.recipe import Recipe, Target
from onepass.models.report import Report
from onepass.nn.linear import QuantLinear, is_linear
from onepass.quant import Quantized


class Loading:
    """`model` is on the meta device. It is not kept, since the model keeps its quantizer."""

    def __init__(self, model: nn.Module, recipe: Recipe, stored: Mapping[str, Stored], tied: Collection[str]) -> None:
        self._recipe, self._rotations = recipe, {}
        self._targets: dict[str, Target] = {}  # by the key of the weight
        self._left: dict[str, str] = {}
        self._narrow = any(parameter.dtype == torch.float16 for parameter in model.parameters())
        self._stacks: dict[str, dict[str, Quantized]] = {}  # of experts, until all their tensors have arrived
        modules = dict(model.named_modules(remove_duplicate=False))
        made: dict[nn.Module, QuantLinear] = {}
        for name, layer in stored.items():
            if is_linear(linear := modules.get(name)) and linear is not None:
                place(model, [name], made.setdefault(linear, layer.empty_layer(linear)))
                self._rotations[name] = layer.rotation
        for name, module in modules.items():
            if experts.is_experts(module) and any(dotted(name, role) in stored for role in experts.STACKS):
                if missing := [dotted(name, role) for role in experts.STACKS if dotted(name, role) not in stored]:
                    raise ValueError(
                        f"{missing[0]}.codes is missing from the checkpoint, which has those experts quantised"
                    )
                stacks = {role: stored[dotted(name, role)] for role in experts.STACKS}
                place(model, [name], empty_experts(module, stacks))
                self._rotations |= {dotted(name, role): stack.rotation for role, stack in stacks.items()}
        if not stored:
            chosen, self._left = recipe.targets(model)
            for target in chosen:
                module = modules[target.names[0]]
                leaves = (
                    [each.name for each in experts.layouts(module).values()]
                    if experts.is_experts(module)
                    else ["weight"]
                )
                keys = [dotted(name, leaf) for name in target.names for leaf in leaves]
                if any(key in tied for key in keys):  # which is done after loading
                    self._left[target.names[0]] = TIED
                else:
                    self._targets |= dict.fromkeys(keys, target)

    def converts(self, key: str) -> bool:
        return key in self._targets

    def is_stack(self, key: str) -> bool:
        return key in self._targets and not key.endswith(".weight")

    def convert_stack(self, model: nn.Module, key: str, weight: Tensor) -> Tensor:
        """Quantise one of the experts' two stacks. Gives what the module holds in its place until `finish`."""
        name, leaf = self._targets[key].names[0], key.rpartition(".")[2]
        module = model.get_submodule(name)
        ((role, layout),) = [(role, each) for role, each in experts.layouts(module).items() if each.name == leaf]
        if role not in self._stacks.setdefault(name, {}):
            if weight.shape != (wanted := getattr(module, leaf).shape):
                raise ValueError(f"{key} must have shape {tuple(wanted)}, got {tuple(weight.shape)}")
            self._stacks[name][role] = self._recipe.stack(weight, layout)
            setattr(module, leaf, nn.Parameter(weight.new_empty(0, device="meta")))
            mapped.release(weight)
        return weight.new_empty(0)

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
        codes = self._recipe.matrix(weight.T if conv1d else weight, rotation)
        mapped.release(weight)
        layer = QuantLinear.from_quantized(codes, inputs=self._recipe.inputs)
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
        for name, target in rest.items():
            if experts.is_experts(module := model.get_submodule(name)):
                make = partial(converted_experts, self._recipe, self._stacks.pop(name, {}))
                place(model, target.names, offloading.converted(module, make))
        report = fuse_blocks(model, self._recipe)
        report.left = self._left | report.left | self._left
        return report
