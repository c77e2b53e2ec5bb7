"""The activation kernels. `strides` are the row strides of their tensors."""

import triton
import triton.language as tl

from onepass.activation.arguments import BackwardTensors, ForwardTensors
from onepass.activation.gpu_math import activate, activate_for_codes, value_and_slope
from onepass.quant.gpu_math import encode_scaled, largest_magnitude, magnitudes, scale_for
from onepass.runtime.gpu.math import aligned, begin, constant, max_nan, tile, widen
from onepass.runtime.gpu.rows import every, my_rows, read, spans, write


@triton.jit
def _at(tensor: tl.tensor, stride: tl.tensor, rows: tl.tensor, cols: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return tensor + (rows[:, None] * aligned(stride, ALIGN) + cols)


@triton.jit
def _forward(x: tl.tensor, up: tl.tensor, y: tl.tensor, mask: tl.tensor, NAME: tl.constexpr) -> None:
    value = activate(widen(tl.load(x, mask)), NAME)
    tl.store(y, value if up is None else value * widen(tl.load(up, mask)), mask)


@triton.jit
def activation_forward(
    x: tl.tensor,
    up: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    strides: ForwardTensors,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    begin()
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    x, y = _at(x, strides.x, rows, cols, ALIGN), _at(y, strides.y, rows, cols, ALIGN)
    if up is not None:
        up = _at(up, strides.up, rows, cols, ALIGN)
    if whole:
        _forward(x, up, y, None, NAME)
    else:
        _forward(x, up, y, (rows < M)[:, None] & (cols < aligned(N, ALIGN)), NAME)


@triton.jit
def _backward(
    dy: tl.tensor, x: tl.tensor, up: tl.tensor, dx: tl.tensor, d_up: tl.tensor, mask: tl.tensor, NAME: tl.constexpr
) -> None:
    grad = widen(tl.load(dy, mask))
    value, slope = value_and_slope(widen(tl.load(x, mask)), NAME)
    if dx is not None:
        tl.store(dx, grad * slope if up is None else grad * slope * widen(tl.load(up, mask)), mask)
    if d_up is not None:
        tl.store(d_up, grad * value, mask)


@triton.jit
def activation_backward(
    dy: tl.tensor,
    x: tl.tensor,
    up: tl.tensor,
    dx: tl.tensor,
    d_up: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    strides: BackwardTensors,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    begin()
    rows, cols, whole = tile(tl.program_id(0), M, N, ROWS, BLOCK)
    dy, x = _at(dy, strides.dy, rows, cols, ALIGN), _at(x, strides.x, rows, cols, ALIGN)
    if up is not None:
        up = _at(up, strides.up, rows, cols, ALIGN)
    if dx is not None:
        dx = _at(dx, strides.dx, rows, cols, ALIGN)
    if d_up is not None:
        d_up = _at(d_up, strides.d_up, rows, cols, ALIGN)
    if whole:
        _backward(dy, x, up, dx, d_up, None, NAME)
    else:
        _backward(dy, x, up, dx, d_up, (rows < M)[:, None] & (cols < aligned(N, ALIGN)), NAME)


@triton.jit(do_not_specialize=["M"])
def activation_codes(
    x: tl.tensor,
    up: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    NAME: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    begin()
    rows, live = my_rows(tl.program_id(0), M, TILE.rows)
    where, pieces = spans(0, every(TILE.rows), aligned(N, ALIGN), TILE.block, TILE.chunks, TILE.edges), ()
    for i in tl.static_range(TILE.chunks):
        y = read(x + rows * aligned(x_stride, ALIGN), where[i])
        y = activate_for_codes(max_nan(y, constant(-1024.0, y)), NAME)
        pieces += ((y if up is None else y * read(up + rows * aligned(up_stride, ALIGN), where[i])).to(tl.float32),)
    measured = scale_for(largest_magnitude(magnitudes(None, pieces, where), 1), FORMAT, False)
    for i in tl.static_range(TILE.chunks):
        encoded = encode_scaled(pieces[i], measured[:, None], FORMAT, NATIVE)
        write(codes + rows * aligned(N, ALIGN), where[i], encoded, live)
    tl.store(scale + rows, measured, live)
