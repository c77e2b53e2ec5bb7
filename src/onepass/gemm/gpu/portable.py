"""The product kernels for any GPU: one on the matrix units, for FP8 and INT8 alike, and one for a few rows.

Operands come with 16-byte aligned rows, and K is a multiple of 16.
"""

import triton
import triton.language as tl

from onepass.gemm.gpu.epilogue import Around, block_scales, finish, step_scale, store_partial
from onepass.quant.gpu_math import decode
from onepass.runtime.gpu.math import begin


@triton.jit
def tile_at(index: tl.tensor, down: tl.tensor, across: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Walk GROUP rows of tiles together, so that the tiles in flight share their operands in the L2 cache."""
    first = index // (GROUP * across) * GROUP
    height, within = tl.minimum(down - first, GROUP), index % (GROUP * across)
    return first + within % height, within // height


@triton.jit
def _read(at: tl.tensor, k: tl.tensor, K: tl.tensor, EVEN_K: tl.constexpr) -> tl.tensor:
    return tl.load(at) if EVEN_K else tl.load(at, k < K, 0)


@triton.jit
def _multiplicand(codes: tl.tensor, FORMAT: tl.constexpr, a: tl.tensor, P: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """Codes in a type that the chip's matrix unit takes. Every 8-bit value is exact in both 16-bit types."""
    if FORMAT is None or P.integer:
        return codes
    elif P.a is None:
        return decode(codes, FORMAT, T.native_decode).to(a.dtype.element_ty)
    elif T.native_fp8:
        return codes.to(tl.float8e4nv if FORMAT.name == "e4m3" else tl.float8e5, bitcast=True)
    else:
        return decode(codes, FORMAT, T.native_decode)


@triton.jit
def _add_product(
    sums: tl.tensor, x: tl.tensor, y: tl.tensor, rows: tl.tensor, w_rows: tl.tensor, k: tl.tensor, e: Around,
    P: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if T.swap:
        x, y = y, x
    if P.blocked:
        return tl.fma(tl.dot(x, y.T).to(tl.float32), step_scale(rows, w_rows, k // 128, e, P, T.swap), sums)
    elif sums.dtype == tl.int64:
        return sums + tl.dot(x, y.T)
    elif T.promote:
        return tl.fma(tl.dot(x, y.T), 1.0, sums)  # Triton would fold a plain addition back into the product
    else:
        return tl.dot(x, y.T, sums, out_dtype=sums.dtype)


@triton.jit(do_not_specialize=["M", "gate_repeat"])
def gemm_portable(
    a: tl.tensor, w: tl.tensor, partials: tl.tensor, a_scale: tl.tensor, w_scale: tl.tensor, bias: tl.tensor,
    gate: tl.tensor, residual: tl.tensor, out: tl.tensor, out_scale: tl.tensor, M: tl.tensor, N: tl.tensor,
    K: tl.tensor, gate_repeat: tl.tensor, gate_stride: tl.tensor, residual_stride: tl.tensor, a_stride: tl.tensor,
    w_stride: tl.tensor, P: tl.constexpr, ALIGN: tl.constexpr, NATIVE: tl.constexpr, T: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:  # fmt: skip
    """With `partials`, it treats `w` as plain rows and leaves the sums there."""
    begin()
    e = Around(a_scale, w_scale, bias, gate, residual, out, out_scale, M, N, K, gate_repeat, gate_stride,
               residual_stride)  # fmt: skip
    PAIRED: tl.constexpr = P.gated and partials is None
    SUM: tl.constexpr = (tl.int64 if T.wide else tl.int32) if P.integer and not P.blocked else tl.float32
    width = N if partials is None else N * P.halves
    down, across = tile_at(tl.program_id(0), tl.cdiv(M, T.rows), tl.cdiv(width, T.cols), 8)
    top, left = down * T.rows, across * T.cols
    m, n = top + tl.arange(0, T.rows), left + tl.arange(0, T.cols)
    rows, w_rows = tl.minimum(m, M - 1), tl.minimum(n, width - 1)

    depth = tl.arange(0, T.depth)[None, :]
    a_at = a + rows.to(tl.int64)[:, None] * a_stride + depth
    w_at = w + w_rows.to(tl.int64)[:, None] * w_stride + depth
    sums = tl.zeros((T.cols, T.rows) if T.swap else (T.rows, T.cols), SUM)
    up = sums
    for k in range(0, K, T.depth):
        k = tl.multiple_of(k, 16)
        x = _multiplicand(_read(a_at + k, depth, K - k, EVEN_K), P.a, a, P, T)
        y = _multiplicand(_read(w_at + k, depth, K - k, EVEN_K), P.w, a, P, T)
        sums = _add_product(sums, x, y, rows, w_rows, k, e, P, T)
        if PAIRED:
            y = _multiplicand(_read(w_at + tl.cast(N, tl.int64) * w_stride + k, depth, K - k, EVEN_K), P.w, a, P, T)
            up = _add_product(up, x, y, rows, N + w_rows, k, e, P, T)
    if T.swap:
        sums, up = sums.T, up.T
    if partials is None:
        finish(sums, up, m, n, left, e, P, ALIGN, NATIVE)
    else:
        store_partial(sums, m, n, 0, partials, e, P, ALIGN, False)


@triton.jit(do_not_specialize=["M", "gate_repeat"])
def gemm_matvec(
    a: tl.tensor, w: tl.tensor, partials: tl.tensor, a_scale: tl.tensor, w_scale: tl.tensor, bias: tl.tensor,
    gate: tl.tensor, residual: tl.tensor, out: tl.tensor, out_scale: tl.tensor, M: tl.tensor, N: tl.tensor,
    K: tl.tensor, gate_repeat: tl.tensor, gate_stride: tl.tensor, residual_stride: tl.tensor, a_stride: tl.tensor,
    w_stride: tl.tensor, P: tl.constexpr, ALIGN: tl.constexpr, NATIVE: tl.constexpr, T: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:  # fmt: skip
    """For M <= T.rows, on the vector units. Each lane keeps its own sums, of 16 terms a step, until the end."""
    begin()
    e = Around(a_scale, w_scale, bias, gate, residual, out, out_scale, M, N, K, gate_repeat, gate_stride,
               residual_stride)  # fmt: skip
    TERM: tl.constexpr = tl.int32 if P.integer else tl.float32
    SUM: tl.constexpr = tl.float32 if P.blocked else tl.int64 if T.wide else TERM
    LANES: tl.constexpr = T.depth // 16
    width, left = N * P.halves, tl.program_id(0) * T.cols
    n = left + tl.arange(0, T.cols)
    w_rows, lanes = tl.minimum(n, width - 1)[:, None], tl.arange(0, LANES)[None, :]
    depth = tl.arange(0, T.depth)[None, :]
    sums = ()
    for _ in tl.static_range(T.rows):
        sums += (tl.zeros((T.cols, LANES), SUM),)
    for k in range(0, K, T.depth):
        y = _read(w + w_rows.to(tl.int64) * w_stride + k + depth, depth, K - k, EVEN_K)
        y, added = decode(y, P.w, T.native_decode).to(TERM), ()
        for i in tl.static_range(T.rows):
            row = tl.minimum(i, M - 1)
            x = _read(a + row.to(tl.int64) * a_stride + k + depth + 0 * w_rows, depth, K - k, EVEN_K)
            x = x if P.a is None else decode(x, P.a, T.native_decode)
            part = tl.sum(tl.reshape(x.to(TERM) * y, (T.cols, LANES, 16)), 2).to(SUM)
            if P.a_cols:
                part *= block_scales(a_scale, row, (k + 16 * lanes) // 128, K, P.a_rows)
            if P.w_cols:
                part *= block_scales(w_scale, w_rows, (k + 16 * lanes) // 128, K, P.w_rows)
            added += (sums[i] + part,)
        sums = added
    for i in tl.static_range(T.rows):
        total, row = tl.sum(sums[i], 1)[None, :], tl.full((1,), i, tl.int32)
        if partials is None:
            finish(total, None, row, n, left, e, P, ALIGN, NATIVE)
        else:
            store_partial(total, row, n, 0, partials, e, P, ALIGN, False)
