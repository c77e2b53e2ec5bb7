"""What each format costs a real model: the perplexity of a text, or the cosine between embeddings of pictures.

python examples/quality.py openai-community/gpt2 --text book.txt
python examples/quality.py facebook/dinov2-small --pictures photos/*.jpg
"""

import argparse
import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import onepass

FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"dtype": name.lower()} for name in ("FP8", "INT8", "INT4", "NVFP4", "MXFP4", "MXFP8")},
    "INT4/64": {"dtype": "int4", "group_size": 64},
    "INT4/32": {"dtype": "int4", "group_size": 32},
    "INT4+A8": {"dtype": "int4", "quantize_inputs": True},
}
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # each colour's mean and deviation


def converted(model: nn.Module, names: list[str]) -> Iterator[tuple[str, nn.Module]]:
    """With every linear layer but the head quantised."""
    for name in names:
        twin = copy.deepcopy(model)
        onepass.quantize_model(twin, **FORMATS[name], min_features=16)
        yield name, twin


def perplexity(model: nn.Module, windows: Tensor) -> float:
    losses = [F.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1].float(), ids[1:]) for ids in windows]
    return math.exp(torch.stack(losses).mean().item())


def read_text(name: str, path: Path, tokens: int, window: int) -> Tensor:
    ids = AutoTokenizer.from_pretrained(name)(path.read_text(errors="replace"), verbose=False).input_ids[:tokens]
    if len(ids) < window:
        raise ValueError(f"--text must hold at least {window} tokens, and {path} has {len(ids)}")
    return torch.tensor(ids[: len(ids) // window * window]).view(-1, window)


def read_picture(path: Path) -> Tensor:
    """The middle 224 x 224 pixels, once the shorter side is 256."""
    from PIL import Image, ImageOps

    picture = ImageOps.fit(Image.open(path).convert("RGB"), (256, 256), Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(picture))[16:240, 16:240] / 255
    return ((pixels - IMAGENET[0]) / IMAGENET[1]).permute(2, 0, 1)


def on_text(model: nn.Module, windows: Tensor, names: list[str]) -> None:
    before = perplexity(model, windows)
    print(f"perplexity over {windows.numel()} tokens\noriginal  {before:.3f}")
    for name, twin in converted(model, names):
        after = perplexity(twin, windows)
        print(f"{name:8}  {after:.3f}  {after / before - 1:+.2%}")


def on_pictures(model: nn.Module, pixels: Tensor, names: list[str]) -> None:
    before = model(pixels).last_hidden_state[:, 0].float()
    print(f"cosine to the original's class token, over {len(pixels)} pictures")
    for name, twin in converted(model, names):
        cosines = F.cosine_similarity(twin(pixels).last_hidden_state[:, 0].float(), before)
        print(f"{name:8}  mean {cosines.mean():.4f}  least {cosines.min():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", type=Path, help="for a causal language model")
    source.add_argument("--pictures", type=Path, nargs="+", help="for a vision transformer")
    parser.add_argument("--tokens", type=int, default=8192, help="how much of the text to read")
    parser.add_argument("--window", type=int, default=1024, help="tokens in each forward")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["FP8", "INT8"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if not 2 <= args.window <= args.tokens:
        parser.error(f"--window must be from 2 to --tokens, {args.tokens}, got {args.window}")
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    try:
        if args.text:
            inputs = read_text(args.model, args.text, args.tokens, args.window)
        else:
            inputs = torch.stack([read_picture(path) for path in args.pictures]).to(dtype)
        model = (AutoModelForCausalLM if args.text else AutoModel).from_pretrained(args.model, dtype=dtype)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with torch.no_grad():
        (on_text if args.text else on_pictures)(model.to(args.device), inputs.to(args.device), args.formats)


if __name__ == "__main__":
    main()
