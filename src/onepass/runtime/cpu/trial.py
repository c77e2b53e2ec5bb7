"""One small kernel made of the intrinsics that the others use, to find out whether this Numba still compiles them."""

import numpy as np

from onepass.runtime.compat import expect
from onepass.runtime.compat.numba import compile_errors_as_runtime_errors
from onepass.runtime.cpu.compile import Array, kernel
from onepass.runtime.cpu.lanes import LANES, fused, load, peek, poke, prefetch, store, total
from onepass.runtime.cpu.math import copy, like, row, widen
from onepass.runtime.cpu.rows import release, workspace


@kernel
def trial(x: Array, squares: Array) -> float:
    memory, (values,) = workspace(widen(x[0]), LANES, (True,))
    prefetch(x, 0)
    poke(values, 0, load(x, 0, 0))
    store(squares, 0, fused(peek(values, 0), peek(values, 0), like(0, x[0])))
    copy(row(squares, 0, 0, len(x)), row(values, 0, 0, len(x)))
    result = total(peek(values, 0) * 2)
    release(memory)
    return result


@compile_errors_as_runtime_errors()
def run() -> None:
    x = np.array([1, 2, 3], np.float32)
    expect(trial(x, np.empty_like(x)) == 28, "twice the squares of 1, 2 and 3 add up to 28")
