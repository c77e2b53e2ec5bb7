"""Putting the columns of `a` in the order of a weight's. PyTorch's gather takes as long as a GEMM of one row."""

from collections.abc import Callable

import triton
import triton.language as tl

from onepass.gemm.arguments import ReorderArgs, ReorderResults
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin
from onepass.runtime.layout import cdiv

_COLS = 512


@triton.jit(do_not_specialize=["M"])
def gemm_reorder(
    a: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """An index that is no column gives NaN: on a GPU, nothing has read `order` to check it."""
    begin()
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    for first in range(tl.program_id(1) * COLS, K, tl.num_programs(1) * COLS):
        cols = first + tl.arange(0, COLS)[None, :]
        taken = tl.load(order + cols, cols < K, -1)
        values = tl.load(a + rows * stride + taken, (rows < M) & (taken >= 0) & (taken < K), float("nan"))
        tl.store(out + rows * K + cols, values, (rows < M) & (cols < K))


@prepared
def _reordering(index: int, M: int, K: int, stride: int) -> Launch:
    if M < 4 * device.facts(index).units:
        rows, across, reason = 1, min(cdiv(K, _COLS), 1024), "few rows: programs share out the columns"
    else:
        rows, across, reason = 2, 1, "a program takes whole rows, which stay in its L1 cache"
    return Launch(gemm_reorder, index, (cdiv(M, rows), across), reason, M, K, stride, ROWS=rows, COLS=_COLS)


def reorder(args: ReorderArgs, results: ReorderResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    K = len(args.order)
    stride, _ = layout.row_strides(args, K)
    launch = _reordering(args.a.get_device(), args.a.numel() // K, K, stride)
    return layout.reading_rows(launch.bind(*args, *results), args, K)
