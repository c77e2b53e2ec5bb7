"""The path of a few tokens: nothing is sorted, and each route reads its own expert, on the vector units.

Inputs are quantised only for rotated weights, whose inputs must pass through a kernel anyway.
"""

import triton
import triton.language as tl

from onepass.experts import plan
from onepass.gemm.gpu.epilogue import activated
from onepass.quant.gpu_math import BLOCK, decode
from onepass.runtime.gpu.math import BIAS, BIAS_BITS, begin, dot_of_bytes

LANE = tl.constexpr(plan.LANE)


@triton.jit
def _as_floats(codes: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    if FORMAT is None:
        return codes.to(tl.float32)
    elif FORMAT.integer:  # by its bits, since a conversion runs at an eighth of the rate
        return (codes.to(tl.int32) + BIAS_BITS).to(tl.float32, bitcast=True) - BIAS
    else:
        return decode(codes, FORMAT, NATIVE).to(tl.float32)


@triton.jit
def _stacked(parts: tl.tuple) -> tl.tensor:
    """Along a new last dimension, with no value leaving its thread."""
    if len(parts) == 1:
        return parts[0][:, :, None]
    else:
        both = tl.join(_stacked(parts[: len(parts) // 2]), _stacked(parts[len(parts) // 2 :]))
        return tl.reshape(tl.permute(both, (0, 1, 3, 2)), (both.shape[0], both.shape[1], len(parts)))


@triton.jit
def _linear(
    x: tl.tensor,
    x_scale: tl.tensor,
    x_rows: tl.tensor,
    layer: tl.tuple,
    first: tl.tensor,
    live: tl.tensor,
    K: tl.constexpr,
    PROBLEM: tl.constexpr,
    NATIVE: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    """For each of `x_rows`, its product with `SWEEP.cols` rows of weights from `first` on, with their biases."""
    w, w_scale, bias = layer
    PACKED: tl.constexpr = 4 if PROBLEM.integer else 1  # codes in an element, as they are read
    BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    STRIDE: tl.constexpr = SWEEP.lanes * LANE // PACKED
    SHAPE: tl.constexpr = (SWEEP.matrices, SWEEP.lanes, LANE // PACKED)
    if PROBLEM.integer:
        x, w = x.to(tl.pointer_type(tl.int32)), w.to(tl.pointer_type(tl.int32))
    x_at, w_at = x + x_rows.to(tl.int64)[:, None] * (K // PACKED), w + first.to(tl.int64)[:, None] * (K // PACKED)
    accs = ()
    for _ in tl.static_range(SWEEP.cols):
        accs += (tl.zeros((SWEEP.matrices, SWEEP.lanes), tl.float32),)
    for step in range((K + SWEEP.lanes * LANE - 1) // (SWEEP.lanes * LANE)):
        k, ks = step * SWEEP.lanes * LANE, step * STRIDE + tl.arange(0, STRIDE)[None, :]
        inside, added = live[:, None] & (ks < K // PACKED), ()
        values = tl.load(x_at + ks, inside, 0)
        if not PROBLEM.integer:
            values = _as_floats(values, PROBLEM.a, NATIVE)
        codes = ()
        for c in tl.static_range(SWEEP.cols):
            codes += (tl.load(w_at + c * (K // PACKED) + ks, inside, 0),)
        for c in tl.static_range(SWEEP.cols):
            if PROBLEM.integer:
                part = tl.sum(tl.reshape(dot_of_bytes(values, codes[c]), SHAPE), 2).to(tl.float32)
            else:
                part = tl.sum(tl.reshape(values * _as_floats(codes[c], PROBLEM.w, NATIVE), SHAPE), 2)
            if PROBLEM.w_cols:
                if c == 0 or PROBLEM.w_rows == 1:
                    block = tl.minimum((k + LANE * tl.arange(0, SWEEP.lanes)[None, :]) // BLOCK, BLOCKS - 1)
                    scale = tl.load(w_scale + (first[:, None] + c) // PROBLEM.w_rows * BLOCKS + block)
                part *= scale
            added += (accs[c] + part,)
        accs = added
    total, w_rows = tl.sum(_stacked(accs), 1), first[:, None] + tl.arange(0, SWEEP.cols)[None, :]
    if not PROBLEM.w_cols:
        total *= tl.load(w_scale + w_rows)
    if x_scale is not None:
        total *= tl.load(x_scale + x_rows)[:, None]
    if bias is not None:
        total += tl.load(bias + w_rows).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["routes"])
def experts_up(
    x: tl.tensor,
    x_scale: tl.tensor,
    indices: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PROBLEM: tl.constexpr,
    NATIVE: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:
    """Some hidden values of one route. Neighbouring programs have other routes, so those to one expert share L2."""
    if x_scale is None:  # otherwise the kernel before is ours, and has waited for whatever wrote the indices
        begin()
    route, left = tl.program_id(0) % routes, tl.program_id(0) // routes * SWEEP.cols
    expert, half = tl.load(indices + route), tl.arange(0, SWEEP.matrices)
    chosen = (expert >= 0) & (expert < EXPERTS)
    expert, live = tl.where(chosen, expert, 0).to(tl.int32), chosen & (half >= 0)
    first = (expert * PROBLEM.halves + half) * N + left
    if x_scale is not None:
        begin()
    z = _linear(x, x_scale, route // CHOICES + 0 * half, (w, w_scale, bias), first, live, K, PROBLEM, NATIVE, SWEEP)
    gate, up = tl.sum(tl.where(half[:, None] == 0, z, 0.0), 0), tl.sum(tl.where(half[:, None] == 1, z, 0.0), 0)
    tl.store(hidden + route * N + left + tl.arange(0, SWEEP.cols), activated(gate, up, PROBLEM))


@triton.jit(do_not_specialize=["tokens"])
def experts_down(
    hidden: tl.tensor,
    hidden_scale: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PROBLEM: tl.constexpr,
    NATIVE: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:
    """Some results of one token, from all its experts. It reads its routes while `hidden` is being made."""
    token, left = tl.program_id(0) % tokens, tl.program_id(0) // tokens * SWEEP.cols
    total = tl.zeros((SWEEP.cols,), tl.float32)
    for j in tl.static_range(0, CHOICES, SWEEP.matrices):
        choice = j + tl.arange(0, SWEEP.matrices)
        route = token * CHOICES + tl.minimum(choice, CHOICES - 1)
        expert = tl.load(indices + route)
        live = (expert >= 0) & (expert < EXPERTS) & (choice < CHOICES)
        first = tl.where(live, expert, 0).to(tl.int32) * N + left
        weight = tl.load(weights + route).to(tl.float32)
        if j == 0:
            begin()
        y = _linear(hidden, hidden_scale, route, (w, w_scale, bias), first, live, K, PROBLEM, NATIVE, SWEEP)
        total += tl.sum(tl.where(live[:, None], y * weight[:, None], 0.0), 0)
    tl.store(out + token * N + left + tl.arange(0, SWEEP.cols), total)
