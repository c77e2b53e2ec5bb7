"""Launching the GEMM of 16-bit values and packed weights. To the epilogue, a global scale is a row's scale."""

from collections.abc import Callable
from typing import Any

import torch

from onepass.gemm.arguments import GemmArgs, GemmResults, PackedArgs
from onepass.gemm.gpu import launcher
from onepass.gemm.gpu.grouped import listed
from onepass.gemm.problem import Packing
from onepass.quant.constants import ROW, TENSOR
from onepass.quant.packed.gpu import dense
from onepass.runtime import backends


def as_gemm(args: PackedArgs) -> GemmArgs:
    tensors = args.a, None, args.w, args.w_global_scale, args.bias, args.gate, args.residual
    return GemmArgs._make([*tensors, TENSOR, ROW, args.activation, args.dtype, False])


def _run_any_layout(args: PackedArgs, results: GemmResults) -> None:
    packed = dense(args.packed)
    if packed.codes is not args.w and args.w.numel() >= launcher._LARGE_WEIGHT:
        backends.warn_once("onepass copies a packed w on every call, because it is not contiguous and 16-byte aligned")
    args = args._replace(w=packed.codes, w_scale=packed.scale, w_zero_point=packed.zero_point)
    gemm, strides, aligned = launcher.laid_out(as_gemm(args), results.out, packed=True)
    tensors, grouped = [*gemm.tensors, *results, args.w_scale, args.w_zero_point], args.offsets is not None
    like, packing = [*tensors, *[torch.int32] * grouped], Packing(args.packed.format, args.packed.group)
    launches = launcher.launches_for(gemm, like, results.out.shape[-1], strides, aligned, packing=packing)
    assert launches is not None
    launches(*tensors, *([] if args.offsets is None else [listed(args.offsets, results, launches.rows)]))


def packed_linear(args: PackedArgs, results: GemmResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    options, gemm, packed = (args.activation, args.dtype), as_gemm(args), args.packed

    def any_layout(*tensors: Any) -> None:
        *operands, out, out_scale = tensors
        _run_any_layout(PackedArgs._make([*operands, *options]), GemmResults(out, out_scale))

    strides = launcher.strides_for_tma(gemm, results.out, packed=True)
    if strides is None or args.offsets is not None or not all(each is None or each.is_contiguous() for each in packed):
        return any_layout
    like = [*launcher.dtypes_of(gemm, results), packed.scale.dtype, None if packed.zero_point is None else torch.uint8]
    packing = Packing(packed.format, packed.group)
    launches = launcher.launches_for(gemm, like, results.out.shape[-1], strides, True, packing=packing)
    assert launches is not None

    def misaligned(*tensors: Any) -> None:
        a, _, w, outer, bias, gate, residual, out, out_scale, scale, zero_point = tensors
        any_layout(a, w, scale, zero_point, outer, bias, gate, residual, None, out, out_scale)

    run = launches.bind(*like, misaligned=misaligned)

    def fill(*tensors: Any) -> None:
        a, w, scale, zero_point, outer, bias, gate, residual, _, out, out_scale = tensors
        run(a, None, w, outer, bias, gate, residual, out, out_scale, scale, zero_point)

    return fill
