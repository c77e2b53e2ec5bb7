"""Choosing the tile of the kernel for 4-bit weights and few rows. The figures were tuned on an H100."""

from typing import NamedTuple

from onepass.gemm.plan.tiles import STRIP, FewRowsTile, Plan
from onepass.gemm.problem import Problem
from onepass.quant.plan import native_decode
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv, next_power_of_2

MOST_ROWS = 16
_MOST_STRIPS, _MOST_DEPTH = 7, 4  # more would spill


def serves(problem: Problem, N: int, K: int, gpu: Device, gluon: bool) -> bool:
    fits = N * problem.halves >= STRIP and K > 0 and K % 32 == 0
    return gluon and gpu.sm >= 80 and problem.w.bits == 4 and problem.out is None and fits


class _Shape(NamedTuple):
    strips: int
    warps: int
    unroll: int


def _in_many_waves(rows: int, strips: int, gpu: Device) -> _Shape:
    """Small programs. The fewer there are, the more warps each takes along K."""
    if strips >= 32 * gpu.units:
        return _Shape(4, 2, 1)
    return _Shape(rows // 4, 4, 1) if strips >= 4 * gpu.units else _Shape(rows // 8, 8, 1)


def _in_full_waves(rows: int, strips: int, K: int, gpu: Device) -> _Shape:
    """Eight warps on each multiprocessor, with as many strips as fit in registers to share each load of `a`."""
    warps = 8 if strips <= _MOST_STRIPS * gpu.units else 4
    programs = gpu.units * 8 // warps
    taken = cdiv(strips, programs * cdiv(strips, programs * _MOST_STRIPS))
    return _Shape(taken, warps, 2 if rows == 8 and K >= 8192 and taken <= 2 else 1)


def choose(problem: Problem, M: int, N: int, K: int, gpu: Device, groups: int = 0) -> Plan:
    """In a grouped GEMM, `groups` may have rows. That changes from call to call, so no tile is fitted to it."""
    rows, w_rows = 8 if M <= 8 else MOST_ROWS, N * problem.halves
    strips = cdiv(w_rows, STRIP)
    shape = _in_many_waves(rows, groups * strips, gpu) if groups else _in_full_waves(rows, strips, K, gpu)
    taken = min(shape.strips, w_rows // STRIP)
    tile = FewRowsTile(
        rows=rows,
        strips=taken,
        halves=problem.halves,
        K=K,
        warps=min(shape.warps, max(2, next_power_of_2(cdiv(K, 128 * shape.unroll)))),
        unroll=shape.unroll,
        depth=cdiv(taken, cdiv(taken, _MOST_DEPTH)),
        native_decode=native_decode(gpu),
        grouped=groups > 0,
    )
    return Plan(tile, 1, "few rows: weights go straight from memory to the tensor cores")
