"""The GEMM kernels for any GPU: one on the tensor cores, for FP8 and INT8 alike, and one for a few rows.

Operands come with 16-byte aligned rows, and K is a multiple of 16.
"""

import triton
import triton.language as tl

from onepass.gemm.gpu.epilogue import (
    PER_CALL,
    Epilogue,
    Place,
    block_scales,
    finish,
    group_scales,
    step_scale,
    store_partial,
)
from onepass.gemm.gpu.scheduler import in_groups, one_tile_each, work_tile
from onepass.quant.gpu_math import BLOCK, as_fp8, decode
from onepass.quant.packed.gpu_math import Groups, read_values
from onepass.runtime.gpu.math import begin


@triton.jit
def _read(at: tl.tensor, k: tl.tensor, K: tl.tensor, EVEN_K: tl.constexpr) -> tl.tensor:
    return tl.load(at) if EVEN_K else tl.load(at, k < K, 0)


@triton.jit
def _multiplicand(
    codes: tl.tensor, FORMAT: tl.constexpr, a: tl.tensor, PROBLEM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Codes in a type that the chip's tensor cores take. Every 8-bit value is exact in both 16-bit types."""
    if FORMAT is None or PROBLEM.integer:
        return codes
    elif PROBLEM.a is None:
        return decode(codes, FORMAT, TILE.native_decode).to(a.dtype.element_ty)
    elif TILE.native_fp8:
        return as_fp8(codes, FORMAT)
    else:
        return decode(codes, FORMAT, TILE.native_decode)


@triton.jit
def _unpacked(
    w: tl.tensor,
    stride: tl.tensor,
    packing: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    PROBLEM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    return read_values(
        w, stride, Groups(*packing), rows, k, TILE.block_k, PROBLEM.w, PROBLEM.w_group, TILE.native_decode
    )


@triton.jit
def _accumulate(
    acc: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    w_rows: tl.tensor,
    k: tl.tensor,
    args: Epilogue,
    PROBLEM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if TILE.swap:
        x, y = y, x
    if PROBLEM.blocked:
        return tl.fma(
            tl.dot(x, y.T).to(tl.float32), step_scale(rows, w_rows, k // BLOCK, args, PROBLEM, TILE.swap), acc
        )
    elif acc.dtype == tl.int64:
        return acc + tl.dot(x, y.T)
    elif TILE.promote:
        return tl.fma(tl.dot(x, y.T), 1.0, acc)  # Triton would fold a plain addition back into the dot
    else:
        return tl.dot(x, y.T, acc, out_dtype=acc.dtype)


@triton.jit(do_not_specialize=PER_CALL)
def gemm_portable(
    a: tl.tensor,
    w: tl.tensor,
    partials: tl.tensor,
    row_tiles: tl.tensor,
    packing: tl.tuple,
    a_stride: tl.tensor,
    w_stride: tl.tensor,
    fixed: tl.tuple,
    M: tl.tensor,
    gate_repeat: tl.tensor,
    PROBLEM: tl.constexpr,
    ALIGN: tl.constexpr,
    NATIVE: tl.constexpr,
    TILE: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:
    """With `partials`, it treats `w` as plain rows and leaves the accumulator there."""
    begin()
    args = Epilogue(M, gate_repeat, *fixed)
    N, K = args.N, args.K
    PAIRED: tl.constexpr = PROBLEM.gated and partials is None
    ACC: tl.constexpr = (tl.int64 if TILE.wide else tl.int32) if PROBLEM.integer and not PROBLEM.blocked else tl.float32
    width = N if partials is None else N * PROBLEM.halves
    schedule, first = one_tile_each(M, width, TILE), 0
    if TILE.grouped:
        schedule = in_groups(schedule, row_tiles, TILE)
        if tl.program_id(0) >= schedule.items:
            return
    tile = work_tile(tl.program_id(0), schedule, 1, TILE)
    if TILE.grouped:
        first = tile.group * args.N * PROBLEM.halves
        w_scale = None if args.w_scale is None else group_scales(args, tile.group, PROBLEM)
        bias = None if args.bias is None else args.bias + first
        args = Epilogue(tile.end, args.gate_repeat, args.a_scale, w_scale, bias, *args[5:])
        if not PROBLEM.w_group:
            w += first.to(tl.int64) * w_stride
    place = Place(tile.x + tl.arange(0, TILE.rows), tile.y + tl.arange(0, TILE.cols), tile.y)
    rows, w_rows = tl.minimum(place.rows, args.M - 1), tl.minimum(place.cols, width - 1)

    ks = tl.arange(0, TILE.block_k)[None, :]
    a_at = a + rows.to(tl.int64)[:, None] * a_stride + ks
    w_at = w + w_rows.to(tl.int64)[:, None] * w_stride + ks
    acc = tl.zeros((TILE.cols, TILE.rows) if TILE.swap else (TILE.rows, TILE.cols), ACC)
    up = acc
    for k in range(0, K, TILE.block_k):
        k = tl.multiple_of(k, 16)
        x = _multiplicand(_read(a_at + k, ks, K - k, EVEN_K), PROBLEM.a, a, PROBLEM, TILE)
        if PROBLEM.w_group:
            y = _unpacked(w, w_stride, packing, first + w_rows, k, PROBLEM, TILE).to(x.dtype)
        else:
            y = _multiplicand(_read(w_at + k, ks, K - k, EVEN_K), PROBLEM.w, a, PROBLEM, TILE)
        acc = _accumulate(acc, x, y, rows, w_rows, k, args, PROBLEM, TILE)
        if PAIRED:
            if PROBLEM.w_group:
                y = _unpacked(w, w_stride, packing, first + N + w_rows, k, PROBLEM, TILE).to(x.dtype)
            else:
                codes = _read(w_at + tl.cast(N, tl.int64) * w_stride + k, ks, K - k, EVEN_K)
                y = _multiplicand(codes, PROBLEM.w, a, PROBLEM, TILE)
            up = _accumulate(up, x, y, rows, N + w_rows, k, args, PROBLEM, TILE)
    if TILE.swap:
        acc, up = acc.T, up.T
    if partials is None:
        finish(acc, up, place, args, PROBLEM, ALIGN, NATIVE)
    else:
        store_partial(acc, place, 0, partials, args, PROBLEM, ALIGN, False)


@triton.jit(do_not_specialize=PER_CALL)
def gemm_matvec(
    a: tl.tensor,
    w: tl.tensor,
    partials: tl.tensor,
    row_tiles: tl.tensor,
    packing: tl.tuple,
    a_stride: tl.tensor,
    w_stride: tl.tensor,
    fixed: tl.tuple,
    M: tl.tensor,
    gate_repeat: tl.tensor,
    PROBLEM: tl.constexpr,
    ALIGN: tl.constexpr,
    NATIVE: tl.constexpr,
    TILE: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:
    """For M <= TILE.rows, on the vector units. Each lane accumulates 16 elements of K a step, until the end."""
    begin()
    args = Epilogue(M, gate_repeat, *fixed)
    PRODUCT: tl.constexpr = tl.int32 if PROBLEM.integer else tl.float32
    ACC: tl.constexpr = tl.float32 if PROBLEM.blocked else tl.int64 if TILE.wide else PRODUCT
    LANES: tl.constexpr = TILE.block_k // 16
    K, width, left = args.K, args.N * PROBLEM.halves, tl.program_id(0) * TILE.cols
    cols = left + tl.arange(0, TILE.cols)
    w_rows, lanes = tl.minimum(cols, width - 1)[:, None], tl.arange(0, LANES)[None, :]
    ks = tl.arange(0, TILE.block_k)[None, :]
    accs = ()
    for _ in tl.static_range(TILE.rows):
        accs += (tl.zeros((TILE.cols, LANES), ACC),)
    for k in range(0, K, TILE.block_k):
        if PROBLEM.w_group:
            y = _unpacked(w, w_stride, packing, tl.minimum(cols, width - 1), k, PROBLEM, TILE).to(a.dtype.element_ty)
        else:
            y = decode(
                _read(w + w_rows.to(tl.int64) * w_stride + k + ks, ks, K - k, EVEN_K), PROBLEM.w, TILE.native_decode
            )
        y, added = y.to(PRODUCT), ()
        for i in tl.static_range(TILE.rows):
            row = tl.minimum(i, M - 1)
            x = _read(a + row.to(tl.int64) * a_stride + k + ks + 0 * w_rows, ks, K - k, EVEN_K)
            x = x if PROBLEM.a is None else decode(x, PROBLEM.a, TILE.native_decode)
            part = tl.sum(tl.reshape(x.to(PRODUCT) * y, (TILE.cols, LANES, 16)), 2).to(ACC)
            if PROBLEM.a_cols:
                part *= block_scales(args.a_scale, row, (k + 16 * lanes) // BLOCK, K, PROBLEM.a_rows)
            if PROBLEM.w_cols:
                part *= block_scales(args.w_scale, w_rows, (k + 16 * lanes) // BLOCK, K, PROBLEM.w_rows)
            added += (accs[i] + part,)
        accs = added
    for i in tl.static_range(TILE.rows):
        total, place = tl.sum(accs[i], 1)[None, :], Place(tl.full((1,), i, tl.int32), cols, left)
        if partials is None:
            finish(total, None, place, args, PROBLEM, ALIGN, NATIVE)
        else:
            store_partial(total, place, 0, partials, args, PROBLEM, ALIGN, False)
