"""Quantising a tensor by row and multiplying it, as one call that a `CallCache` can repeat."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.gemm import ops
from onepass.quant import ops as conversions
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache


def input_codes(weight: Tensor) -> torch.dtype:
    """e5m2 is for weights that need its range. Inputs have scales of their own, and do better with e4m3fn."""
    return torch.int8 if weight.dtype == torch.int8 else torch.float8_e4m3fn


def _steps(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The options of `quantize`, and those of the product."""
    per, rotation, activation, out_dtype, quantize_to = args[6:11]
    second = ("row", rotation), per, rotation, activation, out_dtype, quantize_to, "precise"
    return (input_codes(args[1]), "row", rotation), second


class Quantising:
    """Takes the input, the weight's codes and scale, bias, gate and residual, and then the options that `_steps` reads.

    Gives the product's two results, and then the input's codes and scale.
    """

    title, gradient, is_backward = "Quantising", None, False

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        first, second = _steps(args)
        encoded = conversions._measure(args[:1], first)
        return *ops._call((*encoded, *args[1:6]), second), *encoded

    def allocate(self, *args: Any) -> tuple[Any, ...]:
        first, second = _steps(args)
        encoded = conversions._quantize.allocate(*conversions._settle(args[0], *first))
        return *ops._product.allocate(*ops._settle(*encoded, *args[1:6], *second)), *encoded

    def binder(self, device: torch.device) -> Callable[..., Any] | None:
        binders = conversions._quantize.binder(device), ops._product.binder(device)
        return None if None in binders else partial(self._bind, *binders)

    def _bind(self, bind_quantize: Any, bind_product: Any, *args: Any) -> Callable[..., None]:
        (first, second), results, encoded = _steps(args), args[-4:-2], args[-2:]
        quantize = bind_quantize(*conversions._settle(args[0], *first), *encoded)
        multiply = bind_product(*ops._settle(*encoded, *args[1:6], *second), *results)

        def fill(input: Tensor, *rest: Any) -> None:
            quantize(input, *rest[7:])
            multiply(*rest[7:], *rest[:7])

        return fill


def _validate(input: Tensor, codes: Tensor, *rest: Any) -> tuple[Any, ...]:
    checks.tensor("input", input)
    if input.shape[-1:] != codes.shape[-1:]:
        raise checks.ShapeError(f"input must have shape (..., {codes.shape[-1]}), got {tuple(input.shape)}")
    checks.same_device("input", input, "the layer", codes)
    return input, codes, *rest


dynamic_linear = CallCache(Quantising(), _validate).call
