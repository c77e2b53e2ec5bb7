"""Compiling blocks that are given a cache of keys and values: for a prompt, and within a captured step.

A block indexes that cache by its own number, for which each would be compiled again. So the compiled block gets a
stand-in for its own layer, which ignores the number.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache

from onepass.models import graphs
from onepass.models.generation.cache import FixedLayer, fill, is_simple

Run = Callable[[Any], Any]  # a compiled call of a block, with this in the place of its cache


class NeedsTheCache(Exception):
    """A block did more with its cache than to update it once. That is as it was, or can take the update again."""


class _StandIn:
    @property
    def layers(self) -> Any:
        raise NeedsTheCache


class _Deferred(_StandIn, DynamicCache):  # type: ignore[override]
    """For an empty layer, which takes the update afterwards."""

    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, Tensor]] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.updates or key_states.dim() != 4 or value_states.dim() != 4:
            raise NeedsTheCache
        keys, values = (each.clone(memory_format=torch.contiguous_format) for each in (key_states, value_states))
        self.updates.append((keys, values))
        return key_states, value_states


class _Fixed(_StandIn, Cache):  # type: ignore[override]
    def __init__(self, layer: FixedLayer) -> None:
        self._layer = layer

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._layer.update(key_states, value_states)


def _number(block: nn.Module) -> int | None:
    """Of its layer, by transformers' convention."""
    numbers = {vars(module).get("layer_idx") for module in (block, *block.children())} - {None}
    return numbers.pop() if len(numbers) == 1 else None


def _ran(run: Run, stand_in: _StandIn) -> Any:
    result = run(stand_in)
    if isinstance(result, tuple) and any(each is stand_in for each in result):
        raise NeedsTheCache
    return result


def is_fixed(cache: Any) -> bool:
    return type(cache) is Cache and bool(cache.layers) and type(cache.layers[0]) is FixedLayer


def step(run: Run, block: nn.Module, cache: Any) -> Any:
    """For a cache that `is_fixed`; None if the block has no number. A step is checked, and with it that number."""
    number = _number(block)
    return None if number not in range(len(cache.layers)) else _ran(run, _Fixed(cache.layers[number]))


def prompt(run: Run, block: nn.Module, cache: Any) -> Any:
    """None unless the block's layer is the first empty one of a simple cache."""
    if not is_simple(cache) or cache.layers[-1].is_initialized:
        return None
    number, layer = next((number, layer) for number, layer in enumerate(cache.layers) if not layer.is_initialized)
    if number != _number(block):
        return None
    result = _ran(run, deferred := _Deferred())
    for keys, values in deferred.updates:  # as `update` would, less a copy of each
        # A sliding layer starts with a blocking copy, which on this stream would wait for the block's kernels.
        blocks = keys.is_cuda and layer.is_sliding
        with torch.cuda.stream(graphs.side_stream(keys.device, "copies")) if blocks else nullcontext():
            layer.lazy_initialization(keys, values)
        fill(layer, keys, values, keys.shape[2])
    return result
