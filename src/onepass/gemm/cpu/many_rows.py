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
from onepass.gemm.cpu.epilogue import ends_with_bias, expect, finish_biased, read_bias
from onepass.gemm.cpu.operand import read_block, read_scales
from onepass.gemm.cpu.problem import (
    ACCUMULATORS,
    FLOAT_CODES,
    INTEGER_CODES,
    STEP,
    Addresses,
    Block,
    Epilogue,
    Operand,
    Problem,
)
from onepass.gemm.cpu.tiles import RAW, ROUNDED, TILE_COLS, UNFINISHED, Scaling, Square, Tile
from onepass.quant.constants import BLOCK
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.emit import LINE
from onepass.runtime.cpu.lanes import LANES
from onepass.runtime.cpu.math import expanded, f32, keep_loops_short, outline, round_up, row
from onepass.runtime.cpu.rows import address_of, release, row_at, scratch, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

_MOST_ITEM_ROWS, _MOST_ITEM_COLS = 128, 192
_ITEM_SIZE = _MOST_ITEM_ROWS * _MOST_ITEM_COLS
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
    weights: int  # TILE_COLS rows of STEP
    excess: int  # TILE_COLS for each block of those
    weight_scales: int  # _MOST_ITEM_COLS for each
    sums: int  # _ITEM_SIZE words for each half: for each panel, its columns one after another
    accumulators: int  # float64, laid out as one half of the sums


