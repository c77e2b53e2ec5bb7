"""The inner loops of the GEMM of many rows, as LLVM code."""

import itertools
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from onepass.gemm.cpu.instructions import InstructionSet, accumulate
from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import F32, F64, I8, I32, LINE

TILE_COLS = 6  # rows of weights in a tile, which leaves registers for its inputs and a weight beside the accumulators
UNFINISHED, ROUNDED, RAW = range(3)  # how a block of K leaves the totals: as float64, float32 or int32


class Square(NamedTuple):
    """`lanes` rows of `lanes` words. The strides are in bytes."""

    source: Any
    source_stride: Any
    target: Any
    target_stride: Any
    flipped: Any  # the bits to flip in each word
    added: Any  # the address of float32 to add to each row of the target, or 0


def transpose(builder: Any, chosen: InstructionSet, square: Square) -> None:
    lanes, flipped = chosen.lanes, emit.broadcast(builder, builder.trunc(square.flipped, I32), chosen.lanes)
    starts = (emit.times(builder, square.source_stride, index) for index in range(lanes))
    rows = [builder.xor(emit.load(builder, square.source, chosen.words, start), flipped) for start in starts]
    apart = 1
    while apart < lanes:  # each round exchanges one bit of a word's row with that bit of its column
        lower = [lane - apart + lanes if lane & apart else lane for lane in range(lanes)]
        for index in (index for index in range(lanes) if not index & apart):
            pair = rows[index], rows[index + apart]
            rows[index] = emit.shuffled(builder, *pair, lower)
            rows[index + apart] = emit.shuffled(builder, *pair, [lane + apart for lane in lower])
        apart *= 2
    floats, targets = ir.VectorType(F32, lanes), [emit.times(builder, square.target_stride, i) for i in range(lanes)]
    with builder.if_else(cgutils.as_bool_bit(builder, square.added)) as (adding, plain):
        with adding:
            added = emit.load(builder, square.added, floats)
            for row, target in zip(rows, targets, strict=True):
                emit.store(builder, builder.fadd(added, builder.bitcast(row, floats)), square.target, target)
        with plain:
            for row, target in zip(rows, targets, strict=True):
                emit.store(builder, row, square.target, target)


class Tile(NamedTuple):
    """TILE_COLS columns of the result, each with a row of the input in every lane. Strides are in bytes."""

    panel: Any  # for each word of K, that word of `rows` inputs
    vectors: Any  # how many of a column's registers are in use
    weights: Any  # TILE_COLS rows
    weight_stride: Any
    depth: Any  # elements of K. The weights are read in whole multiples of LINE, and are zero after these.
    ahead: Any  # the stored codes of the next tile, which are prefetched meanwhile
    ahead_stride: Any
    excess: Any  # int32 for each column: what the inputs' offset adds to its sums
    fresh: Any  # nonzero if the weights are new, so that the excess is yet to be found
    sums: Any  # receives TILE_COLS columns of `rows` words


class GroupedTile(NamedTuple):
    """A tile whose weights have a scale for each short group along K. The first five are as `Tile` has them."""

    panel: Any
    vectors: Any
    weights: Any
    weight_stride: Any
    depth: Any
    group: Any  # elements of K
    scales: Any  # float32, in a row for each of the weights'
    scale_stride: Any
    sums: Any  # float32, which are added to


def multiply_tile(builder: Any, chosen: InstructionSet, tile: Tile) -> None:
    for vectors in range(1, chosen.vectors + 1):
        with builder.if_then(emit.equals(builder, tile.vectors, vectors)):
            _multiply_vectors(builder, chosen, tile, vectors)


def _begin_line(builder: Any, chosen: InstructionSet, tile: Tile, excess: list[Any], k: Any) -> None:
    """What is done once for each line of fresh weights."""
    for col, own in enumerate(excess):
        ahead = emit.pointer(builder, tile.ahead, I8, emit.times(builder, tile.ahead_stride, col), k)
        emit.prefetch(builder, ahead, level=2)
        start = emit.times(builder, tile.weight_stride, col)
        if chosen.itemsize == 1:  # they are read in place
            emit.prefetch(builder, emit.pointer(builder, tile.weights, I8, start, k, LINE))
        for i in range(0, LINE if chosen.offset else 0, 4 * chosen.lanes):
            weights = emit.load(builder, tile.weights, chosen.words, start, k, i)
            accumulate(builder, chosen, own, chosen.offsets, weights)


