"""Feeding the epilogue from registers, and draining it by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from onepass.gemm.gpu import epilogue
from onepass.gemm.gpu.epilogue import ColumnTerms, Place, Terms
from onepass.gemm.gpu.hopper.consumer import Consumer
from onepass.gemm.gpu.hopper.layouts import acc_layout, cut, place_of
from onepass.gemm.gpu.hopper.pipeline import Cursor, advance, as_factor, release, wait_full, x_block, y_block
from onepass.gemm.gpu.scheduler import WARPGROUP_ROWS, WorkTile
from onepass.runtime.compat.triton import gluon_names
from onepass.runtime.gpu.math import prefetch

_tma_store = gluon_names().tma_store
_THREADS = gl.constexpr(128)  # of a warpgroup


@gluon.jit
def fetch_terms(tile: WorkTile, PARTS: gl.constexpr, consumer: Consumer) -> gl.tuple:
    """Start loading the terms of each subtile, a whole main loop ahead. A thread holds one column of each."""
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    COLS: gl.constexpr = WARPGROUP_ROWS if TILE.swap else TILE.y_size * (1 if PROBLEM.gated else PARTS)
    threads: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    args, place, terms = consumer.args, place_of(tile.x, tile.y, TILE.subtile, TILE), ()
    row_scale, cols = epilogue.row_scales(place.rows, args, PROBLEM), place.cols
    for i in gl.static_range(1 if TILE.swap else COLS // TILE.subtile):
        if not TILE.swap:  # a whole subtile may lie past N
            cols = gl.minimum(tile.y + i * TILE.subtile + gl.arange(0, TILE.subtile, threads), args.N - 1)
        terms += (epilogue.terms_for(row_scale, cols, args, PROBLEM, consumer.ALIGN),)
    if args.residual is not None and not TILE.swap:  # two threads to a row, each with a cache line of 16-bit values
        thread = gl.arange(0, _THREADS, threads)
        rows = gl.minimum(tile.x + thread % WARPGROUP_ROWS, args.M - 1)
        at = args.residual + rows.to(gl.int64) * args.residual_stride
        for i in gl.static_range((COLS + _THREADS - 1) // _THREADS):
            prefetch(at + gl.minimum(tile.y + _THREADS * i + thread // WARPGROUP_ROWS * 64, args.N - 1))
    return terms


@gluon.jit
def _for_my_columns(values: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    if TILE.swap or len(values.shape) == 0:
        return values
    else:
        return gl.convert_layout(values.to(gl.float32), gl.SliceLayout(0, acc_layout(TILE.subtile, TILE.instruction_k)))


@gluon.jit
def _shared_out(columns: gl.tuple, TILE: gl.constexpr) -> ColumnTerms:
    """Give each thread the terms of the columns that it holds."""
    scale, bias = columns
    return ColumnTerms(_for_my_columns(scale, TILE), _for_my_columns(bias, TILE))


@gluon.jit
def _with_low_rank(y: gl.tensor, cursor: Cursor, PART: gl.constexpr, consumer: Consumer) -> gl.tensor:
    TILE: gl.constexpr = consumer.TILE
    DTYPE: gl.constexpr = consumer.args.out.dtype.element_ty
    low = as_factor(x_block(consumer.pipeline, cursor, 0, consumer.INDEX, TILE), DTYPE)
    up = as_factor(y_block(consumer.pipeline, cursor, 0, PART, TILE), DTYPE)
    y = gl.convert_layout(y, acc_layout(TILE.subtile, 16), assert_trivial=True)
    y = hopper.warpgroup_mma(low, up.permute((1, 0)), y)
    return gl.convert_layout(y, acc_layout(TILE.subtile, TILE.instruction_k), assert_trivial=True)


@gluon.jit
def write_tile(accs: gl.tuple, fetched: gl.tuple, tile: WorkTile, cursor: Cursor, consumer: Consumer) -> Cursor:
    """The epilogue, a subtile at a time to spare registers. A low-rank term takes the stage at `cursor`."""
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    subtiles, ups = (), cut(accs[len(accs) - 1], TILE.subtile, TILE)
    for p in gl.static_range(1 if PROBLEM.gated else len(accs)):
        subtiles += cut(accs[p], TILE.subtile, TILE)
    if PROBLEM.low_rank:
        wait_full(consumer.pipeline, cursor)
    for i in gl.static_range(len(subtiles)):
        first = tile.y + i * TILE.subtile
        if TILE.swap or first < consumer.args.N:
            row_scale, held, held_up = fetched[i]  # `Terms`, whose field names Triton drops when it joins tuples
            place, columns = place_of(tile.x, first, TILE.subtile, TILE), _shared_out(held, TILE)
            terms = Terms(row_scale, columns, _shared_out(held_up, TILE) if PROBLEM.gated else columns)
            up = ups[i] if PROBLEM.gated else None
            y = epilogue.apply(subtiles[i], up, terms, place, consumer.args, PROBLEM, consumer.ALIGN, TILE.swap)
            if PROBLEM.low_rank:
                y = _with_low_rank(y, cursor, i, consumer)
            store_subtile(y, place, first if TILE.swap else tile.x, consumer)
    if PROBLEM.low_rank:
        release(consumer.pipeline, cursor)
        cursor = advance(cursor, TILE)
    return cursor


@gluon.jit
def write_pairs(acc: gl.tensor, tile: WorkTile, consumer: Consumer) -> None:
    """The epilogue of a paired tile, in which each 8 gate rows are followed by their up rows."""
    PROBLEM: gl.constexpr = consumer.PROBLEM
    TILE: gl.constexpr = consumer.TILE
    both = gl.permute(gl.reshape(acc, (4, 2, 8, TILE.y_size)), (0, 2, 3, 1))
    gate, up = gl.split(gl.reshape(both, (TILE.consumer_rows, TILE.y_size, 2)))
    args, rows = consumer.args, tile.y + gl.arange(0, TILE.y_size, gl.SliceLayout(0, gate.type.layout))
    place = Place(rows, tile.x + gl.arange(0, TILE.consumer_rows, gl.SliceLayout(1, gate.type.layout)), tile.x)
    terms = epilogue.terms_for(epilogue.row_scales(rows, args, PROBLEM), place.cols, args, PROBLEM, consumer.ALIGN)
    store_subtile(epilogue.apply(gate, up, terms, place, args, PROBLEM, consumer.ALIGN, True), place, tile.y, consumer)


@gluon.jit
def store_subtile(y: gl.tensor, place: Place, top: gl.tensor, consumer: Consumer) -> None:
    """Round a finished subtile, whose first row in the result is `top`, and store it."""
    TILE: gl.constexpr = consumer.TILE
    y, outputs = epilogue.encoded(y, place, consumer.args, consumer.PROBLEM, consumer.ALIGN, True), consumer.outputs
    if not TILE.tma_store:
        epilogue.store(y, place, consumer.args, consumer.ALIGN, TILE.swap)
    else:
        y = y.to(outputs.descriptor.dtype, bitcast=consumer.PROBLEM.out is not None)
        staging = outputs.staging.index(consumer.INDEX)
        tma.store_wait(0)
        (staging.permute((1, 0)) if TILE.swap else staging).store(y)
        hopper.fence_async_shared()
        if not TILE.grouped:
            _tma_store(outputs.descriptor, [top, place.left], staging)
        elif top + staging.shape[0] <= consumer.args.M:
            _tma_store(outputs.descriptor, [top, place.left], staging)
        else:  # TMA would go on into the next group's rows
            _store_masked(staging, top, place.left, consumer)


@gluon.jit
def _store_masked(staging: gl.shared_memory_descriptor, top: gl.tensor, left: gl.tensor, consumer: Consumer) -> None:
    """A strip of rows at a time, to spare registers."""
    STRIP: gl.constexpr = 16
    ROWS: gl.constexpr = staging.shape[0]
    COLS: gl.constexpr = staging.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, COLS // 8], [4, 8], [4, 1], [1, 0])
    cols = left + gl.arange(0, COLS, gl.SliceLayout(0, layout))
    for i in gl.static_range(0, ROWS, STRIP):
        y = staging.slice(i, STRIP).load(layout).to(consumer.args.out.dtype.element_ty, bitcast=True)
        rows = top + i + gl.arange(0, STRIP, gl.SliceLayout(1, layout))
        epilogue.store(y, Place(rows, cols, left), consumer.args, consumer.ALIGN, False)
