"""The container for codes and their scales."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from onepass.quant.constants import BLOCK, Group, Per, check_rotation, checked_per, group_of, scale_shape
from onepass.quant.formats import CODE_TYPES, INT4, INT4_SCALES, NVFP4, Format, format_for, is_packed
from onepass.quant.packed.arguments import MULTIPLE, Packed
from onepass.runtime import checks, layout, shards
from onepass.runtime.compat import pytorch

OPTIONAL = ("zero_point", "global_scale", "order")  # tensors, of the packed formats alone
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)
_SHARD_ALIGNMENT = 16  # codes in each process's part of a row, so that the GEMM reads it in place


class Quantized:
    """`codes` that stand for `codes * scale`.

    `per` says which values share a scale: "tensor", "row", or a block of (1, 128) or (128, 128); leading dimensions
    count as rows. `scale` is float32, of shape (), (..., 1) or (row blocks, column blocks). `dtype` is what the values
    were made from, and what they come back as by default. With a `rotation`, the codes are of values that were rotated
    in groups of that many along each row.

    The packed formats have `per=(1, size)` and a `scale` of shape (..., groups), whose dtype tells them apart. INT4 may
    have a uint8 `zero_point` of that shape, and NVFP4 has a float32 `global_scale` of shape (..., 1). With an `order`,
    column i of the codes is column `order[i]` of the values.
    """

    __module__ = "onepass"  # what pickles record; this file may move
    rotation: int | None = None  # also for pickles that have none
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    order: Tensor | None = None

    def __init__(
        self,
        codes: Tensor,
        scale: Tensor,
        per: Per,
        *,
        dtype: torch.dtype = torch.bfloat16,
        rotation: int | None = None,
        zero_point: Tensor | None = None,
        global_scale: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        checks.dtype("dtype", dtype, checks.FLOATS)
        self.codes, self.scale, self.dtype, self.rotation = codes, scale, dtype, rotation
        self.per: Per = tuple(per) if is_packed(codes, scale) and isinstance(per, (list, tuple)) else checked_per(per)  # type: ignore[assignment]
        if isinstance(global_scale, Tensor) and isinstance(codes, Tensor) and global_scale.dim() == 0:
            global_scale = global_scale.expand(*codes.shape[:-1], 1).contiguous()
        if zero_point is not None:  # one by one, as PyTorch 2.11 cannot trace an update of `vars(self)`
            self.zero_point = zero_point
        if global_scale is not None:
            self.global_scale = global_scale
        if order is not None:
            self.order = order
        checked_group("", self)
        if (
            order is not None
            and order.is_cpu
            and not torch.equal(order.sort().values, torch.arange(len(order)).to(order))
        ):
            raise ValueError(f"order must hold each column from 0 to {len(order) - 1} once")

    @property
    def format(self) -> Format:
        """What the codes are. Its `name` is "e4m3", "e5m2", "int8", "int4", "nvfp4", "mxfp4" or "mxfp8"."""
        return format_for(self.codes.dtype, getattr(self.scale, "dtype", None))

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
        return self._with({name: each.to(device, non_blocking=non_blocking) for name, each in self._tensors().items()})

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
        tensors = self._tensors()
        for name, shared in self._spans(dim, group).items():
            tensors[name] = tensors[name].narrow(dim, start // shared, layout.cdiv(length, shared))
        return self._with(tensors)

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
            if first.order is not None and not torch.equal(first.order, cast(Tensor, part.order)):
                raise ValueError(f"parts[{i}] must have the order of parts[0]")
        if first.per == "tensor":
            parts = [unchecked(q.codes, q.scale.expand(len(q.codes), 1), "row", q.dtype, q.rotation) for q in parts]
        names, tensors = parts[0]._spans(0, checked_group("", parts[0])), first._tensors()
        return parts[0]._with(tensors | {name: layout.end_to_end([getattr(q, name) for q in parts]) for name in names})

    def shard(self, mesh: Any, dim: int, *, src_data_rank: int | None = 0) -> "Quantized":
        """A matrix cut along `dim` over a one-dimensional `DeviceMesh`: its codes and scales are DTensors."""
        dim, group = self._matrix_dim(dim), checked_group("", self)
        size, step = self.shape[dim], max(self._step(dim), _SHARD_ALIGNMENT if dim else 1)
        if size % (step * mesh.size()):
            name = "in_features" if dim else "out_features"
            raise ValueError(f"{name} must be a multiple of {step} for each of {mesh.size()} processes, got {size}")
        cut, tensors = self._spans(dim, group), self._tensors().items()
        return self._with(
            {
                name: shards.distributed(each, mesh, dim if name in cut else None, src_data_rank)
                for name, each in tensors
            }
        )

    def _tensors(self) -> dict[str, Tensor]:
        """Those that it has, by name."""
        present = {name: value for name in OPTIONAL if (value := getattr(self, name)) is not None}
        return {"codes": self.codes, "scale": self.scale, **present}

    def _packed(self) -> Packed:
        return Packed(self.codes, self.scale, self.zero_point, self.global_scale)

    def _with(self, tensors: dict[str, Tensor]) -> "Quantized":
        return assembled(tensors, self.per, self.dtype, self.rotation)

    def _spans(self, dim: int, group: Group) -> dict[str, int]:
        """The tensors that a cut of a matrix along `dim` goes through, and the values that one element spans."""
        if dim and self.order is not None:
            raise ValueError("a Quantized with an order cannot be cut into columns, since each group lies across them")
        shared = group.cols if dim else group.rows
        spans = {
            "codes": self.format.packing if dim else 1,
            "scale": shared,
            "zero_point": shared,
            "global_scale": 1 - dim,
        }
        return {name: span for name, span in spans.items() if span and getattr(self, name) is not None}

    def _kind(self) -> tuple[object, ...]:
        """What matrices must share to be joined."""
        dtypes = [(name, each.dtype) for name, each in self._tensors().items()]
        return dtypes, checked_group("", self), self.rotation, self.dtype, self.shape[-1], self.device

    def _matrix_dim(self, dim: int) -> int:
        if self.codes.dim() != 2:
            raise checks.ShapeError(f"a Quantized must be a matrix to be cut, got shape {tuple(self.shape)}")
        return checks.count("dim", dim, most=1, least=-2) % 2

    def _step(self, dim: int) -> int:
        """A matrix can be cut along `dim` at the multiples of this."""
        group = checked_group("", self)
        return max(group.cols, self.rotation or 1, self.format.packing) if dim else max(group.rows, 1)

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot read FP8 tensors back, so they travel as bytes."""
        state = dict(vars(self))
        for name, note in ("codes", "code_type"), ("scale", "scale_type"):
            if getattr(state[name], "dtype", None) in _FP8:  # a pytree's leaves need not be tensors
                state |= {name: state[name].view(torch.uint8), note: state[name].dtype}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, note in ("codes", "code_type"), ("scale", "scale_type"):
            if note in state:
                setattr(self, name, state[name].view(vars(self).pop(note)))

    def __repr__(self) -> str:
        rest = f"dtype={self.dtype}" + f", rotation={self.rotation}" * bool(self.rotation)
        kind = self.format.name if is_packed(self.codes, self.scale) else self.codes.dtype
        return f"Quantized({kind}, shape={tuple(self.shape)}, per={self.per!r}, {rest})"


