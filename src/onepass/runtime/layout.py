"""Seeing tensors as rows, and the size arithmetic that planners share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from onepass.runtime.control import note_kernel

_MaybeTensor = TypeVar("_MaybeTensor", torch.Tensor, torch.Tensor | None)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def alignment(*sizes: int) -> int:
    """The largest power of two, up to 16, that divides every size."""
    return math.gcd(16, *sizes)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dense_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def zero(*tensors: torch.Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


@contextmanager
def summed_into(result: torch.Tensor) -> Iterator[torch.Tensor]:
    """Zeros in the compute type, to add to. They are rounded into `result` once, at the end."""
    wide = compute_type(result.dtype)
    total = result.zero_() if wide == result.dtype else torch.zeros_like(result, dtype=wide)
    yield total
    if total is not result:
        result.copy_(total)


def packed(tensor: _MaybeTensor) -> _MaybeTensor:
    """`tensor.contiguous()`, with the copy shown by `explain`."""
    if tensor is None or tensor.is_contiguous():
        return tensor
    note_kernel("copy", "the kernel cannot read these strides in place", {"strides": tensor.stride()})
    return tensor.detach().contiguous()


def row_stride(tensor: torch.Tensor, width: int) -> int | None:
    """The distance between rows, if `tensor` lies in memory as evenly spaced, dense rows of `width`."""
    if tensor.is_contiguous():
        return width
    try:
        matrix = tensor.view(-1, width)
    except RuntimeError:
        return None
    return matrix.stride(0) if width == 1 or matrix.stride(1) == 1 else None


def rows(tensor: torch.Tensor, width: int) -> tuple[torch.Tensor, int]:
    """`tensor` and its row stride when it is contiguous or a slice of columns; otherwise those of a copy."""
    stride = row_stride(tensor, width)
    return (packed(tensor), width) if stride is None else (tensor, stride)


def matrix(*tensors: torch.Tensor) -> tuple[list[torch.Tensor], int, int, list[int]]:
    """Tensors of one shape as M x N matrices for an elementwise kernel: the tensors, M, N and their row strides.

    If all are contiguous, they are one long row.
    """
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return list(tensors), 1, tensors[0].numel(), [0] * len(tensors)
    N = tensors[0].shape[-1]
    found, strides = zip(*(rows(tensor, N) for tensor in tensors), strict=True)
    if all(stride == N for stride in strides):
        return list(found), 1, found[0].numel(), [0] * len(found)
    return list(found), found[0].numel() // N, N, list(strides)


def in_order_of_last(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Permute all tensors alike so that the last, a dense result, is contiguous. Channels-last then needs no copy."""
    last = tensors[-1]
    if last.is_contiguous():
        return tensors
    order = sorted(range(last.dim()), key=last.stride, reverse=True)
    return tuple(tensor.detach().permute(order) for tensor in tensors)
