"""The product kernel for Hopper, in Gluon: persistent and warp-specialised, one source for FP8 and INT8.

One warp feeds a ring of shared-memory stages by TMA. Each consumer warpgroup multiplies 64 rows of X by one or two
parts of Y, 128 terms a step. X is `a` and Y is `w`, or the other way round when M is small. Results leave through
shared memory by TMA, while the next tile is already being multiplied.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onepass.gemm.gpu import epilogue
from onepass.gemm.gpu.epilogue import Around, step_scale
from onepass.gemm.gpu.portable import tile_at
from onepass.runtime.gpu_math import aligned, begin, prefetch


@gluon.jit
def _locate(item: gl.tensor, work: gl.tuple, PARTS: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Where work item `item` starts in X and Y, and which share of K it has. The last tiles may come in halves."""
    down, across, whole, _, _, _ = work
    half = 0
    if PARTS < T.parts:
        item, half = whole + (item - whole) // 2, (item - whole) % 2
    split = 0
    if T.partial:
        item, split = item % (down * across), item // (down * across)
    i, j = tile_at(item, down, across, 8)
    return i * (64 * T.consumers), (j * T.spans + half) * T.width, split


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, T: gl.constexpr) -> gl.tuple:
    last = slot == T.stages - 1
    return gl.where(last, 0, slot + 1), phase ^ last.to(gl.int32)


