"""Giving a file's tensors the model's own names and layouts, while quantised layers keep their codes.

The library's converter runs on meta tensors. What it did to each is replayed when that tensor is read.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.converters import converter_for, library_of
from onepass.checkpoints.experts import replaceable, stacked_layer
from onepass.checkpoints.files import Files, Stored
from onepass.checkpoints.layers import Derived, Layer
from onepass.checkpoints.recording import MISFITS, Expression, Recorder
from onepass.checkpoints.slots import modules_of
from onepass.models import experts
from onepass.models.names import dotted
from onepass.quant import Quantized, dequantize
from onepass.quant.constants import Per, group_of, scale_shape

_CPU = torch.device("cpu")


def _recorded(model: Module, files: Files, keys: list[str], own: Collection[str]) -> dict[str, Expression] | None:
    if (convert := converter_for(model, own, files.prefix)) is None:
        return None
    recorder = Recorder()
    try:
        inputs = {key: recorder.input(key, files.shape(key)) for key in keys}
        with recorder:
            converted = convert(inputs)
    except MISFITS as error:
        stranger, library = next(key for key in keys if key not in own), library_of(model)
        reason = f"{library} cannot convert the file for a {type(model).__name__} ({type(error).__name__}: {error})"
        raise files.error(stranger, f"is not one of the model's names, and {reason}") from None
    expressions = {name: recorder.expression(tensor) for name, tensor in converted.items()}
    return {name: each for name, each in expressions.items() if isinstance(each, Expression)}


class _Renaming:
    """Fills `keys` and `layers`, which read from `files` as that was."""

    def __init__(self, files: Files, layers: dict[str, Layer]) -> None:
        self._files, self._by_codes = files.frozen(), {layer.codes: layer for layer in layers.values()}
        self.keys: dict[str, Stored] = {}
        self.layers: dict[str, Layer] = {}

    def _per(self, key: str) -> Per:
        return self._by_codes[key].checked(self._files, self._files.shape(key))

    def _values(self, dtype: torch.dtype, key: str) -> Tensor:
        if key not in self._by_codes:
            return self._files.read(key)
        weight: Quantized = self._by_codes[key].read(self._files, self._per(key), dtype, _CPU).weight
        return dequantize(weight)

    def _scales_by_row(self, key: str) -> Tensor:
        per, (N, _) = self._per(key), self._files.shape(key)
        scale, rows = self._by_codes[key].read_scale(self._files, per), group_of(per).rows
        return scale.expand(N, 1) if per == "tensor" else scale.repeat_interleave(rows, 0)[:N]

    def _derived(self, expression: Expression, read: Callable[[str], Tensor], kind: str | None = None) -> Stored:
        first, *_ = expression.inputs()
        stored, shape = self._files.keys[first], tuple(expression.meta.shape)
        return stored._replace(kind=kind or stored.kind, shape=shape, read=partial(expression.evaluate, read))

    def _keeps_codes(self, name: str, expression: Expression) -> bool:
        keys = expression.inputs()
        if name.rpartition(".")[2] != "weight" or not all(key in self._by_codes for key in keys):
            return False
        layers = [self._by_codes[key] for key in keys]
        if any(isinstance(each, Derived) for each in layers):
            signatures = {each.kind(self._files) for each in layers}
            return expression.key is not None or (
                len(signatures) == 1 and None not in signatures and expression.moves_whole_rows()
            )
        kinds = {
            (self._files.kind(each.codes), each.inputs, each.rotation, group_of(self._per(each.codes)).cols)
            for each in layers
        }
        return len(kinds) == 1 and expression.moves_whole_rows()

    def _moved_rows(self, expression: Expression, dtype: torch.dtype, device: torch.device) -> Quantized:
        """Each tensor of a packed format has a row for each output."""
        parts = {key: self._by_codes[key].read(self._files, "row", dtype, _CPU).weight for key in expression.inputs()}
        first, *_ = parts.values()
        by_name = {name: {key: getattr(part, name) for key, part in parts.items()} for name in first._tensors()}
        moved = {name: expression.evaluate(tensors.__getitem__) for name, tensors in by_name.items()}
        return first._with(moved).to(device)

    def add_experts(self, name: str, module: Module, expressions: dict[str, Expression]) -> None:
        """If both its stacks keep their codes, they are taken out of `expressions`."""
        layouts = experts.layouts(module)
        keys = {role: dotted(name, layout.name) for role, layout in layouts.items()}
        if not all(key in expressions for key in keys.values()):
            return
        stacks = {
            role: stacked_layer(self._files, self._by_codes, key, expressions[key], layouts[role])
            for role, key in keys.items()
        }
        if None in stacks.values() or len({each and each.inputs for each in stacks.values()}) > 1:
            return
        for role, key in keys.items():
            expression = expressions.pop(key)
            shape = tuple(layouts[role].matrices(expression.meta).shape)
            self.keys[key] = self._derived(expression, self._files.read)._replace(shape=shape)
            self.layers[dotted(name, role)] = cast(Layer, stacks[role])

    def _add_layer(self, name: str, expression: Expression) -> None:
        (first, *others), weight = expression.inputs(), dotted(name, "weight")
        source, per, files = self._by_codes[first], self._per(first), self._files
        self.keys[weight] = codes = self._derived(expression, files.read)
        if isinstance(source, Derived):
            build = source.build if expression.key is not None else partial(self._moved_rows, expression)
            self.layers[name] = replace(source, codes=weight, build=build)
            return
        layer = self.layers[name] = replace(source, codes=weight, scale=weight + "_scale", input_scale=None)
        if not others and (expression.key is not None or per == "tensor"):
            self.keys[layer.scale] = files.keys[source.scale]
        else:  # the scales follow their rows
            per = (1, cols) if (cols := group_of(per).cols) else "row"
            scales, layer.groups = self._derived(expression, self._scales_by_row, "F32"), (per,)
            self.keys[layer.scale] = scales._replace(shape=scale_shape(codes.shape, group_of(per)))
        if source.input_scale and not others:  # layers that were joined may have had different ones
            layer.input_scale = dotted(name, "input_scale")
            self.keys[layer.input_scale] = files.keys[source.input_scale]

    def add(self, name: str, expression: Expression, dtype: torch.dtype) -> bool:
        """Whether codes had to be dequantised for it."""
        if self._keeps_codes(name, expression):
            self._add_layer(name.rpartition(".")[0], expression)
            return False
        widened = any(key in self._by_codes for key in expression.inputs())
        self.keys[name] = self._derived(expression, partial(self._values, dtype), "F32" if widened else None)
        return widened


def renamed(model: Module, files: Files, layers: dict[str, Layer], own: dict[str, torch.dtype]) -> dict[str, Layer]:
    """Rename the keys of `files` where the model's library would, and return the layers under their new names.

    `own` has the names of the tensors that the model wants, with their dtypes.
    """
    scales = {key for layer in layers.values() for key in layer.keys if key != layer.codes}
    keys = [key for key in files.keys if key not in scales]
    if all(key in own for key in keys) or all(key in files.keys for key in own):
        return layers
    if any(len(files.shape(layer.codes)) == 3 for layer in layers.values()):  # read by the model's own names
        return layers
    if (expressions := _recorded(model, files, keys, own)) is None:
        return layers
    renaming, used = _Renaming(files, layers), {key for each in expressions.values() for key in each.inputs()}
    for name, module in replaceable(modules_of(model)).items():
        renaming.add_experts(name, module, expressions)
    for name, expression in expressions.items():
        if renaming.add(name, expression, own.get(name, torch.float32)):
            files.notes[name] = f"dequantised, since {library_of(model)} rearranges it"
    for key in [key for key in keys if key not in used]:
        owner, _, leaf = key.rpartition(".")
        if owner in layers and leaf not in ("weight", "bias"):  # it may change what the codes mean
            raise files.error(key, "is unexpected beside codes")
        files.notes[key] = f"not used, since {library_of(model)} drops it"
    files.keys = renaming.keys
    return renaming.layers
