"""Activations in plain PyTorch. `constants.py` explains the formulas."""

import math

import torch
from torch import Tensor

from onepass.activation.arguments import ActivationArgs, ActivationResults, BackwardArgs, Gradients
from onepass.activation.constants import CUBIC, LIMITS, LINEAR
from onepass.quant.constants import ROW
from onepass.quant.reference import measure_and_encode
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


def activation(args: ActivationArgs) -> ActivationResults:
    y = activate(args.input.to(compute_type(args.input.dtype)), args.name)
    y = y if args.up is None else y * args.up
    if args.codes is None:
        return ActivationResults(y.to(args.input.dtype), None)
    return ActivationResults(*measure_and_encode(y.detach(), args.codes, ROW))


def activation_backward(args: BackwardArgs) -> Gradients:
    grad, input, up, name, (input_wanted, up_wanted) = args
    x, d_input = input.to(compute_type(input.dtype)), None
    if input_wanted:
        _, _, slope = _left_half(x, name)
        d_input = grad * torch.where(x < 0, slope, 1 - slope)
        d_input = (d_input if up is None else d_input * up).to(input.dtype)
    return Gradients(d_input, (grad * activate(x, name)).to(input.dtype) if up_wanted else None)
