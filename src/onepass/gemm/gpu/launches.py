"""From a plan to its launches."""

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.gemm.gpu import gluon
from onepass.gemm.gpu.epilogue import FIXED, gemm_finish
from onepass.gemm.gpu.portable import gemm_matvec, gemm_portable
from onepass.gemm.plan import Planner, hopper
from onepass.gemm.plan.grouped import GroupedPlanner, most_row_tiles
from onepass.gemm.plan.tiles import WARPGROUP_ROWS, AnyTile, FewRowsTile, HopperTile, Plan, Tile
from onepass.gemm.problem import Problem
from onepass.quant.constants import BLOCK
from onepass.quant.plan import native_encode
from onepass.runtime import device
from onepass.runtime.gpu.arguments import Descriptor, Extent, Signature
from onepass.runtime.gpu.launch import Kernel, Launch, Like
from onepass.runtime.layout import cdiv

_FINISH_ROWS = 4
# For each thread at entry, by consumers: an equal share with the producer's warpgroup; with one, for two programs.
_REGISTERS = {1: 128, 2: 168, 3: 128}
_TENSORS = ("a", "a_scale", "w", "w_scale", "bias", "gate", "residual", "out", "out_scale")  # as the operator has them
_PACKING = ("group_scale", "zero_point")


class Geometry(NamedTuple):
    """The sizes of a GEMM, but for M. N is the width of the result."""

    N: int
    K: int
    a_stride: int
    w_stride: int
    gate_stride: int
    residual_stride: int
    aligned: bool  # the epilogue's operands start on 16-byte boundaries, and their strides are even
    rank: int = 0  # of a low-rank term
    groups: int = 0  # of a grouped GEMM


class Launches(NamedTuple):
    """Called with `_TENSORS`, and then any of `_PACKING`, a low-rank term's factors, and a list of row tiles."""

    rows: int  # in a tile
    gemm: Launch
    finish: Launch | None  # with one, both launches take the workspace last
    workspace: tuple[int, ...]
    acc_type: torch.dtype

    def __call__(self, *tensors: Any) -> None:
        self._chained(self.gemm, self.finish)(*tensors)

    def bind(self, *like: Like, misaligned: Callable[..., object]) -> Callable[..., object]:
        if self.finish is None:
            return self.gemm.bind(*like, misaligned=misaligned)
        return self._chained(self.gemm.bind(*like, self.acc_type), self.finish.bind(*like, self.acc_type), misaligned)

    def load(self, *like: Like) -> None:
        self.gemm.load(*like, *[self.acc_type] * (self.finish is not None))

    def _chained(
        self, gemm: Any, finish: Any, misaligned: Callable[..., object] | None = None
    ) -> Callable[..., object]:
        if finish is None:
            return gemm
        shape, acc_type = self.workspace, self.acc_type

        def run(a: Tensor, *rest: Tensor | None) -> object:
            addresses = a.data_ptr()
            for tensor in rest if misaligned else ():
                addresses |= 0 if tensor is None else tensor.data_ptr()
            if misaligned and addresses & 15:
                return misaligned(a, *rest)
            partials = a.new_empty(shape, dtype=acc_type)
            gemm(a, *rest, partials)
            return finish(a, *rest, partials)

        return run


