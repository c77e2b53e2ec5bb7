"""Limits of the GEMM."""

import torch

MAX_INT32_K = torch.iinfo(torch.int32).max // torch.iinfo(torch.int8).min ** 2  # longer INT8 sums move to 64 bits
MAX_SIZE = 2**31 - 2**16  # of M, N and K; rows and columns are numbered in 32 bits
MAX_WORKSPACE = 1 << 22  # accumulators that a split-K GEMM may leave for its finishing kernel
MAX_CODES = 2**36  # in one operand, so that its block scales are numbered in 32 bits
MAX_GROUPS = 4096  # whose offsets one program holds

OVERLAPPED_STEPS = 3  # pipeline stages at each end of a Hopper tile whose epilogue overlaps its main loop
