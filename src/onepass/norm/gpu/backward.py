"""The backward kernels of the norms."""

import math

import triton
import triton.language as tl
from torch import Tensor

from onepass.norm import plan
from onepass.norm.gpu.rows import columns, read, row_sums, shrink_factor, split_mean
from onepass.runtime import device, layout
from onepass.runtime.gpu_math import aligned, begin, widen
from onepass.runtime.launch import Launch, prepared


@triton.jit
def _fetch(x: tl.tensor, stats: tl.tensor, rows: tl.tensor, stride: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Each row's first element, and its two saved numbers."""
    at = stats + 2 * rows
    return tl.load(x + rows * stride, live, 0.0), tl.load(at, live, 0.0), tl.load(at + 1, live, 0.0)


@triton.jit
def _recall(fetched: tl.tuple) -> tl.tuple:
    """What `_normed` needs, and the true inverse deviation."""
    first, mean, signed = fetched
    factor, rstd = tl.where(signed < 0, shrink_factor(signed), 1.0), tl.abs(signed)
    centre, rest = split_mean(widen(first) * factor, mean)
    return (factor[:, None], -centre[:, None], rstd[:, None], (-rest * rstd)[:, None]), (rstd * factor)[:, None]


@triton.jit
def _normed(x: tl.tensor, recalled: tl.tuple, cols: tl.tensor, mask: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    normed = tl.fma(tl.fma(read(x, cols, mask), recalled[0], recalled[1]), recalled[2], recalled[3])
    return tl.where(mask, normed, 0.0) if EDGE else normed  # past the edge it could overflow, and 0 * inf is NaN


@triton.jit
def _column_sums(tile: tl.tensor) -> tl.tensor:
    """By halving. `tl.sum(tile, 0)` across warps meets 32-way bank conflicts, which cost up to 20 µs on an H100."""
    if tile.shape[0] == 1:
        return tl.sum(tile, 0)
    else:
        top, bottom = tl.split(tl.permute(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), (1, 2, 0)))
        return _column_sums(top + bottom)


@triton.jit
def norm_row_sums(
    dy: tl.tensor, x: tl.tensor, weight: tl.tensor, stats: tl.tensor, sums: tl.tensor,
    N: tl.tensor, dy_stride: tl.tensor, x_stride: tl.tensor, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """The two sums over a long row that every element of its input gradient needs."""
    begin()
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    live = row >= 0
    recalled, rstd = _recall(_fetch(x, stats, row, x_stride, live))
    dy, x = dy + row[:, None] * aligned(dy_stride, ALIGN), x + row[:, None] * aligned(x_stride, ALIGN)
    plain, weighted = tl.zeros((1, BLOCK), rstd.dtype), tl.zeros((1, BLOCK), rstd.dtype)
    for start in range(0, N, BLOCK):
        cols, mask = columns(start, live, aligned(N, ALIGN), BLOCK, True)
        g = read(dy, cols, mask)
        if weight is not None:
            g *= read(weight, cols, mask)
        plain, weighted = plain + g, tl.fma(g, _normed(x, recalled, cols, mask, True), weighted)
    plain, weighted = row_sums(plain, weighted)
    tl.store(sums + 2 * row, plain)
    tl.store(sums + 2 * row + 1, weighted)


@triton.jit(do_not_specialize=["M"])
def norm_backward(
    dy: tl.tensor, x: tl.tensor, weight: tl.tensor, stats: tl.tensor, sums: tl.tensor, dx: tl.tensor,
    partials: tl.tensor, M: tl.tensor, N: tl.tensor, dy_stride: tl.tensor, x_stride: tl.tensor, per_N: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, STAGES: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """Each program walks its share of the rows, and leaves its part of the weight and bias gradients in `partials`."""
    begin()
    COMPUTE: tl.constexpr = stats.dtype.element_ty
    N, per_N = aligned(N, ALIGN), tl.full((), per_N, COMPUTE)
    left = tl.program_id(0) * (BLOCK * CHUNKS)
    always = tl.full((ROWS,), True, tl.int1)
    weights, d_weight, d_bias = (), (), ()
    for i in tl.static_range(CHUNKS):
        cols, mask = columns(left + i * BLOCK, always, N, BLOCK, i == CHUNKS - 1)
        weights += (read(weight, cols, mask) if weight is not None else tl.full((ROWS, BLOCK), 1.0, COMPUTE),)
        d_weight += (tl.zeros((ROWS, BLOCK), COMPUTE),)
        d_bias += (tl.zeros((ROWS, BLOCK), COMPUTE),)

    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    fetched = _fetch(x, stats, rows, x_stride, rows < M)
    steps = tl.cast((M - 1) // ROWS + 1, tl.int32)
    for step in tl.range(tl.program_id(1), steps, tl.num_programs(1), num_stages=STAGES):
        rows = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)
        x_rows, live, ahead = x + rows[:, None] * aligned(x_stride, ALIGN), rows < M, rows + tl.num_programs(1) * ROWS
        recalled, rstd = _recall(fetched)
        fetched = _fetch(x, stats, ahead, x_stride, ahead < M)  # by hand: Triton cannot pipeline a 16-bit load
        normed, g, next_d_weight, next_d_bias = (), (), (), ()
        for i in tl.static_range(CHUNKS):
            cols, mask = columns(left + i * BLOCK, live, N, BLOCK, i == CHUNKS - 1)
            grad = read(dy + rows[:, None] * aligned(dy_stride, ALIGN), cols, mask)
            normed += (_normed(x_rows, recalled, cols, mask, i == CHUNKS - 1),)
            g += (grad * weights[i],)
            next_d_weight += (tl.fma(grad, normed[i], d_weight[i]),)
            next_d_bias += (d_bias[i] + grad,)
        d_weight, d_bias = next_d_weight, next_d_bias

        if dx is not None:
            if sums is None:
                plain, weighted = g[0], g[0] * normed[0]
                for i in tl.static_range(1, CHUNKS):
                    plain, weighted = plain + g[i], tl.fma(g[i], normed[i], weighted)
                plain, weighted = row_sums(plain, weighted)
            else:
                plain, weighted = tl.load(sums + 2 * rows, live, 0.0), tl.load(sums + 2 * rows + 1, live, 0.0)
            mean, slope = (plain * per_N)[:, None], (-weighted * per_N)[:, None]
            for i in tl.static_range(CHUNKS):
                cols, mask = columns(left + i * BLOCK, live, N, BLOCK, i == CHUNKS - 1)
                tl.store(dx + rows[:, None] * N + cols, tl.fma(normed[i], slope, g[i] - mean) * rstd, mask)

    if partials is not None:
        mine = partials + tl.program_id(1).to(tl.int64) * 2 * N
        for i in tl.static_range(CHUNKS):
            at = left + i * BLOCK + tl.arange(0, BLOCK)
            tl.store(mine + at, _column_sums(d_weight[i]), at < N)
            tl.store(mine + N + at, _column_sums(d_bias[i]), at < N)


@triton.jit(do_not_specialize=["count"])
def norm_parameter_grads(
    partials: tl.tensor, d_weight: tl.tensor, d_bias: tl.tensor, count: tl.tensor, N: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the programs' parts, in a fixed order, and round once."""
    begin()
    which, cols = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), partials.dtype.element_ty)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)[:, None]
        total += tl.load(partials + (2 * rows + which) * N + cols[None, :], (rows < count) & (cols < N)[None, :], 0.0)
    summed = tl.sum(total, 0)
    if d_weight is not None:
        tl.store(d_weight + cols, summed, (cols < N) & (which == 0))
    if d_bias is not None:
        tl.store(d_bias + cols, summed, (cols < N) & (which == 1))


@prepared
def _launches(
    index: int, itemsize: int, M: int, N: int, dy_stride: int, x_stride: int
) -> tuple[Launch | None, Launch, Launch]:
    gpu = device.facts(index)
    chosen, adding = plan.backward(M, N, itemsize, gpu), plan.parameter_grads(N)
    align, strips = layout.alignment(N, dy_stride, x_stride), layout.cdiv(N, chosen.block * chosen.chunks)
    sums = Launch(
        norm_row_sums, index, (M,), chosen.reason, N, dy_stride, x_stride, BLOCK=4096, ALIGN=align, num_warps=8
    )
    main = Launch(
        norm_backward, index, (strips, chosen.programs), chosen.reason, M, N, dy_stride, x_stride, 1 / N,
        **chosen.constants, STAGES=chosen.stages, ALIGN=align, overlap=False,
    )  # fmt: skip
    finish = Launch(
        norm_parameter_grads, index, (layout.cdiv(N, adding.block), 2), adding.reason, chosen.programs, N,
        **adding.constants,
    )  # fmt: skip
    return sums if strips > 1 else None, main, finish


def layer_norm_backward(
    grad: Tensor, input: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dims: int, eps: float,
    wanted: list[bool], d_input: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    if input.numel() == 0:
        layout.zero(d_weight, d_bias)
        return
    N = math.prod(input.shape[-dims:])
    (dy, dy_stride), (x, x_stride), weight = layout.rows(grad, N), layout.rows(input, N), layout.packed(weight)
    itemsize = max(x.element_size(), dy.element_size())
    summing, main, finish = _launches(x.get_device(), itemsize, x.numel() // N, N, dy_stride, x_stride)
    sums = partials = None
    if summing is not None and d_input is not None:
        sums = stats.new_empty(stats.shape)
        summing(dy, x, weight, stats, sums)
    if d_weight is not None or d_bias is not None:
        partials = stats.new_empty((main.grid[1], 2, N))
    main(dy, x, weight, stats, sums, d_input, partials)
    if partials is not None:
        finish(partials, d_weight, d_bias)
