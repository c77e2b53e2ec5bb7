"""The consumers, and the kernel that starts every role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onepass.gemm.gpu.epilogue import PER_CALL, Epilogue, group_scales, store_partial
from onepass.gemm.gpu.hopper.consumer import Consumer, Outputs
from onepass.gemm.gpu.hopper.layouts import place_of, zeros
from onepass.gemm.gpu.hopper.mainloop import mainloop
from onepass.gemm.gpu.hopper.overlap import compute_overlapped
from onepass.gemm.gpu.hopper.pipeline import Cursor, Pipeline, Sources, first_stage, own_schedule, pass_by, produce
from onepass.gemm.gpu.hopper.write import fetch_terms, write_pairs, write_tile
from onepass.gemm.gpu.scheduler import WARPGROUP_ROWS, Schedule, WorkTile, consumer_tile, work_tile
from onepass.gemm.plan.hopper import Counts
from onepass.quant.packed.gpu_math import Groups
from onepass.runtime.gpu.math import aligned, begin


@gluon.jit
def _compute_tile(tile: WorkTile, cursor: Cursor, PARTS: gl.constexpr, consumer: Consumer) -> Cursor:
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    schedule, accs = consumer.schedule, ()
    if not (TILE.partial or TILE.paired):
        fetched = fetch_terms(tile, PARTS, consumer)
    for _ in gl.static_range(PARTS):
        accs += (zeros(PROBLEM.integer and not PROBLEM.blocked, TILE),)
    accs, cursor = mainloop(accs, cursor, schedule.steps, tile, consumer)
    if TILE.partial:
        (acc,) = accs
        place = place_of(tile.x, tile.y, TILE.y_size, TILE)
        partials = consumer.outputs.partials
        store_partial(acc, place, tile.split, partials, consumer.args, PROBLEM, consumer.ALIGN, TILE.swap)
    elif TILE.paired:
        write_pairs(accs[0], tile, consumer)
    else:
        cursor = write_tile(accs, fetched, tile, cursor, consumer)
    return cursor


@gluon.jit
def _compute_in_group(tile: WorkTile, cursor: Cursor, PARTS: gl.constexpr, consumer: Consumer) -> Cursor:
    """As a GEMM of the group's own weights, which ends with the group's rows."""
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    args = consumer.args
    first = tile.group * args.N * PROBLEM.halves
    w_scale = None if args.w_scale is None else group_scales(args, tile.group, PROBLEM)
    bias = None if args.bias is None else args.bias + first
    args = Epilogue(tile.end, args.gate_repeat, args.a_scale, w_scale, bias, *args[5:])
    shared = consumer.pipeline, consumer.schedule, consumer.outputs, args, consumer.groups
    return _compute_tile(tile, cursor, PARTS, Consumer(*shared, consumer.INDEX, PROBLEM, TILE, consumer.ALIGN))


@gluon.jit
def _compute_item(item: gl.tensor, cursor: Cursor, PARTS: gl.constexpr, consumer: Consumer) -> Cursor:
    TILE: gl.constexpr = consumer.TILE
    tile = consumer_tile(work_tile(item, consumer.schedule, PARTS, TILE), consumer.schedule, consumer.INDEX, TILE)
    if not TILE.grouped:
        cursor = _compute_tile(tile, cursor, PARTS, consumer)
    elif TILE.swap or consumer.INDEX == 0:
        cursor = _compute_in_group(tile, cursor, PARTS, consumer)
    elif tile.x < tile.end:
        cursor = _compute_in_group(tile, cursor, PARTS, consumer)
    else:  # past the group's end, it leaves the tensor cores to the others
        cursor = pass_by(consumer.pipeline, cursor, consumer.schedule.steps, TILE)
    return cursor


@gluon.jit
def _compute_tiles(consumer: Consumer) -> None:
    TILE: gl.constexpr = consumer.TILE
    schedule = consumer.schedule
    begin()
    if TILE.overlapped:
        item, cursor = compute_overlapped(consumer)
    else:
        item, cursor = gl.program_id(0), first_stage()
        while item < schedule.whole:
            cursor = _compute_item(item, cursor, TILE.parts, consumer)
            item += gl.num_programs(0)
    if TILE.spans == 2:
        if item < schedule.items:
            _compute_item(item, cursor, 1, consumer)
    if TILE.tma_store:
        tma.store_wait(0)


@gluon.jit
def _known_aligned(pointer: gl.tensor) -> gl.tensor:
    return gl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)


@gluon.jit
def _consume(
    shared: gl.tuple, INDEX: gl.constexpr, PROBLEM: gl.constexpr, TILE: gl.constexpr, ALIGN: gl.constexpr
) -> None:
    pipeline, schedule, outputs, args, groups = shared
    schedule = own_schedule(schedule, ALIGN, TILE)
    if ALIGN > 1:  # only the first warpgroup inherits what Triton knows of the arguments' alignment
        args = Epilogue(
            args.M,
            args.gate_repeat,
            args.a_scale,
            None if args.w_scale is None else _known_aligned(args.w_scale),
            None if args.bias is None else _known_aligned(args.bias),
            None if args.gate is None else _known_aligned(args.gate),
            None if args.residual is None else _known_aligned(args.residual),
            _known_aligned(args.out),
            args.out_scale,
            aligned(args.N, 2),
            args.K,
            aligned(args.gate_stride, 2),
            aligned(args.residual_stride, 2),
        )
    _compute_tiles(Consumer(pipeline, schedule, outputs, args, groups, INDEX, PROBLEM, TILE, ALIGN))


@gluon.jit(do_not_specialize=[*PER_CALL, *Counts._fields])
def gemm_hopper(
    x: gl.tensor,
    y: gl.tensor,
    out: gl.tensor,
    low: gl.tensor,
    up: gl.tensor,
    partials: gl.tensor,
    row_tiles: gl.tensor,
    packing: gl.tuple,
    fixed: gl.tuple,
    M: gl.tensor,
    gate_repeat: gl.tensor,
    down: gl.tensor,
    across: gl.tensor,
    whole: gl.tensor,
    items: gl.tensor,
    steps: gl.tensor,
    PROBLEM: gl.constexpr,
    ALIGN: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """The first five are TMA descriptors. `out` is None where results are stored from registers."""
    BLOCKS: gl.constexpr = TILE.stages * TILE.blocks
    X_BYTES: gl.constexpr = TILE.block_k * TILE.x_bits // 8
    x_stages = gl.allocate_shared_memory(x.dtype, [BLOCKS * TILE.consumers, WARPGROUP_ROWS, X_BYTES], x.layout)
    y_stages = gl.allocate_shared_memory(y.dtype, [BLOCKS * TILE.parts, TILE.y_size, TILE.block_k], y.layout)
    staging, terms = None, None
    if TILE.tma_store:
        staging = gl.allocate_shared_memory(out.dtype, [TILE.consumers] + out.block_type.shape, out.layout)
    if TILE.overlapped:
        unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        terms = gl.allocate_shared_memory(gl.float32, [2 * TILE.consumers, TILE.parts * TILE.y_size], unswizzled)
    full = gl.allocate_shared_memory(gl.int64, [TILE.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [TILE.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(TILE.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=TILE.consumers)
    hopper.fence_async_shared()

    pipeline, args = Pipeline(x_stages, y_stages, full, empty), Epilogue(M, gate_repeat, *fixed)
    w_rows = args.N * PROBLEM.halves if TILE.partial else args.N
    x_rows, y_rows = w_rows if TILE.swap else M, M if TILE.swap else w_rows
    schedule = Schedule(down, across, whole, items, steps, x_rows, y_rows, None, row_tiles)
    groups = Groups(*packing) if PROBLEM.w_group else Groups(None, None, 0)
    shared = pipeline, schedule, Outputs(out, staging, partials, terms), args, groups
    sources = Sources(x, y, low, up)
    # Each role but the first is given its warps, and its registers for each thread.
    if TILE.consumers == 1:
        gl.warp_specialize(
            [(_consume, (shared, 0, PROBLEM, TILE, ALIGN)), (produce, (sources, pipeline, schedule, ALIGN, TILE))],
            [1],
            [40],
        )
    elif TILE.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, PROBLEM, TILE, ALIGN)),
                (_consume, (shared, 1, PROBLEM, TILE, ALIGN)),
                (produce, (sources, pipeline, schedule, ALIGN, TILE)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, PROBLEM, TILE, ALIGN)),
                (_consume, (shared, 1, PROBLEM, TILE, ALIGN)),
                (_consume, (shared, 2, PROBLEM, TILE, ALIGN)),
                (produce, (sources, pipeline, schedule, ALIGN, TILE)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
