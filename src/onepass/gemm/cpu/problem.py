"""A GEMM as the Numba kernels take it. Types are numbers here, so that one compiled kernel serves every mix."""

from typing import NamedTuple

import torch
from torch import Tensor

from onepass.activation.constants import GATED, PLAIN
from onepass.gemm.arguments import GemmArgs
from onepass.gemm.operands import Strides
from onepass.quant.constants import Group
from onepass.quant.formats import Encoding, format_or_none
from onepass.runtime.cpu.rows import KINDS

INTEGER_CODES, FLOAT_CODES, BFLOAT16, FLOAT16 = range(4)  # kinds of operand
CODES, ACCUMULATORS = -1, -2  # kinds of output, beside the floats of `KINDS`
STEP = 1024  # elements of K in one sum, where no scale changes along K


class Addresses(NamedTuple):
    """0 for a tensor that is absent."""

    a: int
    a_scale: int
    w: int
    w_scale: int
    bias: int
    gate: int
    residual: int
    out: int
    out_scale: int


class PackedAddresses(NamedTuple):
    """As the operator has its tensors and results; 0 for one that is absent."""

    a: int
    w: int
    scale: int
    zero_point: int
    global_scale: int
    bias: int
    gate: int
    residual: int
    offsets: int
    out: int
    out_scale: int


class Block(NamedTuple):
    """Part of a matrix."""

    top: int
    left: int
    height: int
    width: int


class Operand(NamedTuple):
    kind: int
    mantissa: int
    stride: int
    K: int
    scaled: bool
    group: Group


class Epilogue(NamedTuple):
    N: int
    halves: int  # 2 for a gated activation
    activation: int  # a position in `PLAIN`, or -1
    bias_kind: int
    gate_kind: int
    residual_kind: int
    out_kind: int
    residual_itemsize: int
    out_itemsize: int
    strides: Strides
    encoding: Encoding


class Problem(NamedTuple):
    M: int
    step: int  # K elements that are accumulated under one pair of scales
    a: Operand
    w: Operand
    epilogue: Epilogue


def operand_of(values: Tensor, stride: int, scaled: bool, group: Group) -> Operand:
    if (format := format_or_none(values.dtype)) is None:
        kind, mantissa = BFLOAT16 if values.dtype == torch.bfloat16 else FLOAT16, 0
    else:
        kind, mantissa = INTEGER_CODES if format.integer else FLOAT_CODES, format.mantissa
    return Operand(kind, mantissa, stride, values.shape[-1], scaled, group)


def epilogue_of(args: GemmArgs, out: Tensor, strides: Strides) -> Epilogue:
    def kind(tensor: Tensor | None) -> int:
        return 0 if tensor is None else KINDS[tensor.dtype]

    name, codes = GATED.get(args.activation or "", args.activation), format_or_none(out.dtype)
    return Epilogue(
        N=out.shape[-1],
        halves=2 if args.activation in GATED else 1,
        activation=PLAIN.index(name) if name else -1,
        bias_kind=kind(args.bias),
        gate_kind=kind(args.gate),
        residual_kind=kind(args.residual),
        out_kind=CODES if codes else KINDS.get(out.dtype, ACCUMULATORS),
        residual_itemsize=0 if args.residual is None else args.residual.itemsize,
        out_itemsize=out.itemsize,
        strides=strides,
        encoding=codes.encoding if codes else Encoding(0.0, 0, 0),
    )
