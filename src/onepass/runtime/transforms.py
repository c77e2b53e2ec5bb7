"""An operator under `torch.func`, forward-mode differentiation and second derivatives.

Values and first gradients still come from the kernels. Tangents, and gradients of gradients, are composed from the
reference, as PyTorch composes its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onepass.runtime.compat.pytorch import FastPath
from onepass.runtime.gradients import Gradient


class Transformable(Protocol):
    """What is used here of an `Operator`."""

    title: str
    tensor_count: int
    gradient: Gradient | None

    def __call__(self, *args: Any) -> Any: ...
    def reference(self, *args: Any) -> Any: ...
    def beneath_autograd(self, *args: Any) -> Any: ...


def _pulled_back(
    function: Callable[..., Any], tensors: Sequence[Tensor], grads: tuple[Tensor, ...], fast: FastPath
) -> Sequence[Tensor | None]:
    if fast.transforms_active() or any(map(fast.is_transform_wrapper, tensors)):
        _, pull_back, *_ = torch.func.vjp(function, *tensors)  # which refuses to run under hooks on saved tensors
        return pull_back(grads)
    further = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [tensor.view_as(tensor) for tensor in tensors]  # apart, even if one was computed from another
        pairs = [(y, grad) for y, grad in zip(function(*tensors), grads, strict=True) if y.requires_grad]
    if not pairs:
        return [None] * len(tensors)
    results, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(results, tensors, grads, create_graph=further, allow_unused=True)


def transformable(operator: Transformable, fast: FastPath) -> Callable[..., Any]:
    """For an operator whose tensors come first, and which takes one more leading dimension on all of them alike."""
    count, gradient = operator.tensor_count, operator.gradient

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
        ctx.reference_settings = inputs[count:]
        ctx.save_for_forward(*inputs[:count])
        if gradient is None:
            ctx.save_for_backward(*inputs[:count])
            ctx.set_materialize_grads(False)
            ctx.constants = ()
        else:
            gradient.setup_context(ctx, inputs, output)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, [i for i in range(count) if ctx.needs_input_grad[i]]

        def composed(*varied: Tensor) -> tuple[Tensor, ...]:
            merged = dict(enumerate(tensors)) | dict(zip(needed, varied, strict=True))
            results = operator.reference(*merged.values(), *ctx.reference_settings)
            return tuple(result for result, grad in zip(results, grads, strict=True) if grad is not None)

        given = tuple(grad for grad in grads if grad is not None)
        found = _pulled_back(composed, [tensors[i] for i in needed], given, fast) if given else ()
        return tuple(map(dict(zip(needed, found, strict=False)).get, range(len(ctx.needs_input_grad))))

    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with fast.forward_grad_enabled(True):
            duals = [
                tensor if tangent is None else forward_ad.make_dual(forward_ad.unpack_dual(tensor).primal, tangent)
                for tensor, tangent in zip(ctx.saved_tensors, tangents, strict=False)
            ]
            results = operator.reference(*duals, *ctx.reference_settings)
            pairs = [
                None if r is None or i in ctx.constants else forward_ad.unpack_dual(r) for i, r in enumerate(results)
            ]
            return tuple(p and (torch.zeros_like(p.primal) if p.tangent is None else p.tangent) for p in pairs)

    def vmap(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        tensors = [
            t if t is None else t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(args[:count], dims, strict=False)
        ]
        results = operator(*tensors, *args[count:])
        return results, tuple(None if result is None else 0 for result in results)

    methods: dict[str, Any] = {
        "forward": lambda *args: operator.beneath_autograd(*args),
        "setup_context": setup_context,
        "backward": backward if gradient is None else gradient.differentiate,
        "jvp": jvp,
        "vmap": vmap,
    }
    function: Any = type(operator.title, (torch.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()})
    return function.apply
