"""Whether the Hopper kernel can be used. Gluon is experimental, so another Triton release can fail to build it."""

from collections.abc import Callable

import triton

from onepass.runtime import backends
from onepass.runtime.compat import INTERFACE_ERRORS

failure: str | None = None  # once there is one, every GEMM takes the portable kernel


def usable() -> bool:
    return failure is None and not triton.knobs.runtime.interpret


def _cause(error: BaseException) -> BaseException:
    """Triton wraps whatever is raised while it compiles a function."""
    while isinstance(error, triton.CompilationError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


def builds(build: Callable[[], object]) -> bool:
    """Whether `build` works. If Triton is at fault this warns; any other error, as of a signal handler, is raised."""
    global failure
    try:
        build()
        return True
    except Exception as error:
        cause = _cause(error)
    ours = type(cause) in (*INTERFACE_ERRORS, *_SUBCLASSES) or isinstance(cause, triton.TritonError)
    if not ours or _works(build):  # a fault of Triton's comes again
        raise cause
    failure = f"the Hopper kernel fails with Triton {triton.__version__} ({type(cause).__name__})"
    backends.warn_once(f"onepass.scaled_linear is using its slower portable kernel, because {failure}")
    return False


_SUBCLASSES = (ModuleNotFoundError, KeyError, IndexError, NameError, NotImplementedError)


def _works(build: Callable[[], object]) -> bool:
    try:
        build()
    except (*INTERFACE_ERRORS, NameError, triton.TritonError):
        return False
    return True