def checked_group(name: str, value: Any) -> Group:
    """The group of a Quantized argument. Its fields can be assigned to, so each use checks them again."""
    if not isinstance(value, Quantized):
        raise TypeError(f"{name} must be a Quantized, as onepass.quantize returns, got {type(value).__name__}")
    prefix = name and name + "."
    if is_packed(value.codes, value.scale):
        return _checked_packed(prefix, value)
    group = group_of(value.per)
    checks.tensor(prefix + "codes", value.codes, CODE_TYPES)
    shape, scale_dtypes = value.shape, (value.format.scale_dtype,)
    checks.companion(
        prefix + "scale", value.scale, scale_dtypes, scale_shape(shape, group), prefix + "codes", value.codes
    )
    check_rotation(prefix + "rotation", value.rotation, shape, group)
    _check_absent(prefix, value, *OPTIONAL)
    return group


def _check_absent(prefix: str, value: Quantized, *fields: str) -> None:
    for field in fields:
        if (found := getattr(value, field)) is not None:
            raise ValueError(f"{prefix}{field} must be None for {value.format.label}, got {checks.shown(found)}")


def packed_group(name: str, per: Any, format: Format) -> int:
    allowed = [(1, size) for size in format.groups]
    if not isinstance(per, (tuple, list)) or tuple(per) not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(str, allowed))} for {format.label}, got {per!r}")
    return int(per[1])


