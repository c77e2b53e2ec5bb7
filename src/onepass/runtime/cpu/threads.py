"""Spreading serial Numba loops over PyTorch's threads.

Numba's own threading layers are not used: the OpenMP one kills forked DataLoader workers, and the workqueue one aborts
when two threads call at once.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import torch
from torch import Tensor

from onepass.runtime import compat, control, device, generated
from onepass.runtime.compat.numba import Kernel, entry_point, fingerprint, tested_numba
from onepass.runtime.compat.openmp import GOMP_PARALLEL
from onepass.runtime.cpu import startup
from onepass.runtime.cpu.pool import in_pool
from onepass.runtime.cpu.team import Split, team_call
from onepass.runtime.layout import cdiv

_TASK_WORK = 1 << 15  # simple element operations that are worth a task of their own
_TASKS_PER_THREAD = 4  # evens out threads that start late or meet slow rows
_TAPERED_TASKS = 32  # that a thread would have, if all were as short as the last
_REASON = "PyTorch's threads, as far as the work fills them"


class _Compiled:
    """A loop, compiled for the types of `args`."""

    def __init__(self, loop: Kernel, args: tuple[Any, ...]) -> None:
        self._loop, self._types = loop, tuple(map(numba.typeof, args))
        self._parallel: Callable[..., None] | None = None
        with startup.loading:
            self.serial = tested_numba(lambda: entry_point(loop, (numba.intp, numba.intp, *self._types)), loop)
            if self.serial is loop:
                loop(0, 0, *args)  # compiles it
        compat.report_failures()

    def parallel(self) -> Callable[..., None]:
        """A function of `split, args` that runs the loop over the whole range.

        PyTorch's OpenMP threads spin for milliseconds after each of its ops. Joining their team uses that time, where a
        second pool would fight them for the cores. The pool serves builds with no OpenMP (Windows), and forked
        processes, in which OpenMP would wait for ever for its parent's threads.
        """
        if GOMP_PARALLEL is None or device.FORKS:
            return self._in_pool
        if self._parallel is None:
            with startup.loading:
                self._parallel = tested_numba(partial(team_call, GOMP_PARALLEL, self._loop, self._types), self._in_pool)
            compat.report_failures()
        return self._parallel

    def _in_pool(self, split: Split, args: tuple[Any, ...]) -> None:
        threads, count, step, _ = split
        steps = range(0, count, step)
        in_pool(lambda begin: self.serial(begin, min(begin + step, count), *args), steps, min(threads, len(steps)))


_known: dict[tuple[Kernel, Hashable], _Compiled] = {}


def _compiled(loop: Kernel, args: tuple[Any, ...]) -> _Compiled:
    key = loop, fingerprint(args)
    return _known.get(key) or _known.setdefault(key, _Compiled(loop, args))


class _Team(NamedTuple):
    threads: int
    start: Callable[[tuple[Any, ...]], None]  # runs the whole range on that many threads, given the loop's `args`


class _Job:
    """A loop and its range. Every call must have `args` of the same types."""

    def __init__(self, loop: Kernel, count: int, work: int) -> None:
        self._loop, self.count = loop, count
        self.tasks = min(count, count * work // _TASK_WORK)
        self.code: _Compiled | None = None
        self.team: _Team | None = None  # of the last call

    def run(self, *args: Any) -> None:
        count, threads = self.count, torch.get_num_threads() if self.tasks > 1 else 1
        if self.code is None:
            config = {"items": count, "threads": max(1, min(threads, self.tasks))}
            control.note_kernel(self._loop.__name__, _REASON, config)
            self.code = _compiled(self._loop, args)
        if threads == 1:
            return self.code.serial(0, count, *args)
        step, least = (cdiv(count, min(self.tasks, threads * each)) for each in (_TASKS_PER_THREAD, _TAPERED_TASKS))
        # Always the whole team: OpenMP ends and restarts threads whenever a team changes size.
        self.team = team = _Team(threads, partial(self.code.parallel(), Split(threads, count, step, least)))
        return team.start(args)


@cache
def _addressing(present: tuple[bool, ...], named: bool, fixed_count: int, parallel: bool) -> generated.Factory:
    """Takes tensors, and runs a job on their addresses. `docs/architecture.md` has the time that this saves."""
    tensors, fixed = [f"tensor{i}" for i in range(len(present))], [f"fixed{i}" for i in range(fixed_count)]
    each = (f"{name}.data_ptr()" if there else "0" for name, there in zip(tensors, present, strict=True))
    addresses = f"({generated.listed(each)})"
    args = generated.listed([f"new(record, {addresses})" if named else addresses, *fixed])
    if parallel:
        repeat = f"if (team := job.team) and team.threads == threads() and not forks: return team.start(({args}))"
    else:
        repeat = f"if code := job.code: return code.serial(0, job.count, {args})"
    constants = ["job", "record", "new", "threads", "forks", *fixed]
    return generated.factory("run_on_cpu", tensors, [repeat, f"job.run({args})"], constants)


def spreading(
    loop: Kernel, count: int, work: int, like: Sequence[Tensor | None] = (), fixed: tuple[Any, ...] = ()
) -> Callable[..., None]:
    """A function that runs `loop(begin, end, *args)` over `range(count)`. An item costs `work` element operations.

    The function takes `args`, of the same types each time. Or with `like`, it takes tensors, of which the same are
    absent as of `like`. The loop then gets a tuple of their addresses, 0 for the absent, followed by `fixed`. If `like`
    is a named tuple, so are the addresses.
    """
    job = _Job(loop, count, work)
    if not like:
        return job.run
    addressing = _addressing(tuple(t is not None for t in like), hasattr(like, "_fields"), len(fixed), job.tasks > 1)
    return addressing(job, type(like), tuple.__new__, torch.get_num_threads, device.FORKS, *fixed)


def spread(loop: Kernel, count: int, work: int, *args: Any) -> None:
    """Run `loop(begin, end, *args)` over `range(count)` once. An item costs about `work` element operations."""
    if count * work < 2 * _TASK_WORK and control.current.get() is None:  # one task, which nobody asks about
        return _compiled(loop, args).serial(0, count, *args)
    _Job(loop, count, work).run(*args)
