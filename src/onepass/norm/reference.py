"""The norms in plain PyTorch. `operators.py` says how operands line up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.norm.constants import SHRINK_32, SHRINK_64
from onepass.quant.constants import ROW
from onepass.quant.reference import quantize
from onepass.runtime.layout import compute_type


def aligned(operand: Tensor, input: Tensor, dims: int) -> Tensor:
    """`operand` in a shape that broadcasts against `input`."""
    ones = (1,) * (input.dim() - operand.dim())
    return operand.reshape(*operand.shape[:-dims], *ones, *operand.shape[-dims:])


def reduced(terms: Tensor, operand: Tensor, dims: int) -> Tensor:
    """The gradient of an operand, from its terms for every element of the input."""
    return terms.sum_to_size(aligned(operand, terms, dims).shape).reshape(operand.shape).to(operand.dtype)


def _moments(x: Tensor, centre: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not centre:
        variance = x.square().mean(-1, keepdim=True)
        return x, torch.zeros_like(variance), variance
    first = x[..., :1].detach().sum(-1, keepdim=True)  # a sum, in case the row is empty
    nearest = (first + (x - first).mean(-1, keepdim=True)).detach()
    rest = (x - nearest).mean(-1, keepdim=True)  # what rounding left out of the mean
    centred = x - nearest - rest
    return centred, nearest - first + rest, centred.square().mean(-1, keepdim=True)


def _normalise(input: Tensor, dims: int, centre: bool, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised input, the inverse deviations of its rows, and the saved statistics."""
    x = input.flatten(-dims).to(compute_type(input.dtype))
    fits = _moments(x.detach(), centre)[2].isfinite()
    shrink = torch.where(fits, 1.0, torch.full_like(fits, SHRINK_64 if x.itemsize == 8 else SHRINK_32, dtype=x.dtype))
    centred, mean, variance = _moments(x * shrink, centre)
    rstd = 1 / (variance + eps * shrink * shrink).sqrt()
    stats = torch.cat([mean, torch.where(fits, rstd, -rstd)], -1).detach()
    return (centred * rstd).reshape(input.shape), (rstd * shrink).reshape(*input.shape[:-dims], *(1,) * dims), stats


def _weighted(values: Tensor, weight: Tensor | None, offset: float, dims: int) -> Tensor:
    if weight is None:
        return values
    weight = aligned(weight, values, dims).to(values.dtype)
    return values * (weight + offset if offset else weight)


def norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, dims: int,
    centre: bool, offset: float, eps: float, dtype: torch.dtype, keep: bool, rotation: int = 1,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    total = scale = None
    if residual is not None:
        total = (residual + _weighted(input.to(compute_type(input.dtype)), gate, 0.0, dims)).to(residual.dtype)
    y, _, stats = _normalise(input if total is None else total, dims, centre, eps)
    y = _weighted(y, weight, offset, dims)
    if bias is not None:
        y = y + aligned(bias, y, dims)
    if dtype.itemsize == 1:
        y, scale = quantize(y.detach(), dtype, ROW, rotation)
    return y.to(dtype), total, stats if keep else None, scale


rotated_norm = norm


def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
    output.copy_(norm(input, weight, bias, None, None, 1, True, 0.0, eps, output.dtype, False)[0])


def norm_backward(
    grad: Tensor, total_grad: Tensor | None, total: Tensor, weight: Tensor | None, bias: Tensor | None,
    gate: Tensor | None, input: Tensor | None, stats: Tensor, dims: int, centre: bool, offset: float, eps: float,
    wanted: Sequence[bool], input_dtype: torch.dtype | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    normed, rstd, _ = _normalise(total, dims, centre, eps)  # not from `stats`, so that this can be differentiated again
    dy, row = grad.to(normed.dtype), tuple(range(-dims, 0))
    g = _weighted(dy, weight, offset, dims)
    dx = ((g - g.mean(row, keepdim=True) if centre else g) - normed * (g * normed).mean(row, keepdim=True)) * rstd
    dx = dx if total_grad is None else dx + total_grad
    return (
        dx.to(total.dtype) if wanted[0] else None,
        reduced(dy * normed, weight, dims) if wanted[1] and weight is not None else None,
        reduced(dy, bias, dims) if wanted[2] and bias is not None else None,
        reduced(dx * input, gate, dims) if wanted[3] and gate is not None and input is not None else None,
        None if input_dtype is None else _weighted(dx, gate, 0.0, dims).to(input_dtype),
    )
