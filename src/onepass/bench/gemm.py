"""Benchmarks of the GEMM."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import onepass
from onepass import Quantized
from onepass.bench.case import (
    Case,
    Race,
    Timed,
    bound,
    compiled,
    copying,
    installed,
    label,
    one_rounding,
    relative_error,
)
from onepass.gemm.plan import Planner
from onepass.gemm.problem import describe
from onepass.runtime import device as devices

BF16, FP8, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8
Shape = tuple[int, int, int]

SHAPES: list[Shape] = [
    (2048, 128, 2048),
    (256, 4096, 4096),
    (512, 512, 512),
    (4096, 2048, 8192),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4608, 12288, 3072),
    (4608, 3072, 12288),
    (16384, 3072, 768),
    (16, 4096, 4096),
    (1, 14336, 4096),
]
_CPU_SHAPES: list[Shape] = [(512, 1024, 1024), (1, 4096, 4096)]
_HOPPER_TERMS = 4096  # 8-bit multiply-adds in a cycle of one multiprocessor
_COLD_BYTES = 200 << 20  # four times the H100's L2 cache


def _random(rows: int, K: int, device: torch.device) -> Tensor:
    return torch.randn(rows, K, dtype=BF16, device=device) / K**0.25


def _error(result: Any, a: Quantized | Tensor, w: Quantized, after: Callable[[Tensor], Tensor] = lambda z: z) -> float:
    """On up to 256 rows, spread over the result."""
    step = max(1, a.shape[0] // 256)
    x = a.double() if isinstance(a, Tensor) else onepass.dequantize(a, torch.float64)
    got = onepass.dequantize(result, torch.float32) if isinstance(result, Quantized) else result
    return relative_error([got[::step]], [after(x[::step] @ onepass.dequantize(w, torch.float64).T)])


def _at_peak(shape: Shape, device: torch.device) -> float:
    """µs for an 8-bit GEMM at the GPU's highest clock, or 0 where the rate of its tensor cores is not known."""
    if device.type != "cuda" or devices.facts(device.index or 0).sm != 90:
        return 0
    gpu = torch.cuda.get_device_properties(device)
    return math.prod(shape) / (_HOPPER_TERMS * gpu.multi_processor_count * gpu.clock_rate / 1e3)


def product(shape: Shape, dtype: torch.dtype, per: str, device: torch.device) -> Race:
    M, N, K = shape
    x, weight = _random(M, K, device), _random(N, K, device)
    a, w = onepass.quantize(x, dtype, per), onepass.quantize(weight, dtype, per)
    w_scale = w.scale.T if per == "row" else w.scale

    def eager(a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor) -> Tensor:
        if device.type == "cpu":
            return (F.linear(a.float(), w.float()) * a_scale * w_scale).to(BF16)
        if dtype == FP8:
            return torch._scaled_mm(a, w.T, a_scale, w_scale, out_dtype=BF16)
        return (torch._int_mm(a, w.T) * a_scale * w_scale).to(BF16)

    operands = a.codes, w.codes, a.scale, w_scale
    peers: dict[str, Any] = {"bf16": lambda: bound(F.linear, x, weight)}
    if least := _at_peak(shape, device):
        peers["floor"] = lambda: copying((M + N) * K + 2 * M * N, device)
    if dtype == FP8 or M > 16 or device.type == "cpu":  # _int_mm refuses fewer rows
        peers |= {"eager": lambda: bound(eager, *operands), "compiled": lambda: bound(compiled(eager), *operands)}
    if dtype == INT8 and M > 16 and device.type == "cuda":
        peers["_int_mm"] = lambda: bound(torch._int_mm, a.codes, w.codes.T)
    ours = partial(onepass.scaled_linear, a, w)
    return Race(ours, lambda: _error(ours(), a, w), one_rounding(BF16), peers, least)


def _by_blocks(shape: Shape, device: torch.device) -> Race:
    """DeepSeek's scales: (128, 128) for the weight, and (1, 128) for the input."""
    M, N, K = shape
    x, weight = _random(M, K, device), _random(N, K, device)
    a, w = onepass.quantize(x, FP8, (1, 128)), onepass.quantize(weight, FP8, (128, 128))
    scales = a.scale.T.contiguous().T, w.scale.T
    peers: dict[str, Any] = {
        "bf16": lambda: bound(F.linear, x, weight),
        "eager": lambda: partial(torch._scaled_mm, a.codes, w.codes.T, *scales, out_dtype=BF16),
    }
    ours = partial(onepass.scaled_linear, a, w)
    return Race(ours, lambda: _error(ours(), a, w), one_rounding(BF16), peers)


def _with_quantising(shape: Shape, device: torch.device) -> Race:
    M, N, K = shape
    x, weight = _random(M, K, device), _random(N, K, device)
    w, kitchen = onepass.quantize(weight, INT8), installed("comfy_kitchen", device)

    def ours() -> Any:
        return onepass.scaled_linear(onepass.quantize(x, INT8), w)

    peers: dict[str, Any] = {
        "bf16": lambda: bound(F.linear, x, weight),
        "comfy-kitchen": lambda: bound(kitchen.int8_linear if kitchen else None, x, w.codes, w.scale.view(-1)),
    }
    return Race(ours, lambda: _error(ours(), x, w), 0.012, peers)  # INT8 leaves 0.009 on rows of normal values


