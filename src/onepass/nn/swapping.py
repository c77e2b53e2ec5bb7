"""Giving one module another forward. Its class stays as it is, since other libraries look modules up by theirs."""

import copy
import inspect
import weakref
from collections.abc import Callable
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
            raise ReferenceError("the module of this forward is gone: keep it, and copy it with copy.deepcopy")
        return module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles then belong to the copy of the module."""
        return type(self), (self.module(), self.function)

    def rebound(self, module: Module) -> Self:
        return type(self)(module, self.function)


class Forward(Method):
    """`function(module, args, kwargs)`, or the class's forward where that gives None. It has the latter's signature."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._owner()
        if module is None:
            module = self.module()  # which raises
        result = self.function(module, args, kwargs)
        return type(module).forward(module, *args, **kwargs) if result is None else result

    @property
    def __wrapped__(self) -> MethodType:
        module = self.module()
        return MethodType(type(module).forward, module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


def _slot(module: Module) -> str:
    """Where its forward is kept. accelerate's hooks take the usual place, and call what they found there."""
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def is_swapped(module: Module) -> bool:
    return isinstance(vars(module).get(_slot(module)), Forward)


def has_foreign_forward(module: Module) -> bool:
    """Whether another library has replaced its forward with more than a hook of accelerate's."""
    forward = vars(module).get(_slot(module))
    return not (forward is None or isinstance(forward, Forward) or forward == MethodType(type(module).forward, module))


def is_wrapped(module: Module) -> bool:
    """Whether other code runs in the place of its forward, as offloading does."""
    attributes = module.__dict__
    if "forward" not in attributes or type(attributes["forward"]) is Forward:
        return False
    return "_hf_hook" in attributes or has_foreign_forward(module)  # a removed hook leaves the class's method behind


def is_observed(module: Module) -> bool:
    """Whether anything would notice that it was not called."""
    return modules.has_forward_hooks(module) or ("forward" in module.__dict__ and is_wrapped(module))


def swap(module: Module, function: Callable[..., Any]) -> None:
    """From now on, `function(module, args, kwargs)` takes the module's calls. Pickles name it."""
    vars(module)[_slot(module)] = Forward(module, function)
    vars(module)[modules.REPLICATE] = Method(module, _replica)
    if not hasattr(module, "__prepare_scriptable__"):
        vars(module)["__prepare_scriptable__"] = Method(module, _scriptable)


def _replica(module: Module) -> Module:
    replica = getattr(type(module), modules.REPLICATE)(module)
    methods = {name: value for name, value in vars(module).items() if isinstance(value, Method)}
    vars(replica).update({name: method.rebound(replica) for name, method in methods.items()})
    return replica


def _scriptable(module: Module) -> Module:
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, Method):
            del vars(twin)[name]
    return twin
