"""LayerNorm in plain PyTorch."""

import math

import torch
from torch import Tensor

from onepass.norm.constants import SHRINK_32, SHRINK_64
from onepass.runtime.layout import compute_type


def _moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first = x[:, :1].detach()
    centre = (first + (x - first).mean(1, keepdim=True)).detach()
    rest = (x - centre).mean(1, keepdim=True)  # what rounding left out of the centre
    centred = x - centre - rest
    return centred, centre - first + rest, centred.square().mean(1, keepdim=True)


def _normalise(input: Tensor, dims: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised rows, their inverse deviations, and the saved statistics."""
    split = input.dim() - dims
    x = input.reshape(math.prod(input.shape[:split]), math.prod(input.shape[split:])).to(compute_type(input.dtype))
    fits = _moments(x.detach())[2].isfinite()
    shrink = torch.where(fits, 1.0, x.new_full((), SHRINK_64 if x.dtype == torch.float64 else SHRINK_32))
    centred, mean, variance = _moments(x * shrink)
    rstd = 1 / (variance + eps * shrink * shrink).sqrt()
    return centred * rstd, rstd * shrink, torch.cat([mean, torch.where(fits, rstd, -rstd)], 1).detach()


def layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, dtype: torch.dtype, keep: bool
) -> tuple[Tensor, Tensor | None]:
    y, _, stats = _normalise(input, dims, eps)
    if weight is not None:
        y = y * weight.flatten()
    if bias is not None:
        y = y + bias.flatten()
    return y.to(dtype).reshape(input.shape), stats if keep else None


def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
    output.copy_(layer_norm(input, weight, bias, 1, eps, output.dtype, False)[0])


def layer_norm_backward(
    grad: Tensor, input: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dims: int, eps: float,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    normed, rstd, _ = _normalise(input, dims, eps)  # not from `stats`, so that this can be differentiated again
    dy = grad.reshape(normed.shape).to(normed.dtype)
    g = dy if weight is None else dy * weight.flatten()
    dx = (g - g.mean(1, keepdim=True) - normed * (g * normed).mean(1, keepdim=True)) * rstd
    return (
        dx.to(input.dtype).reshape(input.shape) if wanted[0] else None,
        (dy * normed).sum(0).to(weight.dtype).reshape(weight.shape) if wanted[1] and weight is not None else None,
        dy.sum(0).to(bias.dtype).reshape(bias.shape) if wanted[2] and bias is not None else None,
    )
