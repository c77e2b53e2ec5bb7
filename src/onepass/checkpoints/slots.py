"""Where a model keeps its tensors."""

from collections import defaultdict
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from onepass.models.names import dotted
from onepass.nn.linear import Adapter
from onepass.runtime.compat.modules import own_buffers, own_parameters, plain_name, unsaved_buffers


class Slot(NamedTuple):
    module: Module
    name: str
    tensor: Tensor
    persistent: bool


def modules_of(model: Module) -> dict[str, Module]:
    """Every module under each of its names, as if none were wrapped by `torch.compile`."""
    # A wrapper comes before the module within it, which then takes its name.
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def slots_of(model: Module) -> dict[str, Slot]:
    """Every parameter and buffer but the adapters', under each of its names."""
    found = {}
    for path, module in modules_of(model).items():
        if type(module).get_extra_state is not Module.get_extra_state:
            raise ValueError(f"{path or 'model'} must keep its state in parameters and buffers, got get_extra_state")
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and not isinstance(module, Adapter):
                found[dotted(path, name)] = Slot(module, name, tensor, name not in unsaved_buffers(module))
    return found


class Distinct(NamedTuple):
    tensors: dict[str, Tensor]  # with no overlaps, as safetensors takes them
    tied: dict[str, str]  # each other name, with the name of the same tensor


def once_each(tensors: dict[str, Tensor]) -> Distinct:
    kept, tied = {}, {}
    first: dict[int, str] = {}
    spans: dict[int, list[range]] = defaultdict(list)
    for key, tensor in tensors.items():
        if first.setdefault(id(tensor), key) != key:
            tied[key] = first[id(tensor)]
            continue
        tensor = tensor.detach().contiguous()
        span = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        taken = spans[tensor.untyped_storage().data_ptr()]
        kept[key] = tensor.clone() if any(span.start in other or other.start in span for other in taken) else tensor
        taken.append(span)
    return Distinct(kept, tied)
