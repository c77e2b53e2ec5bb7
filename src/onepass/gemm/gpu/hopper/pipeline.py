"""The pipeline of shared-memory stages, and the producer warp that fills it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onepass.gemm.gpu.scheduler import WARPGROUP_ROWS, Schedule, WorkTile, consumer_tile, in_groups, work_tile
from onepass.gemm.plan.hopper import MAX_FUSED_RANK
from onepass.runtime.compat.triton import gluon_names
from onepass.runtime.gpu.math import aligned, begin

_tma_load, _PUBLIC_REINTERPRET = gluon_names().tma_load, gl.constexpr(gluon_names().public_reinterpret)
_RANK = gl.constexpr(MAX_FUSED_RANK)


class Pipeline(NamedTuple):
    """Stages of each operand, and for each stage a barrier that says it is full and one that says it is free."""

    x: gl.shared_memory_descriptor
    y: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Cursor(NamedTuple):
    """A stage, and the phase of its barriers on this pass through the pipeline."""

    stage: gl.tensor
    phase: gl.tensor


class Sources(NamedTuple):
    """TMA descriptors. `low` and `up` are the factors of a low-rank term, or None."""

    x: gl.tensor
    y: gl.tensor
    low: gl.tensor
    up: gl.tensor


@gluon.jit
def first_stage() -> Cursor:
    return Cursor(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advance(cursor: Cursor, TILE: gl.constexpr) -> Cursor:
    last = cursor.stage == TILE.stages - 1
    return Cursor(gl.where(last, 0, cursor.stage + 1), cursor.phase ^ last.to(gl.int32))


@gluon.jit
def wait_full(pipeline: Pipeline, cursor: Cursor, wanted: gl.tensor = True) -> None:
    mbarrier.wait(pipeline.full.index(cursor.stage), cursor.phase, pred=wanted)


@gluon.jit
def release(pipeline: Pipeline, cursor: Cursor) -> None:
    mbarrier.arrive(pipeline.empty.index(cursor.stage))


@gluon.jit
def release_previous(pipeline: Pipeline, cursor: Cursor, wanted: gl.tensor, TILE: gl.constexpr) -> None:
    mbarrier.arrive(pipeline.empty.index(gl.where(cursor.stage == 0, TILE.stages - 1, cursor.stage - 1)), pred=wanted)


@gluon.jit
def pass_by(pipeline: Pipeline, cursor: Cursor, steps: gl.tensor, TILE: gl.constexpr) -> Cursor:
    """Release some stages unread, each once it is full."""
    for _ in range(steps):
        wait_full(pipeline, cursor)
        release(pipeline, cursor)
        cursor = advance(cursor, TILE)
    return cursor


@gluon.jit
def x_block(
    pipeline: Pipeline, cursor: Cursor, BLOCK: gl.constexpr, CONSUMER: gl.constexpr, TILE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return pipeline.x.index((cursor.stage * TILE.blocks + BLOCK) * TILE.consumers + CONSUMER)


@gluon.jit
def y_block(
    pipeline: Pipeline, cursor: Cursor, BLOCK: gl.constexpr, PART: gl.constexpr, TILE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return pipeline.y.index((cursor.stage * TILE.blocks + BLOCK) * TILE.parts + PART)


@gluon.jit
def as_factor(block: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """A block of codes as 16-bit values, of which half as many lie alike."""
    layout: gl.constexpr = gl.NVMMASharedLayout(2 * _RANK, 16, 2)
    if _PUBLIC_REINTERPRET:
        return block.reinterpret(DTYPE, [block.shape[0], _RANK], layout)
    else:
        return block._reinterpret(DTYPE, [block.shape[0], _RANK], layout)


@gluon.jit
def own_schedule(schedule: Schedule, ALIGN: gl.constexpr, TILE: gl.constexpr) -> Schedule:
    """Only the first warpgroup inherits what Triton knows of the arguments' alignment, so each role tells it again."""
    down, across, whole, items, steps, x_rows, y_rows, _, row_tiles = schedule
    if TILE.swap:
        x_rows = aligned(x_rows, ALIGN)
    else:
        y_rows = aligned(y_rows, ALIGN)
    gap = TILE.y_size if TILE.spans == TILE.parts else y_rows
    own = Schedule(down, across, whole, items, steps, x_rows, y_rows, gap, 0)
    if TILE.grouped:
        begin()
        own = in_groups(own, row_tiles, TILE)
    return own


