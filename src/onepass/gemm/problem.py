"""What kind of GEMM is asked for: all that a kernel is compiled for, but the tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from onepass.activation.constants import GATED
from onepass.gemm.constants import MAX_INT32_K
from onepass.quant.formats import Format, format_of, format_or_none


@dataclass(frozen=True)
class Clamp:
    """Makes a gated activation `f(alpha * g) / alpha * (u + shift)`, with g at most `gate` and u within ±`up`."""

    gate: float
    up: float
    alpha: float
    shift: float

    @property
    def name(self) -> str:
        return "_".join(str(value) for value in vars(self).values())


class Activation(NamedTuple):
    """What a GPU's epilogue can do for experts, which is more than `scaled_linear` has names for."""

    function: str  # one of `activation.constants.PLAIN`, or "relu2"
    gated: bool
    clamp: Clamp | None = None


class Packing(NamedTuple):
    format: Format
    group: int


@dataclass(frozen=True)
class Problem:
    """Kernels get this as a compile-time constant. Groups are as in `quant.constants`: 0 means the whole extent."""

    a: Format | None  # None for a 16-bit operand
    w: Format
    a_rows: int = 1
    a_cols: int = 0
    w_rows: int = 1
    w_cols: int = 0
    activation: str | None = None
    gated: bool = False
    out: Format | None = None  # for quantised output
    out_bytes: int = 2
    fast: bool = False
    extras: bool = False  # a gate or a residual
    low_rank: bool = False  # a GEMM of two thin 16-bit matrices is added to the scaled accumulator
    clamp: Clamp | None = None
    w_group: int = 0  # of a packed `w`, which is scaled as it is decoded. Its other scales are then global ones.

    @property
    def integer(self) -> bool:
        return self.a is not None and self.a.integer

    @property
    def blocked(self) -> bool:
        """Whether a scale changes along K, so that it must be applied to each partial sum."""
        return bool(self.a_cols or self.w_cols)

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    def a_bytes(self, count: int) -> int:
        """The storage of `count` elements of `a`."""
        return 2 * count if self.a is None else self.a.row_bytes(count)

    def overflows(self, K: int) -> bool:
        """Whether an integer accumulator needs more than 32 bits."""
        return self.integer and not self.blocked and K > MAX_INT32_K


def describe(
    a: torch.dtype,
    a_group: Sequence[int],
    w: torch.dtype | Packing,
    w_group: Sequence[int],
    activation: str | Activation | None,
    out: torch.dtype,
    fast: bool,
    extras: bool = False,
    low_rank: bool = False,
) -> Problem:
    (a_rows, a_cols), (w_rows, w_cols) = a_group, w_group
    if isinstance(activation, str):
        activation = Activation(GATED.get(activation, activation), activation in GATED)
    function, gated, clamp = activation or (None, False, None)
    return Problem(
        a=format_or_none(a),
        w=w.format if isinstance(w, Packing) else format_of(w),
        a_rows=a_rows,
        a_cols=a_cols,
        w_rows=w_rows,
        w_cols=w_cols,
        activation=function,
        gated=gated,
        out=format_or_none(out),
        out_bytes=out.itemsize,
        fast=fast,
        extras=extras,
        low_rank=low_rank,
        clamp=clamp,
        w_group=w.group if isinstance(w, Packing) else 0,
    )
