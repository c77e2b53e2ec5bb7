"""GEMMs of quantised matrices, with the work around them fused in."""

from onepass.gemm.ops import scaled_linear

__all__ = ["scaled_linear"]