def _multiply_word(
    builder: Any, chosen: InstructionSet, tile: Tile | GroupedTile, totals: list[list[Any]], along: Any
) -> None:
    """The word that is `along` bytes into each row of the weights."""
    down, lanes = emit.times(builder, along, chosen.rows), chosen.lanes
    inputs = [emit.load(builder, tile.panel, chosen.words, down, 4 * lanes * i) for i in range(len(totals[0]))]
    for col, own in enumerate(totals):
        word = emit.load(builder, tile.weights, I32, emit.times(builder, tile.weight_stride, col), along)
        for total, values in zip(own, inputs, strict=True):
            accumulate(builder, chosen, total, values, emit.broadcast(builder, word, lanes))


def _multiply_vectors(builder: Any, chosen: InstructionSet, tile: Tile, vectors: int) -> None:
    lanes, size, fresh = chosen.lanes, tile.depth.type, cgutils.as_bool_bit(builder, tile.fresh)
    zeros = ir.VectorType(I32 if chosen.integer else F32, lanes)(None)
    totals = [[cgutils.alloca_once_value(builder, zeros) for _ in range(vectors)] for _ in range(TILE_COLS)]
    excess = [cgutils.alloca_once_value(builder, chosen.words(None)) for _ in range(TILE_COLS)]
    with cgutils.for_range_slice(builder, size(0), tile.depth, size(LINE)) as (k, _):
        with builder.if_then(fresh):
            _begin_line(builder, chosen, tile, excess, k)
        end = emit.least(builder, builder.add(k, size(LINE)), tile.depth)
        begin, end = (emit.times(builder, each, chosen.itemsize) for each in (k, end))
        with cgutils.for_range_slice(builder, begin, end, size(4)) as (along, _):
            _multiply_word(builder, chosen, tile, totals, along)
    with builder.if_then(fresh):
        for col in range(0, TILE_COLS if chosen.offset else 0, 2):
            pair = emit.sums_of_lanes(builder, [builder.load(each) for each in excess[col : col + 2]])
            emit.store(builder, pair, tile.excess, 4 * col)
    for col, own in enumerate(totals):
        less = emit.broadcast(builder, emit.load(builder, tile.excess, I32, 4 * col), lanes)
        for vector, total in enumerate(map(builder.load, own)):
            sums = builder.sub(total, less) if chosen.offset else total
            emit.store(builder, sums, tile.sums, 4 * (col * chosen.rows + vector * lanes))


def multiply_groups(builder: Any, chosen: InstructionSet, tile: GroupedTile) -> None:
    for vectors in range(1, chosen.vectors + 1):
        with builder.if_then(emit.equals(builder, tile.vectors, vectors)):
            with cgutils.for_range_slice(builder, tile.depth.type(0), tile.depth, tile.group) as (k, number):
                _add_group(builder, chosen, tile, vectors, k, number)


def _add_group(builder: Any, chosen: InstructionSet, tile: GroupedTile, vectors: int, k: Any, number: Any) -> None:
    floats = ir.VectorType(F32, chosen.lanes)
    totals = [[cgutils.alloca_once_value(builder, floats(None)) for _ in range(vectors)] for _ in range(TILE_COLS)]
    end = emit.least(builder, builder.add(k, tile.group), tile.depth)
    begin, end = (emit.times(builder, each, chosen.itemsize) for each in (k, end))
    with cgutils.for_range_slice(builder, begin, end, k.type(4)) as (along, _):
        _multiply_word(builder, chosen, tile, totals, along)
    for col, own in enumerate(totals):
        place = emit.times(builder, tile.scale_stride, col), emit.times(builder, number, 4)
        scale = emit.broadcast(builder, emit.load(builder, tile.scales, F32, *place), chosen.lanes)
        for vector, total in enumerate(map(builder.load, own)):
            offset = 4 * (col * chosen.rows + vector * chosen.lanes)
            before = emit.load(builder, tile.sums, floats, offset)
            emit.store(builder, emit.fused(builder, total, scale, before), tile.sums, offset)


