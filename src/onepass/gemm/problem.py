"""What kind of product is asked for: all that a kernel is compiled for, but the tile."""

from dataclasses import dataclass

from onepass.gemm.constants import MAX_INT32_TERMS
from onepass.quant.formats import Format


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
    low_rank: bool = False  # a product of two thin 16-bit matrices is added to the scaled sums

    @property
    def integer(self) -> bool:
        return self.a is not None and self.a.name == "int8"

    @property
    def blocked(self) -> bool:
        """Whether a scale changes along K, so that it must be applied to each partial sum."""
        return bool(self.a_cols or self.w_cols)

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    def overflows(self, K: int) -> bool:
        """Whether integer sums need more than 32 bits."""
        return self.integer and not self.blocked and K > MAX_INT32_TERMS
