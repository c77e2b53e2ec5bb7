"""The product's Numba backend."""

from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from onepass.gemm.cpu import few_rows, panels
from onepass.gemm.cpu.finish import epilogue
from onepass.gemm.cpu.operand import operand
from onepass.gemm.operands import gate_rows, low_rank_as_residual, residual_rows
from onepass.runtime import layout
from onepass.runtime.cpu.pages import expect_writes


def _laid_out(
    a: Tensor, a_scale: Any, w: Tensor, w_scale: Any, bias: Any, gate: Any, residual: Any, output: Tensor,
    out_scale: Any,
) -> tuple[tuple[Any, ...], tuple[int, ...]]:  # fmt: skip
    """The tensors as kernels read them, which may be copies, and the strides of their rows."""
    (a, a_stride), (w, w_stride) = layout.rows(a, a.shape[-1]), layout.rows(w, w.shape[-1])
    (gate, *gate_sizes), (residual, residual_stride) = gate_rows(gate, output), residual_rows(residual)
    tensors = a, layout.packed(a_scale), w, layout.packed(w_scale), layout.packed(bias), gate, residual
    return (*tensors, output, out_scale), (a_stride, w_stride, *gate_sizes, residual_stride)


def scaled_linear(*args: Any) -> Callable[..., None]:
    (a_group, w_group, activation, dtype, _, output, _) = args[7:]
    if output.numel() == 0:
        return lambda *tensors: None
    M, step, scaled = output.numel() // output.shape[-1], a_group[1] or w_group[1] or panels.PANEL, dtype != torch.int32
    bind = few_rows.bind if M <= few_rows.MOST_ROWS else panels.bind
    run: Any = None
    in_place = False

    def fill(*tensors: Any) -> None:
        nonlocal run, in_place
        if in_place:
            return run(*tensors)
        ready, (a_stride, w_stride, *strides) = _laid_out(*tensors)
        if run is None:
            a = operand(ready[0], a_stride, scaled and ready[1] is not None, a_group)
            w, e = operand(ready[2], w_stride, scaled, w_group), epilogue(ready[4:7], ready[7], activation, strides)
            run = expect_writes(bind(ready, a, w, e, M, step), ready[7:])
            in_place = all(map(is_, tensors, ready))
        run(*ready)

    return fill


def _multiply(*args: Any) -> None:
    scaled_linear(*args)(*args[:7], *args[12:])


low_rank_linear = partial(low_rank_as_residual, _multiply)
