"""Seeing values or codes as the matrix that their scales are laid over."""

from collections.abc import Sequence

from torch import Tensor

from onepass.runtime import layout


def as_matrix(tensor: Tensor, group: Sequence[int]) -> tuple[Tensor, int, int, int]:
    """A tensor with dense rows, M, N and the row stride. Under one scale, a contiguous tensor is one long row."""
    N = tensor.shape[-1] if tensor.dim() else 1
    found, stride = layout.rows(tensor, N)
    return (found, 1, tensor.numel(), 0) if group[0] == 0 and stride == N else (found, tensor.numel() // N, N, stride)
