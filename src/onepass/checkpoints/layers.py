"""One quantised layer as a file holds it, whatever the format."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.checkpoints.files import Files
from onepass.models.names import dotted
from onepass.quant import Quantized
from onepass.quant.constants import SQUARE, Per, check_rotation, group_of, scale_shape
from onepass.runtime.layout import cdiv

CODE_KINDS = ("F8_E4M3", "F8_E5M2", "I8")
SCALE_KINDS = ("F32", "BF16", "F16", "F64", "F8_E8M0")


class Weight(NamedTuple):
    """The arguments of `QuantLinear.from_quantized`."""

    weight: Quantized
    inputs: str | Tensor | None


@dataclass
class Layer:
    codes: str  # this, `scale` and `input_scale` are keys in the file
    scale: str
    groups: tuple[Per, ...] = ("tensor", "row")  # what the format allows; the scale's shape picks among them
    kinds: tuple[str, ...] = CODE_KINDS
    inputs: str | None = "row"
    input_scale: str | None = None
    rotation: int | None = None
    mirrored: bool = False  # each rotated group is stored back to front
    dtype: torch.dtype | None = None

    @property
    def keys(self) -> list[str]:
        return [key for key in (self.codes, self.scale, self.input_scale) if key]

    def checked(self, files: Files, shape: tuple[int, ...]) -> Per:
        """How its scales are laid out, from the header alone."""
        files.check_shape(self.codes, shape)
        shapes: dict[tuple[int, ...], Per] = {}
        for per in reversed(self.groups):
            shapes[scale_shape(shape, group_of(per))] = per
            shapes |= {(1,): per, (1, 1): per} if per == "tensor" else {shape[:1]: per} if per == "row" else {}
            if len(shape) == 3:  # a stack of experts, each with scales of its own
                rows, cols = group_of(per)
                whole = per != "tensor" and shape[1] % rows == 0
                shapes = (
                    {(shape[0], shape[1] // rows, cdiv(shape[2], cols) if cols else 1): per} if whole else {(): per}
                )
        files.check_shape(self.scale, *sorted(shapes))
        if self.input_scale:
            files.check_shape(self.input_scale, (), (1,), (1, 1))
        for key in self.keys:
            # Bytes are E8M0, from writers that are older than that type.
            kinds = self.kinds if key == self.codes else (*SCALE_KINDS, "U8") if key == self.scale else SCALE_KINDS
            files.check_kind(key, *kinds)
        per = shapes[files.shape(self.scale)]
        check_rotation(str(files.error(self.codes, "is rotated in groups that")), self.rotation, shape, group_of(per))
        return per

    def kind(self, files: Files) -> Hashable:
        """Layers of one kind can be joined by rows. None for one that cannot be with any."""
        per = self.checked(files, files.shape(self.codes))
        return files.kind(self.codes), self.inputs, self.rotation, per if group_of(per).cols else "row"

    def read_scale(self, files: Files, per: Per) -> Tensor:
        return _scale(files, self.scale, 0.0).reshape(scale_shape(files.shape(self.codes), group_of(per)))

    def read(self, files: Files, per: Per, dtype: torch.dtype, device: torch.device) -> Weight:
        codes, scale = files.read(self.codes, device), self.read_scale(files, per).to(device)
        if self.mirrored and self.rotation:
            codes = mirror(codes, self.rotation)
        inputs = _scale(files, self.input_scale, torch.finfo(torch.float32).tiny) if self.input_scale else self.inputs
        return Weight(Quantized(codes, scale, per, dtype=dtype, rotation=self.rotation), inputs)


@dataclass(kw_only=True)
class Derived(Layer):
    """Made from tensors that have been checked, and taken out of the files. There, `codes` has its values' shape."""

    build: Callable[[torch.dtype, torch.device], Quantized]
    signature: Hashable = None

    def checked(self, files: Files, shape: tuple[int, ...]) -> Per:
        if files.shape(self.codes) != shape:
            raise files.error(self.codes, f"must hold a weight of shape {shape}, got one of {files.shape(self.codes)}")
        return "row"

    def kind(self, files: Files) -> Hashable:
        return self.signature and (self.signature, self.inputs)

    def read(self, files: Files, per: Per, dtype: torch.dtype, device: torch.device) -> Weight:
        return Weight(self.build(dtype, device), self.inputs)


def undescribed(files: Files, name: str, blocks: bool) -> Layer:
    """A layer of 8 bits, known by the names and shapes of its scales."""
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


def mirror(codes: Tensor, size: int) -> Tensor:
    """ConvRot's matrix is ours with its outputs reversed, so this turns the INT8 codes of either into the other's."""
    return codes.unflatten(-1, (codes.shape[-1] // size, size)).flip(-1).flatten(-2)


def _scale(files: Files, key: str, least: float) -> Tensor:
    scale = files.read(key)
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    if (wrong := scale[~(scale.isfinite() & (scale >= least))]).numel():
        raise files.error(key, f"must be finite and {'positive' if least else 'not negative'}, got {wrong[0].item()}")
    return scale
