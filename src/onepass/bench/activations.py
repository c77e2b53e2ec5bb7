"""Benchmarks of the activations."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import onepass
from onepass.bench import passes
from onepass.bench.case import Case, Race, label, liger

BF16, F32 = torch.bfloat16, torch.float32
_SIZES = [((4, 256, 8192), BF16), ((4, 256, 8192), F32), ((4096, 14336), BF16)]
_EAGER: dict[str, passes.Function] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": lambda x: F.gelu(x),
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "swiglu": lambda gate, up: F.silu(gate) * up,
}
_COMPOSED: dict[str, passes.Function] = {
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x * 0.7071067811865476)),
}


def race(name: str, mode: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Race:
    ours, eager, gated = getattr(onepass, name), _EAGER[name], name not in _COMPOSED
    inputs: list[Tensor] = [torch.randn(shape, dtype=dtype, device=device) for _ in range(1 + gated)]
    if mode == "codes":
        return passes.race_to_codes(ours, eager, inputs, len(inputs))
    if gated:
        theirs = liger(name, "GELUMul" if name == "geglu" else "SiLUMul", device)
        return passes.race(mode, ours, eager, eager, inputs, (3, 5), Liger=theirs)
    return passes.race(mode, ours, eager, eager, inputs, (2, 3), composed=_COMPOSED[name])


def cases(name: str, device: torch.device, quick: bool) -> Iterator[Case]:
    gpu = device.type == "cuda"
    for mode in ["forward", "backward"] if gpu else ["both"]:
        for shape, dtype in _SIZES[: 1 if quick else 2 + gpu]:
            yield Case(
                f"{name} {passes.MODES[mode]}", label(shape, dtype), partial(race, name, mode, shape, dtype, device)
            )
    if gpu and not quick and name in ("gelu_tanh", "swiglu"):
        yield Case(f"{name} to FP8", label(*_SIZES[2]), partial(race, name, "codes", *_SIZES[2], device))
