"""Recording what other people's code does to meta tensors, to inspect it or to replay it on real ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What code raises when it meets tensors or names that it was not written for.
MISFITS = (LookupError, ValueError, TypeError, AttributeError, AssertionError, RuntimeError)
_ROW_MOVES = {"chunk", "split", "split_with_sizes", "tensor_split", "cat", "concat", "narrow", "contiguous", "clone"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "detach"}


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    return type(value)(_mapped(function, each) for each in value) if type(value) in (list, tuple) else function(value)


@dataclass(eq=False)
class Expression:
    """A tensor: the input named `key`, or what `function` makes of other expressions."""

    meta: Tensor
    key: str | None = None
    function: Any = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    part: int | None = None  # which result, if there are several

    @property
    def operation(self) -> str:
        return getattr(self.function, "__name__", "")

    def nodes(self) -> Iterator["Expression"]:
        """Itself, and all that it is made from."""
        yield self
        operands: list[Any] = []
        _mapped(operands.append, [self.args, self.kwargs])
        for operand in operands:
            if isinstance(operand, Expression):
                yield from operand.nodes()

    def inputs(self) -> list[str]:
        return list(dict.fromkeys(node.key for node in self.nodes() if node.key is not None))

    def evaluate(self, read: Callable[[str], Tensor]) -> Tensor:
        """`read` gives each input, once."""
        values: dict[Expression, Tensor] = {}

        def value(node: Any) -> Any:
            if not isinstance(node, Expression):
                return node
            if node not in values and node.key is not None:
                values[node] = read(node.key)
            elif node not in values:
                result = node.function(*_mapped(value, node.args), **_mapped(value, node.kwargs))
                values[node] = result if node.part is None else result[node.part]
            return values[node]

        try:
            return value(self)
        finally:
            values.clear()  # `value` refers to itself, so they would wait for the garbage collector

    def moves_whole_rows(self) -> bool:
        """Whether it is a matrix that was only cut, joined and reordered by rows."""

        def moves(node: Expression) -> bool:
            if node.operation == "__getitem__":
                _, index = node.args
                return not isinstance(index, tuple) or all(each == slice(None) for each in index[1:])
            return node.key is not None or node.operation in _ROW_MOVES

        return all(moves(node) and node.meta.shape[1:] == self.meta.shape[-1:] for node in self.nodes())

    def before_casts(self) -> "Expression":
        source = self.args[0] if self.operation in _CASTS else None
        if isinstance(source, Expression) and self.meta.is_floating_point() and self.meta.element_size() > 1:
            return source.before_casts()
        return self


class Recorder(TorchFunctionMode):
    """While it is entered, it follows the tensors that `input` has made. Writing to one of them raises."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, Expression] = {}

    def input(self, key: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        self._known[id(meta)] = Expression(meta, key)
        return meta

    def expression(self, value: Any) -> Any:
        """`value` itself if it does not come from the inputs."""
        return self._known.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operands: list[Any] = []
        kwargs = kwargs or {}
        _mapped(operands.append, [args, kwargs])
        if not any(id(operand) in self._known for operand in operands):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__setitem__", "__set__") or "out" in kwargs or (name.endswith("_") and not name.endswith("__")):
            raise RuntimeError(f"it writes to a tensor, with {name}")
        (given, keywords), result = _mapped(self.expression, (args, kwargs)), func(*args, **kwargs)
        for part, tensor in enumerate(result) if isinstance(result, (list, tuple)) else [(None, result)]:
            if isinstance(tensor, Tensor):
                self._known[id(tensor)] = Expression(tensor, None, func, given, keywords, part)
        return result


def only_multiplies(layer: torch.nn.Linear) -> bool:
    """Whether its forward, apart from casts, is `F.linear(input, weight, bias)`. Its hooks are not run."""
    if type(layer).forward is torch.nn.Linear.forward:
        return True
    recorder, dtype = Recorder(), layer.weight.dtype
    tensors = {name: recorder.input(name, each.shape, dtype) for name, each in layer.named_parameters(recurse=False)}
    input, wanted = recorder.input("input", (2, layer.weight.shape[1]), dtype), {name: name for name in tensors}
    stand_in = object.__new__(type(layer))
    vars(stand_in).update(vars(layer), **tensors)
    try:
        with recorder:
            result = recorder.expression(type(layer).forward(stand_in, input))
    except MISFITS:
        return False
    if not isinstance(result, Expression) or (call := result.before_casts()).function is not torch.nn.functional.linear:
        return False
    given = dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs
    sources = {
        name: isinstance(operand, Expression) and operand.before_casts().key
        for name, operand in given.items()
        if operand is not None
    }
    return sources == wanted | {"input": "input"}
