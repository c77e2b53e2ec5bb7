"""Huge pages for large results, which NumPy also asks for. Faults on small ones take longer than the kernels do."""

import ctypes
import mmap
from collections.abc import Callable, Sequence

from torch import Tensor

_LARGE = 4 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
if _ADVICE is not None:
    _advise = ctypes.CDLL(None).madvise
    _advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _gains(result: Tensor | None) -> bool:
    return _ADVICE is not None and result is not None and result.nbytes >= _LARGE


def expect_write(fresh: Tensor) -> None:
    if _gains(fresh):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        _advise(fresh.data_ptr() + skipped, (fresh.nbytes - skipped) & -mmap.PAGESIZE, _ADVICE)


def expect_writes(fill: Callable[..., None], results: Sequence[Tensor | None]) -> Callable[..., None]:
    """`fill`, whose last arguments are fresh tensors like `results`."""
    large = [i - len(results) for i, result in enumerate(results) if _gains(result)]

    def advised(*tensors: Tensor) -> None:
        for i in large:
            expect_write(tensors[i])
        fill(*tensors)

    return advised if large else fill
