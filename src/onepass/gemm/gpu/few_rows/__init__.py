"""4-bit weights and up to 16 rows on NVIDIA GPUs: one kernel, whose weights go straight from memory to `mma.sync`.

Its tensors have a value for each thread: (warps, 8 rows of weights or of `a`, 4 threads along K). The warps share out
K. A thread reads a run of 32 neighbouring codes of a row, and the same 32 values of `a`; their order does not change
the sum. A strip is the 16 rows of weights that one instruction multiplies.
"""
