"""A derivative that is one operator, described by positions, so that a repeated call works nothing out again."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from onepass.runtime import control
from onepass.runtime.operator import Gradient, autograd_function

NOTHING = -1  # the position of None


class Wiring(NamedTuple):
    """The backward takes the gradients of the first results, then what was saved, and apart from them `settings`."""

    moving: tuple[int, ...]  # the results that have a derivative
    saved: tuple[int, ...]  # positions among the call's tensors, followed by its results
    backward: Callable[[tuple[Any, ...], tuple[Any, ...]], tuple[Tensor | None, ...]]
    settings: tuple[Any, ...]
    returned: tuple[int, ...]  # for each tensor, a position among the backward's results, followed by its gradients


class Wired(Gradient):
    """`wire(needs_input_grad, *args)` gives the wiring of a call. Its backward takes `grads` gradients."""

    def __init__(self, wire: Callable[..., Wiring], grads: int) -> None:
        super().__init__(self._save, self._backward)
        self._wire, self._grads = wire, grads

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
        ctx.wiring = wiring = self._wire(ctx.needs_input_grad, *inputs)
        ctx.constants = [i for i in range(len(output)) if i not in wiring.moving]
        every = *inputs[: len(wiring.returned)], *output, None
        ctx.save_for_backward(*[every[i] for i in wiring.saved])
        ctx.mark_non_differentiable(*[output[i] for i in ctx.constants if output[i] is not None])
        ctx.set_materialize_grads(False)
        ctx.argument_count = len(inputs)

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wiring = ctx.wiring
        grads = tuple(grads[i] if i in wiring.moving else None for i in range(self._grads))
        if all(grad is None for grad in grads):
            return (None,) * ctx.argument_count
        every = *wiring.backward((*grads, *ctx.saved_tensors), wiring.settings), *grads, None
        return *[every[i] for i in wiring.returned], *[None] * (ctx.argument_count - len(wiring.returned))

    def repeating(
        self, title: str, run: Callable[..., Any], tensors: Sequence[Any], settings: tuple[Any, ...], results: int
    ) -> Callable[..., Any] | None:
        """`run` made differentiable, for tensors like these, if the results that move come first."""
        needs = [tensor is not None and tensor.requires_grad for tensor in tensors]
        moving, saved, differentiate, settings, returned = self._wire(needs, *tensors, *settings)
        if moving[:1] != (0,):
            return None
        count, save, give, controlled = len(moving), itemgetter(*saved), itemgetter(*returned), control.current.get()
        if count == 1 and hasattr(differentiate, "following"):  # a Shortcut
            differentiate = differentiate.following(settings)
        absent, rest = (None,) * (self._grads - count), (None,) * (results - count)

        def forward(ctx: Any, *tensors: Tensor | None) -> Any:
            results = run(*tensors)
            ctx.save_for_backward(*save((*tensors, *results, None)))
            if count > 1:
                ctx.set_materialize_grads(False)
            return results[:count]

        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            grads += absent
            return give((*differentiate(grads + ctx.saved_tensors, settings), *grads, None))

        def controlled_backward(ctx: Any, *grads: Tensor | None) -> Any:
            with control.under(controlled):
                return backward(ctx, *grads)

        apply = autograd_function(title, forward, backward if controlled is None else controlled_backward)
        return lambda *tensors: apply(*tensors) + rest
