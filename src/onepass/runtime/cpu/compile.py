"""Compiling Numba kernels, and showing them tensors."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import torch
from numpy.typing import NDArray

from onepass.runtime.compat.numba import COMPILER, COMPILER_LOCKS, Kernel, cache_on_disk
from onepass.runtime.cpu import startup
from onepass.runtime.cpu.math import STRICT

startup.held_across_forks.extend(COMPILER_LOCKS)

Array = NDArray[Any]

_STAND_INS = {
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}
_SHARED_PATTERNS = (
    "runtime/cpu/*.py",
    "*/cpu*.py",
    "*/constants.py",
    "*/arguments.py",
    "quant/formats.py",
    "quant/packed/cpu_math.py",
)
_SHARED = [path for pattern in _SHARED_PATTERNS for path in Path(__file__).parents[2].glob(pattern)]


@cache
def _digest(folder: Path) -> str:
    """Of all the code that a kernel in this folder can call."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted([*_SHARED, *folder.glob("*.py")]))).hexdigest()


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compile on first use, with strict IEEE arithmetic, and cache on disk if any cache folder is writable."""
    compiled = numba.njit(nogil=True, **STRICT, **COMPILER.kernel_options)(function)
    cache_on_disk(compiled, function, partial(_digest, Path(function.__code__.co_filename).parent))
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
    if stand_in := _STAND_INS.get(flat.dtype):
        flat = flat.view(stand_in)
    return flat.numpy().ravel()
