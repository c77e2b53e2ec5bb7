"""Loading in three steps: check the headers against the model, read everything, and only then change the model."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from onepass.checkpoints import buffers, foreign, hub, native
from onepass.checkpoints.files import Files, PathLike, brief_errors
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.mixtures import mixtures_in
from onepass.checkpoints.recording import only_multiplies
from onepass.checkpoints.renaming import renamed
from onepass.checkpoints.slots import Slot, modules_of, slots_of
from onepass.models import adapters, experts
from onepass.models.blocks.direct_reads import read_directly
from onepass.models.convert import fuse_blocks
from onepass.models.names import dotted, unwrapped
from onepass.models.report import Report, described
from onepass.nn.experts import ExpertWeights
from onepass.nn.holder import CodesHolder
from onepass.nn.linear import Adapter, QuantLinear, weight_of
from onepass.quant import dequantize
from onepass.quant.constants import Per
from onepass.quant.quantized import OPTIONAL

_REPLACED = ("weight", "codes", "scale", "input_scale", *OPTIONAL)


def _several(keys: list[str]) -> str:
    return f" (as are {len(keys) - 1} more, such as {keys[-1]})" * (len(keys) > 1)


class _Load:
    def __init__(self, model: Module, files: Files, device: torch.device | None) -> None:
        self.model, self.files, self.device, self.report = model, files, device, Report()
        self.modules, self.slots = modules_of(model), slots_of(model)
        self.twin = cache(partial(buffers.skeleton, model))
        ties = dict(getattr(model, "all_tied_weights_keys", None) or {})
        ours = any(native.KEY in metadata for metadata in files.metadata)
        self.native = ours or native.is_from_save_pretrained(files)
        if self.native:
            contents = native.describe(files) if ours else native.describe_pretrained(files, ties)
            self.layers, self.tied, self.fused = contents
        else:
            self.layers = renamed(model, files, foreign.describe(files, self.modules), self._wanted())
            self._drop_disowned()
            self.tied = ties
            self.fused = bool(self.layers)
        self.mixtures = mixtures_in(files, self.modules, self.layers, self.native)
        for key in (key for mixture in self.mixtures for key in mixture.replaced()):
            self.slots.pop(key, None)
        self.per: dict[str, Per] = {name: self._check_layer(name, layer) for name, layer in self.layers.items()}
        self.sources = self._check_rest()

    def _wanted(self) -> dict[str, torch.dtype]:
        """The names of the tensors that the model would save if nothing were quantised, with their dtypes."""
        wanted: dict[str, torch.dtype] = {}
        for name, module in self.modules.items():
            if isinstance(module, experts.ConvertedExperts):
                wanted |= {dotted(name, leaf): module.down._dtype for leaf in experts.own_names(module)}
        for key, slot in self.slots.items():
            if isinstance(slot.module, QuantLinear) and slot.name == "codes":
                wanted[key.removesuffix("codes") + "weight"] = slot.module.weight.dtype
            elif (
                slot.persistent
                and not isinstance(slot.module, ExpertWeights)
                and not (isinstance(slot.module, QuantLinear) and slot.name != "bias")
            ):
                wanted[key] = slot.tensor.dtype
        return wanted

    def _drop_disowned(self) -> None:
        """Drop what the model's library would pass over."""
        patterns = [*(getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        for key in list(self.files.keys):
            owner = key.rpartition(".")[0]
            ours = key in self.slots or isinstance(self.modules.get(owner), Linear)
            if not ours and any(re.search(pattern, key) for pattern in patterns):
                del self.files.keys[key]
                self.layers.pop(owner, None)

    def _why_plain(self, name: str, layer: Layer) -> str | None:
        module = self.modules[name]
        if layer.rotation and layer.inputs is None:
            return "a rotated weight cannot take 16-bit inputs"
        if isinstance(module, QuantLinear) or (self.native and name):
            return None
        if not name:
            return "the model itself cannot be swapped"
        if not (isinstance(module, Linear) and only_multiplies(module)):
            return "it is not a plain linear layer"
        return read_directly(self.modules, name)

    def _check_layer(self, name: str, layer: Layer) -> Per:
        module, files = self.modules.get(name), self.files
        if module is None:
            raise files.error(layer.codes, f"is unexpected: the model has no module {name!r}")
        weight = module.weight if isinstance(module, QuantLinear) else weight_of(module)
        if not self.native and weight is not None and not isinstance(module, Linear):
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
            if isinstance(slot.module, CodesHolder) and slot.name == "codes":
                raise files.error(key, "is missing: the model has that layer in 8 bits, and the file does not")
            if slot.persistent:
                source = key if key in files.keys and not self.native else self.tied.get(key, key)
                sources[key] = source if source in files.keys else first.get(id(slot.tensor), key)
        if missing := [source for source in sources.values() if source not in files.keys]:
            raise files.error(missing[0], "is missing" + _several(missing))
        known = {*self.slots, *(key for layer in self.layers.values() for key in layer.keys)}
        known |= {key for mixture in self.mixtures for key in mixture.keys}
        if unexpected := [key for key in files.keys if key not in known]:
            raise files.error(unexpected[0], f"is unexpected{_several(unexpected)}: the model has no such tensor")
        for key, source in sources.items():
            tensor = self.slots[key].tensor
            files.check_shape(source, tuple(tensor.shape))
            if source not in widened:
                files.check_values(source, tensor, cast=not (tensor.is_meta and self.native))
        return sources

    def _attributes(self) -> list[Callable[[], Any]]:
        """Fill the meta tensors that are neither parameters nor buffers, and so are in no file."""
        changes: list[Callable[[], Any]] = []
        for name, module in self.modules.items():
            for attribute, value in vars(module).items():
                if isinstance(value, Tensor) and value.is_meta:
                    key = dotted(name, attribute)
                    if (made := buffers.rebuilt(self.model, key, value, self.twin)) is None:
                        problem = "must not be on the meta device, as it is neither a parameter nor a buffer"
                        raise ValueError(f"{key} {problem}: {buffers.ADVICE}")
                    changes.append(partial(setattr, module, attribute, made))
        return changes

    def _untie(self, key: str, twin: str) -> Callable[[], Any]:
        """transformers goes by the file where a configuration says tied and the tensors differ, as Flan-T5's do."""
        declared = getattr(self.model, "all_tied_weights_keys", None) or {}
        if (alias := key if key in declared else twin) not in declared:
            raise self.files.error(self.sources[key], f"must equal {self.sources[twin]}, since the model ties them")
        return partial(declared.pop, alias, None)

    def _place(self, tensor: Tensor) -> torch.device:
        return self.device or (torch.device("cpu") if tensor.is_meta else tensor.device)

    def _value(self, key: str, slot: Slot) -> Tensor:
        old, device = slot.tensor, self._place(slot.tensor)
        if not slot.persistent:
            return (buffers.unsaved(self.model, self.files, key, slot, self.twin) if old.is_meta else old).to(device)
        name, _, leaf = self.sources[key].rpartition(".")
        if name in self.report.left and leaf == "weight":
            value = dequantize(self.layers[name].read(self.files, self.per[name], old.dtype, device).weight)
        else:
            value = self.files.read(self.sources[key], device)
        value = value.to(device, value.dtype if old.is_meta and self.native else old.dtype)
        value = value if old.is_contiguous() else torch.empty_like(old, dtype=value.dtype, device=device).copy_(value)
        return Parameter(value, old.requires_grad) if isinstance(old, Parameter) else value

    def _read(self) -> list[Callable[[], Any]]:
        """The changes to make, none of which can fail. Plain tensors go first, as reading one takes room for two."""
        changes = self._attributes()
        values: dict[str, Tensor] = {}
        by_tensor: dict[int, str] = {}
        by_source: dict[tuple[str, type], str] = {}
        for key, slot in self.slots.items():
            source = self.sources.get(key, key)
            twin = by_tensor.setdefault(id(slot.tensor), key)
            if twin == key and slot.tensor.is_meta:  # some ways to build on the meta device lose the ties
                twin = by_source.setdefault((source, type(slot.tensor)), key)
            elif self.sources.get(twin, source) != source and not torch.equal(self._value(key, slot), values[twin]):
                changes.append(self._untie(key, twin))
                twin = by_source.setdefault((source, type(slot.tensor)), key)
            values[key] = self._value(key, slot) if twin == key else values[twin]
            changes.append(partial(setattr, slot.module, slot.name, values[key]))
        made: dict[Module, QuantLinear] = {}
        for name in self.layers:
            if name not in self.report.left:
                module = self.modules[name]
                if module not in made:
                    made[module] = self._layer(name, module, values.get(dotted(name, "bias")))
                changes.append(partial(self._swap, name, module, made[module]))
        changes += [mixture.read(self.model, self._place) for mixture in self.mixtures]
        if damaged := list(self.files.damaged):
            raise self.files.error(
                damaged[0], f"is damaged{_several(damaged)}: its checksum differs; fetch the file again"
            )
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
            module._hold(new._quantized(), new.bias, new.inputs if new.input_scale is None else new.input_scale)
            module.adapters = held
            return
        if held:
            module._adapters_hook.remove()
        new.adapters, new._was_conv1d = held, not isinstance(module, Linear)
        vars(new).update({key: vars(module)[key] for key in vars(Module()) if "hook" in key})
        self.model.set_submodule(name, new)

    def finish(self) -> tuple[Report, bool]:
        for change in self._read():
            change()
        for module in self.modules.values():
            if isinstance(module, Adapter) and self.device:
                module.to(self.device)
        for name in (mixture.name for mixture in self.mixtures):
            layer: Any = self.model.get_submodule(name)
            self.report.swapped[name], self.report._classes[name] = described(layer), type(layer).__name__
        self.report.left |= self.files.notes
        self.report._classes |= dict.fromkeys(self.files.notes, "tensor")
        return self.report, self.fused


def quantized_in(model: Module, path: PathLike) -> list[Module]:
    """The modules whose weights the files have as codes, from their headers."""
    with torch.device("cpu"), brief_errors():
        load = _Load(model, Files(path), None)
    widened = [key.removesuffix(".weight") for key in load.files.notes if key in load.slots and key.endswith(".weight")]
    return [*(load.modules[name] for name in (*load.layers, *widened)), *(mixture.module for mixture in load.mixtures)]


def load_quantized(
    model: Module, path: PathLike, *, device: torch.device | str | int | None = None, revision: str | None = None
) -> Report:
    """Fill `model` from a safetensors file, an index of shards or a folder, swapping in the file's quantised layers.

    `path` may also be a name on the Hugging Face Hub, "owner/name", with a folder or a file of it after a slash.
    Tensors go to `device`; by default each stays where it is, and those on the meta device go to the CPU. An error
    leaves the model as it was.
    """
    model, place = unwrapped(model), None if device is None else torch.device(device)
    if place is not None and place.type == "meta":
        raise ValueError("device must be one that holds values, such as 'cpu' or 'cuda', got meta")
    path = hub.located(path, revision)
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), brief_errors():
        report, fuse = _Load(model, Files(path), place).finish()  # which lets go of the model's old tensors
    if fuse:
        report._update(fuse_blocks(model))
    return report
