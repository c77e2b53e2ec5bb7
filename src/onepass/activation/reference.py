"""Activations in plain PyTorch. `constants.py` explains the formulas."""

import torch
from torch import Tensor

from onepass.activation.constants import CUBIC, LIMIT, LINEAR, SILU_LIMIT
from onepass.runtime.layout import compute_type


def _terms(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = input.to(compute_type(input.dtype))
    a = torch.where(x < 0, -x, x).clamp(max=LIMIT)  # not abs, whose derivative at 0 is 0
    return x, a, torch.exp(-a * (LINEAR + CUBIC * a * a))


def gelu_tanh(input: Tensor) -> Tensor:
    x, a, e = _terms(input)
    return (torch.where(x < 0, 0.0, x) - a * e / (1 + e)).to(input.dtype)


def gelu_tanh_backward(grad: Tensor, input: Tensor) -> Tensor:
    x, a, e = _terms(input)
    slope = e * (1 - a * (LINEAR + 3 * CUBIC * a * a) + e) / (1 + e).square()
    return (grad * torch.where(x < 0, slope, 1 - slope)).to(input.dtype)


def activate(x: Tensor, name: str | None) -> Tensor:
    """One of `constants.PLAIN`, or None, on float32."""
    if name == "gelu":
        return x.clamp(min=-LIMIT) * (0.5 * torch.erfc(x * -(0.5**0.5)))
    if name == "silu":
        a = x.abs().clamp(max=SILU_LIMIT)
        return x.clamp(min=0) - a * torch.exp(-a) / (1 + torch.exp(-a))
    return gelu_tanh(x) if name == "gelu_tanh" else x
