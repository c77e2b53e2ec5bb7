"""Quantising long rows whose width is no power of two. Held in pieces, they leave no registers idle."""

import triton
import triton.language as tl

from onepass.quant.gpu_math import encode_measured, largest_magnitude, magnitudes, rotate, scale_for
from onepass.runtime.gpu.math import aligned, begin
from onepass.runtime.gpu.rows import every, read, spans, write


@triton.jit
def quant_encode_row(
    x: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    begin()
    row, N = tl.program_id(0).to(tl.int64), aligned(N, ALIGN)
    where, pieces = spans(0, every(1), N, BLOCK, CHUNKS, 1), ()
    for i in tl.static_range(CHUNKS):
        pieces += (rotate(read(x + row * aligned(stride, ALIGN), where[i]).to(tl.float32), ROTATION),)
    measured = scale_for(largest_magnitude(magnitudes(None, pieces, where), 1), FORMAT)
    for i in tl.static_range(CHUNKS):
        write(codes + row * N, where[i], encode_measured(pieces[i], measured[:, None], FORMAT, NATIVE, ROTATION))
    tl.store(scale + row + tl.arange(0, 1), measured)
