"""The activation family's Triton backend."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from onepass.activation import plan
from onepass.activation.gpu_math import gelu_tanh_slope, gelu_tanh_value
from onepass.runtime import device, layout, tiling
from onepass.runtime.gpu_math import aligned, begin, tile, widen
from onepass.runtime.launch import Launch, prepared


@triton.jit
def _forward(x: tl.tensor, y: tl.tensor, mask: tl.tensor) -> None:
    tl.store(y, gelu_tanh_value(widen(tl.load(x, mask))), mask)


@triton.jit
def activation_forward(
    x: tl.tensor, y: tl.tensor, M: tl.tensor, N: tl.tensor, x_stride: tl.tensor, y_stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    rows = rows[:, None]
    x, y = x + rows * aligned(x_stride, ALIGN) + cols, y + rows * aligned(y_stride, ALIGN) + cols
    if whole:
        _forward(x, y, None)
    else:
        _forward(x, y, (rows < M) & (cols < aligned(N, ALIGN)))


@triton.jit
def _backward(dy: tl.tensor, x: tl.tensor, dx: tl.tensor, mask: tl.tensor) -> None:
    grad, value = widen(tl.load(dy, mask)), widen(tl.load(x, mask))
    tl.store(dx, grad * gelu_tanh_slope(value), mask)


@triton.jit
def activation_backward(
    dy: tl.tensor, x: tl.tensor, dx: tl.tensor, M: tl.tensor, N: tl.tensor, dy_stride: tl.tensor, x_stride: tl.tensor,
    dx_stride: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    rows = rows[:, None]
    dy, x = dy + rows * aligned(dy_stride, ALIGN) + cols, x + rows * aligned(x_stride, ALIGN) + cols
    dx += rows * aligned(dx_stride, ALIGN) + cols
    if whole:
        _backward(dy, x, dx, None)
    else:
        _backward(dy, x, dx, (rows < M) & (cols < aligned(N, ALIGN)))


@prepared
def _launch(backward: bool, index: int, itemsize: int, M: int, N: int, *strides: int) -> Launch:
    kernel: Any = activation_backward if backward else activation_forward
    tiles = plan.activation(M, N, itemsize, device.facts(index))
    grid, align = (tiles.programs(M, N),), tiling.row_alignment(M, N, *strides)
    return Launch(kernel, index, grid, tiles.reason, M, N, *strides, **tiles.constants, ALIGN=align)


def _run(backward: bool, *operands: Tensor) -> None:
    if operands[0].numel():
        tensors, M, N, strides = layout.matrix(*layout.in_order_of_last(*operands))
        _launch(backward, tensors[0].get_device(), tensors[0].element_size(), M, N, *strides)(*tensors)


def gelu_tanh(input: Tensor, output: Tensor) -> None:
    _run(False, input, output)


def gelu_tanh_backward(grad: Tensor, input: Tensor, d_input: Tensor) -> None:
    _run(True, grad, input, d_input)
