"""The GEMM's Numba backend."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from onepass.gemm.arguments import GemmArgs, GemmResults
from onepass.gemm.cpu import few_rows, many_rows
from onepass.gemm.cpu.problem import INTEGER_CODES, Problem, epilogue_of, operand_of
from onepass.gemm.operands import Strides, in_rows, low_rank_as_residual, strides_in_place
from onepass.quant.constants import BLOCK, Group
from onepass.runtime.cpu.pages import expect_writes

_STEP = 1024  # elements of K in one sum, where no scale changes along K
_LONGEST_PADDED = 1 << 16


def _in_place(args: GemmArgs, results: GemmResults, strides: Strides) -> Callable[..., object]:
    scaled = args.dtype != torch.int32
    a = operand_of(args.a, strides.a, scaled and args.a_scale is not None, Group(*args.a_group))
    w = operand_of(args.w, strides.w, scaled, Group(*args.w_group))
    M, step = results.out.shape[:-1].numel(), a.group.cols or w.group.cols or _STEP
    problem = Problem(M, step, a, w, epilogue_of(args, results.out, strides))
    few = M <= (few_rows.MOST_INTEGER_ROWS if a.kind == INTEGER_CODES else few_rows.MOST_ROWS)
    narrow = a.K > _LONGEST_PADDED and problem.epilogue.N < BLOCK  # panels would be far larger than the weight
    return expect_writes((few_rows if few or narrow else many_rows).bind(args, results, problem), results)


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
