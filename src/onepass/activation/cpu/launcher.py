"""Binding the Numba activation kernels to the layout of a call."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.activation.constants import PLAIN
from onepass.activation.cpu import kernels
from onepass.quant.constants import LEAST_SCALE
from onepass.quant.formats import format_of
from onepass.runtime import layout
from onepass.runtime.cpu.compile import array
from onepass.runtime.cpu.math import SEGMENT
from onepass.runtime.cpu.pages import expect_writes
from onepass.runtime.cpu.rows import MODELS
from onepass.runtime.cpu.threads import spreading

Fill = Callable[..., None]


@cache
def _tables(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """By the bits of the input: float32 values and slopes, and the bits of the rounded values."""
    every = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(dtype).float()
    table = np.empty((2, 1 << 16), np.float32)
    kernels.activation_table(0, 1 << 16, every.numpy(), PLAIN.index(name), table)
    return table, array(torch.from_numpy(table[0]).to(dtype)).view(np.uint16)


def _function(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    return MODELS[dtype], _tables(name, dtype)[0] if dtype.itemsize == 2 else PLAIN.index(name)


def _bind(loop: Any, function: tuple[Any, ...], inputs: Sequence[Any], results: Sequence[Tensor | None]) -> Fill:
    if inputs[0].numel() == 0:
        return lambda *tensors: None
    M, N, strides, reading = layout.matrix(*inputs, *results)
    items, fixed = M * layout.cdiv(N, SEGMENT), (*function, N, tuple(strides))
    return reading(expect_writes(spreading(loop, items, 2 * min(N, SEGMENT), (*inputs, *results), fixed), results))


def _bind_codes(name: str, input: Tensor, up: Tensor | None, dtype: torch.dtype) -> Fill:
    if input.numel() == 0:
        return lambda *tensors: tensors[-1].fill_(LEAST_SCALE)
    N, function = input.shape[-1], _function(name, input.dtype)
    fixed = *function, N, tuple(layout.row_strides((input, up), N)), format_of(dtype).encoding
    run = spreading(kernels.activation_codes, input.numel() // N, 3 * N, (input, up, input, input), fixed)
    return layout.reading_rows(run, (input, up), N)


def activation(
    input: Tensor, up: Tensor | None, name: str, codes: torch.dtype | None, output: Tensor, scale: Tensor | None
) -> Fill:
    if codes is not None:
        return _bind_codes(name, input, up, codes)
    if up is None and input.element_size() == 2:
        fill = _bind(kernels.activation_forward_lookup, _tables(name, input.dtype)[1:], (input, up), (output,))
    else:
        fill = _bind(kernels.activation_forward, _function(name, input.dtype), (input, up), (output,))
    return lambda input, up, output, _: fill(input, up, output)


def activation_backward(
    grad: Tensor, input: Tensor, up: Tensor | None, name: str, wanted: Sequence[bool], *results: Tensor | None
) -> Fill:
    loop = (
        kernels.activation_backward_lookup if up is None and input.element_size() == 2 else kernels.activation_backward
    )
    return _bind(loop, _function(name, input.dtype), (grad, input, up), results)
