"""Compiling each kind of repeated block once, for all blocks of that kind."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx, nn

from onepass.nn import swapping
from onepass.runtime.compat import compiler


class Kind:
    """One compiled function for a class of block, and what the rules made of it."""

    def __init__(self, cls: type[nn.Module], dynamic: bool | None) -> None:
        self._name = cls.__name__
        self._graphs: dict[str, None] = {}  # in words
        self.needs_its_cache = False

        def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return cls.forward(block, *args, **kwargs)

        # Dynamo counts compilations by code object, and classes may share that of a decorator.
        forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}.forward")
        self.forward = torch.compile(forward, backend=self._backend, dynamic=dynamic)

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        from onepass import fusion

        print(f"onepass: compiling {self._name} ...", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        try:
            return fusion.compiled(module, inputs, self._rewrite)
        finally:
            print(f" {time.perf_counter() - start:.0f} s", file=sys.stderr)

    def _rewrite(self, graph: fx.Graph) -> None:
        from onepass import fusion

        fused, apart = _listed(fusion.rewrite(graph)), _listed(fusion.separate_quantizers(graph))
        self._graphs[f"  fused: {fused or 'nothing'}" + f"\n  quantisers on their own: {apart}" * bool(apart)] = None

    def described(self) -> list[str]:
        lines = [f"A compiled graph of {self._name}\n{graph}" for graph in self._graphs]
        return lines + [f"{self._name} is not compiled when it has a cache, which it reads"] * self.needs_its_cache


def _listed(counts: Counter[str]) -> str:
    return "; ".join(f"{count} x {name}" for name, count in counts.items() if count)


_kind: Callable[..., Kind] = cache(Kind)


def speed_up(block: Any, dynamic: bool | None) -> Kind:
    vars(block)["_dynamic_shapes"] = dynamic
    swapping.swap(block, _forward)
    return _kind(type(block), dynamic)


def _forward(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pickles name this."""
    if torch.compiler.is_compiling() or compiler.is_observed():
        return None
    kind = _kind(type(block), block._dynamic_shapes)
    caches = [each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")]
    if not caches:
        return kind.forward(block, *args, **kwargs)
    from onepass.models.generation import prompt

    if kind.needs_its_cache or len(caches) > 1 or (layer := prompt.layer_to_fill(block, *caches)) is None:
        return None
    try:
        return prompt.call(partial(kind.forward, block), args, kwargs, caches[0], layer)
    except prompt.NeedsTheCache:
        kind.needs_its_cache = True
        return None
