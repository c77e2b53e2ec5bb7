"""The planner: a pure function from the problem, its sizes and the device's facts to a kernel and its tile.

N is always the width of the result. Nothing is timed at run time.
"""

from onepass.gemm.constants import MAX_INT32_TERMS
from onepass.gemm.plan import hopper, portable
from onepass.gemm.plan.tiles import Plan
from onepass.gemm.problem import Problem
from onepass.runtime.device import Device


def suits_hopper(problem: Problem, K: int, gpu: Device) -> bool:
    overflows = problem.integer and not problem.blocked and K > MAX_INT32_TERMS
    return gpu.sm == 90 and problem.a is not None and K > 0 and not overflows


def candidates(problem: Problem, M: int, N: int, K: int, gpu: Device, gluon: bool = True) -> list[Plan]:
    """Every plan that `choose` could give for such a problem. `gluon` says whether the Hopper kernel can be used."""
    if gluon and suits_hopper(problem, K, gpu):
        return hopper.candidates(problem, M, N, K, gpu.units)
    return portable.candidates(problem, M, N, K, gpu)


def choose(problem: Problem, M: int, N: int, K: int, gpu: Device, gluon: bool = True) -> Plan:
    if gluon and suits_hopper(problem, K, gpu):
        plans = hopper.candidates(problem, M, N, K, gpu.units)
        return min(plans, key=lambda plan: hopper.microseconds(plan, problem, M, N, K, gpu.units))
    return portable.choose(problem, M, N, K, gpu)
