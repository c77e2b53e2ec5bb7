"""Benchmarks of the time that an eager call takes to queue, which sets the pace of small shapes."""

import itertools
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch

from onepass.bench import gemm, layers, models, norms, passes
from onepass.bench.case import FP8_ERROR, Case, Race, Timed, label, relative_error
from onepass.nn import QuantLinear

BF16, FP8, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8
_TOKEN_COUNTS = 4096


def _case(work: str, shape: str, build: partial[Race]) -> Case:
    return Case(f"host time, {work}", shape, build, host=True)


def _new_token_counts(device: torch.device) -> Race:
    """As a server meets them. There are more than any cache holds, so each call is planned and bound afresh."""
    plain = torch.nn.Linear(768, 768, device=device, dtype=BF16).requires_grad_(False)
    layer, x = QuantLinear(plain, INT8), torch.randn(_TOKEN_COUNTS, 768, device=device, dtype=BF16)
    inputs = [x[: M + 1] for M in torch.randperm(_TOKEN_COUNTS).tolist()]

    def in_turn(module: torch.nn.Module) -> Timed:
        remaining = itertools.cycle(inputs)
        return lambda: module(next(remaining))

    def error() -> float:
        """Of every call, which also compiles every tile."""
        true = torch.nn.functional.linear(x.double(), plain.weight.double(), plain.bias.double())
        return max(relative_error([layer(rows)], [true[: len(rows)]]) for rows in inputs)

    return Race(in_turn(layer), error, FP8_ERROR, {"bf16": partial(in_turn, plain)})


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    full = device.type == "cuda" and not quick
    for name in ["layer_norm"] if quick else ["layer_norm", "rms_norm"]:
        for mode, M in [("forward", 8), ("both", 8), ("both", 512)][: 1 if quick else 2 + full]:
            build = partial(norms.race, name, mode, M, 768, BF16, device)
            yield _case(f"{name} {passes.MODES[mode]}", label((M, 768), BF16), build)
    if full:
        shape = 8, 768, 768
        yield _case("scaled_linear", label(shape, FP8), partial(gemm.product, shape, FP8, "row", device))
        yield _case("QuantLinear", label(shape, INT8), partial(layers.linear_race, *shape, INT8, 0, device))
        yield _case("QuantLinear, new token count", "Mx768x768 INT8", partial(_new_token_counts, device))
    if full and find_spec("transformers"):
        build = partial(models.race, models.decode, FP8, device, False)
        yield _case("quantize_model", "Llama-8B, 4 layers, 1 token, FP8", build)
