"""The product's Triton backend."""

from onepass.gemm.gpu.launcher import scaled_linear

__all__ = ["scaled_linear"]
