"""What a benchmark is made of."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Timed = Callable[[], Any]
FP8_ERROR = 0.03  # 3 bits leave 0.027 on normal values
# Candidates that are no alternative to onepass: the floor, and our own kernels on related work.
YARDSTICKS = {
    "floor",
    "no epilogue",
    "no adapter",
    "FP8",
    "onepass compiled",
    "8-bit head",
    "forward",
    "even",
    "portable",
    "dense",
    "INT8",
    "INT4",
    "INT8 values",
}


@dataclass(frozen=True)
class Race:
    """One piece of work, ready to run. The peers, the "floor" among them, are built on demand, as that may fail.

    `error()` compares our result with float64, and must not exceed `tolerance`.
    """

    ours: Timed
    error: Callable[[], float]
    tolerance: float
    peers: dict[str, Callable[[], Timed | None]] = field(default_factory=dict)  # None: not installed
    least: float = 0  # µs that the arithmetic alone must take. The floor is no less.


@dataclass(frozen=True)
class Case:
    work: str
    shape: str
    build: Callable[[], Race]
    memory: bool = False  # on a GPU, also measure the peak
    host: bool = False  # time the caller's thread, not the device
    settled: bool = False  # on a CPU, for a peer with its own threads


def name_of(dtype: torch.dtype) -> str:
    names = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.int8: "INT8"}
    return names.get(dtype, "FP8")


def label(sizes: Sequence[int], dtype: torch.dtype) -> str:
    return f"{'x'.join(map(str, sizes))} {name_of(dtype)}"


def relative_error(got: Sequence[Tensor], true: Sequence[Tensor]) -> float:
    """The worst of ‖got - true‖ / ‖true‖ over some results; NaN if any is."""
    errors = [(a.double() - b).norm() / b.norm() for a, b in zip(got, true, strict=True)]
    return torch.stack(errors).max().item()


def one_rounding(dtype: torch.dtype) -> float:
    """The relative error that rounding once may leave, with room for float32 arithmetic before it."""
    return torch.finfo(dtype).eps / 2 + 1e-6


def row_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes and row scales, in plain PyTorch."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def installed(module: str, device: torch.device) -> ModuleType | None:
    """A peer library, if it is there. Those that we know of only have GPU kernels."""
    try:
        return importlib.import_module(module) if device.type == "cuda" else None
    except ModuleNotFoundError:
        return None


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def bound(function: Callable[..., Any] | None, *args: Any) -> Timed | None:
    return None if function is None else lambda: function(*args)


def copying(traffic: int, device: torch.device) -> Timed:
    """A floor: the copy that reads and writes `traffic` bytes in all."""
    return torch.randn(traffic // 8, device=device).clone


def liger(module: str, name: str, device: torch.device, *settings: Any) -> Callable[..., Any] | None:
    found = installed(f"liger_kernel.ops.{module}", device)
    if found is None:
        return None
    function = getattr(found, f"Liger{name}Function").apply
    return lambda *inputs: function(*inputs, *settings)
