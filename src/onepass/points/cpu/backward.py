"""Sending each pooled value's gradient to the point that won it, and to the position term's weight."""

import numpy as np
import torch
from torch import Tensor

from onepass.runtime import layout
from onepass.runtime.cpu.compile import Array, array, kernel
from onepass.runtime.cpu.math import widen
from onepass.runtime.cpu.threads import spread

STRIP = 16  # channels that one thread of a backward owns: a cache line of float32


@kernel
def pool_scatter(begin: int, end: int, grad: Array, winners: Array, total: Array, M: int, C: int, stride: int) -> None:
    """An item is a strip of channels, so threads share nothing and sums keep their order."""
    left, right = begin * STRIP, min(end * STRIP, C)
    for q in range(M):
        for c in range(left, right):
            if winners[q * C + c] >= 0:
                total[np.int64(winners[q * C + c]) * C + c] += widen(grad[q * stride + c])


def pool_balls_backward(grad: Tensor, winners: Tensor, rows: int, d_features: Tensor) -> None:
    with layout.summed_into(d_features) as total:
        if grad.numel():
            M, C = grad.numel() // grad.shape[-1], grad.shape[-1]
            grad, stride = layout.rows(grad, C)
            spread(
                pool_scatter, layout.cdiv(C, STRIP), 8 * M * STRIP, *map(array, (grad, winners, total)), M, C, stride
            )


@kernel
def pool_moments(
    begin: int,
    end: int,
    grad: Array,
    winners: Array,
    points: Array,
    queries: Array,
    sums: Array,
    M: int,
    C: int,
    stride: int,
    axes: int,
) -> None:
    for q in range(M):
        for c in range(begin * STRIP, min(end * STRIP, C)):
            winner = np.int64(winners[q * C + c])
            for axis in range(axes if winner >= 0 else 0):
                offset = points[axes * winner + axis] - queries[axes * q + axis]
                sums[axis * C + c] += np.float64(grad[q * stride + c]) * offset


def pool_balls_weight_backward(
    grad: Tensor, winners: Tensor, points: Tensor, queries: Tensor, d_weight: Tensor
) -> None:
    sums, (axes, C) = torch.zeros_like(d_weight, dtype=torch.float64), d_weight.shape
    if grad.numel():
        M, (grad, stride) = grad.numel() // C, layout.rows(grad, C)
        arrays = map(array, (grad, winners, layout.packed(points), layout.packed(queries), sums))
        spread(pool_moments, layout.cdiv(C, STRIP), 16 * M * STRIP, *arrays, M, C, stride, axes)
    d_weight.copy_(sums)
