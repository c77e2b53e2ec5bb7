"""What `onepass demo` shows: four kernels beside PyTorch, and a small model before and after converting it."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import onepass
from onepass.bench import activations, cpu_layers, layers, norms, points, run, timing
from onepass.bench.case import Case, Race, label

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SIZES = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
_TOKENS, _ROUNDS = 128, 7


def _beside(peer: str, case: Case) -> Case:
    def build() -> Race:
        race = case.build()
        return replace(race, peers={"PyTorch": race.peers[peer]})

    return replace(case, build=build)


def kernels(device: torch.device) -> Iterator[run.Result]:
    """Each beside PyTorch's own op, or for ball pooling its plain composition."""
    gpu = device.type == "cuda"
    rows, dtype = ((4096, 4096), torch.bfloat16) if gpu else ((4096, 768), torch.float32)
    if gpu:
        shape, peer = (4096, 4096, 4096), "bf16"
        linear = partial(layers.linear_race, *shape, torch.int8, 0, device)
    else:
        shape, peer = cpu_layers.SHAPES[0], "float32"
        linear = partial(cpu_layers.race, *shape, torch.int8, 0)
    layer_norm = partial(norms.race, "layer_norm", "forward", *rows, dtype, device)
    gelu = partial(activations.race, "gelu_tanh", "both", rows, dtype, device)
    for case in (
        _beside("eager", Case("LayerNorm", label(rows, dtype), layer_norm)),
        _beside("eager", Case("GELU, both ways", label(rows, dtype), gelu)),
        _beside(peer, Case("8-bit linear", label(shape, torch.int8), linear)),
        _beside("eager", replace(next(points.cases(device, True)), work="Ball pooling")),
    ):
        yield run.measure(case, device, _ROUNDS)


class Conversion(NamedTuple):
    shape: str
    megabytes: tuple[float, float]  # before and after
    milliseconds: tuple[float, float]
    least_cosine: float  # between a text's embeddings before and after
    offline: bool  # so that the weights were random


def _model_and_texts(count: int) -> tuple[Any, dict[str, Tensor], bool]:
    library = import_module("transformers")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:  # which gives up at once with no network, where `from_pretrained` would try for a minute
        folder = import_module("huggingface_hub").snapshot_download(MODEL, allow_patterns=_FILES)
        model, tokenizer = library.AutoModel.from_pretrained(folder), library.AutoTokenizer.from_pretrained(folder)
    except OSError:
        model = library.BertModel(library.BertConfig(**_SIZES))
        return model, {"input_ids": torch.randint(model.config.vocab_size, (count, _TOKENS))}, True
    texts = [text for text in topics.values() if len(text) > 10 * _TOKENS][:count]  # of Python's own manual
    return model, dict(tokenizer(texts, truncation=True, max_length=_TOKENS, padding=True, return_tensors="pt")), False


@torch.no_grad()
def conversion(device: torch.device) -> Conversion:
    gpu = device.type == "cuda"
    model, inputs, offline = _model_and_texts(32 if gpu else 8)
    model = model.to(device, torch.bfloat16 if gpu else torch.float32).eval()
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    onepass.quantize_model(converted := copy.deepcopy(model), torch.int8)
    onepass.compile(converted)

    def embed(model: Any) -> Tensor:
        return model(**inputs).last_hidden_state.float().mean(1).cpu()  # which waits for a GPU

    for _ in range(3):  # after which a GPU replays a graph
        cosine = F.cosine_similarity(embed(model), embed(converted)).min().item()
    times = timing.host_microseconds({"before": partial(embed, model), "after": partial(embed, converted)}, _ROUNDS)
    shape = f"{len(inputs['input_ids'])} texts of {_TOKENS} tokens"
    megabytes = model.get_memory_footprint() / 1e6, converted.get_memory_footprint() / 1e6
    return Conversion(shape, megabytes, (times["before"] / 1e3, times["after"] / 1e3), cosine, offline)


def described(conversion: Conversion) -> list[str]:
    (size, small), (before, after) = conversion.megabytes, conversion.milliseconds
    return [
        *["The model could not be downloaded, so its weights are random."] * conversion.offline,
        f"{MODEL.partition('/')[2]} after quantize_model(model, torch.int8) and compile(model):",
        f"  size       {size:.0f} MB -> {small:.0f} MB, most of which is its embeddings",
        f"  time       {before:.1f} ms -> {after:.1f} ms, {before / after:.1f}x, for {conversion.shape}",
        f"  agreement  the least cosine of a text's two embeddings is {conversion.least_cosine:.5f}",
    ]
