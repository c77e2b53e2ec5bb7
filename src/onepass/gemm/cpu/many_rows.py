"""A GEMM of many rows. INT8 has exact sums, and all else float32 ones. No second copy of the weights is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu import native
from onepass.gemm.cpu.epilogue import expect
from onepass.gemm.cpu.instructions import InstructionSet
from onepass.gemm.cpu.operand import read_block, read_scales
from onepass.gemm.cpu.pairing import by_input
from onepass.gemm.cpu.panels import (
    ITEM_SIZE,
    MOST_ITEM_COLS,
    MOST_ITEM_ROWS,
    Item,
    Panels,
    allocate,
    pack,
    panel_at,
    part_of,
    share_out,
    store,
)
from onepass.gemm.cpu.problem import (
    ACCUMULATORS,
    FLOAT_CODES,
    INTEGER_CODES,
    STEP,
    Addresses,
    Block,
    Problem,
)
from onepass.gemm.cpu.tiles import RAW, ROUNDED, TILE_COLS, UNFINISHED, Scaling, Tile
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.emit import LINE
from onepass.runtime.cpu.math import expanded, keep_loops_short, row
from onepass.runtime.cpu.rows import address_of, release, row_at, scratch, workspace
from onepass.runtime.cpu.threads import spreading


class _Buffers(NamedTuple):
    """Addresses of a thread's working memory."""

    panels: Panels
    input_scales: int  # MOST_ITEM_ROWS for each block of K
    weights: int  # TILE_COLS rows of STEP
    excess: int  # TILE_COLS for each block of those
    weight_scales: int  # MOST_ITEM_COLS for each
    sums: int  # ITEM_SIZE words for each half: for each panel, its columns one after another
    accumulators: int  # float64, laid out as one half of the sums


@expanded
def _multiply(element: Any, buffers: _Buffers, at: Addresses, problem: Problem, part: Block, half: int, k: int) -> None:
    """Add STEP elements of K, from `k` on, to the totals of one half of `part`. The last leave them in the sums."""
    w, step, epilogue, (lanes, rows, itemsize, _) = problem.w, problem.step, problem.epilogue, native.sizes_of(element)
    left, depth, last = half * epilogue.N + part.left, min(STEP, w.K - k), k + STEP >= w.K
    after = at.w + ((left + part.width) * w.stride if last else left * w.stride + k + STEP)
    final, share = RAW if epilogue.out_kind == ACCUMULATORS else ROUNDED, (rows * TILE_COLS - 1) // part.width + 1
    for block, i in enumerate(range(0, depth, step)):
        scales = row_at(buffers.weight_scales, 0.0, block * MOST_ITEM_COLS, part.width)
        read_scales(scales, at.w_scale, w, left, k + i)
    for n in range(0, part.width, TILE_COLS):
        taken = Block(left + n, k, min(TILE_COLS, part.width - n), depth)
        weights, stride = at.w + taken.top * w.stride + k, w.stride
        ahead = weights + TILE_COLS * w.stride if n + TILE_COLS < part.width else after
        if itemsize > 1 or taken.height < TILE_COLS or depth % LINE:
            weights, stride = buffers.weights, STEP * itemsize + LINE
            read_block(element, weights, stride, at.w, w, taken)
        for m in range(0, part.height, rows):
            height, start, done = min(rows, part.height - m), m * MOST_ITEM_COLS + n * rows, n // TILE_COLS * share
            if last and half == 0:  # a share of the panel's rows with each tile, so that none waits long
                expect(Block(part.top + m + done, part.left, min(share, height - done), part.width), at, epilogue)
            panel = panel_at(element, buffers.panels, m, k)
            sums, totals = buffers.sums + 4 * (half * ITEM_SIZE + start), buffers.accumulators + 8 * start
            vectors, fresh, excess = (height + lanes - 1) // lanes, np.intp(m == 0), buffers.excess
            by_row = buffers.input_scales + 8 * (k // step * MOST_ITEM_ROWS + m)
            by_column = buffers.weight_scales + 8 * n
            for i in range(0, max(depth, 1), step):
                inputs, own, count = panel + i * itemsize * rows, weights + i * itemsize, min(step, depth - i)
                tile = Tile(inputs, vectors, own, stride, count, ahead + i, w.stride, excess, fresh, sums)
                native.multiply_tile(element, tile)
                first, ending = np.intp(k + i == 0), final if k + i + step >= w.K else UNFINISHED
                native.scale_tile(element, Scaling(sums, vectors, by_row, by_column, totals, first, ending))
                by_row, by_column = by_row + 8 * MOST_ITEM_ROWS, by_column + 8 * MOST_ITEM_COLS
                excess += 4 * TILE_COLS


@kernel
def gemm_many_rows(begin: int, end: int, addresses: Any, element: Any, problem: Problem, item: Item) -> None:
    keep_loops_short()
    at, (M, step, a, _, epilogue) = Addresses(*addresses), problem
    blocks = (a.K + step - 1) // step
    panels, spare, strips, held = allocate(element, item, a.K)
    sum_memory, sums = scratch(16 * ITEM_SIZE)  # a word for each half, and a float64 accumulator
    most_scales = max(blocks * MOST_ITEM_ROWS, STEP // step * MOST_ITEM_COLS)
    scale_memory, scales = workspace(0.0, most_scales, (True, True, True))
    by_row, by_column, excess = address_of(scales[0]), address_of(scales[1]), address_of(scales[2])
    buffers = _Buffers(panels, by_row, address_of(spare), excess, by_column, sums, sums + 8 * ITEM_SIZE)
    for index in range(begin, end):
        part = part_of(index, item, M, epilogue.N)
        if index == begin or part.left == 0:
            pack(spare, panels, at, a, part.top, part.height)
            for block in range(blocks):
                read_scales(row(scales[0], block, MOST_ITEM_ROWS, part.height), at.a_scale, a, part.top, block * step)
        for half in range(epilogue.halves):
            for k in range(0, max(a.K, 1), STEP):
                _multiply(element, buffers, at, problem, part, half, k)
        store(element, sums, part, at, epilogue, strips)
    for memory in scale_memory, sum_memory, *held:
        release(memory)


def bind(args: GemmArgs, results: GemmResults, problem: Problem) -> Callable[..., None]:
    def with_instructions(chosen: InstructionSet) -> Callable[..., None]:
        item, count, work = share_out(chosen, problem.M, problem.a.K, problem.epilogue)
        return spreading(gemm_many_rows, count, work, (*args.tensors, *results), (chosen.element(0), problem, item))

    if chosen := {INTEGER_CODES: native.INTEGERS, FLOAT_CODES: native.FP8}.get(problem.a.kind):
        return with_instructions(chosen)
    return by_input(with_instructions, problem.M, problem.a)
