"""Races of a differentiable function: its forward, its backward, or both."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import onepass
from onepass.bench.case import FP8_ERROR, Race, Timed, compiled, copying, one_rounding, relative_error, row_codes

MODES = {"forward": "forward", "backward": "backward", "both": "forward + backward"}
Function = Callable[..., Any]


def _results(function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    results = function(*inputs)
    return results if isinstance(results, tuple) else (results,)


def _timed(mode: str, function: Function, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Timed:
    if mode == "forward":
        return partial(_results, function, inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    if mode == "both":
        return lambda: torch.autograd.grad(_results(function, leaves), leaves, grads)
    results = _results(function, leaves)
    return lambda: torch.autograd.grad(results, leaves, grads, retain_graph=True)


def _adding(traffic: int, device: torch.device) -> Timed:
    return partial(torch.add, *(torch.randn(traffic // 12, device=device) for _ in range(2)))


def race(
    mode: str,
    ours: Function,
    eager: Function,
    exact: Function,
    inputs: Sequence[Tensor],
    passes: tuple[int, int],
    **others: Function | None,
) -> Race:
    """`passes` is how many tensors of the first input's size the forward and the backward must read or write."""
    x = inputs[0]
    grads = [torch.randn_like(result) for result in _results(ours, inputs)]

    def floor() -> Timed:
        forward, backward = copying(passes[0] * x.nbytes, x.device), _adding(passes[1] * x.nbytes, x.device)
        return {"forward": forward, "backward": backward, "both": lambda: (forward(), backward())}[mode]

    def error() -> float:
        wide = [[tensor.double() for tensor in tensors] for tensors in (inputs, grads)]
        return relative_error(_timed(mode, ours, inputs, grads)(), _timed(mode, exact, *wide)())

    def peer(function: Function | None) -> Timed | None:  # on copies, since Liger's backward writes into them
        copies = ([tensor.clone() for tensor in tensors] for tensors in (inputs, grads))
        return None if function is None else _timed(mode, function, *copies)

    peers: dict[str, Any] = {name: partial(peer, f) for name, f in {"eager": eager, **others}.items()}
    peers = {"floor": floor, "eager": peers.pop("eager"), "compiled": lambda: peer(compiled(eager)), **peers}
    return Race(_timed(mode, ours, inputs, grads), error, one_rounding(x.dtype), peers)


def race_to_codes(ours: Function, eager: Function, inputs: Sequence[Tensor], read: int) -> Race:
    """A forward that gives FP8 codes with row scales, having `read` tensors of the first input's size."""
    x, fp8 = inputs[0], torch.float8_e4m3fn

    def composed(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        return row_codes(eager(*inputs))

    def error() -> float:
        got = onepass.dequantize(ours(*inputs, quantize_to=fp8), torch.float32)
        return relative_error([got], [eager(*(tensor.double() for tensor in inputs))])

    peers: dict[str, Any] = {
        "floor": lambda: copying(read * x.nbytes + x.numel(), x.device),
        "eager": lambda: partial(composed, *inputs),
        "compiled": lambda: partial(compiled(composed), *inputs),
    }
    return Race(partial(ours, *inputs, quantize_to=fp8), error, FP8_ERROR, peers)
