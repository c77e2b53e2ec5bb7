"""From sums to stored results: the one epilogue that every product kernel calls, in Triton or in Gluon.

A tile is described by its one-dimensional `rows` and `cols`; with SWAP it is transposed. They may run past the result's
edge: loads are clamped, so that they need no masks, and stores are masked.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.activation.gpu_math import activate, activate_for_codes
from onepass.quant.gpu_math import encode_scaled, largest_magnitude, scale_for
from onepass.runtime.gpu.math import aligned, begin


class Around(NamedTuple):
    """The run-time arguments of the epilogue. N is the width of the result."""

    a_scale: tl.tensor
    w_scale: tl.tensor
    bias: tl.tensor
    gate: tl.tensor
    residual: tl.tensor
    out: tl.tensor
    out_scale: tl.tensor
    M: tl.tensor
    N: tl.tensor
    K: tl.tensor
    gate_repeat: tl.tensor
    gate_stride: tl.tensor
    residual_stride: tl.tensor


@triton.jit
def _by_row(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """A value for each row, or one for all, made to broadcast against the tile."""
    if len(values.shape) == 0:
        return values
    else:
        return values[None, :] if SWAP else values[:, None]


@triton.jit
def _by_col(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return _by_row(values, not SWAP)


@triton.jit
def block_scales(
    scale: tl.tensor, index: tl.tensor, block: tl.tensor, K: tl.tensor, GROUP_ROWS: tl.constexpr
) -> tl.tensor:
    """The scales of rows `index` of an operand, for the 128 terms numbered `block`, or for its last ones."""
    blocks = (K + 127) // 128
    return tl.load(scale + (index // GROUP_ROWS * blocks + tl.minimum(block, blocks - 1)))


@triton.jit
def step_scale(
    rows: tl.tensor, w_rows: tl.tensor, block: tl.tensor, e: Around, P: tl.constexpr, SWAP: tl.constexpr
) -> tl.tensor:
    """The product of the scales that change along K. Both sets of rows must be inside their operands."""
    scale = 1.0
    if P.a_cols:
        scale = _by_row(block_scales(e.a_scale, rows, block, e.K, P.a_rows), SWAP)
    if P.w_cols:
        scale = scale * _by_col(block_scales(e.w_scale, w_rows, block, e.K, P.w_rows), SWAP)
    return scale


@triton.jit
def row_scales(rows: tl.tensor, e: Around, P: tl.constexpr) -> tl.tensor:
    """The scales of `a`, unless they change along K."""
    if e.a_scale is None or P.a_cols:
        return tl.cast(1.0, tl.float32)
    else:
        return tl.load(e.a_scale + tl.minimum(rows, e.M - 1) if P.a_rows else e.a_scale)


@triton.jit
def column_terms(cols: tl.tensor, UP: tl.constexpr, e: Around, P: tl.constexpr, EVEN: tl.constexpr) -> tl.tuple:
    """The scales of `w`, unless they change along K, and the bias. EVEN promises that no column is past N."""
    w_rows = (cols if EVEN else tl.minimum(cols, e.N - 1)) + (e.N if UP else 0)
    scale, bias = tl.cast(1.0, tl.float32), tl.cast(0.0, tl.float32)
    if P.w_cols == 0:
        scale = tl.load(e.w_scale + w_rows if P.w_rows else e.w_scale)
    if e.bias is not None:
        bias = tl.load(e.bias + w_rows)
    return scale, bias


@triton.jit
def linear(sums: tl.tensor, a_scale: tl.tensor, terms: tl.tuple, e: Around, SWAP: tl.constexpr) -> tl.tensor:
    """`sums * scales + bias` in float32, or the sums themselves for an int32 result."""
    scale = _by_row(a_scale, SWAP) * _by_col(terms[0], SWAP)
    if e.out.dtype.element_ty == tl.int32:
        return sums
    elif e.bias is None:
        return sums.to(tl.float32) * scale
    else:
        return tl.fma(sums.to(tl.float32), scale, _by_col(terms[1].to(tl.float32), SWAP))


@triton.jit
def _matrix(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, cols: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return base + _by_row(rows.to(tl.int64) * stride, SWAP) + _by_col(cols, SWAP)


@triton.jit
def combine(
    y: tl.tensor, up: tl.tensor, rows: tl.tensor, cols: tl.tensor, e: Around, P: tl.constexpr, EVEN: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`residual + activation(y) * up * gate`, of which any may be absent."""
    rows, cols = tl.minimum(rows, e.M - 1), cols if EVEN else tl.minimum(cols, e.N - 1)
    y = activate(y, P.activation) if P.out is None else activate_for_codes(y, P.activation)
    if P.gated:
        y *= up
    if e.gate is not None:
        y *= tl.load(_matrix(e.gate, rows // e.gate_repeat, e.gate_stride, cols, SWAP)).to(tl.float32)
    if e.residual is not None:
        y += tl.load(_matrix(e.residual, rows, e.residual_stride, cols, SWAP)).to(tl.float32)
    return y


@triton.jit
def codes(
    y: tl.tensor, rows: tl.tensor, cols: tl.tensor, left: tl.tensor, e: Around, P: tl.constexpr, EVEN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Quantise an upright tile of 128 columns from `left`, and store its scales."""
    y = y if EVEN else tl.where((cols < e.N)[None, :], y, 0.0)
    scale = scale_for(largest_magnitude(y, 1), P.out, False)
    tl.store(e.out_scale + rows.to(tl.int64) * ((e.N + 127) // 128) + left // 128, scale, rows < e.M)
    return encode_scaled(y, scale[:, None], P.out, NATIVE)


@triton.jit
def store(y: tl.tensor, rows: tl.tensor, cols: tl.tensor, e: Around, ALIGN: tl.constexpr, SWAP: tl.constexpr) -> None:
    N = aligned(e.N, ALIGN)
    tl.store(_matrix(e.out, rows, N, cols, SWAP), y, _by_row(rows < e.M, SWAP) & _by_col(cols < N, SWAP))


@triton.jit
def finish(
    sums: tl.tensor, up: tl.tensor, rows: tl.tensor, cols: tl.tensor, left: tl.tensor, e: Around, P: tl.constexpr,
    ALIGN: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    """The whole epilogue, on an upright tile. ALIGN is the largest power of two, up to 128, that divides N."""
    EVEN: tl.constexpr = ALIGN == 128
    a_scale = row_scales(rows, e, P)
    y = linear(sums, a_scale, column_terms(cols, False, e, P, EVEN), e, False)
    if P.gated:
        up = linear(up, a_scale, column_terms(cols, True, e, P, EVEN), e, False)
    y = combine(y, up, rows, cols, e, P, EVEN, False)
    if P.out is not None:
        y = codes(y, rows, cols, left, e, P, EVEN, NATIVE)
    store(y, rows, cols, e, ALIGN, False)


@triton.jit(do_not_specialize=["M", "gate_repeat", "splits"])
def gemm_finish(
    partials: tl.tensor, a_scale: tl.tensor, w_scale: tl.tensor, bias: tl.tensor, gate: tl.tensor, residual: tl.tensor,
    out: tl.tensor, out_scale: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor, gate_repeat: tl.tensor,
    gate_stride: tl.tensor, residual_stride: tl.tensor, splits: tl.tensor,
    P: tl.constexpr, ALIGN: tl.constexpr, NATIVE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The epilogue alone, on sums of shape (splits, M, rows of w) that a product kernel left, added in order."""
    begin()
    e = Around(a_scale, w_scale, bias, gate, residual, out, out_scale, M, N, K, gate_repeat, gate_stride,
               residual_stride)  # fmt: skip
    left, width = tl.program_id(0) % tl.cdiv(N, 128) * 128, aligned(N, ALIGN) * P.halves
    rows, cols = tl.program_id(0) // tl.cdiv(N, 128) * ROWS + tl.arange(0, ROWS), left + tl.arange(0, 128)
    at, mask = _matrix(partials, rows, width, cols, False), (rows < M)[:, None] & (cols < aligned(N, ALIGN))[None, :]
    sums, up = tl.zeros((ROWS, 128), partials.dtype.element_ty), tl.zeros((ROWS, 128), partials.dtype.element_ty)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):  # four loads in flight
            sums += tl.load(at + (first + i) * M * width, mask & (first + i < splits), 0)
            if P.gated:
                up += tl.load(at + (first + i) * M * width + aligned(N, ALIGN), mask & (first + i < splits), 0)
    finish(sums, up, rows, cols, left, e, P, ALIGN, NATIVE)


@triton.jit
def store_partial(
    sums: tl.tensor, rows: tl.tensor, w_rows: tl.tensor, split: tl.tensor, partials: tl.tensor, e: Around,
    P: tl.constexpr, ALIGN: tl.constexpr, SWAP: tl.constexpr,
) -> None:  # fmt: skip
    """Leave sums for `gemm_finish`."""
    width = aligned(e.N, ALIGN) * P.halves
    mask = _by_row(rows < e.M, SWAP) & _by_col(w_rows < width, SWAP)
    tl.store(_matrix(partials, split * e.M + rows, width, w_rows, SWAP), sums, mask)
