"""The checks that every GEMM makes, whatever its weights' format."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.activation.constants import GATED, PLAIN
from onepass.gemm.arguments import output_shape
from onepass.gemm.constants import MAX_CODES, MAX_GROUPS, MAX_SIZE
from onepass.quant.formats import CODE_TYPES
from onepass.quant.quantized import Quantized
from onepass.runtime import checks

_ACTIVATIONS = (None, *PLAIN, *GATED)


def check_width(a_shape: Sequence[int], K: int) -> None:
    if len(a_shape) == 0 or a_shape[-1] != K:
        raise checks.ShapeError(f"a must have shape (..., {K}), to match the K of w, got {tuple(a_shape)}")


def check_sizes(a: Quantized | Tensor, w: Quantized, grouped: bool = False) -> None:
    a_shape, w_shape = a.shape, w.shape
    if len(w_shape) != 2 + grouped:
        raise checks.ShapeError(f"w must have shape ({'E, ' * grouped}N, K), got {tuple(w_shape)}")
    N, K = math.prod(w_shape[:-1]), w_shape[-1]
    check_width(a_shape, K)
    checks.same_device("w", w, "a", a)
    M = math.prod(a_shape[:-1])
    for name, size in ("M", M), ("E x N" if grouped else "N", N), ("K", K):
        if size > MAX_SIZE:
            raise checks.ShapeError(f"{name} must be at most {MAX_SIZE}, got {size}")
    for name, count in ("a", M * K), ("w", N * K):
        if count > MAX_CODES:
            raise checks.ShapeError(f"{name} must hold at most {MAX_CODES} values, got {count}")


def check_groups(a: Tensor, w: Tensor, offsets: Any) -> None:
    if a.dim() != 2:
        raise checks.ShapeError(f"a must have shape (M, {a.shape[-1]}), with its rows by group, got {tuple(a.shape)}")
    if not 1 <= w.shape[0] <= MAX_GROUPS:
        raise checks.ShapeError(f"w must have from 1 to {MAX_GROUPS} groups, got {w.shape[0]}")
    checks.companion("offsets", offsets, (torch.int32, torch.int64), (w.shape[0] + 1,), "a", a)


def check_accumulate(accumulate: str) -> None:
    if accumulate not in ("precise", "fast"):
        raise ValueError(f'accumulate must be "precise" or "fast", got {accumulate!r}')


def _check_gate(gate: Tensor, shape: tuple[int, ...], a: Tensor) -> None:
    checks.tensor("gate", gate)
    checks.same_device("gate", gate, "a", a)
    fits = 1 <= gate.dim() <= len(shape) and gate.shape[-1] == shape[-1]
    if not (fits and all(have in (1, need) for have, need in zip(gate.shape, shape[-gate.dim() :], strict=True))):
        raise checks.ShapeError(f"gate must end in {shape[-1]} and broadcast to {shape}, got {tuple(gate.shape)}")


def check_epilogue(
    a: Tensor,
    w: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    quantize_to: torch.dtype | None,
) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {_ACTIVATIONS}, got {activation!r}")
    if activation in GATED and w.shape[-2] % 2:
        raise checks.ShapeError(f"w must have an even number of rows for {activation}, got {w.shape[-2]}")
    if bias is not None:
        checks.companion("bias", bias, checks.FLOATS, tuple(w.shape[:-1]), "a", a)
    if gate is not None:
        _check_gate(gate, output_shape(a, w, activation), a)
    if residual is not None:
        checks.companion("residual", residual, checks.FLOATS, output_shape(a, w, activation), "a", a)
    if quantize_to is not None:
        checks.dtype("quantize_to", quantize_to, CODE_TYPES)
