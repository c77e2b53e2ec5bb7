"""Running a compiled loop on Python threads, where PyTorch's OpenMP threads cannot be had."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from queue import SimpleQueue


class _Pool:
    """Threads that run jobs. An interrupt in `ThreadPoolExecutor.submit` could leave one of its locks held."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._size = 0

    def grow_to(self, size: int) -> None:
        while self._size < size:
            threading.Thread(target=self._serve, name="onepass", daemon=True).start()
            self._size += 1

    def _serve(self) -> None:
        while True:
            self.jobs.get()()


@cache
def _pool(process: int) -> _Pool:
    return _Pool()


def _help(
    run: Callable[[int], None], starts: Iterator[int], busy: AbstractContextManager[bool], errors: list[BaseException]
) -> None:
    with busy:
        try:
            for start in starts:
                run(start)
        except BaseException as error:
            errors.append(error)


def in_pool(run: Callable[[int], None], steps: range, threads: int) -> None:
    """Call `run` on each of `steps`, on this thread and `threads - 1` others.

    Kernels work at raw addresses, so this neither returns nor raises until the other threads have left `run`.
    """
    starts = iter(steps)  # shared: the GIL hands each start to one thread
    pool, locks = _pool(os.getpid()), [threading.Lock() for _ in range(threads - 1)]
    errors: list[BaseException] = []
    pool.grow_to(len(locks))
    try:
        for busy in locks:
            pool.jobs.put(partial(_help, run, starts, busy, errors))
        for start in starts:
            run(start)
    finally:
        while True:
            try:
                deque(starts, maxlen=0)  # a thread that comes late finds nothing left
                for busy in locks:
                    with busy:
                        pass
                break
            except BaseException as interrupt:
                errors.append(interrupt)
    if errors:
        raise errors.pop()
