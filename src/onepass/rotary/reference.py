"""Rotary position embedding in plain PyTorch."""

import torch
from torch import Tensor


def rotated(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float | None, interleaved: bool) -> Tensor:
    """In float32."""
    wide = x.float()
    if eps is not None:
        over = (-2, -1) if weight is not None and weight.dim() == 2 else -1
        wide = wide * (wide.square().mean(over, keepdim=True) + eps).rsqrt()
    if weight is not None:
        wide = wide * weight
    pairs, side = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = wide.unflatten(-1, pairs).unbind(side)
    return wide * cos[:, :, None] + torch.stack([-b, a], side).flatten(-2) * sin[:, :, None]


def rotary_into(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    interleaved: bool,
    q_out: Tensor,
    k_out: Tensor,
) -> None:
    q_out.copy_(rotated(q, q_weight, cos, sin, eps, interleaved))
    if k.numel():
        k_out.copy_(rotated(k, k_weight, cos, sin, eps, interleaved))
