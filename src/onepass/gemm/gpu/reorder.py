"""Putting the columns of `a` in the order of a weight's. PyTorch's gather takes as long as a GEMM of one row.

An index that is no column gives NaN: on a GPU, nothing has read the order to check it.
"""

from collections.abc import Callable

import triton
import triton.language as tl

from onepass.gemm.arguments import ReorderArgs, ReorderResults
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin, prefetch
from onepass.runtime.layout import cdiv, next_power_of_2

_FEW_ROWS = 16
_LONGEST_HELD_ROW = 32768  # of 16-bit values, in the 64 KiB of shared memory that every GPU has


@triton.jit
def gemm_reorder(
    a: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    K: tl.tensor,
    stride: tl.tensor,
    COLS: tl.constexpr,
    HOLDS_ROW: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    across = tl.cdiv(K, COLS)
    row, cols = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    if STARTS_EARLY:
        prefetch(order + tl.minimum(cols, K - 1))
    begin()
    taken = tl.load(order + cols, cols < K, -1)
    exists = (taken >= 0) & (taken < K)
    if HOLDS_ROW:
        values = tl.gather(tl.load(a + row * stride + cols, cols < K), tl.where(exists, taken, 0), 0)
    else:
        values = tl.load(a + row * stride + taken, exists)
    tl.store(out + row * K + cols, tl.where(exists, values, float("nan")), cols < K)


@prepared
def _reordering(index: int, M: int, K: int, stride: int) -> Launch:
    gpu, holds_row = device.facts(index), M > _FEW_ROWS and K <= _LONGEST_HELD_ROW
    if holds_row:
        cols, reason = next_power_of_2(K), "each row is read once, and gathered in shared memory"
    else:
        cols, reason = 128 if M <= _FEW_ROWS else 1024, "few rows, or long ones: programs share out the columns"
    warps, early = min(max(cols // 8, 128), 1024) // gpu.warp, gpu.sm >= 90 and M <= _FEW_ROWS
    grid = (M * cdiv(K, cols),)
    return Launch(
        gemm_reorder,
        index,
        grid,
        reason,
        K,
        stride,
        COLS=cols,
        HOLDS_ROW=holds_row,
        STARTS_EARLY=early,
        num_warps=warps,
    )


def reorder(args: ReorderArgs, results: ReorderResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    K = len(args.order)
    stride, _ = layout.row_strides(args, K)
    launch = _reordering(args.a.get_device(), args.a.numel() // K, K, stride)
    return layout.reading_rows(launch.bind(*args, *results), args, K)
