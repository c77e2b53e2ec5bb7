"""Farthest-point sampling of large clouds, many samples for each pass over the points.

Distances only fall. So sampling among the farthest points alone is exact for as long as its pick is ahead of where all
the others were. A round has a task for each chunk of the cloud, which applies the last round's samples and lists its
farthest points. The warp that finishes last then samples among those.

Warps draw tasks from a counter, and a task waits only for earlier ones, which running warps hold. So it does not matter
how many programs run at once. Keys are as in `sampling.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.points.clouds import Sizes
from onepass.points.gpu import ranking
from onepass.points.gpu.batches import NOBODY, Point, Sampled, bits_of, coordinates, sampled_by, squared
from onepass.runtime.gpu.math import begin

# A cloud's counters, which start at zero: tasks drawn and done, the round that may run, and its samples so far and new.
_DRAWN, _DONE, _ROUND, _TAKEN, _FRESH = (tl.constexpr(at) for at in range(5))
COUNTERS = 8
_COUNTERS, _UNROLL, _HELD = tl.constexpr(COUNTERS), tl.constexpr(4), tl.constexpr(16)


class _Scratch(NamedTuple):
    """Rows of `stride` elements. A cloud uses no more of each than it has points, from its first row on."""

    points: tl.tensor  # x, y and z by chunks, then x, y and z of the fresh samples, then the lists' negated keys
    keys: tl.tensor  # by chunks, then those of the candidates
    rows: tl.tensor  # of the lists, then of the candidates
    stride: tl.tensor


FLOAT_ROWS, KEY_ROWS, INDEX_ROWS = 7, 2, 2


@triton.jit
def _chunk_start(chunk: tl.tensor, chunks: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Rows are dealt out in turn, so that neighbours in a scan lie in different chunks."""
    return chunk * (size // chunks) + tl.minimum(chunk, size % chunks)


@triton.jit
def _first_key(like: tl.tensor) -> tl.tensor:
    """That of the point to start at: just above infinity's, which all others have at first."""
    return bits_of(tl.full((), float("inf"), like.dtype.element_ty)) + 1


@triton.jit
def _some_fresh(scratch: _Scratch, first: tl.tensor, count: tl.tensor, WARP: tl.constexpr) -> Point:
    """One for each lane. Past the end, the last is repeated."""
    at = scratch.points + 3 * scratch.stride + tl.minimum(first + tl.arange(0, WARP), count - 1)
    return Point(tl.load(at), tl.load(at + scratch.stride), tl.load(at + 2 * scratch.stride))


@triton.jit
def _chosen(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, bits_of(values), 0)).to(values.dtype, bitcast=True)


@triton.jit
def _only(point: Point, chosen: tl.tensor) -> Point:
    """Right if just one is chosen."""
    return Point(_chosen(point.x, chosen), _chosen(point.y, chosen), _chosen(point.z, chosen))


@triton.jit
def _update(
    points: tl.tensor,
    scratch: _Scratch,
    cloud: Sampled,
    chunk: tl.tensor,
    chunks: tl.tensor,
    listed: tl.tensor,
    fresh: tl.tensor,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    WARP: tl.constexpr,
) -> None:
    """With no fresh samples this is the first round, which copies the chunk's points."""
    size, stride, above = cloud.last - cloud.first, scratch.stride, _first_key(points)
    start, end = _chunk_start(chunk, chunks, size), _chunk_start(chunk + 1, chunks, size)
    best = ranking.empty(listed, above, WARP)
    for left in range(start, end, TILE):
        at = left + tl.arange(0, TILE)
        live, row = at < end, cloud.first + chunk + (tl.minimum(at, end - 1) - start) * chunks
        if fresh == 0:
            x, y, z = coordinates(points, row, AXES)
            keys = tl.where(live & (x == x), above - (row != cloud.wanted).to(above.dtype), -1)
            tl.store(scratch.points + at, x, live)
            tl.store(scratch.points + stride + at, y, live)
            tl.store(scratch.points + 2 * stride + at, z, live)
        else:
            x, y = tl.load(scratch.points + at, live), tl.load(scratch.points + stride + at, live)
            z, keys = tl.load(scratch.points + 2 * stride + at, live), tl.load(scratch.keys + at, live, -1)
            samples = _some_fresh(scratch, 0, fresh, WARP)
            for done in range(0, fresh, WARP):
                following = _some_fresh(scratch, done + WARP, fresh, WARP)
                for lane in range(0, tl.minimum(fresh - done, WARP), _UNROLL):
                    for i in tl.static_range(_UNROLL):
                        sample = _only(samples, tl.arange(0, WARP) == lane + i)
                        keys = tl.minimum(keys, bits_of(squared(x - sample.x, y - sample.y, z - sample.z)))
                samples = following
        tl.store(scratch.keys + at, keys, live)
        best = ranking.offer(best, tl.where(keys >= 0, above - keys, ranking.beyond(keys)), row)
    ranking.write(best, scratch.points + 6 * stride, scratch.rows, chunk * listed, listed, 0)


