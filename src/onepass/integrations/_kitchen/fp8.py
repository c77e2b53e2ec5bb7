"""Conversions to and from FP8 under one scale."""

import torch
from comfy_kitchen.constraints import ParamConstraint, ValidationResult
from torch import Tensor

from onepass import Quantized, dequantize, quantize
from onepass.integrations._kitchen.served import FLOAT, Call, Served

_FP8 = ParamConstraint(frozenset({torch.float8_e4m3fn, torch.float8_e5m2}))


def _quantize(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    return quantize(x, output_type, "tensor", scale.reshape(()).to(x.device)).codes


def _dequantize(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16) -> Tensor:
    return dequantize(Quantized(x, scale.reshape(()).to(x.device, torch.float32), "tensor"), output_type)


def _conversion_rule(call: Call) -> ValidationResult:
    x, scale = call["x"], call["scale"]
    if not x.is_contiguous():  # under torch.compile, the library promises a result with the same strides
        return ValidationResult.fail("x", "must be contiguous")
    if not isinstance(scale, Tensor) or scale.numel() != 1 or scale.dim() > max(x.dim(), 1):
        return ValidationResult.fail("scale", "must be a tensor of one value")
    return ValidationResult.ok()


_SCALE = ParamConstraint(frozenset({torch.float32}))
SERVED = {
    "quantize_per_tensor_fp8": Served(_quantize, {"x": FLOAT, "scale": _SCALE, "output_type": _FP8}, _conversion_rule),
    "dequantize_per_tensor_fp8": Served(
        _dequantize, {"x": _FP8, "scale": FLOAT, "output_type": FLOAT}, _conversion_rule
    ),
}
