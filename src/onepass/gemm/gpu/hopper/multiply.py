"""The main loops. Each adds `steps` stages of the ring to `sums`, and returns those and the new place in the ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onepass.gemm.gpu.epilogue import Around, step_scale
from onepass.gemm.gpu.hopper.decode import decode, strips
from onepass.gemm.gpu.hopper.ring import advance, before, x_stage, y_stage
from onepass.gemm.gpu.hopper.tiles import indices, sum_layout


@gluon.jit
def zeros(INTEGER: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    return gl.zeros((64, T.width), gl.int32 if INTEGER else gl.float32, sum_layout(T.width, T.instruction))


@gluon.jit
def _scales(
    origin: gl.tuple, PART: gl.constexpr, block: gl.tensor, e: Around, P: gl.constexpr, T: gl.constexpr
) -> gl.tensor:  # fmt: skip
    """`origin` is the tile's first row of X and of Y, the gap between its parts, and its first step."""
    if P.blocked:
        x0, y0, gap, first = origin
        rows, w_rows = indices(x0, y0 + PART * gap, T.width, T)
        w_rows = gl.minimum(y0 + PART * gap if T.one_w_scale else w_rows, e.N * P.halves - 1)
        return step_scale(gl.minimum(rows, e.M - 1), w_rows, first * T.depth + block, e, P, T.swap)
    else:
        return 1.0


@gluon.jit
def _await(LEAVE: gl.constexpr, sums: gl.tuple) -> gl.tuple:
    """Wait for all but the last LEAVE products."""
    waited = hopper.warpgroup_mma_wait(LEAVE, sums)
    return (waited,) if len(sums) == 1 else waited


