"""The plain way to pool balls on a GPU, as a baseline: a program for each query, a thread for each channel."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _scan(
    points: tl.tensor,
    queries: tl.tensor,
    features: tl.tensor,
    out: tl.tensor,
    P: tl.tensor,
    Q: tl.tensor,
    r2: tl.tensor,
    C: tl.constexpr,
) -> None:
    q, channels = tl.program_id(0), tl.arange(0, C)
    x, y, z = tl.load(queries + 3 * q), tl.load(queries + 3 * q + 1), tl.load(queries + 3 * q + 2)
    best, found = tl.full((C,), float("-inf"), tl.float32), 0
    for p in range(q // Q * P, q // Q * P + P):
        dx, dy, dz = tl.load(points + 3 * p) - x, tl.load(points + 3 * p + 1) - y, tl.load(points + 3 * p + 2) - z
        if dx * dx + dy * dy + dz * dz <= r2:
            best, found = tl.maximum(best, tl.load(features + p * C + channels)), 1
    tl.store(out + q * C + channels, tl.where(found != 0, best, 0.0))


def scan(points: Tensor, queries: Tensor, features: Tensor, radius: float) -> Tensor:
    (B, P, C), Q = features.shape, queries.shape[1]
    out = features.new_empty(B, Q, C)
    _scan[(B * Q,)](points, queries, features, out, P, Q, radius * radius, C, num_warps=C // 32)
    return out
