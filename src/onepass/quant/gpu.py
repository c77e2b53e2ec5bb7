"""The quantisation family's Triton backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.quant import gpu_math, plan
from onepass.quant.constants import LEAST_SCALE
from onepass.quant.formats import format_of
from onepass.quant.gpu_math import decode, largest_magnitude, quotient, rotate, scale_for
from onepass.quant.matrix import as_matrix, matrix_sizes
from onepass.runtime import device, layout
from onepass.runtime.gpu import tiling
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import aligned, begin, max_nan, tile


@triton.jit
def _scales_of_tile(
    scale: tl.tensor, rows: tl.tensor, N: tl.tensor, GROUP_ROWS: tl.constexpr, GROUP_COLS: tl.constexpr
) -> tl.tensor:
    """Where the scale of each row of this program's tile is."""
    if GROUP_COLS:
        across = (N - 1) // GROUP_COLS + 1
        return scale + rows // GROUP_ROWS * across + tl.program_id(0) % across
    else:
        return scale + rows if GROUP_ROWS else scale


@triton.jit
def _read_scales(scales: tl.tensor, live: tl.tensor, GROUP_ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(scales, live)[:, None] if GROUP_ROWS else tl.load(scales)


@triton.jit
def _encode_tile(
    x: tl.tensor, scales: tl.tensor, codes: tl.tensor, rows: tl.tensor, live: tl.tensor, mask: tl.tensor,
    GROUP_ROWS: tl.constexpr, MEASURE: tl.constexpr, FORMAT: tl.constexpr, NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:  # fmt: skip
    values = rotate((tl.load(x) if mask is None else tl.load(x, mask, 0.0)).to(tl.float32), ROTATION)
    if MEASURE:
        amax = largest_magnitude(values, 1)
        measured = scale_for(largest_magnitude(amax, 0) if GROUP_ROWS > 1 else amax, FORMAT)
        scale = measured if GROUP_ROWS > 1 else measured[:, None]
    else:
        scale = _read_scales(scales, live, GROUP_ROWS)
    if MEASURE and ROTATION > 1:  # rotated values are rounded already, so an exact quotient would add nothing
        tl.store(codes, gpu_math.encode_scaled(values, scale, FORMAT, NATIVE), mask)
    else:
        tl.store(codes, gpu_math.encode(quotient(values, scale, MEASURE), FORMAT, NATIVE, MEASURE), mask)
    if MEASURE:
        tl.store(scales, measured, live & (rows % GROUP_ROWS == 0))


@triton.jit
def quant_encode(
    x: tl.tensor, scale: tl.tensor, codes: tl.tensor, M: tl.tensor, N: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, GROUP_ROWS: tl.constexpr, GROUP_COLS: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, ROTATION: tl.constexpr, MEASURE: tl.constexpr,
) -> None:  # fmt: skip
    """With MEASURE a tile holds whole groups, and writes their scales; otherwise it reads them."""
    begin()
    N = aligned(N, ALIGN)
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    x, codes, live = x + rows[:, None] * aligned(stride, ALIGN) + cols, codes + rows[:, None] * N + cols, rows < M
    scales = _scales_of_tile(scale, rows, N, GROUP_ROWS, GROUP_COLS)
    if whole:
        _encode_tile(x, scales, codes, rows, live, None, GROUP_ROWS, MEASURE, FORMAT, NATIVE, ROTATION)
    else:
        _encode_tile(
            x, scales, codes, rows, live, live[:, None] & (cols < N), GROUP_ROWS, MEASURE, FORMAT, NATIVE, ROTATION
        )


@triton.jit
def _decode_tile(
    codes: tl.tensor, scale: tl.tensor, y: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:  # fmt: skip
    values = decode(tl.load(codes, mask), FORMAT, NATIVE).to(tl.float32)
    tl.store(y, rotate((values.to(tl.float64) if y.dtype.element_ty == tl.float64 else values) * scale, ROTATION), mask)


@triton.jit
def quant_decode(
    codes: tl.tensor, scale: tl.tensor, y: tl.tensor, M: tl.tensor, N: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, GROUP_ROWS: tl.constexpr, GROUP_COLS: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, ROTATION: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    N = aligned(N, ALIGN)
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    codes, y, live = codes + rows[:, None] * aligned(stride, ALIGN) + cols, y + rows[:, None] * N + cols, rows < M
    scales = _read_scales(_scales_of_tile(scale, rows, N, GROUP_ROWS, GROUP_COLS), live, GROUP_ROWS)
    if whole:
        _decode_tile(codes, scales, y, None, FORMAT, NATIVE, ROTATION)
    else:
        _decode_tile(codes, scales, y, live[:, None] & (cols < N), FORMAT, NATIVE, ROTATION)


@triton.jit
def quant_tile_maxima(
    x: tl.tensor, maxima: tl.tensor, M: tl.tensor, N: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, ROTATION: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    # Backwards: the end of the input is what its producer left in the cache, and the start is what is read next.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    rows, cols, whole = tile(index, M, N, ROWS, BLOCK)
    x += rows[:, None] * aligned(stride, ALIGN) + cols
    if whole:
        values = tl.load(x)
    else:
        values = tl.load(x, (rows < M)[:, None] & (cols < aligned(N, ALIGN)), 0.0)
    tl.store(maxima + index, largest_magnitude(largest_magnitude(rotate(values.to(tl.float32), ROTATION), 1), 0))


@triton.jit(do_not_specialize=["count"])
def quant_scales(
    maxima: tl.tensor, scale: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    """One program for each scale, over its `count` partial maxima."""
    begin()
    maxima += tl.program_id(0).to(tl.int64) * count
    amax = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        amax = max_nan(amax, tl.load(maxima + at, at < count, 0.0))
    tl.store(scale + tl.program_id(0), scale_for(largest_magnitude(amax, 0), FORMAT))


def _converting(
    encoding: bool, tiles: tiling.Tiling, index: int, dtype: torch.dtype, group: Sequence[int], M: int, N: int,
    stride: int, **constants: Any,
) -> Launch:  # fmt: skip
    native = (plan.native_encode if encoding else plan.native_decode)(device.facts(index))
    return Launch(
        quant_encode if encoding else quant_decode, index, (tiles.programs(M, N),), tiles.reason, M, N, stride,
        **tiles.constants, ALIGN=tiling.row_alignment(M, N, stride), GROUP_ROWS=group[0], GROUP_COLS=group[1],
        FORMAT=format_of(dtype), NATIVE=native, **constants,
    )  # fmt: skip


@prepared
def _decoding(
    index: int, dtype: torch.dtype, group: tuple[int, ...], M: int, N: int, stride: int, rotation: int
) -> Launch:
    return _converting(
        False, plan.convert(M, N, group, device.facts(index)), index, dtype, group, M, N, stride, ROTATION=rotation
    )


@prepared
def _encoding(
    index: int, dtype: torch.dtype, group: tuple[int, ...], M: int, N: int, stride: int, rotation: int
) -> Launch:
    tiles = plan.convert(M, N, group, device.facts(index))
    return _converting(True, tiles, index, dtype, group, M, N, stride, ROTATION=rotation, MEASURE=False)


@prepared
def _measuring(
    index: int, dtype: torch.dtype, group: tuple[int, ...], M: int, N: int, stride: int, rotation: int
) -> tuple[Launch, ...]:
    """One launch that does everything, or three: partial maxima, scales, codes."""
    gpu = device.facts(index)
    if tiles := plan.measure_and_encode(N, group, gpu):
        return (_converting(True, tiles, index, dtype, group, M, N, stride, ROTATION=rotation, MEASURE=True),)
    tiles = plan.measure(M, N, group[0] == 1, gpu)
    programs, scales, align = tiles.programs(M, N), M if group[0] else 1, tiling.row_alignment(M, N, stride)
    return (
        Launch(quant_tile_maxima, index, (programs,), tiles.reason, M, N, stride, **tiles.constants, ALIGN=align,
               ROTATION=rotation),
        Launch(
            quant_scales, index, (scales,), "one program for each scale", programs // scales,
            BLOCK=4096, FORMAT=format_of(dtype), num_warps=8,
        ),
        _encoding(index, dtype, group, M, N, stride, rotation),
    )  # fmt: skip


def quantize(input: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, *_: Tensor) -> Callable[..., Any]:
    if input.numel() == 0:
        return lambda input, codes, scale: scale.fill_(LEAST_SCALE)
    M, N, stride = matrix_sizes(input, group)
    *measuring, encoding = _measuring(input.get_device(), dtype, tuple(group), M, N, stride, rotation)
    write = encoding.for_one_signature()

    def fill(x: Tensor, codes: Tensor, scale: Tensor) -> None:
        if measuring:
            maxima = scale.new_empty(measuring[0].grid[0])
            measuring[0](x, maxima)
            measuring[1](maxima, scale)
        write(x, scale, codes)

    return layout.reading_rows(fill, [input], input.shape[-1] if input.dim() else 1)


def encode(
    input: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, codes: Tensor
) -> None:
    if input.numel():
        x, M, N, stride = as_matrix(input, group)
        _encoding(x.get_device(), dtype, tuple(group), M, N, stride, rotation)(x, layout.packed(scale), codes)


def dequantize(
    codes: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, output: Tensor
) -> None:
    if codes.numel():
        x, M, N, stride = as_matrix(codes, group)
        _decoding(x.get_device(), x.dtype, tuple(group), M, N, stride, rotation)(x, layout.packed(scale), output)
