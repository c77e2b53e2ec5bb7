"""Laying the operands out as the kernels read them."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from onepass.runtime import control, layout


def gate_rows(gate: Tensor | None, output: Tensor) -> tuple[Tensor | None, int, int]:
    """The gate as rows, how many rows of the output share each, and their stride. (B, 1, N) is read in place."""
    if gate is None:
        return None, 1, 0
    leading = (1,) * (output.dim() - gate.dim()) + tuple(gate.shape[:-1])
    varying = max((i + 1 for i, size in enumerate(leading) if size != 1), default=0)
    if leading[:varying] != output.shape[:varying]:
        gate = gate.detach().expand(*output.shape[:varying], *leading[varying:], gate.shape[-1])
    gate, stride = layout.rows(gate, output.shape[-1])
    return gate, math.prod(output.shape[varying:-1]), stride


def residual_rows(residual: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if residual is None else layout.rows(residual, residual.shape[-1])


def low_rank_as_residual(multiply: Callable[..., Any], *args: Any) -> None:
    """A backend's `low_rank_linear`, from what fills in its `scaled_linear`."""
    *operands, a_group, w_group, bias, low, up, output = args
    control.note_kernel("torch.mm", "the low-rank term is a product of its own, and joins as a residual", {})
    update = low.detach() @ up.detach().T
    multiply(*operands, bias, None, update, a_group, w_group, None, output.dtype, False, output, None)
