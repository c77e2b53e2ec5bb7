"""The GEMM of packed weights, dense or grouped: checks and registration."""

from typing import Any

import torch
from torch import Tensor

from onepass.gemm.arguments import PackedArgs, ReorderArgs, ReorderResults, allocate
from onepass.gemm.validate import check_accumulate, check_epilogue, check_groups, check_sizes, check_width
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
_reorder = Operator(
    "reorder(Tensor a, Tensor order) -> Tensor",
    "onepass.gemm",
    lambda args: ReorderResults(args.a.new_empty(args.a.shape)),
    arguments=ReorderArgs,
    cached=True,
)


def _check_input(a: Tensor) -> None:
    checks.tensor("a", a)
    if a.dtype not in (torch.bfloat16, torch.float16):
        raise checks.DtypeError(f"a must be a Quantized or a bfloat16 or float16 tensor, got a {a.dtype} tensor")


def _validate(*given: Any) -> PackedArgs:
    """The operator's tensors, and then the options of `packed_linear`."""
    *tensors, per, rotation, activation, out_dtype, quantize_to, accumulate, grouped = given
    args = PackedArgs._make([*tensors, activation, quantize_to or out_dtype])
    w = _weight(args, per, rotation)
    checked_group("w", w)
    _check_input(args.a)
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


def _validate_order(a: Tensor, order: Tensor, K: int) -> ReorderArgs:
    _check_input(a)
    check_width(a.shape, K)
    checks.companion("w.order", order, (torch.int32,), (K,), "a", a)
    return ReorderArgs(a, order)


_call = CallCache(packed_gemm, _validate).call
_in_order = CallCache(_reorder, _validate_order).call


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
        a = _reorder.returned(_in_order((a, w.order), (w.shape[-1],)))
    options = w.per, w.rotation, activation, out_dtype, quantize_to, accumulate, grouped
    out, out_scale = _call((a, w.codes, w.scale, w.zero_point, w.global_scale, *extras), options)
    return out if quantize_to is None else unchecked(out, out_scale, STRIP_PER, out_dtype)
