"""Sending each pooled value's gradient to the point that won it, and to the position term's weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import plan, reference
from onepass.runtime import control, device, layout
from onepass.runtime.gpu import tiling
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin, tile, widen


@triton.jit
def pool_scatter(
    grad: tl.tensor,
    winners: tl.tensor,
    total: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    rows, cols, _ = tile(tl.program_id(0), M, C, ROWS, BLOCK)
    rows = rows[:, None]
    mask = (rows < M) & (cols < C)
    winner, values = tl.load(winners + rows * C + cols, mask, -1), widen(tl.load(grad + rows * stride + cols, mask))
    tl.atomic_add(total + winner.to(tl.int64) * C + cols, values, winner >= 0, sem="relaxed")


@triton.jit(do_not_specialize=["M"])
def pool_moments(
    grad: tl.tensor,
    winners: tl.tensor,
    points: tl.tensor,
    queries: tl.tensor,
    parts: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    cols, zero = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.zeros((ROWS, BLOCK), parts.dtype.element_ty)
    sums = (zero, zero, zero) if AXES == 3 else (zero, zero)
    for top in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        rows = (top + tl.arange(0, ROWS)).to(tl.int64)
        winner = tl.load(winners + rows[:, None] * C + cols[None, :], (rows < M)[:, None] & (cols < C)[None, :], -1)
        values, added = (
            tl.load(grad + rows[:, None] * stride + cols[None, :], (rows < M)[:, None] & (cols < C)[None, :]),
            (),
        )
        for axis in tl.static_range(AXES):
            centre = tl.load(queries + AXES * rows + axis, rows < M)
            offset = tl.load(points + AXES * winner.to(tl.int64) + axis, winner >= 0) - centre[:, None]
            added += (sums[axis] + tl.where(winner >= 0, values * offset.to(values.dtype), 0.0),)
        sums = added
    for axis in tl.static_range(AXES):
        tl.store(parts + (tl.program_id(0) * AXES + axis).to(tl.int64) * C + cols, tl.sum(sums[axis], 0), cols < C)


@prepared
def _moments(index: int, M: int, C: int, stride: int, axes: int) -> Launch:
    rows, block = plan.list_tile(C, 4)
    grid = min(layout.cdiv(M, rows), 8 * device.facts(index).units), layout.cdiv(C, block)
    return Launch(
        pool_moments, index, grid, "a partial sum for each program", M, C, stride, AXES=axes, ROWS=rows, BLOCK=block
    )


def pool_balls_weight_backward(
    grad: Tensor, winners: Tensor, points: Tensor, queries: Tensor, d_weight: Tensor
) -> None:
    if grad.numel() == 0:
        d_weight.zero_()
        return
    (grad, stride), (axes, C) = layout.rows(grad, grad.shape[-1]), d_weight.shape
    launch = _moments(grad.get_device(), grad.numel() // C, C, stride, axes)
    parts = d_weight.new_empty(launch.grid[0], axes, C)
    launch(grad, winners, layout.packed(points), layout.packed(queries), parts)
    torch.sum(parts, 0, out=d_weight)


@prepared
def _launch(index: int, M: int, C: int, stride: int) -> Launch:
    tiles = tiling.elementwise(M, C, 4, device.facts(index))
    return Launch(pool_scatter, index, (tiles.programs(M, C),), tiles.reason, M, C, stride, **tiles.constants)


def pool_balls_backward(grad: Tensor, winners: Tensor, rows: int, d_features: Tensor) -> None:
    if torch.are_deterministic_algorithms_enabled():
        control.note_kernel("scatter_add", "PyTorch's sorting scatter, because determinism was asked for", {})
        d_features.copy_(reference.pool_balls_backward(grad.detach(), winners, rows))
        return
    with layout.summed_into(d_features) as total:
        if grad.numel():
            M, C = grad.numel() // grad.shape[-1], grad.shape[-1]
            grad, stride = layout.rows(grad, C)
            _launch(grad.get_device(), M, C, stride)(grad, winners, total)
