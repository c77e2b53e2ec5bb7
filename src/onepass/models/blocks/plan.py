"""What a fused block knows of itself, and the checks that each call makes. It holds names, never modules."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass.models import formulas
from onepass.models.names import dotted
from onepass.models.trace import PLAIN, Trace, Unknown, original_forward
from onepass.nn import fused
from onepass.nn.swapping import is_observed
from onepass.runtime.compat.modules import children, member, own_parameters

Parts = dict[str, Any]  # by role: a module, or the `fused.Norm` or the factor that stands for one
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SCALARS = (type(None), bool, int, float, str)


class Member(NamedTuple):
    """A module of the block. A "linear" or a "called" one may be any; the rest are skipped, so they must not change."""

    kind: str  # or "attention", which is called too; "holder", "dropout", "norm", "scale" or "activation"
    path: str
    parent: str = ""  # its role
    name: str = ""
    cls: Any = None
    settings: tuple[tuple[str, Any], ...] = ()
    form: Any = None  # a `formulas.Norm`, an activation's name, or that of a scale's parameter


def _settings(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    items = [(name, value) for name, value in vars(module).items() if type(value) in _SCALARS and name[0] != "_"]
    return tuple((name, value) for name, value in items if name not in ("training", "gradient_checkpointing"))


def _form(module: nn.Module) -> Any:
    try:
        return formulas.recognise(Trace(module, (torch.empty(0, device="cpu"),), {}, dtype=torch.float32))
    except Unknown:
        return None


def _may_train(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(_may_train(part) for part in value)
    return value.requires_grad if isinstance(value, Tensor) else not isinstance(value, _SCALARS)  # as a cache may


def is_tokens(x: Any) -> bool:
    return type(x) in PLAIN and not x.is_nested and x.dim() == 3 and x.dtype in _FLOATS


class Plan:
    """A subclass for each kind of block lists the members, and computes the block in `run`."""

    title: str

    def __init__(self, block: nn.Module) -> None:
        parameters = list(inspect.signature(original_forward(block)).parameters.values())[1:]
        self.positional = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.required = tuple(name for name in self.positional if name not in self.defaults)
        self.open = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not self.required:
            raise Unknown("its forward names no input")
        self.settings = _settings(block)
        self.members: dict[str, Member] = {}
        self.groups: list[tuple[str, ...]] = []  # paths of layers that read one input
        self.downs: list[str] = []  # and of those that read an activation's result

    def add(self, block: nn.Module, kind: str, path: str, role: str | None = None) -> None:
        """With its holders, and the dropouts that they have."""
        above, _, name = path.rpartition(".")
        if above and above not in self.members:
            self.add(block, "holder", above)
        try:
            module = block.get_submodule(path)
        except AttributeError:
            raise Unknown(f"it has no {path}") from None
        form = _form(module) if kind in ("norm", "activation") else None
        if kind == "norm" and not (isinstance(form, formulas.Norm) and len(form.shape or (0,)) == 1):
            raise Unknown(f"its {path} is not a LayerNorm or an RMSNorm")
        if kind == "activation":
            kind, form = (kind, form.name) if isinstance(form, formulas.Activation) else ("called", None)
        if kind == "scale":
            if len(own_parameters(module)) != 1:
                raise Unknown(f"its {path} is not one factor for each feature")
            (form,) = own_parameters(module)
        if kind in ("linear", "called", "attention"):
            entry = Member(kind, path, above, name)
        else:
            settings = () if kind == "dropout" else _settings(module)
            entry = Member(kind, path, above, name, type(module), settings, form)
        self.members[role or path] = entry
        if kind == "holder":
            self.add_dropouts(block, path)

    def add_dropouts(self, block: nn.Module, path: str = "") -> None:
        for name, child in block.get_submodule(path).named_children():
            if type(child) in (nn.Dropout, nn.Identity) or type(child).__name__.endswith("DropPath"):
                self.add(block, "dropout", dotted(path, name))

    def activation(self, role: str) -> str | None:
        return self.members[role].form

    def parts(self, block: nn.Module, x: Tensor) -> Parts | None:
        """None if a module that would be skipped has changed, or is watched, or does not suit `x`."""
        found: Parts = {"": block}
        dtype, device, row = x.dtype, x.device, x.shape[-1:]
        for role, (kind, _, parent, name, cls, settings, form) in self.members.items():
            module = found[role] = children(found[parent]).get(name)
            if module is None:
                return None
            if cls is None:
                continue
            if type(module) is not cls or is_observed(module):
                return None
            for key, value in settings:
                if getattr(module, key, None) != value:
                    return None
            if kind == "dropout":
                if module.training and (getattr(module, "p", 0) or getattr(module, "drop_prob", 0)):
                    return None
            elif kind in ("norm", "scale"):
                weight_name, bias_name = (form.weight, form.bias) if kind == "norm" else (form, None)
                weight: Any = weight_name and member(module, weight_name)
                bias: Any = bias_name and member(module, bias_name)
                shape = (form.shape if kind == "norm" else None) or row
                for each, t in (weight_name, weight), (bias_name, bias):
                    if each and (type(t) not in PLAIN or t.dtype != dtype or t.device != device or t.shape != shape):
                        return None
                if shape != row and parent != "attn":  # which norms its heads
                    return None
                found[role] = fused.Norm(weight, bias, form.eps, form.centre, form.offset) if kind == "norm" else weight
        return found

    def call(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's result, or None to leave the call to its own forward."""
        given = {**dict(zip(self.positional, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs) or any(name not in given for name in self.required):
            return None
        if not self.open and any(name not in self.positional for name in kwargs):
            return None
        if torch.is_grad_enabled() and _may_train([*given.values(), *block.parameters()]):
            return None
        x = given.pop(self.required[0])
        if not is_tokens(x) or any(getattr(block, key, None) != value for key, value in self.settings):
            return None
        parts = self.parts(block, x)
        return None if parts is None else self.run(parts, x, given)

    @cached_property
    def _last_layer(self) -> list[str]:
        *_, path = (entry.path for entry in self.members.values() if entry.kind == "linear")
        return path.split(".")

    def is_placed_by_hooks(self, block: Any) -> bool:
        """Whether accelerate brings its weights to their device. One layer speaks for all, to save host time."""
        for name in self._last_layer:
            if (block := children(block).get(name)) is None:
                return False
        return "_hf_hook" in block.__dict__

    def joined_layers(self, block: nn.Module) -> list[list[nn.Module | None]]:
        """The groups of layers that one GEMM could serve."""
        modules = dict(block.named_modules(remove_duplicate=False))
        return [[modules.get(path) for path in group] for group in self.groups]

    def run(self, m: Parts, x: Tensor, given: dict[str, Any]) -> Any:
        raise NotImplementedError

    def samples(self, block: nn.Module, random: Callable[..., Tensor]) -> Iterator[dict[str, Any]]:
        """Arguments on which to compare `run` with the block's own forward."""
        raise NotImplementedError
