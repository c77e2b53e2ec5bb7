"""Pooling the features at given indices, and its backward. An index outside its cloud reads NaN."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from onepass.points import clouds
from onepass.points.arguments import (
    Pooled,
    PoolLists,
    PoolListsBackward,
)
from onepass.points.constants import NOBODY, REDUCTIONS
from onepass.points.cpu.backward import STRIP
from onepass.points.cpu.pool import Accumulator, finish, restart, take
from onepass.points.plan import ListSizes
from onepass.runtime import layout
from onepass.runtime.cpu.compile import Array, address, array, kernel
from onepass.runtime.cpu.lanes import prefetch
from onepass.runtime.cpu.math import copy, inline, like, narrow, row, widen
from onepass.runtime.cpu.pages import expect_write
from onepass.runtime.cpu.rows import MODELS, release, row_at, workspace
from onepass.runtime.cpu.threads import spread

_MIN = REDUCTIONS.index("min")
_AHEAD = 8  # places


class _Addresses(NamedTuple):
    """Of the tensors that may be absent, which is 0."""

    offsets: int
    weights: int
    winners: int
    counts: int


@inline
def _span(indices: Array, offsets_at: int, k: int, q: int) -> tuple[int, int]:
    if offsets_at == 0:
        return q * k, q * k + k
    offsets = row_at(offsets_at, np.int64(0), q, 2)
    return min(max(offsets[0], 0), len(indices)), min(offsets[1], len(indices))


@inline
def _fetch_ahead(features: Array, indices: Array, place: int, first: int, stride: int, C: int) -> None:
    """The start of a row that a later place will want. The CPU foresees the rest of a long one by itself."""
    start = (first + indices[min(place + _AHEAD, len(indices) - 1)]) * stride
    for c in range(0, min(C, 256 // features.itemsize), 64 // features.itemsize):
        prefetch(features, start + c)


@kernel
def list_gather(begin: int, end: int, features: Array, indices: Array, out: Array, sizes: ListSizes) -> None:
    """The sums of lists of one."""
    _, Q, P, _, _, C, stride = sizes
    for cloud in range(begin // max(Q, 1), (end - 1) // max(Q, 1) + 1):
        for q in range(max(begin, cloud * Q), min(end, cloud * Q + Q)):
            index, target = indices[q], row(out, q, C, C)
            if 0 <= index < P:
                copy(row(features, cloud * P + index, stride, C), target)
            else:
                target[:] = narrow(0.0 if index == -1 else np.nan, out)


@kernel
def list_pool(
    begin: int,
    end: int,
    features: Array,
    indices: Array,
    out: Array,
    at: _Addresses,
    sizes: ListSizes,
    reduction: int,
    zero: float,
) -> None:
    (offsets_at, weights_at, winners_at, counts_at), (_, Q, P, k, _, C, stride) = at, sizes
    values_memory, (best, values) = workspace(zero, C, (True, True))
    sums_memory, (sums,) = workspace(0.0, C, (True,))
    memory, (owner,) = workspace(np.int32(0), C, (True,))
    working = Accumulator(best, values, sums, owner)
    for q in range(begin, end):
        (start, stop), found, first = _span(indices, offsets_at, k, q), 0, q // Q * P
        restart(working)
        for place in range(start, stop):
            index = indices[place]
            _fetch_ahead(features, indices, place, first, stride, C)
            if 0 <= index < P:
                point, source = first + index, row(features, first + index, stride, C)
                factor = (
                    row_at(weights_at, zero, place, 1)[0] if weights_at else like(-1 if reduction == _MIN else 1, zero)
                )
                for c in range(C):
                    values[c] = factor * widen(source[c])
            elif index == -1:
                continue
            else:
                point, values[:] = NOBODY, np.nan
            take(working, point, reduction, winners_at != 0)
            found += 1
        finish(working, q, found, reduction, out, winners_at, counts_at)
    release(values_memory)
    release(sums_memory)
    release(memory)


@kernel
def list_scatter(
    begin: int, end: int, grad: Array, indices: Array, sums: Array, at: _Addresses, sizes: ListSizes, width: int
) -> None:
    """An item is `width` channels of one cloud, so threads share nothing and sums keep their order."""
    (offsets_at, weights_at, _, counts_at), (_, Q, P, k, _, C, stride), one = at, sizes, sums.dtype.type(1)
    strips = (C + width - 1) // width
    for item in range(begin, end):
        cloud, left = item // strips, item % strips * width
        for q in range(cloud * Q, cloud * Q + Q):
            source, (start, stop) = (
                row(grad, q * stride + left, 1, min(width, C - left)),
                _span(indices, offsets_at, k, q),
            )
            share = like(row_at(counts_at, np.int64(0), q, 1)[0], one) if counts_at else one
            for place in range(start, stop):
                if 0 <= indices[place] < P:
                    target = row(sums, (cloud * P + indices[place]) * C + left, 1, len(source))
                    factor = row_at(weights_at, one, place, 1)[0] if weights_at else one / share
                    for c in range(len(source)):
                        target[c] += factor * widen(source[c])


def pool_lists(args: PoolLists, results: Pooled) -> None:
    features, indices, offsets, weights, reduce, _keep = args
    output, winners, counts = results
    *_, P, C = features.shape
    rows, stride = layout.rows(features, C) if features.numel() else (features.new_empty(0), 0)
    sizes = clouds.list_sizes(output, P, indices, stride)
    offsets, weights = layout.packed(offsets), layout.packed(weights)
    arrays = array(rows), array(layout.packed(indices)), array(output)
    expect_write(output)
    if sizes.k == 1 and reduce == "sum" and offsets is None and weights is None:
        spread(list_gather, sizes.M, sizes.C + 16, *arrays, sizes)
        return
    at = _Addresses(address(offsets), address(weights), address(winners), address(counts))
    work, zero = (sizes.total // max(sizes.M, 1) + 2) * (sizes.C + 16), MODELS[layout.compute_type(features.dtype)]
    spread(list_pool, sizes.M, work, *arrays, at, sizes, REDUCTIONS.index(reduce), zero)


def pool_lists_backward(args: PoolListsBackward, d_features: Tensor) -> None:
    grad, indices, offsets, weights, counts, P = args
    with layout.summed_into(d_features) as sums:
        if grad.numel():
            B, C = math.prod(grad.shape[:-2]), grad.shape[-1]
            offsets, weights, counts = layout.packed(offsets), layout.packed(weights), layout.packed(counts)
            (rows, stride), width = layout.rows(grad, C), C if B >= 8 else 2 * STRIP
            arrays = array(rows), array(layout.packed(indices)), array(sums)
            at = _Addresses(address(offsets), address(weights), 0, address(counts))
            sizes = clouds.list_sizes(grad, P, indices, stride)
            spread(list_scatter, B * layout.cdiv(C, width), sizes.total // B * (width + 16), *arrays, at, sizes, width)
