"""The experts' operator: checks, registration and the gradient."""

from typing import Any

import torch
from torch import Tensor

from onepass.experts import steps
from onepass.experts.arguments import TENSORS, ExpertsArgs, ExpertsResults, Stack
from onepass.gemm.constants import MAX_CODES, MAX_SIZE
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache
from onepass.runtime.gradients import Gradient
from onepass.runtime.operator import Operator


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The steps run again, so that a forward keeps nothing of the size of its routes."""
    wanted, saved = ctx.needs_input_grad[:TENSORS], ctx.saved_tensors
    with torch.enable_grad():
        tensors: list[Any] = [
            each if each is None else each.detach().requires_grad_(need)
            for each, need in zip(saved, wanted, strict=True)
        ]
        out = steps.of_operator(ExpertsArgs._make([*tensors, *ctx.options]))
        found = iter(torch.autograd.grad(out, [each for each, need in zip(tensors, wanted, strict=True) if need], grad))
    return *(next(found) if need else None for need in wanted), *[None] * len(ctx.options)


operator = Operator(
    "experts(Tensor input, Tensor indices, Tensor weights, Tensor up, Tensor up_scale, Tensor? up_further,"
    " Tensor? up_bias, Tensor down, Tensor down_scale, Tensor? down_further, Tensor? down_bias, int up_rotation,"
    " int down_rotation, bool quantizes, str function, float[]? clamp) -> Tensor",
    "onepass.experts",
    lambda args: ExpertsResults(args.input.new_empty(args.input.shape)),
    Gradient(_save, torch.autograd.function.once_differentiable(_backward)),
    arguments=ExpertsArgs,
    cached=True,
)


def check_call(input: Tensor, indices: Tensor, weights: Tensor, up: Stack) -> None:
    """With any leading dimensions."""
    checks.tensor("input", input)
    checks.tensor("expert_indices", indices, (torch.int64, torch.int32))
    if input.shape[-1:] != up.shape[-1:]:
        raise checks.ShapeError(f"input must have shape (..., {up.shape[-1]}), got {tuple(input.shape)}")
    if indices.dim() != input.dim() or indices.shape[:-1] != input.shape[:-1]:
        wanted = ", ".join([*map(str, input.shape[:-1]), "k"])
        raise checks.ShapeError(f"expert_indices must have shape ({wanted}), got {tuple(indices.shape)}")
    checks.same_device("input", input, "the layer", up.codes)
    checks.same_device("expert_indices", indices, "input", input)
    checks.companion("expert_weights", weights, checks.FLOATS, tuple(indices.shape), "input", input)
    if indices.numel() > (most := min(MAX_SIZE // 2, MAX_CODES // max(up.shape[1], up.shape[2]))):
        raise checks.ShapeError(f"expert_indices must hold at most {most} routes, got {indices.numel()}")


def _validate(*given: Any) -> ExpertsArgs:
    args = ExpertsArgs(*given)
    check_call(args.input, args.indices, args.weights, args.stacks[0])
    for name, stack in zip(("gate_up", "down"), args.stacks, strict=True):
        stack.check(name, args.input)
        if args.quantizes and stack.packed is not None:
            raise ValueError(f"quantizes must be False, as {name} is in a packed format")
    return args


_call = CallCache(operator, _validate).call


def experts(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
    """Takes the fields of `ExpertsArgs`."""
    return operator.returned(_call(tensors, options))
