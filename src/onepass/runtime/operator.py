"""One operator: registered with PyTorch for tracing, and called directly when nothing is watching."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from onepass.runtime import backends, control

_LIBRARY = torch.library.Library("onepass", "DEF")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Gradient:
    """The two halves of a derivative, as `torch.library.register_autograd` takes them."""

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


class Operator:
    """Joins a schema to the function of the same name in each backend module of `family`.

    `allocate(*args)` makes the results: a tensor, or a tuple with None for any that is not wanted. It also serves as
    the fake implementation. The kernel backends are called as `f(*args, *results)` and fill the results in; the
    reference is called as `f(*args)` and returns them. The first argument is a tensor, and decides the device.

    Without `gradient` the results are constants to autograd, unless the operator `is_backward`: a derivative of a
    derivative is left to autograd, through the reference.
    """

    def __init__(
        self,
        schema: str,
        family: str,
        allocate: Callable[..., Any],
        gradient: Gradient | None = None,
        is_backward: bool = False,
    ) -> None:
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.onepass, self.name).default
        self.family, self.allocate, self.gradient, self.is_backward = family, allocate, gradient, is_backward
        self._tensors = [i for i, given in enumerate(self.overload._schema.arguments) if "Tensor" in str(given.type)]
        self._by_device: dict[torch.device, Callable[..., None]] = {}

        _LIBRARY.impl(self.name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, allocate, lib=_LIBRARY)
        if gradient is None:
            _LIBRARY.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        else:
            torch.library.register_autograd(
                self.overload, gradient.differentiate, setup_context=gradient.setup_context, lib=_LIBRARY
            )
            self._apply = self._eager_function(gradient).apply

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.overload(*args)
        plain, requires_grad = True, False
        for i in self._tensors:
            tensor = args[i]
            if tensor is not None:
                plain = plain and type(tensor) in _PLAIN
                requires_grad = requires_grad or tensor.requires_grad
        requires_grad = requires_grad and torch.is_grad_enabled()
        if torch._C._are_functorch_transforms_active():
            return self._compose(args, "it was called under a torch.func transform")
        if forward_ad._current_level >= 0 and (self.gradient or self.is_backward):
            return self._compose(args, "it was called under forward-mode differentiation")
        if requires_grad and self.is_backward:
            return self._compose(args, "a second derivative was asked for")
        if (
            not plain
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._get_tracing_state()
        ):
            return self.overload(*args)
        return self._apply(*args) if requires_grad and self.gradient else self._run(*args)

    def _run(self, *args: Any) -> Any:
        device, controlled = args[0].device, control.current.get()
        fill = self._by_device.get(device) if controlled is None else None
        if fill is None:
            fill = self._choose(device, controlled or control.Control())
        results = self.allocate(*args)
        if type(results) is tuple:
            fill(*args, *results)
        elif results is None:
            fill(*args)
        else:
            fill(*args, results)
        return results

    def _choose(self, device: torch.device, controlled: control.Control) -> Callable[..., None]:
        name, reason = backends.choose(device, controlled.forced)
        self._note(controlled, name, reason)
        fill = self._fill_from_reference if name == "reference" else self._implementation(name)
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
            values = self._implementation("reference")(*args[:count])
            for result, value in zip(args[count:], values if type(values) is tuple else (values,), strict=False):
                if result is not None:
                    result.copy_(value)

    def _compose(self, args: tuple[Any, ...], reason: str) -> Any:
        """Run the reference in full view of autograd and torch.func."""
        controlled = control.current.get() or control.Control()
        if controlled.forced is None:
            backends.warn_once(f"onepass is using its slow reference for {self.name}, because {reason}")
        elif controlled.forced != "reference":
            raise RuntimeError(f"the forced backend {controlled.forced} cannot run {self.name}: {reason}")
        self._note(controlled, "reference", reason)
        if not (self.gradient or self.is_backward):
            args = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args)
        return self._implementation("reference")(*args)

    def _eager_function(self, gradient: Gradient) -> Any:
        """The same derivative without the dispatcher, which would double the host time of a small call."""

        def forward(ctx: Any, *args: Any) -> Any:
            results = self._run(*args)
            gradient.setup_context(ctx, args, results)
            return results

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradient.differentiate)}
        return type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)
