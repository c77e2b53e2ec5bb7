"""The entry to PyTorch's own OpenMP threads."""

import ctypes
import sys

import torch

from onepass.runtime.compat import tested


def _address() -> int | None:
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (AttributeError, OSError) as error:
        if sys.platform == "linux" and torch.backends.openmp.is_available():
            raise RuntimeError(str(error)) from error
        return None  # other builds are not expected to have it


GOMP_PARALLEL = tested("PyTorch", _address, None)
