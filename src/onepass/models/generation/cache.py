"""Keys and values at fixed addresses, which stand behind the caller's own `DynamicCache` while it is being extended."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer


def is_simple(cache: Any) -> bool:
    """Whether it takes nothing but the keys and values of each layer, and keeps them on their device."""
    if type(cache) is not DynamicCache or cache.offloading or not cache.layers:
        return False
    layers: list[Any] = cache.layers
    kinds = DynamicLayer, DynamicSlidingWindowLayer
    return all(type(layer) in kinds and not getattr(layer, "record_past", False) for layer in layers)


def is_plain(cache: Any) -> bool:
    """Whether it is simple, and every layer has been updated."""
    return is_simple(cache) and all(layer.is_initialized and layer.keys.dim() == 4 for layer in cache.layers)


def fill(layer: Any, keys: Tensor, values: Tensor, length: int) -> None:
    """Make a layer what it would be after its own updates with the first `length` of these, of which it gets views."""
    count = min(length, layer.sliding_window - 1) if layer.is_sliding else length
    layer.keys, layer.values = keys.narrow(2, length - count, count), values.narrow(2, length - count, count)
    if layer.is_sliding:
        layer.cumulative_length = length


class FixedLayer(StaticLayer):
    """All layers share one position, which is set from outside. A sliding window is left to the mask."""

    def __init__(self, like: Any, capacity: int, position: Tensor) -> None:
        super().__init__(max_cache_len=capacity)
        self.lazy_initialization(like.keys, like.values)
        self.cumulative_length, self._position = position.view(()), position

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        held: Any = self
        return held.keys.index_copy_(2, self._position, key_states), held.values.index_copy_(
            2, self._position, value_states
        )


class FixedCache:
    """Room for `capacity` tokens of caches like one. It holds one at a time, whose layers are then views of it."""

    def __init__(self, like: Any, capacity: int, device: torch.device) -> None:
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self._layers: list[Any] = [FixedLayer(layer, capacity, self.position) for layer in like.layers]
        self.static = Cache(layers=self._layers)
        self.nbytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in self._layers)
        self._owner: Any = lambda: None
        self._views: list[tuple[Tensor, Tensor]] = []

    def holds(self, cache: Any) -> bool:
        """False once anything else has changed it, as a beam search does."""
        return self._owner() is cache and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(cache.layers, self._views, strict=True)
        )

    def take(self, cache: Any) -> None:
        self.release()
        for ours, theirs in zip(self._layers, cache.layers, strict=True):
            end = theirs.get_seq_length()
            start = end - theirs.keys.shape[2]
            for target, source in (ours.keys, theirs.keys), (ours.values, theirs.values):
                target.zero_()  # a mask does not hide what an earlier sequence left, if that is NaN
                target[:, :, start:end] = source

    def show(self, cache: Any, length: int) -> None:
        """Make `cache` what it would be after its own updates to `length` tokens."""
        self._owner, self._views = weakref.ref(cache), []
        for ours, theirs in zip(self._layers, cache.layers, strict=True):
            fill(theirs, ours.keys, ours.values, length)
            self._views.append((theirs.keys, theirs.values))

    def release(self) -> None:
        """Give the cache that it holds copies of its own."""
        for layer in self._owner().layers if self._owner() is not None else ():
            layer.keys, layer.values = (each if each is None else each.clone() for each in (layer.keys, layer.values))
        self._owner, self._views = lambda: None, []
