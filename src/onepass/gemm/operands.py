"""Laying the operands out as the kernels read them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from onepass.gemm.arguments import GemmArgs, GemmResults, LowRankArgs
from onepass.runtime import control, layout


class Strides(NamedTuple):
    """Between the rows of each operand; 0 for one that is absent."""

    a: int
    w: int
    gate: int
    residual: int
    gate_repeat: int  # consecutive rows of the output that share a row of the gate


def _varying(gate: Tensor, out: Tensor) -> tuple[tuple[int, ...], int]:
    """The gate's leading sizes, lined up with the output's, and how many of them come before its final ones."""
    leading = (1,) * (out.dim() - gate.dim()) + tuple(gate.shape[:-1])
    return leading, max((i + 1 for i, size in enumerate(leading) if size != 1), default=0)


def strides_in_place(args: GemmArgs, out: Tensor) -> Strides | None:
    """None if an operand must be copied first. A gate of (B, 1, N) is read in place."""
    for tensor in args.a_scale, args.w_scale, args.bias:
        if tensor is not None and not tensor.is_contiguous():
            return None
    strides = []
    for tensor in args.a, args.w, args.gate, args.residual:
        if (stride := 0 if tensor is None else layout.row_stride(tensor, tensor.shape[-1])) is None:
            return None
        strides.append(stride)
    if args.gate is None:
        return Strides._make([*strides, 1])
    leading, varying = _varying(args.gate, out)
    return (
        Strides._make([*strides, math.prod(out.shape[varying:-1])])
        if leading[:varying] == out.shape[:varying]
        else None
    )


def in_rows(args: GemmArgs, out: Tensor) -> tuple[GemmArgs, Strides]:
    """`args` with a copy of each operand that cannot be read in place."""
    gate = args.gate
    if gate is not None:
        leading, varying = _varying(gate, out)
        if leading[:varying] != out.shape[:varying]:
            gate = gate.detach().expand(*out.shape[:varying], *leading[varying:], gate.shape[-1])
    a, w, gate, residual = (t if t is None else layout.in_rows(t) for t in (args.a, args.w, gate, args.residual))
    a_scale, w_scale, bias = map(layout.packed, (args.a_scale, args.w_scale, args.bias))
    args = args.with_tensors([a, a_scale, w, w_scale, bias, gate, residual])
    strides = strides_in_place(args, out)
    assert strides is not None
    return args, strides


def low_rank_as_residual(
    bind: Callable[[GemmArgs, GemmResults], Callable[..., object]], args: LowRankArgs, out: Tensor
) -> None:
    """A backend's `low_rank_linear`, from its `scaled_linear`."""
    control.note_kernel("torch.mm", "the low-rank term is a GEMM of its own, and joins as a residual", {})
    gemm, results = args.as_gemm(args.low.detach() @ args.up.detach().T), GemmResults(out, None)
    bind(gemm, results)(*gemm.tensors, *results)
