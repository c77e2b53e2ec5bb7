"""The main loop for packed weights, which are X: it scales them as it decodes them, so its accumulator stays put.

In a paired tile, a consumer's block has 32 gate rows and then their up rows. Each thread takes one of each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from onepass.gemm.gpu.hopper.consumer import Consumer
from onepass.gemm.gpu.hopper.decode import STRIP, decode
from onepass.gemm.gpu.hopper.layouts import acc_layout
from onepass.gemm.gpu.hopper.pipeline import Cursor, advance, release_previous, wait_full, x_block, y_block
from onepass.gemm.gpu.pairs import Factors, at_full_size, decode_pair, factors_of, fetch_groups, scale_of
from onepass.gemm.gpu.scheduler import WARPGROUP_ROWS, WorkTile
from onepass.runtime.gpu.math import prefetch


@gluon.constexpr_function
def _stored_layout(values: int, bits: int, paired: bool) -> gl.DistributedLinearLayout:
    """Of the bytes of a block, such that each thread has those of the pairs that wgmma wants from it."""
    pair, width = bits // 4, values * bits // 8
    second_row, warps = ([32, 0], [[8, 0], [16, 0]]) if paired else ([8, 0], [[16, 0], [32, 0]])
    along = [[0, step] for step in (4, 8, 16, 32, 64) if 4 * pair <= step < width]
    lanes = [[0, pair], [0, 2 * pair], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[0, 1]] * (pair - 1) + [second_row, *along], lanes, warps, [], [64, width])


@gluon.jit
def _strips(block: gl.shared_memory_descriptor, PROBLEM: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    codes = block.load(_stored_layout(TILE.block_k, PROBLEM.w.bits, TILE.paired))
    if TILE.block_k == STRIP:
        return (codes,)
    else:
        layout: gl.constexpr = _stored_layout(STRIP, PROBLEM.w.bits, TILE.paired)
        a, b = gl.split(gl.permute(gl.reshape(codes, (WARPGROUP_ROWS, 2, codes.shape[1] // 2)), (0, 2, 1)))
        return gl.convert_layout(a, layout, assert_trivial=True), gl.convert_layout(b, layout, assert_trivial=True)


@gluon.jit
def _decoded(codes: gl.tensor, fetched: gl.tuple, DTYPE: gl.constexpr, consumer: Consumer) -> gl.tensor:
    """A strip as wgmma's operand. Which group a register belongs to is known when it is compiled."""
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    GROUPS: gl.constexpr = (STRIP + PROBLEM.w_group - 1) // PROBLEM.w_group
    group = (gl.arange(0, codes.shape[1], gl.SliceLayout(0, codes.type.layout)) // (codes.shape[1] // GROUPS))[None, :]
    if PROBLEM.w.bits == 8:
        scales = (
            scale_of(fetched, 0, consumer.groups, PROBLEM, True),
            scale_of(fetched, 1, consumer.groups, PROBLEM, True),
        )
        scale = gl.where(group == 0, scales[0].to(DTYPE)[:, None], scales[1].to(DTYPE)[:, None])
        values = decode(codes, "e4m3", DTYPE == gl.bfloat16) * scale
    else:
        chosen = ()
        for field in gl.static_range(3):
            factor = factors_of(fetched, 0, consumer.groups, DTYPE, PROBLEM, TILE)[field][:, None]
            for g in gl.static_range(1, GROUPS):
                factor = gl.where(
                    group == g, factors_of(fetched, g, consumer.groups, DTYPE, PROBLEM, TILE)[field][:, None], factor
                )
            chosen += (factor,)
        factors = Factors(*chosen)  # type: ignore[call-arg]
        first, second = decode_pair(codes.to(gl.int32) * 0x1001, factors, consumer.groups, DTYPE, PROBLEM, TILE)
        values = gl.reshape(gl.join(first, second), (WARPGROUP_ROWS, STRIP))
    if TILE.paired:
        values = gl.reshape(gl.permute(gl.reshape(values, (2, 4, 8, STRIP)), (1, 0, 2, 3)), (WARPGROUP_ROWS, STRIP))
    layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout(TILE.y_size, TILE.instruction_k), 2)
    return gl.convert_layout(values, layout, assert_trivial=True)


