"""The activation family's Numba backend."""

from typing import Any

from torch import Tensor

from onepass.activation.cpu_math import gelu_tanh_slope, gelu_tanh_value
from onepass.runtime import layout
from onepass.runtime.cpu_compile import array, kernel
from onepass.runtime.cpu_math import SEGMENT, narrow, row, segment, widen
from onepass.runtime.cpu_threads import spread


@kernel
def activation_forward(begin: int, end: int, x: Any, y: Any, N: int, x_stride: int, y_stride: int) -> None:
    for item in range(begin, end):
        m, left, width = segment(item, N)
        source, target = row(x[left:], m, x_stride, width), row(y[left:], m, y_stride, width)
        for i in range(width):
            target[i] = narrow(gelu_tanh_value(widen(source[i])), y)


@kernel
def activation_backward(
    begin: int, end: int, dy: Any, x: Any, dx: Any, N: int, dy_stride: int, x_stride: int, dx_stride: int
) -> None:
    for item in range(begin, end):
        m, left, width = segment(item, N)
        grad, source = row(dy[left:], m, dy_stride, width), row(x[left:], m, x_stride, width)
        target = row(dx[left:], m, dx_stride, width)
        for i in range(width):
            target[i] = narrow(widen(grad[i]) * gelu_tanh_slope(widen(source[i])), dx)


def _run(loop: Any, *operands: Tensor) -> None:
    if operands[0].numel():
        tensors, M, N, strides = layout.matrix(*layout.in_order_of_last(*operands))
        spread(loop, M * layout.cdiv(N, SEGMENT), 3 * min(N, SEGMENT), *map(array, tensors), N, *strides)


def gelu_tanh(input: Tensor, output: Tensor) -> None:
    _run(activation_forward, input, output)


def gelu_tanh_backward(grad: Tensor, input: Tensor, d_input: Tensor) -> None:
    _run(activation_backward, grad, input, d_input)
