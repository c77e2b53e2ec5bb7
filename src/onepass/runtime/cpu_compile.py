"""Compiling Numba kernels, and showing them tensors."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from onepass.runtime.cpu_math import outline

_STAND_INS = {
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}
_INLINED = sorted(path for name in ("cpu*.py", "constants.py") for path in Path(__file__).parents[1].glob(f"*/{name}"))
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _INLINED)).hexdigest()


class _Cache(FunctionCache):
    """Numba's disk cache, less two ways of running the wrong code."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba only watches the kernel's own file, not those of the helpers that are inlined into it.
        return *super()._index_key(sig, codegen), _DIGEST

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Two processes that save at once can pair one's index with the other's code.
        found = super().load_overload(sig, target_context)
        return found if found is not None and found.signature.args == tuple(sig) else None


def _team_call(body: Any) -> Any:
    """Calls `body(begin, end, *args)` on steps of a range, from an OpenMP team, with no Python on its threads."""

    @intrinsic
    def call(typing: Any, parallel: Any, team: Any, begin: Any, end: Any, step: Any, args: Any) -> Any:
        signature = typing.resolve_function_type(types.Dispatcher(body), (types.intp, types.intp, *args), {})

        def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
            compiled, word = body.overloads[signature.args], cgutils.intp_t
            context.add_linking_libs([compiled.library])
            frame = cgutils.alloca_once_value(builder, cgutils.pack_struct(builder, [*given[2:], cgutils.false_bit]))
            work = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [frame.type]), "work")
            work.linkage = "internal"
            work.attributes.add("noinline")

            inner = ir.IRBuilder(work.append_basic_block())
            following, last, size, values, failed = (cgutils.gep_inbounds(inner, work.args[0], 0, i) for i in range(5))
            last, size, values = inner.load(last), inner.load(size), cgutils.unpack_tuple(inner, inner.load(values))
            head = work.append_basic_block()
            inner.branch(head)
            inner.position_at_end(head)
            first = inner.atomic_rmw("add", following, size, "monotonic")
            with inner.if_then(inner.icmp_signed(">=", first, last)):
                inner.ret_void()
            stop = inner.select(inner.icmp_signed("<", inner.add(first, size), last), inner.add(first, size), last)
            status, _ = context.call_internal_no_propagate(inner, compiled.fndesc, signature, [first, stop, *values])
            with inner.if_then(status.is_error):
                inner.store(cgutils.true_bit, failed)
            inner.branch(head)

            number = ir.IntType(32)
            start = ir.FunctionType(ir.VoidType(), [work.type, frame.type, number, number]).as_pointer()
            with builder.if_else(builder.icmp_signed("==", given[0], word(0))) as (alone, together):
                with alone:
                    builder.call(work, [frame])
                with together:
                    builder.call(
                        builder.inttoptr(given[0], start), [work, frame, builder.trunc(given[1], number), number(0)]
                    )
            return builder.load(cgutils.gep_inbounds(builder, frame, 0, 4))

        return types.boolean(*(types.intp,) * 5, args), generate

    return call


def kernel(function: Callable[..., Any]) -> Any:
    """For `function(begin, end, *args)`, which `cpu_threads.spread` runs.

    It is compiled on first use, with strict IEEE arithmetic, and cached on disk if any cache folder is writable.
    """
    call = _team_call(outline(function))

    def entry(parallel: int, team: int, begin: int, end: int, step: int, *args: Any) -> None:
        if call(parallel, team, begin, end, step, args):
            raise MemoryError("no memory for a kernel's working rows")  # nothing else in a kernel can fail

    entry.__name__ = entry.__qualname__ = function.__name__
    compiled = numba.njit(nogil=True, no_cfunc_wrapper=True)(entry)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)
    return compiled


def array(tensor: torch.Tensor | None) -> Any:
    """A flat NumPy view of the memory that `tensor` spans. Types that NumPy lacks travel as integers."""
    if tensor is None:
        return None
    flat = tensor.detach() if tensor.requires_grad else tensor
    if not flat.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(flat.shape, flat.stride(), strict=True))
        flat = flat.as_strided((span,), (1,))
    if flat.dtype in _STAND_INS:
        flat = flat.view(_STAND_INS[flat.dtype])
    return flat.numpy().ravel()
