"""Reading the codes and scales of either operand."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from onepass.gemm.cpu.problem import BFLOAT16, FLOAT_CODES, INTEGER_CODES, Block, Operand
from onepass.quant.constants import BLOCK, ROW
from onepass.quant.cpu_math import decode, scale_at
from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import I8, LINE
from onepass.runtime.cpu.math import (
    add_any_order,
    bits_of,
    by_type,
    copy,
    f32,
    inline,
    outline,
    round_up,
    row,
    widen_run,
)
from onepass.runtime.cpu.rows import row_at


@inline
def decode_run(source: Any, target: Any, mantissa: int) -> None:
    for k in range(len(source)):
        target[k] = decode(source[k], mantissa)


@inline
def _as_bfloat16(codes: Any, target: Any, mantissa: int) -> None:
    """Which holds every code exactly."""
    for k in range(len(codes)):
        target[k] = bits_of(decode(codes[k], mantissa)) >> 16


@inline
def dot(values: Any, weights: Any, mantissa: int) -> Any:
    """In float32. `weights` are codes, or floats."""
    total = f32(0)
    for k in range(len(weights)):
        total = add_any_order(total, values[k] * decode(weights[k], mantissa))
    return total


@intrinsic
def _copy_line(_: Any, address: Any, target: Any, k: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes = emit.load(builder, args[0], ir.VectorType(I8, LINE), args[2])
        wide = builder.sext(codes, ir.VectorType(context.get_value_type(target.dtype), LINE))
        start = builder.gep(context.make_array(target)(context, builder, args[1]).data, [args[2]])
        builder.store(wide, builder.bitcast(start, wide.type.as_pointer()), align=1)

    return types.none(types.intp, target, types.intp), generate


@by_type
def _read_row(target: Any, address: Any, of: Any, start: Any) -> Any:
    def integers(target: Any, address: int, of: Operand, start: int) -> None:
        whole, rest = len(target) & -LINE, len(target) & LINE - 1
        for k in range(0, whole, LINE):
            _copy_line(address + start, target, k)
        widen_run(row_at(address, np.int8(0), start + whole, rest), row(target, whole, 1, rest))

    def bfloat16(target: Any, address: int, of: Operand, start: int) -> None:
        if of.kind == INTEGER_CODES:
            _as_bfloat16(row_at(address, np.int8(0), start, len(target)), target, 0)
        elif of.kind == FLOAT_CODES:
            _as_bfloat16(row_at(address, np.uint8(0), start, len(target)), target, of.mantissa)
        else:
            copy(row_at(address, np.uint16(0), start, len(target)), target)

    def floats(target: Any, address: int, of: Operand, start: int) -> None:
        if of.kind == INTEGER_CODES:
            decode_run(row_at(address, np.int8(0), start, len(target)), target, 0)
        elif of.kind == FLOAT_CODES:
            decode_run(row_at(address, np.uint8(0), start, len(target)), target, of.mantissa)
        elif of.kind == BFLOAT16:
            widen_run(row_at(address, np.uint16(0), start, len(target)), target)
        else:
            widen_run(row_at(address, np.int16(0), start, len(target)), target)

    return {types.uint16: bfloat16, types.float32: floats}.get(target.dtype, integers)


@outline
def read_block(element: Any, target: int, stride: int, address: int, of: Operand, block: Block) -> None:
    """Unscaled values like `element`, into rows `stride` bytes apart. Zeros pad each to a multiple of LINE."""
    for r in range(block.height):
        padded = row_at(target + r * stride, element, 0, round_up(block.width, LINE))
        if block.width < len(padded):
            for i in range(LINE):
                row(padded, len(padded) - LINE, 1, LINE)[i] = 0
        _read_row(row(padded, 0, 0, block.width), address, of, (block.top + r) * of.stride + block.left)


@outline
def read_scales(target: Any, address: int, of: Operand, top: int, k: int) -> None:
    """Of the rows from `top` on, at column `k`. In float64, where the product of two scales is exact."""
    stored, scale = row_at(address, f32(0), 0, 0), f32(1)
    if of.scaled and of.group == ROW:
        widen_run(row(stored, top, 1, len(target)), target)
        return
    for i in range(len(target)):
        if of.scaled and (i == 0 or of.group.rows == 1 or (top + i) % BLOCK == 0):  # where a group can start
            scale = scale_at(stored, top + i, k, of.K, of.group)
        target[i] = scale
