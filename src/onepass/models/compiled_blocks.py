"""Compiling each kind of repeated block once, for all blocks of that kind."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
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
        self.forward, self.step = (self._compiled(cls, title, dynamic) for title in ("forward", "step"))

    def _compiled(self, cls: type[nn.Module], title: str, dynamic: bool | None) -> Callable[..., Any]:
        def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return cls.forward(block, *args, **kwargs)

        # Dynamo counts compilations and tracks sizes by code object, and classes may share that of a decorator.
        forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}.{title}")
        return torch.compile(forward, backend=self._backend, dynamic=dynamic)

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
    from onepass.models.generation import stand_ins

    if kind.needs_its_cache or len(caches) > 1:
        return None
    (given,) = caches
    serve, compiled = (stand_ins.step, kind.step) if stand_ins.is_fixed(given) else (stand_ins.prompt, kind.forward)

    def run(stand_in: Any) -> Any:
        options = {name: stand_in if each is given else each for name, each in kwargs.items()}
        return compiled(block, *(stand_in if each is given else each for each in args), **options)

    try:
        return serve(run, block, given)
    except stand_ins.NeedsTheCache:
        kind.needs_its_cache = True
        return None
