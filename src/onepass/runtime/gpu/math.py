"""Small Triton functions that every family uses. Inline assembly lives here, each piece with a portable twin."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
# 1.5 * 2**23 has an ulp of 1, so a small integer that is added to its bits is added to its value.
BIAS, BIAS_BITS = tl.constexpr(12582912.0), tl.constexpr(0x4B400000)


@triton.jit
def begin() -> None:
    """Wait for the previous kernel's results, then let the next kernel start its own launch.

    From sm_90 on, `Launch` asks for programmatic dependent launch, which hides a microsecond or two between kernels.
    """
    if COMPILED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """To the compute type: float64 stays, all else becomes float32."""
    if COMPILED and cuda_capability_geq(8) and value.dtype == tl.bfloat16 and len(value.shape) == 2:
        # ptxas takes three instructions for a pair.
        return tl.inline_asm_elementwise(
            "{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xFFFF0000; }",
            "=r,=r,r",
            [value],
            tl.float32,
            True,
            2,
        )
    else:
        return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def constant(value: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """`value` in the type of `like`. A bare Python float would pass through float32 on its way into `tl.fma`."""
    return tl.full((), value, tl.float64) if like.dtype == tl.float64 else tl.cast(value, like.dtype)


@triton.jit
def aligned(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`size`, now known to the compiler as a multiple of ALIGN. By itself Triton only notices multiples of 16."""
    return size // ALIGN * ALIGN


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A correctly rounded quotient; in float32, `/` is approximate."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """1 / value within an ulp or two, for values well inside the normal range."""
    if COMPILED and cuda_capability_geq(8) and value.dtype == tl.float32:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)
    else:
        return 1.0 / value


@triton.jit
def max_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def min_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def tile(index: tl.tensor, M: tl.tensor, N: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Rows (ROWS,) and columns (1, BLOCK) of tile `index` of an M x N matrix, and whether it lies wholly inside.

    Whole tiles need no mask, so they move 16 bytes at a time even when N is odd. Load what belongs to a row with
    one-dimensional indices: Triton repeats a load of shape (ROWS, 1) for each column that a thread holds.
    """
    across = tl.cast((N - 1) // BLOCK + 1, tl.int32)
    down = index // across if M != 1 else 0
    top, left = tl.cast(down, tl.int64) * ROWS, (index - down * across).to(tl.int64) * BLOCK
    whole = (top + ROWS <= M) & (left + BLOCK <= N)
    return top + tl.arange(0, ROWS), left + tl.arange(0, BLOCK)[None, :], whole


@triton.jit
def prefetch(at: tl.tensor) -> None:
    """Ask for lines to be brought into the L2 cache. For NVIDIA GPUs only."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def dot_of_bytes(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For each pair of int32 values, the sum of the products of their four signed bytes."""
    if COMPILED and cuda_capability_geq(8):
        return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        total = (a >> 24) * (b >> 24)
        for shift in tl.static_range(8, 32, 8):
            total += (a << shift >> 24) * (b << shift >> 24)
        return total
