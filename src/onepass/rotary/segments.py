"""The operator that a compiled graph calls: stretches of tokens, each normalised and rotated, side by side."""

import torch
from torch import Tensor

from onepass.rotary import rotary_into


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
    result = _allocate(inputs, weights, cos, sin, eps, interleaved, dtype)
    parts = result.split_with_sizes([x.shape[1] for x in inputs], 1) if len(inputs) > 1 else [result]
    for i, (x, out) in enumerate(zip(inputs, parts, strict=True)):
        no_keys = x.narrow(2, 0, 0)
        own_eps = None if eps[i] == NO_NORM else eps[i]
        rotary_into.run(x, no_keys, weights[i], weights[i], cos[i], sin[i], own_eps, interleaved, out, out)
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
