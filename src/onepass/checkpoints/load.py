"""Loading in three steps: check the headers against the model, read everything, and only then change the model."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from onepass.checkpoints import buffers, comfy, foreign, native
from onepass.checkpoints.files import Files, PathLike, brief_errors
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.slots import Slot, slots_of
from onepass.models import adapters
from onepass.models.blocks.direct_reads import read_directly
from onepass.models.convert import fuse_blocks
from onepass.models.names import dotted, unwrapped
from onepass.models.report import Report, described
from onepass.nn.linear import Adapter, QuantLinear, weight_of
from onepass.quant import dequantize
from onepass.quant.constants import Per

_REPLACED = ("weight", "codes", "scale", "input_scale")


def _several(keys: list[str]) -> str:
    return f" (as are {len(keys) - 1} more, such as {keys[-1]})" * (len(keys) > 1)


class _Load:
    def __init__(self, model: Module, files: Files, device: torch.device | None) -> None:
        self.model, self.files, self.device, self.report = model, files, device, Report()
        self.modules, self.slots = dict(model.named_modules(remove_duplicate=False)), slots_of(model)
        self.native = any(native.KEY in metadata for metadata in files.metadata)
        if self.native:
            self.layers, self.tied, self.fused = native.describe(files)
        else:
            self.layers = foreign.describe(files, self.modules, self._narrow())
            self.tied = dict(getattr(model, "all_tied_weights_keys", None) or {})
            self.fused = bool(self.layers)
        self.per: dict[str, Per] = {name: self._check_layer(name, layer) for name, layer in self.layers.items()}
        self.sources = self._check_rest()

    def _narrow(self) -> str:
        """Drop what is not this model's: the rest of a ComfyUI bundle, and what a transformers model disowns."""
        keys, prefix = self.files.keys, comfy.PREFIX
        if prefix[:-1] in self.modules or not any(key.startswith(prefix) for key in keys):
            prefix = ""
        keys = {key.removeprefix(prefix): place for key, place in keys.items() if key.startswith(prefix)}
        disowned = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        self.files.keys = {
            key: place
            for key, place in keys.items()
            if key in self.slots or _is_linear(self.modules.get(key.rpartition(".")[0]))
            or not any(re.search(pattern, key) for pattern in disowned)
        }  # fmt: skip
        return prefix

    def _why_plain(self, name: str, layer: Layer) -> str | None:
        module = self.modules[name]
        if layer.rotation and layer.inputs is None:
            return "a rotated weight cannot take 16-bit inputs"
        if isinstance(module, QuantLinear) or (self.native and name):
            return None
        if not name:
            return "the model itself cannot be swapped"
        if type(module).forward is not Linear.forward:
            return "it is not a plain linear layer"
        return read_directly(self.modules, name)

    def _check_layer(self, name: str, layer: Layer) -> Per:
        module, files = self.modules.get(name), self.files
        if module is None:
            raise files.error(layer.codes, f"is unexpected: the model has no module {name!r}")
        weight = module.codes if isinstance(module, QuantLinear) else weight_of(module)
        if not self.native and weight is not None and not isinstance(module, (Linear, QuantLinear)):
            raise files.error(layer.codes, "is for a Conv1D, and this format does not say which way round it is stored")
        if weight is None and not self.native and dotted(name, "weight") in self.slots:
            weight = self.slots[dotted(name, "weight")].tensor
        if weight is None or weight.dim() != 2:
            raise files.error(layer.codes, f"must be for a linear layer, but the model has a {type(module).__name__}")
        self.report._classes[name] = type(module).__name__
        if reason := self._why_plain(name, layer):
            if self.native or isinstance(module, QuantLinear):
                raise files.error(layer.codes, f"cannot be loaded into this model, since {reason}")
            self.report.left[name] = f"dequantised, since {reason}"
        else:
            for leaf in _REPLACED:
                self.slots.pop(dotted(name, leaf), None)
        return layer.checked(files, tuple(weight.shape))

    def _check_rest(self) -> dict[str, str]:
        """For each of the model's other tensors, the key to read it from."""
        files, sources = self.files, {}
        first = {id(slot.tensor): key for key, slot in self.slots.items() if key in files.keys}
        widened = {dotted(name, "weight") for name in self.report.left}
        for key, slot in self.slots.items():
            if isinstance(slot.module, QuantLinear) and slot.name == "codes":
                raise files.error(key, "is missing: the model has that layer in 8 bits, and the file does not")
            if slot.persistent:
                source = key if key in files.keys and not self.native else self.tied.get(key, key)
                sources[key] = source if source in files.keys else first.get(id(slot.tensor), key)
        if missing := [source for source in sources.values() if source not in files.keys]:
            raise files.error(missing[0], "is missing" + _several(missing))
        known = {*self.slots, *(key for layer in self.layers.values() for key in layer.keys)}
        if unexpected := [key for key in files.keys if key not in known]:
            raise files.error(unexpected[0], f"is unexpected{_several(unexpected)}: the model has no such tensor")
        for key, source in sources.items():
            tensor = self.slots[key].tensor
            files.check_shape(source, tuple(tensor.shape))
            if source not in widened:
                files.check_values(source, tensor, cast=not (tensor.is_meta and self.native))
        for name, module in self.modules.items():
            for attribute, value in vars(module).items():
                if isinstance(value, Tensor) and value.is_meta:
                    where = dotted(name, attribute)
                    raise ValueError(f"{where} must not be on the meta device: it is neither a parameter nor a buffer")
        return sources

    def _place(self, tensor: Tensor) -> torch.device:
        return self.device or (torch.device("cpu") if tensor.is_meta else tensor.device)

    def _value(self, key: str, slot: Slot) -> Tensor:
        old, device = slot.tensor, self._place(slot.tensor)
        if not slot.persistent:
            return (buffers.unsaved(self.model, self.files, key, slot) if old.is_meta else old).to(device)
        name, _, leaf = self.sources[key].rpartition(".")
        if name in self.report.left and leaf == "weight":
            value = dequantize(self.layers[name].read(self.files, self.per[name], old.dtype, device)[0])
        else:
            value = self.files.read(self.sources[key], device)
        value = value.to(device, value.dtype if old.is_meta and self.native else old.dtype)
        value = value if old.is_contiguous() else torch.empty_like(old, dtype=value.dtype, device=device).copy_(value)
        return Parameter(value, old.requires_grad) if isinstance(old, Parameter) else value

    def _read(self) -> list[Callable[[], Any]]:
        """The changes to make, none of which can fail. Plain tensors go first, as reading one takes room for two."""
        changes: list[Callable[[], Any]] = []
        values: dict[str, Tensor] = {}
        by_tensor: dict[int, str] = {}
        by_source: dict[tuple[str, type], str] = {}
        for key, slot in self.slots.items():
            source = self.sources.get(key, key)
            twin = by_tensor.setdefault(id(slot.tensor), key)
            if twin == key and slot.tensor.is_meta:  # some ways to build on the meta device lose the ties
                twin = by_source.setdefault((source, type(slot.tensor)), key)
            elif self.sources.get(twin, source) != source and not torch.equal(self._value(key, slot), values[twin]):
                raise self.files.error(source, f"must equal {self.sources[twin]}, since the model ties them")
            values[key] = self._value(key, slot) if twin == key else values[twin]
            changes.append(partial(setattr, slot.module, slot.name, values[key]))
        made: dict[Module, QuantLinear] = {}
        for name in self.layers:
            if name not in self.report.left:
                module = self.modules[name]
                if module not in made:
                    made[module] = self._layer(name, module, values.get(dotted(name, "bias")))
                changes.append(partial(self._swap, name, module, made[module]))
        return changes

    def _layer(self, name: str, module: Any, bias: Tensor | None) -> QuantLinear:
        old, layer = module.weight, self.layers[name]
        like = module.codes if isinstance(module, QuantLinear) else old
        dtype = layer.dtype if like.is_meta and layer.dtype else old.dtype
        weight, inputs = layer.read(self.files, self.per[name], dtype, self._place(like))
        new = QuantLinear.from_quantized(weight, bias, inputs=inputs).train(module.training)
        self.report.swapped[name] = described(new)
        return new

    def _swap(self, name: str, module: Any, new: QuantLinear) -> None:
        held = adapters.held_by(module)
        if isinstance(module, QuantLinear):  # it stays the same object, which blocks may refer to
            module._hold(new.weight, new.bias, new.inputs if new.input_scale is None else new.input_scale)
            module.adapters, module._joint = held, None
            return
        if held:
            module._adapters_hook.remove()
        new.adapters = held
        vars(new).update({key: vars(module)[key] for key in vars(Module()) if "hook" in key})
        self.model.set_submodule(name, new)

    def finish(self) -> tuple[Report, bool]:
        for change in self._read():
            change()
        for module in self.modules.values():
            if isinstance(module, Adapter) and self.device:
                module.to(self.device)
        return self.report, self.fused


def _is_linear(module: Module | None) -> bool:
    return isinstance(module, (Linear, QuantLinear))


def load_quantized(model: Module, path: PathLike, *, device: torch.device | str | int | None = None) -> Report:
    """Fill `model` from a safetensors file, an index of shards or a folder, swapping in the file's 8-bit layers.

    Tensors go to `device`; by default each stays where it is, and those on the meta device go to the CPU. An error
    leaves the model as it was.
    """
    model, place = unwrapped(model), None if device is None else torch.device(device)
    if place is not None and place.type == "meta":
        raise ValueError("device must be one that holds values, such as 'cpu' or 'cuda', got meta")
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), brief_errors():
        report, fuse = _Load(model, Files(path), place).finish()  # which lets go of the model's old tensors
    if fuse:
        report._update(fuse_blocks(model))
    return report
