"""What a load does for each mixture of experts whose two stacks are quantised in the file."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from onepass.checkpoints.files import Files
from onepass.checkpoints.layers import Layer
from onepass.models import experts
from onepass.models.experts import STACKS, ConvertedExperts
from onepass.models.names import dotted
from onepass.nn.experts import QuantExperts
from onepass.runtime.compat.modules import own_buffers, own_parameters


class Mixture:
    """Made from the headers alone. `layers` are by the names of `STACKS`."""

    def __init__(self, files: Files, name: str, module: Any, layers: Mapping[str, Layer], native: bool) -> None:
        self._files, self.name, self.module, self._layers = files, name, module, layers
        first, *_ = layers.values()
        if missing := [role for role in STACKS if role not in layers]:
            raise files.error(first.codes, f"must come with {dotted(name, missing[0])}, which is missing")
        if layers["gate_up"].inputs != layers["down"].inputs or "stored" in [each.inputs for each in layers.values()]:
            raise files.error(first.codes, f'must have the inputs of {dotted(name, "down")}, either "row" or None')
        if not isinstance(module, QuantExperts) and (reason := experts.obstacle(module) if name else "it is the model"):
            raise files.error(first.codes, f"cannot be loaded into a {type(module).__name__}, since {reason}")
        shapes = experts.shapes(module)
        self._per = {role: layers[role].checked(files, shapes[role]) for role in STACKS}
        self._layouts = None if native else experts.layouts(module)
        self.bias_keys: dict[str, str] = {}
        for role, bias in self._biases().items():
            if bias is not None:
                key = dotted(name, f"{role}.bias" if self._layouts is None else self._layouts[role].name + "_bias")
                files.check_shape(key, shapes[role][:2])
                files.check_values(key, bias, cast=True)
                self.bias_keys[role] = key

    def _biases(self) -> dict[str, Tensor | None]:
        """The model's own, whatever the order of their rows."""
        if isinstance(self.module, QuantExperts):
            return {role: getattr(self.module, role).bias for role in STACKS}
        return {
            role: getattr(self.module, each.name + "_bias", None) for role, each in experts.layouts(self.module).items()
        }

    @property
    def keys(self) -> list[str]:
        """In the file."""
        return [*self.bias_keys.values(), *(key for layer in self._layers.values() for key in layer.keys)]

    def replaced(self) -> list[str]:
        """The names of the model's tensors that it sees to."""
        if not isinstance(self.module, QuantExperts):
            return [dotted(self.name, leaf) for leaf in experts.own_names(self.module)]
        stacks = {role: getattr(self.module, role) for role in STACKS}
        return [
            dotted(self.name, role, leaf)
            for role, stack in stacks.items()
            for leaf in (*own_parameters(stack), *own_buffers(stack))
        ]

    def read(self, model: Module, place: Callable[[Tensor], torch.device]) -> Callable[[], Any]:
        """The change to make, which cannot fail."""
        module, files, converted = self.module, self._files, isinstance(self.module, QuantExperts)
        like = module.down.codes if converted else module.down_proj
        dtype, device = module.down._dtype if converted else like.dtype, place(like)
        dtype = (like.is_meta and self._layers["down"].dtype) or dtype
        weights = {role: self._layers[role].read(files, self._per[role], dtype, device).weight for role in STACKS}
        biases, inputs = self._biases(), self._layers["down"].inputs
        for role, old in biases.items():
            if old is not None:
                bias = files.read(self.bias_keys[role], device).to(dtype if old.is_meta else old.dtype)
                biases[role] = Parameter(self._layouts[role].rows(bias) if self._layouts else bias, old.requires_grad)
        try:
            if not converted:
                return partial(model.set_submodule, self.name, ConvertedExperts.around(module, weights, biases, inputs))
            QuantExperts._check_stacks(weights["gate_up"], weights["down"], inputs)
        except ValueError as error:
            raise files.error(self._layers["down"].codes, f"cannot be loaded: {error}") from None
        return partial(module._hold, weights["gate_up"], weights["down"], biases["gate_up"], biases["down"], inputs)


def mixtures_in(files: Files, modules: Mapping[str, Module], layers: dict[str, Layer], native: bool) -> list[Mixture]:
    """Their stacks are taken out of `layers`."""
    found = []
    for name, module in modules.items():
        if isinstance(module, QuantExperts) or experts.is_experts(module):
            own = {role: layers.pop(dotted(name, role)) for role in STACKS if dotted(name, role) in layers}
            found += [Mixture(files, name, module, own, native)] if own else []
    return found
