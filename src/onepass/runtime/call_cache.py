"""Cache validated, bound launches by call signature, so that a repeated call costs little more than its launch."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, Protocol

import torch
from torch import Tensor

from onepass.runtime import cached_call, control
from onepass.runtime.cached_call import CachedCall, Fill
from onepass.runtime.compat import pytorch
from onepass.runtime.compat.pytorch import FastPath, is_plain, transformed, watched
from onepass.runtime.gradients import Gradient, SpecifiedGradient, Tensors, wants_grad

_CAPACITY = 2048  # signatures for each function, of about 4 KB each; past it, each new one replaces the oldest
RECENT = 8  # calls that are tried in turn for one size and one set of options, before the whole signature is looked up

_compiling = torch.compiler.is_dynamo_compiling


class Cacheable(Protocol):
    """An `Operator` with records, whose tensors come first and whose kernel backends bind; or several acting as one."""

    title: str
    gradient: Gradient | None
    is_backward: bool

    @property
    def allocate(self) -> Callable[[Any], Any]: ...
    @property
    def binder(self) -> Callable[[torch.device], Callable[[Any, Any], Fill] | None]: ...
    def __call__(self, *args: Any) -> Any: ...


def remember(table: OrderedDict[Any, Any], key: Any, value: Any) -> None:
    table[key] = value
    if len(table) > _CAPACITY:
        table.popitem(last=False)


def cacheable(operator: Cacheable, given: list[Tensor], fast: FastPath) -> bool:
    """Whether a call on these tensors, in the thread's present state, may skip the operator."""
    controlled = control.current.get()
    if torch.compiler.is_compiling() or transformed() or watched() or (controlled and controlled.explanation):
        return False
    if operator.is_backward and wants_grad(*given):
        return False
    distinct = len(set(map(id, given))) == len(given)  # which a guard insists on
    first, *_ = given
    return distinct and all(map(is_plain, given)) and (not first.is_cuda or first.get_device() == fast.current_gpu())


class CallCache:
    """`cache.call(tensors, options)` is `operator(*validate(*tensors, *options))`, as a tuple.

    `validate` makes the checks and gives the operator's record. It may depend on nothing but the options, the tensors'
    layouts, autocast and the gradient mode. A call that records a gradient gives None for results that have none.
    """

    def __init__(self, operator: Cacheable, validate: Callable[..., Any]) -> None:
        self._operator, self._validate = operator, validate
        self._recent: OrderedDict[tuple[Any, ...], tuple[CachedCall, ...]] = OrderedDict()
        self._by_signature: OrderedDict[tuple[Any, ...], CachedCall] = OrderedDict()

    def call(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        if _compiling():
            return self._operator(*self._validate(*tensors, *options))
        try:
            recent = self._recent.get(key := (options, tensors[0].numel()), ())
        except (AttributeError, TypeError, RuntimeError):  # no dense tensor, or an unhashable option
            return self._operator(*self._validate(*tensors, *options))
        for cached in recent:
            if results := cached(*tensors):
                return results
        return self._miss(tensors, options, key, recent)

    def for_options(self, options: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], Any]:
        """`call`, for a caller whose tensors seldom change their layout. It tries the last cached call first."""
        last: Sequence[CachedCall] = ()

        def call(tensors: tuple[Any, ...]) -> Any:
            nonlocal last
            if _compiling():
                return self.call(tensors, options)
            for cached in last:
                if results := cached(*tensors):
                    return results
            results, (first, *_) = self.call(tensors, options), tensors
            last = self._recent.get((options, first.numel()), ())[:1] if is_plain(first) else ()
            return results

        return call

    def _miss(
        self, tensors: tuple[Any, ...], options: tuple[Any, ...], key: tuple[Any, ...], recent: Sequence[CachedCall]
    ) -> Any:
        args, fast = self._validate(*tensors, *options), pytorch.FAST
        given = [tensor for tensor in tensors if tensor is not None]
        if fast is None or not (all(map(is_, tensors, args)) and cacheable(self._operator, given, fast)):
            return self._operator(*args)
        signature = options, *[(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in given]
        cached = self._by_signature.get(signature)
        if cached is None or not (results := cached(*tensors)):
            cached, results = self._bind(args, tensors, given, fast)
            if cached is None:
                return self._operator(*args)
            remember(self._by_signature, signature, cached)
        remember(self._recent, key, (cached, *recent[: RECENT - 1]))
        return results

    def _bind(
        self, args: Any, tensors: tuple[Any, ...], given: list[Tensor], fast: FastPath
    ) -> tuple[CachedCall | None, Tensors | None]:
        """A cached call for `args`, and the results of this one; or neither."""
        operator, (first, *_) = self._operator, given
        if (bind := operator.binder(first.device)) is None:
            return None, None
        results, arguments = operator.allocate(args), cached_call.presence(args._fields, tensors)
        fill = bind(args, results)
        if operator.gradient is None or not wants_grad(*given):
            cached = cached_call.guarded(arguments, given, fill, results, fast)  # which refuses a freed storage
            fill(*tensors, *results)
            return cached, tuple(results)
        if not isinstance(operator.gradient, SpecifiedGradient):
            return None, None
        run, names = cached_call.unguarded(arguments, fill, results, fast), cached_call.present_names(arguments)
        if (recording := operator.gradient.around(run, args, names, operator.title, fast)) is None:
            return None, None
        apply, count = recording
        padding = len(results) - count
        del results  # the call allocates its own
        cached = cached_call.guarding(arguments, given, apply, fast, padding=padding)
        return cached, apply(*given) + (None,) * padding
