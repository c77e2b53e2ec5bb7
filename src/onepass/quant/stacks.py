"""Stacks of matrices, of shape (E, N, K), in which no scale is shared by two matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor

from onepass.quant.constants import BLOCK, SQUARE, STRIP_PER, Per
from onepass.quant.ops import quantize
from onepass.quant.quantized import Quantized, unchecked


def with_whole_blocks(q: Quantized, rows: int) -> Quantized:
    """The same values, under scales that go no further than each `rows` rows."""
    if q.per == "tensor":
        return unchecked(q.codes, q.scale.expand(*q.codes.shape[:-1], 1), "row", q.dtype, q.rotation)
    if q.per == SQUARE and rows % BLOCK:
        scale = q.scale.repeat_interleave(BLOCK, 0)[: q.codes.shape[:-1].numel()]
        return unchecked(q.codes, scale, STRIP_PER, q.dtype, q.rotation)
    return q


def stacked(count: int, matrices: Iterable[Quantized], device: torch.device | None = None) -> Quantized:
    """`count` matrices of one kind, of which only one need exist at a time."""
    tensors: dict[str, Tensor] = {}
    for i, matrix in enumerate(matrices):
        matrix = with_whole_blocks(matrix, matrix.shape[0])
        for name, part in matrix._tensors().items():
            if i == 0:
                tensors[name] = part.new_empty((count, *part.shape), device=device or part.device)
            tensors[name][i] = part
    if not matrix.format.group and matrix.per != "row":
        tensors["scale"] = tensors["scale"].flatten(0, 1)
    return matrix._with(tensors)


def quantize_stack(
    weight: Tensor, dtype: torch.dtype | str, per: Per | None, rotation: int | None, zero_point: bool | None = None
) -> Quantized:
    """Each matrix under scales of its own. Only one is ever copied, whatever the strides."""
    weight = weight.detach()
    if (weight.is_contiguous() or weight.is_meta) and (isinstance(dtype, str) or per in (None, "row", STRIP_PER)):
        return quantize(weight, dtype, per, rotation=rotation, zero_point=zero_point)
    return stacked(
        len(weight), (quantize(each, dtype, per, rotation=rotation, zero_point=zero_point) for each in weight)
    )
