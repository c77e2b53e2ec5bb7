"""The formats of codes. A new one is a record here, and a decoder in `gpu_math`, `cpu_math` and `reference`.

The packed formats have theirs in `packed/`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch


class Encoding(NamedTuple):
    """A format as Numba kernels take it. It is a run-time value, so one compiled kernel serves both FP8 formats."""

    largest: float
    mantissa: int
    bias: int


@dataclass(frozen=True, eq=False)
class Format:
    """What a code is, and how codes and scales are stored. Triton kernels get it as a compile-time constant."""

    name: str  # selects the decoder
    storage: torch.dtype  # of the tensor that holds the codes
    bits: int  # of one code
    largest: float  # the magnitude at which encoding saturates
    integer: bool
    mantissa: int = 0  # bits of a float
    bias: int = 0  # of a float's exponent
    scale_dtype: torch.dtype = torch.float32
    group: int = 0  # of a packed format: the values that share a scale, unless another size is asked for

    @property
    def groups(self) -> tuple[int, ...]:
        """The sizes that a packed format's groups can have."""
        return (32, 64, 128) if self.integer else (self.group,)

    @property
    def packing(self) -> int:
        """Codes in one stored element, along the last dimension."""
        return 8 * self.storage.itemsize // self.bits

    @property
    def family(self) -> str:
        """As in "INT8" or "FP8". A GEMM multiplies codes of one family."""
        return f"{'INT' if self.integer else 'FP'}{self.bits}"

    @property
    def label(self) -> str:
        return self.name.upper() if self.group else self.family if self.integer else f"{self.family} {self.name}"

    @property
    def input_format(self) -> "Format":
        """For the input of such a weight. e5m2 is for weights that need its range; inputs do better with e4m3."""
        return INT8 if self.integer or self.group else E4M3

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.largest, self.mantissa, self.bias)

    def row_bytes(self, count: int) -> int:
        """The storage of `count` neighbouring codes."""
        return count * self.bits // 8


E4M3 = Format("e4m3", torch.float8_e4m3fn, bits=8, largest=448.0, integer=False, mantissa=3, bias=7)
E5M2 = Format("e5m2", torch.float8_e5m2, bits=8, largest=57344.0, integer=False, mantissa=2, bias=15)
INT8 = Format("int8", torch.int8, bits=8, largest=127.0, integer=True)

E8M0 = torch.float8_e8m0fnu  # a power of two
INT4 = Format("int4", torch.uint8, bits=4, largest=7.0, integer=True, group=128)  # with scales of any float type
NVFP4 = Format("nvfp4", torch.uint8, 4, 6.0, False, mantissa=1, bias=1, scale_dtype=E4M3.storage, group=16)
MXFP4 = replace(NVFP4, name="mxfp4", scale_dtype=E8M0, group=32)
MXFP8 = replace(E4M3, name="mxfp8", scale_dtype=E8M0, group=32)
PACKED = {format.name: format for format in (INT4, NVFP4, MXFP4, MXFP8)}
INT4_SCALES = (torch.bfloat16, torch.float16, torch.float32)
_BY_BOTH_DTYPES = {(format.storage, format.scale_dtype): format for format in PACKED.values()}

# Public functions and operator schemas name an 8-bit format by its dtype. These are the only way from one to the other.
_BY_DTYPE = {format.storage: format for format in (E4M3, E5M2, INT8)}
CODE_TYPES = tuple(_BY_DTYPE)


def format_of(dtype: torch.dtype) -> Format:
    """The format that `dtype`, one of CODE_TYPES, names."""
    return _BY_DTYPE[dtype]


def format_for(codes: torch.dtype, scale: torch.dtype | None) -> Format:
    """Of any format. The packed ones differ in the types of their scales."""
    return _BY_BOTH_DTYPES.get((codes, scale)) or (INT4 if codes == INT4.storage else _BY_DTYPE[codes])  # type: ignore[arg-type]


def is_packed(codes: Any, scale: Any) -> bool:
    """Of tensors that have not been checked."""
    return getattr(codes, "dtype", None) is torch.uint8 or getattr(scale, "dtype", None) is E8M0


def format_or_none(dtype: torch.dtype | None) -> Format | None:
    """The same for a dtype that may be that of plain values."""
    return None if dtype is None else _BY_DTYPE.get(dtype)
