"""The packed formats in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass.quant import reference
from onepass.quant.constants import ROW
from onepass.quant.formats import E4M3, E8M0, INT4, NVFP4, Format
from onepass.quant.packed.arguments import MIDDLE, PackArgs, Packed, PackResults, UnpackArgs, least_scale
from onepass.runtime.layout import cdiv, compute_type

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def to_bytes(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def to_nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _divided(x: Tensor, divisor: float) -> Tensor:
    return x / torch.full_like(x, divisor)


def _integers(x: Tensor, args: PackArgs) -> tuple[Tensor, Tensor, Tensor]:
    least, most = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = _divided(most - least, 15) if args.zero_point else _divided(torch.maximum(most, -least), 7.5)
    scale = step.clamp(min=least_scale(args.scale_dtype)).to(args.scale_dtype).float()
    scale = torch.where(scale.isfinite(), scale, torch.nan)
    zero = (-least / scale).round().clamp(0, 15).nan_to_num(0) if args.zero_point else torch.full_like(scale, MIDDLE)
    return ((x / scale).round() + zero).clamp(0, 15).nan_to_num(0).byte(), scale.to(args.scale_dtype), zero.byte()


def _power_of_two(amax: Tensor, format: Format, round_up: bool) -> Tensor:
    exponent = ((amax.view(torch.int32) >> 23) - int(math.log2(format.largest))).clamp(min=0)
    if round_up:
        exponent = exponent + (amax > exponent.byte().view(E8M0).float() * format.largest)
    return torch.where(amax.isfinite(), exponent, 255).byte().view(E8M0)


def _floats(x: Tensor, args: PackArgs) -> tuple[Tensor, Tensor]:
    format, amax = args.format, x.abs().amax(-1, keepdim=True)
    if args.global_scale is None:
        scale = _power_of_two(amax, format, args.round_up)
        divisor = scale.float()
    else:
        outer = args.global_scale[..., None]
        scale = reference.encode(_divided(amax, NVFP4.largest), outer, E4M3.storage, ROW)
        divisor = scale.float() * outer
    x = torch.where(divisor == 0, 0, x / divisor)
    if format.bits == 8:
        return reference.encode(x, x.new_ones(()), format.storage, ROW), scale
    size = x.abs().clamp(max=format.largest)
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return torch.where(x.isnan(), 0, code + 8 * x.signbit()).byte(), scale


def pack(args: PackArgs) -> PackResults:
    K, format = args.input.shape[-1], args.format
    x = F.pad(args.input.float(), (0, -K % args.group)).unflatten(-1, (cdiv(K, args.group), args.group))
    codes, scale, zero = _integers(x, args) if format is INT4 else (*_floats(x, args), None)
    codes = codes.flatten(-2)[..., :K]
    zero_point = zero[..., 0] if args.zero_point and zero is not None else None
    return PackResults(to_bytes(codes) if format.bits == 4 else codes, scale[..., 0], zero_point)


def values_of(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    format, K = packed.format, packed.shape[-1]

    def for_each(of_groups: Tensor) -> Tensor:
        return of_groups.float().repeat_interleave(packed.group, -1)[..., :K]

    if format is INT4:
        zero = MIDDLE if packed.zero_point is None else for_each(packed.zero_point)
        values = to_nibbles(packed.codes).float() - zero
    elif format.bits == 4:
        sizes = torch.tensor(_E2M1, dtype=torch.float32, device=packed.codes.device)
        values = torch.cat([sizes, -sizes])[to_nibbles(packed.codes).int()]
    else:
        values = packed.codes.float()
    values = (values * for_each(packed.scale)).to(dtype)
    return values if packed.global_scale is None else values * packed.global_scale


def unpack(args: UnpackArgs) -> Tensor:
    return values_of(args.packed, compute_type(args.dtype)).to(args.dtype)


def recode(args: UnpackArgs) -> tuple[Tensor, Tensor]:
    return reference.measure_and_encode(values_of(args.packed), args.dtype, ROW, args.rotation)
