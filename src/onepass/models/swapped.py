"""The class that a swapped module gets: a subclass of its own, with the same name and another forward."""

import copy
from collections.abc import Callable
from functools import cache, wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import _disable_current_modes

from onepass.models import calls
from onepass.models.formulas import Activation, recognise
from onepass.models.fusion import Fusion
from onepass.models.trace import PLAIN, Trace, Unknown, is_setting

# Takes the module, and its arguments followed by the attributes that it reads. None leaves the call to the original.
Plan = Callable[[Module, tuple[Any, ...]], Any]
_CAPACITY = 256  # plans for each class; past it they are made afresh


def _original(module: Module, values: tuple[Any, ...]) -> None:
    return None


def _plan(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], known: dict[str, Any]) -> Plan:
    given = *args, *kwargs.values()
    positions = {path: len(given) + i for i, path in enumerate(known)}
    at, first = next(((i, v) for i, v in enumerate(given) if isinstance(v, Tensor)), (0, None))
    if first is None or first.is_nested or first.device.type not in ("cpu", "cuda"):
        return _original
    trace = Trace(module, args, kwargs, known)
    fusion = Fusion(trace, first.device) if trace.calls_children else None
    if not trace.reads.keys() <= known.keys():  # a branch that depends on attributes which no call compares
        return _original
    if fusion:
        return fusion.plan(len(given) + len(known), positions)
    form = recognise(trace)
    if isinstance(form, Activation):
        name, dtype = form.name, form.dtype
        if dtype == first.dtype:
            return lambda _, values: calls.activation(name, values[at])
        if dtype.itemsize < first.dtype.itemsize:
            return _original
        return lambda _, values: calls.activation(name, values[at].to(dtype))  # as autocast widens `pow`
    weight, bias = (positions[name] if name else 0 for name in (form.weight, form.bias))
    return lambda _, v: calls.norm(form, v[at], v[weight] if weight else None, v[bias] if bias else None)


@cache
def swapped_class(base: Any, reads: tuple[str, ...]) -> Any:
    """Plans are kept by all that a trace depends on, so a later cast, or a new `eps`, only makes another."""
    plans: dict[tuple[Any, ...], Plan] = {}
    paths = ("__class__", "training", *(path for path in reads if path != "training"))  # at least two, for a tuple
    read = attrgetter(*paths)
    compiling, tracing, autocast = torch.compiler.is_compiling, torch._C._is_tracing, torch.is_autocast_enabled

    def learn(module: Module, args: Any, kwargs: Any, values: tuple[Any, ...], key: tuple[Any, ...]) -> Plan:
        if not all((type(value) in PLAIN and not value.is_nested) or is_setting(value) for value in values):
            return _original
        if len(plans) >= _CAPACITY:
            plans.clear()
        try:
            with _disable_current_modes():  # selective checkpointing expects the same ops from every call
                plan = _plan(module, args, kwargs, dict(zip(paths, values[-len(paths) :], strict=True)))
        except Unknown:
            plan = _original
        return plans.setdefault(key, plan)

    @wraps(base.forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the original with its neighbours, and an exported program should need no kernels of ours.
        if compiling() or tracing():
            return base.forward(self, *args, **kwargs)
        try:
            given, held = (*args, *kwargs.values()) if kwargs else args, read(self)
            values = given + held
            kinds: list[Any] = []
            for value in given:
                kinds.append((value.dtype, value.device) if type(value) in PLAIN else value)
            for value in held:  # a trace sees the shapes of attributes, and not those of arguments
                kinds.append((value.dtype, value.device, value.shape) if type(value) in PLAIN else value)
            key = base.forward, autocast("cpu"), autocast("cuda"), *kinds, *kwargs
            plan = plans.get(key)
        except (AttributeError, RuntimeError, TypeError):  # an attribute is gone or nested, or a value has no hash
            return base.forward(self, *args, **kwargs)
        result = (plan or learn(self, args, kwargs, values, key))(self, values)
        return base.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Module, protocol: int) -> Any:
        return blank, (base, reads), self.__getstate__()

    def scriptable(self: Module) -> Module:
        twin = copy.copy(self)
        twin.__class__ = base
        return twin

    forward.unswapped = base  # type: ignore[attr-defined]
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__, "__doc__": base.__doc__}
    if not hasattr(base, "__prepare_scriptable__"):
        members["__prepare_scriptable__"] = scriptable
    return type(base)(base.__name__, (base,), members)


def blank(base: Any, reads: tuple[str, ...]) -> Module:
    """Pickles name this function, since a swapped class has no name of its own to be found by."""
    return object.__new__(swapped_class(base, reads))
