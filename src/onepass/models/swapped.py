"""The forward of a module that `accelerate` swapped: a plan for each kind of call, made from a trace of its own."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from onepass.models import calls
from onepass.models.formulas import Activation, recognise
from onepass.models.fusion import Fusion
from onepass.models.trace import PLAIN, Trace, Unknown, is_setting
from onepass.nn.swapping import swap
from onepass.runtime.compat.modules import is_tracing, without_dispatch_modes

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


_compiling, _autocast = torch.compiler.is_compiling, torch.is_autocast_enabled


class Planner:
    """Plans are kept by all that a trace depends on, so a later cast, or a new `eps`, only makes another."""

    def __init__(self, cls: type, reads: tuple[str, ...]) -> None:
        self._cls, self._reads = cls, reads
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._paths = ("__class__", "training", *(path for path in reads if path != "training"))  # two make a tuple
        self._read = attrgetter(*self._paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return planner, (self._cls, self._reads)

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A compiler fuses the original with its neighbours, and an exported program should need no kernels of ours.
        if _compiling() or is_tracing():
            return None
        try:
            given, held = (*args, *kwargs.values()) if kwargs else args, self._read(module)
            kinds: list[Any] = []
            for value in given:
                kinds.append((value.dtype, value.device) if type(value) in PLAIN else value)
            for value in held:  # a trace sees the shapes of attributes, and not those of arguments
                kinds.append((value.dtype, value.device, value.shape) if type(value) in PLAIN else value)
            key = type(module).forward, _autocast("cpu"), _autocast("cuda"), *kinds, *kwargs
            plan = self._plans.get(key)
        except (AttributeError, RuntimeError, TypeError):  # an attribute is gone or nested, or a value has no hash
            return None
        return (plan or self._learn(module, args, kwargs, held, key))(module, given + held)

    def _learn(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], held: tuple[Any, ...], key: tuple[Any, ...]
    ) -> Plan:
        values = *args, *kwargs.values(), *held
        if not all((type(value) in PLAIN and not value.is_nested) or is_setting(value) for value in values):
            return _original
        if len(self._plans) >= _CAPACITY:
            self._plans.clear()
        try:
            with without_dispatch_modes():  # selective checkpointing expects the same ops from every call
                plan = _plan(module, args, kwargs, dict(zip(self._paths, held, strict=True)))
        except Unknown:
            plan = _original
        return self._plans.setdefault(key, plan)


@cache
def planner(cls: type, reads: tuple[str, ...]) -> Planner:
    """One for all the modules of a class that read the same attributes. Pickles name this function."""
    return Planner(cls, reads)


def blank(base: Any, reads: tuple[str, ...]) -> Module:
    """Pickles of release 0.1.0 make a swapped module with this, and then give it its state."""
    module = object.__new__(base)
    swap(module, planner(base, reads).run)
    return module
