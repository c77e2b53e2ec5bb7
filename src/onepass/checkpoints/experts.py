"""Experts from other libraries' files: a tensor for each expert, stacked as it is read, or whole stacks."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.files import Files
from onepass.checkpoints.layers import Derived, Layer
from onepass.checkpoints.packed import FLOAT_KINDS, POWER_KINDS, SCALE_KINDS, SINGLE, Part, packed_layer
from onepass.checkpoints.recording import MISFITS, Expression
from onepass.models import experts
from onepass.models.names import dotted
from onepass.quant import Quantized
from onepass.quant.formats import MXFP4, NVFP4, Format
from onepass.quant.stacks import stacked, with_whole_blocks
from onepass.runtime.layout import cdiv

_CPU = torch.device("cpu")


def replaceable(modules: Mapping[str, Module]) -> dict[str, Module]:
    """Those of transformers' experts interface, converted or not."""
    return {
        name: module
        for name, module in modules.items()
        if name
        and (
            isinstance(module, experts.ConvertedExperts)
            or (experts.is_experts(module) and not experts.obstacle(module))
        )
    }


def _joined_groups(layout: experts.Layout, stored: Tensor) -> Tensor:
    return layout.rows(stored.flatten(2))


def describe_mxfp4(files: Files, modules: Mapping[str, Module]) -> dict[str, Layer]:
    """Each group of 32 is a dimension of its own there, and the matrices are (outputs, inputs) in any layout."""
    original = files.frozen()
    layers: dict[str, Layer] = {}
    for name, module in replaceable(modules).items():
        layouts = experts.layouts(module)
        if not any(dotted(name, each.name + "_blocks") in files.keys for each in layouts.values()):
            continue
        for role, (E, N, K) in experts.shapes(module).items():
            layout, groups = layouts[role], (E, N, K // MXFP4.group)
            key = dotted(name, layout.name)
            codes = Part(key + "_blocks", ("U8",), ((*groups, MXFP4.group // 2),), partial(_joined_groups, layout))
            scale = Part(key + "_scales", POWER_KINDS, (groups,), layout.rows)
            layers[dotted(name, role)] = packed_layer(
                files, original, key, MXFP4, (E, N, K), MXFP4.group, codes=codes, scale=scale
            )
    return layers


def _rows_first(layout: experts.Layout, stored: Tensor) -> Tensor:
    return layout.rows(layout.matrices(stored))


def describe_modelopt(files: Files, name: str, module: Module, format: Format, size: int) -> dict[str, Layer]:
    """Its codes and scales lie as the module's floats do. A stack has one global scale."""
    original = files.frozen()
    layers: dict[str, Layer] = {}
    for role, (E, N, K) in experts.shapes(module).items():
        layout = experts.layouts(module)[role]
        key, parts = dotted(name, layout.name), {}
        for part, suffix, kinds, width in (
            ("codes", "", ("U8",), K // format.packing),
            ("scale", "_weight_scale", SCALE_KINDS[format.name], cdiv(K, size)),
        ):
            shape = (E, width, N) if layout.transposed else (E, N, width)
            parts[part] = Part(key + suffix, kinds, (shape,), partial(_rows_first, layout))
        if format is NVFP4:
            parts["global_scale"] = Part(key + "_weight_scale_2", FLOAT_KINDS, SINGLE)
        files.keys.pop(key + "_input_scale", None)  # inputs stay in 16 bits
        layers[dotted(name, role)] = packed_layer(files, original, key, format, (E, N, K), size, None, **parts)
    return layers


def _parts(files: Files, expression: Expression, layout: experts.Layout) -> list[list[str]] | None:
    """For each expert, the matrices that lie one below the other in it; or None, if the stack is not made so.

    The library's steps are replayed on stand-ins of two columns, which hold the number of each row.
    """
    numbered: dict[str, Tensor] = {}
    by_first_row: dict[int, str] = {}
    count = 0
    for key in expression.inputs():
        rows = files.shape(key)[0]
        numbered[key], by_first_row[2 * count] = torch.arange(2 * count, 2 * (count + rows)).view(rows, 2), key
        count += rows
    try:
        numbers = layout.rows(layout.matrices(expression.evaluate(numbered.__getitem__)))
    except MISFITS:
        return None
    found: list[list[str]] = []
    for matrix in numbers if numbers.dim() == 3 else ():
        found.append([])
        while len(matrix):
            first = by_first_row.get(int(matrix[0, 0]))
            if first is None or not torch.equal(matrix[: len(numbered[first])], numbered[first]):
                return None
            found[-1].append(first)
            matrix = matrix[len(numbered[first]) :]
    return found or None


def _stack(
    read: Callable[[str, torch.dtype], Quantized], parts: list[list[str]], dtype: torch.dtype, device: torch.device
) -> Quantized:
    def expert(keys: list[str]) -> Quantized:
        matrices = [read(key, dtype) for key in keys]
        return Quantized.cat([with_whole_blocks(each, each.shape[0]) for each in matrices])

    return stacked(len(parts), map(expert, parts), device)


def stacked_layer(
    files: Files, by_codes: Mapping[str, Layer], key: str, expression: Expression, layout: experts.Layout
) -> Layer | None:
    """None unless `expression` only stacks whole layers of one kind. `files` has those."""
    keys = expression.inputs()
    if not all(each in by_codes and len(files.shape(each)) == 2 for each in keys):
        return None
    kinds = {by_codes[each].kind(files) for each in keys}
    if len(kinds) > 1 or None in kinds or (parts := _parts(files, expression, layout)) is None:
        return None
    if len({files.shape(each) for each in keys}) > 1:
        return None
    source = by_codes[keys[0]]
    if source.rotation and source.inputs is None:
        return None

    def read(each: str, dtype: torch.dtype) -> Quantized:
        layer = by_codes[each]
        return layer.read(files, layer.checked(files, files.shape(each)), dtype, _CPU).weight

    return Derived(key, "", inputs=source.inputs and "row", build=partial(_stack, read, parts))
