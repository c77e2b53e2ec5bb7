"""Loading the CPU backend: whether Numba works, and no fork while it is at work. This file does not import Numba."""

import importlib
import os
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from onepass.runtime.compat import INTERFACE_ERRORS

# Held while kernels are imported or compiled. A child that was forked meanwhile would wait for ever for the locks of a
# thread that it does not have, so a fork waits for this one.
loading = threading.RLock()
held_across_forks: list[AbstractContextManager[Any]] = [loading]
_held = ExitStack()


def _before_fork() -> None:
    for lock in held_across_forks:
        _held.enter_context(lock)


def _after_fork() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def obstacle() -> str | None:
    """Why the installed Numba cannot run our kernels, or None if it can."""
    step = "importing it"
    try:
        with loading:
            importlib.import_module("numba")
            trial = importlib.import_module("onepass.runtime.cpu.trial")
            step = "a trial kernel"
            trial.run()
    except INTERFACE_ERRORS as error:
        return f"{step} failed: {error}"
    return None
