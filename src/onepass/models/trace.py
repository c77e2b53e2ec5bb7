"""Finding out what a module's forward does, by running it on empty tensors with a stand-in for `self`.

A trace holds for every input of the same dtypes and devices, for as long as the attributes that it read keep their
values. So whatever else could steer the forward, such as a shape or a value, is refused.
"""

import dis
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from operator import getitem
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from onepass.nn.swapping import has_foreign_forward
from onepass.nn.swapping import is_swapped as is_swapped
from onepass.runtime.compat.modules import children, without_dispatch_modes

PLAIN = (Tensor, torch.nn.Parameter)
CASTS = {"to", "float", "type", "type_as"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "square", "sqrt", "rsqrt", "mean", "var", "tanh", "erf"}
_KNOWN = CASTS | _ARITHMETIC | {"layer_norm", "rms_norm", "gelu", "silu", "chunk", "getitem"}
_ROUTINES = (FunctionType, BuiltinFunctionType, MethodType, partial, type)
_SETTINGS = (type(None), int, float, str, torch.dtype, *_ROUTINES)
# What these do, or find, would be missing from the trace.
_UNSEEN = {"random", "print", "isinstance", "is_tensor", "is_grad_enabled", "is_inference_mode_enabled"}


class Unknown(Exception):
    """The module cannot be swapped. The message tells the user why."""


@dataclass(eq=False)
class Node:
    """One value: an "input" or an "attribute", the result of a "child" module, or that of the torch function `op`."""

    op: str
    target: Any  # the input's position, the attribute's or child's name, or the function
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype | None = None  # None where it depends on a child
    shape: tuple[int, ...] = ()  # of an attribute


def is_setting(value: Any) -> bool:
    """Whether `value` cannot change unnoticed, and can key a cache."""
    return all(map(is_setting, value)) if isinstance(value, tuple) else isinstance(value, _SETTINGS)


def original_forward(module: Module) -> Any:
    if has_foreign_forward(module):
        raise Unknown("its forward was replaced on the instance")
    return type(module).forward


@cache
def _globals(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]


def _vet(function: Any) -> None:
    if not isinstance(function, FunctionType):
        raise Unknown("its forward is not a Python function")
    code = function.__code__
    outside = {name: function.__globals__.get(name) for name in _globals(code)}
    outside |= zip(code.co_freevars, [cell.cell_contents for cell in function.__closure__ or ()], strict=True)
    mutable = {name for name, value in outside.items() if not (is_setting(value) or isinstance(value, ModuleType))}
    if used := mutable | _UNSEEN.intersection(code.co_names):
        raise Unknown(f"its forward uses {min(used)}")


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


