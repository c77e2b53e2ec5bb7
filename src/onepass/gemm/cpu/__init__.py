"""The GEMM's Numba backend."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from onepass.gemm import groups
from onepass.gemm.arguments import GemmArgs, GemmResults, GroupedArgs, InputGradientArgs
from onepass.gemm.cpu import few_rows, many_rows
from onepass.gemm.cpu.packed import packed_linear as packed_linear
from onepass.gemm.cpu.packed import reorder as reorder
from onepass.gemm.cpu.problem import STEP, Problem, epilogue_of, operand_of
from onepass.gemm.operands import Strides, in_rows, low_rank_as_residual, strides_in_place
from onepass.quant import cpu as conversions
from onepass.quant.constants import Group
from onepass.quant.packed.arguments import Packed
from onepass.quant.packed.cpu import unpack_into
from onepass.runtime.cpu.pages import expect_writes


def _in_place(args: GemmArgs, results: GemmResults, strides: Strides) -> Callable[..., object]:
    scaled = args.dtype != torch.int32
    a = operand_of(args.a, strides.a, scaled and args.a_scale is not None, Group(*args.a_group))
    w = operand_of(args.w, strides.w, scaled, Group(*args.w_group))
    M, step = results.out.shape[:-1].numel(), a.group.cols or w.group.cols or STEP
    problem = Problem(M, step, a, w, epilogue_of(args, results.out, strides))
    return expect_writes((few_rows if few_rows.suits(problem) else many_rows).bind(args, results, problem), results)


def scaled_linear(args: GemmArgs, results: GemmResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    if (strides := strides_in_place(args, results.out)) is not None:
        return _in_place(args, results, strides)
    options = args.with_tensors([None] * len(args.tensors))  # which holds on to no memory

    def from_copies(*tensors: Tensor) -> None:
        *_, out, out_scale = tensors
        copied, strides = in_rows(options.with_tensors(tensors), out)
        _in_place(copied, GemmResults(out, out_scale), strides)(*copied.tensors, out, out_scale)

    return from_copies


low_rank_linear = partial(low_rank_as_residual, scaled_linear)


def grouped_linear(args: GroupedArgs, results: GemmResults) -> Callable[..., object]:
    """The host can read the offsets, so each group is a GEMM of its own, on all threads."""
    options = args.gemm.with_tensors([None] * len(args.gemm.tensors))
    by_rows: dict[int, Callable[..., object]] = {}

    def multiply(group: GemmArgs, made: GemmResults) -> None:
        if (M := len(group.a)) > few_rows.MOST_ROWS:  # beside which binding takes no time
            fill = scaled_linear(group, made)
        else:
            fill = by_rows.get(M) or by_rows.setdefault(M, scaled_linear(group, made))
        fill(*group.tensors, *made)

    def fill(*tensors: Tensor) -> None:
        *_, offsets, out, out_scale = tensors
        groups.one_by_one(multiply, options.with_tensors(tensors), offsets, GemmResults(out, out_scale))

    return fill


def grouped_input_gradient(args: InputGradientArgs, out: Tensor) -> None:
    def dequantize(codes: Tensor, scale: Tensor, dtype: torch.dtype, group: Group, rotation: int) -> Tensor:
        values = codes.new_empty(codes.shape, dtype=dtype)
        conversions.dequantize(codes, scale, dtype, group, rotation, values)
        return values

    def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
        unpack_into(packed, values := packed.codes.new_empty(packed.shape, dtype=dtype))
        return values

    groups.input_gradient(dequantize, unpack, args, out)
