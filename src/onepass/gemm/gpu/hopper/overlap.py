"""Tiles whose epilogue runs while the matrix unit works on, for activations, which would leave it idle for long.

There are no registers for a second tile. So around each tile's end its two parts take turns instead: one is multiplied
for three steps in a row while the other's epilogue runs, a third at a time.

    multiplied:  ... 0 1 0 1 | 0 0 0 | 1 1 1 | 0 0 0 of the next tile | 1 1 1 | 0 1 0 1 ...
    finished:                          part 0  part 1

This is for sums that stay in the matrix unit. Promoted ones leave too few registers, and ran slower this way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onepass.activation.gpu_math import activate, activate_for_codes
from onepass.gemm.constants import OVERLAPPED_STEPS
from onepass.gemm.gpu import epilogue
from onepass.gemm.gpu.epilogue import Around
from onepass.gemm.gpu.hopper.multiply import multiply, start, zeros
from onepass.gemm.gpu.hopper.ring import advance
from onepass.gemm.gpu.hopper.tiles import Work, consumer_start, indices, locate, sum_layout
from onepass.gemm.gpu.hopper.write import cut, joined, send

_STEPS = gl.constexpr(OVERLAPPED_STEPS)
_SLICE = gl.constexpr(32)  # columns whose scales and biases are in registers at once


@gluon.jit
def _activated(
    sums: gl.tensor, a_scale: gl.tensor, terms: gl.tensor, LEFT: gl.constexpr, e: Around, P: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    columns: gl.constexpr = gl.SliceLayout(0, sum_layout(_SLICE, T.instruction))
    mine = terms[0].slice(LEFT, _SLICE).load(columns), terms[1].slice(LEFT, _SLICE).load(columns)
    y = epilogue.linear(sums, a_scale, mine, e, False)
    return activate(y, P.activation) if P.out is None else activate_for_codes(y, P.activation)


@gluon.jit
def _turn(
    sums: gl.tensor, ready: gl.tensor, place: gl.tuple, ring: gl.tuple, slot: gl.tensor, phase: gl.tensor,
    arriving: gl.tensor, outputs: gl.tuple, e: Around, ME: gl.constexpr, PART: gl.constexpr, FIRST: gl.constexpr,
    P: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Three steps of one part, the FIRST of its tile or the last, and meanwhile the epilogue of `ready`, if any.

    Part 0 waits for the stages, if any are `arriving`, and part 1 gives them back.
    """
    _, _, full, empty = ring
    if FIRST:
        sums = zeros(P.integer, T)
    if ready is not None:
        slices, done = cut(ready, _SLICE, T), ()
        a_scale, terms, x0, y0 = place
    for i in gl.static_range(_STEPS):
        if PART == 0:
            mbarrier.wait(full.index(slot), phase, pred=arriving)
        sums = start(sums, ring, slot, 0, ME, PART, i > 0 or not FIRST, T)
        if ready is not None:
            if i < 2:
                for j in gl.static_range(2 * i, 2 * i + 2):
                    done += (_activated(slices[j], a_scale, terms, (1 - PART) * 128 + j * _SLICE, e, P, T),)
            if i == 2 or (i == 1 and T.piece == 64):
                left, piece = y0 + (1 - PART) * 128 + (i - 1) * (128 - T.piece), joined(done[: T.piece // _SLICE], T)
                send(piece, indices(x0, left, T.piece, T), x0, left, outputs, e, ME, P, T, 128)
                done = done[T.piece // _SLICE :]
        sums = hopper.warpgroup_mma_wait(0, (sums,))
        if PART == 1:
            mbarrier.arrive(empty.index(slot))
        slot, phase = advance(slot, phase, T)
    return sums, slot, phase


@gluon.jit
def compute_overlapped(
    ring: gl.tuple, work: Work, outputs: gl.tuple, e: Around, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr
) -> gl.tuple:  # fmt: skip
    """All of this program's whole tiles. Returns its next item, and its place in the ring."""
    terms = outputs[3].index(2 * ME), outputs[3].index(2 * ME + 1)
    item, slot, phase = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    lead, _, _ = _turn(None, None, None, ring, slot, phase, item < work.whole, outputs, e, ME, 0, True, P, T)
    while item < work.whole:
        trail, slot, phase = _turn(None, None, None, ring, slot, phase, None, outputs, e, ME, 1, True, P, T)
        x0, y0, _ = locate(item, work, 2, T)
        x0 = consumer_start(x0, ME, work)
        cols = y0 + gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
        fetched = epilogue.column_terms(cols, False, e, P, True)
        a_scale = epilogue.row_scales(indices(x0, y0, _SLICE, T)[0], e, P)
        sums, slot, phase = multiply((lead, trail), slot, phase, ring, work.steps - 2 * _STEPS, None, e, ME, P, T)
        for i in gl.static_range(2):
            terms[i].store(fetched[i].to(gl.float32) + (cols * 0).to(gl.float32))
        place = a_scale, terms, x0, y0
        lead, _, _ = _turn(sums[0], None, None, ring, slot, phase, True, outputs, e, ME, 0, False, P, T)
        trail, slot, phase = _turn(sums[1], lead, place, ring, slot, phase, None, outputs, e, ME, 1, False, P, T)
        item += gl.num_programs(0)
        # After the last tile this multiplies what was left in the stages, and nothing uses the result.
        lead, _, _ = _turn(None, trail, place, ring, slot, phase, item < work.whole, outputs, e, ME, 0, True, P, T)
    return item, slot, phase
