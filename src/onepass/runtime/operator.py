"""One operator: registered with PyTorch for tracing, and called directly when nothing is watching."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor, unwrap_if_dead
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from onepass.runtime import backends, compat, control, shards, transforms

_LIBRARY = torch.library.Library("onepass", "DEF")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass
class Gradient:
    """The two halves of a derivative, as `torch.library.register_autograd` takes them.

    For an operator that `batches`, `save` also lists in `ctx.constants` the results that have no derivative.
    """

    save: Callable[[Any, tuple[Any, ...], Any], None]
    backward: Callable[..., Any]

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.control = control.current.get()  # the backward runs later, and for a GPU on another thread
        self.save(ctx, inputs, output)

    def differentiate(self, ctx: Any, *grads: torch.Tensor) -> Any:
        if ctx.control is None:
            return self.backward(ctx, *grads)
        with control.under(ctx.control):
            return self.backward(ctx, *grads)


def wants_grad(*tensors: torch.Tensor | None) -> bool:
    """Whether a call on these tensors should keep what its backward needs."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the values of `tensor` are simply those at its address."""
    return type(tensor) in _PLAIN and torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def watched() -> bool:
    """Whether a mode or a tracer expects to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled() or torch._C._is_tracing()
    )


def autograd_function(title: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a `torch.autograd.Function`, less the Python around it, which only serves `torch.func`."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(title, (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward  # what the engine calls; it would look `backward` up each time
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def unknown_size(like: torch.Tensor, least: int = 0) -> Any:
    """For `allocate`: a size that depends on the data. The backend will resize the result."""
    return torch.library.get_ctx().new_dynamic_size(min=least) if isinstance(like, FakeTensor) else least


def define_alias(schema: str, function: Callable[..., Any]) -> None:
    """Keep a name that programs saved by `torch.export` may hold."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


