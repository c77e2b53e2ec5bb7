"""Binding the Hopper kernel to a plan, and giving it TMA descriptors."""

import threading
from typing import Any

import torch
from torch import Tensor
from triton.backends.nvidia import driver
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from onepass.gemm.gpu.hopper.kernel import gemm_hopper
from onepass.gemm.plan.hopper import schedule
from onepass.gemm.plan.tiles import Plan
from onepass.gemm.problem import Problem
from onepass.runtime import device
from onepass.runtime.gpu.launch import Launch

# For each thread at entry, by consumers: an equal share with the producer's warpgroup; with one, for two programs.
_REGISTERS = {1: 128, 2: 168, 3: 128}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.devices: set[int] = set()


_thread = _Thread()

# Encoding a descriptor takes nearly as long as a launch, and depends on nothing of a tensor but its address.
_encoded: dict[tuple[Any, ...], list[Any]] = {}
_MOST_ENCODED = 8192


class HopperLaunch(Launch):
    """Called as the portable kernels' launches are. For a low-rank term, `strides` end with its rank."""

    def __init__(
        self, index: int, plan: Plan, problem: Problem, sizes: tuple[int, ...], strides: tuple[int, ...], align: int
    ) -> None:
        (M, N, K, *_), tile, units = sizes, plan.tile, device.facts(index).units
        work = schedule(tile, plan.splits, M, N, K, problem.halves, units)
        super().__init__(
            gemm_hopper, index, (min(units * tile.resident, work.items),), plan.reason, *sizes, *work,
            P=problem, ALIGN=align, T=tile, num_warps=4, maxnreg=_REGISTERS[tile.consumers],
        )  # fmt: skip
        self._swap, self._staged = tile.swap, tile.staged
        a, w = ([M, K], [strides[0], 1]), ([N * problem.halves, K], [strides[1], 1])
        x, y = (w, a) if tile.swap else (a, w)
        self._geometry = (
            (*x, [64, tile.terms]),
            (*y, [tile.width, tile.terms]),
            ([M, N], [N, 1], [tile.piece, 64] if tile.swap else [64, tile.piece]),
            *(
                ([rows, rank], [rank, 1], [block, 64])
                for rank in strides[2:]
                for rows, block in ((M, 64), (N, tile.width))
            ),
        )
        self._fields: dict[int, dict[str, Any]] = {}

    def __call__(self, *tensors: Any, factors: tuple[Any, Any] = (None, None)) -> Any:
        a, w, *rest = tensors
        operands = (w, a) if self._swap else (a, w)
        return super().__call__(*operands, rest[-2] if self._staged else None, *factors, *rest)

    def _describe(self, position: int, tensor: Tensor) -> Any:
        """A descriptor. After the first, its checks are skipped: they cost more than the launch."""
        if self.index not in _thread.devices:  # the driver needs a current context, which a thread's first kernel binds
            tensor.new_zeros(1, dtype=torch.int32)
            _thread.devices.add(self.index)
        if position in self._fields:
            made = object.__new__(TensorDescriptor)
            made.__dict__.update(self._fields[position], base=tensor)
            return made
        shape, strides, block = self._geometry[position]
        layout = gl.NVMMASharedLayout.get_default_for(block, getattr(gl, f"int{8 * tensor.element_size()}"))
        made = TensorDescriptor(tensor, shape, strides, block, layout)
        self._fields[position] = {**vars(made), "base": None}
        return made

    def _encode(self, position: int, address: int, tensor: Tensor, compiled: Any) -> list[Any]:
        if (parts := _encoded.get(key := (compiled, self, position, address))) is None:
            if len(_encoded) >= _MOST_ENCODED:
                _encoded.clear()
            facts = compiled.metadata.tensordesc_meta[position]
            parts = _encoded[key] = driver.make_tensordesc_arg(self._describe(position, tensor), facts)
        return parts

    def _described(self, tensors: Any) -> list[Any]:
        return [None if tensor is None else self._describe(i, tensor) for i, tensor in enumerate(tensors[:5])]

    def arguments(self, addresses: list[Any], tensors: tuple[Tensor | None, ...]) -> list[Any]:
        return self._described(tensors) + addresses[5:]

    def spelt(self, tensors: tuple[Tensor | None, ...], compiled: Any, bare: bool) -> tuple[list[str], dict[str, Any]]:
        which = [*((1, 0) if self._swap else (0, 1)), *[len(tensors) - 2] * self._staged]
        form = "*encode({0}, a{1}, t{1}, compiled)" if bare else "describe({0}, t{1})"
        described = [form.format(*pair) for pair in enumerate(which)] + ["None"] * (5 - len(which))
        visible = {"describe": self._describe, "encode": self._encode, "compiled": compiled}
        return described + super().spelt(tensors, compiled, bare)[0][2:], visible

    def operands(self, tensors: tuple[Tensor | None, ...]) -> list[Any]:
        plain = super().operands(tensors)
        return self._described((*tensors[:2], *plain[2:5])) + plain[5:]
