"""ComfyUI's checkpoints: a JSON descriptor for each layer, or in older files a `scale_weight` and a marker."""

import math
from typing import Any

from onepass.checkpoints import packed
from onepass.checkpoints.files import Files, json_object, parse_json
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.packed import Part
from onepass.models.names import dotted
from onepass.quant.formats import MXFP8, NVFP4, Format
from onepass.quant.packed.swizzling import swapped_nibbles, swizzled_shape, unswizzled

PREFIX = "model.diffusion_model."
MAX_DESCRIPTOR = 1 << 16
_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8_tensorwise": "I8"}
_PACKED = {"nvfp4": NVFP4, "mxfp8": MXFP8}


def narrow(files: Files) -> None:
    """Of a bundle that also has text encoders and a VAE, keep the diffusion model, under its own names."""
    if any(key.startswith(PREFIX) for key in files.keys):
        files.keys = {key.removeprefix(PREFIX): stored for key, stored in files.keys.items() if key.startswith(PREFIX)}
        files.prefix = PREFIX


def _descriptors(files: Files) -> dict[str, Any]:
    found, prefix = {}, files.prefix
    for name in files.owners("comfy_quant"):
        key = dotted(name, "comfy_quant")
        if files.kind(key) != "U8" or math.prod(files.shape(key)) > MAX_DESCRIPTOR:
            got = f"{files.kind(key)} of shape {files.shape(key)}"
            raise files.error(key, f"must be at most {MAX_DESCRIPTOR} bytes of U8, got {got}")
        found[name] = parse_json(files.error(key, "as text"), files.read(key).flatten().numpy().tobytes())
        del files.keys[key]
    for text in [metadata[key] for metadata in files.metadata if (key := "_quantization_metadata") in metadata]:
        where = f"{files.path}: _quantization_metadata"
        for name, descriptor in json_object(f"{where}'s layers", parse_json(where, str(text)).get("layers")).items():
            # Under a prefix, the names of other models' layers are here too.
            if not prefix or dotted(name := name.removeprefix(prefix), "weight") in files.keys:
                found[name] = {"format": descriptor} if isinstance(descriptor, str) else descriptor
    return found


def _input_scale(files: Files, key: str, layer: Layer) -> Layer:
    # Beside e5m2 weights it was measured for e5m2 inputs, and would saturate our e4m3fn. INT8 layers never read it.
    if key in files.keys and layer.inputs and files.kind(layer.codes) == "F8_E4M3":
        layer.input_scale = key
    else:
        files.keys.pop(key, None)
    return layer


def _packed(files: Files, original: Files, name: str, format: Format) -> Layer:
    """A byte's first code is its high half there, and scales are in the tiles that cuBLAS reads."""
    weight = dotted(name, "weight")
    N, width = packed.matrix_shape(files, weight)
    sizes = N, -(-width * format.packing // format.group)
    kinds = ("U8", *packed.SCALE_KINDS[format.name][-1:])

    def scales(stored: Any) -> Any:
        return unswizzled(stored, *sizes).view(format.scale_dtype)

    parts = {"scale": Part(weight + "_scale", kinds, (swizzled_shape(*sizes),), scales)}
    if format is NVFP4:
        parts["codes"] = Part(weight, ("U8",), ((N, width),), swapped_nibbles)
        parts["global_scale"] = Part(weight + "_scale_2", packed.FLOAT_KINDS, packed.SINGLE)
    return packed.floats_layer(files, original, name, format, "weight", format.group, **parts)


def _described(files: Files, original: Files, name: str, descriptor: Any) -> Layer:
    weight, where = dotted(name, "weight"), f"{files.path}: the descriptor of {name}"
    form = json_object(where, descriptor).get("format")
    if form in tuple(_PACKED):
        return _packed(files, original, name, _PACKED[str(form)])
    if form not in tuple(_FORMATS):
        raise files.error(weight, f"must have one of the formats {', '.join([*_FORMATS, *_PACKED])}, got {form!r}")
    options = json_object(f"{where}'s params", descriptor.get("params") or {}) | descriptor
    rotation = options.get("convrot_groupsize", 256) if form == "int8_tensorwise" and options.get("convrot") else None
    inputs = None if descriptor.get("full_precision_matrix_mult") else "row"
    layer = Layer(weight, weight + "_scale", kinds=(_FORMATS[form],), inputs=inputs, rotation=rotation, mirrored=True)
    return _input_scale(files, dotted(name, "input_scale"), layer)


def describe(files: Files) -> dict[str, Layer]:
    """The layers that have descriptors or a `scale_weight`. Keys that only describe are taken out of `files`."""
    original = files.frozen()
    layers = {name: _described(files, original, name, descriptor) for name, descriptor in _descriptors(files).items()}
    # The marker's length is its message: 2 asks for 16-bit inputs.
    inputs = None if "scaled_fp8" in files.keys and math.prod(files.shape("scaled_fp8")) == 2 else "row"
    files.keys.pop("scaled_fp8", None)
    for key in [key for key in files.keys if key.startswith("__") and key.endswith("__")]:
        files.drop(key, "it is a marker for ComfyUI, which may run the model differently")
    for name in [name for name in files.owners("scale_weight") if name not in layers]:
        key = dotted(name, "scale_input")
        if key in files.keys and math.prod(files.shape(key)) == 1 and files.read(key).item() == 1:
            del files.keys[key]  # what a layer that was never calibrated holds
        layer = Layer(dotted(name, "weight"), dotted(name, "scale_weight"), kinds=("F8_E4M3", "F8_E5M2"), inputs=inputs)
        layers[name] = _input_scale(files, key, layer)
    return layers
