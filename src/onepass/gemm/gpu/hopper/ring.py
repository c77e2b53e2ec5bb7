"""The ring of shared-memory stages, and the warp that fills it. A ring is (X stages, Y stages, full, empty)."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from onepass.gemm.gpu.hopper.tiles import Work, consumer_start, locate, work_for
from onepass.runtime.gpu.math import begin

_copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed after Triton 3.6
_RENAMED = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, T: gl.constexpr) -> gl.tuple:
    last = slot == T.stages - 1
    return gl.where(last, 0, slot + 1), phase ^ last.to(gl.int32)


@gluon.jit
def before(slot: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return gl.where(slot == 0, T.stages - 1, slot - 1)


@gluon.jit
def x_stage(ring: gl.tuple, slot: gl.tensor, BLOCK: gl.constexpr, CONSUMER: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    return ring[0].index((slot * T.depth + BLOCK) * T.consumers + CONSUMER)


@gluon.jit
def y_stage(ring: gl.tuple, slot: gl.tensor, BLOCK: gl.constexpr, PART: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    return ring[1].index((slot * T.depth + BLOCK) * T.parts + PART)


@gluon.jit
def in_16_bits(stage: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rows of 128 codes and rows of 64 such values lie alike."""
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    if _RENAMED:
        return stage.reinterpret(DTYPE, [stage.shape[0], 64], layout)
    else:
        return stage._reinterpret(DTYPE, [stage.shape[0], 64], layout)


@gluon.jit
def _load_tile(
    origin: gl.tuple, slot: gl.tensor, phase: gl.tensor, sources: gl.tuple, ring: gl.tuple, work: Work,
    PARTS: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    _, _, full, empty = ring
    steps, gap = work.steps, work.gap
    x0, y0, split = origin
    x, y = sources[0], sources[1]
    TERM_BYTES: gl.constexpr = 64 * T.consumers + PARTS * T.width * 32 // T.instruction
    for step in range(steps):
        mbarrier.wait(empty.index(slot), phase ^ 1)
        mbarrier.expect(full.index(slot), TERM_BYTES * T.terms * T.depth)
        for d in gl.static_range(T.depth):
            k = ((split * steps + step) * T.depth + d) * T.terms
            for c in gl.static_range(T.consumers):
                _copy_in(x, [consumer_start(x0, c, work), k], full.index(slot), x_stage(ring, slot, d, c, T))
            for p in gl.static_range(PARTS):
                _copy_in(y, [y0 + p * gap, k], full.index(slot), y_stage(ring, slot, d, p, T))
        slot, phase = advance(slot, phase, T)
    if len(sources) == 4:  # one more stage, of the two factors of a low-rank term
        mbarrier.wait(empty.index(slot), phase ^ 1)
        mbarrier.expect(full.index(slot), (64 * T.consumers + PARTS * T.width) * 128)
        for c in gl.static_range(T.consumers):
            target = in_16_bits(x_stage(ring, slot, 0, c, T), sources[2].dtype)
            _copy_in(sources[2], [consumer_start(x0, c, work), 0], full.index(slot), target)
        for p in gl.static_range(PARTS):
            _copy_in(
                sources[3],
                [y0 + p * gap, 0],
                full.index(slot),
                in_16_bits(y_stage(ring, slot, 0, p, T), sources[3].dtype),
            )
        slot, phase = advance(slot, phase, T)
    return slot, phase


@gluon.jit
def produce(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, T: gl.constexpr, ALIGN: gl.constexpr) -> None:
    work = work_for(sizes, ALIGN, T)
    item, slot, phase = gl.program_id(0), 0, 0
    while item < work.whole:
        origin = locate(item, work, T.parts, T)
        begin()
        slot, phase = _load_tile(origin, slot, phase, sources, ring, work, T.parts, T)
        item += gl.num_programs(0)
    if T.spans == 2:
        if item < work.items:
            begin()
            _load_tile(locate(item, work, 1, T), slot, phase, sources, ring, work, 1, T)
