"""Telling a kernel that this Triton cannot build from any other error. Gluon is experimental, and changes."""

from collections.abc import Callable

import triton

from onepass.runtime.compat import INTERFACE_ERRORS

_SUBCLASSES = (ModuleNotFoundError, KeyError, IndexError, NameError, NotImplementedError)


def _cause(error: BaseException) -> BaseException:
    """Triton wraps whatever is raised while it compiles a function."""
    while isinstance(error, triton.CompilationError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


def _works(build: Callable[[], object]) -> bool:
    try:
        build()
    except (*INTERFACE_ERRORS, NameError, triton.TritonError):
        return False
    return True


def hopper_failure(build: Callable[[], object]) -> str | None:
    """None if `build` works. An error that is not Triton's fault, as of a signal handler, is raised."""
    try:
        build()
        return None
    except Exception as error:
        cause = _cause(error)
    ours = type(cause) in (*INTERFACE_ERRORS, *_SUBCLASSES) or isinstance(cause, triton.TritonError)
    if not ours or _works(build):  # a fault of Triton's comes again
        raise cause
    return f"the Hopper kernel fails with Triton {triton.__version__} ({type(cause).__name__})"
