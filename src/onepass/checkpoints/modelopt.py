"""ModelOpt's files, whose settings name one algorithm for the model or one for each layer."""

from typing import Any

from torch.nn import Module

from onepass.checkpoints import experts, packed
from onepass.checkpoints.compressed import setting
from onepass.checkpoints.files import Files, json_object
from onepass.checkpoints.layers import Layer, undescribed
from onepass.checkpoints.packed import Part
from onepass.models.names import dotted
from onepass.quant.constants import SQUARE
from onepass.quant.formats import MXFP4, MXFP8, NVFP4, Format

_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_PACKED = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
    "MXFP8": MXFP8,
}
_MIXED = "MIXED_PRECISION"


def _algorithm(where: str, settings: dict[str, Any], *others: str) -> str:
    if (algorithm := settings.get("quant_algo")) not in (allowed := (*_FP8, *_PACKED, *others)):
        raise ValueError(f"{where} must have quant_algo {' or '.join(map(repr, allowed))}, got {algorithm!r}")
    return str(algorithm)


def _settings_of(name: str, where: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """And where they are. An expert's are under the name of the module that holds it."""
    if config["quant_algo"] != _MIXED:
        return where, config
    listed, owner = json_object(where := f"{where}: quantized_layers", config.get("quantized_layers")), name
    while owner and owner not in listed:
        owner = owner.rpartition(".")[0]
    if owner not in listed:
        raise ValueError(f"{where} must list {name}, which is quantised")
    return f"{where}: {owner}", json_object(f"{where}: {owner}", listed[owner])


def _group_size(where: str, settings: dict[str, Any], format: Format) -> int:
    return setting(where, settings, "group_size", format.group, *[32] * (format is NVFP4))


def _in_blocks(files: Files, name: str) -> Layer:
    weight = dotted(name, "weight")
    layer = Layer(weight, weight + "_scale", (SQUARE,), inputs=None)
    shape = files.shape(layer.scale)
    if not shape or (len(shape) == 4 and shape[1::2] == (1, 1)):  # one block; or as the blocks lie in the matrix
        files.keys[layer.scale] = files.keys[layer.scale]._replace(shape=shape[::2] or (1, 1))
    return layer


def _layer(files: Files, original: Files, name: str, where: str, settings: dict[str, Any]) -> Layer:
    algorithm = _algorithm(where, settings)
    if (format := _PACKED.get(algorithm)) is None:
        return _in_blocks(files, name) if algorithm == "FP8_PB_WO" else undescribed(files, name, False)
    outer = Part(dotted(name, "weight_scale_2"), packed.FLOAT_KINDS, packed.SINGLE)  # by which it multiplies
    parts, size = {"global_scale": outer} if format is NVFP4 else {}, _group_size(where, settings, format)
    return packed.floats_layer(files, original, name, format, "weight", size, **parts)


def describe(
    files: Files, where: str, config: dict[str, Any], modules: dict[str, Module], names: list[str]
) -> dict[str, Layer]:
    """`names` are those of the layers in 8 bits."""
    _algorithm(where, config, _MIXED)
    original = files.frozen()
    names = [*names, *(name for name in files.owners("weight") if files.kind(dotted(name, "weight")) == "U8")]
    layers = {name: _layer(files, original, name, *_settings_of(name, where, config)) for name in dict.fromkeys(names)}
    for name, module in experts.replaceable(modules).items():
        if dotted(name, "down_proj_weight_scale") in files.keys:
            at, settings = _settings_of(name, where, config)
            if (format := _PACKED.get(algorithm := _algorithm(at, settings))) not in (NVFP4, MXFP4):
                raise ValueError(
                    f"{at} must have NVFP4 or MXFP4 for {name}, whose experts are stacked, got {algorithm}"
                )
            layers |= experts.describe_modelopt(files, name, module, format, _group_size(at, settings, format))
    return layers
