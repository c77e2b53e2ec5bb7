"""What 8-bit attention costs on a real model's activations: each layer's error against float64, and the perplexity.

python examples/attention_error.py openai-community/gpt2 --text book.txt
python examples/attention_error.py facebook/dinov2-small --picture photo.jpg
python examples/attention_error.py openai/whisper-tiny --speech speech.wav
"""

import argparse
import math
import statistics
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from quality import perplexity, read_picture, read_text
from torch import Tensor

import onepass


def attend(
    values: str, errors: list[float], module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any
) -> Any:
    """The model stays in its own type, so that attention is the only change."""
    causal = getattr(module, "is_causal", False) if given.get("is_causal") is None else given["is_causal"]
    options = {"is_causal": causal, "scale": given.get("scaling"), "enable_gqa": True}
    with onepass.backend("triton" if q.is_cuda else "reference"):  # 8 bits, however short the sequence
        result = onepass.attention(q.half(), k.half(), v.half(), values=values, **options)
    true = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    errors.append(((result - true).norm() / true.norm()).item())
    return result.to(q.dtype).transpose(1, 2), None


def read_speech(name: str, path: Path) -> Tensor:
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
            raise ValueError(f"--speech must be 16-bit mono at 16 kHz, and {path} is not")
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    return extract(samples, sampling_rate=16000, return_tensors="pt").input_features


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    inputs = parser.add_mutually_exclusive_group(required=True)
    for flag in "--text", "--picture", "--speech":
        inputs.add_argument(flag, type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    kind = transformers.AutoModelForCausalLM if args.text else transformers.AutoModel
    model, before = kind.from_pretrained(args.model, dtype=torch.float32).to(device), math.nan
    run: Callable[[], Any]
    if args.text:
        run = partial(perplexity, model, read_text(args.model, args.text, args.tokens, 1024).to(device))
        before = run()
    elif args.picture:
        run = partial(model, read_picture(args.picture)[None].to(device))
    else:
        run = partial(model.get_encoder(), read_speech(args.model, args.speech).to(device))
    for values in "int8", "fp8":
        errors: list[float] = []
        transformers.AttentionInterface.register(f"measured_{values}", partial(attend, values, errors))
        model.set_attn_implementation(f"measured_{values}")
        after = run()
        line = f"{values:5} error of a layer: mean {statistics.mean(errors):.2%}, worst {max(errors):.2%}"
        print(line + (f"; perplexity {before:.2f}, {after / before - 1:+.2%}" if args.text else ""))


if __name__ == "__main__":
    with torch.no_grad():
        main()
