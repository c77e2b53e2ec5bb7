"""The stages in shared memory, the order of the tiles, and the producer warp."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onepass.attention.gpu.codes import BLOCK
from onepass.attention.gpu.hopper.layouts import ROWS
from onepass.attention.gpu.schedule import Sizes, work_of
from onepass.runtime.compat.triton import gluon_names
from onepass.runtime.gpu.math import begin

_tma_load = gluon_names().tma_load
STAGES = gl.constexpr(4)  # of keys and values. Two more pairs of barriers follow theirs, for two tiles of queries.


class Pipeline(NamedTuple):
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def item_of(tile: gl.tensor) -> gl.tensor:
    """This program's n-th. Items are dealt out forwards and then backwards, which evens out lengths that fall."""
    programs = gl.num_programs(0)
    return tile * programs + gl.where(tile & 1 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def has_tile(tile: gl.tensor, sizes: Sizes, TILE: gl.constexpr) -> gl.tensor:
    return item_of(tile) < sizes.heads * gl.cdiv(sizes.L, ROWS * TILE.consumers)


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
    TILE: gl.constexpr,
) -> None:
    begin()
    tile, step = 0, 0
    while has_tile(tile, sizes, TILE):
        work = work_of(item_of(tile), sizes, ranges, ROWS * TILE.consumers, FORM)
        before, full = work.key_head * gl.cdiv(sizes.S, BLOCK), pipeline.full.index(STAGES + (tile & 1))
        mbarrier.wait(pipeline.empty.index(STAGES + (tile & 1)), phase_of(tile, 2) ^ 1)
        mbarrier.expect(full, ROWS * TILE.consumers * FORM.width)
        for c in gl.static_range(TILE.consumers):
            target = pipeline.q.index((tile & 1) * TILE.consumers + c)
            _tma_load(q, [work.head * sizes.L + work.row + ROWS * c, 0], full, target)
        for block in range(before + work.first, before + work.end):
            stage = step & (STAGES - 1)
            mbarrier.wait(pipeline.empty.index(stage), phase_of(step, STAGES) ^ 1)
            mbarrier.expect(pipeline.full.index(stage), 2 * BLOCK * FORM.width)
            _tma_load(k, [block * BLOCK, 0], pipeline.full.index(stage), pipeline.k.index(stage))
            _tma_load(v, [block * FORM.width, 0], pipeline.full.index(stage), pipeline.v.index(stage))
            step += 1
        tile += 1
