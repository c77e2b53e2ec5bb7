"""Compiling Numba kernels, and showing them tensors."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.caching import FunctionCache

from onepass.runtime.cpu.math import OPTIONS

_STAND_INS = {
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}
_SHARED_PATTERNS = "runtime/cpu/*.py", "*/cpu*.py", "*/constants.py", "quant/formats.py"
_SHARED = [path for pattern in _SHARED_PATTERNS for path in Path(__file__).parents[2].glob(pattern)]


@cache
def _digest(folder: Path) -> str:
    """Of all the code that a kernel in this folder can call."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted([*_SHARED, *folder.glob("*.py")]))).hexdigest()


class _Cache(FunctionCache):
    """Numba's disk cache, less two ways of running the wrong code, and most of the wait."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba only watches the kernel's own file, not those of the helpers that are inlined into it.
        return *super()._index_key(sig, codegen), _digest(Path(self._py_func.__code__.co_filename).parent)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        found = None
        with self._guard_against_spurious_io_errors():  # Numba would first import all of its compiler, and SciPy
            found = self._load_overload(sig, target_context)
        # Two processes that save at once can pair one's index with the other's code.
        return found if found is not None and found.signature.args == tuple(sig) else None


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, with strict IEEE arithmetic, and cache on disk if any cache folder is writable."""
    compiled = numba.njit(nogil=True, **OPTIONS)(function)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)
    return compiled


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def array(tensor: torch.Tensor | None) -> Any:
    """A flat NumPy view of the memory that `tensor` spans. Types that NumPy lacks travel as integers."""
    if tensor is None:
        return None
    flat = tensor.detach() if tensor.requires_grad else tensor
    if not flat.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(flat.shape, flat.stride(), strict=True))
        flat = flat.as_strided((span,), (1,))
    if flat.dtype in _STAND_INS:
        flat = flat.view(_STAND_INS[flat.dtype])
    return flat.numpy().ravel()
