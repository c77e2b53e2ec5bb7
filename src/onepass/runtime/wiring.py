"""A derivative that is one operator, described by positions, so that a repeated call works nothing out again."""

from collections.abc import Callable, Sequence
from inspect import ismethod
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.runtime import control
from onepass.runtime.operator import Gradient, autograd_function
from onepass.runtime.unrolled import function, listed, names

NOTHING = -1  # the position of None


class Wiring(NamedTuple):
    """The backward takes the gradients of the first results, then what was saved, and apart from them `settings`."""

    moving: tuple[int, ...]  # the results that have a derivative
    saved: tuple[int, ...]  # positions among the call's tensors, followed by its results
    backward: Callable[[tuple[Any, ...], tuple[Any, ...]], tuple[Tensor | None, ...]]
    settings: tuple[Any, ...]
    returned: tuple[int, ...]  # for each tensor, a position among the backward's results, followed by its gradients


class Wired(Gradient):
    """`wire(needs_input_grad, *args)` gives the wiring of a call. Its backward takes `grads` and gives `results`."""

    def __init__(self, wire: Callable[..., Wiring], grads: int, results: int) -> None:
        super().__init__(self._save, self._backward)
        self._wire, self._grads, self._results = wire, grads, results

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
        self, title: str, body: list[str], visible: dict[str, Any], tensors: Sequence[Any], settings: tuple[Any, ...],
        results: Sequence[Any],
    ) -> tuple[Callable[..., Any], str] | None:  # fmt: skip
        """Make differentiable the `body` that turns t0, t1... into r0, r1..., if the results that move come first.

        Returns `apply`, and an expression that calls it.
        """
        present = [tensor is not None for tensor in tensors]
        needs = [tensor is not None and tensor.requires_grad for tensor in tensors]
        moving, saved, differentiate, settings, returned = self._wire(needs, *tensors, *settings)
        if moving[:1] != (0,):
            return None
        count, controlled = len(moving), control.current.get()
        given, made, grads = names("t", tensors, "None"), names("r", results, "None"), names("g", moving)
        inputs, kept = listed(compress(given, present)), [(*given, *made, "None")[i] for i in saved]
        forward = function(
            f"ctx, {inputs}", *body, f"ctx.save_for_backward({listed(name for name in kept if name != 'None')})",
            f"ctx.set_materialize_grads(False); return {listed(made[:count])}" if count > 1 else "return r0", **visible,
        )  # fmt: skip
        passed = grads + ["None"] * (self._grads - count)
        taken, every = listed(passed, kept), [*(f"found[{i}]" for i in range(self._results)), *passed, "None"]
        general = f"differentiate(({taken}), settings)"
        quick = f"not compiling() and last[0]({taken}) or differentiate(({taken}), settings, last)"
        backward = function(
            f"ctx, {listed(grads)}", f"{listed(name for name in kept if name != 'None')} = ctx.saved_tensors",
            f"found = {quick if ismethod(differentiate) else general}",  # a method is a CallCache's `call`
            f"return {listed(every[i] for i in compress(returned, present))}", differentiate=differentiate,
            settings=settings, last=[lambda *tensors: None], compiling=torch.compiler.is_dynamo_compiling,
        )  # fmt: skip

        def controlled_backward(ctx: Any, *grads: Tensor | None) -> Any:
            with control.under(controlled):
                return backward(ctx, *grads)

        apply = autograd_function(title, forward, backward if controlled is None else controlled_backward)
        return apply, f"{'*' * (count > 1)}apply({inputs}), {'None, ' * (len(results) - count)}"