class Scaling(NamedTuple):
    """What becomes of a tile's sums over one block of K."""

    sums: Any
    vectors: Any
    input_scales: Any  # float64 for each row
    weight_scales: Any  # and for each column
    accumulators: Any  # float64, laid out as the sums are
    first: Any  # 1 for the first block, which finds nothing in the accumulators; otherwise 0
    ending: Any  # after the last block, the totals take the place of the sums


def scale_tile(builder: Any, chosen: InstructionSet, scaling: Scaling) -> None:
    def wanted(first: bool, ending: int) -> Any:
        return builder.and_(emit.equals(builder, scaling.first, first), emit.equals(builder, scaling.ending, ending))

    for first, ending in itertools.product((False, True), (UNFINISHED, ROUNDED, RAW)):
        with builder.if_then(wanted(first, ending)):
            if first and ending == ROUNDED:
                _scale_only_block(builder, chosen, scaling)
            elif not first or ending != RAW:  # whose sums are the totals already
                _add_block(builder, chosen, scaling, first, ending)


def _weight_scales(builder: Any, scaling: Scaling, kind: Any) -> list[Any]:
    scales = (emit.load(builder, scaling.weight_scales, F64, 8 * col) for col in range(TILE_COLS))
    return [emit.broadcast(builder, builder.fptrunc(each, kind.element), kind.count) for each in scales]


def _scale_only_block(builder: Any, chosen: InstructionSet, scaling: Scaling) -> None:
    """In float32, which holds one block's sums exactly."""
    doubles, floats = (ir.VectorType(kind, chosen.lanes) for kind in (F64, F32))
    weight_scales = _weight_scales(builder, scaling, floats)
    with cgutils.for_range(builder, scaling.vectors) as loop:
        narrow, wide = (emit.times(builder, loop.index, size * chosen.lanes) for size in (4, 8))
        input_scales = builder.fptrunc(emit.load(builder, scaling.input_scales, doubles, wide), floats)
        for col, weight_scale in enumerate(weight_scales):
            place = narrow, 4 * col * chosen.rows
            sums = emit.load(builder, scaling.sums, chosen.words if chosen.integer else floats, *place)
            sums = builder.sitofp(sums, floats) if chosen.integer else sums
            emit.store(builder, builder.fmul(sums, builder.fmul(input_scales, weight_scale)), scaling.sums, *place)


def _add_block(builder: Any, chosen: InstructionSet, scaling: Scaling, first: bool, ending: int) -> None:
    lanes = chosen.lanes // 2  # a register of float64
    doubles, floats, words = (ir.VectorType(kind, lanes) for kind in (F64, F32, I32))
    widen, stored = (builder.sitofp, words) if chosen.integer else (builder.fpext, floats)
    weight_scales = _weight_scales(builder, scaling, doubles)
    with cgutils.for_range(builder, emit.times(builder, scaling.vectors, 2)) as loop:
        narrow, wide = (emit.times(builder, loop.index, size * lanes) for size in (4, 8))
        input_scales = emit.load(builder, scaling.input_scales, doubles, wide)
        for col, weight_scale in enumerate(weight_scales):
            of_sums, of_totals = (narrow, 4 * col * chosen.rows), (wide, 8 * col * chosen.rows)
            exact = builder.fmul(widen(emit.load(builder, scaling.sums, stored, *of_sums), doubles), input_scales)
            before = doubles(None) if first else emit.load(builder, scaling.accumulators, doubles, *of_totals)
            total = emit.fused(builder, exact, weight_scale, before)
            if ending == UNFINISHED:
                emit.store(builder, total, scaling.accumulators, *of_totals)
            else:
                rounded = builder.fptosi(total, words) if ending == RAW else builder.fptrunc(total, floats)
                emit.store(builder, rounded, scaling.sums, *of_sums)
