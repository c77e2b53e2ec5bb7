"""Seeing values or codes as the matrix that their scales are laid over."""

from typing import NamedTuple

from torch import Tensor

from onepass.quant.constants import Group
from onepass.runtime import layout


class Sizes(NamedTuple):
    M: int
    N: int
    stride: int  # between rows


def width(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.dim() else 1


def matrix_sizes(tensor: Tensor, group: Group) -> Sizes:
    """After any copy that `with_dense_rows` makes. Under one scale, a contiguous tensor is one long row."""
    N = width(tensor)
    stride = layout.row_stride(tensor, N)
    stride = N if stride is None else stride
    return Sizes(1, tensor.numel(), 0) if group.rows == 0 and stride == N else Sizes(tensor.numel() // N, N, stride)


def with_dense_rows(tensor: Tensor) -> Tensor:
    return layout.in_rows(tensor) if tensor.dim() else tensor