@gluon.jit
def _acquire(pipeline: Pipeline, cursor: Cursor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Wait until a stage is free. Returns the barrier on which its BYTES are to arrive."""
    mbarrier.wait(pipeline.empty.index(cursor.stage), cursor.phase ^ 1)
    mbarrier.expect(pipeline.full.index(cursor.stage), BYTES)
    return pipeline.full.index(cursor.stage)


@gluon.jit
def _load_tile(
    tile: WorkTile,
    cursor: Cursor,
    sources: Sources,
    pipeline: Pipeline,
    schedule: Schedule,
    PARTS: gl.constexpr,
    TILE: gl.constexpr,
) -> Cursor:
    X_BYTES: gl.constexpr = WARPGROUP_ROWS * TILE.consumers * TILE.x_bits // 8
    BYTES_PER_K: gl.constexpr = X_BYTES + PARTS * TILE.y_size * 32 // TILE.instruction_k
    if TILE.grouped:  # `w` has the rows of one group after another
        if TILE.swap:
            x_first, y_first = tile.group * schedule.x_rows * (WARPGROUP_ROWS // TILE.consumer_rows), 0
        else:
            x_first, y_first = 0, tile.group * schedule.y_rows * (TILE.parts // TILE.spans)
    else:
        x_first, y_first = 0, 0
    for step in range(schedule.steps):
        full = _acquire(pipeline, cursor, BYTES_PER_K * TILE.block_k * TILE.blocks)
        for b in gl.static_range(TILE.blocks):
            k = ((tile.split * schedule.steps + step) * TILE.blocks + b) * TILE.block_k
            for c in gl.static_range(TILE.consumers):
                x = x_first + consumer_tile(tile, schedule, c, TILE).x
                byte, block = k // 2 if TILE.x_bits == 4 else k, x_block(pipeline, cursor, b, c, TILE)
                if TILE.paired:
                    _tma_load(sources.x, [x, byte], full, block.slice(0, TILE.consumer_rows))
                    _tma_load(
                        sources.x,
                        [x + schedule.x_rows, byte],
                        full,
                        block.slice(TILE.consumer_rows, TILE.consumer_rows),
                    )
                else:
                    _tma_load(sources.x, [x, byte], full, block)
            for p in gl.static_range(PARTS):
                y = y_first + tile.y + p * schedule.gap
                _tma_load(sources.y, [y, k], full, y_block(pipeline, cursor, b, p, TILE))
        cursor = advance(cursor, TILE)
    if sources.low is not None:  # one more stage, of the two factors
        full = _acquire(pipeline, cursor, BYTES_PER_K * 2 * _RANK)
        for c in gl.static_range(TILE.consumers):
            target = as_factor(x_block(pipeline, cursor, 0, c, TILE), sources.low.dtype)
            _tma_load(sources.low, [consumer_tile(tile, schedule, c, TILE).x, 0], full, target)
        for p in gl.static_range(PARTS):
            target = as_factor(y_block(pipeline, cursor, 0, p, TILE), sources.up.dtype)
            _tma_load(sources.up, [tile.y + p * schedule.gap, 0], full, target)
        cursor = advance(cursor, TILE)
    return cursor


@gluon.jit
def produce(sources: Sources, pipeline: Pipeline, schedule: Schedule, ALIGN: gl.constexpr, TILE: gl.constexpr) -> None:
    schedule = own_schedule(schedule, ALIGN, TILE)
    item, cursor = gl.program_id(0), first_stage()
    while item < schedule.whole:
        tile = work_tile(item, schedule, TILE.parts, TILE)
        begin()
        cursor = _load_tile(tile, cursor, sources, pipeline, schedule, TILE.parts, TILE)
        item += gl.num_programs(0)
    if TILE.spans == 2:
        if item < schedule.items:
            begin()
            _load_tile(work_tile(item, schedule, 1, TILE), cursor, sources, pipeline, schedule, 1, TILE)
