"""The planner: a pure function from the problem, its sizes and the device's facts to a kernel and its tile.

N is always the width of the result. Nothing is timed at run time.
"""

from functools import lru_cache

from onepass.gemm.plan import few_rows, hopper, hopper_time, portable
from onepass.gemm.plan.tiles import WARPGROUP_ROWS, Plan
from onepass.gemm.problem import Problem
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv

_FEW_ROWS = 4 * WARPGROUP_ROWS


class Planner:
    """For one weight and any number of rows. A server meets a new M with every request, so this works ahead.

    `gluon` says whether the kernels that are written in Gluon can be used.
    """

    def __init__(self, problem: Problem, N: int, K: int, gpu: Device, gluon: bool = True) -> None:
        self._problem, self._N, self._K, self._gpu = problem, N, K, gpu
        self._on_hopper = hopper.serves(problem, K, gpu, gluon)
        self._has_few_rows = few_rows.serves(problem, N, K, gpu, gluon)
        self._models: dict[int, list[hopper_time.Model]] = {}
        self._remembered = lru_cache(maxsize=1024)(self._best)

    def _hopper_models(self, M: int) -> list[hopper_time.Model]:
        if not self._on_hopper:
            return []
        if (few := hopper.few_rows(M)) not in self._models:
            plans = hopper.plans(self._problem, few, self._N, self._K)
            self._models[few] = [hopper_time.Model(p, self._problem, self._N, self._K, self._gpu.units) for p in plans]
        return self._models[few]

    def candidates(self, M: int) -> list[Plan]:
        """Every plan that `choose` could give for such a problem."""
        plans = [model.plan for model in self._hopper_models(M) if M <= model.most_rows]
        few = [self._best(M)] if self._has_few_rows and M <= few_rows.MOST_ROWS else []
        return few + (plans or portable.candidates(self._problem, M, self._N, self._K, self._gpu))

    def choose(self, M: int) -> Plan:
        if M <= _FEW_ROWS or not self._on_hopper:
            return self._best(M)
        return self._remembered(cdiv(M, WARPGROUP_ROWS) * WARPGROUP_ROWS)  # which has as many tiles of every kind

    def _best(self, M: int) -> Plan:
        if self._has_few_rows and M <= few_rows.MOST_ROWS:
            return few_rows.choose(self._problem, M, self._N, self._K, self._gpu)
        best, least = None, float("inf")
        for model in self._hopper_models(M):
            if M <= model.most_rows and (time := model.microseconds(M, least)) < least:
                best, least = model.plan, time
        return best or portable.choose(self._problem, M, self._N, self._K, self._gpu)
