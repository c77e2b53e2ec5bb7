"""Pooling the features at given indices, and its backward. An index outside its cloud reads NaN."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import clouds, plan, reference
from onepass.points.arguments import (
    Pooled,
    PoolLists,
    PoolListsBackward,
)
from onepass.points.gpu.batches import NOBODY
from onepass.points.gpu.pool import if_top
from onepass.runtime import control, layout
from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import aligned, begin, divide, max_nan, widen

_SIZES = ["M", "Q", "P", "k", "total"]


@triton.jit
def _lists(offsets: tl.tensor, M: tl.tensor, k: tl.tensor, total: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's lists, where each starts, its length, and the longest."""
    q = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if offsets is None:
        return q, q.to(tl.int64) * k, tl.where(q < M, k, 0), k
    else:
        start = tl.minimum(tl.maximum(tl.load(offsets + q, q < M, 0), 0), total)
        length = tl.minimum(tl.maximum(tl.load(offsets + q + 1, q < M, 0), start), total) - start
        return q, start, length, tl.max(length)


@triton.jit(do_not_specialize=_SIZES)
def list_pool(
    features: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    counts: tl.tensor,
    M: tl.tensor,
    Q: tl.tensor,
    P: tl.tensor,
    k: tl.tensor,
    total: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    REDUCE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    begin()
    COMPUTE: tl.constexpr = tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32
    ADDS: tl.constexpr = REDUCE == "sum" or REDUCE == "mean"
    q, start, length, longest = _lists(offsets, M, k, total, ROWS)
    channels, C = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], aligned(C, ALIGN)
    nothing = tl.full((ROWS, CHANNELS), 0.0 if ADDS else float("inf"), COMPUTE) * -1.0  # -0 keeps a zero's sign
    best, owner, found = nothing * 1.0, tl.full((ROWS, CHANNELS), NOBODY, tl.int32), tl.zeros((ROWS,), tl.int32)
    invalid, first = found < 0, q // Q * P
    for block in range(0, longest, 64):
        part = nothing * 1.0  # short sums first, which keeps a long list's accurate
        for turn in range(block, tl.minimum(block + 64, longest), UNROLL):
            for i in tl.static_range(UNROLL):
                index = tl.load(indices + start + turn + i, turn + i < length, -1)
                real, row = (0 <= index) & (index < P), first + index.to(tl.int32)
                found, invalid = found + (index != -1).to(tl.int32), invalid | (~real & (index != -1))
                at = features + row.to(tl.int64)[:, None] * aligned(stride, ALIGN) + channels
                value = widen(tl.load(at, real[:, None] & (channels < C)))
                if weights is not None:
                    value *= tl.load(weights + start + turn + i, real)[:, None]
                value = tl.where(real[:, None], value * -1.0 if REDUCE == "min" else value, nothing)
                if ADDS:
                    part += value
                else:
                    better = max_nan(best, value)
                    if winners is not None:
                        chosen = tl.where(real, row, NOBODY)[:, None]
                        owner = tl.minimum(if_top(best, owner, better), if_top(value, chosen, better))
                    best = better
        if ADDS:
            best += part
    pooled = divide(best, found[:, None].to(COMPUTE)) if REDUCE == "mean" else best * -1.0 if REDUCE == "min" else best
    at, mask = q.to(tl.int64)[:, None] * C + channels, (q < M)[:, None] & (channels < C)
    tl.store(out + at, tl.where(invalid[:, None], float("nan"), tl.where(found[:, None] != 0, pooled, 0.0)), mask)
    if winners is not None:
        tl.store(winners + at, tl.where(owner == NOBODY, -1, owner), mask)
    if counts is not None:
        tl.store(counts + q, found, (q < M) & (tl.program_id(1) == 0))


