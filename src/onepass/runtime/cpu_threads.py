"""Spreading serial Numba loops over PyTorch's threads.

Numba's own threading layers are not used: the OpenMP one kills forked DataLoader workers, and the workqueue one aborts
when two threads call at once.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch

from onepass.runtime import control, device, layout

_TASK_WORK = 1 << 15  # simple element operations that are worth a task of their own
_TASKS_PER_THREAD = 4  # evens out threads that start late or meet slow rows

# PyTorch's OpenMP threads spin for milliseconds after each of its ops. Joining their team uses that time, where a
# second pool would fight them for the cores. The pool serves builds without this entry point (Windows), and forked
# processes, in which OpenMP would wait for ever for its parent's threads.
_openmp_parallel = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), f"onepass-{process}")


def spread(loop: Any, count: int, work: int, *args: Any) -> None:
    """Run a `kernel` over `range(count)`, where one item costs about `work` element operations."""
    team, tasks = torch.get_num_threads(), min(count, count * work // _TASK_WORK)
    if control.current.get() is not None:
        reason = "PyTorch's threads, as far as the work fills them"
        control.note_kernel(loop.__name__, reason, {"items": count, "threads": max(1, min(team, tasks))})
    if team == 1 or tasks <= 1:
        loop(0, 1, 0, count, count, *args)
        return
    step = layout.cdiv(count, min(tasks, team * _TASKS_PER_THREAD))
    if _openmp_parallel and os.getpid() == device.IMPORTING_PROCESS:
        loop(
            _openmp_parallel, team, 0, count, step, *args
        )  # the whole team: OpenMP restarts threads if its size changes
        return
    starts = iter(range(0, count, step))  # shared: the GIL hands each start to one thread

    def drain(_: int) -> None:
        for begin in starts:
            loop(0, 1, begin, min(begin + step, count), step, *args)

    list(_pool(os.getpid()).map(drain, range(min(team, tasks))))


def spreading(loop: Any, count: int, work: int) -> Callable[..., None]:
    return partial(spread, loop, count, work)
