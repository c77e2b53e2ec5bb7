"""Running a library's own attention on codes, with one GEMM for q, k and v, and one pass for their positions.

Caches, masks and attention kernels change from release to release, so that code is run as it is, on a stand-in.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.blocks.plan import Plan
from onepass.models.blocks.rotary import with_rotary
from onepass.nn import fused
from onepass.nn.linear import Input
from onepass.nn.swapping import is_observed_beyond_its_output
from onepass.runtime.compat import modules

_CROSSING = ("encoder_hidden_states", "encoder_attention_mask")


@cache
def _readers(forward: Any) -> tuple[str, ...]:
    """The children that `forward` hands its input to; none if it does anything else with it that codes do not allow."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
        own, input = (arg.arg for arg in function.args.args[:2])
    except (OSError, TypeError, SyntaxError, AttributeError, ValueError):
        return ()
    for node in ast.walk(function):  # these need the module itself
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == own
        if stored or (isinstance(node, ast.Name) and node.id == "super"):
            return ()
    uses = [
        (child, node)
        for node in ast.walk(function)
        for child in ast.iter_child_nodes(node)
        if isinstance(child, ast.Name) and child.id == input
    ]
    # Past the first assignment to it, the name is another value's.
    ends = [node.end_lineno or 0 for use, node in uses if isinstance(node, ast.Assign) and use in node.targets]
    names = []
    for use, node in sorted(uses, key=lambda pair: pair[0].lineno):
        if ends and (use.lineno > min(ends) or isinstance(use.ctx, ast.Store)):
            continue
        if isinstance(node, ast.Call) and node.args == [use] and not node.keywords:
            holder, _, name = ast.unparse(node.func).partition(".")
            if holder != own or not name.isidentifier():
                return ()
            names.append(name)
        elif not (isinstance(node, ast.Attribute) and node.attr in ("shape", "dtype", "device")):
            return ()
    return tuple(dict.fromkeys(names))


class _Result:
    """Stands in for a layer whose result for `input` is already made."""

    def __init__(self, layer: nn.Module, input: Input, value: Tensor) -> None:
        self._layer, self._input, self._value = layer, input, value

    def __call__(self, input: Any) -> Tensor:
        return self._value if input is self._input else self._layer(input)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _StandIn:
    def __init__(self, module: nn.Module, results: dict[str, _Result]) -> None:
        self._module, self._results = module, results

    def __getattr__(self, name: str) -> Any:
        return self._results[name] if name in self._results else getattr(self._module, name)


class Attending(Plan):
    """A block that passes all its other arguments on to its attention, whose role is "attend"."""

    def add_attention(self, block: nn.Module, path: str) -> None:
        self.add(block, "attention", path, "attend")
        attention = block.get_submodule(path)
        self.attention = type(attention)
        forward = self.attention.forward
        theirs = inspect.signature(forward).parameters
        self.passed = {
            name: value
            for name, value in self.defaults.items()
            if name not in _CROSSING and (value is not None or (name in theirs and theirs[name].default is not None))
        }
        self.keyword: str | None = None  # for the input, if the block names it: hooks can tell
        self.readers = tuple(name for name in _readers(forward) if getattr(attention, name, None) is not None)
        if not all(fused.sizes(getattr(attention, name)) for name in self.readers):
            self.readers = ()
        self.groups.append(tuple(f"{path}.{name}" for name in self.readers))
        if not self.readers:
            self.title += ", but its attention quantises its own input"

    def options(self, given: dict[str, Any]) -> dict[str, Any] | None:
        if given.get(_CROSSING[0]) is not None:
            return None
        return {**self.passed, **{name: value for name, value in given.items() if name not in _CROSSING}}

    def _is_plain(self, attention: Any) -> bool:
        return type(attention) is self.attention and not is_observed_beyond_its_output(attention)

    def projections(self, attention: Any) -> Sequence[Any]:
        """The layers that can share one quantised input, if any."""
        if not self._is_plain(attention):
            return ()
        layers = [modules.children(attention).get(name) for name in self.readers]
        return layers if fused.share_input(layers) else ()

    def attend(self, attention: Any, layers: Sequence[Any], a: Input, options: dict[str, Any]) -> Tensor:
        if not layers and not (self.readers and self._is_plain(attention)):
            result = attention(a, **options) if self.keyword is None else attention(**{self.keyword: a}, **options)
        else:
            made = zip(self.readers, layers, fused.projected(a, layers), strict=True) if layers else ()
            results = {name: _Result(layer, a, value) for name, layer, value in made}
            forward = self.attention.forward
            forward = forward if torch.compiler.is_compiling() else with_rotary(forward)  # a compiler fuses it too
            result = forward(_StandIn(attention, results) if results else attention, a, **options)
            for hook in modules.only_output_hooks(attention) or ():
                hook(attention, (a,), result)
        return result if isinstance(result, Tensor) else result[0]

    def samples(self, block: nn.Module, random: Callable[..., Tensor]) -> Iterator[dict[str, Any]]:
        width = (fused.sizes(block.get_submodule(self.members["down"].path)) or fused.Sizes(0, 0)).out_features
        every = [name for name in self.positional if name not in _CROSSING] + ["anything_else"] * self.open
        for names in self.required, every:
            yield {name: object() for name in names} | {self.required[0]: random(2, 3, width)}
