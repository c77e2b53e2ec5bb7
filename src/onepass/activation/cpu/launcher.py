"""Binding the Numba activation kernels to the layout of a call."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.activation.arguments import (
    ActivationArgs,
    ActivationResults,
    BackwardArgs,
    BackwardTensors,
    ForwardTensors,
    Gradients,
)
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

Fill = Callable[..., object]


class _Tables(NamedTuple):
    """By the bits of a 16-bit input."""

    wide: Any  # a row of float32 values, and one of slopes
    rounded: Any  # the bits of the values


@cache
def _tables(name: str, dtype: torch.dtype) -> _Tables:
    every = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(dtype).float()
    values, slopes = table = np.empty((2, 1 << 16), np.float32)
    kernels.activation_table(0, 1 << 16, every.numpy(), PLAIN.index(name), values, slopes)
    return _Tables(table, array(torch.from_numpy(values).to(dtype)).view(np.uint16))


def _function(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The `model` and the `function` of a kernel."""
    return MODELS[dtype], _tables(name, dtype).wide if dtype.itemsize == 2 else PLAIN.index(name)


def _bind(
    loop: Any,
    function: tuple[Any, ...],
    inputs: Sequence[Tensor | None],
    results: Sequence[Tensor | None],
    record: type[ForwardTensors] | type[BackwardTensors],
) -> Fill:
    M, N, strides, reading = layout.matrix(*inputs, *results)
    items, fixed = M * layout.cdiv(N, SEGMENT), (*function, N, record._make(strides))
    return reading(expect_writes(spreading(loop, items, 2 * min(N, SEGMENT), (*inputs, *results), fixed), results))


def activation(args: ActivationArgs, results: ActivationResults) -> Fill:
    x, up, name, codes = args
    if x.numel() == 0:
        return lambda x, up, out, scale: scale is None or scale.fill_(LEAST_SCALE)
    if codes is not None:
        N = x.shape[-1]
        fixed = *_function(name, x.dtype), N, tuple(layout.row_strides((x, up), N)), format_of(codes).encoding
        run = spreading(kernels.activation_codes, x.numel() // N, 3 * N, (x, up, *results), fixed)
        return layout.reading_rows(run, (x, up), N)
    function: tuple[Any, ...]
    if up is None and x.itemsize == 2:
        loop, function = kernels.activation_forward_lookup, (_tables(name, x.dtype).rounded,)
    else:
        loop, function = kernels.activation_forward, _function(name, x.dtype)
    fill = _bind(loop, function, (x, up), (results.out,), ForwardTensors)
    return lambda x, up, out, scale: fill(x, up, out)


def activation_backward(args: BackwardArgs, results: Gradients) -> Fill:
    grad, x, up, name, _ = args
    if grad.numel() == 0:
        return lambda *tensors: None
    loop = kernels.activation_backward_lookup if up is None and x.itemsize == 2 else kernels.activation_backward
    return _bind(loop, _function(name, x.dtype), (grad, x, up), results, BackwardTensors)
