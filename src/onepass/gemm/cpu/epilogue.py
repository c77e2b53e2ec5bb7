"""The epilogue: from a block of scaled accumulators to the result."""

from typing import Any

import torch
from numba import types
from numba.extending import intrinsic

from onepass.activation.cpu_math import activate
from onepass.gemm.cpu.problem import ACCUMULATORS, CODES, Addresses, Block, Epilogue
from onepass.quant.constants import BLOCK
from onepass.quant.cpu_math import encode_row
from onepass.runtime.cpu import emit
from onepass.runtime.cpu.emit import I8, LINE
from onepass.runtime.cpu.lanes import LANES, peek, poke
from onepass.runtime.cpu.math import expanded, inline, keep_loops_short, outline, round_up, row, widen_run
from onepass.runtime.cpu.rows import KINDS, fetch, put, row_at

_FLOAT32, _FLOAT64 = KINDS[torch.float32], KINDS[torch.float64]


@outline
def _read(target: Any, address: int, kind: int, start: int) -> None:
    if kind == _FLOAT64:
        widen_run(row_at(address, 0.0, start, len(target)), target)
    else:
        fetch(target, address, kind, start, -0.0)


@intrinsic
def _prefetch_line(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit.prefetch(builder, emit.pointer(builder, args[0], I8), level=2)

    return types.none(types.intp), generate


@inline
def prefetch(address: int, itemsize: int, stride: int, block: Block) -> None:
    keep_loops_short()
    for m in range(block.top, block.top + block.height if address else 0):
        for i in range(0, block.width * itemsize, LINE):
            _prefetch_line(address + (m * stride + block.left) * itemsize + i)


@inline
def expect(block: Block, at: Addresses, epilogue: Epilogue) -> None:
    """Prefetch what `finish` will need for `block`, whose rows lie too far apart for the CPU to foresee."""
    keep_loops_short()
    prefetch(at.out, epilogue.out_itemsize, epilogue.N, block)
    prefetch(at.residual, epilogue.residual_itemsize, epilogue.strides.residual, block)


@outline
def _add_to_each_row(rows: Any, other: Any) -> None:
    keep_loops_short()
    for start in range(0, len(rows), round_up(len(other), LANES)):
        for n in range(0, len(other), LANES):
            poke(rows, start + n, peek(other, n) + peek(rows, start + n))


@outline
def _multiply(values: Any, other: Any) -> None:
    keep_loops_short()
    for n in range(0, len(values), LANES):
        poke(values, n, peek(values, n) * peek(other, n))


@inline
def read_bias(target: Any, at: Addresses, epilogue: Epilogue, start: int) -> None:
    _read(target, at.bias, epilogue.bias_kind, start)


@inline
def ends_with_bias(at: Addresses, epilogue: Epilogue) -> bool:
    """Whether the biased accumulators are the result, bit for bit."""
    stored_as_is = epilogue.out_kind == _FLOAT32 or epilogue.out_kind == ACCUMULATORS
    return stored_as_is and epilogue.activation < 0 and not at.gate and not at.residual


@expanded
def finish(accumulators: Any, ups: Any, block: Block, at: Addresses, epilogue: Epilogue, working: Any) -> None:
    """The accumulators of `block` are float32, or the bits of int32 for a raw result, and are overwritten.

    Their rows are padded to whole vectors, as is the `working` row. For codes, `block` starts a group of a scale.
    """
    bias = row(working, 0, 0, block.width)
    for half in range(epilogue.halves if at.bias else 0):
        read_bias(bias, at, epilogue, half * epilogue.N + block.left)
        _add_to_each_row(row(ups if half else accumulators, 0, 0, block.height * round_up(block.width, LANES)), bias)
    finish_biased(accumulators, ups, block, at, epilogue, working)


@outline
def finish_biased(accumulators: Any, ups: Any, block: Block, at: Addresses, epilogue: Epilogue, working: Any) -> None:
    """`finish`, from after the bias."""
    (top, left, height, width), N, strides = block, epilogue.N, epilogue.strides
    stride, other = round_up(width, LANES), row(working, 0, 0, width)
    whole = row(accumulators, 0, 0, height * stride)
    activate(whole, epilogue.activation)
    if epilogue.halves == 2:
        _multiply(whole, ups)
    for m in range(top, top + height):
        values, start = row(whole, m - top, stride, width), m * N + left
        if at.gate:
            _read(other, at.gate, epilogue.gate_kind, m // strides.gate_repeat * strides.gate + left)
            _multiply(values, other)
        if at.residual:
            _read(other, at.residual, epilogue.residual_kind, m * strides.residual + left)
            _add_to_each_row(values, other)
        if epilogue.out_kind == CODES:
            for n in range(0, width, BLOCK):
                scale_at = at.out_scale + 4 * (m * ((N + BLOCK - 1) // BLOCK) + (left + n) // BLOCK)
                encode_row(row(values, n, 1, min(BLOCK, width - n)), at.out + start + n, scale_at, epilogue.encoding)
        elif epilogue.out_kind == _FLOAT64:
            widen_run(values, row_at(at.out, 0.0, start, width))
        else:
            put(values, at.out, _FLOAT32 if epilogue.out_kind == ACCUMULATORS else epilogue.out_kind, start)
