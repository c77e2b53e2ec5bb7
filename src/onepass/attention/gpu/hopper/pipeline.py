"""The stages in shared memory, the order of the tiles, and the producer warp."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onepass.attention.gpu.codes import BLOCK
from onepass.attention.gpu.hopper.layouts import ROWS
from onepass.attention.gpu.schedule import Sizes, work_of
from onepass.attention.plan import HopperTile
from onepass.runtime.compat.triton import gluon_names
from onepass.runtime.gpu.math import begin

_tma_load = gluon_names().tma_load
CONSUMERS = gl.constexpr(HopperTile().rows // ROWS.value)
STAGES = gl.constexpr(4)  # of keys and values. Two more pairs of barriers follow theirs, for two tiles of queries.


class Pipeline(NamedTuple):
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor


@gluon.jit
def _place(tile: gl.tensor) -> gl.tensor:
    """Items are dealt out forwards and then backwards, which evens out lengths that fall."""
    return gl.where(tile & 1 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@gluon.jit
def _left(tile: gl.tensor, sizes: Sizes) -> gl.tensor:
    """The items that remain when each program has had `tile` of them."""
    return sizes.heads * gl.cdiv(sizes.L, ROWS * CONSUMERS) - tile * gl.num_programs(0)


@gluon.jit
def _parts(tile: gl.tensor, sizes: Sizes) -> gl.tensor:
    """If the last items would leave most programs idle, several share each, with fewer consumers at work."""
    left, programs = _left(tile, sizes), gl.num_programs(0)
    return 1 + (left <= programs // 2).to(gl.int32) + (left <= programs // 3).to(gl.int32)


@gluon.jit
def has_tile(tile: gl.tensor, sizes: Sizes) -> gl.tensor:
    return _place(tile) < _left(tile, sizes) * _parts(tile, sizes)


@gluon.jit
def shared_item(tile: gl.tensor, sizes: Sizes) -> gl.tuple:
    """This program's n-th item, which part of it the program has, and of how many."""
    parts = _parts(tile, sizes)
    return tile * gl.num_programs(0) + _place(tile) // parts, _place(tile) % parts, parts


@gluon.jit
def phase_of(count: gl.tensor, BUFFERS: gl.constexpr) -> gl.tensor:
    return (count & BUFFERS != 0).to(gl.int32)


@gluon.jit
def produce(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    pipeline: Pipeline,
    sizes: Sizes,
    ranges: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    begin()
    tile, step = 0, 0
    while has_tile(tile, sizes):
        work = work_of(shared_item(tile, sizes)[0], sizes, ranges, ROWS * CONSUMERS, FORM)
        before, full = work.key_head * gl.cdiv(sizes.S, BLOCK), pipeline.full.index(STAGES + (tile & 1))
        mbarrier.wait(pipeline.empty.index(STAGES + (tile & 1)), phase_of(tile, 2) ^ 1)
        mbarrier.expect(full, ROWS * CONSUMERS * FORM.width)
        for c in gl.static_range(CONSUMERS):
            target = pipeline.q.index((tile & 1) * CONSUMERS + c)
            _tma_load(q, [work.head * sizes.L + work.row + ROWS * c, 0], full, target)
        for block in range(before + work.first, before + work.end):
            stage = step & (STAGES - 1)
            mbarrier.wait(pipeline.empty.index(stage), phase_of(step, STAGES) ^ 1)
            mbarrier.expect(pipeline.full.index(stage), 2 * BLOCK * FORM.width)
            _tma_load(k, [block * BLOCK, 0], pipeline.full.index(stage), pipeline.k.index(stage))
            _tma_load(v, [block * FORM.width, 0], pipeline.full.index(stage), pipeline.v.index(stage))
            step += 1
        tile += 1
