"""The planner: a pure function from the problem, its sizes and the device's facts to a kernel and its tile.

N is always the width of the result. Nothing is timed at run time.
"""

from onepass.gemm.plan import hopper, hopper_time, portable
from onepass.gemm.plan.tiles import Plan
from onepass.gemm.problem import Problem
from onepass.runtime.device import Device


def _for_hopper(problem: Problem, M: int, N: int, K: int, gpu: Device, gluon: bool) -> list[Plan]:
    suits = gluon and gpu.sm == 90 and K > 0 and not problem.overflows(K)
    return hopper.candidates(problem, M, N, K, gpu.units) if suits else []


def candidates(problem: Problem, M: int, N: int, K: int, gpu: Device, gluon: bool = True) -> list[Plan]:
    """Every plan that `choose` could give for such a problem. `gluon` says whether the Hopper kernel can be used."""
    return _for_hopper(problem, M, N, K, gpu, gluon) or portable.candidates(problem, M, N, K, gpu)


def choose(problem: Problem, M: int, N: int, K: int, gpu: Device, gluon: bool = True) -> Plan:
    if plans := _for_hopper(problem, M, N, K, gpu, gluon):
        return min(plans, key=lambda plan: hopper_time.microseconds(plan, problem, M, N, K, gpu.units))
    return portable.choose(problem, M, N, K, gpu)
