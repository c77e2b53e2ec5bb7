"""Benchmarks of mixtures of experts. Calls take turns among several routings, so that weights come from memory."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import onepass
from onepass.bench import built
from onepass.bench.case import FP8_ERROR, Case, Race, Timed, compiled, label, name_of, one_rounding, relative_error
from onepass.nn import QuantExperts

FP8, INT8, BF16 = torch.float8_e4m3fn, torch.int8, torch.bfloat16
Call = tuple[Tensor, Tensor, Tensor]


class Sizes(NamedTuple):
    experts: int
    hidden: int
    inner: int
    k: int


QWEN, MIXTRAL, TINY = Sizes(128, 2048, 768, 8), Sizes(8, 4096, 14336, 2), Sizes(16, 512, 256, 2)


def _grouped(groups: int, rows: int, N: int, K: int, dtype: torch.dtype, device: torch.device) -> Race:
    a, w = (
        onepass.quantize(torch.randn(shape, device=device, dtype=BF16), dtype)
        for shape in ((groups * rows, K), (groups, N, K))
    )
    ours: Any = partial(onepass.grouped_linear, a, w, torch.arange(groups + 1, device=device) * rows)
    last = onepass.Quantized(w.codes[-1], w.scale[-1], "row")

    def error() -> float:
        x, y = (onepass.dequantize(each, torch.float64) for each in (a.narrow(0, groups * rows - 8, 8), last))
        return relative_error([ours()[-8:]], [x @ y.T])

    return Race(ours, error, one_rounding(BF16), {"dense": lambda: partial(onepass.scaled_linear, a, last)})


def grouped(device: torch.device, quick: bool) -> Iterator[Case]:
    shape = (8, 4096, 4096, 7168) if device.type == "cuda" else (4, 64, 256, 256)
    for dtype in FP8, INT8:
        yield Case("grouped_linear", label(shape, dtype), partial(_grouped, *shape, dtype, device))


def _calls(sizes: Sizes, tokens: int, skewed: bool, device: torch.device) -> list[Call]:
    """Skewed, half of the routes go to a tenth of the experts."""
    calls, hot = [], max(sizes.experts // 10, 1)
    for _ in range(16 if tokens < 1024 else 1):
        scores = torch.rand(tokens, sizes.experts, device=device)
        if skewed:
            chosen = scores[:, :hot].topk(sizes.k // 2).indices
            scores[:, :hot] = -1
            scores.scatter_(1, chosen, 2.0)
        weights = torch.rand(tokens, sizes.k, device=device, dtype=BF16)
        calls.append(
            (torch.randn(tokens, sizes.hidden, device=device, dtype=BF16), scores.topk(sizes.k).indices, weights)
        )
    return calls


def _in_turn(module: Callable[..., Tensor], calls: list[Call]) -> Timed:
    turns = cycle(calls)
    return lambda: module(*next(turns))


def _of_transformers(gate_up: Tensor, down: Tensor) -> torch.nn.Module:
    library, (E, H, inner) = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe"), down.shape
    config = library.Qwen3MoeConfig(
        hidden_size=H, moe_intermediate_size=inner, num_experts=E, experts_implementation="grouped_mm"
    )
    with torch.device("meta"):
        module = library.Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(each, False) for each in (gate_up, down))
    return module


def layer_race(sizes: Sizes, tokens: int, skewed: bool, dtype: torch.dtype, device: torch.device) -> Race:
    E, H, inner, _ = sizes
    gate_up, down = (
        torch.randn(E, N, K, device=device, dtype=BF16).div_(K**0.5) for N, K in ((2 * inner, H), (H, inner))
    )
    layer, calls = QuantExperts(gate_up, down, dtype), _calls(sizes, tokens, skewed, device)

    def error() -> float:
        """Of the last token."""
        (x, indices, weights), true = calls[0], torch.zeros(H, dtype=torch.float64, device=device)
        for expert, weight in zip(indices[-1].tolist(), weights[-1].tolist(), strict=True):
            gate, up = (gate_up[expert].double() @ x[-1].double()).chunk(2)
            true += weight * down[expert].double() @ (F.silu(gate) * up)
        return relative_error([layer(x, indices, weights)[-1]], [true])

    def theirs() -> Timed | None:
        module = _of_transformers(gate_up, down) if find_spec("transformers") else None
        return module and _in_turn(compiled(module) if device.type == "cuda" else module, calls)

    peers: dict[str, Any] = {"compiled bf16" if device.type == "cuda" else "bf16": theirs}
    if skewed:
        peers = {"even": lambda: _in_turn(layer, _calls(sizes, tokens, False, device))}
    return Race(_in_turn(layer, calls), error, 3 * FP8_ERROR, peers)


def layers(device: torch.device, quick: bool) -> Iterator[Case]:
    shapes, most = ([QWEN, MIXTRAL], 8192) if device.type == "cuda" else ([TINY], 256)
    for sizes in shapes[: 1 if quick else None]:
        for dtype in [INT8] if quick else [INT8, FP8]:
            for tokens, skewed in [(64, False)] if quick else [(1, False), (64, False), (most, False), (most, True)]:
                shape = f"{'x'.join(map(str, sizes[:3]))}, top {sizes.k}, {tokens} tokens {name_of(dtype)}"
                yield Case(
                    "QuantExperts" + ", skewed" * skewed,
                    shape,
                    partial(layer_race, sizes, tokens, skewed, dtype, device),
                )


def qwen(layers: int, full: bool) -> Any:
    """Qwen3-30B-A3B has 48."""
    library, sizes = import_module("transformers"), QWEN if full else TINY
    config = library.Qwen3MoeConfig(
        hidden_size=sizes.hidden,
        moe_intermediate_size=sizes.inner,
        num_experts=sizes.experts,
        num_experts_per_tok=sizes.k,
        norm_topk_prob=True,
        num_attention_heads=32 if full else 4,
        num_key_value_heads=4,
        head_dim=128,
        num_hidden_layers=layers,
        vocab_size=151936 if full else 256,
        eos_token_id=None,
    )
    return library.Qwen3MoeForCausalLM(config)


def models(device: torch.device, quick: bool) -> Iterator[Case]:
    """None are quick, as each compiles. Both whole models do not fit on one card, so the prompt has fewer layers."""
    if find_spec("transformers") and not quick and device.type == "cuda":
        prompt, whole = partial(qwen, 8, True), partial(qwen, 48, True)
        yield Case(
            "prompt",
            "Qwen3-30B-A3B, 8 layers, 8192 tokens",
            partial(built.prompt_race, prompt, INT8, 8192, device),
            host=True,
        )
        shape = f"Qwen3-30B-A3B, {built.NEW_TOKENS} tokens after 128"
        yield Case("generate", shape, partial(built.generate_race, whole, INT8, device), memory=True, host=True)
