"""The activations that experts fuse, and recognising one of them by its values."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.gemm.problem import Activation, Clamp

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
NAMED = {name: Activation(function, True) for name, function in GATED.items()}
NAMED |= {name: Activation(name, False) for name in _FUNCTIONS}
_FAR = 2.0**20  # beyond any limit


def from_fields(function: str, gated: bool, clamp: Sequence[float] | None) -> Activation:
    return Activation(function, gated, None if clamp is None else Clamp(*clamp))


def activate(z: Tensor, activation: Activation) -> Tensor:
    """In plain PyTorch, and in at least float32."""
    function, clamp = _FUNCTIONS[activation.function], activation.clamp
    z = z if z.dtype == torch.float64 else z.float()
    if not activation.gated:
        return function(z)
    gate, up = z.chunk(2, -1)
    if clamp is None:
        return function(gate) * up
    gate, up = gate.clamp(max=clamp.gate) * clamp.alpha, up.clamp(-clamp.up, clamp.up)
    return function(gate) * ((up + clamp.shift) / clamp.alpha)


def _rounded(value: float) -> float:
    return math.inf if value > _FAR / 2 else float(f"{value:.6g}")


def _clamps(at: Callable[[float, float], float]) -> Iterator[Clamp]:
    """The only clamp with which a gated function could have these values: with SiLU's slope fitted, and without."""
    slope = (at(1, 0.25) - at(1, -0.25)) * 2
    if not 0.5 < slope < 1:
        return
    shift, up = at(1, 0) / slope, (at(1, _FAR) - at(1, -_FAR)) / (2 * slope)
    top = at(_FAR, 0.25)
    for alpha in 1.0, round(math.log(slope / (1 - slope)), 4):
        # Far out the function is flat at its value for the limit, g * sigmoid(alpha * g), which this inverts.
        gate = flat = top / ((0.25 + shift) or 1)
        for _ in range(50):
            gate = flat * (1 + math.exp(-alpha * abs(gate)))
        for limit in gate, flat:
            yield Clamp(_rounded(limit), _rounded(up), alpha, round(shift, 4))


def recognised(function: Callable[[Tensor], Tensor], width: int, gated: bool) -> Activation | None:
    """The fused activation with the values of `function`, which makes rows of `width`, from twice that if `gated`."""

    def at(gate: float, up: float) -> float:
        pair = torch.tensor([[gate, up]], dtype=torch.float64, device="cpu")
        return function(pair.repeat_interleave(width, 1))[0, 0].item()

    generator = torch.Generator().manual_seed(0)
    shape = max(16, 4096 // width), width * (2 if gated else 1)
    z = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    z *= 4.0 ** torch.randint(-1, 7, shape, generator=generator, device="cpu")
    with torch.no_grad():
        values = function(z.clone())
        if not isinstance(values, Tensor) or values.shape != (len(z), width):
            got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"activation must make {(len(z), width)} of {tuple(z.shape)}, got {got}")
        factor = z[:, width:].abs() + 1 if gated else 1
        for clamp in [None, *_clamps(at)] if gated else [None]:
            for name in _FUNCTIONS:
                ours = activate(z, candidate := Activation(name, gated, clamp))
                if ((values - ours).abs() <= 2e-5 * ours.abs() + 2e-6 * factor).all():
                    return candidate
    return None
