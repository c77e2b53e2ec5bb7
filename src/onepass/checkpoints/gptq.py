"""GPTQ's and AWQ's files. Both store (inputs, outputs), with eight codes in an int32, the first in its lowest bits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.checkpoints.compressed import setting
from onepass.checkpoints.files import Files
from onepass.checkpoints.layers import Layer
from onepass.checkpoints.packed import (
    FLOAT_KINDS,
    Part,
    as_bytes,
    group_size,
    matrix_shape,
    nibbles_of,
    ordered,
    packed_layer,
)
from onepass.models.names import dotted
from onepass.quant.formats import INT4
from onepass.quant.packed.reference import to_bytes
from onepass.runtime.layout import cdiv

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs lies
_WORDS = ("I32",)


def _owners(files: Files) -> list[str]:
    return [key.rpartition(".")[0] for key in files.keys if key.rpartition(".")[2] == "qweight"]


def _from_awq(words: Tensor) -> Tensor:
    return nibbles_of(words).unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1).T


def describe_awq(files: Files, where: str, config: dict[str, Any]) -> dict[str, Layer]:
    setting(where, config, "bits", 4)
    setting(where, config, "zero_point", True)
    for key in "version", "format":  # older and newer names
        setting(where, config, key, "gemm", "GEMM")
    original = files.frozen()
    layers: dict[str, Layer] = {}
    for name in _owners(files):
        K, words = matrix_shape(files, codes := dotted(name, "qweight"))
        N, size = 8 * words, group_size(where, config.get("group_size", 128), K)
        parts = {
            "codes": Part(codes, _WORDS, ((K, words),), lambda stored: to_bytes(_from_awq(stored))),
            "scale": Part(dotted(name, "scales"), FLOAT_KINDS, ((cdiv(K, size), N),), torch.t),
            "zero_point": Part(dotted(name, "qzeros"), _WORDS, ((cdiv(K, size), words),), _from_awq),
        }
        layers[name] = packed_layer(files, original, dotted(name, "weight"), INT4, (N, K), size, None, **parts)
    return layers


def _zero_points(N: int, less_one: bool, words: Tensor) -> Tensor:
    """Version 1 stores each less one, so 15 stands for 0."""
    return (nibbles_of(words)[:, :N].T + less_one) & 15


def describe_gptq(files: Files, where: str, config: dict[str, Any]) -> dict[str, Layer]:
    setting(where, config, "bits", 4)
    setting(where, config, "is_marlin_format", False)
    versions = [setting(where, config, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")]
    original = files.frozen()
    layers: dict[str, Layer] = {}
    for name in _owners(files):
        words, N = matrix_shape(files, codes := dotted(name, "qweight"))
        K, size = 8 * words, group_size(where, config.get("group_size", 128), 8 * words)
        zeros = partial(_zero_points, N, "gptq_v2" not in versions)
        parts = {
            "codes": Part(codes, _WORDS, ((words, N),), lambda stored: as_bytes(stored.T)),
            "scale": Part(dotted(name, "scales"), FLOAT_KINDS, ((cdiv(K, size), N),), torch.t),
            "zero_point": Part(dotted(name, "qzeros"), _WORDS, ((cdiv(K, size), cdiv(N, 8)),), zeros),
        }
        if config.get("desc_act") or dotted(name, "g_idx") in files.keys:
            parts = ordered(files, parts, dotted(name, "g_idx"), K, size)
        layers[name] = packed_layer(files, original, dotted(name, "weight"), INT4, (N, K), size, None, **parts)
    return layers


def drop_empty_biases(files: Files, layers: dict[str, Layer], modules: dict[str, Any]) -> None:
    """Early GPTQ files have zeros for a layer with no bias."""
    for name in layers:
        key = dotted(name, "bias")
        if key in files.keys and getattr(modules.get(name), "bias", True) is None and files.kind(key) in FLOAT_KINDS:
            if not files.read(key).any():
                del files.keys[key]
