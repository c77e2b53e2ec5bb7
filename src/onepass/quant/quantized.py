"""The container for codes and their scales."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.quant.constants import BLOCK, Group, Per, check_rotation, checked_per, group_of, scale_shape
from onepass.quant.formats import CODE_TYPES, Format, format_of, format_or_none
from onepass.runtime import checks, layout, shards
from onepass.runtime.compat import pytorch

_SHARD_ALIGNMENT = 16  # codes in each process's part of a row, so that the GEMM reads it in place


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
        self.per: Per = checked_per(per)
        checked_group("", self)

    @property
    def format(self) -> Format:
        """What the codes are. Its `name` is "e4m3", "e5m2" or "int8"."""
        return format_of(self.codes.dtype)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        stored, packing = self.codes.shape, self.format.packing
        return stored if packing == 1 else torch.Size([*stored[:-1], stored[-1] * packing])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Quantized":
        """The same codes and scales on `device`."""
        if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
            hint = ": onepass.dequantize(q, dtype) gives the values" * isinstance(device, torch.dtype)
            raise TypeError(
                f"device must be a torch.device, its name or a GPU's index, got {checks.shown(device)}{hint}"
            )
        codes, scale = (tensor.to(device, non_blocking=non_blocking) for tensor in (self.codes, self.scale))
        return self._with(codes, scale)

    def narrow(self, dim: int, start: int, length: int) -> "Quantized":
        """As `Tensor.narrow`, for a matrix: a view of some rows or columns, which may not cut a block or a rotation."""
        dim, group = self._matrix_dim(dim), checked_group("", self)
        size, step = self.shape[dim], self._step(dim)
        start = checks.count("start", start, size)
        length = checks.count("length", length, size - start)
        for name, value in ("start", start), ("start + length", start + length):
            if value % step and value != size:
                raise ValueError(
                    f"{name} must be a multiple of {step}, as blocks and rotations stay whole, got {value}"
                )
        packing, shared = self.format.packing if dim else 1, group.cols if dim else group.rows
        codes = self.codes.narrow(dim, start // packing, length // packing)
        scale = self.scale.narrow(dim, start // shared, layout.cdiv(length, shared)) if shared else self.scale
        return self._with(codes, scale)

    @staticmethod
    def cat(parts: Sequence["Quantized"]) -> "Quantized":
        """Matrices of one format, one below the other. Parts that already lie so in memory are not copied.

        Scales for the whole tensor become scales by row, of the same values.
        """
        if not isinstance(parts, Sequence) or not parts:
            raise TypeError(f"parts must be a list of one or more Quantized, got {checks.shown(parts)}")
        first, *_ = parts
        for i, part in enumerate(parts):
            checked_group(f"parts[{i}]", part)
            if part.codes.dim() != 2:
                raise checks.ShapeError(f"parts[{i}] must be a matrix, got shape {tuple(part.shape)}")
            if part._kind() != first._kind():
                raise ValueError(f"parts[{i}] must be like {first} on {first.device}, got {part} on {part.device}")
            if i < len(parts) - 1 and len(part.codes) % part._step(0):
                raise ValueError(f"parts[{i}] must have whole blocks of {BLOCK} rows, got {len(part.codes)} rows")
        by_row = first.per == "tensor"
        scales = [part.scale.expand(len(part.codes), 1) if by_row else part.scale for part in parts]
        codes, scale = layout.end_to_end([part.codes for part in parts]), layout.end_to_end(scales)
        return unchecked(codes, scale, "row" if by_row else first.per, first.dtype, first.rotation)

    def shard(self, mesh: Any, dim: int, *, src_data_rank: int | None = 0) -> "Quantized":
        """A matrix cut along `dim` over a one-dimensional `DeviceMesh`: its codes and scales are DTensors."""
        dim, group = self._matrix_dim(dim), checked_group("", self)
        size, step = self.shape[dim], max(self._step(dim), _SHARD_ALIGNMENT if dim else 1)
        if size % (step * mesh.size()):
            name = "in_features" if dim else "out_features"
            raise ValueError(f"{name} must be a multiple of {step} for each of {mesh.size()} processes, got {size}")
        scale_dim = dim if (group.cols if dim else group.rows) else None
        return self._with(
            shards.distributed(self.codes, mesh, dim, src_data_rank),
            shards.distributed(self.scale, mesh, scale_dim, src_data_rank),
        )

    def _with(self, codes: Tensor, scale: Tensor) -> "Quantized":
        return unchecked(codes, scale, self.per, self.dtype, self.rotation)

    def _kind(self) -> tuple[object, ...]:
        """What matrices must share to be joined."""
        return self.format, checked_per(self.per), self.rotation, self.dtype, self.shape[-1], self.device

    def _matrix_dim(self, dim: int) -> int:
        if self.codes.dim() != 2:
            raise checks.ShapeError(f"a Quantized must be a matrix to be cut, got shape {tuple(self.shape)}")
        return checks.count("dim", dim, most=1, least=-2) % 2

    def _step(self, dim: int) -> int:
        """A matrix can be cut along `dim` at the multiples of this."""
        group = group_of(self.per)
        return max(group.cols, self.rotation or 1, self.format.packing) if dim else max(group.rows, 1)

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot read FP8 tensors back, so such codes travel as bytes."""
        format = format_or_none(getattr(self.codes, "dtype", None))  # a pytree's leaves need not be tensors
        if format is None or format.integer:
            return vars(self)
        return {**vars(self), "codes": self.codes.view(torch.uint8), "code_type": self.codes.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "code_type" in state:
            self.codes = self.codes.view(vars(self).pop("code_type"))

    def __repr__(self) -> str:
        rest = f"dtype={self.dtype}" + f", rotation={self.rotation}" * bool(self.rotation)
        return f"Quantized({self.codes.dtype}, shape={tuple(self.shape)}, per={self.per!r}, {rest})"


def checked_group(name: str, value: Any) -> Group:
    """The group of a Quantized argument. Its fields can be assigned to, so each use checks them again."""
    if not isinstance(value, Quantized):
        raise TypeError(f"{name} must be a Quantized, as onepass.quantize returns, got {type(value).__name__}")
    prefix, group = name and name + ".", group_of(value.per)
    checks.tensor(prefix + "codes", value.codes, CODE_TYPES)
    shape, scale_dtypes = value.shape, (value.format.scale_dtype,)
    checks.companion(
        prefix + "scale", value.scale, scale_dtypes, scale_shape(shape, group), prefix + "codes", value.codes
    )
    check_rotation(prefix + "rotation", value.rotation, shape, group)
    return group


def unchecked(codes: Tensor, scale: Tensor, per: Per, dtype: torch.dtype, rotation: int | None = None) -> Quantized:
    """For results that are right by construction, and for pytrees, whose leaves need not be tensors."""
    made = object.__new__(Quantized)
    made.codes, made.scale, made.per, made.dtype, made.rotation = codes, scale, per, dtype, rotation
    return made


def _context(q: Quantized) -> str:
    """All but the tensors, as exported programs store it."""
    per = q.per if isinstance(q.per, str) else "x".join([str(size) for size in q.per])
    return f"{per} {_DTYPE_NAMES[q.dtype]}" + (f" {q.rotation}" if q.rotation else "")


def _unflatten(leaves: Iterable[Any], context: str) -> Quantized:
    (codes, scale), (per, dtype, *rotation) = leaves, context.split()
    return unchecked(codes, scale, _BLOCKS.get(per, per), getattr(torch, dtype), int(*rotation) if rotation else None)


_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in checks.FLOATS}
_BLOCKS: dict[str, Per] = {f"{rows}x{BLOCK}": (rows, BLOCK) for rows in (1, BLOCK)}

pytorch.register_container(Quantized, "onepass.Quantized", ("codes", "scale"), _context, _unflatten)
torch.serialization.add_safe_globals([Quantized])
