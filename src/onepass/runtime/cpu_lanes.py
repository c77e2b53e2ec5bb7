"""Vectors of 16 floats for Numba kernels.

Left to itself, LLVM wraps each loop in tests for overlap and in scalar remainders, which cost more than a short row.
With a fixed number of lanes, a sum also has one order whatever the CPU's own vector width.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from onepass.runtime.cpu_math import NATIVE_HALF, narrow, widen

LANES = 16
_I32 = ir.IntType(32)


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes({dtype})")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _vector(manager.lookup(kind.dtype).get_value_type()))


def _vector(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def _each(value: int) -> Any:
    return ir.Constant(_vector(_I32), [value] * LANES)


def _spread(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    one = builder.insert_element(ir.Constant(_vector(value.type), ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(one, one, _each(0))


def _by_lane(context: Any, builder: Any, function: Any, signature: Any, values: Any, *rest: Any) -> Any:
    result = ir.Constant(_vector(context.get_value_type(signature.return_type)), ir.Undefined)
    for lane in map(_I32, range(LANES)):
        value = context.compile_internal(builder, function, signature, [builder.extract_element(values, lane), *rest])
        result = builder.insert_element(result, value, lane)
    return result


def _widened(context: Any, builder: Any, stored: Any, dtype: Any) -> Any:
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, _vector(_I32)), _each(16)), _vector(ir.FloatType()))
    if dtype == types.int16 and NATIVE_HALF:
        return builder.fpext(builder.bitcast(stored, _vector(ir.HalfType())), _vector(ir.FloatType()))
    if dtype == types.int16:
        return _by_lane(context, builder, lambda bits: widen(bits), types.float32(dtype), stored)
    return stored


def _narrowed(context: Any, builder: Any, values: Any, flat: Any, array: Any) -> Any:
    if flat.dtype == types.uint16:
        bits = builder.bitcast(values, _vector(_I32))
        half = builder.add(builder.and_(builder.lshr(bits, _each(16)), _each(1)), _each(0x7FFF))
        bits = builder.select(builder.fcmp_unordered("uno", values, values), _each(0x7FC00000), builder.add(bits, half))
        return builder.trunc(builder.lshr(bits, _each(16)), _vector(ir.IntType(16)))
    if flat.dtype == types.int16 and NATIVE_HALF:
        return builder.bitcast(builder.fptrunc(values, _vector(ir.HalfType())), _vector(ir.IntType(16)))
    if flat.dtype == types.int16:
        signature = types.int16(types.float32, flat)
        return _by_lane(context, builder, lambda value, into: narrow(value, into), signature, values, array)
    return values


def _access(context: Any, builder: Any, flat: Any, array: Any, index: Any) -> tuple[Any, ...]:
    """The address of a vector, its type, how many elements remain from there on, and room for a short one."""
    whole, kind = context.make_array(flat)(context, builder, array), _vector(context.get_data_type(flat.dtype))
    address = builder.bitcast(builder.gep(whole.data, [index]), kind.as_pointer())
    return address, kind, builder.sub(whole.nitems, index), cgutils.alloca_once(builder, kind)


def _copy(context: Any, builder: Any, target: Any, source: Any, count: Any, flat: Any) -> None:
    """By halves, in sizes that the compiler knows: a call to memcpy would evict every vector register."""
    size, count = flat.dtype.bitwidth // 8, builder.trunc(count, _I32)
    target, source = (builder.bitcast(pointer, cgutils.voidptr_t) for pointer in (target, source))
    for run in 8, 4, 2, 1:
        with builder.if_then(builder.icmp_unsigned("!=", builder.and_(count, _I32(run)), _I32(0))):
            done = [builder.mul(builder.and_(count, _I32(-2 * run)), _I32(size))]
            cgutils.raw_memcpy(builder, builder.gep(target, done), builder.gep(source, done), _I32(run), size)


@intrinsic
def load(_: Any, flat: Any, index: Any, fill: Any) -> Any:
    """Elements of an array from `index` on, in the compute type, with `fill` past its end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, _, remaining, room = _access(context, builder, flat, *args[:2])
        with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(LANES)), likely=True) as (full, short):
            with full:
                whole, whole_end = _widened(context, builder, builder.load(address, align=1), flat.dtype), builder.block
            with short:
                _copy(context, builder, room, address, remaining, flat)
                lanes = ir.Constant(_vector(_I32), list(range(LANES)))
                exists = builder.icmp_signed("<", lanes, _spread(builder, builder.trunc(remaining, _I32)))
                values = _widened(context, builder, builder.load(room), flat.dtype)
                part, part_end = builder.select(exists, values, _spread(builder, args[2])), builder.block
        result = builder.phi(whole.type)
        result.add_incoming(whole, whole_end)
        result.add_incoming(part, part_end)
        return result

    wide = types.float64 if flat.dtype == types.float64 else types.float32
    return _Lanes(wide)(flat, types.intp, wide), generate


@intrinsic
def store(_: Any, flat: Any, index: Any, values: Any) -> Any:
    """Round to nearest even, and store as many as the array has room for."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, _, remaining, room = _access(context, builder, flat, *args[:2])
        stored = _narrowed(context, builder, args[2], flat, args[0])
        with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(LANES)), likely=True) as (full, short):
            with full:
                builder.store(stored, address, align=1)
            with short:
                builder.store(stored, room)
                _copy(context, builder, address, room, remaining, flat)

    return types.none(flat, types.intp, values), generate


@intrinsic
def peek(_: Any, padded: Any, index: Any) -> Any:
    """`load` from a working array of the compute type, which has whole vectors only."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_access(context, builder, padded, *args)[0], align=1)

    return _Lanes(padded.dtype)(padded, types.intp), generate


@intrinsic
def poke(_: Any, padded: Any, index: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _access(context, builder, padded, *args[:2])[0], align=1)

    return types.none(padded, types.intp, values), generate


@intrinsic
def prefetch(_: Any, flat: Any, index: Any) -> Any:
    """`index` may lie anywhere."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        address = builder.bitcast(_access(context, builder, flat, *args)[0], cgutils.voidptr_t)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

    return types.none(flat, types.intp), generate


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _Lanes(value)(value), lambda context, builder, _, args: _spread(builder, args[0])


@intrinsic
def total(_: Any, values: Any) -> Any:
    """The sum of the lanes, by halving."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        for width in 8, 4, 2, 1:
            halves = (ir.Constant(ir.VectorType(_I32, width), list(range(i, i + width))) for i in (0, width))
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
        return builder.extract_element(value, _I32(0))

    return values.dtype(values), generate


@intrinsic
def fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, with one rounding where the CPU can. `b` and `c` may be single numbers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, y, z = (_spread(builder, arg) for arg in args)
        return builder.fadd(builder.fmul(x, y, flags=["contract"]), z, flags=["contract"])

    return a(a, *(kind if kind == a else a.dtype for kind in (b, c))), generate


def _define(function: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(args[0], _spread(builder, args[1]))

        return a(a, b if b == a else a.dtype), generate

    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, _Lanes) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
