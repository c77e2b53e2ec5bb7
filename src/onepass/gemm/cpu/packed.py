"""The GEMM of packed weights. Their values are exact in float32, in which it multiplies.

A few rows take one kernel, which reads each weight once. More take another, which decodes it for many rows at once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from onepass.gemm import groups
from onepass.gemm.arguments import GemmArgs, GemmResults, PackedArgs, ReorderArgs, ReorderResults
from onepass.gemm.cpu import packed_rows, packed_tiles
from onepass.gemm.cpu.problem import epilogue_of
from onepass.gemm.operands import in_rows, strides_in_place
from onepass.quant.constants import ROW, TENSOR
from onepass.runtime import layout
from onepass.runtime.cpu.pages import expect_writes


def _epilogue_args(args: PackedArgs) -> GemmArgs:
    tensors = args.a, None, args.w, args.w_scale, args.bias, args.gate, args.residual
    return GemmArgs(*tensors, TENSOR, ROW, args.activation, args.dtype, False)


def _in_place(args: PackedArgs, results: GemmResults) -> Callable[..., object] | None:
    gemm = _epilogue_args(args)
    strides = strides_in_place(gemm, results.out)
    if strides is None or not all(each is None or each.is_contiguous() for each in args.packed):
        return None
    few = results.out.shape[:-1].numel() <= packed_rows.most_rows(args.packed.format)
    fill = (packed_rows if few else packed_tiles).bind(args, results, epilogue_of(gemm, results.out, strides))
    return expect_writes(fill, results)


def _run_any_layout(args: PackedArgs, results: GemmResults) -> None:
    if (fill := _in_place(args, results)) is None:
        gemm, _ = in_rows(_epilogue_args(args), results.out)
        weights = map(layout.packed, args.packed)
        args = PackedArgs._make(
            [gemm.a, *weights, gemm.bias, gemm.gate, gemm.residual, None, args.activation, args.dtype]
        )
        fill = _in_place(args, results)
    assert fill is not None
    fill(*args.tensors, *results)


def packed_linear(args: PackedArgs, results: GemmResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    options = args.activation, args.dtype

    def any_layout(*tensors: Tensor) -> None:
        *operands, out, out_scale = tensors
        groups.each_packed(_run_any_layout, PackedArgs._make([*operands, *options]), GemmResults(out, out_scale))

    return (_in_place(args, results) if args.offsets is None else None) or any_layout


def reorder(args: ReorderArgs, results: ReorderResults) -> Callable[..., object]:
    """`index_select` takes four times as long over many rows."""
    return lambda a, order, out: torch.gather(a.detach(), -1, order.long().expand(a.shape), out=out)
