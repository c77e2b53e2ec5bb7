"""`onepass.compile`: choosing what to compile and what to capture."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from onepass.models import generation
from onepass.models.names import checked_model, dotted
from onepass.models.report import Report
from onepass.nn import swapping
from onepass.nn.linear import QuantLinear


@cache
def _compiled(cls: type[nn.Module], dynamic: bool | None) -> Callable[..., Any]:
    """One function for a kind of block, so that all its blocks share each compilation."""
    from onepass import fusion

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        print(f"onepass: compiling {cls.__name__} ...", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        try:
            return fusion.backend(module, inputs)
        finally:
            print(f" {time.perf_counter() - start:.0f} s", file=sys.stderr)

    return torch.compile(cls.forward, backend=backend, dynamic=dynamic)


def _forward(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pickles name this. A cache is indexed by the block's number, for which each block would be compiled again."""
    if torch.compiler.is_compiling() or any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())):
        return None
    kind: Any = type(block)
    return _compiled(kind, block._dynamic_shapes)(block, *args, **kwargs)


def _repeated_blocks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of module lists that have a sibling of their class, and hold 8-bit layers."""
    kinds = [type(child) for child in module.children()] if isinstance(module, (nn.ModuleList, nn.Sequential)) else []
    for name, child in module.named_children():
        repeated = kinds.count(type(child)) > 1 and not isinstance(child, (nn.ModuleList, QuantLinear))
        if repeated and any(isinstance(inner, QuantLinear) for inner in child.modules()):
            yield dotted(path, name), child
        else:
            yield from _repeated_blocks(child, dotted(path, name))


def compile(model: nn.Module, *, dynamic: bool | None = None, quantize_head: bool = False) -> Report:
    """Make a converted model quicker through its own `forward` and `generate`, in place. Returns a report.

    Each kind of repeated block that `quantize_model` did not fuse is compiled at its first call, by the "onepass"
    backend; `dynamic` is as for `torch.compile`. On a GPU, transformers' `generate` replays a CUDA graph for each
    token. `quantize_head` gives those graphs an INT8 copy of the model's head.
    """
    checked_model(model)
    for name, value, allowed in (
        ("dynamic", dynamic, (None, False, True)),
        ("quantize_head", quantize_head, (False, True)),
    ):
        if not any(value is each for each in allowed):
            raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {value!r}")
    generators = generation.generating(model)
    if quantize_head and not any(isinstance(each.get_output_embeddings(), nn.Linear) for each in generators.values()):
        raise ValueError("quantize_head must be False for a model that has no generate with a linear head")
    report = Report()
    for name, block in _repeated_blocks(model):
        if "_fusion" in vars(block):
            report.left[name] = "it is fused already, without compiling"
        elif swapping.has_foreign_forward(block) or (
            swapping.is_swapped(block) and "_dynamic_shapes" not in vars(block)
        ):
            report.left[name] = "its forward has been replaced"
        else:
            vars(block)["_dynamic_shapes"] = dynamic
            swapping.swap(block, _forward)
            report.swapped[name] = "compiled at its first call without a cache of keys and values"
    for name, generator in generators.items():
        if (reason := generation.obstacle(generator)) is not None:
            report.left[name] = f"generate runs as before, because {reason}"
        else:
            generation.speed_up(generator, quantize_head)
            report.swapped[name] = "on a GPU, generate replays a captured step" + ", with an INT8 head" * quantize_head
    if not report.swapped and not report.left:
        report.left[""] = "it has no generate, and no repeated blocks with 8-bit layers: call quantize_model first"
    report._classes = {name: type(model.get_submodule(name)).__name__ for name in report.swapped | report.left}
    return report
