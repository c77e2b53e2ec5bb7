"""The consumers, and the kernel that starts every role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onepass.gemm.gpu import epilogue
from onepass.gemm.gpu.epilogue import Around
from onepass.gemm.gpu.hopper.multiply import multiply, zeros
from onepass.gemm.gpu.hopper.overlap import compute_overlapped
from onepass.gemm.gpu.hopper.ring import advance, produce, x_stage, y_stage
from onepass.gemm.gpu.hopper.tiles import Work, consumer_start, indices, locate, work_for
from onepass.gemm.gpu.hopper.write import cut, fetch_terms, write_piece
from onepass.runtime.gpu.math import aligned, begin


@gluon.jit
def _compute_tile(
    item: gl.tensor, slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, work: Work, outputs: gl.tuple, e: Around,
    ME: gl.constexpr, PARTS: gl.constexpr, P: gl.constexpr, T: gl.constexpr, ALIGN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    x0, y0, split = locate(item, work, PARTS, T)
    x0, sums = consumer_start(x0, ME, work), ()
    if not T.partial:
        fetched = fetch_terms(x0, y0, e, PARTS, P, T, ALIGN == 128)
    for _ in gl.static_range(PARTS):
        sums += (zeros(P.integer and not P.blocked, T),)
    sums, slot, phase = multiply(
        sums, slot, phase, ring, work.steps, (x0, y0, work.gap, split * work.steps), e, ME, P, T
    )
    if T.partial:
        rows, w_rows = indices(x0, y0, T.width, T)
        epilogue.store_partial(sums[0], rows, w_rows, split, outputs[2], e, P, ALIGN, T.swap)
    else:
        pieces, ups = (), cut(sums[PARTS - 1], T.piece, T)
        for p in gl.static_range(1 if P.gated else PARTS):
            pieces += cut(sums[p], T.piece, T)
        if P.low_rank:
            mbarrier.wait(ring[2].index(slot), phase)
        for i in gl.static_range(len(pieces)):  # a piece at a time, to spare registers
            if T.swap or y0 + i * T.piece < e.N:
                up = ups[i] if P.gated else pieces[i]
                factors = (x_stage(ring, slot, 0, ME, T), y_stage(ring, slot, 0, i, T)) if P.low_rank else None
                write_piece(pieces[i], up, fetched, x0, y0 + i * T.piece, outputs, e, i, ME, P, T, ALIGN, factors)
        if P.low_rank:
            mbarrier.arrive(ring[3].index(slot))
            slot, phase = advance(slot, phase, T)
    return slot, phase


@gluon.jit
def _known_aligned(pointer: gl.tensor) -> gl.tensor:
    return gl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)


@gluon.jit
def _consume(
    ring: gl.tuple, sizes: gl.tuple, outputs: gl.tuple, around: gl.tuple, ME: gl.constexpr, P: gl.constexpr,
    T: gl.constexpr, ALIGN: gl.constexpr,
) -> None:  # fmt: skip
    work = work_for(sizes, ALIGN, T)
    e = Around(*around)
    if ALIGN > 1:  # only the first warpgroup inherits what Triton knows of the arguments' alignment
        e = Around(
            e.a_scale, _known_aligned(e.w_scale), None if e.bias is None else _known_aligned(e.bias),
            None if e.gate is None else _known_aligned(e.gate),
            None if e.residual is None else _known_aligned(e.residual), _known_aligned(e.out), e.out_scale, e.M,
            aligned(e.N, 2), e.K, e.gate_repeat, aligned(e.gate_stride, 2), aligned(e.residual_stride, 2),
        )  # fmt: skip
    begin()
    if T.overlapped:
        item, slot, phase = compute_overlapped(ring, work, outputs, e, ME, P, T)
    else:
        item, slot, phase = gl.program_id(0), 0, 0
        while item < work.whole:
            slot, phase = _compute_tile(item, slot, phase, ring, work, outputs, e, ME, T.parts, P, T, ALIGN)
            item += gl.num_programs(0)
    if T.spans == 2:
        if item < work.items:
            _compute_tile(item, slot, phase, ring, work, outputs, e, ME, 1, P, T, ALIGN)
    if T.staged:
        tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "gate_repeat", "down", "across", "whole", "items", "steps"])
def gemm_hopper(
    x: gl.tensor, y: gl.tensor, out_tiles: gl.tensor, low: gl.tensor, up: gl.tensor, partials: gl.tensor,
    a_scale: gl.tensor, w_scale: gl.tensor,
    bias: gl.tensor, gate: gl.tensor, residual: gl.tensor, out: gl.tensor, out_scale: gl.tensor, M: gl.tensor,
    N: gl.tensor, K: gl.tensor, gate_repeat: gl.tensor, gate_stride: gl.tensor, residual_stride: gl.tensor,
    down: gl.tensor, across: gl.tensor, whole: gl.tensor, items: gl.tensor, steps: gl.tensor,
    P: gl.constexpr, ALIGN: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """The first five are TMA descriptors. `out_tiles` is None where results are stored from registers."""
    x_smem = gl.allocate_shared_memory(x.dtype, [T.stages * T.depth * T.consumers, 64, T.terms], x.layout)
    y_smem = gl.allocate_shared_memory(y.dtype, [T.stages * T.depth * T.parts, T.width, T.terms], y.layout)
    if T.staged:
        shape: gl.constexpr = [T.consumers, T.piece, 64] if T.swap else [T.consumers, 64, T.piece]
        out_smem = gl.allocate_shared_memory(out_tiles.dtype, shape, out_tiles.layout)
        outputs = (out_tiles, out_smem, partials)
    else:
        outputs = (None, None, partials)
    if T.overlapped:  # each consumer's scales and biases
        outputs += (gl.allocate_shared_memory(gl.float32, [4, 256], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(T.stages):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=T.consumers)
    hopper.fence_async_shared()
    ring, sources = (x_smem, y_smem, full, empty), (x, y, low, up) if P.low_rank else (x, y)
    sizes = (down, across, whole, items, steps, M, N * P.halves if T.partial else N)
    around = (a_scale, w_scale, bias, gate, residual, out, out_scale, M, N, K, gate_repeat, gate_stride,
              residual_stride)  # fmt: skip
    if T.consumers == 1:
        gl.warp_specialize([
            (_consume, (ring, sizes, outputs, around, 0, P, T, ALIGN)),
            (produce, (sources, ring, sizes, T, ALIGN)),
        ], [1], [40])  # fmt: skip
    elif T.consumers == 2:
        gl.warp_specialize([
            (_consume, (ring, sizes, outputs, around, 0, P, T, ALIGN)),
            (_consume, (ring, sizes, outputs, around, 1, P, T, ALIGN)),
            (produce, (sources, ring, sizes, T, ALIGN)),
        ], [4, 1], [240, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (ring, sizes, outputs, around, 0, P, T, ALIGN)),
            (_consume, (ring, sizes, outputs, around, 1, P, T, ALIGN)),
            (_consume, (ring, sizes, outputs, around, 2, P, T, ALIGN)),
            (produce, (sources, ring, sizes, T, ALIGN)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