@outline
def _pack(spare: Any, buffers: _Buffers, at: Addresses, a: Operand, step: int, top: int, height: int) -> None:
    """Rows of the input into the panels, by way of `spare`, and their scales."""
    keep_loops_short()
    element = spare[0]
    lanes, rows, itemsize, offset = native.sizes_of(element)
    for m in range(0, height, lanes):
        panel = buffers.panels + m // rows * buffers.panel_bytes + m % rows * 4
        for k in range(0, a.K, _RUN):
            run = Block(top + m, k, min(lanes, height - m), min(_RUN, a.K - k))
            source, stride = at.a + run.top * a.stride + k, a.stride
            if itemsize > 1 or run.height < lanes or run.width % LINE:
                source, stride = address_of(spare), _RUN * itemsize
                read_block(element, source, stride, at.a, a, run)
            for i in range(0, round_up(run.width, LINE) * itemsize, 4 * lanes):
                target = panel + (k * itemsize + i) * rows
                native.transpose(element, Square(source + i, stride, target, 4 * rows, offset * 0x01010101, 0))
    for k in range(0, a.K, step):
        read_scales(row_at(buffers.input_scales, 0.0, k // step * _MOST_ITEM_ROWS, height), at.a_scale, a, top, k)


@expanded
def _multiply(element: Any, buffers: _Buffers, at: Addresses, problem: Problem, part: Block, half: int, k: int) -> None:
    """Add STEP elements of K, from `k` on, to the totals of one half of `part`. The last leave them in the sums."""
    w, step, epilogue, (lanes, rows, itemsize, _) = problem.w, problem.step, problem.epilogue, native.sizes_of(element)
    left, depth, last = half * epilogue.N + part.left, min(STEP, w.K - k), k + STEP >= w.K
    after = at.w + ((left + part.width) * w.stride if last else left * w.stride + k + STEP)
    final, share = RAW if epilogue.out_kind == ACCUMULATORS else ROUNDED, (rows * TILE_COLS - 1) // part.width + 1
    for block, i in enumerate(range(0, depth, step)):
        scales = row_at(buffers.weight_scales, 0.0, block * _MOST_ITEM_COLS, part.width)
        read_scales(scales, at.w_scale, w, left, k + i)
    for n in range(0, part.width, TILE_COLS):
        taken = Block(left + n, k, min(TILE_COLS, part.width - n), depth)
        weights, stride = at.w + taken.top * w.stride + k, w.stride
        ahead = weights + TILE_COLS * w.stride if n + TILE_COLS < part.width else after
        if itemsize > 1 or taken.height < TILE_COLS or depth % LINE:
            weights, stride = buffers.weights, STEP * itemsize + LINE
            read_block(element, weights, stride, at.w, w, taken)
        for m in range(0, part.height, rows):
            height, start, done = min(rows, part.height - m), m * _MOST_ITEM_COLS + n * rows, n // TILE_COLS * share
            if last and half == 0:  # a share of the panel's rows with each tile, so that none waits long
                expect(Block(part.top + m + done, part.left, min(share, height - done), part.width), at, epilogue)
            panel = buffers.panels + m // rows * buffers.panel_bytes + k * itemsize * rows
            sums, totals = buffers.sums + 4 * (half * _ITEM_SIZE + start), buffers.accumulators + 8 * start
            vectors, fresh, excess = (height + lanes - 1) // lanes, np.intp(m == 0), buffers.excess
            by_row = buffers.input_scales + 8 * (k // step * _MOST_ITEM_ROWS + m)
            by_column = buffers.weight_scales + 8 * n
            for i in range(0, max(depth, 1), step):
                inputs, own, count = panel + i * itemsize * rows, weights + i * itemsize, min(step, depth - i)
                tile = Tile(inputs, vectors, own, stride, count, ahead + i, w.stride, excess, fresh, sums)
                native.multiply_tile(element, tile)
                first, ending = np.intp(k + i == 0), final if k + i + step >= w.K else UNFINISHED
                native.scale_tile(element, Scaling(sums, vectors, by_row, by_column, totals, first, ending))
                by_row, by_column = by_row + 8 * _MOST_ITEM_ROWS, by_column + 8 * _MOST_ITEM_COLS
                excess += 4 * TILE_COLS


@outline
def _transpose_back(element: Any, sums: int, m: int, width: int, bias: int, target: int, stride: int) -> None:
    """One register's rows of `sums`, from row `m` on, plus any bias, into rows `stride` words apart."""
    keep_loops_short()
    lanes, rows, _, _ = native.sizes_of(element)
    source = sums + 4 * (m // rows * rows * _MOST_ITEM_COLS + m % rows)
    for n in range(0, width, lanes):
        added = bias + 4 * n if bias else 0
        native.transpose(element, Square(source + 4 * n * rows, 4 * rows, target + 4 * n, 4 * stride, 0, added))


@expanded
def _store(element: Any, sums: int, part: Block, at: Addresses, epilogue: Epilogue, strips: Any) -> None:
    """Whole squares that need only a bias go straight to the result, and others by way of `strips`."""
    (top, left, height, width), lanes = part, native.sizes_of(element).lanes
    gates, ups, biases, working = strips
    stride, direct = round_up(width, LANES), ends_with_bias(at, epilogue) and width % lanes == 0
    for half in range(epilogue.halves if at.bias else 0):
        read_bias(row(biases, half, stride, width), at, epilogue, half * epilogue.N + left)
    for m in range(0, height, lanes):
        whole = direct and m + lanes <= height
        for half in range(epilogue.halves):
            bias = address_of(biases) + 4 * half * stride if at.bias else 0
            target = at.out + 4 * ((top + m) * epilogue.N + left) if whole else address_of(ups if half else gates)
            own = sums + 4 * half * _ITEM_SIZE
            _transpose_back(element, own, m, width, bias, target, epilogue.N if whole else stride)
        if not whole:
            finish_biased(gates, ups, Block(top + m, left, min(lanes, height - m), width), at, epilogue, working)


@kernel
def gemm_many_rows(begin: int, end: int, addresses: Any, element: Any, problem: Problem, item: _Item) -> None:
    keep_loops_short()
    at, (M, step, a, _, epilogue) = Addresses(*addresses), problem
    N, (lanes, rows, itemsize, _) = epilogue.N, native.sizes_of(element)
    across, blocks = (N + item.cols - 1) // item.cols, (a.K + step - 1) // step
    panel_bytes = round_up(a.K, LINE) * itemsize * rows
    panel_memory, panels = scratch((item.rows + rows - 1) // rows * panel_bytes)
    sum_memory, sums = scratch(16 * _ITEM_SIZE)  # a word for each half, and a float64 accumulator
    row_memory, (spare,) = workspace(element, max(lanes * _RUN, TILE_COLS * (STEP + LINE)), (True,))
    most_scales = max(blocks * _MOST_ITEM_ROWS, STEP // step * _MOST_ITEM_COLS)
    scale_memory, scales = workspace(0.0, most_scales, (True, True, True))
    strip_memory, strips = workspace(f32(0), lanes * item.cols, (True, True, True, True))
    by_row, by_column, excess = address_of(scales[0]), address_of(scales[1]), address_of(scales[2])
    buffers = _Buffers(panels, panel_bytes, by_row, address_of(spare), excess, by_column, sums, sums + 8 * _ITEM_SIZE)
    for index in range(begin, end):
        top, left = index // across * item.rows, index % across * item.cols
        part = Block(top, left, min(item.rows, M - top), min(item.cols, N - left))
        if index == begin or left == 0:
            _pack(spare, buffers, at, a, step, top, part.height)
        for half in range(epilogue.halves):
            for k in range(0, max(a.K, 1), STEP):
                _multiply(element, buffers, at, problem, part, half, k)
        _store(element, sums, part, at, epilogue, strips)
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
