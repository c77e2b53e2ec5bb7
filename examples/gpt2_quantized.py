"""GPT-2 in 8 bits: converted, saved, loaded into a model that never had 16-bit weights, and writing text.

python examples/gpt2_quantized.py
python examples/gpt2_quantized.py distilbert/distilgpt2 --dtype fp8 --prompt "Once upon a time"
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onepass

TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--dtype", choices=TYPES, default="int8")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    args = parser.parse_args()
    if not args.prompt:
        parser.error("--prompt must hold some text")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"could not load {args.model}: {error}")
    prompt = tokenizer(args.prompt, return_tensors="pt").to(device)

    def write(model: torch.nn.Module) -> str:
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(tokens[0])

    print(f"bfloat16: {write(model)!r}")
    print(onepass.quantize_model(model, TYPES[args.dtype]))
    layers = [module for module in model.modules() if isinstance(module, onepass.nn.QuantLinear)]
    after = sum(layer.codes.nbytes + layer.scale.nbytes for layer in layers)
    before = sum(2 * layer.codes.numel() for layer in layers)
    print(f"The converted weights take {after / 1e6:.1f} MB, {after / max(before, 1):.3f} of their size in bfloat16")

    with torch.device("meta"):
        reloaded = AutoModelForCausalLM.from_config(model.config).eval()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gpt2.safetensors")
        onepass.save_quantized(model, path)
        print(f"The file takes {path.stat().st_size / 1e6:.1f} MB, with the 16-bit embeddings")
        onepass.load_quantized(reloaded, path, device=device)

    with torch.no_grad():
        print("Reloaded, it gives the same bits:", torch.equal(model(**prompt).logits, reloaded(**prompt).logits))
    print(f"{args.dtype}: {write(reloaded)!r}")


if __name__ == "__main__":
    main()
