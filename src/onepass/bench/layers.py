"""Benchmarks of the 8-bit layers, from bf16 input to bf16 output."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import onepass
from onepass.bench import cpu_layers
from onepass.bench.case import (
    FP8_ERROR,
    Case,
    Race,
    Timed,
    bound,
    compiled,
    installed,
    label,
    relative_error,
    row_codes,
)
from onepass.nn import QuantLinear, QuantMLP
from onepass.nn.linear import Adapter

FP8, INT8, BF16 = torch.float8_e4m3fn, torch.int8, torch.bfloat16
_CHECKED_ROWS = 64


def _frozen(module: nn.Module, device: torch.device) -> Any:
    return module.to(device, BF16).requires_grad_(False)


def _mlp(M: int, D: int, dtype: torch.dtype, device: torch.device) -> Race:
    with device:
        plain = _frozen(
            nn.Sequential(nn.LayerNorm(D), nn.Linear(D, 4 * D), nn.GELU("tanh"), nn.Linear(4 * D, D)), device
        )
    (norm, up, _, down), x = plain, torch.randn(M, D, device=device, dtype=BF16) / 4
    ours, weights = partial(QuantMLP(norm, up, down, dtype), x), [row_codes(layer.weight) for layer in (up, down)]

    def pytorch(x: Tensor, fast: bool) -> Tensor:
        def linear(x: Tensor, weight: tuple[Tensor, Tensor], bias: Tensor) -> Tensor:
            codes, scale = row_codes(x)
            return torch._scaled_mm(codes, weight[0].T, scale, weight[1].T, bias, out_dtype=BF16, use_fast_accum=fast)

        return x + linear(F.gelu(linear(norm(x), weights[0], up.bias), approximate="tanh"), weights[1], down.bias)

    def error() -> float:
        rows = x[:_CHECKED_ROWS].double()
        return relative_error([ours()[:_CHECKED_ROWS]], [rows + deepcopy(plain).double()(rows)])

    peers: dict[str, Any] = {"bf16": lambda: lambda: x + plain(x)}
    if dtype == INT8:
        peers["FP8"] = lambda: partial(QuantMLP(norm, up, down, FP8), x)
    elif device.type == "cuda":
        peers["compiled FP8"] = lambda: partial(compiled(pytorch), x, False)
        peers["the same, fast"] = lambda: partial(compiled(pytorch), x, True)
    return Race(ours, error, 2 * FP8_ERROR, peers)


def mlp(device: torch.device, quick: bool) -> Iterator[Case]:
    shapes = [(4608, 3072), (16384, 768), (8192, 1280)] if device.type == "cuda" else [(256, 768)]
    for dtype in FP8, INT8:
        for shape in shapes[: 1 if quick else None]:
            yield Case("QuantMLP", label(shape, dtype), partial(_mlp, *shape, dtype, device))


def linear_race(M: int, N: int, K: int, dtype: torch.dtype, rank: int, device: torch.device) -> Race:
    plain, x = _frozen(nn.Linear(K, N, device=device), device), torch.randn(M, K, device=device, dtype=BF16)
    layer, weight = QuantLinear(plain, dtype), plain.weight.double()
    peers: dict[str, Any] = {"bf16": lambda: partial(plain, x)}

    def theirs(rotated: bool) -> Timed | None:
        q, function = (
            onepass.quantize(plain.weight, INT8),
            getattr(installed("comfy_kitchen", device), "int8_linear", None),
        )
        return bound(function and partial(function, convrot=rotated), x, q.codes, q.scale, plain.bias, BF16)

    if rank:
        peers["no adapter"] = lambda: partial(QuantLinear(plain, dtype), x)
        adapter = layer.adapters["a"] = _frozen(Adapter(torch.randn(rank, K) / K, torch.randn(N, rank) / rank), device)
        weight += adapter.up.double() @ adapter.down.double()
    elif dtype == INT8:
        peers |= {"comfy-kitchen": partial(theirs, False), "the same, rotated": partial(theirs, True)}
    true = F.linear(x[:_CHECKED_ROWS].double(), weight, plain.bias.double())
    return Race(partial(layer, x), lambda: relative_error([layer(x)[:_CHECKED_ROWS]], [true]), 1.5 * FP8_ERROR, peers)


def linear(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type == "cpu":
        yield from cpu_layers.cases(quick)
        return
    large = [(4608, 3072, 3072), (4096, 4096, 4096), (4608, 12288, 3072), (4608, 3072, 12288), (8192, 8192, 8192)]
    shapes = large[: 1 if quick else None]
    for shape in shapes:
        yield Case("QuantLinear", label(shape, INT8), partial(linear_race, *shape, INT8, 0, device))
    for dtype in FP8, INT8:
        yield Case(
            "QuantLinear, rank-32 LoRA", label(shapes[0], dtype), partial(linear_race, *shapes[0], dtype, 32, device)
        )
