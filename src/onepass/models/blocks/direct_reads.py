"""Finding, from their bytecode, the modules that use a layer's weight themselves, and so need it in floats."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from onepass.models.names import ancestry

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ALLOWED = ("dtype", "device", "shape")  # which an 8-bit weight has too


def _reachable(cls: Any) -> Iterator[CodeType]:
    """The code of `forward`, and of the methods that it names, however indirectly."""
    names, pending = {"forward"}, ["forward"]
    while pending:
        name = pending.pop()
        methods = [vars(base).get(name) for base in cls.__mro__ if base is not nn.Module]
        methods = [inspect.unwrap(getattr(method, "fget", method)) for method in methods]
        codes = [method.__code__ for method in methods if isinstance(method, FunctionType)]
        while codes:
            yield (code := codes.pop())
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            pending += set(code.co_names) - names
            names.update(code.co_names)


@cache
def _weights_read(cls: Any) -> set[str]:
    """For each `x.a.b.weight` whose values the forward uses, "a.b"; or "" if no attribute says whose weight it is."""
    found: set[str] = set()
    if cls in (nn.TransformerEncoderLayer, nn.TransformerEncoder):  # only on a path that `fuse_blocks` turns off
        return {"self_attn.out_proj"}
    for code in _reachable(cls):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        attributes: list[Any] = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
        for end, name in enumerate(attributes):
            if name == "weight" and attributes[end + 1] not in _ALLOWED:
                start = next(i for i in range(end, 0, -1) if attributes[i - 1] is None)
                own = start == end and steps[start - 1].argval == "self"
                if not own and steps[start - 2].argval != "isinstance":  # T5 asks whether it is a tensor at all
                    found.add(".".join(attributes[start:end]))
    return found


def read_directly(modules: Mapping[str, nn.Module], name: str) -> str | None:
    """If a module above the layer `name` reads its weight, a reason that says which."""
    while name.endswith(".base_layer"):  # a wrapper of PEFT's passes its `weight` on
        name = name.removesuffix(".base_layer")
    line = ancestry(name)[:-1]
    parent = next((above for above in reversed(line) if not isinstance(modules[above], _LISTS)), None)
    for above in line:
        cls: Any = type(modules[above])
        if cls.__module__.startswith("peft."):  # which reads it only to merge, or for DoRA
            continue
        if any(f".{name}".endswith(f".{path}") if path else above == parent for path in _weights_read(cls)):
            return f"{cls.__name__} reads its weight directly"
    return None
