"""The GEMM of packed weights. Their values are exact in float32, in which it multiplies.

A few rows take one kernel, which reads each weight once. More take PyTorch's GEMM, on panels of decoded weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.gemm import groups
from onepass.gemm.arguments import GemmArgs, GemmResults, PackedArgs
from onepass.gemm.cpu import native
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.nibbles import CHUNK, Row
from onepass.gemm.cpu.problem import Addresses, Block, Epilogue, epilogue_of
from onepass.gemm.operands import in_rows, strides_in_place
from onepass.quant.constants import BLOCK, ROW, TENSOR
from onepass.quant.packed.arguments import MIDDLE, Packed
from onepass.quant.packed.cpu import unpack_into
from onepass.quant.packed.cpu_math import E4M3_CODES, INTEGERS, Rows, read_scales, read_values, rows_of
from onepass.runtime import control, layout
from onepass.runtime.cpu.compile import address, kernel
from onepass.runtime.cpu.lanes import LANES
from onepass.runtime.cpu.math import add_any_order, copy, f32, inline, outline, round_up, row
from onepass.runtime.cpu.rows import KINDS, address_of, fetch, release, row_at, workspace
from onepass.runtime.cpu.threads import spread, spreading
from onepass.runtime.layout import cdiv

MOST_ROWS = 12
_BYTES = CHUNK // 2
_PANEL_ROWS, _PANEL_COLS = 1024, 512


class _Addresses(NamedTuple):
    """As the operator has its tensors and results; 0 for one that is absent."""

    a: int
    w: int
    scale: int
    zero_point: int
    global_scale: int
    bias: int
    gate: int
    residual: int
    offsets: int
    out: int
    out_scale: int


@outline
def _prepare(target: Any, sums: Any, values: Any, of: Rows) -> None:
    """A row of `a` as `row_product` takes it, and the sum of each of its groups, for the zero points."""
    for g in range(of.groups):
        run, added = row(values, g, of.group, min(of.group, of.K - g * of.group)), f32(0)
        for k in range(len(run)):
            added = add_any_order(added, run[k])
        sums[g] = added
    for start in range(0, len(target), CHUNK):
        for i in range(8):
            in_place = of.code_kind == INTEGERS and i < 7 and not native.NIBBLES_BY_TABLE
            factor = f32(1 / (1 << 4 * i)) if in_place else f32(1)
            for lane in range(LANES):
                target[start + i * LANES + lane] = values[start + 8 * lane + i] * factor


@inline
def _nibbles_dot(values: Any, codes_at: int, last: Any, scales: Any, of: Rows) -> Any:
    """`last` is a copy of the row's last bytes, if they do not fill a chunk."""
    whole, groups, integer = of.K // CHUNK, CHUNK // of.group, np.intp(of.code_kind == INTEGERS)
    inputs_at, scales_at = address_of(values), address_of(scales)
    result = native.row_product(Row(codes_at, inputs_at, scales_at, whole, groups, integer))
    if of.K % CHUNK:
        inputs_at, scales_at = inputs_at + 4 * CHUNK * whole, scales_at + 4 * groups * whole
        result += native.row_product(Row(address_of(last), inputs_at, scales_at, 1, groups, integer))
    return result


@inline
def _dot(first: Any, second: Any) -> Any:
    added = f32(0)
    for i in range(len(first)):
        added = add_any_order(added, first[i] * second[i])
    return added


@kernel
def gemm_packed(
    begin: int, end: int, addresses: Any, M: int, kind: int, of: Rows, epilogue: Epilogue, cols: int
) -> None:
    """An item is `cols` columns."""
    given, N, width = _Addresses(*addresses), epilogue.N, (of.K + CHUNK - 1) // CHUNK * CHUNK
    at = Addresses(0, 0, 0, 0, given.bias, given.gate, given.residual, given.out, given.out_scale)
    input_memory, (inputs,) = workspace(f32(0), M * (width + of.groups), (True,))
    row_memory, (values, spare, offsets) = workspace(f32(0), width, (True, True, True))
    byte_memory, (last,) = workspace(np.uint8(0), CHUNK, (True,))
    run_memory, (gates, ups, working) = workspace(f32(0), M * cols, (True, True, True))
    scales, sums = row(spare, 0, 0, of.groups), row(inputs, M, width, M * of.groups)
    for m in range(M):
        if of.code_kind == E4M3_CODES:
            fetch(row(inputs, m, width, of.K), given.a, kind, m * epilogue.strides.a, -0.0)
        else:
            fetch(row(values, 0, 0, of.K), given.a, kind, m * epilogue.strides.a, -0.0)
            _prepare(row(inputs, m, width, width), row(sums, m, of.groups, of.groups), values, of)
    for left in range(begin * cols, min(end * cols, N), cols):
        count = min(cols, N - left)
        for j in range(epilogue.halves * count):
            half, i = j // count, j % count
            n, tail = half * N + left + i, of.K % CHUNK // 2
            codes_at, outer = (
                given.w + n * of.row_bytes,
                row_at(given.global_scale, f32(0), n, 1)[0] if given.global_scale else f32(1),
            )
            read_scales(scales, given.scale, of, n)
            if of.code_kind == E4M3_CODES:
                read_values(values, scales, given.w, 0, of, n)
            else:
                for b in range(tail):
                    last[b] = row_at(codes_at, np.uint8(0), of.row_bytes - tail, tail)[b]
            if given.zero_point:
                zero_points = row_at(given.zero_point, np.uint8(0), n * of.groups, of.groups)
                for g in range(of.groups):
                    offsets[g] = scales[g] * f32(zero_points[g])
            for m in range(M):
                x, own_sums = row(inputs, m, width, of.K), row(sums, m, of.groups, of.groups)
                result = _dot(x, values) if of.code_kind == E4M3_CODES else _nibbles_dot(x, codes_at, last, scales, of)
                if of.code_kind == INTEGERS:
                    result -= _dot(own_sums, offsets) if given.zero_point else f32(MIDDLE) * _dot(own_sums, scales)
                (ups if half else gates)[m * round_up(count, LANES) + i] = result * outer
        finish(gates, ups, Block(0, left, M, count), at, epilogue, working)
    release(run_memory)
    release(byte_memory)
    release(row_memory)
    release(input_memory)


