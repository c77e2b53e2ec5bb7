"""Whole models as users call them, by the wall clock: `forward` and `generate` after `onepass.compile`, in INT8.

Weights are random. On a GPU the widths are real; on a CPU they are tiny, and no peer is compiled.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import onepass
from onepass.bench.case import Case, Race, Timed, relative_error
from onepass.bench.models import TOLERANCES, in_bfloat16, randn, with_torchao

_NEW_TOKENS = 256


class Built(NamedTuple):
    model: Any
    call: Callable[[Any], Tensor]  # of the model, or of a converted copy
    blocks: tuple[str, ...]  # the names of its lists of blocks


def _wan(full: bool) -> Built:
    sizes = {} if full else {"num_attention_heads": 2, "ffn_dim": 512, "text_dim": 256}
    model: Any = in_bfloat16(partial(import_module("diffusers").WanTransformer3DModel, num_layers=2, **sizes))
    latents = randn(1, 16, 21, 60, 104) if full else randn(1, 16, 1, 4, 8)
    time, text = torch.tensor([500]), randn(1, 512 if full else 8, model.config.text_dim)
    return Built(model, lambda model: model(latents, time, text).sample, ("blocks",))


def _qwen_image(full: bool) -> Built:
    sizes, side = ({}, 83) if full else ({"num_attention_heads": 2, "joint_attention_dim": 256}, 4)
    model: Any = in_bfloat16(partial(import_module("diffusers").QwenImageTransformer2DModel, num_layers=3, **sizes))
    for block in model.transformer_blocks:  # or its gates are so small that rounding hides what the blocks add
        for modulation in block.img_mod, block.txt_mod:
            nn.init.normal_(modulation[-1].bias, std=0.5)
    given = {
        "hidden_states": randn(1, side * side, 64),
        "encoder_hidden_states": randn(1, 128 if full else 8, model.config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [(1, side, side)],
    }
    return Built(model, lambda model: model(**given).sample, ("transformer_blocks",))


def _flux(full: bool) -> Built:
    sizes, image, text = ({}, 4096, 512) if full else ({"num_attention_heads": 2, "joint_attention_dim": 256}, 16, 8)
    make = partial(import_module("diffusers").FluxTransformer2DModel, num_layers=2, num_single_layers=4, **sizes)
    model: Any = in_bfloat16(make)
    given = {
        "hidden_states": randn(1, image, 64),
        "encoder_hidden_states": randn(1, text, model.config.joint_attention_dim),
        "pooled_projections": randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randint(64, (image, 3)).float(),
        "txt_ids": torch.zeros(text, 3),
    }
    return Built(model, lambda model: model(**given).sample, ("transformer_blocks", "single_transformer_blocks"))


def _llama(full: bool) -> Built:
    library, heads = import_module("transformers"), 32 if full else 4
    config = library.LlamaConfig(
        hidden_size=heads * 128,
        intermediate_size=heads * 448,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        num_hidden_layers=32 if full else 2,
        vocab_size=128256 if full else 256,
        eos_token_id=None,
    )
    ids, count = torch.randint(256, (1, 128)), _NEW_TOKENS if full else 4

    def generate(model: Any) -> Tensor:
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)

    return Built(in_bfloat16(partial(library.LlamaForCausalLM, config)), generate, ("model.layers",))


def _ours(model: nn.Module, **options: Any) -> nn.Module:
    onepass.quantize_model(twin := copy.deepcopy(model), torch.int8)
    onepass.compile(twin, **options)
    return twin


def _by_blocks(model: nn.Module, names: tuple[str, ...]) -> nn.Module:
    for name in names:
        for block in model.get_submodule(name).children():
            block.compile(dynamic=False)
    return model


def _waiting(call: Callable[[Any], Tensor], model: nn.Module | None) -> Timed | None:
    """Until the device has finished."""

    @torch.no_grad()
    def run() -> Tensor:
        result = call(model)
        if result.is_cuda:
            torch.cuda.synchronize()
        return result

    return None if model is None else run


def forward_race(build: Callable[[bool], Built], device: torch.device) -> Race:
    with device:
        model, call, blocks = build(device.type == "cuda")
    model.to(device)
    timed = partial(_waiting, call)
    ours: Any = timed(_ours(model))

    def torchao() -> Timed | None:
        twin = with_torchao(model, device)
        return timed(None if twin is None else _by_blocks(twin, blocks))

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
        peers["compiled bf16"] = lambda: timed(_by_blocks(copy.deepcopy(model), blocks))
        peers["compiled torchao"] = torchao
    return Race(ours, error, TOLERANCES[torch.int8], peers)


def generate_race(device: torch.device) -> Race:
    with device:
        model, generate, _ = _llama(device.type == "cuda")
    ours: Any = _ours(model)
    timed = partial(_waiting, generate)

    @torch.no_grad()
    def error() -> float:
        """Of the logits of the last captured step, against the same converted model on the whole sequence."""
        options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
        output = ours.generate(torch.randint(256, (1, 16), device=device), **options)
        return relative_error([output.logits[-1]], [ours(output.sequences[:, :-1]).logits[:, -1].double()])

    def static() -> Timed | None:
        twin = copy.deepcopy(model)
        twin.generation_config.cache_implementation = "static"  # for which generate compiles the forward
        return timed(twin)

    peers: dict[str, Any] = {"8-bit head": lambda: timed(_ours(model, quantize_head=True))}
    peers |= {"compiled bf16": static} if device.type == "cuda" else {"bf16": partial(timed, model)}
    run: Any = timed(ours)
    return Race(run, error, TOLERANCES[torch.int8], peers)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    """None are quick, as each compiles."""
    shapes = {_wan: "Wan, 2 blocks", _qwen_image: "Qwen-Image, 3 blocks", _flux: "Flux, 2 + 4 blocks"}
    tiny = ", tiny" * (device.type != "cuda")
    for build, shape in shapes.items() if find_spec("diffusers") and not quick else ():
        yield Case("forward", shape + tiny, partial(forward_race, build, device), memory=True, host=True)
    if find_spec("transformers") and not quick:
        shape = f"Llama{tiny}" if tiny else f"Llama-8B, {_NEW_TOKENS} tokens after 128"
        yield Case("generate", shape, partial(generate_race, device), host=True)
