"""Replaying the trace of a block, with one kernel for each gated activation and each modulated norm."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from onepass.models import calls
from onepass.models.formulas import Activation, Norm, recognise
from onepass.models.trace import Node, Trace, Unknown
from onepass.nn.swapping import is_observed
from onepass.runtime.compat import modules

_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu"}
_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class _Step(NamedTuple):
    """One call of a plan. The numbers are places in its list of values."""

    result: int
    function: Callable[..., Any]
    args: tuple[int, ...]
    kwargs: dict[str, int]
    spent: list[int]  # what no later step reads


def _watched(child: Module) -> bool:
    """Whether anything but its class's forward would run if `child` were called."""
    everywhere = modules.has_global_forward_hooks() or modules.has_global_backward_hooks()
    return everywhere or is_observed(child) or modules.has_backward_hooks(child)


def _activation_name(node: Node) -> str:
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else node.op


def _activate(name: str, x: Tensor, *up: Tensor) -> Tensor:
    if (y := calls.activation(name, x, *up)) is not None:
        return y
    return _COMPOSED[name](x) * up[0] if up else _COMPOSED[name](x)


def _modulate(form: Norm, child: Module, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    y = calls.modulated(form, x, scale, shift)
    return child(x) * (1 + scale) + shift if y is None else y


def _operands(node: Any, op: str) -> Iterator[tuple[Any, Any]]:
    """Both orders of the operands, if `node` is that operation."""
    if isinstance(node, Node) and node.op in (op, "r" + op) and len(node.args) == 2 and not node.kwargs:
        yield from (node.args, node.args[::-1])


def _uses(node: Node) -> list[Node]:
    return [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, Node)]


