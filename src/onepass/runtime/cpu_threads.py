"""Spreading serial Numba loops over PyTorch's threads.

Numba's own threading layers are not used: the OpenMP one kills forked DataLoader workers, and the workqueue one aborts
when two threads call at once.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from onepass.runtime import control, device, layout

_TASK_WORK = 1 << 17  # simple element operations that are worth waking a thread for
_TASKS_PER_THREAD = 4  # evens out threads that start late or meet slow rows

# PyTorch's OpenMP threads spin for milliseconds after each of its ops. Joining their team uses that time, where a
# second pool would fight them for the cores. The pool serves builds without this entry point (Windows), and forked
# processes, in which OpenMP would wait for ever for its parent's threads.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), f"onepass-{process}")


def spread(loop: Any, count: int, work: int, *args: Any) -> None:
    """Run `loop(begin, end, *args)` over `range(count)`, where one item costs about `work` element operations."""
    team = torch.get_num_threads()
    tasks = max(1, min(count, count * work // _TASK_WORK, team * _TASKS_PER_THREAD))
    threads = min(team, tasks)
    if control.current.get() is not None:
        reason = "PyTorch's threads, as far as the work fills them"
        control.note_kernel(loop.__name__, reason, {"items": count, "threads": threads})
    if threads == 1:
        loop(0, count, *args)
        return
    step = layout.cdiv(count, tasks)
    starts = iter(range(0, count, step))  # shared: the GIL hands each start to one thread
    failures: list[BaseException] = []

    def drain(_: object) -> None:
        try:
            for begin in starts:
                loop(begin, min(begin + step, count), *args)
        except BaseException as failure:  # ctypes would print it and go on
            failures.append(failure)

    if _openmp_parallel is not None and os.getpid() == device.IMPORTING_PROCESS:
        # Always the whole team: OpenMP ends and restarts threads whenever a team changes size.
        _openmp_parallel(_Callback(drain), None, team, 0)
    else:
        list(_pool(os.getpid()).map(drain, range(threads)))
    if failures:
        raise failures[0]
