"""One operator: registered with PyTorch for tracing, and called directly when nothing is watching."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onepass.runtime import backends, checks, compat, control, shards, transforms
from onepass.runtime.call_cache import CallCache
from onepass.runtime.compat import pytorch
from onepass.runtime.compat.pytorch import FastPath, is_plain, watched
from onepass.runtime.device import on_device
from onepass.runtime.gradients import Gradient, wants_grad

_LIBRARY = torch.library.Library("onepass", "DEF")
_SCHEMA = re.compile(r"(?P<name>\w+)(?:\.(?P<version>\w+))?\((?P<arguments>.*)\) -> (?P<results>.*)")


def unknown_size(like: Tensor, least: int = 0) -> Any:
    """For `allocate`: a size that depends on the data. The backend will resize the result."""
    fake = not like.is_meta and like.untyped_storage().device.type == "meta"
    return torch.library.get_ctx().new_dynamic_size(min=least) if fake else least


def define_alias(schema: str, function: Callable[..., Any]) -> None:
    """Keep a name that programs saved by `torch.export` may hold."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def _each(results: Any) -> tuple[Tensor | None, ...]:
    return results if isinstance(results, tuple) else () if results is None else (results,)


class Operator:
    """Joins a schema to the function of the same name in each backend module of `family`.

    `allocate(*args)` makes the results: a tensor, or a tuple with None for any that is not wanted. It also serves as
    the fake implementation. The reference is called as `f(*args)` and returns the results. The kernel backends are
    called as `f(*args, *results)`, and either fill the results in, or *bind*: return a function of the tensors and
    results alone that fills them in, for any that are laid out like these. The first argument decides the device.

    An operator with many arguments names them in a NamedTuple, `arguments`. Its functions then get that record, as
    `allocate(args)`, `sharding(args)` and `f(args)`, and its kernel backends `f(args, results)`, with whatever
    `allocate` made. The operator itself is always called with separate arguments, as `torch.ops` is.

    Without `gradient` the results are constants to autograd, unless the operator `is_backward`. With `batches`, it
    meets the terms of `transforms.transformable`; otherwise transforms and second derivatives get the reference.
    With `sharding`, a function of the arguments, it takes DTensors; its tensors must come first. One that is
    `cached` is `Cacheable`, and calls through the dispatcher, as from a compiled graph, are bound once for each layout.
    """

    def __init__(
        self,
        schema: str,
        family: str,
        allocate: Callable[..., Any],
        gradient: Gradient | None = None,
        *,
        arguments: Any = None,
        is_backward: bool = False,
        batches: bool = False,
        cached: bool = False,
        sharding: Callable[..., shards.Rule] | None = None,
    ) -> None:
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        parts: Any = _SCHEMA.fullmatch(schema)  # an operator whose arguments changed is an overload, with a version
        self.name, declared = parts["name"], [each.split() for each in parts["arguments"].split(", ")]
        self.overload = getattr(getattr(torch.ops.onepass, self.name), parts["version"] or "default")
        self.title = self.name.title().replace("_", "")
        self.family, self.allocate, self.gradient, self.is_backward = family, allocate, gradient, is_backward
        self._tensor_names = {i: name for i, (kind, name) in enumerate(declared) if kind.startswith("Tensor")}
        self.tensor_count = len(self._tensor_names)
        if arguments is not None and list(arguments._fields) != [name for _, name in declared]:
            raise TypeError(f"arguments must have the fields of {schema}, got {arguments._fields}")
        self.record, self._sharding = arguments, sharding
        self._by_device: dict[torch.device, Callable[..., Any] | None] = {}
        self._untraceable, self._single = "?" in parts["results"], parts["results"] == "Tensor"
        self._reference = self._implementation("reference")
        fast = pytorch.FAST
        self._transformable = transforms.transformable(self, fast) if batches and fast else None

        full_name = schema.partition("(")[0]
        _LIBRARY.impl(full_name, _Dispatched(self).call if cached else self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        if gradient is None:
            _LIBRARY.impl(full_name, torch.library.fallthrough_kernel, "Autograd")
        else:
            torch.library.register_autograd(
                self.overload, gradient.differentiate, setup_context=gradient.setup_context, lib=_LIBRARY
            )
        self._apply = self._eager_function(gradient, fast) if gradient and fast else None

    def __call__(self, *args: Any) -> Any:
        count, fast = self.tensor_count, pytorch.FAST
        if self._sharding is not None and any(shards.is_sharded(arg) for arg in args[:count]):
            rule = self._sharding(*self._packed(args))
            return shards.on_shards(lambda *mine: self(*mine, *args[count:]), args[:count], rule)
        if torch.compiler.is_compiling():
            if fast is not None and fast.transforms_active():  # the compiler fuses what they make of the reference
                return self.reference(*args)
            return self.overload(*args)
        tensors = [args[i] for i in self._tensor_names if args[i] is not None]
        if self._untraceable and torch.jit.is_tracing():
            return self._compose(args, "torch.jit.trace cannot record optional results")
        return self._call_plainly(args, tensors) if fast is None else self._call_directly(args, tensors, fast)

    def _call_plainly(self, args: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        compat.report_failures()
        first, *_ = tensors
        if first.is_meta:  # the dispatcher runs no backend for these, and so would not refuse a forced one
            self.binder(first.device)
        if any(map(pytorch.is_wrapped, tensors)):
            return self._compose(args, "it was called under a transform, on the plain path")
        if self.is_backward and wants_grad(*tensors):
            return self._compose(args, "a second derivative was asked for, on the plain path")
        return self.overload(*args)

    def _call_directly(self, args: tuple[Any, ...], tensors: list[Tensor], fast: FastPath) -> Any:
        """Without the dispatcher, which would double the host time of a small call, unless something needs it."""
        training, differentiable = wants_grad(*tensors), self.gradient is not None or self.is_backward
        if fast.transforms_active():
            return self._transform(args, "it was called under a torch.func transform", fast)
        if differentiable and fast.dual_level() >= 0:
            return self._transform(args, "it was called under forward-mode differentiation", fast)
        plain = all(map(is_plain, tensors))
        if not plain and any(fast.unwrap_if_dead(tensor) is not tensor for tensor in tensors):  # left by torch.func.vjp
            return self(*(fast.unwrap_if_dead(arg) if isinstance(arg, Tensor) else arg for arg in args))
        if not plain and any(map(fast.is_legacy_batched, tensors)):
            return self._compose(args, "torch.autograd batched its gradients, which torch.func does with the kernels")
        if training and self.is_backward:
            return self._transform(args, "a second derivative was asked for", fast)
        if not plain or watched():
            return self.overload(*args)
        return self._apply(*args) if training and self._apply else self.run(*args)

    def beneath_autograd(self, *args: Any) -> Any:
        if watched() or not all(args[i] is None or is_plain(args[i]) for i in self._tensor_names):
            return self.overload(*args)
        return self.run(*args)

    def run(self, *args: Any) -> Any:
        """Allocate the results, and fill them in."""
        tensors = [args[i] for i in self._tensor_names]
        for name, tensor in zip(self._tensor_names.values(), tensors, strict=True):
            if tensor is not None:
                checks.storage(name, tensor)
        (first, *_), packed = tensors, self._packed(args)
        results = self.allocate(*packed)
        if (backend := self.binder(first.device)) is None:
            self._fill_from_reference(packed, first.device, _each(results))
        else:
            with on_device(first.get_device()):
                bound = backend(*packed, results) if self.record else backend(*packed, *_each(results))
                if bound is not None:
                    bound(*tensors, *_each(results))
        return self.returned(results)

    def returned(self, results: Any) -> Any:
        """As the schema has them. A cached operator keeps even a single result in a record."""
        return results if not isinstance(results, tuple) else results[0] if self._single else tuple(results)

    def binder(self, device: torch.device) -> Callable[..., Any] | None:
        """The kernel backend for this device, if it has one."""
        controlled = control.current.get()
        if controlled is None and device in self._by_device:
            return self._by_device[device]
        name, reason = backends.choose(device, controlled.forced if controlled else None)
        self._note(name, reason)
        backend = None if name == "reference" else self._implementation(name)
        compat.report_failures()
        if controlled is None:
            self._by_device[device] = backend
        return backend

    def reference(self, *args: Any) -> Any:
        if not (self.gradient or self.is_backward):
            args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
        return self.returned(self._reference(*self._packed(args)))

    def _packed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args if self.record is None else (self.record(*args),)

    def _fake(self, *args: Any) -> Any:
        return self.returned(self.allocate(*self._packed(args)))

    def _implementation(self, name: str) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"{self.family}.{backends.MODULES[name]}"), self.name)

    def _note(self, backend: str, reason: str) -> None:
        controlled = control.current.get()
        if controlled is not None and controlled.explanation is not None:
            controlled.explanation.calls.append(control.Call(self.name, backend, reason))

    def _fill_from_reference(self, packed: tuple[Any, ...], device: torch.device, results: tuple[Any, ...]) -> None:
        if device.type == "meta":
            return
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for result, value in zip(results, _each(self._reference(*packed)), strict=False):
                if result is not None and value is not None:
                    (result.resize_(value.shape) if result.dim() == 1 else result).copy_(value)

    def _transform(self, args: tuple[Any, ...], reason: str, fast: FastPath) -> Any:
        if self._transformable is None or fast.functionalizing():  # which takes no autograd.Function
            return self._compose(args, reason)
        return self._transformable(*args)

    def _compose(self, args: tuple[Any, ...], reason: str) -> Any:
        """Run the reference in full view of autograd and torch.func."""
        forced = (control.current.get() or control.Control()).forced
        if forced is None:
            backends.warn_once(f"onepass is using its slow reference for {self.name}, because {reason}")
        elif forced != "reference":
            raise RuntimeError(f"the forced backend {forced} cannot run {self.name}: {reason}")
        self._note("reference", reason)
        return self.reference(*args)

    def _eager_function(self, gradient: Gradient, fast: FastPath) -> Callable[..., Any]:
        def forward(ctx: Any, *args: Any) -> Any:
            results = self.run(*args)
            gradient.setup_context(ctx, args, results)
            return results

        return fast.autograd_function(self.title, forward, lambda ctx, *grads: gradient.differentiate(ctx, *grads))


class _Dispatched:
    """An operator as the dispatcher calls it, beneath autograd."""

    is_backward = False
    gradient: Gradient | None = None

    def __init__(self, operator: Operator) -> None:
        self.title, self.allocate, self.binder = operator.title, operator.allocate, operator.binder
        self._returned = operator.returned
        self._run, self._count, self._cached = (
            operator.run,
            operator.tensor_count,
            CallCache(self, operator.record).call,
        )

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    def call(self, *args: Any) -> Any:
        options = tuple([tuple(option) if type(option) is list else option for option in args[self._count :]])
        return self._returned(self._cached(args[: self._count], options))
