"""The one door to private names of PyTorch, Triton and Numba, which any release may change.

There is a module for each library, so that `import onepass` loads neither compiler. Each tries its private interfaces
once, through `tested`, and has a plain substitute made of public ones. The substitute gives the same results in more
host time. `ONEPASS_FAST_PATH=0` chooses the substitutes without trying.
"""

import os
import warnings
from collections.abc import Callable
from typing import TypeVar

_Interface = TypeVar("_Interface")

FAST_PATH = os.environ.get("ONEPASS_FAST_PATH") != "0"

# What a changed interface raises. Anything else, such as a TimeoutError from a signal handler, is the caller's.
INTERFACE_ERRORS = (ImportError, AttributeError, TypeError, ValueError, LookupError, AssertionError, RuntimeError)

_failures: dict[str, str] = {}  # by library, the first that was found
_reported: set[str] = set()


class FallbackWarning(UserWarning):
    """A call took a slower path than its device normally gets. Given once for each cause."""

    __module__ = "onepass"


def tested(library: str, load: Callable[[], _Interface], plain: _Interface, *, optional: bool = True) -> _Interface:
    """What `load` returns, having fetched private names of `library` and tried them out; or `plain`, if it raises.

    An interface that is not `optional` gives more than speed, and so is loaded under `ONEPASS_FAST_PATH=0` too.
    """
    if optional and not FAST_PATH:
        return plain
    try:
        return load()
    except INTERFACE_ERRORS as error:
        _failures.setdefault(library, f"{type(error).__name__}: {error}")
        return plain


def expect(condition: bool, what: str) -> None:
    """For a `load` function, since `python -O` drops `assert`."""
    if not condition:
        raise AssertionError(f"expected that {what}")


def report_failures() -> None:
    """Warn once of each library whose interfaces failed. Calls do this, so that an import stays silent."""
    for library in _failures.keys() - _reported:
        _reported.add(library)
        warnings.warn(
            f"onepass is taking its plain path, which needs more host time, because a private interface of {library}"
            f" has changed ({_failures[library]}); a newer onepass may support this release",
            FallbackWarning,
            stacklevel=2,
        )
