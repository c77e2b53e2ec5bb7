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

from onepass.runtime.cpu import emit
from onepass.runtime.cpu.math import NATIVE_HALF, narrow, widen

LANES = 16
Vector = Any  # for annotations: LANES floats, which only exist inside a kernel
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
    return emit.each(_vector(_I32), value)


def _spread(builder: Any, value: Any) -> Any:
    return value if isinstance(value.type, ir.VectorType) else emit.broadcast(builder, value, LANES)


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


def _access(context: Any, builder: Any, flat: Any, array: Any, index: Any) -> tuple[Any, Any]:
    """The address of a vector, and how many elements remain from there on."""
    whole, kind = context.make_array(flat)(context, builder, array), _vector(context.get_data_type(flat.dtype))
    return builder.bitcast(builder.gep(whole.data, [index]), kind.as_pointer()), builder.sub(whole.nitems, index)


def _lanes_below(builder: Any, count: Any, lanes: int = LANES) -> Any:
    numbers = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    counts = _spread(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", numbers, builder.shuffle_vector(counts, counts, numbers))


def _masked(builder: Any, address: Any, count: Any, values: Any = None) -> Any:
    """Load `count` elements, or store those of `values`. CPUs only mask words, so 16-bit elements go in pairs."""
    kind, last = address.type.pointee, builder.sub(count, count.type(1))
    paired = kind.element == ir.IntType(16)
    words = (
        ir.VectorType(_I32, LANES // 2)
        if paired
        else _vector(ir.IntType(64 if kind.element == ir.DoubleType() else 32))
    )
    mask = _lanes_below(builder, builder.lshr(count, count.type(int(paired))), words.count)
    start, odd = (
        builder.bitcast(address, words.as_pointer()),
        builder.gep(builder.bitcast(address, kind.element.as_pointer()), [last]),
    )
    if values is None:
        name, result, args = "load", words, [start, _I32(1), mask, words(None)]
    else:
        name, result, args = "store", ir.VoidType(), [builder.bitcast(values, words), start, _I32(1), mask]
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(
        builder.module, signature, f"llvm.masked.{name}.v{words.count}{words.element}.p0"
    )
    done = builder.call(function, args)
    if values is not None:
        return builder.store(builder.extract_element(values, last), odd) if paired else None
    done = builder.bitcast(done, kind)
    return builder.select(_lanes_below(builder, last), done, _spread(builder, builder.load(odd))) if paired else done


@intrinsic
def load(_: Any, flat: Any, index: Any, fill: Any) -> Any:
    """Elements of an array from `index` on, in the compute type, with `fill` past its end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, remaining = _access(context, builder, flat, *args[:2])
        with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(LANES)), likely=True) as (full, short):
            with full:
                whole, whole_end = _widened(context, builder, builder.load(address, align=1), flat.dtype), builder.block
            with short:
                values = _widened(context, builder, _masked(builder, address, remaining), flat.dtype)
                part = builder.select(_lanes_below(builder, remaining), values, _spread(builder, args[2]))
                part_end = builder.block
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
        address, remaining = _access(context, builder, flat, *args[:2])
        stored = _narrowed(context, builder, args[2], flat, args[0])
        with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(LANES)), likely=True) as (full, short):
            with full:
                builder.store(stored, address, align=1)
            with short:
                _masked(builder, address, remaining, stored)

    return types.none(flat, types.intp, values), generate


@intrinsic
def peek(_: Any, padded: Any, index: Any) -> Any:
    """`load` from a working array of the compute type, which has whole vectors only."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_access(context, builder, padded, *args)[0], align=1)

    return _Lanes(padded.dtype)(padded, types.intp), generate


@intrinsic
def look_up(_: Any, table: Any, keys: Any, index: Any) -> Any:
    """The entries of a float table for a whole vector of 16-bit keys. Single loads beat AMD's gather instruction."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries, word = context.make_array(table)(context, builder, args[0]).data, ir.IntType(32)
        pairs = builder.bitcast(_access(context, builder, keys, *args[1:])[0], word.as_pointer())
        found = ir.Constant(_vector(context.get_value_type(table.dtype)), ir.Undefined)
        for lane in range(0, LANES, 2):
            pair = builder.load(builder.gep(pairs, [_I32(lane // 2)]), align=2)
            for half, key in enumerate((builder.and_(pair, word(0xFFFF)), builder.lshr(pair, word(16)))):
                found = builder.insert_element(found, builder.load(builder.gep(entries, [key])), _I32(lane + half))
        return found

    return _Lanes(table.dtype)(table, keys, types.intp), generate


@intrinsic
def poke(_: Any, padded: Any, index: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _access(context, builder, padded, *args[:2])[0], align=1)

    return types.none(padded, types.intp, values), generate


@intrinsic
def prefetch(_: Any, flat: Any, index: Any) -> Any:
    """`index` may lie anywhere."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit.prefetch(builder, _access(context, builder, flat, *args)[0])

    return types.none(flat, types.intp), generate


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _Lanes(value)(value), lambda context, builder, _, args: _spread(builder, args[0])


@intrinsic(prefer_literal=True)
def exchanged(_: Any, values: Any, distance: Any) -> Any:
    """Each lane gets the one whose number differs in the bit `distance`, which must be a constant."""
    order = ir.Constant(_vector(_I32), [lane ^ distance.literal_value for lane in range(LANES)])
    return values(values, distance), lambda context, builder, _, args: builder.shuffle_vector(args[0], args[0], order)


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _halving(combine: Any) -> Any:
    @intrinsic
    def reduce(_: Any, values: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            (value,) = args
            for width in 8, 4, 2, 1:
                halves = (ir.Constant(ir.VectorType(_I32, width), list(range(i, i + width))) for i in (0, width))
                value = combine(builder, *(builder.shuffle_vector(value, value, half) for half in halves))
            return builder.extract_element(value, _I32(0))

        return values.dtype(values), generate

    return reduce


total, least = _halving(ir.IRBuilder.fadd), _halving(_lesser)


@intrinsic
def lesser(_: Any, a: Any, b: Any) -> Any:
    """`b`, which may be a single number, wherever `a` is not below it. So a NaN in `a` is dropped."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _lesser(builder, args[0], _spread(builder, args[1]))

    return a(a, b if b == a else a.dtype), generate


@intrinsic
def at_most(_: Any, values: Any, bound: Any) -> Any:
    """A bit for each lane that is no more than `bound`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_ordered("<=", args[0], _spread(builder, args[1]))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), cgutils.intp_t)

    return types.intp(values, values.dtype), generate


@intrinsic
def bit_count(_: Any, bits: Any) -> Any:
    return types.intp(types.intp), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return types.intp(types.intp), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, with one rounding where the CPU can. `b` and `c` may be single numbers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit.fused(builder, *(_spread(builder, arg) for arg in args))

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
