"""The GEMM of many rows and packed weights.

A tile's codes are decoded into the nearest cache. Scales multiply each group's sums, so that no weight is rounded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onepass.gemm.arguments import GemmResults, PackedArgs
from onepass.gemm.cpu import native
from onepass.gemm.cpu.epilogue import prefetch
from onepass.gemm.cpu.instructions import InstructionSet
from onepass.gemm.cpu.nibbles import Decoding
from onepass.gemm.cpu.operand import read_block
from onepass.gemm.cpu.pairing import by_input
from onepass.gemm.cpu.panels import (
    ITEM_SIZE,
    MOST_ITEM_COLS,
    Item,
    Panels,
    allocate,
    pack,
    panel_at,
    part_of,
    share_out,
    store,
)
from onepass.gemm.cpu.problem import FLOAT_CODES, STEP, Addresses, Block, Epilogue, Operand, PackedAddresses, operand_of
from onepass.gemm.cpu.tiles import TILE_COLS, GroupedTile
from onepass.quant.constants import ROW
from onepass.quant.packed.arguments import MULTIPLE
from onepass.quant.packed.cpu_math import E4M3_CODES, E4M3_MANTISSA, E4M3_SCALES, INTEGERS, Rows, read_scales, rows_of
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.emit import LINE
from onepass.runtime.cpu.math import f32, inline, keep_loops_short, outline, round_up, row
from onepass.runtime.cpu.rows import address_of, release, row_at, scratch, workspace
from onepass.runtime.cpu.threads import spreading

_MOST_GROUPS = STEP // MULTIPLE  # in a step


class _Buffers(NamedTuple):
    """A thread's working memory."""

    panels: Panels
    weights: Any  # TILE_COLS rows of STEP
    scales: Any  # as many of _MOST_GROUPS


@inline
def _folds_scales(of: Rows) -> bool:
    """NVFP4's groups are too short to scale their sums cheaply. Its whole step is one group, under the global scale."""
    return of.scale_kind == E4M3_SCALES


@outline
def _decode(buffers: _Buffers, given: PackedAddresses, of: Rows, taken: Block) -> None:
    """The values and scales of a tile's weights."""
    keep_loops_short()
    element, target = buffers.weights[0], address_of(buffers.weights)
    stride, groups = STEP * buffers.weights.itemsize + LINE, (taken.width + of.group - 1) // of.group
    if of.code_kind == E4M3_CODES:
        prefetch(given.w, 1, of.K, Block(taken.top + TILE_COLS, taken.left, TILE_COLS, taken.width))
        read_block(element, target, stride, given.w, Operand(FLOAT_CODES, E4M3_MANTISSA, of.K, of.K, False, ROW), taken)
    for i in range(taken.height):
        n = taken.top + i
        first, scales = n * of.groups + taken.left // of.group, row(buffers.scales, i, _MOST_GROUPS, groups)
        read_scales(scales, given.scale, of, first)
        if of.code_kind != E4M3_CODES:
            codes, integer = given.w + n * of.row_bytes + taken.left // 2, np.intp(of.code_kind == INTEGERS)
            zeros, own = given.zero_point + first if given.zero_point else 0, target + i * stride
            folded, ahead = address_of(scales) if _folds_scales(of) else 0, codes + TILE_COLS * of.row_bytes
            native.decode_nibbles(element, Decoding(codes, taken.width, integer, zeros, of.group, folded, own, ahead))
        if _folds_scales(of):
            scales[0] = row_at(given.global_scale, f32(0), n, 1)[0] if given.global_scale else f32(1)


@outline
def _multiply(buffers: _Buffers, given: PackedAddresses, of: Rows, part: Block, sums: int) -> None:
    """`part.left` is its first row of weights."""
    keep_loops_short()
    element, weights, scales = buffers.weights[0], address_of(buffers.weights), address_of(buffers.scales)
    (lanes, rows, itemsize, _), group = native.sizes_of(element), STEP if _folds_scales(of) else of.group
    for m in range(0, part.height, rows):
        totals = row_at(sums, f32(0), m * MOST_ITEM_COLS, round_up(part.width, TILE_COLS) * rows)
        for i in range(len(totals)):
            totals[i] = 0
    for k in range(0, of.K, STEP):
        depth, stride = min(STEP, of.K - k), STEP * itemsize + LINE
        for n in range(0, part.width, TILE_COLS):
            _decode(buffers, given, of, Block(part.left + n, k, min(TILE_COLS, part.width - n), depth))
            for m in range(0, part.height, rows):
                panel = panel_at(element, buffers.panels, m, k)
                vectors, own = (min(rows, part.height - m) + lanes - 1) // lanes, 4 * (m * MOST_ITEM_COLS + n * rows)
                native.multiply_groups(
                    element,
                    GroupedTile(panel, vectors, weights, stride, depth, group, scales, 4 * _MOST_GROUPS, sums + own),
                )


@kernel
def gemm_packed_tiles(
    begin: int, end: int, addresses: Any, element: Any, M: int, a: Operand, of: Rows, epilogue: Epilogue, item: Item
) -> None:
    keep_loops_short()
    given = PackedAddresses(*addresses)
    at = Addresses(given.a, 0, 0, 0, given.bias, given.gate, given.residual, given.out, given.out_scale)
    panels, spare, strips, held = allocate(element, item, a.K)
    sum_memory, sums = scratch(8 * ITEM_SIZE)  # a word for each half
    scale_memory, (scales,) = workspace(f32(0), TILE_COLS * _MOST_GROUPS, (True,))
    for index in range(begin, end):
        top, left, height, width = part = part_of(index, item, M, epilogue.N)
        if index == begin or left == 0:
            pack(spare, panels, at, a, top, height)
        for half in range(epilogue.halves):
            own = Block(top, half * epilogue.N + left, height, width)
            _multiply(_Buffers(panels, spare, scales), given, of, own, sums + 4 * half * ITEM_SIZE)
        store(element, sums, part, at, epilogue, strips)
    for memory in scale_memory, sum_memory, *held:
        release(memory)


def bind(args: PackedArgs, results: GemmResults, epilogue: Epilogue) -> Callable[..., None]:
    M, a = results.out.shape[:-1].numel(), operand_of(args.a, epilogue.strides.a, False, ROW)
    of = rows_of(args.packed.format, args.w_scale.dtype, a.K, args.packed.group)

    def with_instructions(chosen: InstructionSet) -> Callable[..., None]:
        item, count, work = share_out(chosen, M, a.K, epilogue)
        fixed = chosen.element(0), M, a, of, epilogue, item
        return spreading(gemm_packed_tiles, count, work, (*args.tensors, *results), fixed)

    return by_input(with_instructions, M, a)