@gluon.jit
def _fetch(rows: gl.tensor, step: gl.tensor, consumer: Consumer) -> gl.tuple:
    """The groups of each strip of a step."""
    TILE: gl.constexpr = consumer.TILE
    fetched = ()
    for k in gl.static_range(0, TILE.blocks * TILE.block_k, STRIP):
        if k % consumer.PROBLEM.w_group:
            fetched += (fetched[len(fetched) - 1],)
        else:
            fetched += (
                fetch_groups(consumer.groups, rows, step * TILE.blocks * TILE.block_k + k, STRIP, consumer.PROBLEM),
            )
    return fetched


@gluon.jit
def _weight_rows(tile: WorkTile, layout: gl.constexpr, consumer: Consumer) -> gl.tensor:
    """Those of the consumer's block, among all that have groups."""
    i, width = gl.arange(0, WARPGROUP_ROWS, layout), consumer.schedule.x_rows
    rows = gl.minimum(tile.x + i % consumer.TILE.consumer_rows, width - 1) + i // consumer.TILE.consumer_rows * width
    return rows + tile.group * consumer.args.N * consumer.PROBLEM.halves


@gluon.jit
def _request_groups(tile: WorkTile, consumer: Consumer) -> None:
    """Into the L2 cache, since a step is too short to hide a read from memory."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])
    groups, two = consumer.groups, gl.arange(0, 2, gl.SliceLayout(0, layout))[None, :]
    first = _weight_rows(tile, gl.SliceLayout(1, layout), consumer)[:, None] * groups.count
    for start in range(0, groups.count, 64):
        at = first + gl.minimum(start + 32 * two, groups.count - 1)
        prefetch(groups.scale + at)
        if groups.zero_point is not None:
            prefetch(groups.zero_point + at)


@gluon.jit
def packed_mainloop(accs: gl.tuple, cursor: Cursor, steps: gl.tensor, tile: WorkTile, consumer: Consumer) -> gl.tuple:
    """Each strip is decoded while the one before is multiplied.

    Scales are loaded a step ahead, or two where steps are short, since ptxas moves loads to the end of their step.
    """
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    (acc,) = accs
    pipeline, first = consumer.pipeline, tile.split * steps
    rows = _weight_rows(tile, gl.SliceLayout(1, _stored_layout(STRIP, PROBLEM.w.bits, TILE.paired)), consumer)
    SHORT: gl.constexpr = TILE.y_size < 256
    fetched = _fetch(rows, first, consumer)
    if SHORT:
        coming = _fetch(rows, first + 1, consumer)
    _request_groups(tile, consumer)
    wait_full(pipeline, cursor)
    for step in range(steps):
        following, mma = advance(cursor, TILE), acc
        if not SHORT:
            coming = _fetch(rows, first + step + 1, consumer)
        for b in gl.static_range(TILE.blocks):
            codes = _strips(x_block(pipeline, cursor, b, consumer.INDEX, TILE), PROBLEM, TILE)
            y = y_block(pipeline, cursor, b, 0, TILE)
            for i in gl.static_range(len(codes)):
                x = _decoded(codes[i], fetched[b * len(codes) + i], y.dtype, consumer)
                mma = hopper.warpgroup_mma(x, y.slice(STRIP * i, STRIP, dim=1).permute((1, 0)), mma, is_async=True)
        fetched = coming
        if SHORT:
            coming = _fetch(rows, first + step + 2, consumer)
        release_previous(pipeline, cursor, step > 0, TILE)
        wait_full(pipeline, following, step + 1 < steps)
        acc, cursor = hopper.warpgroup_mma_wait(0, (mma,)), following
    release_previous(pipeline, cursor, steps > 0, TILE)
    return (at_full_size(acc, PROBLEM, TILE),), cursor
