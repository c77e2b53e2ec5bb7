"""Layers in the packed formats, whoever wrote them: their headers are checked first, and their values when read."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.checkpoints.files import Files
from onepass.checkpoints.layers import Derived
from onepass.models.names import dotted
from onepass.quant import Quantized
from onepass.quant.formats import E8M0, INT4, NVFP4, Format
from onepass.quant.packed.arguments import MULTIPLE
from onepass.quant.packed.reference import to_bytes, to_nibbles
from onepass.quant.quantized import assembled
from onepass.runtime.layout import cdiv

FLOAT_KINDS, POWER_KINDS = ("F16", "BF16", "F32"), ("U8", "F8_E8M0")
SCALE_KINDS = {"int4": FLOAT_KINDS, "nvfp4": ("F8_E4M3",), "mxfp4": POWER_KINDS, "mxfp8": POWER_KINDS}
SINGLE = (), (1,), (1, 1)  # the shapes of one number


class Part(NamedTuple):
    """One tensor of a `Quantized`: the key that it is made from, what that must be like, and how it is made."""

    key: str
    kinds: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    convert: Callable[[Tensor], Tensor] = lambda stored: stored

    def check(self, files: Files) -> None:
        files.check_shape(self.key, *self.shapes)
        files.check_kind(self.key, *self.kinds)

    def read(self, files: Files) -> Tensor:
        return self.convert(files.read(self.key))


def matrix_shape(files: Files, key: str) -> tuple[int, int]:
    if len(shape := files.shape(key)) != 2 or 0 in shape:
        raise files.error(key, f"must be a matrix with rows and columns, got shape {shape}")
    return shape[0], shape[1]


def as_bytes(stored: Tensor) -> Tensor:
    """A word's first code is its lowest, and so is in the first of its bytes."""
    return stored.contiguous().view(torch.uint8)


def nibbles_of(words: Tensor) -> Tensor:
    return to_nibbles(as_bytes(words))


def group_size(where: str, size: object, K: int) -> int:
    """That of a file's INT4 groups. A whole row is None, 0 or -1."""
    if size is None or (type(size) is int and (size in (0, -1) or size >= K)):
        return cdiv(K, INT4.group) * INT4.group
    if type(size) is not int or not (size in INT4.groups or (size > 0 and size % INT4.group == 0)):
        raise ValueError(f"{where} must have group_size 32, 64, a multiple of 128, or -1, got {size!r:.80}")
    return size


def group_index(key: str, K: int) -> Part:
    """GPTQ's `g_idx`, the group of each column."""
    return Part(key, ("I32", "I64"), ((K,),))


