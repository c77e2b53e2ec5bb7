"""Language models with random weights that may be too large to exist in floats, and timing their calls on a GPU."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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


def finished(call: Callable[[], Any], device: torch.device) -> Timed:
    """`call` without gradients, and then a wait for the device."""

    @torch.no_grad()
    def run() -> Any:
        result = call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return result

    return run


def generating(model: Any, ids: Tensor, tokens: int = NEW_TOKENS) -> Timed:
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "do_sample": False}
    return finished(lambda: model.generate(ids, **options), ids.device)


@torch.no_grad()
def step_error(model: Any, ids: Tensor) -> float:
    """Of the logits of a captured step, against the same model on the whole sequence. Its routes may differ."""
    output = model.generate(ids, max_new_tokens=4, do_sample=False, return_dict_in_generate=True, output_logits=True)
    return relative_error([output.logits[-1]], [model(output.sequences[:, :-1]).logits[:, -1].double()])


def generate_race(make: Callable[[], Any], dtype: torch.dtype | str, device: torch.device) -> Race:
    onepass.compile(model := converted_by_layers(make, dtype, device))
    ids = torch.randint(256, (1, 128), device=device)
    return Race(generating(model, ids), partial(step_error, model, ids), _UNRELATED / 3)


def prompt_race(make: Callable[[], Any], dtype: torch.dtype, tokens: int, device: torch.device) -> Race:
    """The forward that `generate` begins with."""
    floats, ids = converted_by_layers(make, None, device), torch.randint(4096, (1, tokens), device=device)
    onepass.quantize_model(model := copy.deepcopy(floats), dtype)
    onepass.compile(model)
    ours, theirs = (finished(partial(each.model, ids), device) for each in (model, floats))
    return Race(
        ours, lambda: relative_error([ours()[0]], [theirs()[0].double()]), _UNRELATED / 6, {"bf16": lambda: theirs}
    )
