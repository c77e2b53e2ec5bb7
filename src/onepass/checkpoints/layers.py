"""One 8-bit layer as a file holds it, whatever the format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from onepass.checkpoints.files import Files
from onepass.quant import Quantized
from onepass.quant.constants import Per, check_rotation, group_of, scale_shape

CODE_KINDS = ("F8_E4M3", "F8_E5M2", "I8")
SCALE_KINDS = ("F32", "BF16", "F16", "F64", "F8_E8M0")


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
        files.check_shape(self.scale, *sorted(shapes))
        if self.input_scale:
            files.check_shape(self.input_scale, (), (1,), (1, 1))
        for key in self.keys:
            if files.kind(key) not in (kinds := self.kinds if key == self.codes else SCALE_KINDS):
                raise files.error(key, f"must have dtype {' or '.join(kinds)}, got {files.kind(key)}")
        per = shapes[files.shape(self.scale)]
        check_rotation(str(files.error(self.codes, "is rotated in groups that")), self.rotation, shape, group_of(per))
        return per

    def read(
        self, files: Files, per: Per, dtype: torch.dtype, device: torch.device
    ) -> tuple[Quantized, str | Tensor | None]:
        """The weight and the `inputs` of a `QuantLinear`."""
        codes, scale = files.read(self.codes, device), _scale(files, self.scale, 0.0)
        if self.mirrored and self.rotation:
            codes = mirror(codes, self.rotation)
        scale = scale.reshape(scale_shape(codes.shape, group_of(per))).to(device)
        inputs = _scale(files, self.input_scale, torch.finfo(torch.float32).tiny) if self.input_scale else self.inputs
        return Quantized(codes, scale, per, dtype=dtype, rotation=self.rotation), inputs


def mirror(codes: Tensor, size: int) -> Tensor:
    """ConvRot's matrix is ours with its outputs reversed, so this turns the INT8 codes of either into the other's."""
    return codes.unflatten(-1, (codes.shape[-1] // size, size)).flip(-1).flatten(-2)


def _scale(files: Files, key: str, least: float) -> Tensor:
    scale = files.read(key).float()
    if (wrong := scale[~(scale.isfinite() & (scale >= least))]).numel():
        raise files.error(key, f"must be finite and {'positive' if least else 'not negative'}, got {wrong[0].item()}")
    return scale