def column_order(files: Files, key: str, K: int, size: int) -> Tensor | None:
    """The columns sorted by group. If they are so already, this is None, and the index is taken out of `files`."""
    group_index(key, K).check(files)
    groups, order = files.read(key).long().sort(stable=True)
    if not torch.equal(groups, torch.arange(K) // size):
        raise files.error(key, f"must give {min(size, K)} columns to each group from 0 to {cdiv(K, size) - 1}")
    if not torch.equal(order, torch.arange(K)):
        return order
    del files.keys[key]
    return None


def ordered(files: Files, parts: dict[str, Part], key: str, K: int, size: int) -> dict[str, Part]:
    """INT4's `parts`, with the columns sorted by group."""
    if (order := column_order(files, key, K, size)) is None:
        return parts
    unsorted = parts["codes"].convert
    codes = parts["codes"]._replace(convert=lambda stored: to_bytes(to_nibbles(unsorted(stored))[:, order]))
    return parts | {"codes": codes, "order": group_index(key, K)._replace(convert=lambda stored: order.int())}


def floats_layer(
    files: Files, original: Files, name: str, format: Format, leaf: str, size: int, **parts: Part
) -> Derived:
    """NVFP4, MXFP4 or MXFP8 whose codes are in `leaf`. Any of its usual tensors that `parts` lacks is as we hold it.

    `size` is that of the file's groups, which may be longer than the format's.
    """
    N, width = matrix_shape(files, key := dotted(name, leaf))
    K, weight = width * format.packing, dotted(name, "weight")
    codes = Part(key, ("U8",) if format.bits == 4 else ("F8_E4M3",), ((N, width),))
    scale = Part(weight + "_scale", SCALE_KINDS[format.name], ((N, cdiv(K, size)),))
    for unused in dotted(name, "input_scale"), dotted(name, "input_global_scale"):
        files.keys.pop(unused, None)  # inputs stay in 16 bits
    return packed_layer(files, original, weight, format, (N, K), size, None, **{"codes": codes, "scale": scale} | parts)


def _check_values(files: Files, parts: Mapping[str, Part], tensors: dict[str, Tensor], format: Format) -> None:
    def need(name: str, good: Tensor, wanted: str) -> None:
        if not good.all():
            raise files.error(parts[name].key, f"must be {wanted}, got {tensors[name].float()[~good][0].item()}")

    scale = tensors["scale"]
    if format is INT4:
        need("scale", scale.isfinite(), "finite")
    else:
        need("scale", scale.view(torch.uint8) < (127 if format is NVFP4 else 255), "finite and not negative")
    if "global_scale" in tensors:
        need(
            "global_scale",
            tensors["global_scale"].isfinite() & (tensors["global_scale"] >= 0),
            "finite and not negative",
        )
    if "zero_point" in tensors:
        need("zero_point", tensors["zero_point"] <= 16, "from 0 to 16")
    if "order" in tensors:
        need("order", tensors["order"].sort().values == torch.arange(len(tensors["order"])), "each column once")


def _read(
    files: Files,
    parts: Mapping[str, Part],
    format: Format,
    shape: tuple[int, ...],
    size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Quantized:
    tensors = {name: part.read(files) for name, part in parts.items()}
    if format.scale_dtype == E8M0:
        tensors["scale"] = tensors["scale"].view(E8M0)
    if not files.damaged:  # which is reported once all has been read
        _check_values(files, parts, tensors, format)
    if "global_scale" in tensors:
        tensors["global_scale"] = tensors["global_scale"].float().expand(*shape[:-1], 1)
    for name in ["scale", "zero_point"] if size > format.group else []:
        if name in tensors:
            repeated = tensors[name].repeat_interleave(size // format.group, -1)
            tensors[name] = repeated[..., : cdiv(shape[-1], format.group)]
    tensors = {name: each.contiguous().to(device) for name, each in tensors.items()}
    return assembled(tensors, (1, min(size, format.group)), dtype)


def replace_parts(files: Files, original: Files, key: str, shape: tuple[int, ...], parts: Mapping[str, Part]) -> None:
    """`parts` are taken out of `files`, which gets `key` in their place. `original` keeps them."""
    for part in parts.values():
        part.check(original)
    if key in files.keys and key != parts["codes"].key:
        raise files.error(key, f"is unexpected beside {parts['codes'].key}")
    for part in parts.values():
        files.keys.pop(part.key, None)
    files.keys[key] = original.keys[parts["codes"].key]._replace(shape=shape)


def packed_layer(
    files: Files,
    original: Files,
    key: str,
    format: Format,
    shape: tuple[int, ...],
    size: int,
    inputs: str | None = None,
    **parts: Part,
) -> Derived:
    replace_parts(files, original, key, shape, parts)
    if shape[-1] % MULTIPLE:
        raise original.error(parts["codes"].key, f"must have a multiple of {MULTIPLE} inputs, got {shape[-1]}")
    signature = format.name, min(size, format.group), original.kind(parts["scale"].key), *sorted(parts)
    build = partial(_read, original, parts, format, shape, size)
    return Derived(key, "", inputs=inputs, build=build, signature=None if "order" in parts else signature)
