"""NVFP4 and MXFP8 conversions and GEMMs, on the chips that have no instructions for them."""

from functools import partial

import torch
import torch.nn.functional as F
from comfy_kitchen.constraints import ParamConstraint, ValidationResult
from torch import Tensor

from onepass import Quantized, dequantize, scaled_linear
from onepass.integrations._kitchen.served import FLOAT, Call, Served
from onepass.quant.formats import MXFP8, NVFP4, Format
from onepass.quant.packed.ops import pack
from onepass.quant.packed.swizzling import swapped_nibbles, swizzled, swizzled_shape, unswizzled
from onepass.runtime import device
from onepass.runtime.gradients import wants_grad


def _padded(x: Tensor, size: int, wanted: bool) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % size, 0, -x.shape[0] % size)) if wanted else x


def _for_rows(scale: Tensor, like: Tensor) -> Tensor:
    return scale.detach().to(like.device, torch.float32).reshape(()).expand(len(like), 1).contiguous()


def _held(format: Format, codes: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Quantized:
    scale = unswizzled(scales, len(codes), codes.shape[1] * format.packing // format.group).view(format.scale_dtype)
    outer = None if global_scale is None else _for_rows(global_scale, codes)
    return Quantized(codes, scale, (1, format.group), global_scale=outer)


def _quantize_nvfp4(
    x: Tensor, per_tensor_scale: Tensor, epsilon: float = 0.0, pad_16x: bool = False, hi_first: bool = True
) -> tuple[Tensor, Tensor]:
    x = _padded(x, NVFP4.group, pad_16x)
    codes, scale, _ = pack(
        x, _for_rows(per_tensor_scale, x), NVFP4.storage, NVFP4.scale_dtype, NVFP4.group, False, False
    )
    return swapped_nibbles(codes) if hi_first else codes, swizzled(scale)


def _quantize_mxfp8(x: Tensor, pad_32x: bool = False) -> tuple[Tensor, Tensor]:
    codes, scale, _ = pack(
        _padded(x, MXFP8.group, pad_32x), None, MXFP8.storage, MXFP8.scale_dtype, MXFP8.group, False, True
    )
    return codes, swizzled(scale)


def _dequantize_nvfp4(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
) -> Tensor:
    return dequantize(
        _held(NVFP4, swapped_nibbles(qx) if hi_first else qx, block_scales, per_tensor_scale), output_type
    )


def _dequantize_mxfp8(qx: Tensor, block_scales: Tensor, output_type: torch.dtype = torch.bfloat16) -> Tensor:
    return dequantize(_held(MXFP8, qx, block_scales), output_type)


def _scaled_mm_nvfp4(
    a: Tensor,
    b: Tensor,
    tensor_scale_a: Tensor,
    tensor_scale_b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: Tensor | None = None,
) -> Tensor | Quantized:
    """Without its global scale, `a` is exact in bfloat16. Both operands have their bytes' halves in the same order."""
    alpha = tensor_scale_a.float() * tensor_scale_b.to(tensor_scale_a.device, torch.float32) if alpha is None else alpha
    values = dequantize(_held(NVFP4, a, block_scale_a, a.new_ones((), dtype=torch.float32)))
    return scaled_linear(values, _held(NVFP4, b, block_scale_b, alpha), bias, out_dtype=out_dtype)


def _scaled_mm_mxfp8(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | Quantized:
    return scaled_linear(_dequantize_mxfp8(a, block_scale_a), _held(MXFP8, b, block_scale_b), bias, out_dtype=out_dtype)


def _rule(format: Format, matrices: dict[str, str | None], call: Call) -> ValidationResult:
    """`matrices` are the names of those arguments, each with that of its scales if it holds codes."""
    first, *_ = (call[name] for name in matrices)
    if first.is_cuda and device.facts(first.get_device()).sm >= 100:
        return ValidationResult.fail(next(iter(matrices)), "must be on a chip without instructions for this format")
    for name, scales in matrices.items():
        matrix, padded = call[name], call.get("pad_16x") or call.get("pad_32x")
        if (
            matrix.dim() != 2
            or not matrix.numel()
            or matrix.shape[1] != first.shape[1]
            or matrix.device != first.device
        ):
            return ValidationResult.fail(name, "must be a matrix, of the width and on the device of the others")
        groups, rest = divmod(matrix.shape[1] * (format.packing if scales else 1), format.group)
        if rest and not padded:
            return ValidationResult.fail(name, f"must have whole groups of {format.group}")
        rows, cols = swizzled_shape(len(matrix), groups)
        if scales and (
            call[scales].numel() != rows * cols or call[scales].itemsize != 1 or call[scales].device != first.device
        ):
            return ValidationResult.fail(scales, f"must hold {rows} x {cols} bytes, on the device of {name}")
    for name in "per_tensor_scale", "tensor_scale_a", "tensor_scale_b", "alpha":
        if call.get(name) is not None and not (isinstance(call[name], Tensor) and call[name].numel() == 1):
            return ValidationResult.fail(name, "must be a tensor of one value")
    if (bias := call.get("bias")) is not None and (
        bias.shape != call["b"].shape[:1] or bias.device != first.device or wants_grad(bias)
    ):
        return ValidationResult.fail("bias", "must have a value for each row of b, on its device, and need no gradient")
    return ValidationResult.fail("epsilon", "must be 0") if call.get("epsilon") else ValidationResult.ok()


_BYTES, _FP8 = ParamConstraint(frozenset({NVFP4.storage})), ParamConstraint(frozenset({MXFP8.storage}))
_VALUES, _CODES, _OPERANDS = {"x": None}, {"qx": "block_scales"}, {"a": "block_scale_a", "b": "block_scale_b"}
SERVED = {
    "quantize_nvfp4": Served(_quantize_nvfp4, {"x": FLOAT}, partial(_rule, NVFP4, dict(_VALUES))),
    "quantize_mxfp8": Served(_quantize_mxfp8, {"x": FLOAT}, partial(_rule, MXFP8, dict(_VALUES))),
    "dequantize_nvfp4": Served(
        _dequantize_nvfp4, {"qx": _BYTES, "output_type": FLOAT}, partial(_rule, NVFP4, dict(_CODES))
    ),
    "dequantize_mxfp8": Served(
        _dequantize_mxfp8, {"qx": _FP8, "output_type": FLOAT}, partial(_rule, MXFP8, dict(_CODES))
    ),
    "scaled_mm_nvfp4": Served(_scaled_mm_nvfp4, {"a": _BYTES, "b": _BYTES}, partial(_rule, NVFP4, dict(_OPERANDS))),
    "scaled_mm_mxfp8": Served(_scaled_mm_mxfp8, {"a": _FP8, "b": _FP8}, partial(_rule, MXFP8, dict(_OPERANDS))),
}