class Operator:
    """Joins a schema to the function of the same name in each backend module of `family`.

    `allocate(*args)` makes the results: a tensor, or a tuple with None for any that is not wanted. It also serves as
    the fake implementation. The reference is called as `f(*args)` and returns the results. The kernel backends are
    called as `f(*args, *results)`, and either fill the results in, or *bind*: return a function of the tensors and
    results alone that fills them in, for any that are laid out like these. The first argument decides the device.

    Without `gradient` the results are constants to autograd, unless the operator `is_backward`. With `batches`, it
    meets the terms of `transforms.transformable`; otherwise transforms and second derivatives get the reference.
    With `sharding`, a function of the arguments, it takes DTensors; its tensors must come first.
    """

    def __init__(
        self,
        schema: str,
        family: str,
        allocate: Callable[..., Any],
        gradient: Gradient | None = None,
        is_backward: bool = False,
        batches: bool = False,
        sharding: Callable[..., shards.Rule] | None = None,
    ) -> None:
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        full_name = schema.partition("(")[0]
        self.name, _, version = full_name.partition(".")  # an operator whose arguments changed is an overload
        self.overload = getattr(getattr(torch.ops.onepass, self.name), version or "default")
        self.title = self.name.title().replace("_", "")
        self.family, self.allocate, self.gradient, self.is_backward = family, allocate, gradient, is_backward
        arguments = self.overload._schema.arguments
        self.tensor_positions = [i for i, given in enumerate(arguments) if "Tensor" in str(given.type)]
        self._sharding = sharding
        self._by_device: dict[torch.device, Callable[..., Any]] = {}
        self._untraceable = any("Optional" in str(result.type) for result in self.overload._schema.returns)
        self._reference = self._implementation("reference")
        self._transformable = transforms.transformable(self) if batches else None

        _LIBRARY.impl(full_name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, allocate, lib=_LIBRARY)
        if gradient is None:
            _LIBRARY.impl(full_name, torch.library.fallthrough_kernel, "Autograd")
        else:
            torch.library.register_autograd(
                self.overload, gradient.differentiate, setup_context=gradient.setup_context, lib=_LIBRARY
            )
            self._apply = self._eager_function(gradient)

    def __call__(self, *args: Any) -> Any:
        count = len(self.tensor_positions)
        if self._sharding is not None and any(shards.is_sharded(arg) for arg in args[:count]):
            return shards.on_shards(lambda *mine: self(*mine, *args[count:]), args[:count], self._sharding(*args))
        if torch.compiler.is_compiling():
            if torch._C._are_functorch_transforms_active():  # the compiler fuses what they make of the reference
                return self.reference(*args)
            return self.overload(*args)
        tensors = [args[i] for i in self.tensor_positions if args[i] is not None]
        training, differentiable = wants_grad(*tensors), self.gradient is not None or self.is_backward
        if torch._C._are_functorch_transforms_active():
            return self._transform(args, "it was called under a torch.func transform")
        if differentiable and forward_ad._current_level >= 0:
            return self._transform(args, "it was called under forward-mode differentiation")
        plain = all(map(is_plain, tensors))
        if not plain and any(unwrap_if_dead(tensor) is not tensor for tensor in tensors):  # left by torch.func.vjp
            return self(*(unwrap_if_dead(arg) if isinstance(arg, torch.Tensor) else arg for arg in args))
        if not plain and any(map(is_legacy_batchedtensor, tensors)):
            return self._compose(args, "torch.autograd batched its gradients, which torch.func does with the kernels")
        if training and self.is_backward:
            return self._transform(args, "a second derivative was asked for")
        if self._untraceable and torch._C._is_tracing():
            return self._compose(args, "torch.jit.trace cannot record optional results")
        if not plain or watched():
            return self.overload(*args)
        return self._apply(*args) if training and self.gradient else self.run(*args)

    def beneath_autograd(self, *args: Any) -> Any:
        if watched() or not all(args[i] is None or is_plain(args[i]) for i in self.tensor_positions):
            return self.overload(*args)
        return self.run(*args)

    def run(self, *args: Any) -> Any:
        results = self.allocate(*args)
        each = results if type(results) is tuple else () if results is None else (results,)
        if (bound := self._backend(args[0].device)(*args, *each)) is not None:
            bound(*(args[i] for i in self.tensor_positions), *each)
        return results

    def binder(self, device: torch.device) -> Callable[..., Any] | None:
        """The kernel backend for this device, if it has one."""
        chosen = self._backend(device)
        return None if chosen == self._fill_from_reference else chosen

    def reference(self, *args: Any) -> Any:
        if not (self.gradient or self.is_backward):
            args = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args)
        return self._reference(*args)

    def _backend(self, device: torch.device) -> Callable[..., Any]:
        controlled = control.current.get()
        known = self._by_device.get(device) if controlled is None else None
        return known or self._choose(device, controlled or control.Control())

    def _choose(self, device: torch.device, controlled: control.Control) -> Callable[..., Any]:
        name, reason = backends.choose(device, controlled.forced)
        self._note(controlled, name, reason)
        fill = self._fill_from_reference if name == "reference" else self._implementation(name)
        compat.report_failures()
        if controlled.forced is None:
            self._by_device[device] = fill
        return fill

    def _implementation(self, name: str) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"{self.family}.{backends.MODULES[name]}"), self.name)

    def _note(self, controlled: control.Control, name: str, reason: str) -> None:
        if controlled.explanation is not None:
            controlled.explanation.calls.append(control.Call(self.name, name, reason))

    def _fill_from_reference(self, *args: Any) -> None:
        count = len(self.overload._schema.arguments)
        if args[0].is_meta:
            return
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            values = self._reference(*args[:count])
            for result, value in zip(args[count:], values if type(values) is tuple else (values,), strict=False):
                if result is not None:
                    (result.resize_(value.shape) if result.dim() == 1 else result).copy_(value)

    def _transform(self, args: tuple[Any, ...], reason: str) -> Any:
        levels = [level.key() for level in get_interpreter_stack() or ()]
        if self._transformable is None or TransformType.Functionalize in levels:  # which takes no autograd.Function
            return self._compose(args, reason)
        return self._transformable(*args)

    def _compose(self, args: tuple[Any, ...], reason: str) -> Any:
        """Run the reference in full view of autograd and torch.func."""
        controlled = control.current.get() or control.Control()
        if controlled.forced is None:
            backends.warn_once(f"onepass is using its slow reference for {self.name}, because {reason}")
        elif controlled.forced != "reference":
            raise RuntimeError(f"the forced backend {controlled.forced} cannot run {self.name}: {reason}")
        self._note(controlled, "reference", reason)
        return self.reference(*args)

    def _eager_function(self, gradient: Gradient) -> Any:
        """The same derivative without the dispatcher, which would double the host time of a small call."""

        def forward(ctx: Any, *args: Any) -> Any:
            results = self.run(*args)
            gradient.setup_context(ctx, args, results)
            return results

        return autograd_function(self.title, forward, lambda ctx, *grads: gradient.differentiate(ctx, *grads))
