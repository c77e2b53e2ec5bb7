"""What a caller can say about, or learn of, the calls in a block: `backend` and `explain`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from onepass.runtime.checks import shown

BACKENDS = ("triton", "numba", "reference")


@dataclass(frozen=True)
class KernelRun:
    """One launch: the kernel's name, its configuration and why that was chosen."""

    name: str
    config: Mapping[str, Any]
    reason: str


@dataclass(frozen=True)
class Call:
    """One operator call: its backend, why that was chosen, and what it launched."""

    op: str
    backend: str
    reason: str
    kernels: list[KernelRun] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    """What `explain` saw. Print it, or read `calls`."""

    calls: list[Call] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for call in self.calls:
            lines.append(f"{call.op}: {call.backend} ({call.reason})")
            for kernel in call.kernels:
                config = ", ".join(f"{name}={value}" for name, value in kernel.config.items())
                lines.append(f"  {kernel.name}({config}): {kernel.reason}")
        return "\n".join(lines) or "no onepass operator was called"


@dataclass(frozen=True)
class Control:
    forced: str | None = None
    explanation: Explanation | None = None
    plan: Hashable = None  # of the GEMM, in the place of the planner's: for the sweep and the tests


# None outside `backend` and `explain`, so that an ordinary call pays for one look-up.
current: ContextVar[Control | None] = ContextVar("onepass_control", default=None)


@contextmanager
def under(control: Control | None) -> Iterator[None]:
    token = current.set(control)
    try:
        yield
    finally:
        current.reset(token)


def note_kernel(name: str, reason: str, config: Mapping[str, Any]) -> None:
    """Tell a running `explain`, if there is one, of a step of the current call."""
    control = current.get()
    if control is not None and control.explanation is not None and control.explanation.calls:
        control.explanation.calls[-1].kernels.append(KernelRun(name, config, reason))


def backend(name: str) -> AbstractContextManager[None]:
    """Force "triton", "numba" or "reference" on this thread's calls in the block, and on their backward passes.

    A call that the backend cannot run raises a RuntimeError.
    """
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    return under(replace(current.get() or Control(), forced=name))


def explain(op: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run `op(*args, **kwargs)` and report each backend, kernel and configuration that it used, with the reasons.

    `op` may be any callable: an onepass function, a module, or a function that also runs a backward pass.
    """
    if not callable(op):
        raise TypeError(f"op must be a callable such as onepass.layer_norm, and its arguments, got {shown(op)}")
    explanation = Explanation()
    with under(replace(current.get() or Control(), explanation=explanation)):
        op(*args, **kwargs)
    return explanation