def check_packed_shape(name: str, shape: Sequence[int], format: Format) -> None:
    if len(shape) == 0 or shape[-1] % MULTIPLE:
        wanted = f"rows of a multiple of {MULTIPLE} values for {format.label}"
        raise checks.ShapeError(f"{name} must have {wanted}, got shape {tuple(shape)}")


def _checked_packed(prefix: str, value: Quantized) -> Group:
    codes = prefix + "codes", value.codes
    checks.tensor(*codes, (torch.uint8, torch.float8_e4m3fn))
    format = value.format
    check_packed_shape(prefix + "codes", value.shape if value.codes.dim() else (), format)
    (*rows, K), size = value.shape, packed_group(prefix + "per", value.per, format)
    groups, dtypes = (*rows, layout.cdiv(K, size)), INT4_SCALES if format is INT4 else (format.scale_dtype,)
    checks.companion(prefix + "scale", value.scale, dtypes, groups, *codes)
    _check_absent(
        prefix, value, "rotation", *["zero_point"] * (format is not INT4), *["global_scale"] * (format is not NVFP4)
    )
    if value.zero_point is not None:
        checks.companion(prefix + "zero_point", value.zero_point, (torch.uint8,), groups, *codes)
    if format is NVFP4:
        checks.companion(prefix + "global_scale", value.global_scale, (torch.float32,), (*rows, 1), *codes)
    if value.order is not None:
        checks.companion(prefix + "order", value.order, (torch.int32,), (K,), *codes)
    return Group(1, size)


def unchecked(codes: Tensor, scale: Tensor, per: Per, dtype: torch.dtype, rotation: int | None = None) -> Quantized:
    """For results that are right by construction, and for pytrees, whose leaves need not be tensors."""
    made = object.__new__(Quantized)
    made.codes, made.scale, made.per, made.dtype, made.rotation = codes, scale, per, dtype, rotation
    return made


def assembled(tensors: dict[str, Any], per: Per, dtype: torch.dtype, rotation: int | None = None) -> Quantized:
    """`unchecked`, with any of the optional tensors too."""
    made = unchecked(tensors["codes"], tensors["scale"], per, dtype, rotation)
    for name in OPTIONAL:
        if tensors.get(name) is not None:
            setattr(made, name, tensors[name])
    return made


def _optional(q: Quantized) -> list[str]:
    """By what it was given, since a pytree's leaves may be None."""
    return [name for name in OPTIONAL if name in vars(q)]


def _context(q: Quantized) -> str:
    """All but the tensors, as exported programs store it."""
    per = q.per if isinstance(q.per, str) else "x".join([str(size) for size in q.per])
    return " ".join([per, _DTYPE_NAMES[q.dtype], *([str(q.rotation)] if q.rotation else _optional(q))])


def _unflatten(leaves: Iterable[Any], context: str) -> Quantized:
    (codes, scale, *others), (per, dtype, *rest) = leaves, context.split()
    rotation = int(rest[0]) if rest and not others else None
    made = unchecked(codes, scale, _BLOCKS.get(per, per), getattr(torch, dtype), rotation)
    for name, value in zip(rest, others, strict=False):
        setattr(made, name, value)
    return made


_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in checks.FLOATS}
_BLOCKS: dict[str, Per] = {"128x128": (BLOCK, BLOCK), **{f"1x{size}": (1, size) for size in (16, *INT4.groups)}}

pytorch.register_container(
    Quantized, "onepass.Quantized", lambda q: ("codes", "scale", *_optional(q)), _context, _unflatten
)
torch.serialization.add_safe_globals([Quantized])
