"""compressed-tensors' 8-bit schemes, which config.json assigns to layers by name, pattern or class."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.files import Files, json_object
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.patterns import Patterns
from onepass.models.names import dotted
from onepass.nn.linear import QuantLinear
from onepass.quant.constants import Per

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_KINDS = {"float": ("F8_E4M3", "F8_E5M2"), "int": ("I8",)}


def _need(where: str, settings: dict[str, Any], key: str, *allowed: Any) -> Any:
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
            raise ValueError(f"{where}: {name} has 8 bits, and must be {wanted}")
        found[name] = schemes[target]
    return found


def _arguments(where: str, scheme: dict[str, Any], part: str, *types: str) -> tuple[str, dict[str, Any]]:
    where = f"{where}'s {part}"
    arguments = json_object(where, scheme.get(part))
    _need(where, arguments, "num_bits", 8)
    _need(where + ", which can have no zero point,", arguments, "symmetric", True)
    return where, arguments | {"type": _need(where, {"type": "int"} | arguments, "type", *types)}


def _per(where: str, weights: dict[str, Any]) -> Per:
    strategy = _need(where, weights, "strategy", "tensor", "channel", "group", "block")
    if strategy == "group":
        return 1, _need(where, weights, "group_size", 128)
    if strategy == "block":
        return tuple(_need(where, weights, "block_structure", [128, 128], [1, 128]))
    return "row" if strategy == "channel" else "tensor"


def pack_int8(codes: Tensor) -> Tensor:
    """Four codes to an int32, the first in its lowest byte, each plus 128."""
    return torch.nn.functional.pad(codes.view(torch.uint8) ^ 128, (0, -codes.shape[1] % 4)).view(torch.int32)


def _unpack(files: Files, weight: str) -> None:
    """Put a `weight` of INT8 codes in place of the packed one."""
    packed, sizes, stored = weight + "_packed", weight + "_shape", files.keys[weight + "_packed"]
    files.check_shape(sizes, (2,))
    for key, kinds in (packed, ("I32",)), (sizes, ("I64", "I32")):
        if files.kind(key) not in kinds:
            raise files.error(key, f"must have dtype {' or '.join(kinds)}, got {files.kind(key)}")
    N, K = files.read(sizes).tolist()
    if min(N, K) < 1:
        raise files.error(sizes, f"must be positive, got {(N, K)}")
    files.check_shape(packed, (N, -(-K // 4)))

    def read() -> Tensor:
        return (stored.read().view(torch.uint8)[:, :K] ^ 128).view(torch.int8)

    del files.keys[packed], files.keys[sizes]
    files.keys[weight] = stored._replace(kind="I8", shape=(N, K), read=read)


def describe(files: Files, where: str, config: dict[str, Any], modules: dict[str, Module | None]) -> dict[str, Layer]:
    """The layers of `modules`, for the `quantization_config` that is at `where`."""
    _need(where, config, "format", *_FORMATS, "mixed-precision")
    _need(where, config, "transform_config", None)
    sparsity = json_object(f"{where}: sparsity_config", config.get("sparsity_config") or {})
    _need(f"{where}: sparsity_config", sparsity, "format", "dense")
    layers = {}
    for name, scheme in _assigned(where, config, modules).items() if modules else ():
        here, weight = f"{where}: {name}", dotted(name, "weight")
        form = _need(here, {"format": scheme.get("format") or config.get("format")}, "format", *_FORMATS)
        _need(here, scheme, "output_activations", None)
        at, weights = _arguments(here, scheme, "weights", *_KINDS)
        if form == "pack-quantized":
            if weight + "_packed" not in files.keys:
                raise files.error(weight + "_packed", "is missing, though the format is pack-quantized")
            _unpack(files, weight)
        layer = layers[name] = Layer(weight, weight + "_scale", (_per(at, weights),), _KINDS[weights["type"]], None)
        if scheme.get("input_activations") is not None:
            at, inputs = _arguments(here, scheme, "input_activations", weights["type"])
            layer.inputs = "row"
            if not _need(at, inputs, "dynamic", False, True):
                _need(at, inputs, "strategy", "tensor")
                layer.input_scale = dotted(name, "input_scale")
    return layers
