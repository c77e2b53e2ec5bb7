"""The GEMM of packed weights. Their values are exact in float32, in which it multiplies.

A few rows take one kernel, which reads each weight once. More take PyTorch's GEMM, on panels of decoded weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.gemm import groups
from onepass.gemm.arguments import GemmArgs, GemmResults, PackedArgs
from onepass.gemm.cpu import packed_rows
from onepass.gemm.cpu.epilogue import finish
from onepass.gemm.cpu.problem import Addresses, Block, Epilogue, epilogue_of
from onepass.gemm.operands import in_rows, strides_in_place
from onepass.quant.constants import ROW, TENSOR
from onepass.quant.packed.arguments import Packed
from onepass.quant.packed.cpu import unpack_into
from onepass.runtime import control, layout
from onepass.runtime.cpu.compile import address, kernel
from onepass.runtime.cpu.math import copy, f32
from onepass.runtime.cpu.rows import release, workspace
from onepass.runtime.cpu.threads import spread

_PANEL_ROWS, _PANEL_COLS = 1024, 512


@kernel
def gemm_finish(begin: int, end: int, sums: Any, at: Addresses, epilogue: Epilogue, top: int, left: int) -> None:
    """`sums` is (1, rows, columns) of one panel, or (2, ...) for the gate and up halves."""
    width = sums.shape[2]
    memory, (gates, ups, working) = workspace(f32(0), width, (True, True, True))
    for i in range(begin, end):
        for half in range(epilogue.halves):
            copy(sums[half, i], ups if half else gates)
        finish(gates, ups, Block(top + i, left, 1, width), at, epilogue, working)
    release(memory)


def _epilogue_args(args: PackedArgs) -> GemmArgs:
    tensors = args.a, None, args.w, args.w_scale, args.bias, args.gate, args.residual
    return GemmArgs(*tensors, TENSOR, ROW, args.activation, args.dtype, False)


def _by_panels(args: PackedArgs, results: GemmResults, epilogue: Epilogue) -> None:
    (N, halves), K = (epilogue.N, epilogue.halves), args.a.shape[-1]
    a = args.a.detach().reshape(results.out.numel() // N, K)
    at = Addresses(0, 0, 0, 0, *map(address, (args.bias, args.gate, args.residual, *results)))
    control.note_kernel("torch.mm", "PyTorch's float32 GEMM multiplies the decoded panels", {"K": K})
    for top in range(0, len(a), _PANEL_ROWS):
        x = a[top : top + _PANEL_ROWS].float()
        for left in range(0, N, _PANEL_COLS):
            cols = min(_PANEL_COLS, N - left)
            panel, accumulators = x.new_empty((cols, K)), np.empty((halves, len(x), cols), np.float32)
            for half in range(halves):
                rows = slice(half * N + left, half * N + left + cols)
                unpack_into(Packed._make(each if each is None else each[rows] for each in args.packed), panel)
                torch.mm(x, panel.T, out=torch.from_numpy(accumulators[half]))
            spread(gemm_finish, len(x), 4 * cols, accumulators, at, epilogue, top, left)


def _in_place(args: PackedArgs, results: GemmResults) -> Callable[..., object] | None:
    gemm, options = _epilogue_args(args), (args.activation, args.dtype)
    strides = strides_in_place(gemm, results.out)
    if strides is None or not all(each is None or each.is_contiguous() for each in args.packed):
        return None
    epilogue = epilogue_of(gemm, results.out, strides)
    if results.out.shape[:-1].numel() > packed_rows.MOST_ROWS:
        return lambda *given: _by_panels(PackedArgs._make([*given[:-2], *options]), GemmResults(*given[-2:]), epilogue)
    return packed_rows.bind(args, results, epilogue)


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
