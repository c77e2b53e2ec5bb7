"""Where a model keeps its tensors."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from onepass.models.names import dotted
from onepass.nn.linear import Adapter


class Slot(NamedTuple):
    module: Module
    name: str
    tensor: Tensor
    persistent: bool


def slots_of(model: Module) -> dict[str, Slot]:
    """Every parameter and buffer but the adapters', under each of its names."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if type(module).get_extra_state is not Module.get_extra_state:
            raise ValueError(f"{path or 'model'} must keep its state in parameters and buffers, got get_extra_state")
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and not isinstance(module, Adapter):
                found[dotted(path, name)] = Slot(module, name, tensor, name not in module._non_persistent_buffers_set)
    return found
