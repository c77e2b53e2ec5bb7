"""Spreading serial Numba loops over PyTorch's threads.

Numba's own threading layers are not used: the OpenMP one kills forked DataLoader workers, and the workqueue one aborts
when two threads call at once.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import numba
import torch
from numba._dispatcher import compute_fingerprint
from torch import Tensor

from onepass.runtime import control, device
from onepass.runtime.cpu.team import in_team
from onepass.runtime.unrolled import function, listed, names

_TASK_WORK = 1 << 15  # simple element operations that are worth a task of their own
_TASKS_PER_THREAD = 4  # evens out threads that start late or meet slow rows
_REASON = "PyTorch's threads, as far as the work fills them"

# PyTorch's OpenMP threads spin for milliseconds after each of its ops. Joining their team uses that time, where a
# second pool would fight them for the cores. The pool serves builds without this entry point (Windows), and forked
# processes, in which OpenMP would wait for ever for its parent's threads.
_openmp_parallel = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), f"onepass-{process}")


class _Compiled:
    """A loop for the types of `args`, to call from Python and by its address."""

    def __init__(self, loop: Any, args: tuple[Any, ...]) -> None:
        self._kinds = tuple(map(numba.typeof, args))
        signature = (numba.intp, numba.intp, *self._kinds)
        self.alone, compiled = loop.compile(signature), loop.overloads[signature]
        self.address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    @cached_property
    def together(self) -> Callable[..., None]:
        return in_team.compile((*(numba.intp,) * 5, numba.types.BaseTuple.from_types(self._kinds)))


_known: dict[tuple[Any, bytes], _Compiled] = {}


def _compiled(loop: Any, args: tuple[Any, ...]) -> _Compiled:
    key = loop, compute_fingerprint(args)  # as Numba's own dispatch does: its types are slow to find and to hash
    return _known.get(key) or _known.setdefault(key, _Compiled(loop, args))


def spreading(
    loop: Any, count: int, work: int, like: Sequence[Tensor | None] = (), fixed: tuple[Any, ...] = ()
) -> Callable[..., None]:
    """Runs `loop(begin, end, *args)` over `range(count)`, where one item costs about `work` element operations.

    It takes `args` of the same types each time. Or it takes tensors, of which the same are absent as of
    `like`, and the loop gets a tuple of their addresses, 0 for those, and then `fixed`.
    """
    tasks = min(count, count * work // _TASK_WORK)
    code: Any = None
    last: list[tuple[int, Any]] = [(0, None)]  # the size of the team, and the call that starts it

    def run(args: tuple[Any, ...]) -> None:
        nonlocal code
        team = torch.get_num_threads() if tasks > 1 else 1
        if code is None:
            control.note_kernel(loop.__name__, _REASON, {"items": count, "threads": max(1, min(team, tasks))})
            code = _compiled(loop, args)
        if team == 1:
            return code.alone(0, count, *args)
        step = -(-count // min(tasks, team * _TASKS_PER_THREAD))
        if _openmp_parallel and not device.FORKS:
            # Always the whole team: OpenMP ends and restarts threads whenever a team changes size.
            last[0] = started = team, partial(code.together, _openmp_parallel, team, code.address, count, step)
            return started[1](args)
        starts = iter(range(0, count, step))  # shared: the GIL hands each start to one thread

        def drain(_: int) -> None:
            for begin in starts:
                code.alone(begin, min(begin + step, count), *args)

        list(_pool(os.getpid()).map(drain, range(min(team, tasks))))

    if not like:
        return lambda *args: run(args)
    addresses = listed("0" if tensor is None else f"t{i}.data_ptr()" for i, tensor in enumerate(like))
    return function(
        listed(names("t", like)), "team, start = last[0]",
        f"(start if team and team == threads() and not forks else run)((({addresses}),) + fixed)",
        run=run, fixed=fixed, last=last, threads=torch.get_num_threads, forks=device.FORKS,
    )  # fmt: skip


def spread(loop: Any, count: int, work: int, *args: Any) -> None:
    spreading(loop, count, work)(*args)
