"""The consumers, and the kernel that starts every role. `sums.py` describes the running sums.

A consumer has one loop over blocks. With two, ptxas 12.8 prepares the queries' descriptor for both in front of the
first, and skips it with that loop.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onepass.attention.gpu.codes import BIAS, BLOCK, IRREGULAR, KEY_SCALES, RECORD, VALUE_SCALE
from onepass.attention.gpu.hopper import layouts, softmax
from onepass.attention.gpu.hopper.layouts import BY_GROUP, BY_QUERY, GROUPS, ROWS
from onepass.attention.gpu.hopper.pipeline import STAGES, Pipeline, has_tile, item_of, phase_of, produce
from onepass.attention.gpu.hopper.turns import give_turn, take_turn
from onepass.attention.gpu.schedule import Sizes, Work, result_rows, work_of
from onepass.attention.gpu.sums import NO_VALUES, NOTHING, Sums, final_factor, following
from onepass.runtime.compat.triton import gluon_names
from onepass.runtime.gpu.math import begin, max_nan

_PUBLIC_REINTERPRET = gl.constexpr(gluon_names().public_reinterpret)


class Tensors(NamedTuple):
    v_starts: gl.tensor
    q_scales: gl.tensor
    records: gl.tensor
    channels: gl.tensor
    out: gl.tensor


class Block(NamedTuple):
    step: gl.tensor  # of the pipeline
    value_scale: gl.tensor
    starts: gl.tensor  # of the accumulator of INT8 values


@gluon.jit
def _start_scores(
    spent: gl.tensor, queries: gl.shared_memory_descriptor, pipeline: Pipeline, step: gl.tensor
) -> gl.tensor:
    """`spent` lends its registers. With a constant False for `use_acc`, they would be zeroed first."""
    stage = step & (STAGES - 1)
    mbarrier.wait(pipeline.full.index(stage), phase_of(step, STAGES))
    keys, acc = pipeline.k.index(stage).permute((1, 0)), layouts.as_acc(spent).to(gl.int32, bitcast=True)
    return hopper.warpgroup_mma(queries, keys, acc, use_acc=step < 0, is_async=True)


@gluon.jit
def _start_values(codes: gl.tensor, spent: gl.tensor, block: Block, pipeline: Pipeline) -> gl.tensor:
    values = pipeline.v.index(block.step & (STAGES - 1))
    if codes.dtype == gl.int8:
        acc = layouts.as_acc(layouts.of_columns(block.starts, spent))
        return hopper.warpgroup_mma(codes, values.permute((1, 0)), acc, is_async=True)
    else:
        if _PUBLIC_REINTERPRET:
            values = values.reinterpret(codes.dtype, values.shape, values.layout)
        else:
            values = values._reinterpret(codes.dtype, values.shape, values.layout)
        acc = layouts.as_acc(spent)
        return hopper.warpgroup_mma(codes, values.permute((1, 0)), acc, use_acc=block.step < 0, is_async=True)


@gluon.jit
def _finished(running: gl.tensor) -> gl.tensor:
    return layouts.grouped(hopper.warpgroup_mma_wait(0, (running,)))


@gluon.jit
def _known_aligned(pointer: gl.tensor) -> gl.tensor:
    """Only the first warpgroup inherits what Triton knows of the arguments' alignment."""
    return gl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)


@gluon.jit
def _write(sums: Sums, work: Work, row: gl.tensor, tensors: Tensors, L: gl.tensor, FORM: gl.constexpr) -> None:
    acc = layouts.as_result(sums.acc * layouts.spread(final_factor(gl.sum(sums.total, 1), sums.top), sums.acc))
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
    cols = gl.arange(0, FORM.width, gl.SliceLayout(0, acc.type.layout))
    sizes = gl.load(_known_aligned(tensors.channels) + (work.key_head.to(gl.int64) * 2 + 1) * FORM.width + cols)
    acc *= (sizes * gl.exp2(sums.value_unit))[None, :]
    out = _known_aligned(tensors.out) + result_rows(work.head, rows, L, FORM)[:, None] * FORM.channels + cols[None, :]
    gl.store(out, acc.to(out.dtype.element_ty), (rows < L)[:, None] & (cols < FORM.channels)[None, :])


