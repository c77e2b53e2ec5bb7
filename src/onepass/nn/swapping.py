"""Giving one module another forward. Its class stays as it is, since other libraries look modules up by theirs."""

import copy
import weakref
from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any, Self

from torch.nn import Module

from onepass.runtime.compat import modules


class Method:
    """`function`, bound to one module. It holds that weakly, so that deleting a model frees its memory at once."""

    def __init__(self, module: Module, function: Callable[..., Any]) -> None:
        self._owner, self.function = weakref.ref(module), function

    def module(self) -> Module:
        module = self._owner()
        if module is None:
            raise ReferenceError(
                "the module of this forward or generate is gone: keep the module too, and copy it with copy.deepcopy"
            )
        return module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles then belong to the copy of the module."""
        return type(self), (self.module(), self.function)

    def rebound(self, module: Module) -> Self:
        return type(self)(module, self.function)


class Forward(Method):
    """`function(module, args, kwargs)`, or the class's forward where that gives None.

    A module holds it as the bound method `forward`. Dynamo guards on the code of a method, but on the identity of any
    other callable, and would then compile each block of a kind again.
    """

    @property
    def forward(self) -> MethodType:
        return MethodType(_with_signature_of(type(self.module()).forward), self)


@cache
def _with_signature_of(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not Forward:  # bound to the module itself, as accelerate does for mixed precision
            return original(self, *args, **kwargs)
        module = self._owner()
        if module is None:
            module = self.module()  # which raises
        result = self.function(module, args, kwargs)
        return type(module).forward(module, *args, **kwargs) if result is None else result

    forward.__name__ = "forward"  # by which pickles find it again
    return forward


def _ours(value: Any) -> Method | None:
    """What an attribute of a module is, or is a method of."""
    found = value.__self__ if type(value) is MethodType else value
    return found if isinstance(found, Method) else None


def _slot(module: Module) -> str:
    """Where its forward is kept. accelerate's hooks take the usual place, and call what they found there."""
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def is_swapped(module: Module) -> bool:
    return _ours(vars(module).get(_slot(module))) is not None


def has_foreign_forward(module: Module) -> bool:
    """Whether another library has replaced its forward with more than a hook of accelerate's."""
    forward = vars(module).get(_slot(module))
    return not (forward is None or _ours(forward) is not None or forward == MethodType(type(module).forward, module))


def is_wrapped(module: Module) -> bool:
    """Whether other code runs in the place of its forward, as offloading does."""
    attributes = module.__dict__
    if "forward" not in attributes or type(getattr(attributes["forward"], "__self__", None)) is Forward:
        return False
    return "_hf_hook" in attributes or has_foreign_forward(module)  # a removed hook leaves the class's method behind


def is_observed(module: Module) -> bool:
    """Whether anything would notice that it was not called."""
    return modules.has_forward_hooks(module) or ("forward" in module.__dict__ and is_wrapped(module))


def is_observed_beyond_its_output(module: Module) -> bool:
    """As `is_observed`, less the hooks that transformers leaves for good once it is asked for any inner result."""
    hooks = modules.only_output_hooks(module)
    if hooks is None or is_wrapped(module):
        return True
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)


def swap(module: Module, function: Callable[..., Any]) -> None:
    """From now on, `function(module, args, kwargs)` takes the module's calls. Pickles name it."""
    vars(module)[_slot(module)] = Forward(module, function).forward
    vars(module)[modules.REPLICATE] = Method(module, _replica)
    if not hasattr(module, "__prepare_scriptable__"):
        vars(module)["__prepare_scriptable__"] = Method(module, _scriptable)


def _replica(module: Module) -> Module:
    replica = getattr(type(module), modules.REPLICATE)(module)
    for name, value in vars(module).items():
        if (method := _ours(value)) is not None:
            rebound = method.rebound(replica)
            vars(replica)[name] = rebound.forward if isinstance(rebound, Forward) else rebound
    return replica


def _scriptable(module: Module) -> Module:
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if _ours(value) is not None:
            del vars(twin)[name]
    return twin
