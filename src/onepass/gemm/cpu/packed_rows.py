"""The GEMM of a few rows and packed weights, in one kernel that reads each weight once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onepass.gemm.arguments import GemmResults, PackedArgs
from onepass.gemm.cpu import native
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.nibbles import ARITHMETIC, BYTES, CHUNK, TABLE, Inputs, Row
from onepass.gemm.cpu.operand import decode_run, dot
from onepass.gemm.cpu.pairing import LEAST_PAIRED
from onepass.gemm.cpu.problem import Addresses, Block, Epilogue, PackedAddresses
from onepass.quant.constants import BLOCK
from onepass.quant.formats import Format
from onepass.quant.packed.arguments import MIDDLE
from onepass.quant.packed.cpu_math import E4M3_CODES, E4M3_MANTISSA, INTEGERS, Rows, read_scales, rows_of
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.emit import AHEAD
from onepass.runtime.cpu.lanes import LANES, fused, peek, prefetch, splat, total
from onepass.runtime.cpu.math import (
    add_any_order,
    bits_of,
    f32,
    i32,
    inline,
    keep_loops_short,
    outline,
    round_up,
    row,
    widen_run,
)
from onepass.runtime.cpu.rows import KINDS, address_of, fetch, release, row_at, workspace
from onepass.runtime.cpu.threads import spreading
from onepass.runtime.layout import cdiv

_PAIR = np.uint16(0) if native.HAS_PAIRS else f32(0)


class _Inputs(NamedTuple):
    """Working arrays with a row for each row of `a`."""

    values: Any  # in whole chunks
    sums: Any  # of each group, for the zero points
    paired: Any  # whether the values are kept as bfloat16


@inline
def _can_pair(values: Any) -> bool:
    lost = i32(0)
    for k in range(len(values)):
        lost |= bits_of(values[k]) & (0x7FFFFFFF if abs(values[k]) < f32(LEAST_PAIRED) else 0xFFFF)
    return lost == 0


@outline
def _prepare(inputs: _Inputs, m: int, values: Any, of: Rows) -> None:
    """Row `m`, from its `values`, as `row_product` takes it."""
    for g in range(of.groups if of.code_kind == INTEGERS else 0):
        run, added = row(values, g, of.group, of.group), f32(0)
        for k in range(len(run)):
            added = add_any_order(added, run[k])
        inputs.sums[m * of.groups + g] = added
    target, integer = address_of(inputs.values) + 4 * m * len(values), np.intp(of.code_kind == INTEGERS)
    inputs.paired[m] = native.HAS_PAIRS and _can_pair(values)
    given = Inputs(address_of(values), target, len(values) // CHUNK, CHUNK // of.group, integer)
    if native.HAS_PAIRS and inputs.paired[m]:
        native.arrange(_PAIR, given)
    else:
        native.arrange(f32(0), given)


@inline
def _product(paired: bool, of: Row) -> Any:
    return native.row_product(_PAIR, of) if native.HAS_PAIRS and paired else native.row_product(f32(0), of)


@outline
def _multiply_nibbles(results: Any, inputs: _Inputs, codes: int, scales: Any, spare: Any, of: Rows, count: int) -> None:
    """Add the products with `count` rows of codes. A last chunk that is not whole is copied to `spare`, and padded."""
    keep_loops_short()
    whole, groups, integer = of.K // CHUNK, CHUNK // of.group, np.intp(of.code_kind == INTEGERS)
    last_codes, last_scales = row_at(address_of(spare), np.uint8(0), 0, of.K % CHUNK // 2), row(spare, 1, LANES, 0)
    for i in range(count):
        start, own = codes + i * of.row_bytes, row(scales, i, of.groups, of.groups)
        for last in range(2 if len(last_codes) else 1):
            if last:
                widen_run(row_at(start, np.uint8(0), whole * CHUNK // 2, len(last_codes)), last_codes)
                for g in range(whole * groups, of.groups):
                    last_scales[g - whole * groups] = own[g]
                start, own = address_of(last_codes), last_scales
            for m in range(len(inputs.paired)):
                before = last * whole * CHUNK * (2 if inputs.paired[m] else 4)
                values = address_of(inputs.values) + 4 * m * round_up(of.K, CHUNK) + before
                taken = Row(start, values, address_of(own), 1 if last else whole, groups, integer)
                results[m * round_up(count, LANES) + i] += _product(inputs.paired[m], taken)


@outline
def _multiply_bytes(results: Any, inputs: _Inputs, codes: int, scales: Any, spare: Any, of: Rows, count: int) -> None:
    """The same for MXFP8, whose group is two vectors. `spare` is a working row, with zeros past K."""
    width = round_up(of.K, CHUNK)
    for i in range(count):
        own = row_at(codes, np.uint8(0), i * of.K, of.K)
        decode_run(own, spare, E4M3_MANTISSA)
        for m in range(len(inputs.paired)):
            values, sums = row(inputs.values, m, width, width), splat(f32(0))
            for g in range(of.groups):
                k = 2 * LANES * g
                prefetch(own, k + AHEAD)
                group = fused(peek(spare, k), peek(values, k), peek(spare, k + LANES) * peek(values, k + LANES))
                sums = fused(group, scales[i * of.groups + g], sums)
            results[m * round_up(count, LANES) + i] = total(sums)


@outline
def _subtract_zero_points(results: Any, inputs: _Inputs, zero_points: int, scales: Any, of: Rows, count: int) -> None:
    """Those of `count` rows, whose `scales` are overwritten."""
    stored = row_at(zero_points, np.uint8(0), 0, len(scales))
    for g in range(len(scales)):
        scales[g] *= f32(stored[g]) if zero_points else f32(MIDDLE)
    for m in range(len(inputs.paired)):
        sums = row(inputs.sums, m, of.groups, of.groups)
        for i in range(count):
            results[m * round_up(count, LANES) + i] -= dot(sums, row(scales, i, of.groups, of.groups), 0)


@kernel
def gemm_packed(
    begin: int, end: int, addresses: Any, M: int, kind: int, of: Rows, epilogue: Epilogue, cols: int
) -> None:
    """An item is `cols` columns."""
    given, N, width = PackedAddresses(*addresses), epilogue.N, round_up(of.K, CHUNK)
    at = Addresses(0, 0, 0, 0, given.bias, given.gate, given.residual, given.out, given.out_scale)
    input_memory, (arranged,) = workspace(f32(0), M * (width + of.groups + 1), (True,))
    row_memory, (values,) = workspace(f32(0), width, (True,))
    scale_memory, (item_scales,) = workspace(f32(0), cols * of.groups, (True,))
    run_memory, (gates, ups, working, spare) = workspace(f32(0), M * cols, (True, True, True, True))
    paired = row_at(address_of(arranged) + 4 * M * (width + of.groups), np.uint8(0), 0, M)
    inputs = _Inputs(arranged, row(arranged, M, width, M * of.groups), paired)
    for m in range(M):
        target = row(arranged, m, width, of.K) if of.code_kind == E4M3_CODES else row(values, 0, 0, of.K)
        fetch(target, given.a, kind, m * epilogue.strides.a, -0.0)
        if of.code_kind != E4M3_CODES:
            _prepare(inputs, m, values, of)
    for left in range(begin * cols, min(end * cols, N), cols):
        count = min(cols, N - left)
        stride, scales = round_up(count, LANES), row(item_scales, 0, 0, count * of.groups)
        for half in range(epilogue.halves):
            first, results = half * N + left, ups if half else gates
            read_scales(scales, given.scale, of, first * of.groups)
            for i in range(M * stride):
                results[i] = 0
            if of.code_kind == E4M3_CODES:
                _multiply_bytes(results, inputs, given.w + first * of.row_bytes, scales, values, of, count)
            else:
                _multiply_nibbles(results, inputs, given.w + first * of.row_bytes, scales, spare, of, count)
            if of.code_kind == INTEGERS:
                zero_points = given.zero_point + first * of.groups if given.zero_point else 0
                _subtract_zero_points(results, inputs, zero_points, scales, of, count)
            for m in range(M if given.global_scale else 0):
                for i in range(count):
                    results[m * stride + i] *= row_at(given.global_scale, f32(0), first, count)[i]
        finish(gates, ups, Block(0, left, M, count), at, epilogue, working)
    for memory in run_memory, scale_memory, row_memory, input_memory:
        release(memory)


def most_rows(format: Format) -> int:
    """Beyond these, `packed_tiles` is faster. The more that decoding takes, the sooner."""
    return 4 if format.bits == 8 else 8 if format.integer else {ARITHMETIC: 3, BYTES: 6, TABLE: 8}[native.WAY]


def bind(args: PackedArgs, results: GemmResults, epilogue: Epilogue) -> Callable[..., None]:
    M, K, cols = results.out.shape[:-1].numel(), args.a.shape[-1], 64 if results.out_scale is None else BLOCK
    of = rows_of(args.packed.format, args.w_scale.dtype, K, args.packed.group)
    work, fixed = cols * epilogue.halves * M * (K // 4 + 16), (M, KINDS[args.a.dtype], of, epilogue, cols)
    return spreading(gemm_packed, cdiv(epilogue.N, cols), work, (*args.tensors, *results), fixed)
