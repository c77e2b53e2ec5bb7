"""Binding the activation kernels to the layout of a call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from onepass.activation import plan
from onepass.activation.gpu import kernels
from onepass.quant.constants import LEAST_SCALE, ROW
from onepass.quant.formats import format_of
from onepass.quant.gpu import quantize
from onepass.quant.plan import native_encode
from onepass.runtime import device, layout
from onepass.runtime.gpu import tiling
from onepass.runtime.gpu.launch import Launch, prepared

Fill = Callable[..., None]


@prepared
def _elementwise(
    backward: bool, index: int, name: str, itemsize: int, inputs: int, M: int, N: int, *strides: int
) -> Launch:
    kernel = kernels.activation_backward if backward else kernels.activation_forward
    tiles = plan.activation(M, N, itemsize, inputs, device.facts(index))
    grid, align = (tiles.programs(M, N),), tiling.row_alignment(M, N, *strides)
    return Launch(kernel, index, grid, tiles.reason, M, N, strides, NAME=name, **tiles.constants, ALIGN=align)


def _bind(backward: bool, name: str, first: Tensor, *rest: Tensor | None) -> Fill:
    if first.numel() == 0:
        return lambda *tensors: None
    inputs = 1 if not backward and rest[0] is None else 2
    M, N, strides, reading = layout.matrix(first, *rest)
    launch = _elementwise(backward, first.get_device(), name, first.element_size(), inputs, M, N, *strides)
    return reading(launch.for_one_signature())


@prepared
def _encoding(index: int, name: str, itemsize: int, codes: torch.dtype, M: int, N: int, *strides: int) -> Launch | None:
    gpu, align = device.facts(index), layout.alignment(N, *strides)
    held = tiling.held_rows(N, itemsize)
    if held is None:
        return None
    return Launch(
        kernels.activation_codes, index, (layout.cdiv(M, held.rows),), "each row is read once and held in registers",
        M, N, strides, NAME=name, FORMAT=format_of(codes), NATIVE=native_encode(gpu), T=held, ALIGN=align,
        num_warps=held.threads // gpu.warp,
    )  # fmt: skip


def _bind_codes(name: str, input: Tensor, up: Tensor | None, dtype: torch.dtype) -> Fill:
    if input.numel() == 0:
        return lambda *tensors: tensors[-1].fill_(LEAST_SCALE)
    N = input.shape[-1]
    sizes = input.numel() // N, N, *layout.row_strides((input, up), N)
    if launch := _encoding(input.get_device(), name, input.element_size(), dtype, *sizes):
        return layout.reading_rows(launch.for_one_signature(), (input, up), N)

    def through_memory(x: Tensor, up: Tensor | None, codes: Tensor, scale: Tensor) -> None:
        values = torch.empty_like(codes, dtype=torch.float32)
        _bind(False, name, x, up, values)(x, up, values)
        quantize(values, dtype, ROW, 1)(values, codes, scale)

    return through_memory


def activation(
    input: Tensor, up: Tensor | None, name: str, codes: torch.dtype | None, output: Tensor, scale: Tensor | None
) -> Fill:
    if codes is not None:
        return _bind_codes(name, input, up, codes)
    fill = _bind(False, name, input, up, output)
    return lambda input, up, output, _: fill(input, up, output)


def activation_backward(
    grad: Tensor, input: Tensor, up: Tensor | None, name: str, wanted: Sequence[bool], *results: Tensor | None
) -> Fill:
    return _bind(True, name, grad, input, up, *results)
