"""Language models with random weights that may be too large to exist in floats, and timing their calls on a GPU."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import onepass
from onepass.bench.case import Race, Timed, relative_error

NEW_TOKENS = 256
_UNRELATED = 2**0.5  # the relative error between the results of two unrelated models


def _filled(module: nn.Module, device: torch.device) -> None:
    for inner in module.modules():
        for name, parameter in inner.named_parameters(recurse=False):
            if parameter.is_meta:
                values = torch.empty_like(parameter, dtype=torch.bfloat16, device=device)
                setattr(inner, name, nn.Parameter(values.normal_(std=0.02) if values.dim() > 1 else values.fill_(1)))


def converted_by_layers(make: Callable[[], Any], dtype: torch.dtype | str | None, device: torch.device) -> Any:
    """A decoder of transformers' in bfloat16, each layer of which is converted before the next has its weights."""
    with torch.device("meta"):
        model = make()
    for layer in model.model.layers:
        _filled(layer, device)
        if dtype is not None:
            onepass.quantize_model(layer, dtype, min_features=16)
    _filled(model, device)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    if dtype is not None:
        onepass.quantize_model(model, dtype, min_features=16)
    return model.eval()


def _finished(call: Callable[[], Any]) -> Timed:
    @torch.no_grad()
    def run() -> Any:
        result = call()
        torch.cuda.synchronize()
        return result

    return run


def generate_race(make: Callable[[], Any], dtype: torch.dtype | str, device: torch.device) -> Race:
    onepass.compile(model := converted_by_layers(make, dtype, device))
    ids = torch.randint(256, (1, 128), device=device)
    generate = partial(model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False)

    @torch.no_grad()
    def error() -> float:
        """Of the logits of a captured step, against the same model on the whole sequence. Its routes may differ."""
        output = generate(max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
        return relative_error([output.logits[-1]], [model(output.sequences[:, :-1]).logits[:, -1].double()])

    return Race(_finished(partial(generate, max_new_tokens=NEW_TOKENS)), error, _UNRELATED / 3)


def prompt_race(make: Callable[[], Any], dtype: torch.dtype, tokens: int, device: torch.device) -> Race:
    """The forward that `generate` begins with."""
    floats, ids = converted_by_layers(make, None, device), torch.randint(4096, (1, tokens), device=device)
    onepass.quantize_model(model := copy.deepcopy(floats), dtype)
    onepass.compile(model)
    ours, theirs = (_finished(partial(each.model, ids)) for each in (model, floats))
    return Race(
        ours, lambda: relative_error([ours()[0]], [theirs()[0].double()]), _UNRELATED / 6, {"bf16": lambda: theirs}
    )
