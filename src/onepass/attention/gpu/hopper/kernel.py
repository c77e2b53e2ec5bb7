"""The consumers, and the kernel that starts every role. `sums.py` describes the running sums.

A consumer has one loop over blocks. With two, ptxas 12.8 prepares the queries' descriptor for both in front of the
first, and skips it with that loop.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onepass.attention.gpu.codes import BLOCK, IRREGULAR, KEY_SCALES, RECORD, VALUE_SCALE
from onepass.attention.gpu.hopper import layouts, softmax
from onepass.attention.gpu.hopper.layouts import BY_GROUP, BY_QUERY, GROUPS, ROWS
from onepass.attention.gpu.hopper.pipeline import CONSUMERS, STAGES, Pipeline, has_tile, phase_of, produce, shared_item
from onepass.attention.gpu.schedule import Sizes, Work, result_rows, work_of
from onepass.attention.gpu.sums import NO_VALUES, NOTHING, Sums, final_factor, next_unit, next_value_unit
from onepass.runtime.compat.triton import gluon_names
from onepass.runtime.gpu.math import BIAS, begin, max_nan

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
def _like(block: gl.shared_memory_descriptor, codes: gl.tensor) -> gl.shared_memory_descriptor:
    """As the right operand for these codes."""
    if codes.dtype == gl.int8:
        return block.permute((1, 0))
    elif _PUBLIC_REINTERPRET:
        return block.reinterpret(codes.dtype, block.shape, block.layout).permute((1, 0))
    else:
        return block._reinterpret(codes.dtype, block.shape, block.layout).permute((1, 0))


@gluon.jit
def _start_total(codes: gl.tensor, pipeline: Pipeline) -> gl.tensor:
    """The sum of FP8 weights as they were rounded, by a product with ones."""
    narrow = gl.convert_layout(codes, gl.DotOperandLayout(0, layouts.acc_layout(8), 4), assert_trivial=True)
    acc = gl.zeros((ROWS, 8), gl.float32, layouts.acc_layout(8))
    return hopper.warpgroup_mma(narrow, _like(pipeline.ones, codes), acc, use_acc=False, is_async=True)


@gluon.jit
def _start_values(codes: gl.tensor, spent: gl.tensor, block: Block, pipeline: Pipeline) -> gl.tensor:
    values = _like(pipeline.v.index(block.step & (STAGES - 1)), codes)
    if codes.dtype == gl.int8:
        return hopper.warpgroup_mma(
            codes, values, layouts.as_acc(layouts.of_columns(block.starts, spent)), is_async=True
        )
    else:
        return hopper.warpgroup_mma(codes, values, layouts.as_acc(spent), use_acc=block.step < 0, is_async=True)


@gluon.jit
def _finished(running: gl.tensor, LATER: gl.constexpr = 0) -> gl.tensor:
    return layouts.grouped(hopper.warpgroup_mma_wait(LATER, (running,)))


@gluon.jit
def _known_aligned(pointer: gl.tensor) -> gl.tensor:
    """Only the first warpgroup inherits what Triton knows of the arguments' alignment."""
    return gl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)


@gluon.jit
def _write(sums: Sums, work: Work, row: gl.tensor, tensors: Tensors, L: gl.tensor, FORM: gl.constexpr) -> None:
    acc = layouts.as_result(sums.acc * layouts.spread(final_factor(sums), sums.acc))
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
    cols = gl.arange(0, FORM.width, gl.SliceLayout(0, acc.type.layout))
    sizes = gl.load(_known_aligned(tensors.channels) + (work.key_head.to(gl.int64) * 2 + 1) * FORM.width + cols)
    acc *= (sizes * gl.exp2(sums.value_unit))[None, :]
    out = _known_aligned(tensors.out) + result_rows(work.head, rows, L, FORM)[:, None] * FORM.channels + cols[None, :]
    gl.store(out, acc.to(out.dtype.element_ty), (rows < L)[:, None] & (cols < FORM.channels)[None, :])


@gluon.jit
def _add_block(sums: Sums, scores: softmax.Scores, block: Block, pipeline: Pipeline, FORM: gl.constexpr) -> gl.tuple:
    """The new sums, and registers that the next scores can take."""
    tops = softmax.group_tops(scores)
    unit = next_unit(sums, gl.reduce(tops, 1, max_nan)[:, None])
    codes, spent = softmax.weights_of(scores, tops, unit, FORM)
    if FORM.width == 64:
        spent, rest = layouts.halves(spent)
    if FORM.fp8:
        summing = _start_total(codes, pipeline)
    else:
        weight = softmax.integer_total(codes)
    running = _start_values(codes, spent, block, pipeline)
    value_unit, value_top = next_value_unit(sums, block.value_scale)
    if FORM.fp8:
        weight = layouts.by_group(gl.split(_finished(summing, 1))[0])
    ratio = gl.exp2(sums.unit - unit)
    total = gl.fma(sums.total, ratio, gl.broadcast(weight, ratio)[0])
    ratio *= gl.exp2(sums.value_unit - value_unit)
    part = _finished(running).to(gl.float32, bitcast=True)
    mbarrier.arrive(pipeline.empty.index(block.step & (STAGES - 1)))
    acc = gl.fma(sums.acc, layouts.spread(ratio, part), part if FORM.fp8 else part - BIAS)
    return Sums(acc, total, unit, value_unit, value_top), layouts.joined(part, rest) if FORM.width == 64 else part


