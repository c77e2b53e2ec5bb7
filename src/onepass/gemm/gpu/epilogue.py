"""From accumulators to stored results: the one epilogue that every GEMM kernel calls, in Triton or in Gluon.

A kernel loads the `Terms` when it suits, gives them to `apply`, and stores what that returns. A tile may run past the
result's edge: loads are clamped, so that they need no masks, and stores are masked. With SWAP it is transposed.
ALIGN is the largest power of two, up to a block, that divides N.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.activation.gpu_math import activate, activate_for_codes
from onepass.quant.gpu_math import BLOCK, encode_scaled, largest_magnitude, scale_for
from onepass.runtime.gpu.math import aligned, begin, max_nan, min_nan


class Epilogue(NamedTuple):
    """The run-time arguments. N is the width of the result. Rows from M on are never written."""

    M: tl.tensor
    gate_repeat: tl.tensor
    a_scale: tl.tensor
    w_scale: tl.tensor
    bias: tl.tensor
    gate: tl.tensor
    residual: tl.tensor
    out: tl.tensor
    out_scale: tl.tensor
    N: tl.tensor
    K: tl.tensor
    gate_stride: tl.tensor
    residual_stride: tl.tensor


# Triton compiles a kernel for the values in a record: whether each is 1, or a multiple of 16. So kernels take the
# arguments that change with the number of tokens apart, and make `Epilogue(M, gate_repeat, *fixed)`.
PER_CALL = ["M", "gate_repeat"]
FIXED = [name for name in Epilogue._fields if name not in PER_CALL]


class Place(NamedTuple):
    """Where a tile lies in the result: one-dimensional indices, and the first of `cols`."""

    rows: tl.tensor
    cols: tl.tensor
    left: tl.tensor


class ColumnTerms(NamedTuple):
    """A value for each column, or one for all."""

    scale: tl.tensor
    bias: tl.tensor


class Terms(NamedTuple):
    """What turns accumulators into `a @ w.T + bias`. `up` is for the second half of a gated pair."""

    row_scale: tl.tensor
    columns: ColumnTerms
    up: ColumnTerms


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
def _matrix(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, cols: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return base + _by_row(rows.to(tl.int64) * stride, SWAP) + _by_col(cols, SWAP)


@triton.jit
def block_scales(
    scale: tl.tensor, index: tl.tensor, block: tl.tensor, K: tl.tensor, GROUP_ROWS: tl.constexpr
) -> tl.tensor:
    """The scales of rows `index` of an operand, for the block of K numbered `block`, or for its last one."""
    blocks = (K + (BLOCK - 1)) // BLOCK
    return tl.load(scale + (index // GROUP_ROWS * blocks + tl.minimum(block, blocks - 1)))


@triton.jit
def group_scales(args: Epilogue, group: tl.tensor, PROBLEM: tl.constexpr) -> tl.tensor:
    """Where the scales of one group's weights start. No block of them is shared with another group."""
    blocks = (args.K + (BLOCK - 1)) // BLOCK if PROBLEM.w_cols else 1
    return args.w_scale + (group * (args.N * PROBLEM.halves // PROBLEM.w_rows * blocks) if PROBLEM.w_rows else 0)


@triton.jit
def step_scale(
    rows: tl.tensor, w_rows: tl.tensor, block: tl.tensor, args: Epilogue, PROBLEM: tl.constexpr, SWAP: tl.constexpr
) -> tl.tensor:
    """The product of the scales that change along K. Both sets of rows must be inside their operands."""
    scale = 1.0
    if PROBLEM.a_cols:
        scale = _by_row(block_scales(args.a_scale, rows, block, args.K, PROBLEM.a_rows), SWAP)
    if PROBLEM.w_cols:
        scale = scale * _by_col(block_scales(args.w_scale, w_rows, block, args.K, PROBLEM.w_rows), SWAP)
    return scale


@triton.jit
def row_scales(rows: tl.tensor, args: Epilogue, PROBLEM: tl.constexpr) -> tl.tensor:
    """The scales of `a`, unless they change along K."""
    if args.a_scale is None or PROBLEM.a_cols:
        return tl.cast(1.0, tl.float32)
    else:
        return tl.load(args.a_scale + tl.minimum(rows, args.M - 1) if PROBLEM.a_rows else args.a_scale)


@triton.jit
def column_terms(
    cols: tl.tensor, args: Epilogue, PROBLEM: tl.constexpr, ALIGN: tl.constexpr, UP: tl.constexpr = False
) -> ColumnTerms:
    """The scales of `w`, unless they change along K, and the bias."""
    w_rows = (cols if ALIGN == BLOCK else tl.minimum(cols, args.N - 1)) + (args.N if UP else 0)
    scale, bias = tl.cast(1.0, tl.float32), tl.cast(0.0, tl.float32)
    if PROBLEM.w_cols == 0 and args.w_scale is not None:
        scale = tl.load(args.w_scale + w_rows if PROBLEM.w_rows else args.w_scale)
    if args.bias is not None:
        bias = tl.load(args.bias + w_rows)
    return ColumnTerms(scale, bias)


@triton.jit
def terms_for(
    row_scale: tl.tensor, cols: tl.tensor, args: Epilogue, PROBLEM: tl.constexpr, ALIGN: tl.constexpr
) -> Terms:
    columns = column_terms(cols, args, PROBLEM, ALIGN)
    return Terms(row_scale, columns, column_terms(cols, args, PROBLEM, ALIGN, True) if PROBLEM.gated else columns)


@triton.jit
def _linear(
    acc: tl.tensor, row_scale: tl.tensor, columns: ColumnTerms, args: Epilogue, SWAP: tl.constexpr
) -> tl.tensor:
    """`acc * scales + bias` in float32, or the accumulator itself for an int32 result."""
    scale = _by_row(row_scale, SWAP) * _by_col(columns.scale, SWAP)
    if args.out.dtype.element_ty == tl.int32:
        return acc
    elif args.bias is None:
        return acc.to(tl.float32) * scale
    else:
        return tl.fma(acc.to(tl.float32), scale, _by_col(columns.bias.to(tl.float32), SWAP))


@triton.jit
def activated(y: tl.tensor, up: tl.tensor, PROBLEM: tl.constexpr) -> tl.tensor:
    if PROBLEM.clamp is not None:
        y = min_nan(y, PROBLEM.clamp.gate) * PROBLEM.clamp.alpha
        up = (min_nan(max_nan(up, -PROBLEM.clamp.up), PROBLEM.clamp.up) + PROBLEM.clamp.shift) * (
            1 / PROBLEM.clamp.alpha
        )
    if PROBLEM.activation == "relu2":
        y *= max_nan(y, 0.0)
    elif PROBLEM.out is None:
        y = activate(y, PROBLEM.activation)
    else:
        y = activate_for_codes(y, PROBLEM.activation)
    return y * up if PROBLEM.gated else y


@triton.jit
def apply(
    acc: tl.tensor,
    up: tl.tensor,
    terms: Terms,
    place: Place,
    args: Epilogue,
    PROBLEM: tl.constexpr,
    ALIGN: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """`residual + activation(linear(acc)) * linear(up) * gate`, of which any but `acc` may be absent."""
    y = _linear(acc, terms.row_scale, terms.columns, args, SWAP)
    if PROBLEM.gated:
        up = _linear(up, terms.row_scale, terms.up, args, SWAP)
    rows = tl.minimum(place.rows, args.M - 1)
    cols = place.cols if ALIGN == BLOCK else tl.minimum(place.cols, args.N - 1)
    y = activated(y, up, PROBLEM)
    if args.gate is not None:
        y *= tl.load(_matrix(args.gate, rows // args.gate_repeat, args.gate_stride, cols, SWAP)).to(tl.float32)
    if args.residual is not None:
        y += tl.load(_matrix(args.residual, rows, args.residual_stride, cols, SWAP)).to(tl.float32)
    return y


@triton.jit
def encoded(
    y: tl.tensor, place: Place, args: Epilogue, PROBLEM: tl.constexpr, ALIGN: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """`y` as the output holds it. For codes it must be one block wide and not transposed; their scales are stored."""
    if PROBLEM.out is None:
        return y
    else:
        y = y if ALIGN == BLOCK else tl.where((place.cols < args.N)[None, :], y, 0.0)
        scale, blocks = scale_for(largest_magnitude(y, 1), PROBLEM.out, False), (args.N + (BLOCK - 1)) // BLOCK
        tl.store(args.out_scale + place.rows.to(tl.int64) * blocks + place.left // BLOCK, scale, place.rows < args.M)
        return encode_scaled(y, scale[:, None], PROBLEM.out, NATIVE)


@triton.jit
def store(y: tl.tensor, place: Place, args: Epilogue, ALIGN: tl.constexpr, SWAP: tl.constexpr) -> None:
    N = aligned(args.N, ALIGN)
    inside = _by_row(place.rows < args.M, SWAP) & _by_col(place.cols < N, SWAP)
    tl.store(_matrix(args.out, place.rows, N, place.cols, SWAP), y, inside)


@triton.jit
def finish(
    acc: tl.tensor,
    up: tl.tensor,
    place: Place,
    args: Epilogue,
    PROBLEM: tl.constexpr,
    ALIGN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """All the steps at once, on a tile that is not transposed."""
    terms = terms_for(row_scales(place.rows, args, PROBLEM), place.cols, args, PROBLEM, ALIGN)
    y = apply(acc, up, terms, place, args, PROBLEM, ALIGN, False)
    store(encoded(y, place, args, PROBLEM, ALIGN, NATIVE), place, args, ALIGN, False)


@triton.jit
def store_partial(
    acc: tl.tensor,
    place: Place,
    split: tl.tensor,
    partials: tl.tensor,
    args: Epilogue,
    PROBLEM: tl.constexpr,
    ALIGN: tl.constexpr,
    SWAP: tl.constexpr,
) -> None:
    """Leave an accumulator for `gemm_finish`. Its columns are rows of `w`."""
    width = aligned(args.N, ALIGN) * PROBLEM.halves
    inside = _by_row(place.rows < args.M, SWAP) & _by_col(place.cols < width, SWAP)
    tl.store(_matrix(partials, split * args.M + place.rows, width, place.cols, SWAP), acc, inside)


@triton.jit(do_not_specialize=[*PER_CALL, "splits"])
def gemm_finish(
    partials: tl.tensor,
    fixed: tl.tuple,
    M: tl.tensor,
    gate_repeat: tl.tensor,
    splits: tl.tensor,
    PROBLEM: tl.constexpr,
    ALIGN: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The epilogue alone, on accumulators of shape (splits, M, rows of w) that a GEMM kernel left, added in order."""
    begin()
    args = Epilogue(M, gate_repeat, *fixed)
    across, N = tl.cdiv(args.N, BLOCK), aligned(args.N, ALIGN)
    left, width = tl.program_id(0) % across * BLOCK, N * PROBLEM.halves
    rows, cols = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS), left + tl.arange(0, BLOCK)
    at, inside = _matrix(partials, rows, width, cols, False), (rows < M)[:, None] & (cols < N)[None, :]
    acc, up = tl.zeros((ROWS, BLOCK), partials.dtype.element_ty), tl.zeros((ROWS, BLOCK), partials.dtype.element_ty)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):  # four loads in flight
            acc += tl.load(at + (first + i) * M * width, inside & (first + i < splits), 0)
            if PROBLEM.gated:
                up += tl.load(at + (first + i) * M * width + N, inside & (first + i < splits), 0)
    finish(acc, up, Place(rows, cols, left), args, PROBLEM, ALIGN, NATIVE)
