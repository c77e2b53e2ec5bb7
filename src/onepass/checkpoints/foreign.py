"""Telling other libraries' formats apart. In all of them, codes sit in `weight` and a value is code times scale."""

from torch.nn import Module

from onepass.checkpoints import comfy, compressed
from onepass.checkpoints.files import Files, json_object, read_json
from onepass.checkpoints.layers import CODE_KINDS, Layer
from onepass.models.names import dotted
from onepass.quant.constants import SQUARE, Per


def describe(files: Files, modules: dict[str, Module], prefix: str) -> dict[str, Layer]:
    layers = comfy.describe(files, prefix)
    rest = {
        name: module
        for name, module in modules.items()
        if name not in layers and (key := dotted(name, "weight")) in files.keys and len(files.shape(key)) == 2
        if files.kind(key) in CODE_KINDS
    }
    path = files.path.parent / "config.json"
    where, config = f"{path}: quantization_config", None
    if not layers and path.exists():
        config = read_json(path).get("quantization_config")
    method = None if config is None else json_object(where, config).get("quant_method", "")
    if config and method == "compressed-tensors":
        layers = compressed.describe(files, where, config, rest)
    elif method in (None, "fp8"):
        block = (config or {}).get("weight_block_size")
        if block not in (None, list(SQUARE)):
            raise ValueError(f"{where} must have weight_block_size [128, 128] or None, got {block!r}")
        layers |= {name: _undescribed(files, name, bool(block)) for name in rest}
    else:
        raise ValueError(f"{where} must have quant_method 'compressed-tensors' or 'fp8', got {method!r}")
    for key in [dotted(name, part + "_zero_point") for name in layers for part in ("weight", "input")]:
        if key in files.keys:
            if files.kind(key) == "C64":
                raise files.error(key, "must be real, got C64")
            if (points := files.read(key).float()).any():
                raise files.error(key, f"must be 0, as codes are symmetric here, got {points[points != 0][0].item():g}")
            del files.keys[key]
    return layers


def _undescribed(files: Files, name: str, blocks: bool) -> Layer:
    weight = dotted(name, "weight")
    inputs = (key for leaf in ("input_scale", "activation_scale") if (key := dotted(name, leaf)) in files.keys)
    groups: tuple[Per, ...]
    if blocks or weight + "_scale_inv" in files.keys:  # which multiplies, despite its name
        scale, groups = weight + "_scale_inv", (SQUARE,) if blocks else ("tensor", "row", SQUARE)
    elif weight + "_scale" not in files.keys:
        raise files.error(
            weight, f"has 8 bits, but {weight}_scale, {weight}_scale_inv or {name}.scale_weight is missing"
        )
    else:
        scale, groups = weight + "_scale", ("tensor", "row")
        if files.kind(weight) == "I8" and files.shape(scale) in (files.shape(weight)[:1], (files.shape(weight)[0], 1)):
            raise files.error(
                weight, "is INT8 by rows, and needs a comfy_quant or a config.json to say if it is rotated"
            )
    return Layer(weight, scale, groups, input_scale=next(inputs, None))