@kernel
def gemm_finish(begin: int, end: int, sums: Any, at: Addresses, epilogue: Epilogue, top: int, left: int) -> None:
    """`sums` is (1, rows, columns) of one panel, or (2, ...) for the gate and up halves."""
    width = sums.shape[2]
    memory, (gates, ups, working) = workspace(f32(0), width, (True, True, True))
    for i in range(begin, end):
        for half in range(epilogue.halves):
            copy(sums[half, i], ups if half else gates)
        finish(gates, ups, Block(top + i, left, 1, width), at, epilogue, working)
    release(memory)


def _epilogue_args(args: PackedArgs) -> GemmArgs:
    tensors = args.a, None, args.w, args.w_scale, args.bias, args.gate, args.residual
    return GemmArgs(*tensors, TENSOR, ROW, args.activation, args.dtype, False)


def _by_panels(args: PackedArgs, results: GemmResults, epilogue: Epilogue) -> None:
    (N, halves), K = (epilogue.N, epilogue.halves), args.a.shape[-1]
    a = args.a.detach().reshape(results.out.numel() // N, K)
    at = Addresses(0, 0, 0, 0, *map(address, (args.bias, args.gate, args.residual, *results)))
    control.note_kernel("torch.mm", "PyTorch's float32 GEMM multiplies the decoded panels", {"K": K})
    for top in range(0, len(a), _PANEL_ROWS):
        x = a[top : top + _PANEL_ROWS].float()
        for left in range(0, N, _PANEL_COLS):
            cols = min(_PANEL_COLS, N - left)
            panel, accumulators = x.new_empty((cols, K)), np.empty((halves, len(x), cols), np.float32)
            for half in range(halves):
                rows = slice(half * N + left, half * N + left + cols)
                unpack_into(Packed._make(each if each is None else each[rows] for each in args.packed), panel)
                torch.mm(x, panel.T, out=torch.from_numpy(accumulators[half]))
            spread(gemm_finish, len(x), 4 * cols, accumulators, at, epilogue, top, left)


def _in_place(args: PackedArgs, results: GemmResults) -> Callable[..., object] | None:
    gemm, options = _epilogue_args(args), (args.activation, args.dtype)
    strides = strides_in_place(gemm, results.out)
    if strides is None or not all(each is None or each.is_contiguous() for each in args.packed):
        return None
    M, K, epilogue = results.out.shape[:-1].numel(), args.a.shape[-1], epilogue_of(gemm, results.out, strides)
    if M > MOST_ROWS:
        return lambda *given: _by_panels(PackedArgs._make([*given[:-2], *options]), GemmResults(*given[-2:]), epilogue)
    cols, of = (
        64 if results.out_scale is None else BLOCK,
        rows_of(args.packed.format, args.w_scale.dtype, K, args.packed.group),
    )
    work, fixed = cols * epilogue.halves * M * (K // 4 + 16), (M, KINDS[args.a.dtype], of, epilogue, cols)
    return spreading(gemm_packed, cdiv(epilogue.N, cols), work, (*args.tensors, *results), fixed)


def _run_any_layout(args: PackedArgs, results: GemmResults) -> None:
    if (fill := _in_place(args, results)) is None:
        gemm, _ = in_rows(_epilogue_args(args), results.out)
        weights = map(layout.packed, args.packed)
        args = PackedArgs._make(
            [gemm.a, *weights, gemm.bias, gemm.gate, gemm.residual, None, args.activation, args.dtype]
        )
        fill = _in_place(args, results)
    assert fill is not None
    fill(*args.tensors, *results)


def packed_linear(args: PackedArgs, results: GemmResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    options = args.activation, args.dtype

    def any_layout(*tensors: Tensor) -> None:
        *operands, out, out_scale = tensors
        groups.each_packed(_run_any_layout, PackedArgs._make([*operands, *options]), GemmResults(out, out_scale))

    return (_in_place(args, results) if args.offsets is None else None) or any_layout
