"""Running a compiled loop on an OpenMP team, with no Python on its threads."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onepass.runtime.compat.numba import Kernel, emit_call, entry_point, machine_address
from onepass.runtime.cpu import emit
from onepass.runtime.cpu.compile import kernel


class Split(NamedTuple):
    """How threads share a range. Their steps shorten towards its end, so that they finish together."""

    threads: int
    items: int
    step: int
    least_step: int


class _Shared(IntEnum):
    """The fields of the structure that the threads share."""

    LOOP, SPLIT, ARGS, NEXT, FAILED = range(5)


def _field(builder: ir.IRBuilder, shared: ir.Value, field: _Shared) -> ir.Value:
    return cgutils.gep_inbounds(builder, shared, 0, int(field))


def _worker(context: Any, module: ir.Module, shared_type: ir.Type, loop_types: tuple[types.Type, ...]) -> ir.Function:
    """A C function that takes steps of the range until none is left."""
    work = ir.Function(module, ir.FunctionType(ir.VoidType(), [shared_type]), "work")
    work.linkage = "internal"
    builder, head, (shared,) = ir.IRBuilder(work.append_basic_block()), work.append_basic_block(), work.args
    loop, split, args = (
        builder.load(_field(builder, shared, field)) for field in (_Shared.LOOP, _Shared.SPLIT, _Shared.ARGS)
    )
    (threads, count, step, least), args = (cgutils.unpack_tuple(builder, each) for each in (split, args))
    builder.branch(head)

    builder.position_at_end(head)
    handed_out = _field(builder, shared, _Shared.NEXT)
    left = builder.sub(count, emit.least(builder, builder.load_atomic(handed_out, "monotonic", 8), count))
    step = emit.least(builder, step, builder.add(builder.sdiv(left, emit.times(builder, threads, 2)), least))
    begin = builder.atomic_rmw("add", handed_out, step, "monotonic")
    with builder.if_then(builder.icmp_signed(">=", begin, count)):
        builder.ret_void()
    end = emit.least(builder, builder.add(begin, step), count)
    with builder.if_then(emit_call(context, builder, loop, loop_types, [begin, end, *args])):
        builder.store(cgutils.true_bit, _field(builder, shared, _Shared.FAILED))
    builder.branch(head)
    return work


@intrinsic
def _fails(_: Any, parallel: Any, loop: Any, split: Any, args: Any) -> Any:
    loop_types = types.intp, types.intp, *args

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        parallel, loop, split, args = values
        threads = builder.extract_value(split, Split._fields.index("threads"))
        fields = cgutils.pack_struct(builder, [loop, split, args, cgutils.intp_t(0), cgutils.false_bit])
        shared, unsigned = cgutils.alloca_once_value(builder, fields), ir.IntType(32)
        work = _worker(context, builder.module, shared.type, loop_types)
        start = ir.FunctionType(ir.VoidType(), [work.type, shared.type, unsigned, unsigned]).as_pointer()
        builder.call(builder.inttoptr(parallel, start), [work, shared, builder.trunc(threads, unsigned), unsigned(0)])
        return builder.load(_field(builder, shared, _Shared.FAILED))

    return types.boolean(types.intp, types.intp, split, args), generate


@kernel
def in_team(parallel: int, loop: int, split: Split, args: tuple[Any, ...]) -> None:
    """`parallel` and `loop` are the addresses of `GOMP_parallel` and of a kernel."""
    if _fails(parallel, loop, split, args):
        raise MemoryError  # nothing else in a kernel can fail


def team_call(parallel: int, loop: Kernel, argument_types: tuple[types.Type, ...]) -> Callable[..., None]:
    """`in_team` from `split` on, for a loop that is compiled for these types after `begin` and `end`."""
    address = machine_address(loop, (numba.intp, numba.intp, *argument_types))
    compiled = entry_point(
        in_team, (numba.intp, numba.intp, numba.typeof(Split(0, 0, 0, 0)), types.BaseTuple.from_types(argument_types))
    )
    return partial(compiled, parallel, address)
