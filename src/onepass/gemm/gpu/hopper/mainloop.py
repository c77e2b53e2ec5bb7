"""The main loops. Each adds `steps` stages of the pipeline to `accs`, and returns those and the new cursor."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from onepass.gemm.gpu.epilogue import step_scale
from onepass.gemm.gpu.hopper.consumer import Consumer
from onepass.gemm.gpu.hopper.decode import STRIP, decode, strips
from onepass.gemm.gpu.hopper.layouts import place_of, zeros
from onepass.gemm.gpu.hopper.packed import packed_mainloop
from onepass.gemm.gpu.hopper.pipeline import Cursor, advance, release, release_previous, wait_full, x_block, y_block
from onepass.gemm.gpu.scheduler import WorkTile


@gluon.jit
def _scales(tile: WorkTile, PART: gl.constexpr, block: gl.tensor, consumer: Consumer) -> gl.tensor:
    """For the block of K numbered `block` within the tile's split."""
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    if PROBLEM.blocked:
        args, y = consumer.args, tile.y + PART * consumer.schedule.gap
        place = place_of(tile.x, y, TILE.y_size, TILE)
        w_rows = gl.minimum(y if TILE.one_w_scale else place.cols, args.N * PROBLEM.halves - 1)
        block += tile.split * consumer.schedule.steps * TILE.blocks
        return step_scale(gl.minimum(place.rows, args.M - 1), w_rows, block, args, PROBLEM, TILE.swap)
    else:
        return 1.0


@gluon.jit
def _await(LEAVE: gl.constexpr, accs: gl.tuple) -> gl.tuple:
    """Wait for all but the last LEAVE wgmma groups."""
    waited = hopper.warpgroup_mma_wait(LEAVE, accs)
    return (waited,) if len(accs) == 1 else waited


@gluon.jit
def start_mma(
    acc: gl.tensor, cursor: Cursor, BLOCK: gl.constexpr, PART: gl.constexpr, add: gl.tensor, consumer: Consumer
) -> gl.tensor:
    x = x_block(consumer.pipeline, cursor, BLOCK, consumer.INDEX, consumer.TILE)
    y = y_block(consumer.pipeline, cursor, BLOCK, PART, consumer.TILE).permute((1, 0))
    return hopper.warpgroup_mma(x, y, acc, use_acc=add, is_async=True)


@gluon.jit
def _chained(accs: gl.tuple, cursor: Cursor, steps: gl.tensor, consumer: Consumer) -> gl.tuple:
    """The tensor cores keep the accumulators, with the next step queued behind the running one."""
    TILE: gl.constexpr = consumer.TILE
    PARTS: gl.constexpr = len(accs)
    for step in range(steps):
        wait_full(consumer.pipeline, cursor)
        queued = ()
        for p in gl.static_range(PARTS):
            mma = start_mma(accs[p], cursor, 0, p, True, consumer)
            for b in gl.static_range(1, TILE.blocks):
                mma = start_mma(mma, cursor, b, p, True, consumer)
            queued += (mma,)
        accs = _await(PARTS * TILE.blocks, queued)
        release_previous(consumer.pipeline, cursor, step > 0, TILE)
        cursor = advance(cursor, TILE)
    accs = _await(0, accs)
    release_previous(consumer.pipeline, cursor, steps > 0, TILE)
    return accs, cursor


@gluon.jit
def _added(acc: gl.tensor, part: gl.tensor, scale: gl.tensor, PROBLEM: gl.constexpr) -> gl.tensor:
    return gl.fma(part.to(gl.float32), scale, acc) if PROBLEM.blocked else acc + part


@gluon.jit
def _computed_here(values: gl.tensor) -> gl.tensor:
    """No instruction. From Triton 3.8 on, LLVM would otherwise put off the sums, and spill their operands."""
    return gl.inline_asm_elementwise("", "=f,0", [values], gl.float32, False, 1)