@gluon.jit
def _add_block(
    sums: Sums,
    scores: softmax.Scores,
    block: Block,
    pipeline: Pipeline,
    INDEX: gl.constexpr,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """The new sums, and registers that the next scores can take."""
    unit, top = following(sums.top, gl.reduce(softmax.group_tops(scores), 1, max_nan))
    offset = take_turn(softmax.offset_for(unit, FORM.fp8), INDEX)
    weights = softmax.exponentials(scores.raw, scores.scale, offset)
    codes, weight = softmax.encoded(weights, FORM)
    give_turn(offset, (INDEX + 1) % TILE.consumers)
    if FORM.width == 64:
        weights, rest = layouts.halves(weights)
    running = _start_values(codes, weights, block, pipeline)
    value_unit, value_top = following(sums.value_top, block.value_scale)
    ratio = gl.exp2(sums.unit - unit)
    total, ratio = gl.fma(sums.total, ratio[:, None], weight), ratio * gl.exp2(sums.value_unit - value_unit)
    part = _finished(running).to(gl.float32, bitcast=True)
    mbarrier.arrive(pipeline.empty.index(block.step & (STAGES - 1)))
    acc = gl.fma(sums.acc, layouts.spread(ratio, part), part if FORM.fp8 else part - BIAS)
    return Sums(acc, total, unit, top, value_unit, value_top), layouts.joined(part, rest) if FORM.width == 64 else part


@gluon.jit
def _consume(
    pipeline: Pipeline,
    tensors: Tensors,
    sizes: Sizes,
    ranges: gl.tensor,
    INDEX: gl.constexpr,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    begin()
    nothing, no_values = gl.full((ROWS,), NOTHING, gl.float32, BY_QUERY), gl.to_tensor(NO_VALUES)
    zeros, groups = gl.zeros((ROWS, 4), gl.float32, BY_GROUP), gl.arange(0, 4, GROUPS)
    if INDEX == TILE.consumers - 1:
        give_turn(nothing, 0)
    tile, step = 0, 0
    while has_tile(tile, sizes, TILE):
        work = work_of(item_of(tile), sizes, ranges, ROWS * TILE.consumers, FORM)
        row, queries = work.row + ROWS * INDEX, pipeline.q.index((tile & 1) * TILE.consumers + INDEX)
        rows = gl.minimum(row + gl.arange(0, ROWS, BY_QUERY), sizes.L - 1)
        q_scale, _ = gl.broadcast(gl.load(tensors.q_scales + work.head * sizes.L + rows)[:, None], zeros)
        before = work.key_head * gl.cdiv(sizes.S, BLOCK)
        record = tensors.records + (before + work.first).to(gl.int64) * RECORD
        spent = gl.zeros((ROWS, 4, BLOCK // 4), gl.float32, layouts.grouped_layout(BLOCK // 4))
        acc = gl.zeros((ROWS, 4, FORM.width // 4), gl.float32, layouts.grouped_layout(FORM.width // 4))
        sums = Sums(acc, zeros, nothing, nothing, no_values, no_values)
        mbarrier.wait(pipeline.full.index(STAGES + (tile & 1)), phase_of(tile, 2))
        for number in range(work.first, work.end):
            irregular = gl.load(record + IRREGULAR).to(gl.int32, bitcast=True) != 0
            key_scale, value_scale = gl.load(record + KEY_SCALES + 2 * groups), gl.load(record + VALUE_SCALE)
            products = _finished(_start_scores(spent, queries, pipeline, step))
            starts = (
                None if FORM.fp8 else _known_aligned(tensors.v_starts) + (before + number).to(gl.int64) * FORM.width
            )
            lead = row - number * BLOCK if FORM.causal else None
            if FORM.causal:
                irregular |= lead < BLOCK - 1
            if irregular:
                uneven = softmax.irregular(products, q_scale, _known_aligned(record) + KEY_SCALES, lead)
                sums, spent = _add_block(sums, uneven, Block(step, value_scale, starts), pipeline, INDEX, FORM, TILE)
            else:
                even = softmax.regular(products, q_scale * key_scale[None, :])
                sums, spent = _add_block(sums, even, Block(step, value_scale, starts), pipeline, INDEX, FORM, TILE)
            record, step = record + RECORD, step + 1
        mbarrier.arrive(pipeline.empty.index(STAGES + (tile & 1)))
        _write(sums, work, row, tensors, sizes.L, FORM)
        tile += 1
    if INDEX == 0:
        take_turn(nothing, 0)


@gluon.jit(do_not_specialize=Sizes._fields)
def attention_hopper(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    v_starts: gl.tensor,
    q_scales: gl.tensor,
    records: gl.tensor,
    channels: gl.tensor,
    ranges: gl.tensor,
    out: gl.tensor,
    L: gl.tensor,
    S: gl.tensor,
    heads: gl.tensor,
    section: gl.tensor,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """The first three are TMA descriptors."""
    pipeline = Pipeline(
        gl.allocate_shared_memory(q.dtype, [2 * TILE.consumers, ROWS, FORM.width], q.layout),
        gl.allocate_shared_memory(k.dtype, [STAGES, BLOCK, FORM.width], k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES, FORM.width, BLOCK], v.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES + 2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES + 2, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES + 2):
        mbarrier.init(pipeline.full.index(stage), count=1)
        mbarrier.init(pipeline.empty.index(stage), count=TILE.consumers)
    hopper.fence_async_shared()
    tensors, sizes = Tensors(v_starts, q_scales, records, channels, out), Sizes(L, S, heads, section)
    # Each role but the first is given its warps, and its registers for each thread.
    gl.warp_specialize(
        [
            (_consume, (pipeline, tensors, sizes, ranges, 0, FORM, TILE)),
            (_consume, (pipeline, tensors, sizes, ranges, 1, FORM, TILE)),
            (_consume, (pipeline, tensors, sizes, ranges, 2, FORM, TILE)),
            (produce, (q, k, v, pipeline, sizes, ranges, FORM, TILE)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )
