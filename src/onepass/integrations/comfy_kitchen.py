"""A comfy-kitchen backend for its per-tensor FP8 conversions and `int8_linear`. Call `register()` once.

The library passes a call that the constraints here turn down to its next backend, which also reports bad arguments.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from comfy_kitchen import registry
from comfy_kitchen.constraints import ExactDims, FunctionConstraints, MinDims, ParamConstraint, ValidationResult
from torch import Tensor

from onepass import Quantized, dequantize, gelu_tanh, quantize, rms_norm, scaled_linear, swiglu
from onepass.checkpoints.layers import mirror
from onepass.gemm.constants import MAX_CODES, MAX_SIZE
from onepass.quant.constants import ROTATIONS
from onepass.runtime.operator import wants_grad

__all__ = ["register"]

_FLOAT = ParamConstraint(frozenset({torch.float32, torch.bfloat16, torch.float16}))
_FP8 = ParamConstraint(frozenset({torch.float8_e4m3fn, torch.float8_e5m2}))


def _quantize(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    return quantize(x, output_type, "tensor", scale.reshape(()).to(x.device)).codes


def _dequantize(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16) -> Tensor:
    return dequantize(Quantized(x, scale.reshape(()).to(x.device, torch.float32), "tensor"), output_type)


def _encoded(x: Tensor, activation: str | None, weight: Any, eps: float, rotation: int | None) -> Quantized:
    fused = None if rotation else torch.int8
    if activation == "gelu_tanh":
        x = gelu_tanh(x, quantize_to=fused)
    elif activation == "swiglu":
        x = swiglu(*x.chunk(2, -1), quantize_to=fused)
    elif activation == "rms_norm":
        x = rms_norm(x, x.shape[-1:], weight, eps, quantize_to=fused)
    elif not rotation and x.element_size() == 2 and x.numel():
        # All of the library's backends round the scale and the quotient to 16 bits, and its tests expect those codes.
        rows = {"x": x.reshape(-1, x.shape[-1]).contiguous()}
        codes, scale = registry.get_implementation("quantize_int8_rowwise", kwargs=rows)(**rows)
        return Quantized(codes.view(x.shape), scale.view(*x.shape[:-1], 1), "row")
    return x if isinstance(x, Quantized) else quantize(x, torch.int8, rotation=rotation)


def _int8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16, convrot: bool = False, convrot_groupsize: int = 256,
    input_act: str | None = None, input_act_weight: Tensor | None = None, input_act_eps: float = 0.0,
    residual: Tensor | None = None, residual_scale: Tensor | None = None,
) -> Any:  # fmt: skip
    rotation = convrot_groupsize if convrot else None
    a = _encoded(x, input_act, input_act_weight, input_act_eps, rotation)
    if rotation and a.codes.numel() <= weight.numel():  # reversing either operand pairs the same terms
        a.codes = mirror(a.codes, rotation)
    elif rotation:
        weight = mirror(weight, rotation)
    shape, per = ((), "tensor") if weight_scale.numel() == 1 else ((-1, 1), "row")
    w = Quantized(weight, weight_scale.to(x.device, torch.float32).reshape(shape), per, rotation=rotation)
    gate = None if residual is None else residual_scale
    return scaled_linear(a, w, bias, gate=gate, residual=residual, out_dtype=out_dtype)


def _conversion_rule(call: Mapping[str, Any]) -> Any:
    x, scale = call["x"], call["scale"]
    if not x.is_contiguous():  # under torch.compile, the library promises a result with the same strides
        return ValidationResult.fail("x", "must be contiguous")
    if not isinstance(scale, Tensor) or scale.numel() != 1 or scale.dim() > max(x.dim(), 1):
        return ValidationResult.fail("scale", "must be a tensor of one value")
    return ValidationResult.ok()


def _linear_rule(call: Mapping[str, Any]) -> Any:
    x, (N, K), activation = call["x"], call["weight"].shape, call.get("input_act")
    if activation not in (None, "none", "gelu_tanh", "swiglu", "rms_norm"):
        return ValidationResult.fail("input_act", "must be gelu_tanh, swiglu or rms_norm")
    if call.get("convrot") and ((size := call.get("convrot_groupsize", 256)) not in ROTATIONS or K % size):
        return ValidationResult.fail("convrot_groupsize", f"must be one of {ROTATIONS}, and divide {K}")
    if not isinstance(call["weight_scale"], Tensor) or call["weight_scale"].numel() not in (1, N):
        return ValidationResult.fail("weight_scale", f"must be a tensor of 1 or {N} values")
    if not K or max(x.numel(), N * K) > MAX_CODES or max(x.numel() // K, N, K) > MAX_SIZE:
        return ValidationResult.fail("x", "must be within the size limits of onepass.scaled_linear")
    shapes = {"x": (*x.shape[:-1], 2 * K if activation == "swiglu" else K), "weight": (N, K)}
    shapes |= {} if call.get("bias") is None else {"bias": (N,)}
    shapes |= {"input_act_weight": (K,)} if activation == "rms_norm" else {}
    shapes |= {} if call.get("residual") is None else {"residual": (*x.shape[:-1], N), "residual_scale": (N,)}
    for name, shape in shapes.items():
        if (value := call.get(name)) is None or value.shape != shape or value.device != x.device or wants_grad(value):
            return ValidationResult.fail(name, f"must have shape {shape}, be on {x.device} and need no gradient")
    return ValidationResult.ok()


def register() -> None:
    """Add the backend "onepass" to comfy-kitchen's registry, first in its order of priority."""
    floats = "weight_scale", "bias", "out_dtype", "input_act_weight", "residual", "residual_scale"
    linear = dict.fromkeys(floats, _FLOAT) | {
        "x": ParamConstraint(_FLOAT.dtypes, shape_rules=(MinDims(1),)),
        "weight": ParamConstraint(frozenset({torch.int8}), shape_rules=(ExactDims(2),)),
    }
    encode = {"x": _FLOAT, "scale": ParamConstraint(frozenset({torch.float32})), "output_type": _FP8}
    served = {
        "quantize_per_tensor_fp8": (_quantize, encode, _conversion_rule),
        "dequantize_per_tensor_fp8": (
            _dequantize,
            {"x": _FP8, "scale": _FLOAT, "output_type": _FLOAT},
            _conversion_rule,
        ),
        "int8_linear": (_int8_linear, linear, _linear_rule),
    }
    backend = SimpleNamespace(**{name: function for name, (function, _, _) in served.items()})
    constraints = {name: FunctionConstraints(params, call_rules=(rule,)) for name, (_, params, rule) in served.items()}
    registry.register("onepass", backend, constraints)
    registry.set_priority(["onepass", *(name for name in registry._priority if name != "onepass")])
