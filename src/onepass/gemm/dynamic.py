"""Dynamic quantisation: a tensor is quantised by row and then multiplied, in one cached call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.gemm import ops
from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.constants import MAX_SIZE
from onepass.quant import ops as conversions
from onepass.quant.arguments import QuantizeArgs, QuantizeResults
from onepass.quant.constants import ROW, Group, Per
from onepass.quant.formats import format_of
from onepass.quant.quantized import checked_group, unchecked
from onepass.runtime import backends, checks, control
from onepass.runtime.cached_call import Fill
from onepass.runtime.call_cache import CallCache
from onepass.runtime.layer_cache import LayerCache, Rebind


def input_codes(weight: Tensor) -> torch.dtype:
    """What the input of a layer with these codes is quantised to."""
    return format_of(weight.dtype).input_format.storage


class _Args(NamedTuple):
    input: Tensor
    w: Tensor
    w_scale: Tensor
    bias: Tensor | None
    gate: Tensor | None
    residual: Tensor | None
    w_group: Group
    rotation: int
    activation: str | None
    dtype: torch.dtype

    def quantize(self) -> QuantizeArgs:
        return QuantizeArgs(self.input, input_codes(self.w), ROW, self.rotation)

    def gemm(self, a: Tensor, a_scale: Tensor) -> GemmArgs:
        tensors = a, a_scale, self.w, self.w_scale, self.bias, self.gate, self.residual
        return GemmArgs(*tensors, ROW, self.w_group, self.activation, self.dtype, False)


class _Results(NamedTuple):
    out: Tensor
    out_scale: Tensor | None
    a: Tensor
    a_scale: Tensor


class _QuantizeThenGemm:
    """The two operators, as one that a `CallCache` can bind."""

    title, is_backward = "DynamicLinear", False
    gradient: Any = None

    def __call__(self, *given: Any) -> tuple[Tensor | None, ...]:
        args = _Args(*given)
        a, a_scale = conversions.measure_and_encode(*args.quantize())
        return *ops.gemm(*args.gemm(a, a_scale)), a, a_scale

    def allocate(self, args: _Args) -> _Results:
        a, a_scale = conversions.measure_and_encode.allocate(args.quantize())
        out, out_scale = ops.gemm.allocate(args.gemm(a, a_scale))
        return _Results(out, out_scale, a, a_scale)

    def binder(self, device: torch.device) -> Callable[[_Args, _Results], Fill] | None:
        bind_quantize, bind_gemm = conversions.measure_and_encode.binder(device), ops.gemm.binder(device)
        return bind_quantize and bind_gemm and partial(_bind, bind_quantize, bind_gemm)


def _bind(bind_quantize: Callable[..., Fill], bind_gemm: Callable[..., Fill], args: _Args, like: _Results) -> Fill:
    quantize = bind_quantize(args.quantize(), QuantizeResults(like.a, like.a_scale))
    multiply = bind_gemm(args.gemm(like.a, like.a_scale), GemmResults(like.out, like.out_scale))
    return _chained(quantize, multiply)


def _rebinder(args: _Args, like: _Results) -> Rebind | None:
    backend, _ = backends.choose(args.input.device, (control.current.get() or control.Control()).forced)
    if backend != "triton":
        return None
    from onepass.gemm.gpu.launcher import scaled_linear_of_any_rows
    from onepass.quant.gpu import quantize_any_rows

    quantize = quantize_any_rows(args.quantize())
    multiply = scaled_linear_of_any_rows(args.gemm(like.a, like.a_scale), GemmResults(like.out, like.out_scale))
    if quantize is None or multiply is None:
        return None
    return lambda M: (gemm := multiply(M)) and _chained(quantize(M), gemm)


def _chained(quantize: Fill, multiply: Fill) -> Fill:
    def fill(
        input: Tensor,
        w: Tensor,
        w_scale: Tensor,
        bias: Tensor | None,
        gate: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
        out_scale: Tensor | None,
        a: Tensor,
        a_scale: Tensor,
    ) -> None:
        quantize(input, a, a_scale)
        multiply(a, a_scale, w, w_scale, bias, gate, residual, out, out_scale)

    return fill


def _validate(
    input: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    per: Per,
    rotation: int | None,
    activation: str | None,
    out_dtype: torch.dtype,
    quantize_to: torch.dtype | None,
) -> _Args:
    checks.tensor("input", input)
    weight = unchecked(w, w_scale, per, out_dtype, rotation)
    group = checked_group("w", weight)
    if input.shape[-1:] != weight.shape[-1:]:
        raise checks.ShapeError(f"input must have shape (..., {weight.shape[-1]}), got {tuple(input.shape)}")
    checks.same_device("input", input, "the layer", w)
    ops.check_sizes(input, weight)
    ops.check_epilogue(input, w, bias, gate, residual, activation, quantize_to)
    checks.dtype("out_dtype", out_dtype, checks.FLOATS)
    return _Args(input, w, w_scale, bias, gate, residual, group, rotation or 1, activation, quantize_to or out_dtype)


_operator = _QuantizeThenGemm()
_of_any_rows = LayerCache(_operator, _validate, _rebinder, MAX_SIZE).call
_of_one_shape = CallCache(_operator, _validate).call


def dynamic_linear(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Takes the tensors of `_validate`, and then its options. Gives the fields of `_Results`."""
    _, _, _, _, gate, residual = tensors
    _, _, _, _, quantize_to = options
    return (_of_any_rows if gate is None and residual is None and quantize_to is None else _of_one_shape)(
        tensors, options
    )
