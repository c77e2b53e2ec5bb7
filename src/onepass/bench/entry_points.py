"""Whole models as users call them, by the wall clock: `forward` and `generate` after `onepass.compile`, in INT8.

Weights are random. On a GPU the widths are real; on a CPU they are tiny, and no peer is compiled.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

import onepass
from onepass.bench import architectures, built
from onepass.bench.architectures import ARCHITECTURES, Built
from onepass.bench.case import Case, Race, Timed, relative_error
from onepass.bench.models import TOLERANCES, by_blocks, with_torchao


def _ours(model: nn.Module, **options: Any) -> nn.Module:
    onepass.quantize_model(twin := copy.deepcopy(model), torch.int8)
    onepass.compile(twin, **options)
    return twin


def forward_race(build: Callable[[bool], Built], device: torch.device) -> Race:
    with device:
        model, call, blocks = build(device.type == "cuda")
    model.to(device)

    def timed(twin: Any) -> Timed:
        return built.finished(partial(call, twin), device)

    ours = timed(_ours(model))

    def torchao() -> Timed | None:
        twin = with_torchao(model, device)
        return None if twin is None else timed(by_blocks(twin, blocks))

    @torch.no_grad()
    def error() -> float:
        """Of what the blocks add."""
        emptied = copy.deepcopy(model)
        for name in blocks:
            emptied.set_submodule(name, nn.ModuleList())
        base = call(emptied).double()
        return relative_error([ours() - base], [call(model) - base])

    peers: dict[str, Any] = {"bf16": partial(timed, model)}
    if device.type == "cuda":
        peers["compiled bf16"] = lambda: timed(by_blocks(copy.deepcopy(model), blocks))
        peers["compiled torchao"] = torchao
        if build is architectures.bert:  # the one that is bound by the host
            peers["compiled bf16, CUDA graphs"] = lambda: timed(torch.compile(model, mode="reduce-overhead"))
    return Race(ours, error, TOLERANCES[torch.int8], peers)


def generate_race(device: torch.device) -> Race:
    full = device.type == "cuda"
    with device:
        model, ids = architectures.llama("LlamaForCausalLM", full, 32, 128256), torch.randint(256, (1, 128))

    ours, timed = _ours(model), partial(built.generating, ids=ids, tokens=built.NEW_TOKENS if full else 4)

    def static() -> Timed:
        twin = copy.deepcopy(model)
        twin.generation_config.cache_implementation = "static"  # for which generate compiles the forward
        return timed(twin)

    peers: dict[str, Any] = {"8-bit head": lambda: timed(_ours(model, quantize_head=True))}
    peers |= {"compiled bf16": static} if full else {"bf16": partial(timed, model)}
    return Race(timed(ours), partial(built.step_error, ours, ids[:, :16]), TOLERANCES[torch.int8], peers)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    """None are quick, as each compiles."""
    tiny = ", tiny" * (device.type != "cuda")
    for title, library, build in ARCHITECTURES:
        if find_spec(library) and not quick:
            shape = title.partition(", ")[0] + tiny if tiny else title
            yield Case("forward", shape, partial(forward_race, build, device), memory=True, host=True)
    if find_spec("transformers") and not quick:
        shape = f"Llama{tiny}" if tiny else f"Llama-8B, {built.NEW_TOKENS} tokens after 128"
        yield Case("generate", shape, partial(generate_race, device), host=True)
