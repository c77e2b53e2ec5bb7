"""The quantisation family's Triton backend."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.quant import gpu_math, plan
from onepass.quant.arguments import QuantizeArgs, QuantizeResults
from onepass.quant.constants import LEAST_SCALE, ROW, Group
from onepass.quant.formats import format_of
from onepass.quant.gpu_math import decode, largest_magnitude, quotient, rotate, scale_for
from onepass.quant.gpu_rows import quant_encode_row
from onepass.quant.matrix import Sizes, matrix_sizes, width, with_dense_rows
from onepass.runtime import device, layout
from onepass.runtime.gpu import tiling
from onepass.runtime.gpu.launch import Kernel, Launch, prepared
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
    x: tl.tensor,
    scales: tl.tensor,
    codes: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    GROUP_ROWS: tl.constexpr,
    MEASURE: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    values = rotate((tl.load(x) if mask is None else tl.load(x, mask, 0.0)).to(tl.float32), ROTATION)
    if MEASURE:
        amax = largest_magnitude(values, 1)
        measured = scale_for(largest_magnitude(amax, 0) if GROUP_ROWS > 1 else amax, FORMAT)
        scale = measured if GROUP_ROWS > 1 else measured[:, None]
    else:
        scale = _read_scales(scales, live, GROUP_ROWS)
    if MEASURE:
        tl.store(codes, gpu_math.encode_measured(values, scale, FORMAT, NATIVE, ROTATION), mask)
        tl.store(scales, measured, live & (rows % GROUP_ROWS == 0))
    else:
        tl.store(codes, gpu_math.encode(quotient(values, scale, False), FORMAT, NATIVE, False), mask)


@triton.jit
def quant_encode(
    x: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    GROUP_COLS: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
    MEASURE: tl.constexpr,
) -> None:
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
    codes: tl.tensor,
    scale: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    values = decode(tl.load(codes, mask), FORMAT, NATIVE).to(tl.float32)
    tl.store(y, rotate((values.to(tl.float64) if y.dtype.element_ty == tl.float64 else values) * scale, ROTATION), mask)


@triton.jit
def quant_decode(
    codes: tl.tensor,
    scale: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    GROUP_COLS: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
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
    x: tl.tensor,
    maxima: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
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


class _Conversion(NamedTuple):
    """All that a conversion's kernels are compiled for, but the tile."""

    device: int
    dtype: torch.dtype
    group: Group
    rotation: int


@lru_cache(maxsize=1024)
def _kernel(kind: _Conversion, tiles: tiling.Tiling, align: int, measure: bool | None) -> Kernel:
    """With None for `measure`, the decoder."""
    gpu = device.facts(kind.device)
    native = plan.native_decode(gpu) if measure is None else plan.native_encode(gpu)
    constants = {**tiles.constants, "ALIGN": align, "FORMAT": format_of(kind.dtype), "NATIVE": native}
    if isinstance(tiles, plan.Pieces):
        return Kernel(quant_encode_row, kind.device, **constants, ROTATION=kind.rotation)
    constants |= {"GROUP_ROWS": kind.group.rows, "GROUP_COLS": kind.group.cols, "ROTATION": kind.rotation}
    if measure is None:
        return Kernel(quant_decode, kind.device, **constants)
    return Kernel(quant_encode, kind.device, **constants, MEASURE=measure)


def _converting(kind: _Conversion, tiles: tiling.Tiling, sizes: Sizes, measure: bool | None) -> Launch:
    kernel = _kernel(kind, tiles, tiling.row_alignment(*sizes), measure)
    return Launch(kernel, kind.device, (tiles.programs(sizes.M, sizes.N),), tiles.reason, *sizes)


@prepared
def _with_known_scales(kind: _Conversion, sizes: Sizes, encoding: bool) -> Launch:
    tiles = plan.convert(sizes.M, sizes.N, kind.group, device.facts(kind.device))
    return _converting(kind, tiles, sizes, False if encoding else None)


class _Measuring(NamedTuple):
    """`encode` alone does everything if a tile holds whole groups."""

    encode: Launch
    maxima: Launch | None = None
    scales: Launch | None = None
    count: int = 0  # of partial maxima


