"""INT8 linear layers, with what comes before and after them."""

from typing import Any

import torch
from comfy_kitchen import registry
from comfy_kitchen.constraints import ExactDims, MinDims, ParamConstraint, ValidationResult
from torch import Tensor

from onepass import Quantized, gelu_tanh, quantize, rms_norm, scaled_linear, swiglu
from onepass.checkpoints.layers import mirror
from onepass.gemm.constants import MAX_CODES, MAX_SIZE
from onepass.integrations._kitchen.served import FLOAT, Call, Served, misfit
from onepass.quant.constants import ROTATIONS


def _encoded(x: Tensor, activation: str | None, weight: Tensor | None, eps: float, rotation: int | None) -> Quantized:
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
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Any:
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


def _modulated(x: Tensor, modulation_scale: Tensor, *args: Any, **linear: Any) -> Tensor:
    return _int8_linear(x * (1 + modulation_scale.flatten()), *args, **linear)


def _rms_modulated(
    x: Tensor, norm_weight: Tensor, norm_eps: float, modulation_scale: Tensor, *args: Any, **linear: Any
) -> Tensor:
    """One row of scales for all tokens can join the norm's weight."""
    joined = torch.addcmul(wide := norm_weight.float(), wide, modulation_scale.flatten())
    linear |= {"input_act": "rms_norm", "input_act_weight": joined, "input_act_eps": norm_eps}
    return _int8_linear(x, *args, **linear)


def _linear_rule(call: Call) -> ValidationResult:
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
    return misfit(call, shapes, x.device)


def _modulated_rule(call: Call) -> ValidationResult:
    x, scale = call["x"], call["modulation_scale"]
    if scale.numel() != x.shape[-1]:
        return ValidationResult.fail("modulation_scale", f"must have {x.shape[-1]} values")
    shapes = {"modulation_scale": scale.shape} | ({"norm_weight": x.shape[-1:]} if "norm_weight" in call else {})
    result = misfit(call, shapes, x.device)
    return _linear_rule(call) if result.success else result


_LINEAR = {
    "x": ParamConstraint(FLOAT.dtypes, shape_rules=(MinDims(1),)),
    "weight": ParamConstraint(frozenset({torch.int8}), shape_rules=(ExactDims(2),)),
} | dict.fromkeys(["weight_scale", "bias", "out_dtype"], FLOAT)
SERVED = {
    "int8_linear": Served(
        _int8_linear, _LINEAR | dict.fromkeys(["input_act_weight", "residual", "residual_scale"], FLOAT), _linear_rule
    ),
    "int8_linear_modulated": Served(_modulated, _LINEAR | {"modulation_scale": FLOAT}, _modulated_rule),
    "int8_linear_rms_modulated": Served(
        _rms_modulated, _LINEAR | {"modulation_scale": FLOAT, "norm_weight": FLOAT}, _modulated_rule
    ),
}
