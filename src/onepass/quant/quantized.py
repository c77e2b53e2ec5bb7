"""The container for codes and their scales."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from onepass.quant.constants import CODE_TYPES, Per, check_rotation, group_of, scale_shape
from onepass.runtime import checks


class Quantized:
    """8-bit `codes` that stand for `codes * scale`.

    `per` says which values share a scale: "tensor", "row", or a block of (1, 128) or (128, 128); leading dimensions
    count as rows. `scale` is float32, of shape (), (..., 1) or (row blocks, column blocks). `dtype` is what the values
    were made from, and what they come back as by default. With a `rotation`, the codes are of values that were rotated
    in groups of that many along each row.
    """

    __module__ = "onepass"  # what pickles record; this file may move
    rotation: int | None = None  # also for pickles that have none

    def __init__(
        self,
        codes: Tensor,
        scale: Tensor,
        per: Per,
        *,
        dtype: torch.dtype = torch.bfloat16,
        rotation: int | None = None,
    ) -> None:
        checks.dtype("dtype", dtype, checks.FLOATS)
        self.codes, self.scale, self.dtype, self.rotation = codes, scale, dtype, rotation
        self.per: Per = per if isinstance(per, str) else group_of(per)
        checked_group("", self)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot read FP8 tensors back, so such codes travel as bytes."""
        if getattr(self.codes, "dtype", None) not in (torch.float8_e4m3fn, torch.float8_e5m2):
            return vars(self)
        return {**vars(self), "codes": self.codes.view(torch.uint8), "code_type": self.codes.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "code_type" in state:
            self.codes = self.codes.view(vars(self).pop("code_type"))

    def __repr__(self) -> str:
        rest = f"dtype={self.dtype}" + f", rotation={self.rotation}" * bool(self.rotation)
        return f"Quantized({self.codes.dtype}, shape={tuple(self.shape)}, per={self.per!r}, {rest})"


def checked_group(name: str, value: Any) -> tuple[int, int]:
    """The group of a Quantized argument. Its fields can be assigned to, so each use checks them again."""
    if not isinstance(value, Quantized):
        raise TypeError(f"{name} must be a Quantized, as onepass.quantize returns, got {type(value).__name__}")
    prefix, group = name and name + ".", group_of(value.per)
    checks.tensor(prefix + "codes", value.codes, CODE_TYPES)
    shape = scale_shape(value.codes.shape, group)
    checks.companion(prefix + "scale", value.scale, (torch.float32,), shape, prefix + "codes", value.codes)
    check_rotation(prefix + "rotation", value.rotation, value.codes.shape, group)
    return group


def unchecked(codes: Tensor, scale: Tensor, per: Per, dtype: torch.dtype, rotation: int | None = None) -> Quantized:
    """For results that are right by construction, and for pytrees, whose leaves need not be tensors."""
    made = object.__new__(Quantized)
    made.codes, made.scale, made.per, made.dtype, made.rotation = codes, scale, per, dtype, rotation
    return made


def _context(q: Quantized) -> str:
    per = q.per if isinstance(q.per, str) else f"{q.per[0]}x{q.per[1]}"
    return f"{per} {_DTYPE_NAMES[q.dtype]}" + (f" {q.rotation}" if q.rotation else "")


def _unflatten(leaves: Iterable[Any], context: str) -> Quantized:
    (codes, scale), (per, dtype, *rotation) = leaves, context.split()
    return unchecked(codes, scale, _BLOCKS.get(per, per), getattr(torch, dtype), int(rotation[0]) if rotation else None)


_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in checks.FLOATS}
_BLOCKS: dict[str, Per] = {"1x128": (1, 128), "128x128": (128, 128)}

_pytree.register_pytree_node(
    Quantized,
    lambda q: ([q.codes, q.scale], _context(q)),
    _unflatten,
    serialized_type_name="onepass.Quantized",
    flatten_with_keys_fn=lambda q: (
        [(_pytree.GetAttrKey("codes"), q.codes), (_pytree.GetAttrKey("scale"), q.scale)],
        _context(q),
    ),
)
torch.serialization.add_safe_globals([Quantized])
