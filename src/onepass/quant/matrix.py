"""Seeing values or codes as the matrix that their scales are laid over."""

from collections.abc import Sequence

from torch import Tensor

from onepass.runtime import layout


def matrix_sizes(tensor: Tensor, group: Sequence[int]) -> tuple[int, int, int]:
    """M, N and the row stride, after any copy. Under one scale, a contiguous tensor is one long row."""
    N = tensor.shape[-1] if tensor.dim() else 1
    (stride,) = layout.row_strides([tensor], N)
    return (1, tensor.numel(), 0) if group[0] == 0 and stride == N else (tensor.numel() // N, N, stride)


def as_matrix(tensor: Tensor, group: Sequence[int]) -> tuple[Tensor, int, int, int]:
    """A tensor with dense rows, and its sizes."""
    return layout.rows(tensor, tensor.shape[-1] if tensor.dim() else 1)[0], *matrix_sizes(tensor, group)
