"""How an operator is differentiated: by two functions, or by a `BackwardSpec` that names the tensors of one more."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.runtime import control
from onepass.runtime.compat.pytorch import FastPath

Tensors = tuple[Tensor | None, ...]


def wants_grad(*tensors: Tensor | None) -> bool:
    """Whether a call on these tensors should keep what its backward needs."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


@dataclass
class Gradient:
    """The two halves of a derivative, as `torch.library.register_autograd` takes them.

    For an operator that `batches`, `save` also lists in `ctx.constants` the results that have no derivative.
    """

    save: Callable[[Any, Any, Any], None]
    backward: Callable[..., Any]

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.control = control.current.get()  # the backward runs later, and for a GPU on another thread
        self.save(ctx, inputs, output)

    def differentiate(self, ctx: Any, *grads: Tensor) -> Any:
        if ctx.control is None:
            return self.backward(ctx, *grads)
        with control.under(ctx.control):
            return self.backward(ctx, *grads)


class BackwardSpec(NamedTuple):
    """The backward of one call, by the names of tensors. The gradient of a result `x` is named "grad_x"."""

    differentiable: tuple[str, ...]  # the results that have a derivative, in their order
    call: Callable[[Any], Sequence[Tensor | None]]  # takes the tensors, as one tuple
    tensors: tuple[str | None, ...]  # of `call`: arguments and results of the forward, which are saved, and gradients
    returns: tuple[str, ...]  # the names of what `call` returns
    gradients: Mapping[str, str]  # for each argument that gets a gradient, its name: one of `returns` or of `tensors`


def _picker(wanted: Sequence[str | None], names: Sequence[str]) -> Callable[[Sequence[Any]], Tensors]:
    """Takes the values of `names` followed by None, and gives the `wanted` ones: None for any that is not there."""
    positions = [names.index(name) if name in names else len(names) for name in wanted]
    if len(positions) < 2:  # `itemgetter` gives no tuple for these
        start = min(positions, default=0)
        return itemgetter(slice(start, start + len(positions)))
    return itemgetter(*positions)


class _Routes:
    """A spec as functions that pick tensors, so that a repeated call looks up no names."""

    def __init__(
        self, spec: BackwardSpec, arguments: Sequence[str], results: Sequence[str], grads: Sequence[str]
    ) -> None:
        """The forward has `arguments` and `results`, and the backward is given the gradients of `grads`."""
        known = [*arguments, *results]
        saved = [name for name in dict.fromkeys(spec.tensors) if name is not None and name in known]
        incoming = [f"grad_{name}" if name in spec.differentiable else "" for name in grads]
        self.spec = spec
        self.saved = _picker(saved, known)
        self.inputs = _picker(spec.tensors, [*incoming, *saved])
        self.outputs = _picker([spec.gradients.get(name) for name in arguments], [*spec.returns, *incoming])


class SpecifiedGradient(Gradient):
    """`specify(args, needs)` gives a call's spec, from its record and the names of the tensors that need a gradient."""

    def __init__(self, specify: Callable[[Any, set[str]], BackwardSpec], arguments: Any, results: Any) -> None:
        """`arguments` and `results` are the operator's record types."""
        super().__init__(self._save, self._backward)
        self._specify, self._arguments, self._results = specify, arguments, results._fields

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        args = self._arguments._make(inputs)
        spec = self._specify(args, set(compress(args._fields, ctx.needs_input_grad)))
        ctx.routes = _Routes(spec, args._fields, self._results, self._results)
        ctx.constants = [i for i, name in enumerate(self._results) if name not in spec.differentiable]
        ctx.save_for_backward(*ctx.routes.saved((*inputs, *output, None)))
        ctx.mark_non_differentiable(*[output[i] for i in ctx.constants if output[i] is not None])
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, *grads: Tensor | None) -> Tensors:
        routes = ctx.routes
        if all(grad is None or i in ctx.constants for i, grad in enumerate(grads)):
            return (None,) * len(self._arguments._fields)
        found = routes.spec.call(routes.inputs((*grads, *ctx.saved_tensors, None)))
        return routes.outputs((*found, *grads, None))

    def around(
        self, run: Callable[..., Tensors], args: Any, present: Sequence[str], title: str, fast: FastPath
    ) -> tuple[Callable[..., Tensors], int] | None:
        """Make `run` differentiable, for calls like `args`. Both take the `present` tensors alone.

        The function gives only the results that have a derivative, and comes with their number. Unless those are the
        first ones, there is no such function.
        """
        spec = self._specify(args, {name for name in present if getattr(args, name).requires_grad})
        count, controlled = len(spec.differentiable), control.current.get()
        if count == 0 or spec.differentiable != self._results[:count]:
            return None
        routes = _Routes(spec, present, self._results, spec.differentiable)
        saved, inputs, outputs, call = routes.saved, routes.inputs, routes.outputs, spec.call

        def forward(ctx: Any, *tensors: Tensor) -> Tensors:
            results = run(*tensors)
            ctx.save_for_backward(*saved(tensors + results + (None,)))
            if count > 1:
                ctx.set_materialize_grads(False)
            return results[:count]

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            return outputs((*call(inputs(grads + ctx.saved_tensors + (None,))), *grads, None))

        def controlled_backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            with control.under(controlled):
                return backward(ctx, *grads)

        apply = fast.autograd_function(title, forward, backward if controlled is None else controlled_backward)
        return apply, count
