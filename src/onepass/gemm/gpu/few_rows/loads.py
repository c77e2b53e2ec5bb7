"""Reading weights and inputs into registers, and asking for them ahead of time."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.pairs import fetch_groups, results
from onepass.gemm.plan import tiles
from onepass.quant.packed.gpu_math import Groups
from onepass.runtime.gpu.math import prefetch

RUN = gl.constexpr(32)  # codes in a thread's 16 bytes
STRIP = gl.constexpr(tiles.STRIP)


class Weights(NamedTuple):
    """A program's rows are at constant distances from `row`, so that they share the registers of one address."""

    codes: gl.tensor
    groups: Groups
    row: gl.tensor  # the first of a thread
    N: gl.tensor  # from a gate row to its up row


class Inputs(NamedTuple):
    a: gl.tensor
    stride: gl.tensor
    row: gl.tensor  # the first of a thread
    M: gl.tensor
    swap: gl.tensor  # 1 in a thread that reads each two 16 bytes in reverse order, to use other banks of L1


@gluon.constexpr_function
def _threads(warps: int, words: int = 0) -> gl.BlockedLayout | gl.SliceLayout:
    layout = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])
    return layout if words else gl.SliceLayout(3, layout)


@gluon.jit
def _own(values: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, _threads(TILE.warps), assert_trivial=True)


@gluon.jit
def thread_numbers(TILE: gl.constexpr) -> gl.tensor:
    numbers = gl.arange(0, 32 * TILE.warps, gl.BlockedLayout([1], [32], [TILE.warps], [0]))
    return _own(gl.reshape(numbers, (TILE.warps, 8, 4)), TILE)


@gluon.jit
def _words(base: gl.tensor, index: gl.tensor, inside: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """The four words of the 16 bytes numbered `index`."""
    along: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, _threads(TILE.warps, 4))))
    at = base.to(gl.pointer_type(gl.int32)) + index[:, :, :, None] * 4 + gl.arange(0, 4, along)[None, None, None, :]
    even, odd = gl.split(gl.reshape(gl.load(at, inside[:, :, :, None], 0), (TILE.warps, 8, 4, 2, 2)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return _own(first, TILE), _own(second, TILE), _own(third, TILE), _own(fourth, TILE)


@gluon.jit
def _words_past_l1(base: gl.tensor, index: gl.tensor) -> gl.tuple:
    """The same for weights, which must leave the L1 cache to the inputs. `gl.load` has no such hint."""
    text: gl.constexpr = "ld.global.L1::no_allocate.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];"
    at = base.to(gl.pointer_type(gl.int32)) + index * 4
    return gl.inline_asm_elementwise(text, "=r,=r,=r,=r,l", [at], results(gl.int32, 4), False, 1)


@gluon.jit
def read_inputs(inputs: Inputs, first_run: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Each run of a thread's row, and for a tile of 16 rows the same of the eighth row on. Zeros past either end."""
    runs = ()
    for u in gl.static_range(TILE.unroll):
        run, rows = first_run + 4 * u, ()
        for i in gl.static_range(0, TILE.rows, 8):
            inside, words = (inputs.row + i < inputs.M) & (run < TILE.K // RUN), ()
            first = (inputs.row + i).to(gl.int64) * (inputs.stride // 8) + 4 * run.to(gl.int64)
            for j in gl.static_range(4):
                words += (_words(inputs.a, first + (j ^ inputs.swap), inside, TILE),)
            rows += (words,)
        runs += (rows,)
    return runs


@gluon.jit
def _four_apart(words: gl.tuple) -> gl.tuple:
    """Eight values as the pairs (0, 4) to (3, 7), which is how one mask takes codes out of a word."""
    text: gl.constexpr = (
        "prmt.b32 $0, $4, $6, 0x5410; prmt.b32 $1, $4, $6, 0x7632; prmt.b32 $2, $5, $7, 0x5410;"
        " prmt.b32 $3, $5, $7, 0x7632;"
    )
    return gl.inline_asm_elementwise(text, "=&r,=&r,=&r,=&r,r,r,r,r", words, results(gl.int32, 4), True, 1)


@gluon.jit
def as_operands(runs: gl.tuple, inputs: Inputs) -> gl.tuple:
    """What `read_inputs` gave, in the order of the codes."""
    operands = ()
    for u in gl.static_range(len(runs)):
        rows = ()
        for i in gl.static_range(len(runs[u])):
            read, pairs = runs[u][i], ()
            for j in gl.static_range(4):
                words = ()
                for k in gl.static_range(4):
                    words += (gl.where(inputs.swap != 0, read[j ^ 1][k], read[j][k]),)
                pairs += (_four_apart(words),)
            rows += (pairs,)
        operands += (rows,)
    return operands


@gluon.jit
def _rows(weights: Weights, INDEX: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """A thread's two rows of a strip. Any up rows come after all the gate rows."""
    rows = ()
    for i in gl.static_range(STRIP * INDEX, STRIP * (INDEX + 1), 8):
        rows += (weights.row + i // TILE.cols * weights.N + i % TILE.cols,)
    return rows


@gluon.jit
def _read_strip(
    weights: Weights, first_run: gl.tensor, INDEX: gl.constexpr, PROBLEM: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """For each of a thread's runs, the codes and the groups of its two rows. Past the end, the last run again."""
    rows, read = _rows(weights, INDEX, TILE), ()
    for u in gl.static_range(TILE.unroll):
        run = gl.minimum(first_run + 4 * u, TILE.K // RUN - 1)
        codes, fetched = (), ()
        for i in gl.static_range(2):
            codes += (_words_past_l1(weights.codes, rows[i] * (TILE.K // RUN) + run),)
            fetched += (fetch_groups(weights.groups, rows[i], run * RUN, RUN, PROBLEM),)
        read += ((codes, fetched),)
    return read


@gluon.jit
def read_batch(
    weights: Weights, first_run: gl.tensor, FIRST: gl.constexpr, PROBLEM: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    strips = ()
    for i in gl.static_range(FIRST, min(FIRST + TILE.depth, TILE.strips)):
        strips += (_read_strip(weights, first_run, i, PROBLEM, TILE),)
    return strips


@gluon.jit
def request_strip(weights: Weights, thread: gl.tensor, INDEX: gl.constexpr, TILE: gl.constexpr) -> None:
    """Its first step, into the L2 cache. Each thread asks for half of its warp's bytes of one row."""
    upper, lower = _rows(weights, INDEX, TILE)
    offset = gl.minimum((thread // 32 * 2 + thread // 2 % 2) * (32 * TILE.unroll), TILE.K // 2 - 1)
    prefetch(weights.codes + (upper + thread % 2 * (lower - upper)) * (TILE.K // 2) + offset)
