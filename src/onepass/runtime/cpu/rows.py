"""Rows at raw addresses, whose types are only known at run time, so that one compiled kernel serves every mix."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onepass.runtime.cpu.lanes import LANES, load, peek, poke, store
from onepass.runtime.cpu.math import by_type, inline, like, outline

# A value of each stored type, which compiled code is specialised on, and a number for it, which it is not.
MODELS = {
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.float64: np.float64(0),
}
KINDS = {dtype: kind for kind, dtype in enumerate(MODELS)}

_calloc = types.ExternalFunction("calloc", types.intp(types.intp, types.intp))
_malloc = types.ExternalFunction("malloc", types.intp(types.intp))
release = types.ExternalFunction("free", types.void(types.intp))


def _view(
    context: Any, builder: ir.IRBuilder, model: types.Type, address: ir.Value, start: ir.Value, width: ir.Value
) -> ir.Value:
    view, element = context.make_array(types.Array(model, 1, "C"))(context, builder), context.get_data_type(model)
    data = builder.gep(builder.inttoptr(address, ir.PointerType(element)), [start])
    step = context.get_constant(types.intp, context.get_abi_sizeof(element))
    context.populate_array(view, data=data, shape=[width], strides=[step], itemsize=step, meminfo=None)
    return view._getvalue()


@intrinsic
def row_at(_: Any, address: Any, model: Any, start: Any, width: Any) -> Any:
    """`width` elements like `model`, from element `start` of the memory at `address`."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: list[ir.Value]) -> ir.Value:
        address, _, start, width = args
        return _view(context, builder, model, address, start, width)

    return types.Array(model, 1, "C")(types.intp, model, types.intp, types.intp), generate


@intrinsic
def address_of(_: Any, flat: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: list[ir.Value]) -> ir.Value:
        return builder.ptrtoint(context.make_array(flat)(context, builder, args[0]).data, cgutils.intp_t)

    return types.intp(flat), generate


@intrinsic
def count_off(_: Any, address: Any, amount: Any) -> Any:
    """Add to a counter that threads share, and return its new value. What they wrote before is then visible."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], ir.PointerType(args[1].type))
        return builder.add(builder.atomic_rmw("add", counter, args[1], "acq_rel"), args[1])

    return types.intp(types.intp, types.intp), generate


@inline
def workspace(model: Any, N: int, wanted: Any) -> Any:
    """Zeroed working rows of N, each on cache lines of its own; empty where not `wanted`.

    Returns the memory, for `release`, and a tuple of the rows.
    """
    size, count = (N + LANES - 1 & -LANES) + 5 * LANES, 0  # rows a multiple of 4 KiB apart would share cache sets
    for want in wanted:
        count += want
    memory = _calloc(count * size + 64, row_at(0, model, 0, 0).itemsize)
    if memory == 0:
        raise MemoryError
    return memory, _rows_at(memory + 63 & -64, model, size, N, wanted)


@inline
def scratch(size: int) -> tuple[int, int]:
    """Bytes that are not zeroed. Returns the memory, for `release`, and their address, which starts a cache line."""
    memory = _malloc(size + 64)
    if memory == 0:
        raise MemoryError
    return memory, memory + 63 & -64


@intrinsic
def _rows_at(_: Any, address: Any, model: Any, stride: Any, width: Any, wanted: Any) -> Any:
    """A row for each flag of `wanted`. Where that is false, the row is empty and takes no room."""
    rows = types.UniTuple(types.Array(model, 1, "C"), len(wanted))

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: list[ir.Value]) -> ir.Value:
        address, _, stride, width, flags = args
        start, views = cgutils.intp_t(0), []
        for flag in cgutils.unpack_tuple(builder, flags):
            count = builder.zext(flag, cgutils.intp_t)
            views.append(_view(context, builder, model, address, start, builder.mul(width, count)))
            start = builder.add(start, builder.mul(stride, count))
        return context.make_tuple(builder, rows, views)

    return rows(types.intp, model, types.intp, types.intp, types.UniTuple(types.boolean, len(wanted))), generate


@inline
def _widen_row(source: Any, target: Any, offset: Any) -> None:
    for i in range(0, len(source), LANES):
        poke(target, i, load(source, i, 0) + offset)


@inline
def _narrow_row(source: Any, target: Any) -> None:
    for i in range(0, len(target), LANES):
        store(target, i, peek(source, i))


@outline
def _fetch(target: Any, address: int, kind: int, start: int, offset: Any) -> None:
    if kind == 0:
        _widen_row(row_at(address, np.float32(0), start, len(target)), target, offset)
    elif kind == 1:
        _widen_row(row_at(address, np.uint16(0), start, len(target)), target, offset)
    else:
        _widen_row(row_at(address, np.int16(0), start, len(target)), target, offset)


@outline
def _put(source: Any, address: int, kind: int, start: int) -> None:
    if kind == 0:
        _narrow_row(source, row_at(address, np.float32(0), start, len(source)))
    elif kind == 1:
        _narrow_row(source, row_at(address, np.uint16(0), start, len(source)))
    else:
        _narrow_row(source, row_at(address, np.int16(0), start, len(source)))


@by_type
def fetch(target: Any, address: Any, kind: Any, start: Any, offset: Any) -> Any:
    """Fill a working row from element `start` of a tensor of one of `KINDS`, adding `offset`."""

    def wide(target: Any, address: Any, kind: Any, start: Any, offset: Any) -> None:
        _widen_row(row_at(address, np.float64(0), start, len(target)), target, offset)

    def narrow(target: Any, address: Any, kind: Any, start: Any, offset: Any) -> None:
        _fetch(target, address, kind, start, like(offset, target[0]))

    return wide if target.dtype == types.float64 else narrow


@by_type
def put(source: Any, address: Any, kind: Any, start: Any) -> Any:
    """Round a working row into a tensor of one of `KINDS`."""
    if source.dtype == types.float64:
        return lambda source, address, kind, start: _narrow_row(source, row_at(address, 0.0, start, len(source)))
    return lambda source, address, kind, start: _put(source, address, kind, start)
