"""Letting go of a checkpoint's pages. Loaders keep every shard mapped, so all that was read would stay resident."""

import ctypes
import mmap
import sys

from torch import Tensor

_PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which changes no value: a page that is used again is read again


def release(tensor: Tensor) -> None:
    """It is only advice, so a system that does not know it loses nothing."""
    foreign = tensor.is_cpu and not tensor.untyped_storage().resizable()  # not from PyTorch's allocator
    if sys.platform == "linux" and foreign and tensor.is_contiguous():
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(tensor.nbytes + before)
        ctypes.CDLL(None).madvise(start, size, _PAGE_OUT)
