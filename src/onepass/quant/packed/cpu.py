"""The packed formats' Numba backend. An item of work is a row."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.quant.arguments import QuantizeResults
from onepass.quant.constants import LEAST_SCALE, NAN_CODE
from onepass.quant.cpu_math import decode, encode_row, encode_run, largest_magnitude, rotate
from onepass.quant.formats import E4M3, Encoding, format_or_none
from onepass.quant.packed.arguments import MIDDLE, PackArgs, Packed, PackResults, UnpackArgs, least_scale
from onepass.quant.packed.cpu_math import (
    E2M1,
    E4M3_MANTISSA,
    INTEGERS,
    Rows,
    power_of_two,
    read_scales,
    read_values,
    rows_of,
)
from onepass.runtime import layout
from onepass.runtime.cpu.compile import address, kernel
from onepass.runtime.cpu.math import bits_of, f32, float_of, i32, inline, outline, round_to_small_float, row, widen_run
from onepass.runtime.cpu.rows import KINDS, fetch, put, release, row_at, workspace
from onepass.runtime.cpu.threads import spread

_FLOAT64, _CODES = KINDS[torch.float64], -1


class _Addresses(NamedTuple):
    """0 for a tensor that is absent."""

    codes: int
    scale: int
    zero_point: int
    global_scale: int
    values: int
    row_scale: int = 0


class _Choices(NamedTuple):
    kind: int  # of the input
    least: float  # scale
    round_up: bool
    e4m3: Encoding


@inline
def _nibble(x: Any, zero: Any) -> Any:
    """The nearest integer to `x`, ties to even, plus `zero`, within 0 to 15. NaN gives 0."""
    nearest = i32(bits_of(min(max(x, f32(-32)), f32(32)) + f32(12582912)) - 0x4B400000)
    return np.uint8(min(max(i32(nearest + zero), i32(0)), i32(15)) if x == x else 0)


@outline
def _pack_integers(x: Any, codes: Any, one: Any, at: _Addresses, of: Rows, group: int, least: float) -> None:
    """`one` is a working row of one value."""
    amax, above, below = float_of(i32(largest_magnitude(x))), i32(0), i32(0)
    for i in range(len(x)):  # positive floats sort like their bits
        above, below = max(above, bits_of(x[i])), max(below, bits_of(-x[i]))
    step = (float_of(i32(above)) + float_of(i32(below))) / f32(15) if at.zero_point else amax / f32(7.5)
    one[0] = max(step, f32(least))
    put(one, at.scale, of.scale_kind, group)
    fetch(one, at.scale, of.scale_kind, group, -0.0)
    if not (amax < np.inf and one[0] < np.inf):
        one[0] = np.nan
        put(one, at.scale, of.scale_kind, group)
    scale, zero = one[0], i32(MIDDLE)
    if at.zero_point:
        zero = i32(_nibble(float_of(i32(below)) / scale, i32(0)))
        row_at(at.zero_point, np.uint8(0), group, 1)[0] = zero
    for i in range(len(x)):
        codes[i] = _nibble(x[i] / scale, zero)


@outline
def _pack_floats(x: Any, codes: Any, at: _Addresses, of: Rows, n: int, group: int, choices: _Choices) -> None:
    bits, largest = largest_magnitude(x), f32(6 if of.code_kind == E2M1 else 448)
    amax, stored = float_of(i32(bits)), row_at(at.scale, np.uint8(0), group, 1)
    if at.global_scale:
        outer = row_at(at.global_scale, f32(0), n, 1)[0]
        wanted = amax / largest / outer
        stored[0] = round_to_small_float(min(wanted, f32(448)), 3, 7) if wanted == wanted else NAN_CODE
        divisor = decode(stored[0], E4M3_MANTISSA) * outer
    else:
        exponent = max((bits >> 23) - (2 if of.code_kind == E2M1 else 8), 0)
        exponent += choices.round_up and amax > power_of_two(exponent) * largest
        stored[0] = exponent if amax < np.inf else 255
        divisor = power_of_two(stored[0])
    if of.code_kind != E2M1:
        encode_run(x, divisor, codes, choices.e4m3)
        return
    for i in range(len(x)):
        value = x[i] / divisor
        code = round_to_small_float(min(abs(value), largest), 1, 1) | bits_of(value) >> 28 & 8
        codes[i] = code if value == value and divisor != 0 else 0


@kernel
def quant_pack(begin: int, end: int, at: _Addresses, of: Rows, choices: _Choices) -> None:
    memory, (values, spare) = workspace(f32(0), of.K, (True, True))
    code_memory, (made,) = workspace(np.uint8(0), of.K, (True,))
    for n in range(begin, end):
        if choices.kind == _FLOAT64:
            widen_run(row_at(at.values, 0.0, n * of.K, of.K), values)
        else:
            fetch(values, at.values, choices.kind, n * of.K, -0.0)
        for g in range(of.groups):
            width, group = min(of.group, of.K - g * of.group), n * of.groups + g
            x, codes = row(values, g, of.group, width), row(made, g, of.group, width)
            if of.code_kind == INTEGERS:
                _pack_integers(x, codes, row(spare, 0, 0, 1), at, of, group, choices.least)
            else:
                _pack_floats(x, codes, at, of, n, group, choices)
        stored = row_at(at.codes, np.uint8(0), n * of.row_bytes, of.row_bytes)
        for i in range(len(stored)):
            stored[i] = made[i] if of.row_bytes == of.K else made[2 * i] | made[2 * i + 1] << 4
    release(code_memory)
    release(memory)


@kernel
def quant_unpack(begin: int, end: int, at: _Addresses, of: Rows, kind: int, rotation: int, encoding: Encoding) -> None:
    memory, (values, spare) = workspace(f32(0), of.K, (True, True))
    scales = row(spare, 0, 0, of.groups)
    for n in range(begin, end):
        read_scales(scales, at.scale, of, n * of.groups)
        read_values(values, scales, at.codes, at.zero_point, of, n)
        outer = row_at(at.global_scale, f32(0), n, 1)[0] if at.global_scale else f32(1)
        if kind == _FLOAT64:
            wide = row_at(at.values, 0.0, n * of.K, of.K)
            for i in range(of.K):
                wide[i] = np.float64(values[i]) * outer
            continue
        for i in range(of.K if at.global_scale else 0):
            values[i] *= outer
        if kind == _CODES:
            rotate(values, values, rotation)
            encode_row(values, at.values + n * of.K, at.row_scale + 4 * n, encoding)
        else:
            put(values, at.values, kind, n * of.K)
    release(memory)


def pack(args: PackArgs, results: PackResults) -> None:
    if args.input.numel():
        input, global_scale, K = layout.packed(args.input), layout.packed(args.global_scale), args.input.shape[-1]
        at = _Addresses(*map(address, (*results, global_scale, input)))
        choices = _Choices(KINDS[input.dtype], least_scale(args.scale_dtype), args.round_up, E4M3.encoding)
        spread(
            quant_pack, input.numel() // K, 8 * K, at, rows_of(args.format, args.scale_dtype, K, args.group), choices
        )


def unpack_into(packed: Packed, out: Tensor, row_scale: Tensor | None = None, rotation: int = 1) -> None:
    if out.numel():
        K, codes, dense = out.shape[-1], format_or_none(out.dtype), [layout.packed(each) for each in packed]
        at, of = (
            _Addresses(*map(address, (*dense, out, row_scale))),
            rows_of(packed.format, packed.scale.dtype, K, packed.group),
        )
        spread(
            quant_unpack,
            out.numel() // K,
            2 * K,
            at,
            of,
            KINDS.get(out.dtype, _CODES),
            rotation,
            (codes or E4M3).encoding,
        )


def unpack(args: UnpackArgs, out: Tensor) -> None:
    unpack_into(args.packed, out)


def recode(args: UnpackArgs, results: QuantizeResults) -> None:
    results.scale.fill_(LEAST_SCALE)  # which rows of no values keep
    unpack_into(args.packed, results.codes, results.scale, args.rotation)
