"""The shared epilogue, fed from registers and drained by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from onepass.gemm.gpu import epilogue
from onepass.gemm.gpu.epilogue import Around
from onepass.gemm.gpu.hopper.ring import in_16_bits
from onepass.gemm.gpu.hopper.tiles import indices, sum_layout
from onepass.runtime.gpu.math import prefetch

_copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # renamed after Triton 3.6


@gluon.jit
def cut(sums: gl.tensor, WIDTH: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Cut a tile into pieces of WIDTH columns. No value leaves its register."""
    if sums.shape[1] == WIDTH:
        return (gl.convert_layout(sums, sum_layout(WIDTH, T.instruction), assert_trivial=True),)
    else:
        left, right = gl.split(gl.permute(gl.reshape(sums, (64, 2, sums.shape[1] // 2)), (0, 2, 1)))
        return cut(left, WIDTH, T) + cut(right, WIDTH, T)


@gluon.jit
def joined(pieces: gl.tuple, T: gl.constexpr) -> gl.tensor:
    """The inverse of `cut`."""
    if len(pieces) == 1:
        return pieces[0]
    else:
        WIDTH: gl.constexpr = len(pieces) * pieces[0].shape[1]
        both = gl.join(joined(pieces[: len(pieces) // 2], T), joined(pieces[len(pieces) // 2 :], T))
        whole = gl.reshape(gl.permute(both, (0, 2, 1)), (64, WIDTH))
        return gl.convert_layout(whole, sum_layout(WIDTH, T.instruction), assert_trivial=True)


@gluon.jit
def fetch_terms(
    x0: gl.tensor, y0: gl.tensor, e: Around, PARTS: gl.constexpr, P: gl.constexpr, T: gl.constexpr, EVEN: gl.constexpr
) -> gl.tuple:
    """Start loading what the epilogue needs, a whole tile's work ahead. A thread holds one column of each piece."""
    threads: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    COLS: gl.constexpr = 64 if T.swap else T.width * (1 if P.gated else PARTS)
    rows, cols = indices(x0, y0, T.piece, T)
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
            mine += (gl.convert_layout(terms[i].to(gl.float32), gl.SliceLayout(0, sum_layout(T.piece, T.instruction))),)
    return epilogue.linear(sums, a_scale, mine, e, T.swap)


@gluon.jit
def write_piece(
    sums: gl.tensor, up: gl.tensor, fetched: gl.tuple, x0: gl.tensor, left: gl.tensor, outputs: gl.tuple, e: Around,
    PIECE: gl.constexpr, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr, ALIGN: gl.constexpr,
    factors: gl.tuple = None,
) -> None:  # fmt: skip
    a_scale, terms = fetched
    rows, cols = indices(x0, left, T.piece, T)
    y = _linear(sums, a_scale, terms[PIECE * P.halves], e, T)
    if P.low_rank:
        low, wide = in_16_bits(factors[0], outputs[0].dtype), in_16_bits(factors[1], outputs[0].dtype)
        y = gl.convert_layout(y, sum_layout(T.piece, 16), assert_trivial=True)
        y = hopper.warpgroup_mma(low, wide.permute((1, 0)), y)
        y = gl.convert_layout(y, sum_layout(T.piece, T.instruction), assert_trivial=True)
    if P.gated:
        up = _linear(up, a_scale, terms[2 * PIECE + 1], e, T)
    y = epilogue.combine(y, up, rows, cols, e, P, ALIGN == 128, T.swap)
    send(y, (rows, cols), x0, left, outputs, e, ME, P, T, ALIGN)


@gluon.jit
def send(
    y: gl.tensor, where: gl.tuple, x0: gl.tensor, left: gl.tensor, outputs: gl.tuple, e: Around, ME: gl.constexpr,
    P: gl.constexpr, T: gl.constexpr, ALIGN: gl.constexpr,
) -> None:  # fmt: skip
    """Round a finished piece and store it."""
    out_tiles, out_smem, rows, cols = outputs[0], outputs[1], where[0], where[1]
    if P.out is not None:
        y = epilogue.codes(y, rows, cols, left, e, P, ALIGN == 128, True)
    if not T.staged:
        epilogue.store(y, rows, cols, e, ALIGN, T.swap)
    else:
        y, staged = y.to(out_tiles.dtype), out_smem.index(ME)
        tma.store_wait(0)
        (staged.permute((1, 0)) if T.swap else staged).store(y)
        hopper.fence_async_shared()
        _copy_out(out_tiles, [left, x0] if T.swap else [x0, left], staged)
