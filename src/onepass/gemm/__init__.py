"""GEMMs of quantised matrices, with the work around them fused in."""

from onepass.gemm.grouped import grouped_linear
from onepass.gemm.ops import scaled_linear

__all__ = ["grouped_linear", "scaled_linear"]
