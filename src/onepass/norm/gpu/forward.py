"""The forward kernel of the norms."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.norm import plan
from onepass.norm.gpu.rows import columns, read, row_sums, shrink_factor, split_mean
from onepass.runtime import device, layout
from onepass.runtime.gpu_math import aligned, begin, constant, divide, widen
from onepass.runtime.launch import Launch, prepared


@triton.jit
def _inverse_deviation(variance: tl.tensor, eps: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if variance.dtype == tl.float64:
        return 1.0 / tl.sqrt(variance + eps)
    elif PRECISE:
        return divide(constant(1.0, variance), tl.sqrt_rn(variance + eps))
    else:
        return tl.rsqrt(variance + eps)


@triton.jit
def _affine(
    centred: tl.tensor, rest: tl.tensor, rstd: tl.tensor, weight: tl.tensor, bias: tl.tensor, cols: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    normed = tl.fma(centred, rstd[:, None], (-rest * rstd)[:, None])
    if bias is None:
        return normed if weight is None else normed * read(weight, cols, mask)
    else:
        return tl.fma(
            normed, constant(1.0, normed) if weight is None else read(weight, cols, mask), read(bias, cols, mask)
        )


@triton.jit
def _hold(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, live: tl.tensor, N: tl.tensor, per_N: tl.tensor,
    eps: tl.tensor, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Normalise rows that fit in registers. Returns their statistics, and which rows overflowed and were left out."""
    PRECISE: tl.constexpr = y.dtype.element_ty.primitive_bitwidth > 16
    first = widen(tl.load(x, live, 0.0))
    pieces = ()
    for i in tl.static_range(CHUNKS):
        cols, mask = columns(i * BLOCK, live, N, BLOCK, i == CHUNKS - 1)
        pieces += (widen(tl.load(x[:, None] + cols, mask, 0.0, eviction_policy="evict_first")),)
    total = tl.where(mask, pieces[CHUNKS - 1] - first[:, None], 0.0)
    for i in tl.static_range(CHUNKS - 1):
        total += pieces[i] - first[:, None]
    centre, rest = split_mean(first, tl.sum(total, 1) * per_N)

    total = tl.where(mask, pieces[CHUNKS - 1] - centre[:, None], 0.0)
    squares = total * total
    for i in tl.static_range(CHUNKS - 1):
        centred = pieces[i] - centre[:, None]
        total, squares = total + centred, tl.fma(centred, centred, squares)
    if PRECISE:  # the first sum's rounding would show in the result
        rest, squares = row_sums(total, squares)
        rest *= per_N
    else:
        squares = tl.sum(squares, 1)
    rstd = _inverse_deviation(tl.maximum(squares * per_N - rest * rest, 0.0), eps, PRECISE)

    fits = squares < float("inf")
    results = ()
    for i in tl.static_range(CHUNKS):  # all loads before any store, which they could not overtake
        cols, mask = columns(i * BLOCK, live, N, BLOCK, i == CHUNKS - 1)
        results += (_affine(pieces[i] - centre[:, None], rest, rstd, weight, bias, cols, mask),)
    for i in tl.static_range(CHUNKS):
        cols, mask = columns(i * BLOCK, live & fits, N, BLOCK, i == CHUNKS - 1)
        tl.store(y[:, None] + cols, results[i], mask)
    return (centre - first) + rest, rstd, live & ~fits


