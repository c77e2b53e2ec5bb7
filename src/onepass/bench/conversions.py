"""Benchmarks of the conversions to and from 8 bits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import onepass
from onepass.bench.case import (
    FP8_ERROR,
    Case,
    Race,
    bound,
    compiled,
    copying,
    installed,
    label,
    one_rounding,
    relative_error,
)

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def _quantize(rows: int, per: Any, given: bool, device: torch.device) -> Race:
    x = torch.randn(rows, 4096, dtype=BF16, device=device)
    scale = x.abs().amax().float() / 448 if given else None

    def eager(x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        groups = x.view(-1, {"tensor": x.numel(), "row": 4096, (1, 128): 128}[per])
        scale = groups.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / 448 if scale is None else scale
        return (groups.float() / scale).clamp(-448, 448).to(FP8), scale

    def error() -> float:
        return relative_error([onepass.dequantize(onepass.quantize(x, FP8, per, scale), F32)], [x.double()])

    peers: dict[str, Any] = {
        "floor": lambda: copying(3 * x.numel(), device),
        "eager": lambda: bound(eager, x, scale),
        "compiled": lambda: bound(compiled(eager), x, scale),
    }
    if given and (kitchen := installed("comfy_kitchen", device)):
        peers["comfy-kitchen"] = lambda: bound(kitchen.quantize_per_tensor_fp8, x, scale)
    return Race(lambda: onepass.quantize(x, FP8, per, scale), error, FP8_ERROR, peers)


def quantize(device: torch.device, quick: bool) -> Iterator[Case]:
    for rows in _conversion_rows(device, quick):
        yield Case("quantize, given scale", label((rows, 4096), BF16), partial(_quantize, rows, "tensor", True, device))
    for per in [] if quick else ["tensor", "row", (1, 128)]:
        yield Case(f"quantize, per {per}", label((4096, 4096), BF16), partial(_quantize, 4096, per, False, device))


def _dequantize(rows: int, device: torch.device) -> Race:
    q = onepass.quantize(torch.randn(rows, 4096, dtype=BF16, device=device), FP8, "tensor")

    def eager(codes: Tensor, scale: Tensor) -> Tensor:
        return (codes.float() * scale).to(BF16)

    def error() -> float:
        return relative_error([onepass.dequantize(q)], [q.codes.double() * q.scale.double()])

    peers: dict[str, Any] = {
        "floor": lambda: copying(3 * q.codes.numel(), device),
        "eager": lambda: bound(eager, q.codes, q.scale),
        "compiled": lambda: bound(compiled(eager), q.codes, q.scale),
    }
    if kitchen := installed("comfy_kitchen", device):
        peers["comfy-kitchen"] = lambda: bound(kitchen.dequantize_per_tensor_fp8, q.codes, q.scale)
    return Race(lambda: onepass.dequantize(q), error, one_rounding(BF16), peers)


def dequantize(device: torch.device, quick: bool) -> Iterator[Case]:
    for rows in _conversion_rows(device, quick):
        yield Case("dequantize", label((rows, 4096), FP8), partial(_dequantize, rows, device))


def _conversion_rows(device: torch.device, quick: bool) -> list[int]:
    if device.type == "cuda":
        return [4096] if quick else [1024, 4096, 16384]
    return [1024] if quick else [4096]
