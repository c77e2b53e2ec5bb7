"""The kernel: where a program's tile lies, its main loop, and its epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.epilogue import PER_CALL, Epilogue, Place, finish, group_scales
from onepass.gemm.gpu.few_rows.loads import (
    RUN,
    Inputs,
    Weights,
    as_operands,
    read_batch,
    read_inputs,
    request_strip,
    thread_numbers,
)
from onepass.gemm.gpu.few_rows.sums import multiply, totals
from onepass.gemm.gpu.scheduler import in_groups, one_tile_each, work_tile
from onepass.quant.packed.gpu_math import Groups
from onepass.runtime.gpu.math import begin


@gluon.jit
def _scheduling_barrier() -> None:
    """ptxas moves no instruction across this signal to the performance counters, which has no other effect."""
    gl.inline_asm_elementwise("pmevent 0; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def _zero_after(batch: gl.tuple, positive: gl.tensor) -> gl.tensor:
    """An address to which this is added cannot be read before `batch` has come."""
    codes, _ = batch[0][0]
    return codes[0][0] & (positive >> 31)


@gluon.jit
def _main_loop(
    inputs: Inputs, weights: Weights, thread: gl.tensor, K: gl.tensor, PROBLEM: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """The accumulators of each strip. One batch of strips is on its way while the one before is multiplied.

    ptxas gives all these loads one scoreboard, so to use one is to wait for all. Left to itself, it also puts them
    late in the loop. The barriers keep the order: wait for a batch, ask for the next, multiply.
    """
    DTYPE: gl.constexpr = inputs.a.dtype.element_ty
    STEP: gl.constexpr = TILE.block_k // RUN
    run = thread // 32 * (4 * TILE.unroll) + thread % 4
    values, batch, sums, accs = read_inputs(inputs, run, TILE), read_batch(weights, run, 0, PROBLEM, TILE), (), ()
    zero = gl.full_like(thread, 0.0, dtype=gl.float32)
    for _ in gl.static_range(TILE.rows // 8):
        sums += ((zero, zero, zero, zero),)
    for _ in gl.static_range(TILE.strips):
        accs += (sums,)
    for step in range(gl.cdiv(K, TILE.block_k)):  # not the constant, or the compiler unrolls it and spills
        operands, added = as_operands(values, inputs), ()
        for first in gl.static_range(0, TILE.strips, TILE.depth):
            at = step * STEP + run
            if TILE.depth < TILE.strips:  # with one batch, the copy at the end of the loop has waited
                at += _zero_after(batch, inputs.M)
            if first + TILE.depth < TILE.strips:
                coming = read_batch(weights, at, first + TILE.depth, PROBLEM, TILE)
            else:
                coming = read_batch(weights, at + STEP, 0, PROBLEM, TILE)
                values = read_inputs(inputs, (step + 1) * STEP + run, TILE)
            _scheduling_barrier()
            for i in gl.static_range(len(batch)):
                own = accs[first + i]
                for u in gl.static_range(TILE.unroll):
                    own = multiply(own, batch[i][u], operands[u], weights.groups, DTYPE, PROBLEM, TILE)
                added += (own,)
            _scheduling_barrier()
            batch = coming
        accs = added
    return accs


@gluon.jit(do_not_specialize=PER_CALL)
def gemm_few_rows(
    a: gl.tensor,
    w: gl.tensor,
    partials: gl.tensor,
    row_tiles: gl.tensor,
    packing: gl.tuple,
    a_stride: gl.tensor,
    w_stride: gl.tensor,
    fixed: gl.tuple,
    M: gl.tensor,
    gate_repeat: gl.tensor,
    PROBLEM: gl.constexpr,
    ALIGN: gl.constexpr,
    NATIVE: gl.constexpr,
    TILE: gl.constexpr,
    EVEN_K: gl.constexpr,
) -> None:
    """It takes the arguments of `gemm_portable`. K is a multiple of 32, and N is no less than a tile's columns."""
    thread, args, first = thread_numbers(TILE), Epilogue(M, gate_repeat, *fixed), 0
    scale, zero_point, _ = packing
    groups = Groups(scale, zero_point, (TILE.K + PROBLEM.w_group - 1) // PROBLEM.w_group)
    if TILE.grouped:
        begin()
        schedule = in_groups(one_tile_each(M, args.N, TILE), row_tiles, TILE)
        if gl.program_id(0) >= schedule.items:
            return
        tile = work_tile(gl.program_id(0), schedule, 1, TILE)
        first, top, left = tile.group * args.N * PROBLEM.halves, tile.x, tile.y
        w_scale = None if args.w_scale is None else group_scales(args, tile.group, PROBLEM)
        bias = None if args.bias is None else args.bias + first
        args = Epilogue(tile.end, args.gate_repeat, args.a_scale, w_scale, bias, *args[5:])
    else:
        top, left = 0, gl.minimum(gl.program_id(0) * TILE.cols, args.N - TILE.cols)
    lane = thread // 4 % 8
    weights = Weights(w, groups, (first + left + lane).to(gl.int64), gl.to_tensor(args.N).to(gl.int64))
    if not TILE.grouped:  # only into L2, as the kernel before may be writing them
        for i in gl.static_range(TILE.depth):
            request_strip(weights, thread, i, TILE)
        begin()

    inputs = Inputs(a, a_stride, top + lane, args.M, thread // 2 % 2 * TILE.swaps)
    acc, up = totals(_main_loop(inputs, weights, thread, args.K, PROBLEM, TILE), PROBLEM, TILE), None
    if PROBLEM.gated:
        acc, up = gl.split(gl.permute(gl.reshape(acc, (TILE.rows, 2, TILE.padded_cols)), (0, 2, 1)))
    rows = top + gl.arange(0, TILE.rows, gl.SliceLayout(1, acc.type.layout))
    cols = gl.arange(0, TILE.padded_cols, gl.SliceLayout(0, acc.type.layout))
    finish(acc, up, Place(rows, gl.where(cols < TILE.cols, left + cols, args.N), left), args, PROBLEM, 1, NATIVE)
