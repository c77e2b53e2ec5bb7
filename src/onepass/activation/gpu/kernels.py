"""The activation kernels. `strides` are the row strides of their tensors, in order."""

import triton
import triton.language as tl

from onepass.activation.gpu_math import activate, activate_for_codes, value_and_slope
from onepass.quant.gpu_math import encode_scaled, largest_magnitude, magnitudes, scale_for
from onepass.runtime.gpu.math import aligned, begin, constant, max_nan, tile, widen
from onepass.runtime.gpu.rows import every, my_rows, read, spans, write


@triton.jit
def _offsets(rows: tl.tensor, cols: tl.tensor, strides: tl.tuple, ALIGN: tl.constexpr) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(strides)):
        found += (rows[:, None] * aligned(strides[i], ALIGN) + cols,)
    return found


@triton.jit
def _forward(x: tl.tensor, up: tl.tensor, y: tl.tensor, at: tl.tuple, mask: tl.tensor, NAME: tl.constexpr) -> None:
    value = activate(widen(tl.load(x + at[0], mask)), NAME)
    tl.store(y + at[2], value if up is None else value * widen(tl.load(up + at[1], mask)), mask)


@triton.jit
def activation_forward(
    x: tl.tensor, up: tl.tensor, y: tl.tensor, M: tl.tensor, N: tl.tensor, strides: tl.tuple, NAME: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    at = _offsets(rows, cols, strides, ALIGN)
    if whole:
        _forward(x, up, y, at, None, NAME)
    else:
        _forward(x, up, y, at, (rows < M)[:, None] & (cols < aligned(N, ALIGN)), NAME)


@triton.jit
def _backward(
    dy: tl.tensor, x: tl.tensor, up: tl.tensor, dx: tl.tensor, d_up: tl.tensor, at: tl.tuple, mask: tl.tensor,
    NAME: tl.constexpr,
) -> None:  # fmt: skip
    grad = widen(tl.load(dy + at[0], mask))
    value, slope = value_and_slope(widen(tl.load(x + at[1], mask)), NAME)
    if dx is not None:
        tl.store(dx + at[3], grad * slope if up is None else grad * slope * widen(tl.load(up + at[2], mask)), mask)
    if d_up is not None:
        tl.store(d_up + at[4], grad * value, mask)


@triton.jit
def activation_backward(
    dy: tl.tensor, x: tl.tensor, up: tl.tensor, dx: tl.tensor, d_up: tl.tensor, M: tl.tensor, N: tl.tensor,
    strides: tl.tuple, NAME: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    at = _offsets(rows, cols, strides, ALIGN)
    if whole:
        _backward(dy, x, up, dx, d_up, at, None, NAME)
    else:
        _backward(dy, x, up, dx, d_up, at, (rows < M)[:, None] & (cols < aligned(N, ALIGN)), NAME)


@triton.jit(do_not_specialize=["M"])
def activation_codes(
    x: tl.tensor, up: tl.tensor, codes: tl.tensor, scale: tl.tensor, M: tl.tensor, N: tl.tensor, strides: tl.tuple,
    NAME: tl.constexpr, FORMAT: tl.constexpr, NATIVE: tl.constexpr, T: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    begin()
    rows, live = my_rows(tl.program_id(0), M, T.rows)
    where, pieces = spans(0, every(T.rows), aligned(N, ALIGN), T.block, T.chunks, T.edges), ()
    for i in tl.static_range(T.chunks):
        y = read(x + rows * aligned(strides[0], ALIGN), where[i])
        y = activate_for_codes(max_nan(y, constant(-1024.0, y)), NAME)
        pieces += ((y if up is None else y * read(up + rows * aligned(strides[1], ALIGN), where[i])).to(tl.float32),)
    measured = scale_for(largest_magnitude(magnitudes(None, pieces, where), 1), FORMAT, False)
    for i in tl.static_range(T.chunks):
        encoded = encode_scaled(pieces[i], measured[:, None], FORMAT, NATIVE)
        write(codes + rows * aligned(N, ALIGN), where[i], encoded, live)
    tl.store(scale + rows, measured, live)
