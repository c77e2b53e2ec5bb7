"""Binding the activation kernels to the layout of a call."""

from collections.abc import Callable

import torch
from torch import Tensor

from onepass.activation import plan
from onepass.activation.arguments import (
    ActivationArgs,
    ActivationResults,
    BackwardArgs,
    BackwardTensors,
    ForwardTensors,
    Gradients,
)
from onepass.activation.gpu import kernels
from onepass.quant.constants import LEAST_SCALE
from onepass.quant.formats import Format, format_of
from onepass.quant.gpu import quantize_rows
from onepass.quant.plan import native_encode
from onepass.runtime import device, layout
from onepass.runtime.gpu import tiling
from onepass.runtime.gpu.launch import Launch, prepared

Fill = Callable[..., object]


@prepared
def _elementwise(
    index: int, name: str, itemsize: int, inputs: int, M: int, N: int, strides: ForwardTensors | BackwardTensors
) -> Launch:
    kernel = kernels.activation_backward if isinstance(strides, BackwardTensors) else kernels.activation_forward
    tiles = plan.activation(M, N, itemsize, inputs, device.facts(index))
    grid, align = (tiles.programs(M, N),), tiling.row_alignment(M, N, *strides)
    return Launch(kernel, index, grid, tiles.reason, M, N, strides, NAME=name, **tiles.constants, ALIGN=align)


def _bind_forward(name: str, x: Tensor, up: Tensor | None, y: Tensor) -> Fill:
    M, N, strides, reading = layout.matrix(x, up, y)
    launch = _elementwise(x.get_device(), name, x.itemsize, 1 if up is None else 2, M, N, ForwardTensors._make(strides))
    return reading(launch.bind(x, up, y))


@prepared
def _encoding(index: int, name: str, itemsize: int, format: Format, M: int, N: int, *strides: int) -> Launch | None:
    gpu, held = device.facts(index), tiling.held_rows(N, itemsize)
    if held is None:
        return None
    return Launch(
        kernels.activation_codes,
        index,
        (layout.cdiv(M, held.rows),),
        "each row is read once and held in registers",
        *(M, N, *strides),
        NAME=name,
        FORMAT=format,
        NATIVE=native_encode(gpu),
        TILE=held,
        ALIGN=layout.alignment(N, *strides),
        num_warps=held.threads // gpu.warp,
    )


def _bind_codes(name: str, x: Tensor, up: Tensor | None, results: ActivationResults) -> Fill:
    N = x.shape[-1]
    sizes = x.numel() // N, N, *layout.row_strides((x, up), N)
    if launch := _encoding(x.get_device(), name, x.itemsize, format_of(results.out.dtype), *sizes):
        return layout.reading_rows(launch.bind(x, up, *results), (x, up), N)

    def through_memory(x: Tensor, up: Tensor | None, codes: Tensor, scale: Tensor) -> None:
        values = torch.empty_like(codes, dtype=torch.float32)
        _bind_forward(name, x, up, values)(x, up, values)
        quantize_rows(values, 1, codes, scale)

    return through_memory


def activation(args: ActivationArgs, results: ActivationResults) -> Fill:
    if args.input.numel() == 0:
        return lambda x, up, out, scale: scale is None or scale.fill_(LEAST_SCALE)
    if args.codes is not None:
        return _bind_codes(args.name, args.input, args.up, results)
    fill = _bind_forward(args.name, args.input, args.up, results.out)
    return lambda x, up, out, scale: fill(x, up, out)


def activation_backward(args: BackwardArgs, results: Gradients) -> Fill:
    if args.grad.numel() == 0:
        return lambda *tensors: None
    tensors = args.grad, args.input, args.up, *results
    M, N, strides, reading = layout.matrix(*tensors)
    launch = _elementwise(
        args.grad.get_device(), args.name, args.grad.itemsize, 2, M, N, BackwardTensors._make(strides)
    )
    return reading(launch.bind(*tensors))
