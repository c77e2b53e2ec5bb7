"""Benchmarks of whole models with random weights: `quantize_model` beside bfloat16, and beside torchao's FP8."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import onepass
from onepass.bench.architectures import in_bfloat16, llama, randn
from onepass.bench.case import Case, Race, Timed, installed, name_of, relative_error
from onepass.quant.formats import format_of


class Built(NamedTuple):
    model: nn.Module
    ready: Callable[[Any], Timed]  # makes a forward of the model, or of a converted copy
    bypassed: Timed  # what that would give if no block did anything
    blocks: tuple[str, ...] = ("layers",)  # the names of its lists of blocks


_CONTEXT = 1024  # tokens that a decoded one attends to
# Of what the blocks add, against bfloat16. Random weights pass on every rounding; a wrong result is off by 1.
TOLERANCES = {torch.float8_e4m3fn: 0.5, torch.int8: 0.2}


def _vit(full: bool) -> Built:
    library = importlib.import_module("transformers")
    width, heads, layers, batch, side = (1280, 16, 8, 64, 224) if full else (256, 4, 1, 2, 28)
    config = library.ViTConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        image_size=side,
        patch_size=14,
    )
    pixels = randn(batch, 3, side, side)

    def forward(model: Any) -> Tensor:
        """While a CUDA graph is recorded, the model's own forward makes a mask, which takes the slowest attention."""
        x = model.embeddings(pixels)
        for layer in model.layers:
            x = layer(x, None)
        return model.layernorm(x)

    vit: Any = in_bfloat16(partial(library.ViTModel, config, add_pooling_layer=False))
    return Built(vit, lambda model: partial(forward, model), lambda: vit.layernorm(vit.embeddings(pixels)))


def _flux(full: bool) -> Built:
    library = importlib.import_module("diffusers.models.transformers.transformer_flux")
    heads, count, image, text = (24, 2, 4096, 512) if full else (2, 1, 16, 8)
    kinds = [library.FluxTransformerBlock] * count + [library.FluxSingleTransformerBlock] * count
    blocks = in_bfloat16(lambda: nn.ModuleList(kind(heads * 128, heads, 128) for kind in kinds))
    tokens, time = (randn(1, text, heads * 128), randn(1, image, heads * 128)), randn(1, heads * 128)
    angles = (torch.rand(text + image, 64) * 2 * torch.pi).repeat_interleave(2, 1)
    positions = angles.cos(), angles.sin()

    def forward(model: Any) -> Tensor:
        words, patches = tokens
        for block in model:
            words, patches = block(patches, words, time, positions)
        return patches

    return Built(blocks, lambda model: partial(forward, model), partial(forward, []), ("",))


def _layers(model: Any, x: Tensor, positions: Tensor, options: list[dict[str, Any]]) -> Tensor:
    """The model's own forward builds its mask, which may wait for the device."""
    angles = model.rotary_emb(x, positions)
    for layer, own in zip(model.layers, options, strict=True):
        x = layer(x, attention_mask=None, position_embeddings=angles, **own)
    return model.norm(x)


def _llama(full: bool) -> Built:
    model, tokens = llama("LlamaModel", full, 4, 16), 4096 if full else 16
    x, positions = randn(1, tokens, model.config.hidden_size), torch.arange(tokens)[None]
    options: list[dict[str, Any]] = [{}] * len(model.layers)
    return Built(model, lambda model: partial(_layers, model, x, positions, options), partial(model.norm, x))


class _FilledCache:
    """One layer's static cache, whose last place each call overwrites. transformers' own would overflow."""

    def __init__(self, heads: int, context: int) -> None:
        self.keys, self.values = randn(1, heads, context, 128), randn(1, heads, context, 128)
        self.place = torch.tensor([context - 1])

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.place, k), self.values.index_copy_(2, self.place, v)


def decode(full: bool) -> Built:
    model, context = llama("LlamaModel", full, 4, 16), _CONTEXT if full else 16
    name = "cache" if "cache" in inspect.signature(model.layers[0].forward).parameters else "past_key_values"
    caches = [{name: _FilledCache(model.config.num_key_value_heads, context)} for _ in model.layers]
    x, position = randn(1, 1, model.config.hidden_size), torch.tensor([[context - 1]])
    return Built(model, lambda model: partial(_layers, model, x, position, caches), partial(model.norm, x))


def by_blocks(model: nn.Module, lists: tuple[str, ...]) -> nn.Module:
    """Compiled block by block, so that those of one kind share their code."""
    for name in lists:
        for block in model.get_submodule(name).children():
            block.compile(dynamic=False)
    return model


def with_torchao(model: nn.Module, device: torch.device) -> nn.Module | None:
    """A copy with dynamic FP8 by rows, if torchao is installed."""
    if (library := installed("torchao.quantization", device)) is None:
        return None
    # Its settings for Inductor are global, and would change the other candidates.
    config = library.Float8DynamicActivationFloat8WeightConfig(granularity=library.PerRow(), set_inductor_config=False)
    library.quantize_(twin := deepcopy(model), config)
    return twin


def race(build: Callable[[bool], Built], dtype: torch.dtype, device: torch.device, compiling: bool) -> Race:
    with device:
        model, ready, bypassed, blocks = build(device.type == "cuda")
    ours = deepcopy(model)
    onepass.quantize_model(ours, dtype)

    def timed(model: nn.Module) -> Timed:
        # The limit is for each function, and the blocks of all the candidates enter through the same one.
        return torch._dynamo.config.patch(recompile_limit=64)(torch.no_grad()(ready(model)))

    def torchao() -> Timed | None:
        twin = with_torchao(model, device)
        return None if twin is None else timed(by_blocks(twin, blocks))

    peers: dict[str, Callable[[], Timed | None]] = {"bf16": lambda: timed(model)}
    if compiling:
        peers["compiled bf16"] = lambda: timed(by_blocks(deepcopy(model), blocks))
        peers["compiled torchao"] = torchao
        peers["onepass compiled"] = lambda: timed(by_blocks(deepcopy(ours), blocks))

    @torch.no_grad()
    def error() -> float:
        """A residual stream is mostly its input, which would hide blocks that do nothing."""
        base = bypassed().double()
        return relative_error([timed(ours)() - base], [timed(model)() - base])

    return Race(timed(ours), error, TOLERANCES[dtype], peers)


_MODELS = [
    ("ViT-H, 8 layers, batch 64", "transformers", _vit),
    ("Flux, 2 + 2 blocks, 4608 tokens", "diffusers", _flux),
    ("Llama-8B, 4 layers, 4096 tokens", "transformers", _llama),
    ("Llama-8B, 4 layers, 1 token", "transformers", decode),
]


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    """A quick run, like one on a CPU, compiles nothing."""
    gpu = device.type == "cuda"
    for title, library, build in _MODELS:
        for dtype in TOLERANCES if find_spec(library) else ():
            shape = f"{title if gpu else 'a tiny ' + build.__name__.lstrip('_')}, {name_of(dtype)}"
            compiling = gpu and not quick and not format_of(dtype).integer
            yield Case("quantize_model", shape, partial(race, build, dtype, device, compiling))
