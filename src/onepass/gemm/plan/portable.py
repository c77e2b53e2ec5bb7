"""Choosing a tile for the portable kernels.

The rules for large operands were tuned by comfy-kitchen on an RX 9070 XT (gfx1201), where a 256-row tile loses, and so
does a 128x128 grid that leaves units idle. Other chips follow them, as far as their registers and shared memory allow.
"""

from dataclasses import replace

from onepass.gemm.constants import MAX_INT32_TERMS
from onepass.gemm.plan.hopper import WORKSPACE_SUMS
from onepass.gemm.plan.tiles import Plan, Tile
from onepass.gemm.problem import Problem
from onepass.quant.plan import native_decode
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv, next_power_of_2

Shape = tuple[int, int, int, int]  # rows, columns, depth and warps

_SHAPES: tuple[Shape, ...] = (
    (64, 64, 64, 4), (64, 64, 128, 4), (128, 128, 64, 8), (128, 128, 128, 16), (128, 128, 128, 8),
)  # fmt: skip
_FEW_ROWS: Shape = (16, 32, 256, 4)


def _native_fp8(problem: Problem, gpu: Device) -> bool:
    """gfx942's own FP8 has another bias and no negative zero, so it widens to float16, as chips without FP8 do."""
    return problem.a is not None and not problem.integer and (gpu.sm >= 89 or gpu.arch.startswith(("gfx12", "gfx95")))


def _rule(M: int, N: int, K: int, gpu: Device) -> tuple[Shape, str]:
    tiles = cdiv(M, 128) * cdiv(N, 128)
    if M <= 16 and not gpu.amd:
        return _FEW_ROWS, "few rows: narrow, deep tiles keep every unit reading weights"
    if M <= 64 or N <= 64 or tiles < gpu.units:
        return _SHAPES[K >= 2048], "128x128 tiles would be part empty or leave units idle"
    if K < 4096 and gpu.sm < 90:
        return _SHAPES[2], "many tiles, short sums"
    if tiles <= 4 * gpu.units and gpu.amd:
        return _SHAPES[3], "few tiles for each unit: more waves hide their loads"
    return _SHAPES[4], "many tiles, long sums"


def _fit(shape: Shape, problem: Problem, M: int, N: int, K: int, gpu: Device) -> Tile:
    """Adapt a shape to the problem's needs and the chip's limits."""
    rows, cols, depth, warps = shape
    native_fp8 = _native_fp8(problem, gpu)
    promote = native_fp8 and gpu.sm > 0 and not problem.fast
    wide = problem.integer and not problem.blocked and K > MAX_INT32_TERMS
    partial = bool(rows == 16 and problem.out and M * N * problem.halves <= WORKSPACE_SUMS)
    if problem.blocked or (promote and gpu.sm):
        depth = min(depth, 128)
    if problem.out and not partial:
        cols = 128
    if (problem.gated or wide) and rows == 128:
        rows = 64
    stages = 2 if gpu.amd else 3
    swap = problem.a is None and gpu.sm >= 90
    if swap and rows == 16:
        cols = max(cols, 64)
    stage_bytes = depth * (rows * (2 if problem.a is None else 1) + cols * problem.halves)
    if gpu.sm:
        stages = max(2, min(8 if rows == 16 else 4, (200 if gpu.sm in (90, 100) else 96) * 1024 // stage_bytes))
    return Tile(rows, cols, depth, warps, stages, False, swap, partial, promote, wide, native_fp8, native_decode(gpu))


def _matvec(problem: Problem, M: int, N: int, K: int, gpu: Device) -> Plan | None:
    partial = problem.gated or problem.out is not None
    if M > 8 or (partial and M * N * problem.halves > WORKSPACE_SUMS):
        return None
    wide = problem.integer and not problem.blocked and K > MAX_INT32_TERMS
    tile = Tile(next_power_of_2(M), 8, 512, 256 // gpu.warp, 1, matvec=True, partial=partial, wide=wide)
    return Plan(replace(tile, native_decode=native_decode(gpu)), 1, "up to 8 rows: a matrix-vector kernel")


def choose(problem: Problem, M: int, N: int, K: int, gpu: Device) -> Plan:
    if gpu.amd and (plan := _matvec(problem, M, N, K, gpu)):
        return plan
    shape, reason = _rule(M, N, K, gpu)
    return Plan(_fit(shape, problem, M, N, K, gpu), 1, reason)


def candidates(problem: Problem, M: int, N: int, K: int, gpu: Device) -> list[Plan]:
    shapes = (*_SHAPES, _FEW_ROWS) if M <= 16 else _SHAPES
    plans = [Plan(tile, 1, "a candidate") for tile in dict.fromkeys(_fit(s, problem, M, N, K, gpu) for s in shapes)]
    matvec = _matvec(problem, M, N, K, gpu)
    return [*plans, matvec] if matvec else plans
