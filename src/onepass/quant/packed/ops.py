"""The packed formats' operators. Their arguments have been checked."""

import torch
from torch import Tensor

from onepass.quant.arguments import QuantizeResults
from onepass.quant.constants import LEAST_SCALE
from onepass.quant.formats import E4M3, NVFP4
from onepass.quant.packed.arguments import PackArgs, PackResults, UnpackArgs
from onepass.runtime.layout import cdiv
from onepass.runtime.operator import Operator

_UNPACKING = "Tensor codes, Tensor scale, Tensor? zero_point, Tensor? global_scale, ScalarType dtype, int rotation"


def _allocate_packed(args: PackArgs) -> PackResults:
    (*rows, K), new = args.input.shape, args.input.new_empty
    codes, groups = new((*rows, K // args.format.packing), dtype=args.dtype), (*rows, cdiv(K, args.group))
    zero_point = new(groups, dtype=torch.uint8) if args.zero_point else None
    return PackResults(codes, new(groups, dtype=args.scale_dtype), zero_point)


def _allocate_values(args: UnpackArgs) -> Tensor:
    return args.codes.new_empty(args.packed.shape, dtype=args.dtype)


def _allocate_codes(args: UnpackArgs) -> QuantizeResults:
    scale = args.codes.new_empty((*args.codes.shape[:-1], 1), dtype=torch.float32)
    return QuantizeResults(_allocate_values(args), scale)


pack = Operator(
    "pack(Tensor input, Tensor? global_scale, ScalarType dtype, ScalarType scale_dtype, int group, bool zero_point,"
    " bool round_up) -> (Tensor, Tensor, Tensor?)",
    "onepass.quant.packed",
    _allocate_packed,
    arguments=PackArgs,
)
unpack = Operator(f"unpack({_UNPACKING}) -> Tensor", "onepass.quant.packed", _allocate_values, arguments=UnpackArgs)
# To 8-bit codes with a scale for each row, for the GEMM of an 8-bit input.
recode = Operator(
    f"recode({_UNPACKING}) -> (Tensor, Tensor)", "onepass.quant.packed", _allocate_codes, arguments=UnpackArgs
)


def global_scale_for(input: Tensor) -> Tensor:
    """NVFP4's, for each row: that which takes the largest magnitude in the row's matrix to the end of both ranges."""
    shape, values = (*input.shape[:-1], 1), input.detach()
    if input.numel() == 0:
        return input.new_ones(shape, dtype=torch.float32)
    dims = (-2, -1)[-input.dim() :]
    amax = torch.maximum(values.amax(dims, keepdim=True), -values.amin(dims, keepdim=True)).float()
    # A tensor divisor, because on a GPU PyTorch divides by a Python number by multiplying with its reciprocal.
    scale = (amax / torch.full_like(amax, NVFP4.largest * E4M3.largest)).clamp(min=LEAST_SCALE)
    return torch.where(amax.isfinite(), scale, torch.nan).expand(shape).contiguous()