@gluon.jit
def _promoted(accs: gl.tuple, cursor: Cursor, steps: gl.tensor, tile: WorkTile, consumer: Consumer) -> gl.tuple:
    """Each block of K is added to float32 registers. Meanwhile other warpgroups use the tensor cores.

    Releasing a stage and waiting for the next each cost a barrier, so both happen while a wgmma is in flight.
    """
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    PARTS: gl.constexpr = len(accs)
    # Scales that serve every part and column are loaded a step ahead: each eighth load misses the cache.
    AHEAD: gl.constexpr = PROBLEM.a_cols != 0 and (PROBLEM.w_cols == 0 or (TILE.one_w_scale and PARTS == 1))
    part, coming = zeros(PROBLEM.integer, TILE), _scales(tile, 0, 0, consumer) if AHEAD else 1.0
    wait_full(consumer.pipeline, cursor)
    for step in range(steps):
        added, following = (), advance(cursor, TILE)
        for p in gl.static_range(PARTS):
            # K is never 0. Seeming to need the first part's result keeps ptxas from starting the second one early,
            # which takes 64 more registers than there are.
            mma = start_mma(
                part if p else gl.zeros_like(part), cursor, 0, p, consumer.args.K == 0 if p else False, consumer
            )
            if not AHEAD:
                scale = _scales(tile, p, step, consumer)
            elif p == 0:
                scale, coming = coming, _scales(tile, 0, step + 1, consumer)
            if p == 0:
                release_previous(consumer.pipeline, cursor, step > 0, TILE)
            if p == PARTS - 1:
                wait_full(consumer.pipeline, following, step + 1 < steps)
            part = hopper.warpgroup_mma_wait(0, (mma,))
            total = _added(accs[p], part, scale, PROBLEM)
            added += (_computed_here(total) if p < PARTS - 1 else total,)
        accs, cursor = added, following
    release_previous(consumer.pipeline, cursor, steps > 0, TILE)
    return accs, cursor


@gluon.jit
def _in_pairs(accs: gl.tuple, cursor: Cursor, steps: gl.tensor, tile: WorkTile, consumer: Consumer) -> gl.tuple:
    """As `_promoted`, for small tiles with two blocks a stage: one is multiplied while the other is added."""
    (acc,) = accs
    unused = zeros(consumer.PROBLEM.integer, consumer.TILE)
    for step in range(steps):
        wait_full(consumer.pipeline, cursor)
        even = start_mma(unused, cursor, 0, 0, False, consumer)
        odd = start_mma(unused, cursor, 1, 0, False, consumer)
        scale = _scales(tile, 0, 2 * step, consumer)
        acc = _added(acc, hopper.warpgroup_mma_wait(1, (even,)), scale, consumer.PROBLEM)
        scale = _scales(tile, 0, 2 * step + 1, consumer)
        last = hopper.warpgroup_mma_wait(0, (odd,))
        release(consumer.pipeline, cursor)
        acc = _added(acc, last, scale, consumer.PROBLEM)
        cursor = advance(cursor, consumer.TILE)
    return (acc,), cursor


@gluon.jit
def _decoded(accs: gl.tuple, cursor: Cursor, steps: gl.tensor, tile: WorkTile, consumer: Consumer) -> gl.tuple:
    """For a 16-bit `a`. The weights are X, which wgmma can take from registers.

    Each strip of K is decoded while the one before is multiplied. No wgmma stays in flight from one step to the next:
    ptxas would then run them all one at a time.
    """
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    (acc,) = accs
    pipeline = consumer.pipeline
    wait_full(pipeline, cursor)
    for step in range(steps):
        following, mma = advance(cursor, TILE), acc
        for b in gl.static_range(TILE.blocks):
            codes = strips(x_block(pipeline, cursor, b, consumer.INDEX, TILE), TILE)
            y = y_block(pipeline, cursor, b, 0, TILE)
            if PROBLEM.blocked:
                mma = gl.zeros_like(acc)
            for i in gl.static_range(len(codes)):
                x = decode(codes[i], PROBLEM.w.name, y.dtype == gl.bfloat16)
                strip = y.slice(STRIP * i, STRIP, dim=1).permute((1, 0))
                mma = hopper.warpgroup_mma(x, strip, mma, use_acc=i > 0 or not PROBLEM.blocked, is_async=True)
            scale = _scales(tile, 0, step * TILE.blocks + b, consumer)
            if b == TILE.blocks - 1:
                release_previous(pipeline, cursor, step > 0, TILE)
                wait_full(pipeline, following, step + 1 < steps)
            if PROBLEM.blocked:
                acc = gl.fma(hopper.warpgroup_mma_wait(0, (mma,)), scale, acc)
        acc, cursor = acc if PROBLEM.blocked else hopper.warpgroup_mma_wait(0, (mma,)), following
    release_previous(pipeline, cursor, steps > 0, TILE)
    return (acc,), cursor


@gluon.jit
def mainloop(accs: gl.tuple, cursor: Cursor, steps: gl.tensor, tile: WorkTile, consumer: Consumer) -> gl.tuple:
    """`accs` has an accumulator for each part."""
    if consumer.PROBLEM.w_group:
        return packed_mainloop(accs, cursor, steps, tile, consumer)
    elif consumer.PROBLEM.a is None:
        return _decoded(accs, cursor, steps, tile, consumer)
    elif consumer.TILE.promote and consumer.TILE.blocks == 2:
        return _in_pairs(accs, cursor, steps, tile, consumer)
    elif consumer.TILE.promote:
        return _promoted(accs, cursor, steps, tile, consumer)
    else:
        return _chained(accs, cursor, steps, consumer)
