"""The operator that a compiled graph calls: stretches of tokens, each normalised and rotated, side by side."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.rotary import rotary_into
from onepass.runtime import backends, control
from onepass.runtime.cached_call import Fill
from onepass.runtime.call_cache import CallCache


class _Segment(NamedTuple):
    input: Tensor
    weight: Tensor | None
    cos: Tensor
    sin: Tensor
    eps: float | None
    interleaved: bool
    dtype: torch.dtype


class _Result(NamedTuple):
    out: Tensor


def _rotate(segment: _Segment, out: Tensor) -> None:
    x, weight, cos, sin, eps, interleaved, _ = segment
    rotary_into.run(x, x.narrow(2, 0, 0), weight, weight, cos, sin, eps, interleaved, out, out)


def _bind(segment: _Segment, result: _Result) -> Fill:
    from onepass.rotary.gpu import bind_queries

    x, weight, cos, sin, eps, interleaved, dtype = segment

    def from_copies(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, out: Tensor) -> None:
        _rotate(_Segment(x, weight, cos, sin, eps, interleaved, dtype), out)

    return bind_queries(x, weight, cos, sin, eps, interleaved, result.out) or from_copies


class _OneSegment:
    """The usual call, in a form that a `CallCache` can bind."""

    title, is_backward = "Rotary", False
    gradient: Any = None

    def __call__(self, *given: Any) -> _Result:
        result = self.allocate(segment := _Segment(*given))
        _rotate(segment, result.out)
        return result

    def allocate(self, segment: _Segment) -> _Result:
        return _Result(segment.input.new_empty(segment.input.shape, dtype=segment.dtype))

    def binder(self, device: torch.device) -> Callable[[_Segment, _Result], Fill] | None:
        backend, _ = backends.choose(device, (control.current.get() or control.Control()).forced)
        return _bind if backend == "triton" else None


_cached = CallCache(_OneSegment(), _Segment).call


def _allocate(
    inputs: list[Tensor],
    weights: list[Tensor | None],
    cos: list[Tensor],
    sin: list[Tensor],
    eps: list[float],
    interleaved: bool,
    dtype: torch.dtype,
) -> Tensor:
    B, _, heads, D = inputs[0].shape
    return inputs[0].new_empty((B, sum(x.shape[1] for x in inputs), heads, D), dtype=dtype)


def _run(
    inputs: list[Tensor],
    weights: list[Tensor | None],
    cos: list[Tensor],
    sin: list[Tensor],
    eps: list[float],
    interleaved: bool,
    dtype: torch.dtype,
) -> Tensor:
    epsilons = [None if each == NO_NORM else each for each in eps]
    if len(inputs) == 1:
        (result,) = _cached((inputs[0], weights[0], cos[0], sin[0]), (epsilons[0], interleaved, dtype))
        return result
    result = _allocate(inputs, weights, cos, sin, eps, interleaved, dtype)
    for i, out in enumerate(result.split_with_sizes([x.shape[1] for x in inputs], 1)):
        _rotate(_Segment(inputs[i], weights[i], cos[i], sin[i], epsilons[i], interleaved, dtype), out)
    return result


NO_NORM = -1.0  # in the place of an eps. The other arguments are `rotary_into`'s, with one for each stretch.
torch.library.define(
    "onepass::rotary",
    "(Tensor[] inputs, Tensor?[] weights, Tensor[] cos, Tensor[] sin, float[] eps, bool interleaved,"
    " ScalarType dtype) -> Tensor",
)
torch.library.impl("onepass::rotary", "default", _run)
torch.library.register_fake("onepass::rotary", _allocate)
rotary = torch.ops.onepass.rotary.default
