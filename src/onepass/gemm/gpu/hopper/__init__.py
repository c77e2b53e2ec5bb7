"""The GEMM kernel for Hopper, in Gluon: persistent and warp-specialised, one source for FP8 and INT8.

One producer warp fills a pipeline of shared-memory stages by TMA. Each consumer warpgroup multiplies 64 rows of X by
one or two parts of Y, a block of K at a time. X is `a` and Y is `w`; they swap when M is small, and when `a` has 16
bits. Results leave through shared memory by TMA, while the next tile is already being multiplied. Gluon 3.6 has no
multicast.
"""
