"""The GEMM's Triton backend."""

from onepass.gemm.gpu.grouped import grouped_input_gradient, grouped_linear
from onepass.gemm.gpu.launcher import low_rank_linear, scaled_linear
from onepass.gemm.gpu.packed import packed_linear
from onepass.gemm.gpu.reorder import reorder

__all__ = ["grouped_input_gradient", "grouped_linear", "low_rank_linear", "packed_linear", "reorder", "scaled_linear"]
