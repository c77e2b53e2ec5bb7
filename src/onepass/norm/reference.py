"""The norms in plain PyTorch. `operators.py` says how operands line up."""

import torch
from torch import Tensor

from onepass.norm.arguments import BackwardArgs, ForwardArgs, Gradients, NormArgs, NormResults
from onepass.norm.constants import SHRINK_32, SHRINK_64
from onepass.quant.constants import ROW
from onepass.quant.reference import measure_and_encode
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
    *_, variance = _moments(x.detach(), centre)
    fits = variance.isfinite()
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


def norm(args: ForwardArgs) -> NormResults:
    input, residual, dims = args.input, args.residual, args.dims
    total = scale = None
    if residual is not None:
        total = (residual + _weighted(input.to(compute_type(input.dtype)), args.gate, 0.0, dims)).to(residual.dtype)
    y, _, stats = _normalise(input if total is None else total, dims, args.centre, args.eps)
    y = _weighted(y, args.weight, args.offset, dims)
    if args.bias is not None:
        y = y + aligned(args.bias, y, dims)
    if args.dtype.itemsize == 1:
        y, scale = measure_and_encode(y.detach(), args.dtype, ROW, args.rotation)
    return NormResults(y.to(args.dtype), total, stats if args.keep else None, scale)


rotated_norm = norm


def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
    output.copy_(norm(NormArgs(input, weight, bias, None, None, 1, True, 0.0, eps, output.dtype, False)).out)


def norm_backward(args: BackwardArgs) -> Gradients:
    total, weight, bias, gate, dims = args.total, args.weight, args.bias, args.gate, args.dims
    total_wanted, weight_wanted, bias_wanted, gate_wanted = args.wanted
    # Not from `stats`, so that this can be differentiated again.
    normed, rstd, _ = _normalise(total, dims, args.centre, args.eps)
    dy, row = args.grad.to(normed.dtype), tuple(range(-dims, 0))
    g = _weighted(dy, weight, args.offset, dims)
    centred = g - g.mean(row, keepdim=True) if args.centre else g
    dx = (centred - normed * (g * normed).mean(row, keepdim=True)) * rstd
    dx = dx if args.total_grad is None else dx + args.total_grad
    return Gradients(
        dx.to(total.dtype) if total_wanted else None,
        reduced(dy * normed, weight, dims) if weight_wanted and weight is not None else None,
        reduced(dy, bias, dims) if bias_wanted and bias is not None else None,
        reduced(dx * args.input, gate, dims) if gate_wanted and gate is not None and args.input is not None else None,
        None if args.input_dtype is None else _weighted(dx, gate, 0.0, dims).to(args.input_dtype),
    )
