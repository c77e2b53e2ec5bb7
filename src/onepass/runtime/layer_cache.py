"""Cache a layer's calls apart from the number of rows of its input, which a server meets anew with every request."""

from collections import OrderedDict
from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor

from onepass.runtime import cached_call
from onepass.runtime.cached_call import CachedCall, Fill
from onepass.runtime.call_cache import RECENT, Cacheable, CallCache, cacheable, remember
from onepass.runtime.compat import pytorch
from onepass.runtime.compat.pytorch import PLAIN_TYPES, FastPath
from onepass.runtime.gradients import Tensors

# Binds a call that has another number of rows than the one it was made from; None where that needs a whole binding.
Rebind = Callable[[int], Fill | None]
_compiling = torch.compiler.is_dynamo_compiling


class LayerCache:
    """As `CallCache`, but a new number of rows needs no checks and no new guard.

    The first tensor is the input, and the second a weight. Each result has the input's leading sizes, and none has a
    gradient. `validate` must not depend on those sizes, as long as the input is contiguous and has from 1 to
    `most_values` values. `rebinder(args, results)` may give a quicker way to bind than the operator's own.
    """

    def __init__(
        self,
        operator: Cacheable,
        validate: Callable[..., Any],
        rebinder: Callable[[Any, Any], Rebind | None],
        most_values: int,
    ) -> None:
        self._operator, self._validate, self._rebinder, self._most_values = operator, validate, rebinder, most_values
        self._other_layouts = CallCache(operator, validate).call
        self._layers: OrderedDict[tuple[Any, ...], tuple[CachedCall, ...]] = OrderedDict()
        self._runs: OrderedDict[tuple[object, torch.Size], Callable[..., Tensors]] = OrderedDict()

    def call(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        if _compiling():
            return self._operator(*self._validate(*tensors, *options))
        try:
            recent = self._layers.get(key := (options, tensors[1].shape), ())
        except (AttributeError, TypeError, RuntimeError):  # no dense tensor, or an unhashable option
            return self._operator(*self._validate(*tensors, *options))
        for cached in recent:
            if results := cached(*tensors):
                return results
        (input, *_), fast = tensors, pytorch.FAST
        dense = type(input) in PLAIN_TYPES and input.layout is torch.strided and not input.is_nested
        if fast is not None and dense and self._suits(input):
            if (layer := self._for_any_rows(tensors, options, fast)) is not None and (results := layer(*tensors)):
                remember(self._layers, key, (layer, *recent[: RECENT - 1]))
                return results
        return self._other_layouts(tensors, options)

    def _suits(self, input: Tensor) -> bool:
        return input.is_contiguous() and 0 < input.numel() <= self._most_values

    def _for_any_rows(self, tensors: tuple[Any, ...], options: tuple[Any, ...], fast: FastPath) -> CachedCall | None:
        operator, args = self._operator, self._validate(*tensors, *options)
        first, *_ = given = [tensor for tensor in tensors if tensor is not None]
        if not (all(map(is_, tensors, args)) and cacheable(operator, given, fast)):
            return None
        if (bind := operator.binder(first.device)) is None:
            return None
        # The functions below hold no tensor, or the cache would keep it alive.
        like = operator.allocate(args)
        rebind, arguments = self._rebinder(args, like), cached_call.presence(args._fields, tensors)
        make_args, settings, make_results = args._make, args[len(tensors) :], like._make
        columns = [None if result is None else (result.shape[-1], result.dtype) for result in like]
        runs, layer = self._runs, object()

        def bind_and_run(input: Tensor, *others: Tensor) -> Tensors | None:
            if not self._suits(input):
                return None
            shape, remaining = input.shape, iter((input, *others))
            tensors, leading = [next(remaining) if there else None for _, there in arguments], shape[:-1]
            results = make_results([each and _rows(input, leading, *each) for each in columns])
            fill = (rebind and rebind(leading.numel())) or bind(make_args([*tensors, *settings]), results)
            fill(*tensors, *results)
            remember(runs, (layer, shape), cached_call.unguarded(arguments, fill, results, fast))
            return tuple(results)

        def run(input: Tensor, *others: Tensor) -> Tensors | None:
            return runs.get((layer, input.shape), bind_and_run)(input, *others) if input.is_contiguous() else None

        return cached_call.guarding(arguments, given, run, fast, any_rows=True)


def _rows(like: Tensor, leading: torch.Size, width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((*leading, width), dtype=dtype)