class Family:
    """The GEMMs of one problem and geometry on one device, for any M."""

    def __init__(self, index: int, problem: Problem, geometry: Geometry, on_hopper: bool) -> None:
        self._index, self._gpu, self._problem, self._geometry = index, device.facts(index), problem, geometry
        N, K = geometry.N, geometry.K
        self.planner: Planner | GroupedPlanner = (
            GroupedPlanner(problem, N, K, geometry.groups, self._gpu, on_hopper)
            if geometry.groups
            else Planner(problem, N, K, self._gpu, on_hopper)
        )
        self._constants = {"PROBLEM": problem, "ALIGN": math.gcd(N, BLOCK) if geometry.aligned else 1}
        sizes = {"N": N, "K": K, "gate_stride": geometry.gate_stride, "residual_stride": geometry.residual_stride}
        self._fixed = tuple(sizes.get(name, name) for name in FIXED)  # a size, or the name of a tensor
        self._tensors = _TENSORS + _PACKING * bool(problem.w_group)
        self._packing = (*_PACKING, cdiv(K, problem.w_group)) if problem.w_group else None
        self._kernels: dict[AnyTile, Kernel] = {}
        self._finishing: Kernel | None = None
        self.loaded: set[AnyTile] = set()  # tiles of Gluon kernels that are known to build

    def built(self, plan: Plan) -> bool:
        """Only a Gluon kernel can fail to build."""
        return plan.tile in self.loaded or isinstance(plan.tile, Tile)

    def launches(self, plan: Plan, M: int, gate_repeat: int) -> Launches:
        tile, problem, N = plan.tile, self._problem, self._geometry.N
        if (kernel := self._kernels.get(tile)) is None:
            kernel = self._kernels[tile] = self._hopper(tile) if isinstance(tile, HopperTile) else self._portable(tile)
        covered = most_row_tiles(M, self._geometry.groups, tile.rows) * tile.rows if tile.grouped else M
        if isinstance(tile, HopperTile):
            counts = hopper.counts(tile, plan.splits, covered, N, self._geometry.K, problem.halves, self._gpu.units)
            grid, extents = (min(self._gpu.units * tile.resident, counts.items),), self._extents(tile, M)
            gemm = Launch(kernel, self._index, grid, plan.reason, M, gate_repeat, *counts, extents=extents)
        else:
            grid = (cdiv(covered, tile.rows) * cdiv(N * problem.halves if tile.partial else N, tile.cols),)
            reason = plan.reason + (f"; {gluon.failure}" if gluon.failure else "")
            gemm = Launch(kernel, self._index, grid, reason, M, gate_repeat)
        if not tile.partial:
            return Launches(tile.rows, gemm, None, (), torch.float32)
        grid = (cdiv(N, BLOCK) * cdiv(M, _FINISH_ROWS),)
        finish = Launch(self._finisher(), self._index, grid, plan.reason, M, gate_repeat, plan.splits)
        integer = torch.int64 if isinstance(tile, Tile) and tile.wide else torch.int32
        acc_type = integer if problem.integer and not problem.blocked else torch.float32
        return Launches(tile.rows, gemm, finish, (plan.splits, M, N * problem.halves), acc_type)

    def _portable(self, tile: Tile | FewRowsTile) -> Kernel:
        geometry, partials = self._geometry, "partials" if tile.partial else None
        arguments = (
            "a",
            "w",
            partials,
            "row_tiles" if tile.grouped else None,
            self._packing,
            geometry.a_stride,
            geometry.w_stride,
            self._fixed,
        )
        if isinstance(tile, FewRowsTile):
            function = importlib.import_module("onepass.gemm.gpu.few_rows.kernel").gemm_few_rows
        else:
            function = gemm_matvec if tile.matvec else gemm_portable
        return Kernel(
            function,
            self._index,
            Signature(self._tensors + ("partials",) * tile.partial + ("row_tiles",) * tile.grouped, arguments),
            **self._constants,
            NATIVE=native_encode(self._gpu),
            TILE=tile,
            EVEN_K=geometry.K % tile.block_k == 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **({"maxnreg": 255} if isinstance(tile, FewRowsTile) else {}),  # its tiles were tuned with all of them
        )

    def _hopper(self, tile: HopperTile) -> Kernel:
        x, y = ("w", "a") if tile.swap else ("a", "w")
        subtile = (tile.subtile, tile.consumer_rows) if tile.swap else (WARPGROUP_ROWS, tile.subtile)
        low_rank = self._problem.low_rank
        arguments = (
            Descriptor(x, (tile.consumer_rows, tile.block_k * tile.x_bits // 8)),
            Descriptor(y, (tile.y_size, tile.block_k)),
            Descriptor("out", subtile) if tile.tma_store else None,
            Descriptor("low", (WARPGROUP_ROWS, hopper.MAX_FUSED_RANK)) if low_rank else None,
            Descriptor("up", (tile.y_size, hopper.MAX_FUSED_RANK)) if low_rank else None,
            "partials" if tile.partial else None,
            "row_tiles" if tile.grouped else None,
            self._packing,
            self._fixed,
        )
        further = ("low", "up") * low_rank + ("partials",) * tile.partial + ("row_tiles",) * tile.grouped
        signature = Signature(self._tensors + further, arguments)
        function = importlib.import_module("onepass.gemm.gpu.hopper.kernel").gemm_hopper
        options = {"num_warps": 4, "maxnreg": _REGISTERS[tile.consumers]}
        return Kernel(function, self._index, signature, **self._constants, TILE=tile, **options)

    def _extents(self, tile: HopperTile, M: int) -> list[Extent]:
        """Of the descriptors, in their order."""
        geometry, N, rank = self._geometry, self._geometry.N, self._geometry.rank
        w_rows = max(geometry.groups, 1) * N * self._problem.halves
        a, w = (
            Extent(M, geometry.K, geometry.a_stride),
            Extent(w_rows, self._problem.w.row_bytes(geometry.K), geometry.w_stride),
        )
        extents = [w, a] if tile.swap else [a, w]
        if tile.tma_store:
            extents.append(Extent(M, N, N))
        return [*extents, Extent(M, rank, rank), Extent(N, rank, rank)] if rank else extents

    def _finisher(self) -> Kernel:
        if self._finishing is None:
            signature = Signature((*self._tensors, "partials"), ("partials", self._fixed))
            constants = {**self._constants, "NATIVE": native_encode(self._gpu), "ROWS": _FINISH_ROWS}
            self._finishing = Kernel(gemm_finish, self._index, signature, **constants)
        return self._finishing