@triton.jit(do_not_specialize=_SIZES)
def list_gather(
    features: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    Q: tl.tensor,
    P: tl.tensor,
    k: tl.tensor,
    total: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ALIGN: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """The sums of lists of one."""
    begin()
    q = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, C = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], aligned(C, ALIGN)
    index = tl.load(indices + q, q < M, -1)
    real = (0 <= index) & (index < P)
    values = tl.load(features + (q // Q * P + index) * aligned(stride, ALIGN) + channels, real & (channels < C), 0)
    values = tl.where(real | (index == -1), values, float("nan"))
    tl.store(out + q.to(tl.int64) * C + channels, values, (q < M) & (channels < C), eviction_policy=EVICTION)


@triton.jit(do_not_specialize=_SIZES)
def list_scatter(
    grad: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,
    M: tl.tensor,
    Q: tl.tensor,
    P: tl.tensor,
    k: tl.tensor,
    total: tl.tensor,
    C: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    begin()
    q, start, length, longest = _lists(offsets, M, k, total, ROWS)
    channels, C = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], aligned(C, ALIGN)
    at = grad + q.to(tl.int64)[:, None] * aligned(stride, ALIGN) + channels
    values = widen(tl.load(at, (q < M)[:, None] & (channels < C)))
    if counts is not None:
        values = divide(values, tl.maximum(tl.load(counts + q, q < M, 1), 1)[:, None].to(values.dtype))
    for turn in range(longest):
        index = tl.load(indices + start + turn, turn < length, -1)
        real = (0 <= index) & (index < P)
        terms = values if weights is None else values * tl.load(weights + start + turn, real)[:, None]
        tl.atomic_add(
            sums + (q // Q * P + index)[:, None] * C + channels, terms, real[:, None] & (channels < C), "relaxed"
        )


@prepared
def _launch(kernel: triton.JITFunction, index: int, sizes: plan.ListSizes, itemsize: int, **constants: Any) -> Launch:
    M, _, _, k, _, C, stride = sizes
    rows, channels = plan.list_tile(C, itemsize, k)
    return Launch(
        kernel,
        index,
        (layout.cdiv(M, rows), max(1, layout.cdiv(C, channels))),
        "rows of features, read whole",
        *sizes,
        ROWS=rows,
        CHANNELS=channels,
        ALIGN=layout.alignment(C, stride),
        num_stages=1,
        **constants,
    )


def pool_lists(args: PoolLists, results: Pooled) -> None:
    features, indices, offsets, weights, reduce, _ = args
    output, winners, counts = results
    if output.numel() == 0:
        layout.zero(counts)
        return
    rows, stride = layout.rows(features, features.shape[-1]) if features.numel() else (features, 0)
    sizes = clouds.list_sizes(output, features.shape[-2], indices, stride)
    call = output.get_device(), sizes, output.element_size()
    if sizes.k == 1 and reduce == "sum" and weights is None:
        eviction = "evict_first" if output.nbytes > plan.CACHED_FEATURES else ""  # so that the features stay
        _launch(list_gather, *call, EVICTION=eviction)(rows, layout.packed(indices), output)
        return
    launch = _launch(list_pool, *call, REDUCE=reduce, UNROLL=4)
    launch(rows, *map(layout.packed, (indices, offsets, weights)), output, winners, counts)


def pool_lists_backward(args: PoolListsBackward, d_features: Tensor) -> None:
    grad, indices, offsets, weights, counts, P = args
    if torch.are_deterministic_algorithms_enabled():
        control.note_kernel("index_add", "PyTorch's sorting scatter, because determinism was asked for", {})
        with torch.no_grad():
            d_features.copy_(reference.pool_lists_backward(args))
        return
    with layout.summed_into(d_features) as sums:
        if grad.numel() and P:
            rows, stride = layout.rows(grad, grad.shape[-1])
            launch = _launch(
                list_scatter, grad.get_device(), clouds.list_sizes(grad, P, indices, stride), sums.element_size()
            )
            launch(rows, *map(layout.packed, (indices, offsets, weights, counts)), sums)
