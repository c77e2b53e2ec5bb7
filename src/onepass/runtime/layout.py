"""Seeing tensors as rows, and the size arithmetic that planners share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from onepass.runtime.compat import pytorch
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


def workspace(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes dense, uninitialised tensors for a bound launch, whose device is current."""
    if pytorch.FAST is None:
        return partial(torch.empty, shape, dtype=dtype, device=device)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return partial(
        pytorch.FAST.empty_gpu if device.type == "cuda" else pytorch.FAST.empty_cpu, tuple(shape), strides, dtype
    )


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


def in_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy if its last dimension does not lie as evenly spaced, dense rows."""
    return packed(tensor) if row_stride(tensor, tensor.shape[-1]) is None else tensor


def row_strides(tensors: Sequence[torch.Tensor | None], width: int) -> list[int]:
    """The row stride that a function from `reading_rows` will find in each tensor; 0 for None."""
    strides = (0 if tensor is None else row_stride(tensor, width) for tensor in tensors)
    return [width if stride is None else stride for stride in strides]


def reading_rows(
    fill: Callable[..., object], tensors: Sequence[torch.Tensor | None], width: int
) -> Callable[..., object]:
    """`fill`, whose first arguments are laid out like `tensors`, after copying any that do not lie as rows."""
    copied = {i for i, tensor in enumerate(tensors) if tensor is not None and row_stride(tensor, width) is None}
    return (lambda *given: fill(*(packed(t) if i in copied else t for i, t in enumerate(given)))) if copied else fill


class Matrix(NamedTuple):
    """Tensors of one shape as M x N matrices for an elementwise kernel. If all are dense, they are one long row."""

    M: int
    N: int
    strides: list[int]  # between rows, of each tensor in turn; 0 for None
    reading: Callable[
        [Callable[..., object]], Callable[..., object]
    ]  # wraps a function, to copy any tensor that needs it


def matrix(*tensors: torch.Tensor | None) -> Matrix:
    """In the order of the last tensor's memory, which is a dense result's. Channels-last then needs no copy."""
    last = next(tensor for tensor in reversed(tensors) if tensor is not None)
    if all(tensor is None or tensor.stride() == last.stride() for tensor in tensors):
        return Matrix(1, last.numel(), [0] * len(tensors), lambda fill: fill)
    order = sorted(range(last.dim()), key=lambda dim: (last.shape[dim] == 1, last.stride(dim)), reverse=True)

    def permuted(given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        return [None if tensor is None else tensor.detach().permute(order) for tensor in given]

    N, seen = last.shape[order[-1]], permuted(tensors)
    M, strides = last.numel() // N, row_strides(seen, N)
    copied = [tensor is not None and row_stride(tensor, N) is None for tensor in seen]

    def reading(fill: Callable[..., object]) -> Callable[..., object]:
        if not any(copied):
            return fill
        return lambda *given: fill(*(packed(t) if copy else t for t, copy in zip(permuted(given), copied, strict=True)))

    if all(tensor is None or stride == N for tensor, stride in zip(seen, strides, strict=True)):
        return Matrix(1, M * N, [0] * len(tensors), reading)
    return Matrix(M, N, strides, reading)


def end_to_end(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.cat` of matrices, or a view if they already lie so."""
    first, *_ = parts
    storage, at = first.untyped_storage(), first.storage_offset()
    for part in parts:
        if part.untyped_storage() is not storage or part.storage_offset() != at or not part.is_contiguous():
            return torch.cat(list(parts))
        at += part.numel()
    return first.as_strided((sum(map(len, parts)), first.shape[1]), (first.shape[1], 1))
