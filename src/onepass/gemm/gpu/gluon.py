"""Whether the Hopper kernel can be used. Gluon is experimental, so another Triton release can fail to build it."""

from collections.abc import Callable

import triton

from onepass.runtime import backends
from onepass.runtime.gpu.building import hopper_failure

failure: str | None = None  # once there is one, every GEMM takes the portable kernel


def usable() -> bool:
    return failure is None and not triton.knobs.runtime.interpret


def builds(build: Callable[[], object]) -> bool:
    """Whether `build` works. If Triton is at fault this warns; any other error, as of a signal handler, is raised."""
    global failure
    if (found := hopper_failure(build)) is not None:
        failure = found
        backends.warn_once(f"onepass.scaled_linear is using its slower portable kernel, because {failure}")
    return found is None
