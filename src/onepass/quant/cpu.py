"""The quantisation family's Numba backend."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.quant.constants import LEAST_SCALE, ROW, TENSOR
from onepass.quant.cpu_math import (
    code_model,
    decode,
    encode_row,
    encode_run,
    largest_magnitude,
    rotate,
    scale_at,
    scale_for,
)
from onepass.quant.formats import format_of
from onepass.quant.matrix import as_matrix, matrix_sizes
from onepass.runtime import layout
from onepass.runtime.cpu.compile import array, kernel
from onepass.runtime.cpu.math import SEGMENT, like, narrow, row, segment, widen, widen_run
from onepass.runtime.cpu.pages import expect_write, expect_writes
from onepass.runtime.cpu.rows import MODELS, release, row_at, workspace
from onepass.runtime.cpu.threads import spread, spreading


@kernel
def quant_measure_and_encode(
    begin: int, end: int, addresses: Any, models: Any, M: int, N: int, stride: int, group_rows: int, group_cols: int,
    numbers: Any,
) -> None:  # fmt: skip
    """One item for each group, whose second pass runs in the cache."""
    (x, codes, scales), (largest, mantissa, bias), across = addresses, numbers, (N + group_cols - 1) // group_cols
    for item in range(begin, end):
        top, left = item // across * group_rows, item % across * group_cols
        bottom, width, amax = min(top + group_rows, M), min(group_cols, N - left), 0
        for m in range(top, bottom):
            amax = max(amax, largest_magnitude(row_at(x, models[0], m * stride + left, width)))
        row_at(scales, np.float32(0), item, 1)[0] = scale = scale_for(amax, largest)
        for m in range(top, bottom):
            source = row_at(x, models[0], m * stride + left, width)
            encode_run(source, scale, row_at(codes, models[1], m * N + left, width), largest, mantissa, bias)


@kernel
def quant_segment_maxima(begin: int, end: int, x: Any, maxima: Any, N: int, stride: int) -> None:
    for item in range(begin, end):
        m, left, width = segment(item, N)
        maxima[item] = largest_magnitude(row(x[left:], m, stride, width))


@kernel
def quant_scales(begin: int, end: int, maxima: Any, scale: Any, largest: float) -> None:
    amax = 0
    for i in range(len(maxima)):
        amax = max(amax, maxima[i])
    scale[0] = scale_for(amax, largest)


@kernel
def quant_encode(
    begin: int, end: int, x: Any, scale: Any, codes: Any, N: int, stride: int, group_rows: int, group_cols: int,
    largest: float, mantissa: int, bias: int,
) -> None:  # fmt: skip
    for item in range(begin, end):
        m, left, width = segment(item, N)
        for n in range(left, left + width, group_cols or width):
            count = min(group_cols or width, N - n)
            source, target = row(x[n:], m, stride, count), row(codes[n:], m, N, count)
            encode_run(source, scale_at(scale, m, n, N, group_rows, group_cols), target, largest, mantissa, bias)


@kernel
def quant_decode(
    begin: int, end: int, codes: Any, scale: Any, y: Any, N: int, stride: int, group_rows: int, group_cols: int,
    largest: float, mantissa: int, bias: int,
) -> None:  # fmt: skip
    for item in range(begin, end):
        m, left, width = segment(item, N)
        for n in range(left, left + width, group_cols or width):
            count = min(group_cols or width, N - n)
            source, target = row(codes[n:], m, stride, count), row(y[n:], m, N, count)
            factor = like(scale_at(scale, m, n, N, group_rows, group_cols), widen(target[0]))
            for i in range(count):
                target[i] = narrow(decode(source[i], mantissa) * factor, y)


@kernel
def quant_rotate_and_encode(
    begin: int, end: int, addresses: Any, model: Any, N: int, stride: int, rotation: int, numbers: Any
) -> None:
    (x, codes, scales), (memory, (values,)) = addresses, workspace(np.float32(0), N, (True,))
    for m in range(begin, end):
        widen_run(row_at(x, model, m * stride, N), values)
        rotate(values, rotation)
        encode_row(values, codes + m * N, scales + 4 * m, numbers)
    release(memory)


@kernel
def quant_rotate(begin: int, end: int, values: Any, size: int) -> None:
    rotate(row(values, begin, size, (end - begin) * size), size)


def _rotated(values: Tensor, size: int) -> Tensor:
    """In place."""
    spread(quant_rotate, values.numel() // size, 8 * size, array(values), size)
    return values


def _to_encode(input: Tensor, rotation: int) -> Tensor:
    """Scales that are not by row are rare beside a rotation, and take it in a pass of its own."""
    return input if rotation == 1 else _rotated(layout.dense_like(input, torch.float32).copy_(input.detach()), rotation)


def _convert(
    loop: Any, values: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], result: Tensor
) -> None:
    if values.numel():
        x, M, N, stride = as_matrix(values, group)
        expect_write(result)
        arrays = map(array, (x, layout.packed(scale), result))
        sizes = N, stride, *group, *format_of(dtype).encoding
        spread(loop, M * layout.cdiv(N, SEGMENT), 2 * min(N, SEGMENT), *arrays, *sizes)


def _whole(x: Tensor, codes: Tensor, scale: Tensor) -> None:
    x, M, N, stride = as_matrix(x, TENSOR)
    maxima = np.empty(M * layout.cdiv(N, SEGMENT), np.int32)
    spread(quant_segment_maxima, len(maxima), min(N, SEGMENT), array(x), maxima, N, stride)
    spread(quant_scales, 1, 1, maxima, array(scale), format_of(codes.dtype).largest)
    encode(x, scale, codes.dtype, TENSOR, 1, codes)


def quantize(
    input: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, *results: Tensor
) -> Callable[..., Any]:
    if input.numel() == 0:
        return lambda input, codes, scale: scale.fill_(LEAST_SCALE)
    if rotation > 1 and tuple(group) != ROW:
        plain = quantize(layout.dense_like(input, torch.float32), dtype, group, 1, *results)
        return lambda input, *results: plain(_to_encode(input, rotation), *results)
    if not group[0]:
        return _whole
    (M, N, stride), like, numbers = matrix_sizes(input, group), (input, *results), format_of(dtype).encoding
    if rotation > 1:
        fill = spreading(quant_rotate_and_encode, M, 10 * N, like, (MODELS[input.dtype], N, stride, rotation, numbers))
    else:
        rows, cols = group[0], group[1] or N
        fixed = (MODELS[input.dtype], code_model(dtype)), M, N, stride, rows, cols, numbers
        fill = spreading(quant_measure_and_encode, results[1].numel(), 3 * rows * cols, like, fixed)
    return layout.reading_rows(expect_writes(fill, results), [input], N)


def encode(
    input: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, codes: Tensor
) -> None:
    _convert(quant_encode, _to_encode(input, rotation), scale, dtype, group, codes)


def dequantize(
    codes: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, output: Tensor
) -> None:
    wide = output if rotation == 1 else output.to(layout.compute_type(output.dtype))
    _convert(quant_decode, codes, scale, codes.dtype, group, wide)
    if rotation > 1:
        output.copy_(_rotated(wide, rotation))
