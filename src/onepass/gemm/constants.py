"""Limits of the product."""

MAX_INT32_TERMS = (2**31 - 1) // 128**2  # longer INT8 sums could overflow 32 bits, and move to 64
MAX_SIZE = 2**31 - 2**16  # of M, N and K; rows and columns are numbered in 32 bits
WORKSPACE_SUMS = 1 << 22  # partial sums that a product may leave for its finishing kernel
MAX_CODES = 2**36  # in one operand, so that its block scales are numbered in 32 bits

OVERLAPPED_STEPS = 3  # of 128 terms, at each end of a Hopper tile whose epilogue overlaps its products
