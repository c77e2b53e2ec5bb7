"""Running a compiled loop on an OpenMP team, with no Python on its threads."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onepass.runtime.cpu.compile import kernel


def _worker(context: Any, module: Any, frame: Any, kinds: tuple[Any, ...]) -> Any:
    """A C function that takes steps of the range until none is left. `frame` is the type of what threads share."""
    work = ir.Function(module, ir.FunctionType(ir.VoidType(), [frame]), "work")
    work.linkage = "internal"
    builder, head = ir.IRBuilder(work.append_basic_block()), work.append_basic_block()
    *fields, following, failed = (cgutils.gep_inbounds(builder, work.args[0], 0, i) for i in range(6))
    address, count, step, args = map(builder.load, fields)
    loop = builder.inttoptr(address, context.call_conv.get_function_type(types.none, kinds).as_pointer())
    args = cgutils.unpack_tuple(builder, args)
    builder.branch(head)

    builder.position_at_end(head)
    begin = builder.atomic_rmw("add", following, step, "monotonic")
    with builder.if_then(builder.icmp_signed(">=", begin, count)):
        builder.ret_void()
    end = builder.add(begin, step)
    end = builder.select(builder.icmp_signed("<", end, count), end, count)
    status, _ = context.call_conv.call_function(builder, loop, types.none, kinds, [begin, end, *args])
    with builder.if_then(status.is_error):
        builder.store(cgutils.true_bit, failed)
    builder.branch(head)
    return work


@intrinsic
def _fails(_: Any, parallel: Any, team: Any, loop: Any, count: Any, step: Any, args: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        shared = cgutils.pack_struct(builder, [*given[2:], cgutils.intp_t(0), cgutils.false_bit])
        frame, number = cgutils.alloca_once_value(builder, shared), ir.IntType(32)
        work = _worker(context, builder.module, frame.type, (types.intp, types.intp, *args))
        start = ir.FunctionType(ir.VoidType(), [work.type, frame.type, number, number]).as_pointer()
        builder.call(builder.inttoptr(given[0], start), [work, frame, builder.trunc(given[1], number), number(0)])
        return builder.load(cgutils.gep_inbounds(builder, frame, 0, 5))

    return types.boolean(*(types.intp,) * 5, args), generate


@kernel
def in_team(parallel: int, team: int, loop: int, count: int, step: int, args: Any) -> None:
    """`parallel` and `loop` are the addresses of `GOMP_parallel` and of a kernel."""
    if _fails(parallel, team, loop, count, step, args):
        raise MemoryError  # nothing else in a kernel can fail
