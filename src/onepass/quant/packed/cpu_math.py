"""Decoding the packed formats as Numba functions. The format is a run-time value, so one kernel serves them all."""

from typing import Any, NamedTuple

import numpy as np
import torch

from onepass.quant.cpu_math import decode
from onepass.quant.formats import E4M3, E8M0, Format
from onepass.quant.packed.arguments import MIDDLE
from onepass.runtime.cpu.lanes import LANES, peek, poke
from onepass.runtime.cpu.math import bits_of, f32, float_of, i32, inline, outline
from onepass.runtime.cpu.rows import KINDS, fetch, row_at
from onepass.runtime.layout import cdiv

INTEGERS, E2M1, E4M3_CODES = range(3)  # kinds of code
E4M3_SCALES, E8M0_SCALES = -1, -2  # kinds of scale, beside the floats of `KINDS`
E4M3_MANTISSA = E4M3.mantissa


class Rows(NamedTuple):
    """How packed rows are laid out. They are dense."""

    K: int
    row_bytes: int
    group: int
    groups: int
    code_kind: int
    scale_kind: int


def rows_of(format: Format, scale_dtype: torch.dtype, K: int, group: int) -> Rows:
    code_kind = INTEGERS if format.integer else E2M1 if format.bits == 4 else E4M3_CODES
    scale_kind = {**KINDS, E4M3.storage: E4M3_SCALES, E8M0: E8M0_SCALES}[scale_dtype]
    return Rows(K, format.row_bytes(K), group, cdiv(K, group), code_kind, scale_kind)


@inline
def power_of_two(stored: Any) -> Any:
    """The least is a subnormal number, and the greatest NaN."""
    return float_of(i32(i32(stored) << 23 | (1 << 22 if stored == 0 or stored == 255 else 0)))


@inline
def _e2m1(code: Any) -> Any:
    """Read as a normal number, the two least codes are 0.5 and 0.75."""
    normal = float_of(i32((i32(code) & 7) + 252 << 22))
    return float_of(i32(bits_of(min(normal, normal + normal - f32(1))) | (i32(code) & 8) << 28))


@outline
def read_scales(target: Any, address: int, of: Rows, start: int) -> None:
    """Fill a working row with those from the one numbered `start` on."""
    stored = row_at(address, np.uint8(0), start, len(target))
    if of.scale_kind == E8M0_SCALES:
        for i in range(len(stored)):
            target[i] = power_of_two(stored[i])
    elif of.scale_kind == E4M3_SCALES:
        for i in range(len(stored)):
            target[i] = decode(stored[i], E4M3_MANTISSA)
    else:
        fetch(target, address, of.scale_kind, start, -0.0)


@outline
def read_values(target: Any, scales: Any, codes_at: int, zero_points_at: int, of: Rows, n: int) -> None:
    """Row `n` under `scales`, which are its own, with no global scale. `target` is a working row."""
    codes = row_at(codes_at, np.uint8(0), n * of.row_bytes, of.row_bytes)
    if of.code_kind == INTEGERS:
        for i in range(len(codes)):
            target[2 * i], target[2 * i + 1] = f32(i32(codes[i] & 15)), f32(i32(codes[i] >> 4))
    elif of.code_kind == E2M1:
        for i in range(len(codes)):
            target[2 * i], target[2 * i + 1] = _e2m1(codes[i]), _e2m1(codes[i] >> 4)
    else:
        for i in range(len(codes)):
            target[i] = decode(codes[i], E4M3_MANTISSA)
    zero_points, zero = row_at(zero_points_at, np.uint8(0), n * of.groups, 0), f32(MIDDLE * (of.code_kind == INTEGERS))
    g, group_end, scale = 0, 0, f32(0)
    for start in range(0, of.K, LANES):  # one loop, as a group is only a few vectors
        if start == group_end:
            zero, scale = f32(zero_points[g]) if zero_points_at else zero, scales[g]
            g, group_end = g + 1, group_end + of.group
        poke(target, start, (peek(target, start) - zero) * scale)
