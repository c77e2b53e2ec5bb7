"""Multiplying a strip on the tensor cores, and adding up the warps' accumulators."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.pairs import at_full_size, decode_pair, factors_of, results
from onepass.quant.packed.gpu_math import Groups


@gluon.constexpr_function
def _instruction(bfloat: bool) -> str:
    kind = "bf16" if bfloat else "f16"
    packing = " ".join(f"mov.b32 w{i}, {{${4 + 2 * i}, ${5 + 2 * i}}};" for i in range(4))
    operands = "{$0, $1, $2, $3}, {w0, w1, w2, w3}, {$12, $13}, {$14, $15, $16, $17}"
    return f"{{ .reg .b32 w<4>; {packing} mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands}; }}"


@gluon.jit
def _mma(weights: gl.tuple, values: gl.tuple, acc: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    constraints: gl.constexpr = "=f,=f,=f,=f,h,h,h,h,h,h,h,h,r,r,f,f,f,f"
    return gl.inline_asm_elementwise(
        _instruction(DTYPE == gl.bfloat16), constraints, weights + values + acc, results(gl.float32, 4), False, 1
    )


@gluon.jit
def multiply(
    accs: gl.tuple,
    run: gl.tuple,
    values: gl.tuple,
    groups: Groups,
    DTYPE: gl.constexpr,
    PROBLEM: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """One run of a thread's two rows of weights. `accs` and `values` have an item for each 8 rows of `a`."""
    codes, fetched = run
    for word in gl.static_range(4):
        upper = factors_of(fetched[0], 8 * word // PROBLEM.w_group, groups, DTYPE, PROBLEM, TILE)
        lower = factors_of(fetched[1], 8 * word // PROBLEM.w_group, groups, DTYPE, PROBLEM, TILE)
        for byte in gl.static_range(2):
            weights, added = (), ()
            for nibble in gl.static_range(2):
                weights += decode_pair(codes[0][word] >> 8 * byte, upper, groups, DTYPE, PROBLEM, TILE, nibble == 1)
                weights += decode_pair(codes[1][word] >> 8 * byte, lower, groups, DTYPE, PROBLEM, TILE, nibble == 1)
            for i in gl.static_range(len(accs)):
                added += (_mma(weights, values[i][word][2 * byte : 2 * byte + 2], accs[i], DTYPE),)
            accs = added
    return accs


@gluon.jit
def _stacked(parts: gl.tuple, DIM: gl.constexpr) -> gl.tensor:
    """As `torch.cat`, with no value leaving its thread."""
    if len(parts) == 1:
        return parts[0]
    else:
        both = gl.join(_stacked(parts[: len(parts) // 2], DIM), _stacked(parts[len(parts) // 2 :], DIM))
        if DIM == 1:
            return gl.reshape(gl.permute(both, (0, 3, 1, 2)), (both.shape[0], 2 * both.shape[1], both.shape[2]))
        else:
            return gl.reshape(gl.permute(both, (0, 1, 3, 2)), (both.shape[0], both.shape[1], 2 * both.shape[2]))


@gluon.jit
def _by_warp(accs: gl.tuple, HALF: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """The parts of the sums of 8 rows of weights, as (parts, rows of `a`, 8)."""
    parts = ()
    for i in gl.static_range(len(accs)):
        both = gl.reshape(gl.join(accs[i][2 * HALF], accs[i][2 * HALF + 1]), (TILE.warps, 8, 8))
        parts += (gl.permute(both, (0, 2, 1)),)
    return _stacked(parts, 1)


@gluon.constexpr_function
def _summing_layout(cols: int, warps: int) -> gl.BlockedLayout:
    """One thread gets all the parts of a sum, and of a gate's up column too."""
    across = min(cols, 32)
    return gl.BlockedLayout([warps, 1, 1], [1, 32 // across, across], [1, warps, 1], [2, 1, 0])


@gluon.jit
def totals(accs: gl.tuple, PROBLEM: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """The sums over the warps, as (rows of `a`, gate and then up columns). Each half has `padded_cols`."""
    EIGHTS: gl.constexpr = TILE.cols // 8
    columns = ()
    for half in gl.static_range(PROBLEM.halves):
        for i in gl.static_range(half * EIGHTS, (half + 1) * EIGHTS):
            columns += (_by_warp(accs[i // 2], i % 2, TILE),)
        for _ in gl.static_range(TILE.padded_cols // 8 - EIGHTS):
            columns += (columns[0],)
    parts = gl.convert_layout(_stacked(columns, 2), _summing_layout(TILE.padded_cols, TILE.warps))
    return at_full_size(gl.sum(parts, 0), PROBLEM, TILE)