@prepared
def _measuring(kind: _Conversion, sizes: Sizes) -> _Measuring:
    gpu = device.facts(kind.device)
    if tiles := plan.measure_and_encode(sizes.N, kind.group, gpu):
        return _Measuring(_converting(kind, tiles, sizes, True))
    tiles = plan.measure(sizes.M, sizes.N, kind.group.rows == 1, gpu)
    count, groups = tiles.programs(sizes.M, sizes.N), sizes.M if kind.group.rows else 1
    constants: dict[str, Any] = {**tiles.constants, "ALIGN": tiling.row_alignment(*sizes), "ROTATION": kind.rotation}
    maxima = Launch(quant_tile_maxima, kind.device, (count,), tiles.reason, *sizes, **constants)
    constants = {"BLOCK": 4096, "FORMAT": format_of(kind.dtype), "num_warps": 8}
    scales = Launch(quant_scales, kind.device, (groups,), "one program for each scale", count // groups, **constants)
    return _Measuring(_with_known_scales(kind, sizes, True), maxima, scales, count)


def quantize(args: QuantizeArgs, results: QuantizeResults) -> Callable[..., object]:
    input, group = args.input, Group(*args.group)
    if input.numel() == 0:
        return lambda input, codes, scale: scale.fill_(LEAST_SCALE)
    kind = _Conversion(input.get_device(), args.dtype, group, args.rotation)
    return layout.reading_rows(_quantizer(kind, matrix_sizes(input, group), input.dtype), [input], width(input))


def quantize_dense_rows(
    shape: tuple[int, int], values: torch.dtype, codes: torch.dtype, rotation: int, index: int
) -> Callable[..., object]:
    """Binds `quantize` by row, for a matrix that does not exist yet."""
    return _quantizer(_Conversion(index, codes, ROW, rotation), Sizes(*shape, shape[1]), values)


def _quantizer(kind: _Conversion, sizes: Sizes, values: torch.dtype) -> Callable[..., object]:
    encoding, find_maxima, find_scales, count = _measuring(kind, sizes)
    write = encoding.bind(values, kind.dtype, format_of(kind.dtype).scale_dtype)
    if find_maxima is None or find_scales is None:
        return write

    def fill(x: Tensor, codes: Tensor, scale: Tensor) -> None:
        maxima = scale.new_empty(count)
        find_maxima(x, maxima)
        find_scales(maxima, scale)
        write(x, codes, scale)

    return fill


def quantize_any_rows(args: QuantizeArgs) -> Callable[[int], Callable[..., object]] | None:
    """Binds the same call for another number of dense rows, quickly. None if a row takes several kernels."""
    kind, N = _Conversion(args.input.get_device(), args.dtype, ROW, args.rotation), width(args.input)
    dtypes = args.input.dtype, args.dtype, format_of(args.dtype).scale_dtype
    if (tiles := plan.measure_and_encode(N, ROW, device.facts(kind.device))) is None:
        return None
    one, many = (_kernel(kind, tiles, tiling.row_alignment(M, N), True) for M in (1, 2))

    def bind(M: int) -> Callable[..., object]:
        return Launch(many if M > 1 else one, kind.device, (tiles.programs(M, N),), tiles.reason, M, N, N).bind(*dtypes)

    return bind


def quantize_rows(values: Tensor, rotation: int, codes: Tensor, scale: Tensor) -> None:
    """For a kernel whose rows are too long to quantise itself."""
    quantize(QuantizeArgs(values, codes.dtype, ROW, rotation), QuantizeResults(codes, scale))(values, codes, scale)


def encode(
    input: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, codes: Tensor
) -> None:
    if input.numel():
        kind = _Conversion(input.get_device(), dtype, Group(*group), rotation)
        launch = _with_known_scales(kind, matrix_sizes(input, kind.group), True)
        launch(with_dense_rows(input), codes, layout.packed(scale))


def dequantize(
    codes: Tensor, scale: Tensor, dtype: torch.dtype, group: Sequence[int], rotation: int, output: Tensor
) -> None:
    if codes.numel():
        kind = _Conversion(codes.get_device(), codes.dtype, Group(*group), rotation)
        launch = _with_known_scales(kind, matrix_sizes(codes, kind.group), False)
        launch(with_dense_rows(codes), layout.packed(scale), output)
