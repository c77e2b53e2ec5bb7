"""GPTQ's files: (inputs, outputs), with the codes of neighbouring inputs in an int32, the first in its lowest bits."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints import packed
from onepass.checkpoints.compressed import setting
from onepass.checkpoints.files import Files, json_object
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.packed import FLOAT_KINDS, Part, as_bytes, nibbles_of
from onepass.checkpoints.qweights import WORDS, layers_in
from onepass.models.names import dotted
from onepass.quant.formats import INT4
from onepass.runtime.layout import cdiv

_ONES = {4: 0x11111111, 8: 0x01010101}  # by bits: a word with 1 in each of its fields
_MIDDLE = 128  # the zero point of symmetric codes of 8 bits


class _Offset(NamedTuple):
    """Version 1 stores each zero point less one, and its writers differ over a zero point of 0."""

    in_field: bool  # AutoGPTQ: that field wraps round
    in_word: bool  # GPTQModel: it also borrows from the next field


def _offset(where: str, config: dict[str, Any]) -> _Offset:
    if "gptq_v2" in [setting(where, config, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")]:
        return _Offset(in_field=False, in_word=False)
    writers = json_object(f"{where}: meta", config.get("meta") or {}).get("quantizer")
    borrows = "gptqmodel" in str(writers).lower()
    return _Offset(in_field=not borrows, in_word=borrows)


def _zero_points(N: int, bits: int, offset: _Offset, words: Tensor) -> Tensor:
    fields = (nibbles_of if bits == 4 else as_bytes)(words + offset.in_word * _ONES[bits])
    return (fields[:, :N].T + offset.in_field) & (2**bits - 1)


def _eight_bits(
    files: Files, original: Files, weight: str, shape: tuple[int, int], size: int, parts: dict[str, Part]
) -> Layer | None:
    """An INT8 layer if one can hold it. If not, `files` gets its values."""
    packed.replace_parts(files, original, weight, shape, parts)
    scale, zeros = parts["scale"].read(original), parts["zero_point"].read(original)
    if not scale.isfinite().all():
        raise original.error(parts["scale"].key, f"must be finite, got {scale[~scale.isfinite()][0].item()}")
    codes, stored = partial(parts["codes"].read, original), files.keys[weight]
    per = "row" if size >= shape[1] else (1, size)
    if per in ("row", (1, 128)) and "groups" not in parts and (zeros == _MIDDLE).all() and (scale >= 0).all():
        files.keys[weight] = stored._replace(kind="I8", read=lambda: (codes() ^ _MIDDLE).view(torch.int8))
        files.keys[weight + "_scale"] = stored._replace(kind="F32", shape=tuple(scale.shape), read=scale.float)
        return Layer(weight, weight + "_scale", (per,), inputs=None)

    def values() -> Tensor:
        groups = parts["groups"].read(original) if "groups" in parts else torch.arange(shape[1]) // size
        return codes().float().sub_(zeros[:, groups]).mul_(scale[:, groups])

    files.keys[weight] = stored._replace(kind="F32", read=values)
    files.notes[weight] = "dequantised, since INT8 layers are symmetric, in groups of 128 neighbours or whole rows"
    return None


def describe(files: Files, where: str, config: dict[str, Any], modules: dict[str, Module]) -> dict[str, Layer]:
    setting(where, config, "is_marlin_format", False)
    offset, settings = _offset(where, config), layers_in(files, where, config, modules)
    original = files.frozen()
    layers: dict[str, Layer] = {}
    for name, (at, values) in settings.items():
        bits, weight, index = setting(at, values, "bits", *_ONES), dotted(name, "weight"), dotted(name, "g_idx")
        words, N = packed.matrix_shape(files, codes := dotted(name, "qweight"))
        K = words * 32 // bits
        size = packed.group_size(at, values.get("group_size", 128), K)
        zeros = partial(_zero_points, N, bits, offset)
        parts = {
            "codes": Part(codes, WORDS, ((words, N),), lambda stored: as_bytes(stored.T)),
            "scale": Part(dotted(name, "scales"), FLOAT_KINDS, ((cdiv(K, size), N),), torch.t),
            "zero_point": Part(dotted(name, "qzeros"), WORDS, ((cdiv(K, size), cdiv(N * bits, 32)),), zeros),
        }
        indexed = values.get("desc_act") or index in files.keys
        if bits == 4:
            parts = packed.ordered(files, parts, index, K, size) if indexed else parts
            layers[name] = packed.packed_layer(files, original, weight, INT4, (N, K), size, None, **parts)
            continue
        if indexed and packed.column_order(files, index, K, size) is not None:
            parts["groups"] = packed.group_index(index, K)
        if layer := _eight_bits(files, original, weight, (N, K), size, parts):
            layers[name] = layer
    return layers
