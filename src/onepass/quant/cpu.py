"""The quantisation family's Numba backend."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.quant.constants import FORMATS, LEAST_SCALE, ROW
from onepass.quant.cpu_math import decode, encode_row, encode_run, largest_magnitude, rotate, scale_at, scale_for
from onepass.quant.matrix import as_matrix
from onepass.runtime import layout
from onepass.runtime.cpu_compile import array, kernel
from onepass.runtime.cpu_math import SEGMENT, like, narrow, row, segment, widen
from onepass.runtime.cpu_pages import expect_write
from onepass.runtime.cpu_rows import release, workspace
from onepass.runtime.cpu_threads import spread


@kernel
def quant_measure_and_encode(
    begin: int, end: int, x: Any, scale: Any, codes: Any, M: int, N: int, stride: int, group_rows: int, group_cols: int,
    largest: float, mantissa: int, bias: int,
) -> None:  # fmt: skip
    """One item for each group, whose second pass runs in the cache."""
    across = (N + group_cols - 1) // group_cols
    for item in range(begin, end):
        top, left = item // across * group_rows, item % across * group_cols
        bottom, width, amax = min(top + group_rows, M), min(group_cols, N - left), 0
        for m in range(top, bottom):
            amax = max(amax, largest_magnitude(row(x[left:], m, stride, width)))
        scale[item] = scale_for(amax, largest)
        for m in range(top, bottom):
            source, target = row(x[left:], m, stride, width), row(codes[left:], m, N, width)
            encode_run(source, scale[item], target, largest, mantissa, bias)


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
    begin: int, end: int, x: Any, scale_at: int, codes_at: int, N: int, stride: int, rotation: int, numbers: Any
) -> None:
    memory, (values,) = workspace(np.float32(0), N, (True,))
    for m in range(begin, end):
        source = row(x, m, stride, N)
        for i in range(N):
            values[i] = widen(source[i])
        rotate(values, rotation)
        encode_row(values, codes_at + m * N, scale_at + 4 * m, numbers)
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
        sizes = N, stride, *group, *FORMATS[dtype].numbers
        spread(loop, M * layout.cdiv(N, SEGMENT), 2 * min(N, SEGMENT), *arrays, *sizes)


def _quantize(
    input: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, codes: Tensor, scale: Tensor
) -> None:
    if input.numel() == 0:
        scale.fill_(LEAST_SCALE)
        return
    expect_write(codes)
    if rotation > 1 and tuple(group) == ROW:
        (x, M, N, stride), targets = as_matrix(input, group), (scale.data_ptr(), codes.data_ptr())
        spread(quant_rotate_and_encode, M, 10 * N, array(x), *targets, N, stride, rotation, FORMATS[dtype].numbers)
        return
    x, M, N, stride = as_matrix(_to_encode(input, rotation), group)
    if group[0]:
        rows, cols = group[0], group[1] or N
        sizes = M, N, stride, rows, cols, *FORMATS[dtype].numbers
        spread(quant_measure_and_encode, scale.numel(), 3 * rows * cols, *map(array, (x, scale, codes)), *sizes)
        return
    maxima = np.empty(M * layout.cdiv(N, SEGMENT), np.int32)
    spread(quant_segment_maxima, len(maxima), min(N, SEGMENT), array(x), maxima, N, stride)
    spread(quant_scales, 1, 1, maxima, array(scale), FORMATS[dtype].largest)
    encode(x, scale, dtype, group, 1, codes)


def quantize(input: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, *_: Tensor) -> Callable[..., None]:
    return lambda input, codes, scale: _quantize(input, dtype, group, rotation, codes, scale)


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