class Fusion:
    """Rewrites `trace`, and adds to its `reads` those of the children that it no longer calls."""

    def __init__(self, trace: Trace, device: torch.device) -> None:
        self._trace, self._device = trace, device
        self.names: list[str] = []
        self.skipped: list[str] = []
        self._results = trace.result if type(trace.result) is tuple else (trace.result,)
        self._nodes = list(trace.nodes)
        for node in reversed(trace.nodes):
            if node in self._nodes:
                self._gate(node) or self._modulation(node) or self._gelu(node)
        if not self.names:
            raise Unknown("it has nothing to fuse")

    def _form(self, node: Any, dtype: torch.dtype | None) -> Norm | Activation | None:
        """What `node` computes from one tensor of `dtype`, if it can be put off until its only use."""
        if not isinstance(node, Node) or len(_uses(node)) != 1 or len(node.args) != 1 or dtype is None:
            return None
        if sum(_uses(other).count(node) for other in self._nodes) != 1 or any(node is r for r in self._results):
            return None
        if any(other.op == "child" and other is not node and node.args[0] in _uses(other) for other in self._nodes):
            return None  # that child might write into the operand
        if node.op in ("gelu", "silu"):
            return Activation(_activation_name(node), dtype)
        if node.op != "child" or node.kwargs:
            return None
        child = getattr(self._trace.module, node.target)
        if type(child).__call__ is not Module.__call__ or modules.children(child):
            return None
        try:
            trace = Trace(child, (torch.empty(0, dtype=dtype, device=self._device),), {})
            form = recognise(trace)
        except Unknown:
            return None
        if not any(other.op == "attribute" for other in trace.nodes):
            self._trace.reads |= {f"{node.target}.{path}": value for path, value in trace.reads.items()}
            return form
        return None

    def _fuse(self, node: Node, name: str, function: Callable[..., Any], args: tuple[Any, ...], *gone: Node) -> bool:
        node.op, node.target, node.args, node.kwargs = "fused", function, args, {}
        self.names.append(name)
        self.skipped += [old.target for old in gone if old.op == "child"]
        self._nodes = [other for other in self._nodes if other not in gone]
        return True

    def _gelu(self, node: Node) -> bool:
        if node.op != "gelu":
            return False
        name = _activation_name(node)
        return self._fuse(node, name, partial(_activate, name), node.args)

    def _gate(self, node: Node) -> bool:
        for gate, up in _operands(node, "mul"):
            form = self._form(gate, torch.bfloat16)  # a type that shows whether autocast widens the activation
            if isinstance(form, Activation) and form.dtype == torch.bfloat16 and isinstance(up, Node):
                return self._fuse(node, _GATED[form.name], partial(_activate, form.name), (gate.args[0], up), gate)
        return False

    def _modulation(self, node: Node) -> bool:
        for scaled, shift in _operands(node, "add"):
            for normed, factor in _operands(scaled, "mul"):
                if not all(isinstance(n, Node) for n in (shift, normed, factor)) or normed.op != "child":
                    continue
                total = factor.args[0] if factor.op == "getitem" else factor
                scale = next((b for a, b in _operands(total, "add") if a == 1 and isinstance(b, Node)), None)
                parts = {scaled, factor, total}
                private = sum(n in parts for other in self._nodes for n in _uses(other)) == len(parts)
                if scale is None or not private or any(isinstance(r, Node) and r in parts for r in self._results):
                    continue
                form = self._form(normed, getattr(normed.args[0], "dtype", None) if normed.args else None)
                if isinstance(form, Norm) and form.centre and len(form.shape or (0,)) == 1:
                    if factor is not total:  # `(1 + scale)[:, None]` is `1 + scale[:, None]`
                        factor.args, scale = (scale, factor.args[1]), factor
                    args = Node("module", normed.target), normed.args[0], scale, shift
                    return self._fuse(node, "ada_layer_norm", partial(_modulate, form), args, normed, scaled, total)
        return False

    def plan(self, count: int, positions: dict[str, int]) -> Callable[[Module, tuple[Any, ...]], Any]:
        """A function of the module and its `count` values: arguments, then attributes at `positions`."""
        constants: list[Any] = []
        slots: dict[Node, int] = {}
        steps: list[_Step] = []

        # One list holds the values, the children, each step's result, and from its far end the constants.
        def slot(value: Any) -> int:
            if not isinstance(value, Node):
                constants.insert(0, value)
                return -len(constants)
            if value.op == "module":
                step(value, getitem, (count, slot(value.target)), {})
            return slots[value]

        def step(node: Node, function: Any, args: tuple[int, ...], kwargs: dict[str, int]) -> None:
            slots[node] = count + 1 + len(steps)
            steps.append(_Step(slots[node], function, args, kwargs, []))

        for node in self._nodes:
            if node.op in ("input", "attribute"):
                slots[node] = node.target if node.op == "input" else positions[node.target]
                continue
            args, kwargs = tuple(map(slot, node.args)), {key: slot(value) for key, value in node.kwargs.items()}
            if node.op == "child":
                step(node, partial(_call_child, node.target), (count, *args), kwargs)
            else:
                step(node, node.target, args, kwargs)
        results = [slot(result) for result in self._results]
        needed = set(results)
        for _, _, args, kwargs, spent in reversed(steps):  # intermediates are freed as early as the original's
            spent += {i for i in (*args, *kwargs.values()) if i > count} - needed
            needed.update(spent)
        pick = itemgetter(*results) if type(self._trace.result) is not tuple or results[1:] else None
        rest, skipped = [None] * len(steps) + constants, self.skipped

        def run(module: Module, values: tuple[Any, ...]) -> Any:
            children = modules.children(module)
            for name in skipped:
                if _watched(children[name]):
                    return None
            held = [*values, children, *rest]
            for index, function, args, kwargs, spent in steps:
                if kwargs:
                    held[index] = function(*[held[i] for i in args], **{key: held[i] for key, i in kwargs.items()})
                else:
                    held[index] = function(*[held[i] for i in args])
                for i in spent:
                    held[i] = None
            return pick(held) if pick else (held[results[0]],)

        return run


def _call_child(name: str, children: dict[str, Module], /, *args: Any, **kwargs: Any) -> Any:
    return children[name](*args, **kwargs)
