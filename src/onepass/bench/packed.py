"""Benchmarks of the packed formats. Calls take turns among copies of the weight, so that it comes from memory."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

import onepass
from onepass.bench import architectures, built
from onepass.bench.case import Case, Race, Timed, installed, one_rounding, relative_error
from onepass.nn import QuantLinear

BF16 = torch.bfloat16
_COLD_BYTES = 150e6  # three times an H100's L2 cache


def _cold(run: Callable[[Any], Any], make: Callable[[], Any], size: float) -> Timed:
    turns = cycle([make() for _ in range(max(2, round(_COLD_BYTES / size)))])
    return lambda: run(next(turns))


def _int4pack(x: Tensor, N: int) -> Timed | None:
    if x.is_cuda and len(x) > 128:  # beyond which it takes milliseconds
        return None
    K, aten = x.shape[1], torch.ops.aten

    def make() -> Sequence[Tensor]:
        if x.is_cuda:
            codes = aten._convert_weight_to_int4pack(x.new_empty((N, K // 2), dtype=torch.uint8).random_(), 8)
        else:
            codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (N, K), dtype=torch.int32), 1)
        return codes, x.new_ones(K // 128, N, 2).uniform_()

    multiply = aten._weight_int4pack_mm if x.is_cuda else aten._weight_int4pack_mm_for_cpu
    return _cold(lambda held: multiply(x, held[0], 128, held[1]), make, N * K / 2)


def _humming(x: Tensor, weight: Tensor) -> Timed | None:
    if (library := installed("humming.layer", x.device)) is None:
        return None

    def make() -> Any:
        layer = library.HummingLayer(*weight.shape, {"dtype": "int4", "group_size": 128}, torch_dtype=BF16).to(x.device)
        layer.load_from_unquantized(weight)
        layer.transform()
        return layer

    return _cold(lambda layer: layer(x), make, weight.numel() / 2)


def gemm_race(M: int, N: int, K: int, name: str, inputs: str | None, device: torch.device) -> Race:
    plain = torch.nn.Linear(K, N, False, device, BF16).requires_grad_(False)
    x = torch.randn(M, K, device=device, dtype=BF16)

    def ours(dtype: Any, **options: Any) -> Timed:
        layer = QuantLinear(plain, dtype, **options)
        return _cold(lambda each: each(x), partial(copy.deepcopy, layer), layer.codes.nbytes)

    def error() -> float:
        layer = QuantLinear(plain, name, inputs=inputs)
        return relative_error([layer(x)[:64]], [x[:64].double() @ onepass.dequantize(layer.weight, torch.float64).T])

    peers: dict[str, Any] = {"bf16": lambda: _cold(partial(F.linear, x), plain.weight.clone, 2 * N * K)}
    if name != "int4":
        peers["INT4"] = partial(ours, "int4")
    elif device.type != "cuda":
        peers |= {"INT8": partial(ours, torch.int8), "int4pack": partial(_int4pack, x, N)}
    elif inputs is None:
        peers |= {"Humming": partial(_humming, x, plain.weight), "int4pack": partial(_int4pack, x, N)}
    return Race(ours(name, inputs=inputs), error, 0.02 if inputs else one_rounding(BF16), peers)


def ordered_race(M: int, N: int, K: int, device: torch.device) -> Race:
    """INT4 whose groups lie scattered over the columns, as those of GPTQ's `g_idx` do."""
    x = torch.randn(M, K, device=device, dtype=BF16)
    plain = onepass.quantize(torch.randn(N, K, device=device, dtype=BF16) / K**0.5, "int4")
    order = (torch.randperm(K, device=device) // 128).argsort(stable=True).int()
    ordered = onepass.Quantized(plain.codes, plain.scale, plain.per, zero_point=plain.zero_point, order=order)

    def timed(w: onepass.Quantized) -> Timed:
        return _cold(partial(onepass.scaled_linear, x), partial(copy.deepcopy, w), N * K / 2)

    def error() -> float:
        got = cast(Tensor, onepass.scaled_linear(x, ordered))
        return relative_error([got[:64]], [x[:64].double() @ onepass.dequantize(ordered, torch.float64).T])

    return Race(timed(ordered), error, one_rounding(BF16), {"no order": partial(timed, plain)})


def gemms(device: torch.device, quick: bool) -> Iterator[Case]:
    N, rows = (14336, (1, 16, 128, 1024, 4096)) if device.type == "cuda" else (4096, (1, 16, 64, 256))
    K = 4096
    for name in ["int4"] if quick else ["int4", "nvfp4", "mxfp4", "mxfp8"]:
        for M in rows[: 1 if quick else None]:
            yield Case(name.upper(), f"{M}x{N}x{K}", partial(gemm_race, M, N, K, name, None, device))
    if device.type == "cuda" and not quick:
        yield Case(
            "INT4, 8-bit inputs", f"{rows[-1]}x{N}x{K}", partial(gemm_race, rows[-1], N, K, "int4", "row", device)
        )
        for M in rows:
            yield Case("INT4 with an order", f"{M}x{N}x{K}", partial(ordered_race, M, N, K, device))


def models(device: torch.device, quick: bool) -> Iterator[Case]:
    if find_spec("transformers") and not quick and device.type == "cuda":
        race = partial(
            built.generate_race, partial(architectures.llama, "LlamaForCausalLM", True, 32, 128256), "int4", device
        )
        yield Case("generate", f"Llama-8B in INT4, {built.NEW_TOKENS} tokens after 128", race, memory=True, host=True)
