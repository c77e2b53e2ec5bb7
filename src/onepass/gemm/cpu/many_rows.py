"""A GEMM of many rows. INT8 has exact sums, and all else float32 ones. No second copy of the weights is kept.

A thread transposes a block of the input into panels that stay in its cache, so that a register has a row in each lane.
The weights then pass by as they are stored, a few rows at a time, and the results are transposed back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu import native
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.operand import read_block, read_scales
from onepass.gemm.cpu.problem import ACCUMULATORS, FLOAT_CODES, INTEGER_CODES, STEP, Addresses, Block, Operand, Problem
from onepass.gemm.cpu.tiles import RAW, ROUNDED, TILE_COLS, UNFINISHED, Scaling, Square, Tile
from onepass.quant.constants import BLOCK
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.emit import LINE
from onepass.runtime.cpu.lanes import LANES
from onepass.runtime.cpu.math import f32, outline, round_up
from onepass.runtime.cpu.rows import address_of, release, row_at, scratch, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

_MOST_ITEM_ROWS, _MOST_ITEM_COLS = 128, 192
_WHOLE_COLS = 48  # fill both tiles and squares
_ITEMS_PER_THREAD = 8
_RUN = 512  # elements of K that are made ready for packing at once


class _Item(NamedTuple):
    rows: int
    cols: int


class _Buffers(NamedTuple):
    """Addresses of a thread's working memory."""

    panels: int
    panel_bytes: int
    input_scales: int  # _MOST_ITEM_ROWS for each block of K
    weights: int  # TILE_COLS rows of one block
    excess: int
    weight_scales: int
    accumulators: int


