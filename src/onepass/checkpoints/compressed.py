"""compressed-tensors' schemes, which config.json assigns to layers by name, pattern or class."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints import packed
from onepass.checkpoints.files import Files, json_object
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.packed import Part
from onepass.checkpoints.patterns import Patterns
from onepass.models.names import dotted
from onepass.nn.linear import QuantLinear
from onepass.quant.constants import Per
from onepass.quant.formats import INT4, MXFP4, MXFP8, NVFP4
from onepass.runtime.layout import cdiv

_FLOATS = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4, "mxfp8-quantized": MXFP8}
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", *_FLOATS)
_KINDS = {"float": ("F8_E4M3", "F8_E5M2"), "int": ("I8",)}


def setting(where: str, settings: dict[str, Any], key: str, *allowed: Any) -> Any:
    """The first of `allowed` is also the default."""
    value = settings.get(key) if settings.get(key) not in (None, {}) else allowed[0]
    if value not in allowed:
        raise ValueError(f"{where} must have {key} {' or '.join(map(repr, allowed))}, got {value!r:.200}")
    return allowed[allowed.index(value)]  # 128.0 equals 128, but is no size


def _schemes(where: str, config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By target."""
    schemes: dict[str, Any] = {}
    for group, scheme in json_object(f"{where}: config_groups", config.get("config_groups")).items():
        targets = json_object(f"{where}: {group}", scheme).get("targets")
        if not isinstance(targets, list):
            raise ValueError(f"{where}: {group} must have a list of targets, got {targets!r}")
        schemes |= dict.fromkeys(map(str, targets), scheme)
    return schemes


def _assigned(where: str, config: dict[str, Any], modules: dict[str, Module | None]) -> dict[str, dict[str, Any]]:
    """Each layer's scheme. A name goes before a pattern, and a pattern before a class.

    A layer has no module if the model has another name for it, which the targets may be using.
    """
    schemes, found = _schemes(where, config), {}
    expressions = sorted(target.removeprefix("re:") for target in schemes if target.startswith("re:"))
    patterns = Patterns(f"{where}: the re: targets of config_groups", expressions)
    for name, module in modules.items():
        linear = module is None or isinstance(module, QuantLinear)
        classes = ["Linear"] if linear else [kind.__name__ for kind in type(module).__mro__]
        only = list(schemes) if module is None and len(config["config_groups"]) == 1 else []
        matched = [] if (pattern := patterns.first(name)) is None else [f"re:{pattern}"]
        target = next((each for each in (name, *matched, *sorted(classes), *only) if each in schemes), None)
        if target is None:
            wanted = f"among the targets of config_groups, got {list(schemes)}"
            raise ValueError(f"{where}: {name} is quantised, and must be {wanted}")
        found[name] = schemes[target]
    return found


def _arguments(where: str, scheme: dict[str, Any], part: str, *types: str) -> tuple[str, dict[str, Any]]:
    where = f"{where}'s {part}"
    arguments = json_object(where, scheme.get(part))
    setting(where, arguments, "num_bits", 8)
    setting(where + ", which can have no zero point,", arguments, "symmetric", True)
    return where, arguments | {"type": setting(where, {"type": "int"} | arguments, "type", *types)}


def _per(where: str, weights: dict[str, Any]) -> Per:
    strategy = setting(where, weights, "strategy", "tensor", "channel", "group", "block")
    if strategy == "group":
        return 1, setting(where, weights, "group_size", 128)
    if strategy == "block":
        return tuple(setting(where, weights, "block_structure", [128, 128], [1, 128]))
    return "row" if strategy == "channel" else "tensor"


def pack_int8(codes: Tensor) -> Tensor:
    """Four codes to an int32, the first in its lowest byte, each plus 128."""
    return torch.nn.functional.pad(codes.view(torch.uint8) ^ 128, (0, -codes.shape[1] % 4)).view(torch.int32)


