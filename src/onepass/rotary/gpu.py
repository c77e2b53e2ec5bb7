"""The Triton kernel for rotary position embedding. A program takes some heads of one token, of q or of k."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from onepass.runtime.gpu.launch import Launch, prepared
from onepass.runtime.gpu.math import begin
from onepass.runtime.layout import cdiv

_TILE = 2048  # elements, so that each of 128 threads moves 16 bytes of each half of a head


@triton.jit
def _pairs(
    rows: tl.tensor, live: tl.tensor, D: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    """The first and the second element of each pair, from a column of pointers to rows of D."""
    if INTERLEAVED:
        at = tl.arange(0, 2 * HALF)[None, :]
        both = tl.load(rows + at, live & (at < D), 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (both.shape[0], HALF, 2)))
    else:
        at = tl.arange(0, HALF)[None, :]
        a = tl.load(rows + at, live & (at < D // 2), 0.0).to(tl.float32)
        b = tl.load(rows + D // 2 + at, live & (at < D // 2), 0.0).to(tl.float32)
    return a, b


@triton.jit
def _rotate(
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    NORM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    heads, one = first + tl.arange(0, HEADS)[:, None], tl.zeros((1, 1), tl.int32)
    live = heads < COUNT
    a, b = _pairs(x + heads.to(tl.int64) * stride, live, D, HALF, INTERLEAVED)
    cos_a, cos_b = _pairs(cos + one, one == 0, D, HALF, INTERLEAVED)
    sin_a, sin_b = _pairs(sin + one, one == 0, D, HALF, INTERLEAVED)
    if weight is not None:
        if NORM == "token":
            weight_a, weight_b = _pairs(weight + heads * D, live, D, HALF, INTERLEAVED)
        else:
            weight_a, weight_b = _pairs(weight + one, one == 0, D, HALF, INTERLEAVED)
    if NORM is not None:
        squares = tl.sum(a * a + b * b, 1, keep_dims=True)
        mean = tl.sum(squares, 0, keep_dims=True) * (1.0 / (COUNT * D)) if NORM == "token" else squares * (1.0 / D)
        inverse = tl.rsqrt(mean + eps)
        a, b = a * inverse, b * inverse
    if weight is not None:
        a, b = a * weight_a, b * weight_b
    a, b = tl.fma(a, cos_a, -b * sin_a), tl.fma(b, cos_b, a * sin_b)
    if INTERLEAVED:
        at = tl.arange(0, 2 * HALF)[None, :]
        tl.store(out + heads * D + at, tl.reshape(tl.join(a, b), (HEADS, 2 * HALF)), live & (at < D))
    else:
        at = tl.arange(0, HALF)[None, :]
        tl.store(out + heads * D + at, a, live & (at < D // 2))
        tl.store(out + heads * D + D // 2 + at, b, live & (at < D // 2))


@triton.jit(do_not_specialize=["T"])
def rotary(
    q: tl.tensor,
    k: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    T: tl.tensor,
    q_batch: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.tensor,
    k_batch: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    q_out_batch: tl.tensor,
    k_out_batch: tl.tensor,
    angle_batch: tl.tensor,
    eps: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    NORM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    begin()
    Q_PARTS: tl.constexpr = (Q + HEADS - 1) // HEADS
    PARTS: tl.constexpr = Q_PARTS + (K + HEADS - 1) // HEADS
    row, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    b, t = (row // T).to(tl.int64), (row % T).to(tl.int64)
    angles = b * angle_batch + t * D
    if K == 0 or part < Q_PARTS:
        _rotate(
            q + b * q_batch + t * q_token,
            q_weight,
            cos + angles,
            sin + angles,
            q_out + b * q_out_batch + t * (Q * D),
            part * HEADS,
            q_head,
            eps,
            Q,
            D,
            HALF,
            HEADS,
            NORM,
            INTERLEAVED,
        )
    else:
        _rotate(
            k + b * k_batch + t * k_token,
            k_weight,
            cos + angles,
            sin + angles,
            k_out + b * k_out_batch + t * (K * D),
            (part - Q_PARTS) * HEADS,
            k_head,
            eps,
            K,
            D,
            HALF,
            HEADS,
            NORM,
            INTERLEAVED,
        )


@prepared
def _launch(
    index: int,
    shape: tuple[int, ...],
    K: int,
    strides: tuple[int, ...],
    eps: float | None,
    whole_token: bool,
    interleaved: bool,
) -> Launch:
    B, T, Q, D = shape
    half = triton.next_power_of_2(D // 2)
    heads = triton.next_power_of_2(max(Q, K))
    heads = heads if whole_token else min(heads, max(1, _TILE // (2 * half)))
    return Launch(
        rotary,
        index,
        (B * T * (cdiv(Q, heads) + cdiv(K, heads)),),
        "a token's heads share its angles",
        T,
        *strides,
        eps or 0.0,
        Q=Q,
        K=K,
        D=D,
        HALF=half,
        HEADS=heads,
        NORM="token" if whole_token else None if eps is None else "head",
        INTERLEAVED=interleaved,
        num_warps=max(4, 2 * half * heads // 1024),
    )


def _planned(
    q: Tensor,
    k: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    eps: float | None,
    interleaved: bool,
    q_out: Tensor,
    k_out: Tensor,
) -> Launch:
    angle_batch = cos.shape[1:].numel() if cos.shape[0] > 1 else 0
    strides = *q.stride()[:3], *k.stride()[:3], q_out.stride(0), k_out.stride(0), angle_batch
    whole_token = weight is not None and weight.dim() == 2
    return _launch(q.get_device(), q.shape, k.shape[2], strides, eps, whole_token, interleaved)


def rotary_into(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    interleaved: bool,
    q_out: Tensor,
    k_out: Tensor,
) -> None:
    if q.numel():
        q, k = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k))
        launch = _planned(q, k, q_weight, cos, eps, interleaved, q_out, k_out)
        launch(q, k, *(x if x is None else x.contiguous() for x in (q_weight, k_weight, cos, sin)), q_out, k_out)


def bind_queries(
    q: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float | None, interleaved: bool, out: Tensor
) -> Callable[..., object] | None:
    """`rotary_into` with no keys, as a function of tensors like these. None if any would have to be copied."""
    if not q.numel() or q.stride(3) != 1 or not all(x is None or x.is_contiguous() for x in (weight, cos, sin)):
        return None
    launch = _planned(q, q.narrow(2, 0, 0), weight, cos, eps, interleaved, out, out)
    bound = launch.bind(q, q, weight, weight, cos, sin, out, out)
    return lambda q, weight, cos, sin, out: bound(q, q, weight, weight, cos, sin, out, out)
