"""An operator under `torch.func`, forward-mode differentiation and second derivatives.

Values and first gradients still come from the kernels. Tangents, and gradients of gradients, are composed from the
reference, as PyTorch composes its own.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

if TYPE_CHECKING:
    from onepass.runtime.operator import Operator


def _pulled_back(function: Callable[..., Any], tensors: Sequence[Tensor], grads: tuple[Tensor, ...]) -> Sequence[Any]:
    if torch._C._are_functorch_transforms_active() or any(map(is_functorch_wrapped_tensor, tensors)):
        return torch.func.vjp(function, *tensors)[1](grads)  # which refuses to run under hooks on saved tensors
    further = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [tensor.view_as(tensor) for tensor in tensors]  # apart, even if one was computed from another
        pairs = [pair for pair in zip(function(*tensors), grads, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(tensors)
    results, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(results, tensors, grads, create_graph=further, allow_unused=True)


def transformable(operator: "Operator") -> Callable[..., Any]:
    """For an operator whose tensors come first, and which takes one more leading dimension on all of them alike."""
    count, gradient = len(operator.tensor_positions), operator.gradient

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
        tensors, moving = ctx.saved_tensors, [i for i in range(count) if ctx.needs_input_grad[i]]

        def composed(*moved: Tensor) -> tuple[Tensor, ...]:
            merged = dict(enumerate(tensors)) | dict(zip(moving, moved, strict=True))
            results = operator.reference(*merged.values(), *ctx.reference_settings)
            return tuple(result for result, grad in zip(results, grads, strict=True) if grad is not None)

        given = tuple(grad for grad in grads if grad is not None)
        found = _pulled_back(composed, [tensors[i] for i in moving], given) if given else ()
        return tuple(map(dict(zip(moving, found, strict=False)).get, range(len(ctx.needs_input_grad))))

    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with forward_ad._set_fwd_grad_enabled(True):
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
