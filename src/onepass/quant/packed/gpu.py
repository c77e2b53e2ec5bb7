"""The packed formats' Triton backend."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from onepass.quant import gpu as conversions
from onepass.quant.arguments import QuantizeArgs, QuantizeResults
from onepass.quant.constants import LEAST_SCALE, ROW
from onepass.quant.formats import E4M3, format_of
from onepass.quant.gpu_math import encode, encode_scaled, largest_magnitude, rotate, scale_for
from onepass.quant.packed.arguments import PackArgs, Packed, PackResults, UnpackArgs, least_scale
from onepass.quant.packed.gpu_math import MIDDLE, Groups, read_values, scale_value
from onepass.quant.plan import LONGEST_HELD_ROW, native_decode, native_encode
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import BIAS, BIAS_BITS, begin, constant, divide
from onepass.runtime.layout import cdiv, next_power_of_2

_ROWS, _WIDTH = 8, 256  # of a tile, which holds whole groups


@triton.jit
def _nibble(x: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """The nearest integer to `x`, ties to even, plus `zero`, within 0 to 15. NaN gives 0."""
    nearest = (tl.minimum(tl.maximum(x, -32.0), 32.0) + BIAS).to(tl.int32, bitcast=True) - BIAS_BITS
    return tl.where(x == x, tl.minimum(tl.maximum(nearest + zero, 0), 15), 0)


@triton.jit
def _place(K: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(K, WIDTH)
    return (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across * WIDTH


@triton.jit(do_not_specialize=["M"])
def quant_pack(
    input: tl.tensor,
    global_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    FORMAT: tl.constexpr,
    E4M3: tl.constexpr,
    GROUP: tl.constexpr,
    LEAST: tl.constexpr,
    ROUND_UP: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    begin()
    rows, k = _place(K, ROWS, WIDTH)
    cols, present = k + tl.arange(0, WIDTH)[None, :], (rows < M)[:, None]
    x = tl.load(input + rows[:, None] * K + cols, present & (cols < K), 0.0).to(tl.float32)
    x = tl.reshape(x, (ROWS, WIDTH // GROUP, GROUP))
    group, count = k // GROUP + tl.arange(0, WIDTH // GROUP)[None, :], tl.cdiv(K, GROUP)
    at, inside, amax = rows[:, None] * count + group, present & (group < count), largest_magnitude(x, 2)
    if FORMAT.integer:
        if zero_points is None:
            step = divide(amax, constant(7.5, amax))
        else:
            below = tl.maximum(tl.max(-x, 2), 0.0)
            step = divide(tl.maximum(tl.max(x, 2), 0.0) + below, constant(15.0, amax))
        step = tl.maximum(step, LEAST).to(scales.dtype.element_ty).to(tl.float32)
        scale, zero = tl.where((amax < float("inf")) & (step < float("inf")), step, float("nan")), MIDDLE
        if zero_points is not None:
            zero = _nibble(divide(below, scale), 0)
            tl.store(zero_points + at, zero, inside)
            zero = zero[:, :, None]
        made = _nibble(divide(x, scale[:, :, None]), zero).to(tl.uint8)
    else:
        if global_scale is not None:
            outer = tl.load(global_scale + rows, rows < M, 1.0)[:, None]
            scale = encode(divide(divide(amax, constant(FORMAT.largest, amax)), outer), E4M3, False, False)
            divisor = scale_value(scale, FORMAT, False) * outer
        else:
            exponent = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - (2 if FORMAT.bits == 4 else 8), 0)
            if ROUND_UP:
                exponent += (amax > scale_value(exponent, FORMAT, False) * FORMAT.largest).to(tl.int32)
            scale = tl.where(amax < float("inf"), exponent, 255).to(tl.uint8)
            divisor = scale_value(scale, FORMAT, False)
        x = tl.where(divisor[:, :, None] == 0, 0.0, divide(x, divisor[:, :, None]))
        made = encode(x, FORMAT, False, False)
        if FORMAT.bits == 4:
            made = tl.where(x == x, made & 7 | made >> 4 & 8, 0).to(tl.uint8)
    tl.store(scales + at, scale, inside)
    if FORMAT.bits == 4:
        first, second = tl.split(tl.reshape(made, (ROWS, WIDTH // 2, 2)))
        pairs = k // 2 + tl.arange(0, WIDTH // 2)[None, :]
        tl.store(codes + rows[:, None] * (K // 2) + pairs, first | second << 4, present & (pairs < K // 2))
    else:
        tl.store(codes + rows[:, None] * K + cols, tl.reshape(made, (ROWS, WIDTH)), present & (cols < K))


@triton.jit(do_not_specialize=["M"])
def quant_unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scale: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    row_bytes: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE_DECODE: tl.constexpr,
    OUT: tl.constexpr,
    NATIVE_ENCODE: tl.constexpr,
    ROTATION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """To values; or with whole rows in a tile, to codes of the format OUT."""
    begin()
    rows, k = _place(K if OUT is None else WIDTH, ROWS, WIDTH)
    read, cols = tl.minimum(rows, M - 1), k + tl.arange(0, WIDTH)[None, :]
    groups = Groups(scales, zero_points, tl.cdiv(K, GROUP))
    values = read_values(codes, row_bytes, groups, read, k, WIDTH, FORMAT, GROUP, NATIVE_DECODE)
    if out.dtype.element_ty == tl.float64:
        values = values.to(tl.float64)
    if global_scale is not None:
        values *= tl.load(global_scale + read)[:, None]
    if OUT is not None:
        values = rotate(values if EVEN else tl.where(cols < K, values, 0.0), ROTATION)
        scale = scale_for(largest_magnitude(values, 1), OUT)
        tl.store(out_scale + rows, scale, rows < M)
        values = encode_scaled(values, scale[:, None], OUT, NATIVE_ENCODE)
    tl.store(out + rows[:, None] * K + cols, values, (rows < M)[:, None] & (cols < K))


def pack(args: PackArgs, results: PackResults) -> None:
    if args.input.numel() == 0:
        return
    (*rows, K), index = args.input.shape, args.input.get_device()
    constants: dict[str, Any] = {"FORMAT": args.format, "E4M3": E4M3, "GROUP": args.group, "ROUND_UP": args.round_up}
    constants |= {"LEAST": least_scale(args.scale_dtype), "ROWS": _ROWS, "WIDTH": _WIDTH}
    grid = (cdiv(M := math.prod(rows), _ROWS) * cdiv(K, _WIDTH),)
    launch = Launch(quant_pack, index, grid, "each group is read once and held in registers", M, K, **constants)
    launch(layout.packed(args.input), layout.packed(args.global_scale), *results)


@prepared
def _unpacking(index: int, M: int, K: int, format: Any, group: int, out: Any, rotation: int) -> Launch:
    gpu, width = device.facts(index), _WIDTH if out is None else next_power_of_2(K)
    rows = max(1, _ROWS * _WIDTH // width)
    constants: dict[str, Any] = {"FORMAT": format, "GROUP": group, "OUT": out, "ROTATION": rotation}
    constants |= {"NATIVE_DECODE": native_decode(gpu), "NATIVE_ENCODE": native_encode(gpu)}
    constants |= {"ROWS": rows, "WIDTH": width, "EVEN": K % width == 0, "num_warps": max(128, width // 32) // gpu.warp}
    grid, reason = (cdiv(M, rows) * cdiv(K, width),), "each code is read once"
    return Launch(quant_unpack, index, grid, reason, M, K, format.row_bytes(K), **constants)


def dense(packed: Packed) -> Packed:
    """As the kernels read it: contiguous, and on 16-byte boundaries."""
    tensors = [layout.packed(each) for each in packed]
    return Packed._make(
        each.detach().clone() if each is not None and each.data_ptr() & 15 else each for each in tensors
    )


def _unpack(packed: Packed, out: Tensor, out_scale: Tensor | None, rotation: int) -> None:
    if out.numel():
        K, codes = out.shape[-1], None if out_scale is None else format_of(out.dtype)
        launch = _unpacking(out.get_device(), out.numel() // K, K, packed.format, packed.group, codes, rotation)
        launch(*dense(packed), out, out_scale)


def unpack(args: UnpackArgs, out: Tensor) -> None:
    _unpack(args.packed, out, None, 1)


def recode(args: UnpackArgs, results: QuantizeResults) -> None:
    if results.codes.shape[-1] == 0:
        results.scale.fill_(LEAST_SCALE)
    if results.codes.shape[-1] <= LONGEST_HELD_ROW:
        return _unpack(args.packed, results.codes, results.scale, args.rotation)
    _unpack(args.packed, values := results.scale.new_empty(results.codes.shape), None, 1)
    conversions.quantize(QuantizeArgs(values, args.dtype, ROW, args.rotation), results)(values, *results)
