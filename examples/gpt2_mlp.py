"""One MLP block of GPT-2, on activations from real text, in 8 bits: its error and its time beside PyTorch's.

python examples/gpt2_mlp.py openai-community/gpt2 --save block.safetensors
python examples/gpt2_mlp.py block.safetensors        # needs no network
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.benchmark import Timer

import onepass

Block = dict[str, Tensor]
NAMES = {"x", "gamma", "beta", "eps", "up", "up_bias", "down", "down_bias"}


def from_model(name: str, layer: int, text: str, tokens: int) -> Block:
    """The block's weights, and what reaches it when the model reads `text`."""
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    config = AutoConfig.from_pretrained(name)
    if config.model_type != "gpt2":
        raise ValueError(f"it must be a GPT-2 model, got a {config.model_type}")
    if not 0 <= layer < config.n_layer:
        raise ValueError(f"--layer must be from 0 to {config.n_layer - 1}, got {layer}")
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0, :tokens]
    if not len(ids):
        raise ValueError("--text must hold some text, got an empty file")
    model, seen = AutoModel.from_pretrained(name), []
    del model.h[layer + 1 :]
    norm, mlp = model.h[layer].ln_2, model.h[layer].mlp
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    for window in ids.split(config.n_positions):
        model(window[None], use_cache=False)
    block = {
        "x": torch.cat(seen), "gamma": norm.weight, "beta": norm.bias, "up": mlp.c_fc.weight.T,
        "up_bias": mlp.c_fc.bias, "down": mlp.c_proj.weight.T, "down_bias": mlp.c_proj.bias,
    }  # fmt: skip
    return {key: value.bfloat16().contiguous() for key, value in block.items()} | {"eps": torch.tensor(norm.eps)}


def from_file(path: str) -> Block:
    block = load_file(path)
    if set(block) != NAMES:
        raise ValueError(f"it must be a file written by --save, but it lacks {sorted(NAMES - set(block))}")
    return block


def with_pytorch(b: Block, eps: float) -> Tensor:
    hidden = F.linear(F.layer_norm(b["x"], b["gamma"].shape, b["gamma"], b["beta"], eps), b["up"], b["up_bias"])
    return F.linear(F.gelu(hidden, approximate="tanh"), b["down"], b["down_bias"])


def with_onepass(b: Block, eps: float, dtype: torch.dtype, fused: bool) -> Callable[[], Tensor]:
    up, down = onepass.quantize(b["up"], dtype), onepass.quantize(b["down"], dtype)

    def run() -> Tensor:
        normed = onepass.quantize(onepass.layer_norm(b["x"], b["gamma"].shape, b["gamma"], b["beta"], eps), dtype)
        if fused:
            hidden = onepass.scaled_linear(normed, up, b["up_bias"], activation="gelu_tanh", quantize_to=dtype)
        else:
            hidden = onepass.quantize(onepass.gelu_tanh(onepass.scaled_linear(normed, up, b["up_bias"])), dtype)
        return onepass.scaled_linear(hidden, down, b["down_bias"])

    return run


def milliseconds(run: Callable[[], Tensor]) -> float:
    """On a GPU, from a CUDA graph, so that Python's share is left out."""
    if torch.cuda.is_available():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
    return 1e3 * timer.timeit(100 if torch.cuda.is_available() else 2).mean


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a model's name or folder, or a .safetensors file written by --save")
    parser.add_argument("--layer", type=int, default=5, help="default: 5")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--tokens", type=int, default=8192, help="at most this many (default: 8192)")
    parser.add_argument("--save", type=Path, help="write the block's weights and activations to this .safetensors file")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {args.tokens}")
    if args.save and not (args.save.suffix == ".safetensors" and args.save.parent.is_dir()):
        parser.error(f"--save must be a .safetensors file in an existing folder, got {args.save}")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"--text must be a UTF-8 file: {error}")
    try:
        saved = args.source.endswith(".safetensors")
        block = from_file(args.source) if saved else from_model(args.source, args.layer, text, args.tokens)
    except (OSError, ValueError, SafetensorError) as error:
        raise SystemExit(f"{args.source}: {error}") from error
    if args.save:
        save_file(block, args.save)

    eps = block.pop("eps").item()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    block = {key: value.to(device, dtype) for key, value in block.items()}
    true = with_pytorch({key: value.double() for key, value in block.items()}, eps)
    runs = {f"PyTorch, {str(dtype).removeprefix('torch.')}": partial(with_pytorch, block, eps)}
    for name, codes in ("FP8", torch.float8_e4m3fn), ("INT8", torch.int8):
        runs[f"onepass, {name}"] = with_onepass(block, eps, codes, fused=False)
        runs[f"onepass, {name}, GELU fused"] = with_onepass(block, eps, codes, fused=True)
    print(f"{len(true)} tokens on {device}; median relative error of a token against float64, and time")
    for name, run in runs.items():
        error = ((run() - true).norm(dim=1) / true.norm(dim=1)).median()
        print(f"{name:28} {error:8.1e} {milliseconds(run):9.3f} ms")


if __name__ == "__main__":
    main()
