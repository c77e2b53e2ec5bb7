"""The experts step by step, as PyTorch ops around two grouped GEMMs. It is differentiable and never waits for a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.experts.activations import activate
from onepass.experts.arguments import ExpertsArgs, Stack
from onepass.gemm.grouped import grouped_gemm, input_gradient
from onepass.gemm.packed import packed_gemm
from onepass.quant.constants import ROW, STRIP, TENSOR, Group
from onepass.quant.ops import measure_and_encode
from onepass.runtime.gradients import wants_grad
from onepass.runtime.layout import compute_type


class Routes(NamedTuple):
    """Sorted by expert. Those to no expert come last, and are in no group."""

    order: Tensor  # the number of each
    experts: Tensor
    offsets: Tensor


def check_indices(indices: Tensor, count: int) -> None:
    """For a CPU. `count` itself means no expert."""
    if indices.numel():
        least, most = map(int, indices.aminmax())
        if least < 0 or most > count:
            got = least if least < 0 else most
            raise ValueError(f"expert_indices must be from 0 to {count}, of which {count} means no expert, got {got}")


def _sorted(indices: Tensor, count: int) -> Routes:
    flat = indices.reshape(-1)
    experts, order = torch.where((flat >= 0) & (flat < count), flat, count).sort(stable=True)
    return Routes(order, experts, torch.searchsorted(experts, torch.arange(count + 1, device=flat.device)))


def hidden_group(down: Stack) -> Group:
    """A scale for each 128 hidden values confines an outlier, as a rotation spreads it."""
    return ROW if down.rotation > 1 else STRIP


def _flat_scale(stack: Stack) -> Tensor:
    return stack.scale.flatten(0, 1) if stack.group.cols else stack.scale


def _multiply(rows: Tensor, offsets: Tensor, stack: Stack, group: Group | None, dtype: torch.dtype) -> Tensor:
    if (packed := stack.packed) is not None:
        return packed_gemm(
            rows if rows.itemsize == 2 else rows.bfloat16(), *packed, None, None, None, offsets, None, dtype
        )[0]
    if group is None:
        a, a_scale = rows if rows.itemsize == 2 else rows.bfloat16(), None
    else:
        a, a_scale = measure_and_encode(rows, stack.input_codes, group, stack.rotation)
    tensors = a, a_scale, stack.codes, _flat_scale(stack), None, None, None, offsets
    return grouped_gemm(*tensors, group or TENSOR, stack.group, None, dtype, False)[0]


class _StraightThrough(torch.autograd.Function):
    """The gradient is that of the GEMM with the dequantised weights, as if its input were not rounded."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        offsets: Tensor,
        codes: Tensor,
        scale: Tensor,
        further: Any,
        rotation: int,
        group: Any,
        dtype: Any,
    ) -> Tensor:
        ctx.save_for_backward(offsets, codes, scale, further)
        ctx.rotation = rotation
        return _multiply(rows, offsets, Stack(codes, scale, further, None, rotation), group, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offsets, codes, scale, further = ctx.saved_tensors
        stack = Stack(codes, scale, further, None, ctx.rotation)
        weights = stack.packed or (codes, _flat_scale(stack), None, None)
        return input_gradient(grad, *weights, offsets, stack.group, ctx.rotation), *[None] * 7


def _linear(rows: Tensor, routes: Routes, stack: Stack, group: Group | None, dtype: torch.dtype) -> Tensor:
    """With None for `group`, the rows stay in 16 bits."""
    if wants_grad(rows):
        z = _StraightThrough.apply(
            rows, routes.offsets, stack.codes, stack.scale, stack.further, stack.rotation, group, dtype
        )
    else:
        z = _multiply(rows, routes.offsets, stack, group, dtype)
    return z if stack.bias is None else z + stack.bias[routes.experts.clamp(max=stack.bias.shape[0] - 1)].to(dtype)


class Mixture(NamedTuple):
    up: Stack
    down: Stack
    quantizes: bool
    activation: Callable[[Tensor], Tensor]
    after: Callable[[Tensor, Tensor], Tensor] | None = None  # of the experts' results, and of whose each row is


def step_by_step(input: Tensor, indices: Tensor, weights: Tensor, mixture: Mixture, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the GEMMs' results."""
    (tokens, k), (count, width, _), up, down = indices.shape, mixture.down.codes.shape, mixture.up, mixture.down
    routes = _sorted(indices, count)
    # No place is read twice, so the backward adds with `sum`, and not with atomics.
    rows = input[:, None].expand(tokens, k, width)[routes.order // max(k, 1), routes.order % max(k, 1)]
    hidden = mixture.activation(_linear(rows, routes, up, ROW if mixture.quantizes else None, dtype))
    results = _linear(hidden, routes, down, hidden_group(down) if mixture.quantizes else None, dtype)
    if mixture.after is not None:
        results = mixture.after(results, routes.experts.clamp(max=count - 1))
    places = torch.empty_like(routes.order).scatter_(0, routes.order, torch.arange(tokens * k, device=input.device))
    weights = torch.where((indices >= 0) & (indices < count), weights, 0).to(compute_type(input.dtype))
    return (results[places].view(tokens, k, width) * weights[:, :, None]).sum(1).to(input.dtype)


def of_operator(args: ExpertsArgs) -> Tensor:
    activation = args.activation
    mixture = Mixture(*args.stacks, args.quantizes, lambda z: activate(z, activation))
    dtype = compute_type(args.input.dtype) if args.input.is_cpu else args.input.dtype  # where 16 bits gain nothing
    return step_by_step(args.input, args.indices, args.weights, mixture, dtype)
