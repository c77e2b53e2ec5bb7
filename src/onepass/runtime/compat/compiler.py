"""Private interfaces of PyTorch's compiler and of its dispatch modes. No public one can take their place.

Where one has changed, the import here raises, and so only `onepass.compile` and the "onepass" backend fail.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx


def observing(observe: Callable[[Any, list[Tensor], list[Tensor]], None]) -> AbstractContextManager[Any]:
    """On this thread, call `observe` with each ATen operator that has run, its tensors and its results."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    def tensors(values: Any) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            results = operator(*args, **(kwargs or {}))
            observe(operator, tensors((args, kwargs)), tensors(results))
            return results

    return Observer()


def inductor(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    rewrite: Callable[[fx.Graph], object],
    sources: Iterable[Path],
    **options: Any,
) -> Any:
    """Inductor's code for a graph from Dynamo, with `rewrite` applied to its functional ATen form.

    `sources` define `rewrite`, and are part of the key of Inductor's cache. `options` are `torch.compile`'s.
    """
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass

    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    patches = {**list_mode_options(options.get("mode") or "default"), **(options.get("options") or {})}
    earlier = patches.get("post_grad_custom_pre_pass", config.post_grad_custom_pre_pass)

    class Rules(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            if earlier is not None:
                earlier(graph)
            rewrite(graph)

        def uuid(self) -> str | None:
            return digest if earlier is None else None  # which turns the cache off

    return compile_fx(module, list(inputs), config_patches={**patches, "post_grad_custom_pre_pass": Rules()})


def fake_mode(values: Sequence[Any]) -> Any:
    """The mode that made these fake tensors, as a context manager."""
    return torch._guards.detect_fake_mode(values)
