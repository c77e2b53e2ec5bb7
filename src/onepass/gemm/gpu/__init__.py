"""The GEMM's Triton backend."""

from onepass.gemm.gpu.launcher import low_rank_linear, scaled_linear

__all__ = ["low_rank_linear", "scaled_linear"]
