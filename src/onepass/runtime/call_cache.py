"""Repeating a call whose like has been seen: no checks, no planning, and hardly more than the launch."""

from collections.abc import Callable
from operator import is_
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onepass.runtime import control, layout
from onepass.runtime.operator import is_plain, transformed, wants_grad, watched
from onepass.runtime.unrolled import function, listed, names
from onepass.runtime.wiring import Wired

_CAPACITY = 1024  # kinds of call for each function; past it they are learnt afresh

Tensors = tuple[Any, ...]
Attempt = Callable[..., Any]  # makes the call if its tensors and the thread's state are of one kind, or returns None
_guards: Any = torch._C._dynamo.guards
_compiling = torch.compiler.is_dynamo_compiling


def _guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Dynamo's test that tensors are like these: class, dtype, device, sizes, strides and `requires_grad`.

    It also compares dispatch keys, which change under autocast, dispatch modes, tracers and `torch.func`.
    """
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _attempt(tensors: Tensors, lines: list[str], **visible: Any) -> Attempt:
    """A function that runs `lines` if it is called as this call was."""
    present = {f"t{i}": tensor for i, tensor in enumerate(tensors) if tensor is not None}
    tests = [
        *(f"{name} is None" for name in names("t", tensors) if name not in present),
        *(f"type({name}) is type_{name} and not {name}.is_nested" for name in present),  # which would crash a guard
        "grad_enabled() is grad and current() == controlled and forward_ad._current_level < 0 and not function_mode()",
        f"matches({listed(present)})",
    ]
    return function(
        listed(names("t", tensors)), f"if not ({' and '.join(tests)}): return", *lines,
        matches=_guard([*present.values()]), grad_enabled=torch.is_grad_enabled, grad=torch.is_grad_enabled(),
        current=control.current.get, controlled=control.current.get(), forward_ad=forward_ad,
        function_mode=torch._C._is_torch_function_mode_enabled,
        **{f"type_{name}": type(tensor) for name, tensor in present.items()}, **visible,
    )  # fmt: skip


class Repeatable(Protocol):
    """An `Operator`, or several in a row that act as one."""

    title: str
    gradient: Any
    is_backward: bool

    @property
    def allocate(self) -> Callable[..., Any]: ...
    def binder(self, device: torch.device) -> Callable[..., Any] | None: ...
    def __call__(self, *args: Any) -> Any: ...


class CallCache:
    """`shortcut.call(tensors, options)` is `operator(*settle(*tensors, *options))`.

    `settle` makes the checks, and may depend on nothing but the options, the tensors' layouts, autocast and the
    gradient mode. The operator takes its tensors first and returns a tuple, its kernel backends bind, and any
    gradient that it has is `Wired`. Of what a trainable call returns, only the results that move are there.
    """

    def __init__(self, operator: Repeatable, settle: Callable[..., tuple[Any, ...]] = lambda *args: args) -> None:
        self._operator, self._settle = operator, settle
        self._known: dict[tuple[Any, ...], list[Attempt]] = {}
        self._count = 0

    def call(self, tensors: Tensors, options: tuple[Any, ...], last: list[Attempt] | None = None) -> Any:
        """A caller whose options never change may keep the attempt that served, in `last`, and try that first."""
        if _compiling():
            return self._operator(*self._settle(*tensors, *options))
        try:
            known = self._known.get(key := (options, tensors[0].shape), ())
        except (AttributeError, TypeError, RuntimeError):  # no dense tensor, or an unhashable option
            return self._operator(*self._settle(*tensors, *options))
        for attempt in known:
            if results := attempt(*tensors):
                if last:
                    last[0] = attempt
                return results
        args = self._settle(*tensors, *options)
        if not self._repeatable(tensors, args) or (bind := self._operator.binder(tensors[0].device)) is None:
            return self._operator(*args)
        if self._count >= _CAPACITY:
            self._known, self._count = {}, 0
        attempt, self._count = self._learn(bind, tensors, args[len(tensors) :]), self._count + 1
        self._known.setdefault(key, []).insert(0, attempt)  # the newest is tried first
        return attempt(*tensors) or self._operator(*args)

    def _repeatable(self, tensors: Tensors, args: tuple[Any, ...]) -> bool:
        controlled, given = control.current.get(), [tensor for tensor in tensors if tensor is not None]
        if torch.compiler.is_compiling() or transformed() or watched() or (controlled and controlled.explanation):
            return False
        if self._operator.is_backward and wants_grad(*given):
            return False
        distinct = len(set(map(id, given))) == len(given)  # which a guard insists on
        return distinct and all(map(is_, tensors, args)) and all(map(is_plain, given))

    def _learn(self, bind: Callable[..., Any], tensors: Tensors, settings: tuple[Any, ...]) -> Attempt:
        operator, index = self._operator, tensors[0].get_device()
        results = operator.allocate(*tensors, *settings)
        given, made = listed(names("t", tensors, "None")), listed(names("r", results, "None"))
        lines = [f"if gpu() != {index}: return operator({given} *settings)"] * (index >= 0)
        visible = {"gpu": index >= 0 and torch._C._cuda_getDevice, "operator": operator, "settings": settings}
        visible["fill"], body = bind(*tensors, *settings, *results), [f"fill({given} {made})"]
        for i, result in reversed(list(enumerate(results))):
            if result is not None:
                visible[f"make{i}"] = layout.maker(result.shape, result.stride(), result.dtype, result.device)
                body.insert(0, f"r{i} = make{i}()")
        if not (isinstance(operator.gradient, Wired) and wants_grad(*tensors)):
            return _attempt(tensors, [*lines, *body, f"return {made}"], **visible)
        learnt = operator.gradient.repeating(operator.title, body, visible, tensors, settings, results)
        apply, call = learnt or (None, f"operator({given} *settings)")
        return _attempt(tensors, [*lines, f"return {call}"], apply=apply, **visible)
