"""The quantisation family's Numba backend."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from onepass.quant.arguments import QuantizeArgs, QuantizeResults
from onepass.quant.constants import LEAST_SCALE, ROW, TENSOR, Group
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
from onepass.quant.formats import Encoding, format_of
from onepass.quant.matrix import Sizes, matrix_sizes, with_dense_rows
from onepass.runtime import layout
from onepass.runtime.cpu.compile import array, kernel
from onepass.runtime.cpu.math import SEGMENT, by_type, like, narrow, row, segment, widen, widen_run
from onepass.runtime.cpu.pages import expect_write, expect_writes
from onepass.runtime.cpu.rows import MODELS, release, row_at, workspace
from onepass.runtime.cpu.threads import spread, spreading


@kernel
def quant_measure_and_encode(
    begin: int, end: int, addresses: Any, model: Any, code: Any, sizes: Sizes, group: Group, encoding: Encoding
) -> None:
    """One item for each group, whose second pass runs in the cache. `model` and `code` give the stored types."""
    (x, codes, scales), (M, N, stride) = addresses, sizes
    across = (N + group.cols - 1) // group.cols
    for item in range(begin, end):
        top, left = item // across * group.rows, item % across * group.cols
        bottom, width, amax = min(top + group.rows, M), min(group.cols, N - left), 0
        for m in range(top, bottom):
            amax = max(amax, largest_magnitude(row_at(x, model, m * stride + left, width)))
        row_at(scales, np.float32(0), item, 1)[0] = scale = scale_for(amax, encoding.largest)
        for m in range(top, bottom):
            source = row_at(x, model, m * stride + left, width)
            encode_run(source, scale, row_at(codes, code, m * N + left, width), encoding)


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
    begin: int, end: int, x: Any, scale: Any, codes: Any, sizes: Sizes, group: Group, encoding: Encoding
) -> None:
    _, N, stride = sizes
    for item in range(begin, end):
        m, left, width = segment(item, N)
        for n in range(left, left + width, group.cols or width):
            count = min(group.cols or width, N - n)
            source, target = row(x[n:], m, stride, count), row(codes[n:], m, N, count)
            encode_run(source, scale_at(scale, m, n, N, group), target, encoding)


@kernel
def quant_decode(
    begin: int, end: int, codes: Any, scale: Any, y: Any, sizes: Sizes, group: Group, encoding: Encoding
) -> None:
    _, N, stride = sizes
    for item in range(begin, end):
        m, left, width = segment(item, N)
        for n in range(left, left + width, group.cols or width):
            count = min(group.cols or width, N - n)
            source, target = row(codes[n:], m, stride, count), row(y[n:], m, N, count)
            factor = like(scale_at(scale, m, n, N, group), widen(target[0]))
            for i in range(count):
                target[i] = narrow(decode(source[i], encoding.mantissa) * factor, y)


@by_type
def _at_most_single(source: Any, spare: Any) -> Any:
    """`source`, or if it is float64, `spare` with its values in float32."""

    def rounded(source: Any, spare: Any) -> Any:
        widen_run(source, spare)
        return spare

    return rounded if source.dtype == types.float64 else lambda source, spare: source


@kernel
def quant_rotate_and_encode(
    begin: int, end: int, addresses: Any, model: Any, sizes: Sizes, rotation: int, encoding: Encoding
) -> None:
    (x, codes, scales), (_, N, stride) = addresses, sizes
    memory, (values,) = workspace(np.float32(0), N, (True,))
    for m in range(begin, end):
        rotate(_at_most_single(row_at(x, model, m * stride, N), values), values, rotation)
        encode_row(values, codes + m * N, scales + 4 * m, encoding)
    release(memory)


@kernel
def quant_rotate(begin: int, end: int, values: Any, size: int) -> None:
    run = row(values, begin, size, (end - begin) * size)
    rotate(run, run, size)


def _rotated(values: Tensor, size: int) -> Tensor:
    """In place."""
    spread(quant_rotate, values.numel() // size, 8 * size, array(values), size)
    return values


def _to_encode(input: Tensor, rotation: int) -> Tensor:
    """Scales that are not by row are rare beside a rotation, and take it in a pass of its own."""
    return input if rotation == 1 else _rotated(layout.dense_like(input, torch.float32).copy_(input.detach()), rotation)


def _convert(loop: Any, values: Tensor, scale: Tensor, dtype: torch.dtype, group: Group, result: Tensor) -> None:
    if values.numel():
        sizes = matrix_sizes(values, group)
        expect_write(result)
        arrays = map(array, (with_dense_rows(values), layout.packed(scale), result))
        items, work = sizes.M * layout.cdiv(sizes.N, SEGMENT), 2 * min(sizes.N, SEGMENT)
        spread(loop, items, work, *arrays, sizes, group, format_of(dtype).encoding)


def _under_one_scale(x: Tensor, codes: Tensor, scale: Tensor) -> None:
    x = with_dense_rows(x)
    M, N, stride = matrix_sizes(x, TENSOR)
    maxima = np.empty(M * layout.cdiv(N, SEGMENT), np.int32)
    spread(quant_segment_maxima, len(maxima), min(N, SEGMENT), array(x), maxima, N, stride)
    spread(quant_scales, 1, 1, maxima, array(scale), format_of(codes.dtype).largest)
    encode(x, scale, codes.dtype, TENSOR, 1, codes)


def quantize(args: QuantizeArgs, results: QuantizeResults) -> Callable[..., object]:
    input, group, rotation, format = args.input, Group(*args.group), args.rotation, format_of(args.dtype)
    if input.numel() == 0:
        return lambda input, codes, scale: scale.fill_(LEAST_SCALE)
    if rotation > 1 and group != ROW:
        plain = quantize(args._replace(input=layout.dense_like(input, torch.float32), rotation=1), results)
        return lambda input, *results: plain(_to_encode(input, rotation), *results)
    if group == TENSOR:
        return _under_one_scale
    sizes, like, model = matrix_sizes(input, group), (input, *results), MODELS[input.dtype]
    if rotation > 1:
        fill = spreading(
            quant_rotate_and_encode, sizes.M, 10 * sizes.N, like, (model, sizes, rotation, format.encoding)
        )
    else:
        group = Group(group.rows, group.cols or sizes.N)
        fixed = model, code_model(format), sizes, group, format.encoding
        fill = spreading(quant_measure_and_encode, results.scale.numel(), 3 * group.rows * group.cols, like, fixed)
    return layout.reading_rows(expect_writes(fill, results), [input], sizes.N)


def encode(
    input: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, codes: Tensor
) -> None:
    _convert(quant_encode, _to_encode(input, rotation), scale, dtype, Group(*group), codes)


def dequantize(
    codes: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, output: Tensor
) -> None:
    wide = output if rotation == 1 else output.to(layout.compute_type(output.dtype))
    _convert(quant_decode, codes, scale, codes.dtype, Group(*group), wide)
    if rotation > 1:
        output.copy_(_rotated(wide, rotation))
