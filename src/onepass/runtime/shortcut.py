"""Repeating a call whose like has been seen: no checks, no planning, and hardly more than the launch."""

from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onepass.runtime import control
from onepass.runtime.operator import Operator, is_plain, transformed, wants_grad, watched

_CAPACITY = 1024  # kinds of call for each function; past it they are learnt afresh

Tensors = tuple[Any, ...]
_guards: Any = torch._C._dynamo.guards
_function_mode = torch._C._is_torch_function_mode_enabled


def _guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Dynamo's test that tensors are like these: class, dtype, device, sizes, strides and `requires_grad`.

    It also compares dispatch keys, which change under autocast, dispatch modes, tracers and `torch.func`.
    """
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _maker(result: Tensor | None) -> Callable[[], Tensor] | None:
    """Allocates the like of `result`, on the current device. These are Inductor's allocators, twice as quick."""
    if result is None:
        return None
    empty = _guards._empty_strided_cuda if result.is_cuda else _guards._empty_strided_cpu
    return partial(empty, tuple(result.shape), result.stride(), result.dtype)


class Shortcut:
    """`shortcut(tensors, options)` is `operator(*settle(*tensors, *options))`.

    `settle` makes the checks, and may depend on nothing but the options, the tensors' layouts, autocast and the
    gradient mode. The operator takes its tensors first and returns a tuple, and its kernel backends bind.
    """

    def __init__(self, operator: Operator, settle: Callable[..., tuple[Any, ...]] = lambda *args: args) -> None:
        self._operator, self._settle = operator, settle
        self._known: dict[tuple[Any, ...], list[tuple[Callable[..., bool], Callable[..., Any]]]] = {}
        self._count = 0

    def __call__(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        if torch.compiler.is_compiling() or forward_ad._current_level >= 0 or _function_mode():
            return self._operator(*self._settle(*tensors, *options))
        try:
            given: list[Any] = []
            absent = 0
            for tensor in tensors:
                absent *= 2
                if tensor is None:
                    absent += 1
                else:
                    given.append(None if tensor.is_nested else tensor)  # a nested one would crash the guard
            key = options, absent, tensors[0].shape, torch.is_grad_enabled(), control.current.get()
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
        self._known.setdefault(key, []).append((_guard(given), repeat))
        return repeat(*tensors)

    def _repeatable(self, tensors: Tensors, given: list[Any], args: tuple[Any, ...]) -> bool:
        if transformed() or watched() or (self._operator.is_backward and wants_grad(*given)):
            return False
        distinct = len(set(map(id, given))) == len(given)  # which a guard insists on
        return distinct and all(map(is_, tensors, args)) and all(map(is_plain, given))

    def _bound(self, bind: Callable[..., Any], tensors: Tensors, settings: tuple[Any, ...]) -> Callable[..., Any]:
        operator, index = self._operator, tensors[0].get_device()
        results = operator.allocate(*tensors, *settings)
        fill, makers = bind(*tensors, *settings, *results), [_maker(result) for result in results]

        def repeat(*tensors: Tensor | None) -> Any:
            if index >= 0 and torch._C._cuda_getDevice() != index:
                return operator.run(*tensors, *settings)
            results = tuple([make and make() for make in makers])
            fill(*tensors, *results)
            return results

        return (lambda *tensors: operator.apply(*tensors, (repeat, settings))) if wants_grad(*tensors) else repeat