@gluon.jit
def start(
    sums: gl.tensor, ring: gl.tuple, slot: gl.tensor, BLOCK: gl.constexpr, ME: gl.constexpr, PART: gl.constexpr,
    add: gl.tensor, T: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    x, y = x_stage(ring, slot, BLOCK, ME, T), y_stage(ring, slot, BLOCK, PART, T).permute((1, 0))
    return hopper.warpgroup_mma(x, y, sums, use_acc=add, is_async=True)


@gluon.jit
def _chained(
    sums: gl.tuple, slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, ME: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Sums that stay in the matrix unit's accumulators, with the next step queued behind the running one."""
    _, _, full, empty = ring
    PARTS: gl.constexpr = len(sums)
    for step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        queued = ()
        for p in gl.static_range(PARTS):
            product = start(sums[p], ring, slot, 0, ME, p, True, T)
            for d in gl.static_range(1, T.depth):
                product = start(product, ring, slot, d, ME, p, True, T)
            queued += (product,)
        sums = _await(PARTS * T.depth, queued)
        mbarrier.arrive(empty.index(before(slot, T)), pred=step > 0)
        slot, phase = advance(slot, phase, T)
    sums = _await(0, sums)
    mbarrier.arrive(empty.index(before(slot, T)), pred=steps > 0)
    return sums, slot, phase


@gluon.jit
def _added(sums: gl.tensor, part: gl.tensor, scale: gl.tensor, P: gl.constexpr) -> gl.tensor:
    return gl.fma(part.to(gl.float32), scale, sums) if P.blocked else sums + part


@gluon.jit
def _promoted(
    sums: gl.tuple, slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, origin: gl.tuple, e: Around,
    ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each product of 128 terms is added to float32 registers. Meanwhile other warpgroups use the matrix unit.

    Giving a stage back and waiting for the next each cost a barrier, so both happen while a product is in flight.
    """
    _, _, full, empty = ring
    PARTS: gl.constexpr = len(sums)
    # Scales of `a` alone serve every part, and are loaded a step ahead: each eighth load misses the cache.
    AHEAD: gl.constexpr = P.a_cols != 0 and P.w_cols == 0
    part, coming = zeros(P.integer, T), _scales(origin, 0, 0, e, P, T) if AHEAD else 1.0
    mbarrier.wait(full.index(slot), phase)
    for step in range(steps):
        added = ()
        following, phase = advance(slot, phase, T)
        for p in gl.static_range(PARTS):
            # K is never 0. Seeming to need the first part's product keeps ptxas from starting the second one early,
            # which takes 64 more registers than there are.
            product = start(part if p else gl.zeros_like(part), ring, slot, 0, ME, p, e.K == 0 if p else False, T)
            if not AHEAD:
                scale = _scales(origin, p, step, e, P, T)
            elif p == 0:
                scale, coming = coming, _scales(origin, 0, step + 1, e, P, T)
            if p == 0:
                mbarrier.arrive(empty.index(before(slot, T)), pred=step > 0)
            if p == PARTS - 1:
                mbarrier.wait(full.index(following), phase, pred=step + 1 < steps)
            part = hopper.warpgroup_mma_wait(0, (product,))
            added += (_added(sums[p], part, scale, P),)
        sums, slot = added, following
    mbarrier.arrive(empty.index(before(slot, T)), pred=steps > 0)
    return sums, slot, phase


@gluon.jit
def _in_pairs(
    sums: gl.tensor, slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, origin: gl.tuple, e: Around,
    ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """As `_promoted`, for small tiles with two blocks a stage: one is multiplied while the other is added."""
    _, _, full, empty = ring
    unused = zeros(P.integer, T)
    for step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        even, odd = start(unused, ring, slot, 0, ME, 0, False, T), start(unused, ring, slot, 1, ME, 0, False, T)
        scale = _scales(origin, 0, 2 * step, e, P, T)
        sums = _added(sums, hopper.warpgroup_mma_wait(1, (even,)), scale, P)
        scale = _scales(origin, 0, 2 * step + 1, e, P, T)
        last = hopper.warpgroup_mma_wait(0, (odd,))
        mbarrier.arrive(empty.index(slot))
        sums = _added(sums, last, scale, P)
        slot, phase = advance(slot, phase, T)
    return (sums,), slot, phase


@gluon.jit
def _decoded(
    sums: gl.tensor, slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, origin: gl.tuple, e: Around,
    ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """For a 16-bit `a`. The weights are X, which the matrix unit can take from registers.

    Each 64 terms are decoded while those before are multiplied. No product stays in flight from one step to the next:
    ptxas would then run them all one at a time.
    """
    _, _, full, empty = ring
    mbarrier.wait(full.index(slot), phase)
    for step in range(steps):
        following, phase = advance(slot, phase, T)
        product = sums
        for d in gl.static_range(T.depth):
            codes, y = strips(x_stage(ring, slot, d, ME, T), T), y_stage(ring, slot, d, 0, T)
            if P.blocked:
                product = gl.zeros_like(sums)
            for i in gl.static_range(len(codes)):
                x, some = decode(codes[i], P.w.name, y.dtype == gl.bfloat16), y.slice(64 * i, 64, dim=1).permute((1, 0))
                product = hopper.warpgroup_mma(x, some, product, use_acc=i > 0 or not P.blocked, is_async=True)
            scale = _scales(origin, 0, step * T.depth + d, e, P, T)
            if d == T.depth - 1:
                mbarrier.arrive(empty.index(before(slot, T)), pred=step > 0)
                mbarrier.wait(full.index(following), phase, pred=step + 1 < steps)
            if P.blocked:
                sums = gl.fma(hopper.warpgroup_mma_wait(0, (product,)), scale, sums)
        sums, slot = sums if P.blocked else hopper.warpgroup_mma_wait(0, (product,)), following
    mbarrier.arrive(empty.index(before(slot, T)), pred=steps > 0)
    return (sums,), slot, phase


@gluon.jit
def multiply(
    sums: gl.tuple, slot: gl.tensor, phase: gl.tensor, ring: gl.tuple, steps: gl.tensor, origin: gl.tuple, e: Around,
    ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`sums` has a tensor for each part."""
    if P.a is None:
        return _decoded(sums[0], slot, phase, ring, steps, origin, e, ME, P, T)
    elif T.promote and T.depth == 2:
        return _in_pairs(sums[0], slot, phase, ring, steps, origin, e, ME, P, T)
    elif T.promote:
        return _promoted(sums, slot, phase, ring, steps, origin, e, ME, P, T)
    else:
        return _chained(sums, slot, phase, ring, steps, ME, T)