@gluon.jit
def _before(slot: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return gl.where(slot == 0, T.stages - 1, slot - 1)


@gluon.jit
def _x_stage(ring: gl.tuple, slot: gl.tensor, BLOCK: gl.constexpr, CONSUMER: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    return ring[0].index((slot * T.depth + BLOCK) * T.consumers + CONSUMER)


@gluon.jit
def _y_stage(ring: gl.tuple, slot: gl.tensor, BLOCK: gl.constexpr, PART: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    return ring[1].index((slot * T.depth + BLOCK) * T.parts + PART)


@gluon.jit
def _load_tile(
    origin: gl.tuple, slot: gl.tensor, phase: gl.tensor, x: gl.tensor, y: gl.tensor, ring: gl.tuple, work: gl.tuple,
    PARTS: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    _, _, full, empty = ring
    _, _, _, _, steps, gap = work
    x0, y0, split = origin
    for step in range(steps):
        mbarrier.wait(empty.index(slot), phase ^ 1)
        mbarrier.expect(full.index(slot), (64 * T.consumers + PARTS * T.width) * 128 * T.depth)
        for d in gl.static_range(T.depth):
            k = ((split * steps + step) * T.depth + d) * 128
            for c in gl.static_range(T.consumers):
                tma.async_copy_global_to_shared(x, [x0 + 64 * c, k], full.index(slot), _x_stage(ring, slot, d, c, T))
            for p in gl.static_range(PARTS):
                tma.async_copy_global_to_shared(y, [y0 + p * gap, k], full.index(slot), _y_stage(ring, slot, d, p, T))
        slot, phase = _advance(slot, phase, T)
    return slot, phase


@gluon.jit
def _produce(x: gl.tensor, y: gl.tensor, ring: gl.tuple, work: gl.tuple, T: gl.constexpr) -> None:
    _, _, whole, items, _, _ = work
    item, slot, phase = gl.program_id(0), 0, 0
    while item < whole:
        origin = _locate(item, work, T.parts, T)
        begin()
        slot, phase = _load_tile(origin, slot, phase, x, y, ring, work, T.parts, T)
        item += gl.num_programs(0)
    if T.spans == 2:
        if item < items:
            begin()
            _load_tile(_locate(item, work, 1, T), slot, phase, x, y, ring, work, 1, T)


@gluon.constexpr_function
def _layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def _indices(x0: gl.tensor, y0: gl.tensor, WIDTH: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Rows of `a` and rows of `w` for a tile of sums."""
    x = x0 + gl.arange(0, 64, gl.SliceLayout(1, _layout(WIDTH)))
    y = y0 + gl.arange(0, WIDTH, gl.SliceLayout(0, _layout(WIDTH)))
    return (y, x) if T.swap else (x, y)


@gluon.jit
def _scales(
    x0: gl.tensor, y0: gl.tensor, block: gl.tensor, e: Around, P: gl.constexpr, T: gl.constexpr
) -> gl.tensor:  # fmt: skip
    rows, w_rows = _indices(x0, y0, T.width, T)
    w_rows = y0 if T.one_w_scale else w_rows
    return step_scale(gl.minimum(rows, e.M - 1), gl.minimum(w_rows, e.N * P.halves - 1), block, e, P, T.swap)


@gluon.jit
def _await(LEAVE: gl.constexpr, sums: gl.tuple) -> gl.tuple:
    """Wait for all but the last LEAVE products."""
    waited = hopper.warpgroup_mma_wait(LEAVE, sums)
    return (waited,) if len(sums) == 1 else waited


@gluon.jit
def _start(
    sums: gl.tensor, ring: gl.tuple, slot: gl.tensor, BLOCK: gl.constexpr, ME: gl.constexpr, PART: gl.constexpr,
    ADD: gl.constexpr, T: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    x, y = _x_stage(ring, slot, BLOCK, ME, T), _y_stage(ring, slot, BLOCK, PART, T).permute((1, 0))
    return hopper.warpgroup_mma(x, y, sums, use_acc=ADD, is_async=True)


@gluon.jit
def _multiply_chained(
    slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, ME: gl.constexpr, PARTS: gl.constexpr,
    SUM: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Sums that stay in the matrix unit's accumulators, with the next step queued behind the running one."""
    _, _, full, empty = ring
    sums = ()
    for _ in gl.static_range(PARTS):
        sums += (gl.zeros((64, T.width), SUM, _layout(T.width)),)
    for step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        queued = ()
        for p in gl.static_range(PARTS):
            product = _start(sums[p], ring, slot, 0, ME, p, True, T)
            for d in gl.static_range(1, T.depth):
                product = _start(product, ring, slot, d, ME, p, True, T)
            queued += (product,)
        sums = _await(PARTS * T.depth, queued)
        mbarrier.arrive(empty.index(_before(slot, T)), pred=step > 0)
        slot, phase = _advance(slot, phase, T)
    sums = _await(0, sums)
    mbarrier.arrive(empty.index(_before(slot, T)))
    return sums, slot, phase


@gluon.jit
def _added(sums: gl.tensor, part: gl.tensor, scale: gl.tensor, P: gl.constexpr) -> gl.tensor:
    return gl.fma(part.to(gl.float32), scale, sums) if P.blocked else sums + part


@gluon.jit
def _multiply_promoted(
    slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, first: gl.tensor, x0: gl.tensor,
    y0: gl.tensor, gap: gl.tensor, e: Around, ME: gl.constexpr, PARTS: gl.constexpr, TERM: gl.constexpr,
    P: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each product of 128 terms is added to float32 registers. Meanwhile other warpgroups use the matrix unit.

    Giving a stage back and waiting for the next each cost a barrier, so both happen while a product is in flight.
    """
    _, _, full, empty = ring
    sums, unused = (), gl.zeros((64, T.width), TERM, _layout(T.width))
    for _ in gl.static_range(PARTS):
        sums += (gl.zeros((64, T.width), gl.float32, _layout(T.width)),)
    mbarrier.wait(full.index(slot), phase)
    for step in range(steps):
        added = ()
        following, phase = _advance(slot, phase, T)
        for p in gl.static_range(PARTS):
            product = _start(unused, ring, slot, 0, ME, p, False, T)
            scale = _scales(x0, y0 + p * gap, first + step, e, P, T)
            if p == 0:
                mbarrier.arrive(empty.index(_before(slot, T)), pred=step > 0)
            if p == PARTS - 1:
                mbarrier.wait(full.index(following), phase, pred=step + 1 < steps)
            added += (_added(sums[p], hopper.warpgroup_mma_wait(0, (product,)), scale, P),)
        sums, slot = added, following
    mbarrier.arrive(empty.index(_before(slot, T)))
    return sums, slot, phase


@gluon.jit
def _multiply_in_pairs(
    slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, first: gl.tensor, x0: gl.tensor,
    y0: gl.tensor, e: Around, ME: gl.constexpr, TERM: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """As `_multiply_promoted`, for small tiles with two blocks a stage: one is multiplied while the other is added."""
    _, _, full, empty = ring
    sums = gl.zeros((64, T.width), gl.float32, _layout(T.width))
    unused = gl.zeros((64, T.width), TERM, _layout(T.width))
    for step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        even, odd = _start(unused, ring, slot, 0, ME, 0, False, T), _start(unused, ring, slot, 1, ME, 0, False, T)
        scale = _scales(x0, y0, 2 * (first + step), e, P, T)
        sums = _added(sums, hopper.warpgroup_mma_wait(1, (even,)), scale, P)
        scale = _scales(x0, y0, 2 * (first + step) + 1, e, P, T)
        last = hopper.warpgroup_mma_wait(0, (odd,))
        mbarrier.arrive(empty.index(slot))
        sums = _added(sums, last, scale, P)
        slot, phase = _advance(slot, phase, T)
    return (sums,), slot, phase


@gluon.jit
def _pieces(sums: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Cut a tile into pieces of WIDTH columns. No value leaves its register."""
    if sums.shape[1] == WIDTH:
        return (gl.convert_layout(sums, _layout(WIDTH), assert_trivial=True),)
    else:
        left, right = gl.split(gl.permute(gl.reshape(sums, (64, 2, sums.shape[1] // 2)), (0, 2, 1)))
        return _pieces(left, WIDTH) + _pieces(right, WIDTH)


@gluon.jit
def _fetch_terms(
    x0: gl.tensor, y0: gl.tensor, e: Around, PARTS: gl.constexpr, P: gl.constexpr, T: gl.constexpr, EVEN: gl.constexpr
) -> gl.tuple:
    """Start loading what the epilogue needs, a whole tile's work ahead. A thread holds one column of each piece."""
    threads: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    COLS: gl.constexpr = 64 if T.swap else T.width * (1 if P.gated else PARTS)
    rows, cols = _indices(x0, y0, T.piece, T)
    terms = ()
    for i in gl.static_range(1 if T.swap else COLS // T.piece):
        if not T.swap:  # a whole piece may lie past N
            cols = gl.minimum(y0 + i * T.piece + gl.arange(0, T.piece, threads), e.N - 1)
        for half in gl.static_range(P.halves):
            terms += (epilogue.column_terms(cols, half == 1, e, P, EVEN),)
    if e.residual is not None and not T.swap:
        thread = gl.arange(0, 128, threads)
        at = e.residual + gl.minimum(x0 + thread % 64, e.M - 1).to(gl.int64) * e.residual_stride
        for i in gl.static_range((COLS + 127) // 128):
            prefetch(at + gl.minimum(y0 + 128 * i + thread // 64 * 64, e.N - 1))
    return epilogue.row_scales(rows, e, P), terms


@gluon.jit
def _linear(sums: gl.tensor, a_scale: gl.tensor, terms: gl.tuple, e: Around, T: gl.constexpr) -> gl.tensor:
    """`epilogue.linear`, once each thread has the terms of its own columns."""
    mine = ()
    for i in gl.static_range(2):
        if T.swap or len(terms[i].shape) == 0:
            mine += (terms[i],)
        else:
            mine += (gl.convert_layout(terms[i].to(gl.float32), gl.SliceLayout(0, _layout(T.piece))),)
    return epilogue.linear(sums, a_scale, mine, e, T.swap)


@gluon.jit
def _write_piece(
    sums: gl.tensor, up: gl.tensor, fetched: gl.tuple, x0: gl.tensor, left: gl.tensor, outputs: gl.tuple, e: Around,
    PIECE: gl.constexpr, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr, ALIGN: gl.constexpr,
) -> None:  # fmt: skip
    EVEN: gl.constexpr = ALIGN == 128
    out_tiles, out_smem, _ = outputs
    a_scale, terms = fetched
    rows, cols = _indices(x0, left, T.piece, T)
    y = _linear(sums, a_scale, terms[PIECE * P.halves], e, T)
    if P.gated:
        up = _linear(up, a_scale, terms[2 * PIECE + 1], e, T)
    y = epilogue.combine(y, up, rows, cols, e, P, EVEN, T.swap)
    if P.out is not None:
        y = epilogue.codes(y, rows, cols, left, e, P, EVEN, True)
    if not T.staged:
        epilogue.store(y, rows, cols, e, ALIGN, T.swap)
    else:
        y, staged = y.to(out_tiles.dtype), out_smem.index(ME)
        tma.store_wait(0)
        staged.store(y)
        hopper.fence_async_shared()
        tma.async_copy_shared_to_global(out_tiles, [x0, left], staged)


@gluon.jit
def _compute_tile(
    item: gl.tensor, slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, work: gl.tuple, outputs: gl.tuple, e: Around,
    ME: gl.constexpr, PARTS: gl.constexpr, P: gl.constexpr, T: gl.constexpr, ALIGN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    TERM: gl.constexpr = gl.int32 if P.integer else gl.float32
    _, _, _, _, steps, gap = work
    x0, y0, split = _locate(item, work, PARTS, T)
    x0, first = x0 + 64 * ME, split * steps
    if not T.partial:
        fetched = _fetch_terms(x0, y0, e, PARTS, P, T, ALIGN == 128)
    if T.promote and T.depth == 2:
        sums, slot, phase = _multiply_in_pairs(slot, phase, ring, steps, first, x0, y0, e, ME, TERM, P, T)
    elif T.promote:
        sums, slot, phase = _multiply_promoted(slot, phase, ring, steps, first, x0, y0, gap, e, ME, PARTS, TERM, P, T)
    else:
        sums, slot, phase = _multiply_chained(slot, phase, ring, steps, ME, PARTS, TERM, T)
    if T.partial:
        rows, w_rows = _indices(x0, y0, T.width, T)
        epilogue.store_partial(sums[0], rows, w_rows, split, outputs[2], e, P, ALIGN, T.swap)
    else:
        pieces, ups = (), _pieces(sums[PARTS - 1], T.piece)
        for p in gl.static_range(1 if P.gated else PARTS):
            pieces += _pieces(sums[p], T.piece)
        for i in gl.static_range(len(pieces)):  # a piece at a time, to spare registers
            if i == 0 or y0 + i * T.piece < e.N:
                up = ups[i] if P.gated else pieces[i]
                _write_piece(pieces[i], up, fetched, x0, y0 + i * T.piece, outputs, e, i, ME, P, T, ALIGN)
    return slot, phase


@gluon.jit
def _known_aligned(pointer: gl.tensor) -> gl.tensor:
    return gl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)


@gluon.jit
def _consume(
    ring: gl.tuple, work: gl.tuple, outputs: gl.tuple, around: gl.tuple, ME: gl.constexpr, P: gl.constexpr,
    T: gl.constexpr, ALIGN: gl.constexpr,
) -> None:  # fmt: skip
    _, _, whole, items, _, _ = work
    e = Around(*around)
    if ALIGN > 1:  # only the first warpgroup inherits what Triton knows of the arguments' alignment
        e = Around(
            e.a_scale, _known_aligned(e.w_scale), None if e.bias is None else _known_aligned(e.bias),
            None if e.gate is None else _known_aligned(e.gate),
            None if e.residual is None else _known_aligned(e.residual), _known_aligned(e.out), e.out_scale, e.M,
            aligned(e.N, 2), e.K, e.gate_repeat, aligned(e.gate_stride, 2), aligned(e.residual_stride, 2),
        )  # fmt: skip
    item, slot, phase = gl.program_id(0), 0, 0
    begin()
    while item < whole:
        slot, phase = _compute_tile(item, slot, phase, ring, work, outputs, e, ME, T.parts, P, T, ALIGN)
        item += gl.num_programs(0)
    if T.spans == 2:
        if item < items:
            _compute_tile(item, slot, phase, ring, work, outputs, e, ME, 1, P, T, ALIGN)
    if T.staged:
        tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "gate_repeat", "down", "across", "whole", "items", "steps"])
def gemm_hopper(
    x: gl.tensor, y: gl.tensor, out_tiles: gl.tensor, partials: gl.tensor, a_scale: gl.tensor, w_scale: gl.tensor,
    bias: gl.tensor, gate: gl.tensor, residual: gl.tensor, out: gl.tensor, out_scale: gl.tensor, M: gl.tensor,
    N: gl.tensor, K: gl.tensor, gate_repeat: gl.tensor, gate_stride: gl.tensor, residual_stride: gl.tensor,
    down: gl.tensor, across: gl.tensor, whole: gl.tensor, items: gl.tensor, steps: gl.tensor,
    P: gl.constexpr, ALIGN: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """`x`, `y` and `out_tiles` are TMA descriptors; the last is None where results are stored from registers.

    Items below `whole` are full tiles. Those from there to `items`, at most one for each program, are half tiles.
    """
    x_smem = gl.allocate_shared_memory(x.dtype, [T.stages * T.depth * T.consumers, 64, 128], x.layout)
    y_smem = gl.allocate_shared_memory(y.dtype, [T.stages * T.depth * T.parts, T.width, 128], y.layout)
    if T.staged:
        out_smem = gl.allocate_shared_memory(out_tiles.dtype, [T.consumers, 64, T.piece], out_tiles.layout)
        outputs = (out_tiles, out_smem, partials)
    else:
        outputs = (None, None, partials)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(T.stages):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=T.consumers)
    hopper.fence_async_shared()
    ring = (x_smem, y_smem, full, empty)
    work = (down, across, whole, items, steps, N if P.gated else T.width)
    around = (a_scale, w_scale, bias, gate, residual, out, out_scale, M, N, K, gate_repeat, gate_stride,
              residual_stride)  # fmt: skip
    if T.consumers == 1:
        gl.warp_specialize([
            (_consume, (ring, work, outputs, around, 0, P, T, ALIGN)),
            (_produce, (x, y, ring, work, T)),
        ], [1], [40])  # fmt: skip
    elif T.consumers == 2:
        gl.warp_specialize([
            (_consume, (ring, work, outputs, around, 0, P, T, ALIGN)),
            (_consume, (ring, work, outputs, around, 1, P, T, ALIGN)),
            (_produce, (x, y, ring, work, T)),
        ], [4, 1], [240, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (ring, work, outputs, around, 0, P, T, ALIGN)),
            (_consume, (ring, work, outputs, around, 1, P, T, ALIGN)),
            (_consume, (ring, work, outputs, around, 2, P, T, ALIGN)),
            (_produce, (x, y, ring, work, T)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