def _fused(shape: Shape, dtype: torch.dtype, device: torch.device) -> Race:
    M, N, K = shape
    a, w = (onepass.quantize(_random(rows, K, device), dtype) for rows in (M, N))
    bias = torch.randn(N, dtype=BF16, device=device)
    ours = partial(onepass.scaled_linear, a, w, bias, activation="gelu_tanh", quantize_to=dtype)

    def error() -> float:
        return _error(ours(), a, w, lambda z: F.gelu(z + bias, approximate="tanh"))

    return Race(ours, error, 0.03, {"no epilogue": lambda: partial(onepass.scaled_linear, a, w)})


def _decoding(shape: Shape, dtype: torch.dtype, weight_only: bool, device: torch.device) -> Race:
    """Each call takes the next of enough weights that none is still in the cache."""
    M, N, K = shape
    x, weights = _random(M, K, device), [_random(N, K, device) for _ in range(max(2, _COLD_BYTES // (N * K)))]
    a, ws = x if weight_only else onepass.quantize(x, dtype), [onepass.quantize(weight, dtype) for weight in weights]

    def cycling(function: Callable[..., Any], first: Any, seconds: list[Any]) -> Timed:
        turns = itertools.cycle(seconds)
        return lambda: function(first, next(turns))

    def error() -> float:
        return _error(onepass.scaled_linear(a, ws[0]), a, ws[0])

    peers: dict[str, Any] = {"bf16": lambda: cycling(F.linear, x, weights)}
    return Race(cycling(onepass.scaled_linear, a, ws), error, one_rounding(BF16), peers)


def _weight_only(shape: Shape, dtype: torch.dtype, device: torch.device) -> Race:
    M, N, K = shape
    x, weight = _random(M, K, device), _random(N, K, device)
    w = onepass.quantize(weight, dtype)
    ours = partial(onepass.scaled_linear, x, w)
    return Race(ours, lambda: _error(ours(), x, w), one_rounding(BF16), {"bf16": lambda: bound(F.linear, x, weight)})


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    shapes = _CPU_SHAPES if device.type == "cpu" else SHAPES
    kinds = [(FP8, "tensor"), (FP8, "row"), (INT8, "row")]
    for dtype, per in kinds[1:] if quick or device.type == "cpu" else kinds:
        for shape in [shapes[4 * (device.type == "cuda")]] if quick else shapes:
            yield Case(f"scaled_linear, per {per}", label(shape, dtype), partial(product, shape, dtype, per, device))
    if quick or device.type == "cpu":
        return
    for shape in SHAPES[4], SHAPES[6]:
        yield Case("scaled_linear, per (128, 128)", label(shape, FP8), partial(_by_blocks, shape, device))
        yield Case("quantize + scaled_linear", label(shape, INT8), partial(_with_quantising, shape, device))
    for dtype in FP8, INT8:
        yield Case("bias + GELU + quantize", label(SHAPES[6], dtype), partial(_fused, SHAPES[6], dtype, device))
        yield Case("weight only", label(SHAPES[4], dtype), partial(_weight_only, SHAPES[4], dtype, device))
        for M, N, weight_only in itertools.product((1, 16), (4096, 14336), (False, True)):
            work, shape = "cold weights" + ", weight only" * weight_only, (M, N, 4096)
            yield Case(work, label(shape, dtype), partial(_decoding, shape, dtype, weight_only, device))


def random_shapes(seed: int, count: int) -> list[Shape]:
    """Log-uniform: M from 1 to 16384, and N and K in multiples of 64 from 256 to 16384."""
    rng = random.Random(seed)
    return [
        (round(2 ** rng.uniform(0, 14)), 64 * round(2 ** rng.uniform(2, 8)), 64 * round(2 ** rng.uniform(2, 8)))
        for _ in range(count)
    ]


def _candidates(shape: Shape, dtype: torch.dtype, device: torch.device) -> Race:
    from onepass.gemm.gpu import gluon, launcher

    M, N, K = shape
    a, w = (onepass.quantize(_random(rows, K, device), dtype) for rows in (M, N))
    problem = describe(dtype, (1, 0), dtype, (1, 0), None, BF16, False)
    plans = Planner(problem, N, K, devices.facts(a.codes.get_device()), gluon.usable()).candidates(M)

    def forcing(plan: Any) -> Timed:
        def run() -> Any:
            with launcher.forcing(plan):
                return onepass.scaled_linear(a, w)

        return run

    def error() -> float:
        return torch.tensor([_error(forcing(plan)(), a, w) for plan in plans]).max().item()

    peers: dict[str, Any] = {plan.name: partial(forcing, plan) for plan in plans}
    return Race(partial(onepass.scaled_linear, a, w), error, one_rounding(BF16), peers)


def sweep(device: torch.device, quick: bool) -> Iterator[Case]:
    """The planner's choice against every candidate, on the usual shapes and on 20 that it was not tuned on."""
    for dtype in FP8, INT8:
        for shape in SHAPES[:3] if quick else SHAPES + random_shapes(2028, 20):
            yield Case("planner", label(shape, dtype), partial(_candidates, shape, dtype, device))
