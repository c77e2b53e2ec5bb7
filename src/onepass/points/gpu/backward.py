"""Sending each pooled value's gradient to the point that won it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import reference
from onepass.runtime import control, device, layout, tiling
from onepass.runtime.gpu_math import begin, tile, widen
from onepass.runtime.launch import Launch, prepared


@triton.jit
def pool_scatter(
    grad: tl.tensor, winners: tl.tensor, total: tl.tensor, M: tl.tensor, C: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    rows, cols, _ = tile(tl.program_id(0), M, C, ROWS, BLOCK)
    rows = rows[:, None]
    mask = (rows < M) & (cols < C)
    winner, values = tl.load(winners + rows * C + cols, mask, -1), widen(tl.load(grad + rows * stride + cols, mask))
    tl.atomic_add(total + winner.to(tl.int64) * C + cols, values, winner >= 0, sem="relaxed")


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
