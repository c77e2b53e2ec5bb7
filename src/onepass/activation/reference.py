"""Activations in plain PyTorch. `constants.py` explains the formulas."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.activation.constants import CUBIC, LIMITS, LINEAR
from onepass.quant.constants import ROW
from onepass.quant.reference import quantize
from onepass.runtime.layout import compute_type


def _left_half(x: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """a = |x|, and at -a the factor of x and the slope."""
    a = torch.where(x < 0, -x, x).clamp(max=LIMITS[name])  # not abs, whose derivative at 0 is 0
    if name == "gelu":
        tail = 0.5 * torch.erfc(a * math.sqrt(0.5))
        return a, tail, tail - a * math.sqrt(0.5 / math.pi) * torch.exp(-0.25 * a * a).square()
    z, dz = (a, 1.0) if name == "silu" else (a * (LINEAR + CUBIC * a * a), LINEAR + 3 * CUBIC * a * a)
    e = torch.exp(-z)
    return a, e / (1 + e), e * (1 - a * dz + e) / (1 + e).square()


def activate(x: Tensor, name: str | None) -> Tensor:
    """One of `constants.PLAIN`, or None, in the compute type."""
    if name is None:
        return x
    a, tail, _ = _left_half(x, name)
    return torch.where(x < 0, 0.0, x) - a * tail


def activation(input: Tensor, up: Tensor | None, name: str, codes: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    y = activate(input.to(compute_type(input.dtype)), name)
    y = y if up is None else y * up
    return (y.to(input.dtype), None) if codes is None else quantize(y.detach(), codes, ROW)


def activation_backward(
    grad: Tensor, input: Tensor, up: Tensor | None, name: str, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    x, d_input = input.to(compute_type(input.dtype)), None
    if wanted[0]:
        slope = _left_half(x, name)[2]
        d_input = grad * torch.where(x < 0, slope, 1 - slope)
        d_input = (d_input if up is None else d_input * up).to(input.dtype)
    return d_input, (grad * activate(x, name)).to(input.dtype) if wanted[1] else None
