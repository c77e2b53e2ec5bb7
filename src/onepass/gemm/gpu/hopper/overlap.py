"""Tiles whose epilogue runs while the tensor cores work on, for activations, which would leave them idle for long.

There are no registers for a second tile. So around each tile's end its two parts take turns instead: one is multiplied
for three steps in a row while the other's epilogue runs, a third at a time.

    multiplied:  ... 0 1 0 1 | 0 0 0 | 1 1 1 | 0 0 0 of the next tile | 1 1 1 | 0 1 0 1 ...
    finished:                          part 0  part 1

This is for accumulators that stay in the tensor cores. Promoted ones leave too few registers, and ran slower this way.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from onepass.gemm.constants import OVERLAPPED_STEPS
from onepass.gemm.gpu import epilogue
from onepass.gemm.gpu.epilogue import ColumnTerms, Terms
from onepass.gemm.gpu.hopper.consumer import Consumer
from onepass.gemm.gpu.hopper.layouts import acc_layout, cut, joined, place_of, zeros
from onepass.gemm.gpu.hopper.mainloop import mainloop, start_mma
from onepass.gemm.gpu.hopper.pipeline import Cursor, advance, first_stage, release, wait_full
from onepass.gemm.gpu.hopper.write import store_subtile
from onepass.gemm.gpu.scheduler import WorkTile, consumer_tile, work_tile

_STEPS = gl.constexpr(OVERLAPPED_STEPS)
_SLICE = gl.constexpr(32)  # columns whose scales and biases are in registers at once


class _Finished(NamedTuple):
    """A part whose epilogue is still to run."""

    acc: gl.tensor
    tile: WorkTile
    row_scale: gl.tensor


@gluon.jit
def _shared_terms(consumer: Consumer) -> ColumnTerms:
    terms = consumer.outputs.terms
    return ColumnTerms(terms.index(2 * consumer.INDEX), terms.index(2 * consumer.INDEX + 1))


@gluon.jit
def _finish_slice(acc: gl.tensor, finished: _Finished, LEFT: gl.constexpr, consumer: Consumer) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(0, acc_layout(_SLICE, consumer.TILE.instruction_k))
    shared = _shared_terms(consumer)
    columns = ColumnTerms(shared.scale.slice(LEFT, _SLICE).load(layout), shared.bias.slice(LEFT, _SLICE).load(layout))
    terms = Terms(finished.row_scale, columns, columns)
    place = place_of(finished.tile.x, finished.tile.y + LEFT, _SLICE, consumer.TILE)
    return epilogue.apply(acc, None, terms, place, consumer.args, consumer.PROBLEM, consumer.ALIGN, False)


@gluon.jit
def _turn(
    acc: gl.tensor, finished: _Finished, cursor: Cursor, arriving: gl.tensor, PART: gl.constexpr, consumer: Consumer
) -> gl.tuple:
    """Three steps of one part, and meanwhile the epilogue of the other, if that is `finished`.

    With no `acc`, they are the first of a tile. Part 0 waits for the stages, if any are `arriving`, and part 1 releases
    them.
    """
    TILE: gl.constexpr = consumer.TILE
    FIRST: gl.constexpr = acc is None
    OTHER: gl.constexpr = (1 - PART) * TILE.y_size
    if FIRST:
        acc = zeros(consumer.PROBLEM.integer, TILE)
    if finished is not None:
        slices, done = cut(finished.acc, _SLICE, TILE), ()
    for i in gl.static_range(_STEPS):
        if PART == 0:
            wait_full(consumer.pipeline, cursor, arriving)
        acc = start_mma(acc, cursor, 0, PART, i > 0 or not FIRST, consumer)
        if finished is not None:
            if i < 2:
                for j in gl.static_range(2 * i, 2 * i + 2):
                    done += (_finish_slice(slices[j], finished, OTHER + j * _SLICE, consumer),)
            if i == 2 or (i == 1 and TILE.subtile < TILE.y_size):
                top, left = finished.tile.x, finished.tile.y + OTHER + (i - 1) * (TILE.y_size - TILE.subtile)
                y = joined(done[: TILE.subtile // _SLICE], TILE)
                store_subtile(y, place_of(top, left, TILE.subtile, TILE), top, consumer)
                done = done[TILE.subtile // _SLICE :]
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        if PART == 1:
            release(consumer.pipeline, cursor)
        cursor = advance(cursor, TILE)
    return acc, cursor


@gluon.jit
def compute_overlapped(consumer: Consumer) -> gl.tuple:
    """All of this program's whole tiles. Returns its next item, and its cursor."""
    TILE: gl.constexpr = consumer.TILE
    schedule, args, shared = consumer.schedule, consumer.args, _shared_terms(consumer)
    item, cursor = gl.program_id(0), first_stage()
    lead, _ = _turn(None, None, cursor, item < schedule.whole, 0, consumer)
    while item < schedule.whole:
        trail, cursor = _turn(None, None, cursor, None, 1, consumer)
        tile = consumer_tile(work_tile(item, schedule, 2, TILE), schedule, consumer.INDEX, TILE)
        cols = tile.y + gl.arange(0, 2 * TILE.y_size, gl.BlockedLayout([2], [32], [4], [0]))
        columns = epilogue.column_terms(cols, args, consumer.PROBLEM, consumer.ALIGN)
        row_scale = epilogue.row_scales(place_of(tile.x, tile.y, _SLICE, TILE).rows, args, consumer.PROBLEM)
        accs, cursor = mainloop((lead, trail), cursor, schedule.steps - 2 * _STEPS, tile, consumer)
        lead, trail = accs
        shared.scale.store(columns.scale.to(gl.float32) + (cols * 0).to(gl.float32))
        shared.bias.store(columns.bias.to(gl.float32) + (cols * 0).to(gl.float32))
        lead, _ = _turn(lead, None, cursor, True, 0, consumer)
        trail, cursor = _turn(trail, _Finished(lead, tile, row_scale), cursor, None, 1, consumer)
        item += gl.num_programs(0)
        # After the last tile this multiplies what was left in the stages, and nothing uses the result.
        lead, _ = _turn(None, _Finished(trail, tile, row_scale), cursor, item < schedule.whole, 0, consumer)
    return item, cursor