@outline
def _pack(spare: Any, buffers: _Buffers, at: Addresses, a: Operand, step: int, top: int, height: int) -> None:
    """Rows of the input into the panels, by way of `spare`, and their scales."""
    element, source = spare[0], address_of(spare)
    lanes, rows, itemsize, offset = native.sizes_of(element)
    for m in range(0, height, lanes):
        panel = buffers.panels + m // rows * buffers.panel_bytes + m % rows * 4
        for k in range(0, a.K, _RUN):
            run = Block(top + m, k, min(lanes, height - m), min(_RUN, a.K - k))
            read_block(element, source, _RUN * itemsize, at.a, a, run)
            for i in range(0, round_up(run.width, LINE) * itemsize, 4 * lanes):
                target = panel + (k * itemsize + i) * rows
                native.transpose(element, Square(source + i, _RUN * itemsize, target, 4 * rows, offset * 0x01010101))
    for block in range((a.K + step - 1) // step):
        scales = row_at(buffers.input_scales, 0.0, block * _MOST_ITEM_ROWS, height)
        read_scales(scales, at.a_scale, a, top, block * step)


@outline
def _multiply(element: Any, buffers: _Buffers, at: Addresses, problem: Problem, part: Block, sums: int) -> None:
    """Fill `sums` with the scaled totals of `part`: for each panel, its columns one after another."""
    w, step, (lanes, rows, itemsize, _) = problem.w, problem.step, native.sizes_of(element)
    final = RAW if problem.epilogue.out_kind == ACCUMULATORS else ROUNDED
    for block in range(max((w.K + step - 1) // step, 1)):
        k = block * step
        depth = min(step, w.K - k)
        first, last = np.intp(k == 0), np.intp(k + depth == w.K)
        if depth and (first or w.group.cols):
            read_scales(row_at(buffers.weight_scales, 0.0, 0, part.width), at.w_scale, w, part.left, k)
        for n in range(0, part.width, TILE_COLS):
            taken = Block(part.left + n, k, min(TILE_COLS, part.width - n), depth)
            if itemsize == 1 and taken.height == TILE_COLS and depth % LINE == 0:
                weights, stride = at.w + taken.top * w.stride + k, w.stride
            else:
                weights, stride = buffers.weights, STEP * itemsize + LINE
                read_block(element, weights, stride, at.w, w, taken)
            if n + TILE_COLS < part.width:
                ahead = at.w + (taken.top + TILE_COLS) * w.stride + k
            else:
                ahead = at.w + ((part.left + part.width) * w.stride if last else part.left * w.stride + k + step)
            for m in range(0, part.height, rows):
                panel = buffers.panels + m // rows * buffers.panel_bytes + k * itemsize * rows
                vectors, start = (min(rows, part.height - m) + lanes - 1) // lanes, m * _MOST_ITEM_COLS + n * rows
                own, accumulators = sums + 4 * start, buffers.accumulators + 8 * start
                tile = Tile(
                    panel, vectors, weights, stride, depth, ahead, w.stride, buffers.excess, np.intp(m == 0), own
                )
                native.multiply_tile(element, tile)
                by_row = buffers.input_scales + 8 * (block * _MOST_ITEM_ROWS + m)
                scaling = Scaling(
                    own,
                    vectors,
                    by_row,
                    buffers.weight_scales + 8 * n,
                    accumulators,
                    first,
                    final if last else UNFINISHED,
                )
                native.scale_tile(element, scaling)


@outline
def _transpose_back(element: Any, sums: int, m: int, width: int, target: Any) -> None:
    """One register's rows of `sums`, from row `m` on, as `finish` takes them."""
    lanes, rows, _, _ = native.sizes_of(element)
    source = sums + 4 * (m // rows * rows * _MOST_ITEM_COLS + m % rows)
    for n in range(0, width, lanes):
        square = Square(source + 4 * n * rows, 4 * rows, address_of(target) + 4 * n, 4 * round_up(width, LANES), 0)
        native.transpose(element, square)


@kernel
def gemm_many_rows(begin: int, end: int, addresses: Any, element: Any, problem: Problem, item: _Item) -> None:
    at, (M, step, a, _, epilogue) = Addresses(*addresses), problem
    N, (lanes, rows, itemsize, _) = epilogue.N, native.sizes_of(element)
    across, blocks = (N + item.cols - 1) // item.cols, max((a.K + step - 1) // step, 1)
    panel_bytes, item_size = round_up(a.K, LINE) * itemsize * rows, _MOST_ITEM_ROWS * _MOST_ITEM_COLS
    panel_memory, panels = scratch((item.rows + rows - 1) // rows * panel_bytes)
    sum_memory, sums = scratch(16 * item_size)  # a word for each half, and a float64 accumulator
    row_memory, (spare,) = workspace(element, max(lanes * _RUN, TILE_COLS * (STEP + LINE)), (True,))
    scale_memory, (by_row, by_column, excess) = workspace(
        0.0, max(blocks * _MOST_ITEM_ROWS, _MOST_ITEM_COLS), (True, True, True)
    )
    strip_memory, (gates, ups, working) = workspace(f32(0), lanes * item.cols, (True, True, True))
    buffers = _Buffers(
        panels,
        panel_bytes,
        address_of(by_row),
        address_of(spare),
        address_of(excess),
        address_of(by_column),
        sums + 8 * item_size,
    )
    for index in range(begin, end):
        top, left = index // across * item.rows, index % across * item.cols
        height, width = min(item.rows, M - top), min(item.cols, N - left)
        if index == begin or left == 0:
            _pack(spare, buffers, at, a, step, top, height)
        for half in range(epilogue.halves):
            part = Block(top, half * N + left, height, width)
            _multiply(element, buffers, at, problem, part, sums + 4 * half * item_size)
        for m in range(0, height, lanes):
            for half in range(epilogue.halves):
                _transpose_back(element, sums + 4 * half * item_size, m, width, ups if half else gates)
            finish(gates, ups, Block(top + m, left, min(lanes, height - m), width), at, epilogue, working)
    for memory in strip_memory, scale_memory, row_memory, sum_memory, panel_memory:
        release(memory)


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    chosen = {INTEGER_CODES: native.INTEGERS, FLOAT_CODES: native.FP8}.get(problem.a.kind, native.FLOATS)
    M, N = problem.M, problem.epilogue.N
    rows = cdiv(cdiv(M, cdiv(M, _MOST_ITEM_ROWS)), chosen.lanes) * chosen.lanes
    for_the_threads = N * cdiv(M, rows) // (_ITEMS_PER_THREAD * torch.get_num_threads())
    cols = min(max(for_the_threads // _WHOLE_COLS, 1) * _WHOLE_COLS, _MOST_ITEM_COLS)
    item = _Item(rows, cols if results.out_scale is None else BLOCK)
    work = item.rows * item.cols * problem.epilogue.halves * (problem.a.K * chosen.itemsize // 64 + 4)
    items, fixed = cdiv(M, item.rows) * cdiv(N, item.cols), (chosen.element(0), problem, item)
    return spreading(gemm_many_rows, items, work, (*args.tensors, *results), fixed)
