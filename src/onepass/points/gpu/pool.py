"""The kernel that searches and pools, over the grid or by brute force."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.points import plan
from onepass.points.gpu import grid
from onepass.points.gpu.grid import candidates, cells_per_unit, coordinates, runs_around, squared_radius
from onepass.runtime import device, layout
from onepass.runtime.gpu_math import aligned, begin, max_nan, widen
from onepass.runtime.launch import Launch, prepared

_NOBODY = tl.constexpr(2**31 - 1)


@triton.jit
def _if_top(values: tl.tensor, index: tl.tensor, top: tl.tensor) -> tl.tensor:
    """`index` where the value is the maximum. A NaN always is."""
    return tl.where((values == top) | (values != values), index, _NOBODY)


@triton.jit(do_not_specialize=["total", "P", "Q", "bits"])
def pool_max(
    points: tl.tensor, starts: tl.tensor, queries: tl.tensor, features: tl.tensor, stored_r2: tl.tensor,
    queue: tl.tensor, out: tl.tensor, winners: tl.tensor,
    total: tl.tensor, P: tl.tensor, Q: tl.tensor, C: tl.tensor, stride: tl.tensor, bits: tl.tensor, r2: tl.float64,
    STEP: tl.constexpr, HITS: tl.constexpr, UNROLL: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """With `starts`, `points` holds the grid's sorted records; without, the cloud as it came.

    Only one candidate in seven is a hit, so hits go through the program's slice of `queue`, of 2 * STEP entries, to be
    packed. Their features are then read as full tiles.
    """
    begin()
    COMPUTE: tl.constexpr = tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32
    r2, C = squared_radius(r2, stored_r2, points), aligned(C, ALIGN)
    per_unit = cells_per_unit(r2)
    queue += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (2 * STEP)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    for q in range(tl.program_id(0), total, tl.num_programs(0)):
        query, cloud = tl.cast(q, tl.int64), tl.cast(q // Q, tl.int64)
        qx, qy, qz = coordinates(queries, query, None)
        count = P
        if starts is not None:
            ends, offsets, count = runs_around(starts + (cloud << bits), qx, qy, qz, per_unit, P, bits)
        count = tl.where(qx == qx, count, 0)
        best, owner = tl.full((HITS, CHANNELS), float("-inf"), COMPUTE), tl.full((HITS, CHANNELS), _NOBODY, tl.int32)
        cloud_features, queued, found = features + cloud * P * aligned(stride, ALIGN), 0, 0
        for base in range(0, count, STEP):
            n = base + tl.arange(0, STEP)
            if starts is not None:
                x, y, z, index = candidates(points + cloud * P * 4, n, n < count, ends, offsets, P)
            else:
                x, y, z = coordinates(points, cloud * P + n, n < count)
                index = n
            dx, dy, dz = x - qx, y - qy, z - qz
            hit = ((n < count) & ((dx * dx + dy * dy) + dz * dz <= r2)).to(tl.int32)
            tl.store(queue + queued + tl.cumsum(hit) - 1, index, hit != 0)
            queued += tl.sum(hit)
            if (queued > STEP) | (base + STEP >= count):
                tl.debug_barrier()
                for start in range(0, queued, HITS * UNROLL):
                    chosen, values = (), ()
                    for i in tl.static_range(UNROLL):  # slots past the end repeat the last hit, which changes nothing
                        slots = tl.minimum(start + i * HITS + tl.arange(0, HITS), queued - 1)
                        chosen += (tl.load(queue + slots)[:, None],)
                    for i in tl.static_range(UNROLL):
                        at = cloud_features + chosen[i].to(tl.int64) * aligned(stride, ALIGN) + channels[None, :]
                        values += (widen(tl.load(at, (channels < C)[None, :])),)
                    better = max_nan(best, values[0])
                    for i in tl.static_range(1, UNROLL):
                        better = max_nan(better, values[i])
                    if winners is not None:
                        owner = _if_top(best, owner, better)
                        for i in tl.static_range(UNROLL):
                            owner = tl.minimum(owner, _if_top(values[i], chosen[i], better))
                    best = better
                tl.debug_barrier()
                queued, found = 0, found | queued
        top = tl.reduce(best, 0, max_nan)
        tl.store(out + query * C + channels, tl.where(found != 0, top, 0.0), channels < C)
        if winners is not None:
            lowest = tl.min(_if_top(best, owner, top[None, :]), 0)
            tl.store(winners + query * C + channels, tl.where(found != 0, lowest, -1), channels < C)


@prepared
def _launch(index: int, itemsize: int, B: int, P: int, Q: int, C: int, stride: int, r2: float) -> tuple[bool, Launch]:
    chosen = plan.search(B, P, Q, C, itemsize, device.facts(index))
    strips = layout.cdiv(C, chosen.channels)
    return chosen.grid, Launch(
        pool_max, index, (layout.cdiv(chosen.programs, strips), strips), chosen.reason,
        B * Q, P, Q, C, stride, plan.table_bits(P), r2,
        STEP=chosen.step, HITS=chosen.hits, UNROLL=chosen.unroll, CHANNELS=chosen.channels,
        ALIGN=layout.alignment(C, stride), num_warps=chosen.warps, num_stages=1, maxnreg=chosen.registers,
    )  # fmt: skip


def ball_pool(
    points: Tensor, queries: Tensor, features: Tensor, r2: float, stored_r2: Tensor | None, keep: bool,
    output: Tensor, winners: Tensor | None,
) -> None:  # fmt: skip
    if output.numel() == 0:
        return
    if stored_r2 is not None and stored_r2.device != points.device:  # it is on the CPU, so this is no sync
        r2, stored_r2 = stored_r2.item(), None
    (B, P, C), Q = features.shape, queries.shape[1]
    points, (features, stride), starts = layout.packed(points), layout.rows(features, C), None
    use_grid, launch = _launch(points.get_device(), features.element_size(), B, P, Q, C, stride, r2)
    if use_grid:
        starts, points = grid.build(points, r2, stored_r2)
    queue = points.new_empty(launch.grid[0] * launch.grid[1] * 2 * launch.constants["STEP"], dtype=torch.int32)
    launch(points, starts, layout.packed(queries), features, stored_r2, queue, output, winners)