def _unpack(files: Files, weight: str) -> None:
    """Put a `weight` of INT8 codes in place of the packed one."""
    packed, sizes, stored = weight + "_packed", weight + "_shape", files.keys[weight + "_packed"]
    files.check_shape(sizes, (2,))
    for key, kinds in (packed, ("I32",)), (sizes, ("I64", "I32")):
        files.check_kind(key, *kinds)
    N, K = files.read(sizes).tolist()
    if min(N, K) < 1:
        raise files.error(sizes, f"must be positive, got {(N, K)}")
    files.check_shape(packed, (N, -(-K // 4)))

    def read() -> Tensor:
        return (stored.read().view(torch.uint8)[:, :K] ^ 128).view(torch.int8)

    del files.keys[packed], files.keys[sizes]
    files.keys[weight] = stored._replace(kind="I8", shape=(N, K), read=read)


def _int4(files: Files, original: Files, name: str, where: str, weights: dict[str, Any]) -> Layer:
    """Codes are stored plus 8, as we hold them. Zero points are too, with those of eight rows in a word."""
    setting(where, weights, "type", "int")
    grouped, weight = setting(where, weights, "strategy", "group", "channel") == "group", dotted(name, "weight")
    N, words = packed.matrix_shape(files, weight + "_packed")
    Part(weight + "_shape", ("I64", "I32"), ((2,),)).check(files)
    if (shape := tuple(files.read(weight + "_shape").tolist())) != (N, K := 8 * words):
        raise files.error(weight + "_shape", f"must be {(N, K)}, as {weight}_packed has that many codes, got {shape}")
    del files.keys[weight + "_shape"]
    size = packed.group_size(where, weights.get("group_size") if grouped else None, K)
    parts = {
        "codes": Part(weight + "_packed", ("I32",), ((N, words),), packed.as_bytes),
        "scale": Part(weight + "_scale", packed.FLOAT_KINDS, ((N, cdiv(K, size)),)),
    }
    if not setting(where, weights, "symmetric", True, False):
        shapes = ((cdiv(N, 8), cdiv(K, size)),)
        parts["zero_point"] = Part(
            weight + "_zero_point", ("I32",), shapes, lambda stored: packed.nibbles_of(stored.T).T[:N]
        )
    if weight + "_g_idx" in files.keys or weights.get("actorder") in (True, "group", "dynamic"):
        parts = packed.ordered(files, parts, weight + "_g_idx", K, size)
    return packed.packed_layer(files, original, weight, INT4, (N, K), size, None, **parts)


def _packed(files: Files, original: Files, name: str, where: str, scheme: dict[str, Any], form: str) -> Layer | None:
    """None for a scheme of 8 bits with float scales."""
    weights = json_object(where := f"{where}'s weights", scheme.get("weights"))
    if form == "pack-quantized" and weights.get("num_bits") == 4:
        layer, inputs = _int4(files, original, name, where, weights), scheme.get("input_activations")
        layer.inputs = (
            "row" if isinstance(inputs, dict) and inputs.get("num_bits") == 8 and inputs.get("dynamic") else None
        )
        return layer
    if (format := _FLOATS.get(form)) is None:
        return None
    for key, value in ("num_bits", format.bits), ("type", "float"), ("group_size", format.group), ("symmetric", True):
        setting(where, weights, key, value)
    key = dotted(name, "weight_global_scale")  # by which it divides
    outer = {"global_scale": Part(key, packed.FLOAT_KINDS, packed.SINGLE, lambda stored: 1 / stored.float())}
    leaf = "weight_packed" if format.bits == 4 else "weight"
    return packed.floats_layer(files, original, name, format, leaf, format.group, **outer if format is NVFP4 else {})


def describe(files: Files, where: str, config: dict[str, Any], modules: dict[str, Module | None]) -> dict[str, Layer]:
    """The layers of `modules`, for the `quantization_config` that is at `where`."""
    setting(where, config, "format", *_FORMATS, "mixed-precision")
    setting(where, config, "transform_config", None)
    sparsity = json_object(f"{where}: sparsity_config", config.get("sparsity_config") or {})
    setting(f"{where}: sparsity_config", sparsity, "format", "dense")
    layers, original = {}, files.frozen()
    for name, scheme in _assigned(where, config, modules).items() if modules else ():
        here, weight = f"{where}: {name}", dotted(name, "weight")
        form = setting(here, {"format": scheme.get("format") or config.get("format")}, "format", *_FORMATS)
        setting(here, scheme, "output_activations", None)
        if (found := _packed(files, original, name, here, scheme, form)) is not None:
            layers[name] = found
            continue
        at, weights = _arguments(here, scheme, "weights", *_KINDS)
        if form == "pack-quantized":
            if weight + "_packed" not in files.keys:
                raise files.error(weight + "_packed", "is missing, though the format is pack-quantized")
            _unpack(files, weight)
        layer = layers[name] = Layer(weight, weight + "_scale", (_per(at, weights),), _KINDS[weights["type"]], None)
        if scheme.get("input_activations") is not None:
            at, inputs = _arguments(here, scheme, "input_activations", weights["type"])
            layer.inputs = "row"
            if not setting(at, inputs, "dynamic", False, True):
                setting(at, inputs, "strategy", "tensor")
                layer.input_scale = dotted(name, "input_scale")
    return layers
