"""Benchmarks of the norms, the activations and the conversions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import onepass
from onepass.bench.case import (
    Case,
    Race,
    Timed,
    backward_of,
    bound,
    compiled,
    installed,
    label,
    one_rounding,
    relative_error,
)

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
_NORM_SHAPES = {
    "cuda": [(4096, 4096, F32), (4096, 4096, BF16), (16384, 768, BF16), (4608, 3072, BF16), (262144, 64, BF16),
             (16384, 8192, BF16)],
    "cpu": [(4096, 768, BF16), (4096, 768, F32), (65536, 64, F32)],
}  # fmt: skip


def _differentiable(
    mode: str, ours: Callable[..., Tensor], peers: dict[str, Callable[[], Any]], exact: Callable[..., Tensor],
    inputs: list[Tensor],
) -> Race:  # fmt: skip
    """A race of the "forward", the "backward" or "both"."""
    x, grad = inputs[0], torch.randn_like(inputs[0])

    def timed(function: Callable[..., Tensor] | None, inputs: list[Tensor] = inputs, grad: Tensor = grad) -> Any:
        if function is None:
            return None
        if mode == "forward":
            return lambda: [function(*inputs)]
        return (
            backward_of(function, inputs, grad) if mode == "backward" else lambda: backward_of(function, inputs, grad)()
        )

    def floor() -> Any:
        add = partial(torch.add, x, grad)
        return {"forward": x.clone, "backward": add, "both": lambda: (x.clone(), add())}[mode]

    def error() -> float:
        return relative_error(timed(ours)(), timed(exact, [tensor.double() for tensor in inputs], grad.double())())

    builders: dict[str, Any] = {name: partial(lambda build: timed(build()), build) for name, build in peers.items()}
    return Race(timed(ours), error, one_rounding(x.dtype), {"floor": floor, **builders})


def _layer_norm(mode: str, M: int, N: int, dtype: torch.dtype, device: torch.device) -> Race:
    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, (N,), weight, bias)

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return onepass.layer_norm(x, (N,), weight, bias)

    def liger() -> Any:
        module = installed("liger_kernel.ops.layer_norm", device)
        return module and (lambda *inputs: module.LigerLayerNormFunction.apply(*inputs, 1e-5))

    inputs = [torch.randn(shape, dtype=dtype, device=device) for shape in ((M, N), (N,), (N,))]
    peers = {"eager": lambda: eager, "compiled": lambda: compiled(eager), "Liger": liger}
    return _differentiable(mode, ours, peers, eager, inputs)


def layer_norm(device: torch.device, quick: bool) -> Iterator[Case]:
    shapes = _NORM_SHAPES[device.type]
    for mode in "forward", "backward":
        for M, N, dtype in [shapes[device.type == "cuda"]] if quick else shapes:
            yield Case(f"layer_norm {mode}", label((M, N), dtype), partial(_layer_norm, mode, M, N, dtype, device))


def host_time(device: torch.device, quick: bool) -> Iterator[Case]:
    for mode in ["forward"] if quick else ["forward", "both"]:
        work = "host time, layer_norm " + mode.replace("both", "forward + backward")
        yield Case(work, label((8, 768), BF16), partial(_layer_norm, mode, 8, 768, BF16, device), host=True)


def _gelu(mode: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Race:
    def eager(x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def composed(x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))

    def exact(x: Tensor) -> Tensor:
        return x * torch.sigmoid(2 * 0.7978845608028654 * (x + 0.044715 * x**3))

    peers = {"eager": lambda: eager, "compiled": lambda: compiled(eager), "composed": lambda: composed}
    return _differentiable(mode, onepass.gelu_tanh, peers, exact, [torch.randn(shape, dtype=dtype, device=device)])


def gelu_tanh(device: torch.device, quick: bool) -> Iterator[Case]:
    sizes = [((4, 256, 8192), BF16), ((4, 256, 8192), F32)] + [((16384, 8192), BF16)] * (device.type == "cuda")
    for mode in ["forward", "backward"] if device.type == "cuda" else ["both"]:
        for shape, dtype in sizes[:1] if quick else sizes:
            work = "gelu_tanh " + mode.replace("both", "forward + backward")
            yield Case(work, label(shape, dtype), partial(_gelu, mode, shape, dtype, device))


def _moving(source: Tensor, dtype: torch.dtype) -> Timed:
    """The floor of a conversion: a copy of as many bytes as it reads and writes."""
    traffic = source.numel() * (source.element_size() + dtype.itemsize)
    return torch.randn(traffic // 8, device=source.device).clone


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
        "floor": lambda: _moving(x, FP8),
        "eager": lambda: bound(eager, x, scale),
        "compiled": lambda: bound(compiled(eager), x, scale),
    }
    if given and (kitchen := installed("comfy_kitchen", device)):
        peers["comfy-kitchen"] = lambda: bound(kitchen.quantize_per_tensor_fp8, x, scale)
    return Race(lambda: onepass.quantize(x, FP8, per, scale), error, 0.03, peers)  # 3 bits leave 0.027 on normal values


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
        "floor": lambda: _moving(q.codes, BF16),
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
