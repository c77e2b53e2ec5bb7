"""Repeating a call whose like has been seen: no checks, no planning, and hardly more than the launch."""

from collections.abc import Callable
from operator import call, is_, itemgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onepass.runtime import control, layout
from onepass.runtime.operator import Operator, is_plain, transformed, wants_grad, watched
from onepass.runtime.wiring import Wired

_CAPACITY = 1024  # kinds of call for each function; past it they are learnt afresh

Tensors = tuple[Any, ...]
_guards: Any = torch._C._dynamo.guards
_function_mode, _grad_enabled, _control = (
    torch._C._is_torch_function_mode_enabled,
    torch.is_grad_enabled,
    control.current.get,
)


def _guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Dynamo's test that tensors are like these: class, dtype, device, sizes, strides and `requires_grad`.

    It also compares dispatch keys, which change under autocast, dispatch modes, tracers and `torch.func`.
    """
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class Shortcut:
    """`shortcut(tensors, options)` is `operator(*settle(*tensors, *options))`.

    `settle` makes the checks, and may depend on nothing but the options, the tensors' layouts, autocast and the
    gradient mode. The operator takes its tensors first and returns a tuple, its kernel backends bind, and any
    gradient that it has is `Wired`. Of what a trainable call returns, only the results that move are there.
    """

    def __init__(self, operator: Operator, settle: Callable[..., tuple[Any, ...]] = lambda *args: args) -> None:
        self._operator, self._settle = operator, settle
        self._known: dict[tuple[Any, ...], list[tuple[Callable[..., bool], Callable[..., Any]]]] = {}
        self._count = 0

    def __call__(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        if torch.compiler.is_dynamo_compiling() or forward_ad._current_level >= 0 or _function_mode():
            return self._operator(*self._settle(*tensors, *options))
        given: list[Any] = []
        absent = 0
        try:
            for tensor in tensors:
                absent *= 2
                if tensor is None:
                    absent += 1
                elif not tensor.is_nested:  # one would crash a guard
                    given += (tensor,)
            key = options, absent, len(given), tensors[0].shape, _grad_enabled(), _control()
            known = self._known.get(key, ())
        except (AttributeError, TypeError, RuntimeError):  # no dense tensor, an unhashable option, or under `explain`
            return self._operator(*self._settle(*tensors, *options))
        for matches, repeat in known:
            if matches(*given):
                return repeat(*tensors)
        args = self._settle(*tensors, *options)
        if not self._repeatable(tensors, given, args) or (bind := self._operator.binder(given[0].device)) is None:
            return self._operator(*args)
        if self._count >= _CAPACITY:
            self._known, self._count = {}, 0
        repeat, self._count = self._bound(bind, tensors, args[len(tensors) :]), self._count + 1
        self._known.setdefault(key, []).insert(0, (_guard(given), repeat))  # the newest is tried first
        return repeat(*tensors)

    def following(self, options: tuple[Any, ...]) -> Callable[[Tensors, Any], Any]:
        """For the backward of one learnt call, where the same tensors are absent each time: it tries the last kind."""
        last: Any = None

        def follow(tensors: Tensors, _: Any) -> Any:
            nonlocal last
            plain = not (_grad_enabled() or _function_mode() or _control() or forward_ad._current_level >= 0)
            if plain and not torch.compiler.is_dynamo_compiling():
                if (tried := last) is not None and tried[1](*tried[0](tensors)):
                    return tried[2](*tensors)
                pick = itemgetter(*[i for i, tensor in enumerate(tensors) if tensor is not None])
                absent = sum(2**i for i, tensor in enumerate(reversed(tensors)) if tensor is None)
                known = self._known.get((options, absent, len(pick(tensors)), tensors[0].shape, False, None), ())
                last = next(((pick, *entry) for entry in known if entry[0](*pick(tensors))), None)
            return self(tensors, options)

        return follow

    def _repeatable(self, tensors: Tensors, given: list[Any], args: tuple[Any, ...]) -> bool:
        if torch.compiler.is_compiling() or transformed() or watched():
            return False
        if self._operator.is_backward and wants_grad(*given):
            return False
        distinct = len(set(map(id, given))) == len(given)  # which a guard insists on
        return distinct and all(map(is_, tensors, args)) and all(map(is_plain, given))

    def _bound(self, bind: Callable[..., Any], tensors: Tensors, settings: tuple[Any, ...]) -> Callable[..., Any]:
        operator, index = self._operator, tensors[0].get_device()
        results = operator.allocate(*tensors, *settings)
        fill = bind(*tensors, *settings, *results)
        makers: list[Any] = [
            NoneType if t is None else layout.maker(t.shape, t.stride(), t.dtype, t.device) for t in results
        ]

        def repeat(*tensors: Tensor | None) -> Any:
            if index >= 0 and torch._C._cuda_getDevice() != index:
                return operator.run(*tensors, *settings)
            results = tuple(map(call, makers))
            fill(*tensors, *results)
            return results

        if not (isinstance(operator.gradient, Wired) and wants_grad(*tensors)):
            return repeat
        trainable = operator.gradient.repeating(operator.title, repeat, tensors, settings, len(results))
        return trainable or (lambda *tensors: operator(*tensors, *settings))
