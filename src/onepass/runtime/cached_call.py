"""One cached call, as generated code: it guards its tensors and the thread's state, allocates, and launches."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.runtime import checks, control, generated
from onepass.runtime.compat.pytorch import FastPath
from onepass.runtime.gradients import Tensors

# Makes the call if its tensors and the thread's state are like those that it was bound for; otherwise returns None.
CachedCall = Callable[..., Tensors | None]
Fill = Callable[..., object]  # takes an operator's tensors and then its results, and fills those in
Presence = tuple[tuple[str, bool], ...]  # the names of some tensors, and whether each is there


class _Guard(NamedTuple):
    """What the source of a guard depends on."""

    tensors: Presence
    several_gpus: bool  # of which another could be current
    grad_mode: bool | None  # None if no tensor requires a gradient


def presence(names: Sequence[str], tensors: Sequence[Tensor | None]) -> Presence:
    return tuple(zip(names, [tensor is not None for tensor in tensors], strict=False))


def present_names(tensors: Presence) -> list[str]:
    return [name for name, there in tensors if there]


def _running(tensors: Presence, results: Presence) -> tuple[list[str], list[str]]:
    """The lines that allocate the results and fill them in, and the constants that they use."""
    given, made = (generated.listed(name if there else "None" for name, there in each) for each in (tensors, results))
    lines = [*(f"{name} = new_{name}()" for name in present_names(results)), f"fill({given} {made})", f"return {made}"]
    return lines, ["fill", *(f"new_{name}" for name in present_names(results))]


def _guarded_factory(guard: _Guard, lines: list[str], used: list[str]) -> generated.Factory:
    present = present_names(guard.tensors)
    tests = [
        *(f"{name} is not None" for name, there in guard.tensors if not there),
        *{None: [], True: ["not grad_enabled()"], False: ["grad_enabled()"]}[guard.grad_mode],
        "current_control() != control or dual_level() >= 0 or function_mode()",
        f"not matches({generated.listed(present)})",
        *(f"{name}.data_ptr() < {checks.LOW_ADDRESS} and freed({name})" for name in present),
        *["current_gpu() != gpu"] * guard.several_gpus,
    ]
    nested = " or ".join(f"{name}.is_nested" for name in present)  # which would crash `matches`
    body = [
        f"try:\n    if {nested}: return None\nexcept AttributeError:  # no tensor\n    return None",
        *(f"if {test}: return None" for test in tests),
    ]
    constants = "grad_enabled current_control control dual_level function_mode matches freed current_gpu gpu".split()
    return generated.factory("cached_call", [name for name, _ in guard.tensors], body + lines, constants + used)


def _guard(arguments: Presence, given: Sequence[Tensor], fast: FastPath, any_rows: bool) -> tuple[_Guard, list[Any]]:
    """With the constants of `_guarded_factory`, in their order."""
    for name, tensor in zip(present_names(arguments), given, strict=True):
        checks.storage(name, tensor)
    (first, *_), trained = given, any(tensor.requires_grad for tensor in given)
    state = [torch.is_grad_enabled, control.current.get, control.current.get(), fast.dual_level, fast.function_mode]
    constants = [*state, fast.guard(given, any_rows), checks.is_freed, fast.current_gpu, first.get_device()]
    return _Guard(
        arguments, first.is_cuda and torch.cuda.device_count() > 1, torch.is_grad_enabled() if trained else None
    ), constants


@cache
def _unguarded_source(tensors: Presence, results: Presence) -> generated.Factory:
    return generated.factory("run", present_names(tensors), *_running(tensors, results))


@cache
def _guarded_source(guard: _Guard, results: Presence) -> generated.Factory:
    return _guarded_factory(guard, *_running(guard.tensors, results))


@cache
def _guarding_source(guard: _Guard, padding: int) -> generated.Factory:
    call = f"run({generated.listed(present_names(guard.tensors))})"
    return _guarded_factory(
        guard, [f"return {call} + ({'None, ' * padding})" if padding else f"return {call}"], ["run"]
    )


def unguarded(arguments: Presence, fill: Fill, results: Any, fast: FastPath) -> Callable[..., Tensors]:
    """Takes the present arguments alone, and gives results like these, which are a NamedTuple."""
    allocators = [fast.allocator(result) for result in results if result is not None]
    return _unguarded_source(arguments, presence(results._fields, results))(fill, *allocators)


def guarded(arguments: Presence, given: Sequence[Tensor], fill: Fill, results: Any, fast: FastPath) -> CachedCall:
    """For tensors like the present ones, which are `given`."""
    guard, constants = _guard(arguments, given, fast, False)
    allocators = [fast.allocator(result) for result in results if result is not None]
    return _guarded_source(guard, presence(results._fields, results))(*constants, fill, *allocators)


def guarding(
    arguments: Presence,
    given: Sequence[Tensor],
    run: CachedCall,
    fast: FastPath,
    *,
    padding: int = 0,
    any_rows: bool = False,
) -> CachedCall:
    """Guard `run`, which takes the present arguments, and put `padding` Nones after its results.

    With `any_rows`, the first tensor's leading sizes and its strides are left for `run` to check.
    """
    guard, constants = _guard(arguments, given, fast, any_rows)
    return _guarding_source(guard, padding)(*constants, run)
