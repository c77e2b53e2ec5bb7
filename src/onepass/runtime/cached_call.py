"""One cached call, as generated code: it guards its tensors and the thread's state, allocates, and launches."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onepass.runtime import checks, control, generated
from onepass.runtime.compat.pytorch import FastPath
from onepass.runtime.gradients import Tensors

# Makes the call if its tensors and the thread's state are like those that it was bound for; otherwise returns None.
CachedCall = Callable[..., Tensors | None]
Fill = Callable[..., object]  # takes an operator's tensors and then its results, and fills those in
Presence = tuple[tuple[str, bool], ...]  # the names of some tensors, and whether each is there


def present_names(tensors: Presence) -> list[str]:
    return [name for name, there in tensors if there]


def _running(tensors: Presence, results: Presence) -> tuple[list[str], list[str]]:
    """The lines that allocate the results and fill them in, and the constants that they use."""
    given, made = (generated.listed(name if there else "None" for name, there in each) for each in (tensors, results))
    lines = [*(f"{name} = new_{name}()" for name in present_names(results)), f"fill({given} {made})", f"return {made}"]
    return lines, ["fill", *(f"new_{name}" for name in present_names(results))]


@cache
def _unguarded_source(tensors: Presence, results: Presence) -> generated.Factory:
    return generated.factory("run", present_names(tensors), *_running(tensors, results))


@cache
def _guarded_source(tensors: Presence, results: Presence | None, on_gpu: bool) -> generated.Factory:
    """A `CachedCall`. With no `results` it hands its tensors to `run`."""
    present = present_names(tensors)
    tests = [
        *(f"{name} is not None" for name, there in tensors if not there),
        *(f"type({name}) is not type_{name} or {name}.is_nested" for name in present),  # which would crash the guard
        "grad_enabled() is not grad_mode or current_control() != control or dual_level() >= 0 or function_mode()",
        f"not matches({generated.listed(present)})",
        *(f"{name}.untyped_storage().nbytes() < bytes_{name}" for name in present),  # freed, as FSDP does
        *["current_gpu() != gpu"] * on_gpu,
    ]
    constants = ["grad_enabled", "grad_mode", "current_control", "control", "dual_level", "function_mode", "matches"]
    constants += ["current_gpu", "gpu", *(f"{kind}_{name}" for name in present for kind in ("type", "bytes"))]
    lines, used = _running(tensors, results) if results else ([f"return run({generated.listed(present)})"], ["run"])
    body = [*(f"if {test}: return None" for test in tests), *lines]
    return generated.factory("cached_call", [name for name, _ in tensors], body, constants + used)


def presence(names: Sequence[str], tensors: Sequence[Tensor | None]) -> Presence:
    return tuple(zip(names, [tensor is not None for tensor in tensors], strict=False))


def unguarded(arguments: Presence, fill: Fill, results: Any, fast: FastPath) -> Callable[..., Tensors]:
    """Takes the present arguments alone, and gives results like these, which are a NamedTuple."""
    allocators = [fast.allocator(result) for result in results if result is not None]
    return _unguarded_source(arguments, presence(results._fields, results))(fill, *allocators)


def guarded(arguments: Presence, given: Sequence[Tensor], fill: Fill, results: Any, fast: FastPath) -> CachedCall:
    """For tensors like the present ones, which are `given`."""
    first, *_ = given
    allocators = [fast.allocator(result) for result in results if result is not None]
    source = _guarded_source(arguments, presence(results._fields, results), first.is_cuda)
    return source(*_guard_constants(arguments, given, fast, False), fill, *allocators)


def guarding(
    arguments: Presence, given: Sequence[Tensor], run: CachedCall, fast: FastPath, any_rows: bool = False
) -> CachedCall:
    """Guard `run`, which takes the present arguments. With `any_rows`, it must check the first one's rows."""
    first, *_ = given
    return _guarded_source(arguments, None, first.is_cuda)(*_guard_constants(arguments, given, fast, any_rows), run)


def _guard_constants(arguments: Presence, given: Sequence[Tensor], fast: FastPath, any_rows: bool) -> list[Any]:
    """In the order of `_guarded_source`."""
    first, *_ = given
    constants: list[Any] = [torch.is_grad_enabled, torch.is_grad_enabled(), control.current.get, control.current.get()]
    constants += [
        fast.dual_level,
        fast.function_mode,
        fast.guard(given, any_rows),
        fast.current_gpu,
        first.get_device(),
    ]
    for name, tensor in zip(present_names(arguments), given, strict=True):
        constants += [type(tensor), 0 if any_rows and tensor is first else checks.stored_bytes(name, tensor)]
    return constants