@gluon.jit
def _attend(
    work: Work,
    row: gl.tensor,
    end: gl.tensor,
    queries: gl.shared_memory_descriptor,
    step: gl.tensor,
    pipeline: Pipeline,
    tensors: Tensors,
    sizes: Sizes,
    FORM: gl.constexpr,
) -> None:
    """The queries from `row` on, over the tile's blocks up to `end`."""
    zeros, groups = gl.zeros((ROWS, 4), gl.float32, BY_GROUP), gl.arange(0, 4, GROUPS)
    rows = gl.minimum(row + gl.arange(0, ROWS, BY_QUERY), sizes.L - 1)
    q_scale, _ = gl.broadcast(gl.load(tensors.q_scales + work.head * sizes.L + rows)[:, None], zeros)
    before = work.key_head * gl.cdiv(sizes.S, BLOCK)
    record = tensors.records + (before + work.first).to(gl.int64) * RECORD
    spent = gl.zeros((ROWS, 4, BLOCK // 4), gl.float32, layouts.grouped_layout(BLOCK // 4))
    acc = gl.zeros((ROWS, 4, FORM.width // 4), gl.float32, layouts.grouped_layout(FORM.width // 4))
    sums = Sums(acc, zeros, gl.full_like(zeros, NOTHING), gl.to_tensor(NO_VALUES), gl.to_tensor(NO_VALUES))
    for number in range(work.first, end):
        irregular = gl.load(record + IRREGULAR).to(gl.int32, bitcast=True) != 0
        key_scale, value_scale = gl.load(record + KEY_SCALES + 2 * groups), gl.load(record + VALUE_SCALE)
        products = _finished(_start_scores(spent, queries, pipeline, step))
        starts = None if FORM.fp8 else _known_aligned(tensors.v_starts) + (before + number).to(gl.int64) * FORM.width
        lead = row - number * BLOCK if FORM.causal else None
        if FORM.causal:
            irregular |= lead < BLOCK - 1
        if irregular:
            uneven = softmax.irregular(products, q_scale, _known_aligned(record) + KEY_SCALES, lead)
            sums, spent = _add_block(sums, uneven, Block(step, value_scale, starts), pipeline, FORM)
        else:
            even = softmax.regular(products, q_scale * key_scale[None, :])
            sums, spent = _add_block(sums, even, Block(step, value_scale, starts), pipeline, FORM)
        record, step = record + RECORD, step + 1
    _write(sums, work, row, tensors, sizes.L, FORM)


@gluon.jit
def _consume(
    pipeline: Pipeline, tensors: Tensors, sizes: Sizes, ranges: gl.tensor, INDEX: gl.constexpr, FORM: gl.constexpr
) -> None:
    begin()
    tile, step = 0, 0
    while has_tile(tile, sizes):
        item, part, parts = shared_item(tile, sizes)
        work = work_of(item, sizes, ranges, ROWS * CONSUMERS, FORM)
        row, end = work.row + ROWS * INDEX, work.end
        if FORM.causal:
            end = gl.maximum(gl.minimum(end, (row + (ROWS - 1)) // BLOCK + 1), work.first)
        mbarrier.wait(pipeline.full.index(STAGES + (tile & 1)), phase_of(tile, 2))
        if (row < sizes.L) & (gl.to_tensor(INDEX) % parts == part):
            _attend(
                work, row, end, pipeline.q.index((tile & 1) * CONSUMERS + INDEX), step, pipeline, tensors, sizes, FORM
            )
        else:
            end = work.first
        for unused in range(step + end - work.first, step + work.end - work.first):
            mbarrier.wait(pipeline.full.index(unused & (STAGES - 1)), phase_of(unused, STAGES))
            mbarrier.arrive(pipeline.empty.index(unused & (STAGES - 1)))
        mbarrier.arrive(pipeline.empty.index(STAGES + (tile & 1)))
        tile, step = tile + 1, step + work.end - work.first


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
) -> None:
    """The first three are TMA descriptors."""
    pipeline = Pipeline(
        gl.allocate_shared_memory(q.dtype, [2 * CONSUMERS, ROWS, FORM.width], q.layout),
        gl.allocate_shared_memory(k.dtype, [STAGES, BLOCK, FORM.width], k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES, FORM.width, BLOCK], v.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES + 2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES + 2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int8, [8, BLOCK], gl.NVMMASharedLayout(128, 8, 2)),
    )
    ONE: gl.constexpr = 0x38  # in e4m3
    pipeline.ones.store(gl.full((8, BLOCK), ONE, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])))
    for stage in gl.static_range(STAGES + 2):
        mbarrier.init(pipeline.full.index(stage), count=1)
        mbarrier.init(pipeline.empty.index(stage), count=CONSUMERS)
    hopper.fence_async_shared()
    tensors, sizes = Tensors(v_starts, q_scales, records, channels, out), Sizes(L, S, heads, section)
    # Each role but the first is given its warps, and its registers for each thread.
    gl.warp_specialize(
        [
            (_consume, (pipeline, tensors, sizes, ranges, 0, FORM)),
            (_consume, (pipeline, tensors, sizes, ranges, 1, FORM)),
            (_consume, (pipeline, tensors, sizes, ranges, 2, FORM)),
            (produce, (q, k, v, pipeline, sizes, ranges, FORM)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )
