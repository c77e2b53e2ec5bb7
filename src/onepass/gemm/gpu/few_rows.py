"""4-bit weights and up to 16 rows on NVIDIA GPUs: one kernel, whose weights go straight from memory to `mma.sync`.

Its tensors have a value for each thread: (warps, 8 rows of weights or of `a`, 4 threads along K). The warps share out
K. A thread reads 32 neighbouring codes of a row, and the same 32 values of `a`; their order does not change the sum.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.epilogue import PER_CALL, Epilogue, Place, finish, group_scales
from onepass.gemm.gpu.pairs import decode_pair, factors_of, fetch_groups, results
from onepass.gemm.gpu.scheduler import in_groups, one_tile_each, work_tile
from onepass.quant.packed.gpu_math import Groups
from onepass.runtime.gpu.math import begin, prefetch

_RUN = gl.constexpr(32)  # codes in a thread's 16 bytes


@gluon.constexpr_function
def _threads(warps: int, words: int = 0) -> gl.BlockedLayout | gl.SliceLayout:
    layout = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])
    return layout if words else gl.SliceLayout(3, layout)


@gluon.jit
def _words(base: gl.tensor, index: gl.tensor, inside: gl.tensor, CACHE: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """The four words of the 16 bytes numbered `index`."""
    layout: gl.constexpr = _threads(TILE.warps, 4)
    four = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, layout))))[None, None, None, :]
    at = base.to(gl.pointer_type(gl.int32)) + index[:, :, :, None] * 4 + four
    words = gl.load(at, inside[:, :, :, None], 0, cache_modifier=CACHE)
    even, odd = gl.split(gl.reshape(words, (TILE.warps, 8, 4, 2, 2)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return _own(first, TILE), _own(second, TILE), _own(third, TILE), _own(fourth, TILE)


@gluon.jit
def _own(values: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, _threads(TILE.warps), assert_trivial=True)


@gluon.jit
def _four_apart(words: gl.tuple) -> gl.tuple:
    """Eight values as the pairs (0, 4) to (3, 7), which is how one mask takes codes out of a word."""
    text: gl.constexpr = (
        "prmt.b32 $0, $4, $6, 0x5410; prmt.b32 $1, $4, $6, 0x7632; prmt.b32 $2, $5, $7, 0x5410;"
        " prmt.b32 $3, $5, $7, 0x7632;"
    )
    return gl.inline_asm_elementwise(text, "=&r,=&r,=&r,=&r,r,r,r,r", words, results(gl.int32, 4), True, 1)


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
def _multiply(
    accs: gl.tuple,
    codes: gl.tuple,
    fetched: gl.tuple,
    values: gl.tuple,
    groups: Groups,
    DTYPE: gl.constexpr,
    PROBLEM: gl.constexpr,
    NATIVE: gl.constexpr,
) -> gl.tuple:
    """One run of a thread's two rows of weights. `accs` and `values` have an item for each 8 rows of `a`."""
    for word in gl.static_range(4):
        upper = factors_of(fetched[0], 8 * word // PROBLEM.w_group, groups, DTYPE, PROBLEM, NATIVE)
        lower = factors_of(fetched[1], 8 * word // PROBLEM.w_group, groups, DTYPE, PROBLEM, NATIVE)
        for half in gl.static_range(2):
            weights, added = (), ()
            for pair in gl.static_range(2 * half, 2 * half + 2):
                weights += decode_pair(codes[0][word] >> 4 * pair, upper, groups, DTYPE, PROBLEM)
                weights += decode_pair(codes[1][word] >> 4 * pair, lower, groups, DTYPE, PROBLEM)
            for i in gl.static_range(len(accs)):
                added += (_mma(weights, values[i][word][2 * half : 2 * half + 2], accs[i], DTYPE),)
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
def _by_warp(accs: gl.tuple, HALF: gl.constexpr, quad: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The parts of the sums of 8 rows of weights, as (parts, rows of `a`, 8)."""
    if TILE.rows == 2:  # each thread has one run's sums in that run's accumulator
        pair = gl.zeros_like(gl.join(accs[0][0], accs[0][1]))
        for u in gl.static_range(TILE.unroll):
            pair = gl.where(gl.join(quad, quad) == u, gl.join(accs[u][2 * HALF], accs[u][2 * HALF + 1]), pair)
        return gl.permute(gl.sum(pair, 2), (0, 2, 1))
    else:
        parts = ()
        for i in gl.static_range(len(accs)):
            both = gl.reshape(gl.join(accs[i][2 * HALF], accs[i][2 * HALF + 1]), (TILE.warps, 8, 8))
            parts += (gl.permute(both, (0, 2, 1)),)
        return _stacked(parts, 1)


@gluon.jit
def _totals(accs: gl.tuple, quad: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The sums over the warps, as (rows of `a`, rows of weights in the order of `_weight_rows`)."""
    columns = ()
    for t in gl.static_range(len(accs)):
        columns += (_by_warp(accs[t], 0, quad, TILE), _by_warp(accs[t], 1, quad, TILE))
    layout: gl.constexpr = gl.BlockedLayout([TILE.warps, 1, 1], [1, 4, 8], [1, TILE.warps, 1], [2, 1, 0])
    return gl.sum(gl.convert_layout(_stacked(columns, 2), layout), 0)


@gluon.jit
def _read_weights(
    w: gl.tensor,
    groups: Groups,
    rows: gl.tuple,
    run: gl.tensor,
    runs: gl.tensor,
    PROBLEM: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """The codes and the groups of a run of each of a thread's rows."""
    codes, fetched = (), ()
    for i in gl.static_range(len(rows)):
        codes += (_words(w, rows[i].to(gl.int64) * runs + run, run < runs, ".cg", TILE),)
        fetched += (fetch_groups(groups, rows[i], run * _RUN, _RUN, PROBLEM),)
    return codes, fetched


@gluon.jit
def _read_values(
    a: gl.tensor, stride: gl.tensor, row: gl.tensor, run: gl.tensor, args: Epilogue, TILE: gl.constexpr
) -> gl.tuple:
    """A run of `row`, and for a tile of 16 rows the same of the eighth row on. Zeros past either end."""
    values = ()
    for i in gl.static_range(0, TILE.rows, 8):
        inside, words = (row + i < args.M) & (run < args.K // _RUN), ()
        for j in gl.static_range(4):
            words += (_words(a, (row + i).to(gl.int64) * (stride // 8) + 4 * run + j, inside, "", TILE),)
        values += (words,)
    return values


@gluon.jit
def _as_operand(values: gl.tuple) -> gl.tuple:
    operand = ()
    for i in gl.static_range(len(values)):
        operand += (
            (
                _four_apart(values[i][0]),
                _four_apart(values[i][1]),
                _four_apart(values[i][2]),
                _four_apart(values[i][3]),
            ),
        )
    return operand


@gluon.jit
def _weight_rows(
    left: gl.tensor, lane: gl.tensor, first: gl.tensor, N: gl.tensor, PROBLEM: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """A thread's rows. Any up rows come after all the gate rows."""
    rows = ()
    for half in gl.static_range(PROBLEM.halves):
        for i in gl.static_range(TILE.cols // 8):
            rows += (first + half * N + gl.minimum(left + 8 * i + lane, N - 1),)
    return rows


@gluon.jit(do_not_specialize=PER_CALL)
def gemm_few_rows(
    a: gl.tensor,
    w: gl.tensor,
    partials: gl.tensor,
    row_tiles: gl.tensor,
    packing: gl.tuple,
    a_stride: gl.tensor,
    w_stride: gl.tensor,
    fixed: gl.tuple,
    M: gl.tensor,
    gate_repeat: gl.tensor,
    PROBLEM: gl.constexpr,
    ALIGN: gl.constexpr,
    NATIVE: gl.constexpr,
    TILE: gl.constexpr,
    EVEN_K: gl.constexpr,
) -> None:
    """It takes the arguments of `gemm_portable`. K is a multiple of 32."""
    DTYPE: gl.constexpr = a.dtype.element_ty
    layout: gl.constexpr = _threads(TILE.warps)
    thread = gl.reshape(
        gl.arange(0, 32 * TILE.warps, gl.BlockedLayout([1], [32], [TILE.warps], [0])), (TILE.warps, 8, 4)
    )
    thread = _own(thread, TILE)
    lane, place = thread // 4 % 8, thread // 32 * (4 * TILE.unroll) + thread % 4
    args, groups, first = Epilogue(M, gate_repeat, *fixed), Groups(*packing), 0
    schedule, runs = one_tile_each(M, args.N, TILE), args.K // _RUN
    if TILE.grouped:
        begin()
        schedule = in_groups(schedule, row_tiles, TILE)
        if gl.program_id(0) >= schedule.items:
            return
        tile = work_tile(gl.program_id(0), schedule, 1, TILE)
        first, top, left = tile.group * args.N * PROBLEM.halves, tile.x, tile.y
        w_scale = None if args.w_scale is None else group_scales(args, tile.group, PROBLEM)
        bias = None if args.bias is None else args.bias + first
        args = Epilogue(tile.end, args.gate_repeat, args.a_scale, w_scale, bias, *args[5:])
    else:
        top, left = 0, gl.program_id(0) * TILE.cols
    w_rows = _weight_rows(left, lane, first, args.N, PROBLEM, TILE)
    if not TILE.grouped:
        for i in gl.static_range(len(w_rows)):  # into L2, as the kernel before may be writing them
            prefetch(
                w
                + w_rows[i].to(gl.int64) * w_stride
                + gl.minimum(16 * (place + thread % 4 * (TILE.unroll - 1)), w_stride - 1)
            )
        begin()

    # With two rows of `a`, the tensor cores' other six columns take the next three runs, which spares their loads.
    SHARED: gl.constexpr = TILE.rows == 2
    STEP: gl.constexpr = TILE.block_k // _RUN
    row, own_place = top + (lane % 2 if SHARED else lane), place + (lane // 2 * 4 if SHARED else 0)
    values, weights, sums, accs = (), (), (), ()
    for u in gl.static_range(TILE.unroll):
        weights += (_read_weights(w, groups, w_rows, place + 4 * u, runs, PROBLEM, TILE),)
        if u == 0 or not SHARED:
            values += (_read_values(a, a_stride, row, own_place + 4 * u, args, TILE),)
    zero = gl.zeros((TILE.warps, 8, 4), gl.float32, layout)
    for _ in gl.static_range(TILE.unroll if SHARED else TILE.rows // 8):
        sums += ((zero, zero, zero, zero),)
    for _ in gl.static_range(len(w_rows) // 2):
        accs += (sums,)
    for following in range(STEP, runs + STEP, STEP):  # registers are filled again as soon as they have been used
        next_values, next_weights = (), ()
        for u in gl.static_range(TILE.unroll):
            if u == 0 or not SHARED:
                operand = _as_operand(values[u])
                next_values += (_read_values(a, a_stride, row, following + own_place + 4 * u, args, TILE),)
            codes, fetched = weights[u]
            added = ()
            for t in gl.static_range(len(accs)):
                own = _multiply(
                    accs[t][u : u + 1] if SHARED else accs[t],
                    codes[2 * t : 2 * t + 2],
                    fetched[2 * t : 2 * t + 2],
                    operand,
                    groups,
                    DTYPE,
                    PROBLEM,
                    TILE.native_decode,
                )
                added += (accs[t][:u] + own + accs[t][u + 1 :] if SHARED else own,)
            accs = added
            next_weights += (_read_weights(w, groups, w_rows, following + place + 4 * u, runs, PROBLEM, TILE),)
        values, weights = next_values, next_weights
    acc, up = _totals(accs, thread % 4, TILE), None
    if PROBLEM.gated:
        acc, up = gl.split(gl.permute(gl.reshape(acc, (TILE.rows, 2, TILE.cols)), (0, 2, 1)))
    rows = top + gl.arange(0, TILE.rows, gl.SliceLayout(1, acc.type.layout))
    cols = left + gl.arange(0, TILE.cols, gl.SliceLayout(0, acc.type.layout))
    finish(acc, up, Place(rows, cols, left), args, PROBLEM, ALIGN, NATIVE)
