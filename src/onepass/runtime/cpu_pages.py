"""Huge pages for large results, which NumPy also asks for. Faults on small ones take longer than the kernels do."""

import ctypes
import mmap
from collections.abc import Callable, Sequence

from torch import Tensor

_LARGE = 4 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only


def expect_writes(fill: Callable[..., None], results: Sequence[Tensor | None]) -> Callable[..., None]:
    """`fill`, whose last arguments are fresh tensors like `results`."""
    large = [i - len(results) for i, result in enumerate(results) if result is not None and result.nbytes >= _LARGE]
    if not large or _ADVICE is None:
        return fill
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def advised(*tensors: Tensor) -> None:
        for i in large:
            skipped = -tensors[i].data_ptr() % mmap.PAGESIZE
            advise(tensors[i].data_ptr() + skipped, (tensors[i].nbytes - skipped) & -mmap.PAGESIZE, _ADVICE)
        fill(*tensors)

    return advised
