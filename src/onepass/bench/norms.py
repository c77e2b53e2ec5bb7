"""Benchmarks of the norms."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import onepass
from onepass.bench import passes
from onepass.bench.case import Case, Race, label, liger

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
Shape = tuple[int, int, torch.dtype]

_SHAPES: list[Shape] = [
    (4096, 4096, BF16),
    (16384, 1152, BF16),
    (4608, 3072, BF16),
    (4096, 4096, F32),
    (16384, 768, BF16),
    (262144, 64, BF16),
    (16384, 8192, BF16),
    (4096, 5120, BF16),
    (512, 65536, BF16),
]
_AWKWARD_SHAPES: list[Shape] = [(1, 4096, BF16), (4096, 4097, BF16), (2048, 8200, BF16), (4, 1 << 20, BF16)]
_CPU_SHAPES: list[Shape] = [
    (M, N, dtype)
    for M, N in ((4096, 768), (65536, 64), (1024, 4096), (64, 1024), (1024, 64))
    for dtype in (BF16, F16, F32)
]
_EPS, _SAMPLES = 1e-5, 4


def _rounded_sum(x: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    """In float64: the sum as `dtype` holds it, with the gradient of the sum."""
    total = x + residual
    return total + (total.to(dtype) - total).detach()


def race(name: str, mode: str, M: int, N: int, dtype: torch.dtype, device: torch.device) -> Race:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    if name == "ada_layer_norm":

        def modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
            return F.layer_norm(x, (N,), eps=1e-6) * (1 + scale) + shift

        inputs = [random(_SAMPLES, M // _SAMPLES, N), random(_SAMPLES, 1, N), random(_SAMPLES, 1, N)]
        return passes.race(mode, onepass.ada_layer_norm, modulated, modulated, inputs, (2, 3))

    plain, function = getattr(F, name.removeprefix("add_")), getattr(onepass, name)
    parameters = [random(N) for _ in range(1 if "rms" in name else 2)]

    def eager(x: Tensor, *parameters: Tensor) -> Tensor:
        return plain(x, (N,), *parameters, _EPS)

    if name.startswith("add_"):

        def added(total: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
            return eager(total, *parameters), total

        return passes.race(
            mode,
            lambda x, residual, *rest: function(x, residual, (N,), *rest, _EPS),
            lambda x, residual, *rest: added(x + residual, *rest),
            lambda x, residual, *rest: added(_rounded_sum(x, residual, dtype), *rest),
            [random(M, N), random(M, N), *parameters],
            (4, 4),
            Liger=liger("fused_add_rms_norm", "FusedAddRMSNorm", device, _EPS) if "rms" in name else None,
        )

    def ours(x: Tensor, *parameters: Tensor, **options: Any) -> Any:
        return function(x, (N,), *parameters, _EPS, **options)

    if mode == "codes":
        return passes.race_to_codes(ours, eager, [random(M, N), *parameters], 1)
    theirs = liger(name, "RMSNorm" if "rms" in name else "LayerNorm", device, _EPS) if N <= 65536 else None
    return passes.race(mode, ours, eager, eager, [random(M, N), *parameters], (2, 3), Liger=theirs)


def cases(name: str, device: torch.device, quick: bool) -> Iterator[Case]:
    plain, gpu = name in ("layer_norm", "rms_norm"), device.type == "cuda"
    shapes = (_SHAPES if plain else _SHAPES[:3]) if gpu else _CPU_SHAPES[: None if name == "layer_norm" else 1]
    shapes = shapes[:1] if quick else shapes + _AWKWARD_SHAPES * (gpu and name == "layer_norm")
    for mode in ["forward", "backward"] if gpu else ["both"]:
        for M, N, dtype in shapes:
            yield Case(
                f"{name} {passes.MODES[mode]}", label((M, N), dtype), partial(race, name, mode, M, N, dtype, device)
            )
    for M, N, dtype in shapes[: 2 * (plain and gpu and not quick)]:
        yield Case(f"{name} to FP8", label((M, N), dtype), partial(race, name, "codes", M, N, dtype, device))
