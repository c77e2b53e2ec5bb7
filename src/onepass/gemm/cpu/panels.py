"""What the GEMMs of many rows share: their items, and the transposes on the way in and out.

A thread transposes a block of the input into panels that stay in its cache, so that a register has a row in each lane.
The weights then pass by as they are stored, a few rows at a time, and the results are transposed back.
"""

from typing import Any, NamedTuple

import torch

from onepass.gemm.cpu import native
from onepass.gemm.cpu.epilogue import ends_with_bias, finish_biased, read_bias
from onepass.gemm.cpu.instructions import InstructionSet
from onepass.gemm.cpu.operand import read_block
from onepass.gemm.cpu.problem import CODES, STEP, Addresses, Block, Epilogue, Operand
from onepass.gemm.cpu.tiles import TILE_COLS, Square
from onepass.quant.constants import BLOCK
from onepass.runtime.cpu.emit import LINE
from onepass.runtime.cpu.lanes import LANES
from onepass.runtime.cpu.math import expanded, f32, inline, keep_loops_short, outline, round_up, row
from onepass.runtime.cpu.rows import address_of, scratch, workspace
from onepass.runtime.layout import cdiv

MOST_ITEM_ROWS, MOST_ITEM_COLS = 128, 192
ITEM_SIZE = MOST_ITEM_ROWS * MOST_ITEM_COLS
_WHOLE_COLS = 48  # fill both tiles and squares
_ITEMS_PER_THREAD = 8
_RUN = 512  # elements of K that are made ready for packing at once


class Item(NamedTuple):
    rows: int
    cols: int


class Panels(NamedTuple):
    address: int
    stride: int  # in bytes


class Memory(NamedTuple):
    """Of one thread."""

    panels: Panels
    spare: Any  # rows of the input on their way into the panels, and later a tile's weights
    strips: Any  # for `store`
    held: tuple[int, int, int]  # for `release`


@inline
def allocate(element: Any, item: Item, K: int) -> Memory:
    lanes, rows, itemsize, _ = native.sizes_of(element)
    stride = round_up(K, LINE) * itemsize * rows
    panel_memory, address = scratch((item.rows + rows - 1) // rows * stride)
    spare_memory, (spare,) = workspace(element, max(lanes * _RUN, TILE_COLS * (STEP + LINE)), (True,))
    strip_memory, strips = workspace(f32(0), lanes * item.cols, (True, True, True, True))
    return Memory(Panels(address, stride), spare, strips, (strip_memory, spare_memory, panel_memory))


@inline
def panel_at(element: Any, panels: Panels, m: int, k: int) -> int:
    """The address of element `k` of K in the panel that holds row `m`."""
    _, rows, itemsize, _ = native.sizes_of(element)
    return panels.address + m // rows * panels.stride + k * itemsize * rows


@inline
def part_of(index: int, item: Item, M: int, N: int) -> Block:
    """Items that share their rows follow one another."""
    across = (N + item.cols - 1) // item.cols
    top, left = index // across * item.rows, index % across * item.cols
    return Block(top, left, min(item.rows, M - top), min(item.cols, N - left))


@outline
def pack(spare: Any, panels: Panels, at: Addresses, a: Operand, top: int, height: int) -> None:
    """Rows of the input into the panels, by way of `spare`."""
    keep_loops_short()
    element = spare[0]
    lanes, rows, itemsize, offset = native.sizes_of(element)
    for m in range(0, height, lanes):
        for k in range(0, a.K, _RUN):
            run = Block(top + m, k, min(lanes, height - m), min(_RUN, a.K - k))
            source, stride = at.a + run.top * a.stride + k, a.stride
            if itemsize > 1 or run.height < lanes or run.width % LINE:
                source, stride = address_of(spare), _RUN * itemsize
                read_block(element, source, stride, at.a, a, run)
            for i in range(0, round_up(run.width, LINE) * itemsize, 4 * lanes):
                target = panel_at(element, panels, m, k) + i * rows + m % rows * 4
                native.transpose(element, Square(source + i, stride, target, 4 * rows, offset * 0x01010101, 0))


@outline
def _transpose_back(element: Any, sums: int, m: int, width: int, bias: int, target: int, stride: int) -> None:
    """One register's rows of `sums`, from row `m` on, plus any bias, into rows `stride` words apart."""
    keep_loops_short()
    lanes, rows, _, _ = native.sizes_of(element)
    source = sums + 4 * (m // rows * rows * MOST_ITEM_COLS + m % rows)
    for n in range(0, width, lanes):
        added = bias + 4 * n if bias else 0
        native.transpose(element, Square(source + 4 * n * rows, 4 * rows, target + 4 * n, 4 * stride, 0, added))


@expanded
def store(element: Any, sums: int, part: Block, at: Addresses, epilogue: Epilogue, strips: Any) -> None:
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
            own = sums + 4 * half * ITEM_SIZE
            _transpose_back(element, own, m, width, bias, target, epilogue.N if whole else stride)
        if not whole:
            finish_biased(gates, ups, Block(top + m, left, min(lanes, height - m), width), at, epilogue, working)


class Share(NamedTuple):
    """How a GEMM is cut up for the threads."""

    item: Item
    items: int
    work: int  # of each


def share_out(chosen: InstructionSet, M: int, K: int, epilogue: Epilogue) -> Share:
    rows = cdiv(cdiv(M, cdiv(M, MOST_ITEM_ROWS)), chosen.lanes) * chosen.lanes
    for_the_threads = epilogue.N * cdiv(M, rows) // (_ITEMS_PER_THREAD * torch.get_num_threads())
    cols = min(max(for_the_threads // _WHOLE_COLS, 1) * _WHOLE_COLS, MOST_ITEM_COLS)
    item = Item(rows, BLOCK if epilogue.out_kind == CODES else cols)
    work = item.rows * item.cols * epilogue.halves * (K * chosen.itemsize // 64 + 4)
    return Share(item, cdiv(M, item.rows) * cdiv(epilogue.N, item.cols), work)
