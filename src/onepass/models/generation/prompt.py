"""Compiling the blocks of a prompt's pass, which fill a cache of keys and values.

A block indexes that cache by its own number, for which each would be compiled again. So the compiled block gets a
stand-in, which keeps its update and ignores the number, and the real cache takes that update afterwards.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from onepass.models import graphs
from onepass.models.generation.cache import fill, is_simple


class NeedsTheCache(Exception):
    """A block did more with its cache than to update it once."""


class _Deferred(DynamicCache):
    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, Tensor]] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if key_states.dim() != 4 or value_states.dim() != 4:
            raise NeedsTheCache
        keys, values = (each.clone(memory_format=torch.contiguous_format) for each in (key_states, value_states))
        self.updates.append((keys, values))
        return key_states, value_states  # as an empty layer does

    @property
    def layers(self) -> Any:  # type: ignore[override]
        raise NeedsTheCache


def layer_to_fill(block: nn.Module, cache: Any) -> int | None:
    """The first empty layer of a cache of only keys and values, if that is the block's by transformers' numbering."""
    if not is_simple(cache) or cache.layers[-1].is_initialized:
        return None
    number = next(number for number, layer in enumerate(cache.layers) if not layer.is_initialized)
    own = {vars(module).get("layer_idx") for module in (block, *block.children())} - {None}
    return number if own == {number} else None


def call(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], cache: Any, layer: int) -> Any:
    """`run(*args, **kwargs)`, among which is `cache`. If it raises `NeedsTheCache`, that is as it was."""
    deferred = _Deferred()
    result = run(
        *(deferred if each is cache else each for each in args),
        **{name: deferred if each is cache else each for name, each in kwargs.items()},
    )
    if len(deferred.updates) > 1 or (isinstance(result, tuple) and any(each is deferred for each in result)):
        raise NeedsTheCache
    for keys, values in deferred.updates:  # as `update` would, less a copy of each
        own = cache.layers[layer]
        # A sliding layer starts with a blocking copy, which on this stream would wait for the block's kernels.
        blocks = keys.is_cuda and own.is_sliding
        with torch.cuda.stream(graphs.side_stream(keys.device, "copies")) if blocks else nullcontext():
            own.lazy_initialization(keys, values)
        fill(own, keys, values, keys.shape[2])
    return result
