"""AWQ's files: (inputs, outputs), with the codes of eight outputs in an int32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from onepass.checkpoints.compressed import setting
from onepass.checkpoints.files import Files
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.packed import FLOAT_KINDS, Part, group_size, matrix_shape, nibbles_of, packed_layer
from onepass.checkpoints.qweights import WORDS, layers_in
from onepass.models.names import dotted
from onepass.quant.formats import INT4
from onepass.quant.packed.reference import to_bytes
from onepass.runtime.layout import cdiv

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs lies


def _by_output(words: Tensor) -> Tensor:
    return nibbles_of(words).unflatten(1, (-1, 8))[:, :, _PLACES].flatten(1).T


def describe(files: Files, where: str, config: dict[str, Any], modules: dict[str, Module]) -> dict[str, Layer]:
    """A file whose `zero_point` is false has `qzeros` all the same."""
    for key in "version", "format":  # older and newer names
        setting(where, config, key, "gemm", "GEMM")
    settings, original = layers_in(files, where, config, modules), files.frozen()
    layers: dict[str, Layer] = {}
    for name, (at, values) in settings.items():
        setting(at, values, "bits", 4)
        K, words = matrix_shape(files, codes := dotted(name, "qweight"))
        N, size = 8 * words, group_size(at, values.get("group_size", 128), K)
        parts = {
            "codes": Part(codes, WORDS, ((K, words),), lambda stored: to_bytes(_by_output(stored))),
            "scale": Part(dotted(name, "scales"), FLOAT_KINDS, ((cdiv(K, size), N),), torch.t),
            "zero_point": Part(dotted(name, "qzeros"), WORDS, ((cdiv(K, size), words),), _by_output),
        }
        layers[name] = packed_layer(files, original, dotted(name, "weight"), INT4, (N, K), size, None, **parts)
    return layers
