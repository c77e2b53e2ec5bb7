"""Choosing a tile for the portable kernels.

The rules for large operands were tuned by comfy-kitchen on an RX 9070 XT (gfx1201), where a 256-row tile loses, and so
does a 128x128 grid that leaves units idle. Other chips follow them, as far as their registers and shared memory allow.
"""

from typing import NamedTuple

from onepass.gemm.constants import MAX_WORKSPACE
from onepass.gemm.plan.tiles import Plan, Tile
from onepass.gemm.problem import Problem
from onepass.quant.constants import BLOCK
from onepass.quant.plan import native_decode
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv, next_power_of_2


class Shape(NamedTuple):
    rows: int
    cols: int
    block_k: int
    warps: int


_SMALL, _SMALL_DEEP = Shape(64, 64, 64, 4), Shape(64, 64, 128, 4)
_LARGE, _LARGE_DEEP, _LARGE_MANY_WAVES = Shape(128, 128, 64, 8), Shape(128, 128, 128, 8), Shape(128, 128, 128, 16)
_SHAPES = (_SMALL, _SMALL_DEEP, _LARGE, _LARGE_MANY_WAVES, _LARGE_DEEP)
_FEW_ROWS = Shape(16, 32, 256, 4)


def _native_fp8(problem: Problem, gpu: Device) -> bool:
    """gfx942's own FP8 has another bias and no negative zero, so it widens to float16, as chips without FP8 do."""
    return problem.a is not None and not problem.integer and (gpu.sm >= 89 or gpu.arch.startswith(("gfx12", "gfx95")))


def rule(M: int, N: int, K: int, gpu: Device) -> tuple[Shape, str]:
    tiles = cdiv(M, 128) * cdiv(N, 128)
    if M <= 16 and not gpu.amd:
        return _FEW_ROWS, "few rows: narrow, deep tiles keep every unit reading weights"
    if M <= 64 or N <= 64 or tiles < gpu.units:
        return _SMALL_DEEP if K >= 2048 else _SMALL, "128x128 tiles would be part empty or leave units idle"
    if K < 4096 and gpu.sm < 90:
        return _LARGE, "many tiles, short K"
    if tiles <= 4 * gpu.units and gpu.amd:
        return _LARGE_MANY_WAVES, "few tiles for each unit: more waves hide their loads"
    return _LARGE_DEEP, "many tiles, long K"


def _within_registers(shape: Shape, problem: Problem, wide: bool, gpu: Device) -> Shape:
    """The nearest shape that spills no registers on this chip, as `tests/test_targets.py` shows by compiling it."""
    rows, cols, block_k, warps = shape
    heavy = problem.blocked or problem.gated or wide  # these keep two or three accumulators for each element
    if heavy:
        rows = min(rows, 64)
        cols = min(cols, 64) if problem.gated and not problem.out else cols
    if not gpu.amd:
        decoded = not (problem.integer or _native_fp8(problem, gpu))
        if problem.gated or (heavy and decoded) or (problem.w_group and rows > 16):
            block_k = min(block_k, 32 if problem.gated and (decoded or (problem.blocked and gpu.sm > 90)) else 64)
        return Shape(rows, cols, block_k, 8 if rows * cols * problem.halves >= 64 * 128 else 4)
    # gfx11 holds each operand twice, once in each half of a wave, and gfx10 has no tensor cores at all.
    if heavy or gpu.arch.startswith(("gfx10", "gfx11")) or problem.a is None or rows < cols:
        warps = min(16, rows * cols // (16 * gpu.warp))
    if gpu.arch.startswith("gfx10"):
        block_k = 16 if heavy or problem.a is None else 32
    elif gpu.arch.startswith("gfx11"):
        block_k = min(block_k, 32 if heavy else 64)
    elif heavy or problem.a is None:
        block_k = min(block_k, 64)
    return Shape(rows, cols, block_k, warps)


def fit(shape: Shape, problem: Problem, M: int, N: int, K: int, gpu: Device) -> Tile:
    """Adapt a shape to the problem's needs and the chip's limits."""
    rows, cols, block_k, warps = shape
    native_fp8, wide = _native_fp8(problem, gpu), problem.overflows(K)
    promote = native_fp8 and gpu.sm > 0 and not problem.fast
    swap = problem.a is None and gpu.sm >= 90
    partial = bool(rows == 16 and problem.out and M * N * problem.halves <= MAX_WORKSPACE)
    cols = BLOCK if problem.out and not partial else max(cols, 64) if swap else cols
    block_k = min(block_k, BLOCK) if problem.blocked or promote or cols == BLOCK else block_k
    rows, cols, block_k, warps = _within_registers(Shape(rows, cols, block_k, warps), problem, wide, gpu)
    stage_bytes = rows * problem.a_bytes(block_k) + cols * problem.halves * problem.w.row_bytes(block_k)
    room = (192 if gpu.sm in (90, 100) else 128 if gpu.sm == 80 else 96) * 1024
    stages = 2 if gpu.amd else max(2, min(6 if rows == 16 else 4, room // stage_bytes))
    options = {"swap": swap, "partial": partial, "promote": promote, "wide": wide, "native_fp8": native_fp8}
    return Tile(rows, cols, block_k, warps, stages, native_decode=native_decode(gpu), **options)


def _matvec(problem: Problem, M: int, N: int, K: int, gpu: Device) -> Plan | None:
    partial = problem.gated or problem.out is not None
    if M > 8 or (partial and M * N * problem.halves > MAX_WORKSPACE):
        return None
    options = {"partial": partial, "wide": problem.overflows(K), "native_decode": native_decode(gpu)}
    tile = Tile(next_power_of_2(M), 8, 512, 256 // gpu.warp, 1, matvec=True, **options)
    return Plan(tile, 1, "up to 8 rows: a matrix-vector kernel")


def choose(problem: Problem, M: int, N: int, K: int, gpu: Device) -> Plan:
    if gpu.amd and (plan := _matvec(problem, M, N, K, gpu)):
        return plan
    shape, reason = rule(M, N, K, gpu)
    return Plan(fit(shape, problem, M, N, K, gpu), 1, reason)


def candidates(problem: Problem, M: int, N: int, K: int, gpu: Device) -> list[Plan]:
    shapes = (*_SHAPES, _FEW_ROWS) if M <= 16 and not gpu.amd else _SHAPES
    plans = [Plan(tile, 1, "a candidate") for tile in dict.fromkeys(fit(s, problem, M, N, K, gpu) for s in shapes)]
    matvec = _matvec(problem, M, N, K, gpu)
    return [*plans, matvec] if matvec else plans
