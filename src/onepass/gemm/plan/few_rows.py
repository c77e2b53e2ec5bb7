"""Choosing the tile of the kernel for 4-bit weights and few rows."""

from typing import NamedTuple

from onepass.gemm.plan.tiles import FewRowsTile, Plan
from onepass.gemm.problem import Problem
from onepass.quant.plan import native_decode
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv, next_power_of_2

MOST_ROWS = 16


def serves(problem: Problem, K: int, gpu: Device, gluon: bool) -> bool:
    return gluon and gpu.sm >= 80 and problem.w.bits == 4 and problem.out is None and K > 0 and K % 32 == 0


class _Shape(NamedTuple):
    w_rows: int
    warps: int
    unroll: int
    registers: int


# By the rows of a tile: for a weight whose programs fill the GPU, and for a shorter one, which takes more warps along
# K. The more rows of `a` there are, the more rows of weights should share each load of them. Tuned on an H100.
_SHAPES = {
    2: (_Shape(16, 4, 2, 128), _Shape(16, 8, 2, 128)),
    8: (_Shape(32, 4, 2, 128), _Shape(16, 8, 2, 128)),
    MOST_ROWS: (_Shape(64, 4, 1, 255), _Shape(32, 8, 1, 255)),
}


def choose(problem: Problem, M: int, w_rows: int, K: int, gpu: Device, grouped: bool = False) -> Plan:
    rows = next(rows for rows in _SHAPES if M <= rows)
    tall, short = _SHAPES[rows]
    taken, warps, unroll, registers = tall if w_rows >= 64 * gpu.units else short
    if gpu.sm != 90 or (grouped and rows > 2):  # which would spill under the tightest limit
        registers = max(registers, 168)
    warps = min(warps, max(2, next_power_of_2(cdiv(K, 128 * unroll))))
    tile = FewRowsTile(rows, taken // problem.halves, warps, unroll, registers, native_decode(gpu), grouped)
    return Plan(tile, 1, "few rows: weights go straight from memory to the tensor cores")