@triton.jit
def _stream(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, live: tl.tensor, N: tl.tensor, per_N: tl.tensor,
    eps: tl.tensor, BLOCK: tl.constexpr, SHRUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `_hold`, for rows of any length. The second and third reads usually come from the cache."""
    factor = shrink_factor(eps) if SHRUNK else 1.0
    first = widen(tl.load(x, live, 0.0)) * factor
    total = tl.zeros((live.shape[0], BLOCK), first.dtype)
    for start in range(0, N, BLOCK):
        cols, mask = columns(start, live, N, BLOCK, True)
        total += tl.where(mask, read(x[:, None], cols, mask) * factor - first[:, None], 0.0)
    centre = first + tl.sum(total, 1) * per_N

    total, squares = tl.zeros_like(total), tl.zeros_like(total)
    for start in range(0, N, BLOCK):
        cols, mask = columns(start, live, N, BLOCK, True)
        centred = tl.where(mask, read(x[:, None], cols, mask) * factor - centre[:, None], 0.0)
        total, squares = total + centred, tl.fma(centred, centred, squares)
    rest, squares = row_sums(total, squares)
    rest *= per_N
    rstd = _inverse_deviation(tl.maximum(squares * per_N - rest * rest, 0.0), eps * factor * factor, True)

    written = live if SHRUNK else live & (squares < float("inf"))
    for start in range(0, N, BLOCK):
        cols, mask = columns(start, written, N, BLOCK, True)
        centred = read(x[:, None], cols, mask) * factor - centre[:, None]
        tl.store(y[:, None] + cols, _affine(centred, rest, rstd, weight, bias, cols, mask), mask)
    return (centre - first) + rest, rstd, live & ~written


@triton.jit
def _save(stats: tl.tensor, rows: tl.tensor, mean: tl.tensor, rstd: tl.tensor, mask: tl.tensor) -> None:
    if stats is not None:
        tl.store(stats + 2 * rows[:, None] + tl.arange(0, 2)[None, :], tl.join(mean, rstd), mask[:, None])


@triton.jit(do_not_specialize=["M"])
def norm_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, stats: tl.tensor,
    M: tl.tensor, N: tl.tensor, stride: tl.tensor, per_N: tl.float64, eps: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    COMPUTE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    N, per_N, eps = aligned(N, ALIGN), tl.full((), per_N, COMPUTE), tl.full((), eps, COMPUTE)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    stride, live = aligned(stride, ALIGN), rows < M
    if CHUNKS > 0:
        mean, rstd, left = _hold(x + rows * stride, weight, bias, y + rows * N, live, N, per_N, eps, BLOCK, CHUNKS)
    else:
        mean, rstd, left = _stream(x + rows * stride, weight, bias, y + rows * N, live, N, per_N, eps, BLOCK, False)
    _save(stats, rows, mean, rstd, live & ~left)
    # Rare: values near the type's limit, infinities and NaN. A row at a time, so that it adds no registers.
    pending = tl.where(left, tl.arange(0, ROWS), -1)
    last = tl.max(pending, 0)
    while last >= 0:
        row = tl.program_id(0).to(tl.int64) * ROWS + last + tl.arange(0, 1)
        shrunk = _stream(x + row * stride, weight, bias, y + row * N, row < M, N, per_N, eps, 512, True)
        _save(stats, row, shrunk[0], -shrunk[1], row < M)
        last = tl.max(tl.where(pending < last, pending, -1), 0)


@prepared
def _launch(index: int, itemsize: int, M: int, N: int, stride: int, eps: float) -> Launch:
    chosen = plan.forward(N, itemsize, device.facts(index))
    return Launch(
        norm_forward, index, (layout.cdiv(M, chosen.rows),), chosen.reason, M, N, stride, 1 / N, eps,
        **chosen.constants, ALIGN=layout.alignment(N, stride),
    )  # fmt: skip


def layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, dtype: torch.dtype, keep: bool,
    output: Tensor, stats: Tensor | None,
) -> None:  # fmt: skip
    if size := input.numel():
        N = math.prod(input.shape[-dims:])
        x, stride = layout.rows(input, N)
        launch = _launch(x.get_device(), x.element_size(), size // N, N, stride, eps)
        launch(x, layout.packed(weight), layout.packed(bias), output, stats)
    else:
        layout.zero(stats)


def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
    layer_norm(input, weight, bias, 1, eps, output.dtype, False, output, None)
