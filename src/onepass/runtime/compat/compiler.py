"""Private interfaces of PyTorch's compiler and of its dispatch modes. No public one can take their place.

Where one has changed, the import here raises, and so only `onepass.compile` and the "onepass" backend fail.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx


def flattened(values: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, a model's outputs among them, and a hashable structure with `unflatten`."""
    from torch.utils._pytree import tree_flatten

    return tree_flatten(values)


def observing(observe: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> AbstractContextManager[Any]:
    """On this thread, call `observe` with each ATen operator that is about to run, and its arguments."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            observe(operator, args, kwargs or {})
            return operator(*args, **(kwargs or {}))

    return Observer()


def is_observed() -> bool:
    """Whether a dispatch mode is active on this thread, under which nothing is compiled."""
    return torch._C._len_torch_dispatch_stack() > 0


def inductor(
    module: fx.GraphModule, inputs: Sequence[Any], rewrite: Callable[[fx.Graph], object], **options: Any
) -> Any:
    """Inductor's code for a graph from Dynamo, with `rewrite` applied to its functional ATen form.

    `options` are `torch.compile`'s. Inductor's cache then has the rewritten graph for its key. The cache in front of
    it is off, as its key would not tell this backend from Inductor's own.
    """
    from torch._functorch import config
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def rewritten(functional: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        rewrite(functional.graph)
        functional.recompile()
        return compile_fx_inner(functional, *args, **kwargs)

    patches = {**list_mode_options(options.get("mode") or "default"), **(options.get("options") or {})}
    with config.patch(enable_autograd_cache=False):
        return compile_fx(module, list(inputs), inner_compile=rewritten, config_patches=patches)


def fake_mode(values: Sequence[Any]) -> Any:
    """The mode that made these fake tensors, as a context manager."""
    return torch._guards.detect_fake_mode(values)


def real_tensors() -> AbstractContextManager[Any]:
    """For computing with values while a graph is being compiled."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()
