"""The GEMM of packed weights, dense or grouped: checks and registration."""

from typing import Any

import torch
from torch import Tensor

from onepass.gemm.arguments import PackedArgs, allocate
from onepass.gemm.validate import check_accumulate, check_epilogue, check_groups, check_sizes
from onepass.quant.constants import STRIP_PER, Per
from onepass.quant.quantized import Quantized, assembled, checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache
from onepass.runtime.operator import Operator

packed_gemm = Operator(
    "packed_linear(Tensor a, Tensor w, Tensor w_scale, Tensor? w_zero_point, Tensor? w_global_scale, Tensor? bias,"
    " Tensor? gate, Tensor? residual, Tensor? offsets, str? activation, ScalarType dtype) -> (Tensor, Tensor?)",
    "onepass.gemm",
    allocate,
    arguments=PackedArgs,
    cached=True,
)


def _validate(*given: Any) -> PackedArgs:
    """The operator's tensors, and then the options of `packed_linear`."""
    *tensors, per, rotation, activation, out_dtype, quantize_to, accumulate, grouped = given
    args = PackedArgs._make([*tensors, activation, quantize_to or out_dtype])
    w = _weight(args, per, rotation)
    checked_group("w", w)
    checks.tensor("a", args.a)
    if args.a.dtype not in (torch.bfloat16, torch.float16):
        raise checks.DtypeError(f"a must be a Quantized or a bfloat16 or float16 tensor, got a {args.a.dtype} tensor")
    check_sizes(args.a, w, grouped)
    if args.w_scale.numel() >= 2**31:
        raise checks.ShapeError(f"w must have fewer than 2**31 scales, got {args.w_scale.numel()}")
    if grouped:
        check_groups(args.a, args.w, args.offsets)
    check_epilogue(args.a, args.w, args.bias, args.gate, args.residual, activation, quantize_to)
    check_accumulate(accumulate)
    checks.dtype("out_dtype", out_dtype, checks.FLOATS)
    return args


def _weight(args: PackedArgs, per: Per, rotation: int | None) -> Quantized:
    tensors = {
        "codes": args.w,
        "scale": args.w_scale,
        "zero_point": args.w_zero_point,
        "global_scale": args.w_global_scale,
    }
    return assembled(tensors, per, torch.bfloat16, rotation)


_call = CallCache(packed_gemm, _validate).call


def _in_order(a: Tensor, w: Quantized, order: Tensor, grouped: bool) -> Tensor:
    """The columns of `a` as `w` has them. The GEMM checks the rest, once for each layout."""
    suits = isinstance(order, Tensor) and order.dtype == torch.int32 and order.device == a.device
    if not (suits and a.dim() and order.shape == a.shape[-1:]):
        checked_group("w", w)  # these say what is wrong
        check_sizes(a, w, grouped)
    if a.is_cpu:  # where `index_select` takes four times as long over many rows
        return a.gather(-1, order.long().expand(a.shape))
    return a.index_select(-1, order)


def packed_linear(
    a: Tensor,
    w: Quantized,
    extras: tuple[Tensor | None, ...],
    activation: str | None,
    out_dtype: torch.dtype,
    quantize_to: torch.dtype | None,
    accumulate: str,
    grouped: bool,
) -> Tensor | Quantized:
    """`extras` are the bias, the gate, the residual and the offsets."""
    if w.order is not None:
        a = _in_order(a, w, w.order, grouped)
    options = w.per, w.rotation, activation, out_dtype, quantize_to, accumulate, grouped
    out, out_scale = _call((a, w.codes, w.scale, w.zero_point, w.global_scale, *extras), options)
    return out if quantize_to is None else unchecked(out, out_scale, STRIP_PER, out_dtype)