class Trace(TorchFunctionMode):
    """The `nodes` of one forward, in order, its `result`, and the attributes that it `reads`, as dotted paths.

    `known` gives attributes that were fetched already. With `dtype`, every tensor counts as that type, on the CPU.
    """

    def __init__(
        self,
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        known: Mapping[str, Any] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.module, self._known, self._dtype = module, known or {}, dtype
        self.nodes: list[Node] = []
        self.reads: dict[str, Any] = {}
        self._samples: dict[int, tuple[Tensor, Node]] = {}
        self._inside = False
        forward = original_forward(module)
        _vet(forward)
        with without_dispatch_modes(), torch.enable_grad():
            given = [
                self._sample(Node("input", i), value, (0, 1)) if isinstance(value, Tensor) else value
                for i, value in enumerate((*args, *kwargs.values()))
            ]
            self._modes, self._device = _modes(), next(iter(self._samples.values()))[0].device
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            try:
                with self:
                    result = forward(_Self(self), *given[: len(args)], **named)
                    self._check_modes()
            except Unknown:
                raise
            except Exception as error:
                raise Unknown("its forward could not be followed") from error
        self.result = tuple(map(self._node, result)) if type(result) is tuple else self._node(result)

    @property
    def calls_children(self) -> bool:
        return any(node.op == "child" for node in self.nodes)

    def _check_modes(self) -> None:
        if _modes() != self._modes:
            raise Unknown("its forward switches gradients or autocast")

    def _keep(self, node: Node, sample: Tensor) -> Tensor:
        self.nodes.append(node)
        self._samples[id(sample)] = sample, node
        return sample

    def _sample(self, node: Node, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        node.dtype, node.shape = self._dtype or like.dtype, tuple(like.shape)
        return self._keep(node, torch.empty(shape, dtype=node.dtype, device="cpu" if self._dtype else like.device))

    def _node(self, value: Any) -> Any:
        if id(value) in self._samples:
            return self._samples[id(value)][1]
        parts = value if isinstance(value, (tuple, list)) else (value,)
        if not all(is_setting(part) or part is ... or part == slice(None) for part in parts):
            raise Unknown(f"its forward uses a {type(value).__name__} of unknown origin")
        return value

    def _call(self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        self._check_modes()
        return Node(op, target, tuple(map(self._node, args)), {key: self._node(v) for key, v in kwargs.items()})

    def _child(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        self._inside = True
        sample = torch.empty((0, 1), dtype=torch.float32, device=self._device)
        self._inside = False
        return self._keep(self._call("child", name, args, kwargs), sample)

    def attribute(self, name: str, stand_in: Any) -> Any:
        module, self._inside = self.module, True
        try:
            if name in self._known:
                value = self._known[name]
            elif name in children(module).get("parametrizations", ()):
                value = next(module.parametrizations[name].parameters())  # type: ignore[index, union-attr]
            elif isinstance(inspect.getattr_static(type(module), name, None), property):
                raise Unknown(f"its forward reads the property {name}")
            elif not hasattr(module, name):
                raise Unknown(f"its forward looks for {name}")
            else:
                value = getattr(module, name)
            if isinstance(value, Module):
                self.reads[f"{name}.__class__"] = type(value)
                return _Child(partial(self._child, name))
            self.reads[name] = value
            if isinstance(value, Tensor):
                return self._sample(Node("attribute", name), value, (1,))
            if isinstance(value, MethodType) and value.__self__ is module:
                _vet(value.__func__)
                if name not in vars(module):
                    del self.reads[name]  # so that the modules of one class share their plans
                return MethodType(value.__func__, stand_in)
            if not is_setting(value):
                raise Unknown(f"its forward reads {name}, a {type(value).__name__} that may change")
            return value
        finally:
            self._inside = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside:
            return func(*args, **kwargs)
        if func.__name__ == "__get__":
            return self._property(func.__self__.__name__, args[0])
        op = func.__name__.removeprefix("__").removesuffix("__")
        if op not in _KNOWN and not (op[0] == "r" and op[1:] in _ARITHMETIC) or kwargs.get("inplace"):
            raise Unknown(f"its forward calls {op}")
        node = self._call(op, func, args, kwargs)
        operands = [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, Node)]
        if op == "chunk":
            self.nodes.append(node)
            count = args[1] if args[1:] else kwargs["chunks"]
            return tuple(self._keep(Node("getitem", getitem, (node, i)), args[0].clone()) for i in range(count))
        if op in ("getitem", "var"):  # which the sample's shape does not suit
            sample = args[0].clone()
        elif op in ("layer_norm", "rms_norm"):
            sample = func(args[0], (1,), *args[2:], **kwargs)
        else:
            sample = func(*args, **kwargs).clone()
        node.dtype = sample.dtype if all(operand.dtype for operand in operands) else None
        return self._keep(node, sample)

    def _property(self, name: str, sample: Tensor) -> Any:
        node = self._node(sample)
        if name == "dtype" and node.dtype:
            return node.dtype
        if name == "shape" and node.op == "attribute":
            return torch.Size(node.shape)
        raise Unknown(f"its forward depends on a tensor's {name}")


class _Child:
    """A child module can be called, and nothing else."""

    def __init__(self, call: Callable[..., Tensor]) -> None:
        object.__setattr__(self, "call", call)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return object.__getattribute__(self, "call")(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        raise Unknown(f"its forward reads a child's {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unknown(f"its forward sets a child's {name}")

    def __bool__(self) -> bool:
        raise Unknown("its forward tests a child")


class _Self:
    def __init__(self, trace: Trace) -> None:
        object.__setattr__(self, "trace", trace)

    def __getattribute__(self, name: str) -> Any:
        trace = object.__getattribute__(self, "trace")
        return type(trace.module) if name == "__class__" else trace.attribute(name, self)  # the former for `super()`

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unknown(f"its forward sets {name}")