@triton.jit
def _listed(scratch: _Scratch, at: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Keys and rows. A list that ran out of points ends in the key -1."""
    rows, negated = tl.load(scratch.rows + at, live, -1), tl.load(scratch.points + 6 * scratch.stride + at, live)
    return tl.where(rows >= 0, _first_key(scratch.points) - bits_of(negated), -1), rows


@triton.jit
def _reaches(key: tl.tensor, row: tl.tensor, bound: tl.tensor, bound_row: tl.tensor) -> tl.tensor:
    return (key >= 0) & ((key > bound) | ((key == bound) & (row <= bound_row)))


@triton.jit
def farthest_of(keys: tl.tensor, rows: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    top = tl.max(keys, axis)
    return top, tl.min(tl.where(keys == tl.expand_dims(top, axis), rows, NOBODY), axis)


@triton.jit
def _gather_candidates(
    scratch: _Scratch, chunks: tl.tensor, listed: tl.tensor, MOST: tl.constexpr, WARP: tl.constexpr
) -> tl.tuple:
    """The bound is the best of the lists' entries of one rank: the last rank that leaves few enough ahead of it."""
    rank, count = listed + 0, tl.full((), MOST + 1, tl.int32)
    bound, bound_row = _first_key(scratch.points), listed * 0
    while (count > MOST) & (rank > 0):
        rank, count, bound = rank - 1, count * 0, bound * 0 - 1
        for left in range(0, chunks, MOST):
            chunk = left + tl.arange(0, MOST)
            top, row = farthest_of(*_listed(scratch, chunk * listed + rank, chunk < chunks), 0)
            bound_row, bound = tl.where(_reaches(top, row, bound, bound_row), row, bound_row), tl.maximum(bound, top)
        for left in range(0, chunks * listed, _HELD * WARP):
            entries, each = (), tl.zeros((WARP,), tl.int32)
            for i in tl.static_range(_HELD):
                at = left + i * WARP + tl.arange(0, WARP)
                entries += (_listed(scratch, at, at < chunks * listed),)
            for i in tl.static_range(_HELD):
                each += _reaches(*entries[i], bound, bound_row).to(tl.int32)
            places, count = count + tl.cumsum(each) - each, count + tl.sum(each)
            for i in tl.static_range(_HELD):
                keys, rows = entries[i]
                ahead = _reaches(keys, rows, bound, bound_row)
                tl.store(scratch.keys + scratch.stride + places, keys, ahead & (places < MOST))
                tl.store(scratch.rows + scratch.stride + places, rows, ahead & (places < MOST))
                places += ahead.to(tl.int32)
        tl.debug_barrier()
    return count, bound, bound_row


class _Candidate(NamedTuple):
    """One for each lane, or the farthest of all."""

    key: tl.tensor
    row: tl.tensor
    x: tl.tensor
    y: tl.tensor
    z: tl.tensor


@triton.jit
def _either(first: tl.tensor, a: _Candidate, b: _Candidate) -> _Candidate:
    x, y, z = tl.where(first, a.x, b.x), tl.where(first, a.y, b.y), tl.where(first, a.z, b.z)
    return _Candidate(tl.where(first, a.key, b.key), tl.where(first, a.row, b.row), x, y, z)


@triton.jit
def _candidates(
    points: tl.tensor,
    scratch: _Scratch,
    cloud: Sampled,
    count: tl.tensor,
    AXES: tl.constexpr,
    MOST: tl.constexpr,
    WARP: tl.constexpr,
) -> tl.tuple:
    """Each lane's are in the order of their rows, so that its first wins a tie. An empty place has the key -1."""
    held = ()
    for first in tl.static_range(0, MOST, WARP):
        slots = first + tl.arange(0, WARP)
        row = tl.load(scratch.rows + scratch.stride + slots, slots < count, -1)
        real = (cloud.first <= row) & (row < cloud.last)
        key = tl.where(real, tl.maximum(tl.load(scratch.keys + scratch.stride + slots, slots < count), -1), -1)
        x, y, z = coordinates(points, tl.where(real, row, cloud.first), AXES)
        x, y, z = tl.where(real, x, 0.0), tl.where(real, y, 0.0), tl.where(real, z, 0.0)
        last, ordered = _Candidate(key, tl.where(real, row, NOBODY), x, y, z), ()
        for i in tl.static_range(len(held)):
            other = _Candidate(*held[i])
            lower = other.row < last.row
            ordered, last = ordered + (_either(lower, other, last),), _either(lower, last, other)
        held = ordered + (last,)
    return held


@triton.jit
def _farthest_of_lane(held: tl.tuple) -> _Candidate:
    if len(held) == 1:
        return _Candidate(*held[0])
    else:
        a, b = _farthest_of_lane(held[: len(held) // 2]), _farthest_of_lane(held[len(held) // 2 :])
        return _either(a.key >= b.key, a, b)


@triton.jit
def _farthest(held: tl.tuple) -> _Candidate:
    best = _farthest_of_lane(held)
    top = tl.max(best.key)
    row = tl.min(tl.where(best.key == top, best.row, NOBODY))
    return _Candidate(top, row, *_only(best, best.row == row))


@triton.jit
def _after(held: tl.tuple, sample: _Candidate, turn: tl.tensor) -> tl.tuple:
    """The key of the n-th sample becomes -2 - n."""
    updated = ()
    for i in tl.static_range(len(held)):
        key, row, x, y, z = held[i]
        distance = squared(x - sample.x, y - sample.y, z - sample.z)
        updated += ((tl.minimum(tl.where(row == sample.row, -2 - turn, key), bits_of(distance)), row, x, y, z),)
    return updated


@triton.jit
def _sample(
    points: tl.tensor,
    out: tl.tensor,
    scratch: _Scratch,
    cloud: Sampled,
    chunks: tl.tensor,
    listed: tl.tensor,
    wanted: tl.tensor,
    AXES: tl.constexpr,
    LOCAL: tl.constexpr,
    MOST: tl.constexpr,
    WARP: tl.constexpr,
) -> tl.tensor:
    """Write up to `wanted` samples from `out` on, and return how many."""
    count, bound, bound_row = _gather_candidates(scratch, chunks, listed, MOST, WARP)
    held, taken = _candidates(points, scratch, cloud, count, AXES, MOST, WARP), count * 0
    sample = _farthest(held)
    while (taken < wanted) & _reaches(sample.key, sample.row, bound, bound_row):
        held, taken = _after(held, sample, taken), taken + 1
        sample = _farthest(held)
    for i in tl.static_range(len(held)):
        key, row, x, y, z = held[i]
        turn, within = (-2 - key).to(tl.int32), row - cloud.first
        picked = (0 <= turn) & (turn < taken) & (row != NOBODY)
        tl.store(out + turn, within if LOCAL else row, picked)
        for axis in tl.static_range(3):
            tl.store(scratch.points + (3 + axis) * scratch.stride + turn, (x, y, z)[axis], picked)
        at = _chunk_start(within % chunks, chunks, cloud.last - cloud.first) + within // chunks
        tl.store(scratch.keys + at, -1, picked)
    return taken


@triton.jit
def _wait_for(counters: tl.tensor, round: tl.tensor) -> tl.tensor:
    """Returns whether the cloud still needs that round."""
    while tl.load(counters + _ROUND, volatile=True) < round:
        pass
    return tl.atomic_add(counters + _ROUND, 0, sem="acquire") != NOBODY


@triton.jit(do_not_specialize=["clouds", "width", "rows", "total", "start", "smallest", "programs", "listed"])
def farthest_rounds(
    points: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    sample_bounds: tl.tensor,
    out: tl.tensor,
    counters: tl.tensor,
    floats: tl.tensor,
    keys: tl.tensor,
    indices: tl.tensor,
    clouds: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    smallest: tl.tensor,
    programs: tl.tensor,
    listed: tl.tensor,
    AXES: tl.constexpr,
    PACKED: tl.constexpr,
    LOCAL: tl.constexpr,
    TILE: tl.constexpr,
    MOST: tl.constexpr,
    WARP: tl.constexpr,
) -> None:
    """Each cloud has `programs` of one warp. Clouds of up to `smallest` points are left to `farthest_held`."""
    begin()
    number = tl.program_id(0) // programs
    cloud = sampled_by(number, bounds, starts, sample_bounds, Sizes(clouds, width, rows), total, start, PACKED)
    size = cloud.last - cloud.first
    chunks = tl.minimum(programs, tl.cdiv(size, TILE))
    if (size <= smallest) | (tl.program_id(0) % programs >= chunks) | (cloud.at == cloud.end):
        return
    listed = tl.minimum(tl.minimum(tl.maximum(listed, MOST // chunks), 32), size // chunks)
    counters += number.to(tl.int64) * _COUNTERS
    scratch = _Scratch(floats + cloud.first, keys + cloud.first, indices + cloud.first, rows.to(tl.int64))
    task = tl.atomic_add(counters + _DRAWN, 1, sem="relaxed")
    while _wait_for(counters, task // chunks):
        taken, fresh = tl.load(counters + _TAKEN).to(tl.int32), tl.load(counters + _FRESH).to(tl.int32)
        _update(points, scratch, cloud, (task % chunks).to(tl.int32), chunks, listed, fresh, AXES, TILE, WARP)
        tl.debug_barrier()
        if (tl.atomic_add(counters + _DONE, 1, sem="acq_rel") + 1) % chunks == 0:
            wanted = cloud.end - cloud.at - taken
            new = _sample(
                points, out + cloud.at + taken, scratch, cloud, chunks, listed, wanted, AXES, LOCAL, MOST, WARP
            )
            tl.store(counters + _TAKEN, taken + new)
            tl.store(counters + _FRESH, new)
            tl.debug_barrier()
            following = tl.where((new == 0) | (new == wanted), NOBODY, task // chunks + 1)
            tl.atomic_xchg(counters + _ROUND, following, sem="release")
        task = tl.atomic_add(counters + _DRAWN, 1, sem="relaxed")
