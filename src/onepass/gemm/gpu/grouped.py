"""What a grouped GEMM needs beside the GEMM's own kernels: its list of row tiles, and its input's gradient."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.gemm import groups
from onepass.gemm.arguments import GemmArgs, GemmResults, GroupedArgs, InputGradientArgs
from onepass.gemm.gpu import launcher
from onepass.gemm.gpu.epilogue import block_scales
from onepass.gemm.gpu.scheduler import in_groups, list_row_tiles, one_tile_each, work_tile
from onepass.gemm.plan.grouped import gradient_tile, most_row_tiles
from onepass.gemm.plan.tiles import ROW_TILE_ENTRY
from onepass.quant import constants
from onepass.quant.gpu_math import BLOCK, decode, rotate
from onepass.quant.packed.gpu import dense
from onepass.quant.packed.gpu_math import Groups, read_values
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin
from onepass.runtime.layout import cdiv, next_power_of_2

_LEAST_SCALE = tl.constexpr(constants.LEAST_SCALE)
_CLEARED = 1024  # values that a program clears at once


@triton.jit
def _clear(
    values: tl.tensor, width: tl.tensor, start: tl.tensor, end: tl.tensor, VALUE: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """Rows `start` to `end`, by all programs together."""
    at, stop = tl.cast(start, tl.int64) * width + tl.program_id(0) * SIZE, tl.cast(end, tl.int64) * width
    while at < stop:
        tl.store(values + at + tl.arange(0, SIZE), VALUE, at + tl.arange(0, SIZE) < stop)
        at += tl.num_programs(0) * SIZE


@triton.jit(do_not_specialize=["M", "room", "N"])
def gemm_row_tiles(
    offsets: tl.tensor,
    row_tiles: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    M: tl.tensor,
    room: tl.tensor,
    N: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CLEARED: tl.constexpr,
) -> None:
    """The first program lists the tiles, and all clear the rows that are in no group. Offsets are kept within `a`."""
    begin()
    if tl.program_id(0) == 0:
        group = tl.arange(0, PADDED)
        starts = tl.minimum(tl.maximum(tl.load(offsets + group, group < GROUPS, 0), 0), M).to(tl.int32)
        ends = tl.minimum(tl.maximum(tl.load(offsets + group + 1, group < GROUPS, 0), starts), M).to(tl.int32)
        list_row_tiles(row_tiles, room, starts, ends, ROWS)
    first, last = tl.minimum(tl.load(offsets), M), tl.minimum(tl.maximum(tl.load(offsets + GROUPS), 0), M)
    _clear(out, N, 0, tl.maximum(first, 0), 0, CLEARED)
    _clear(out, N, last, M, 0, CLEARED)
    if out_scale is not None:
        _clear(out_scale, tl.cdiv(N, BLOCK), 0, tl.maximum(first, 0), _LEAST_SCALE, CLEARED)
        _clear(out_scale, tl.cdiv(N, BLOCK), last, M, _LEAST_SCALE, CLEARED)


def row_tiles_size(M: int, count: int, rows: int) -> int:
    """Of the list for `count` groups."""
    return (most_row_tiles(M, count, rows) + 1) * ROW_TILE_ENTRY


@prepared
def _listing(index: int, M: int, N: int, count: int, rows: int) -> Launch:
    grid = (min(device.facts(index).units, cdiv(M * N, _CLEARED)),)
    sizes: dict[str, Any] = {"GROUPS": count, "PADDED": next_power_of_2(count), "ROWS": rows, "CLEARED": _CLEARED}
    reason = "the groups' sizes are known only on the device"
    return Launch(gemm_row_tiles, index, grid, reason, M, most_row_tiles(M, count, rows), N, **sizes, num_warps=8)


def listed(offsets: Tensor, results: GemmResults, rows: int) -> Tensor:
    (M, N), count = results.out.shape, len(offsets) - 1
    row_tiles = offsets.new_empty(row_tiles_size(M, count, rows), dtype=torch.int32)
    _listing(offsets.get_device(), M, N, count, rows)(layout.packed(offsets), row_tiles, *results)
    return row_tiles


def _run_any_layout(args: GemmArgs, offsets: Tensor, results: GemmResults) -> None:
    w_scale, w_group = groups.apart(args.w, args.w_scale, args.w_group)
    args, strides, aligned = launcher.laid_out(args._replace(w_scale=w_scale, w_group=w_group), results.out)
    launches = launcher.launches_for(
        args, [*args.tensors, *results, torch.int32], results.out.shape[1], strides, aligned
    )
    assert launches is not None
    launches(*args.tensors, *results, listed(offsets, results, launches.rows))


def grouped_linear(args: GroupedArgs, results: GemmResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    gemm, (M, N), count = args.gemm, results.out.shape, len(args.w)
    options = gemm.with_tensors([None] * len(gemm.tensors))  # or a cached call would keep them alive

    def any_layout(*tensors: Any) -> None:
        *_, offsets, out, out_scale = tensors
        _run_any_layout(options.with_tensors(tensors), offsets, GemmResults(out, out_scale))

    strides, like = launcher.strides_for_tma(gemm, results.out), [*launcher.dtypes_of(gemm, results), torch.int32]
    shared_blocks = args.w.shape[1] % max(constants.Group(*args.w_group).rows, 1)
    if strides is None or shared_blocks or not args.offsets.is_contiguous():
        return any_layout
    launches = launcher.launches_for(gemm, like, N, strides, True)
    assert launches is not None
    listing = _listing(args.a.get_device(), M, N, count, launches.rows).bind(args.offsets, torch.int32, *results)
    multiply = launches.gemm.bind(*like)
    new_row_tiles = layout.workspace((row_tiles_size(M, count, launches.rows),), torch.int32, args.a.device)

    def fill(*tensors: Any) -> None:
        *operands, offsets, out, out_scale = tensors
        if not launcher.all_aligned(*operands):
            return any_layout(*tensors)
        row_tiles = new_row_tiles()
        listing(offsets, row_tiles, out, out_scale)
        multiply(*operands, out, out_scale, row_tiles)

    return fill


@triton.jit(do_not_specialize=["M"])
def gemm_input_gradient(
    grad: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    zero_point: tl.tensor,
    global_scale: tl.tensor,
    row_tiles: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    GROUP_COLS: tl.constexpr,
    ROTATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """It sums over the rows of `w`, along which scales change, so it multiplies dequantised values in 16 bits."""
    begin()
    NARROW: tl.constexpr = tl.float16 if grad.dtype.element_ty == tl.float16 else tl.bfloat16
    schedule = in_groups(one_tile_each(M, K, TILE), row_tiles, TILE)
    if tl.program_id(0) >= schedule.items:
        return
    tile = work_tile(tl.program_id(0), schedule, 1, TILE)
    rows, cols = (tile.x + tl.arange(0, TILE.rows)).to(tl.int64)[:, None], tile.y + tl.arange(0, TILE.cols)[None, :]
    acc = tl.zeros((TILE.rows, TILE.cols), tl.float32)
    for first in range(0, N, TILE.block_k):
        n = first + tl.arange(0, TILE.block_k)
        x = tl.load(grad + rows * N + n[None, :], (rows < tile.end) & (n < N)[None, :], 0.0)
        w_rows = tile.group * N + tl.minimum(n, N - 1)
        if FORMAT.group:
            groups, row_bytes = Groups(w_scale, zero_point, tl.cdiv(K, GROUP_COLS)), K * FORMAT.bits // 8
            y = read_values(w, row_bytes, groups, w_rows, tile.y, TILE.cols, FORMAT, GROUP_COLS, TILE.native_decode)
            if global_scale is not None:
                y *= tl.load(global_scale + w_rows)[:, None]
        else:
            codes = tl.load(w + w_rows.to(tl.int64)[:, None] * K + cols, cols < K, 0)
            if GROUP_COLS and TILE.cols > BLOCK:
                scale = block_scales(w_scale, w_rows[:, None], cols // BLOCK, K, GROUP_ROWS)
            elif GROUP_COLS:
                scale = block_scales(w_scale, w_rows, tile.y // BLOCK, K, GROUP_ROWS)[:, None]
            else:
                scale = tl.load(w_scale + w_rows * GROUP_ROWS)[:, None]
            y = decode(codes, FORMAT, TILE.native_decode).to(tl.float32) * scale
        acc = tl.dot(x.to(NARROW), y.to(NARROW), acc)
    tl.store(out + rows * K + cols, rotate(acc, ROTATION), (rows < tile.end) & (cols < K))


def grouped_input_gradient(args: InputGradientArgs, out: Tensor) -> None:
    if out.numel() == 0:
        return
    (count, N, K), M, index, format = args.packed.shape, len(out), out.get_device(), args.packed.format
    group = constants.Group(1, args.packed.group) if format.group else constants.Group(*args.w_group)
    tile = gradient_tile(args.rotation, out.itemsize, device.facts(index))
    options: dict[str, Any] = {"GROUP_ROWS": group.rows, "GROUP_COLS": group.cols, "ROTATION": args.rotation}
    options |= {"FORMAT": format, "TILE": tile, "num_warps": tile.warps, "num_stages": tile.stages}
    grid = (most_row_tiles(M, count, tile.rows) * cdiv(K, tile.cols),)
    launch = Launch(gemm_input_gradient, index, grid, "weights are dequantised as they are read", M, N, K, **options)
    row_tiles = listed(args.offsets, GemmResults(out, None), tile.rows)
    launch(layout.packed(args.grad), *dense(args.packed), row_tiles, out)
