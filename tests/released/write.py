"""Writes the files in this folder's `0.1.0`. Run from `tests`, with the source of commit 132d090 on the path:

    PYTHONPATH=path/to/132d090/src python -m released.write

Files that a release wrote are never written again. A later release that changes a stored form gets a folder beside it.
"""

import copy
import lzma
import pickle
from pathlib import Path

import torch
from released import models

import onepass

FOLDER = Path(__file__).with_name("0.1.0")


def store(name, value):
    with lzma.open(FOLDER / f"{name}.pt.xz", "wb") as file:
        torch.save(value, file)


def program(model, pixels):
    """As its code and its inputs, since `torch.export.save` writes a form that only some releases of PyTorch read."""
    exported = torch.export.export(model, (pixels,))
    held = exported.state_dict | exported.constants
    inputs = [held.get(spec.target, pixels).detach().clone() for spec in exported.graph_signature.input_specs]
    return {"code": exported.graph_module.code, "inputs": inputs}


@torch.no_grad()
def main():
    FOLDER.mkdir()
    torch.manual_seed(0)
    pixels, outputs = torch.randn(2, 3, 4, 4), {}
    for name, build in models.BUILDERS.items():
        model = build()
        outputs[name] = model(pixels), [call.op for call in onepass.explain(model, pixels).calls]
        store(f"{name}-model", model)
        store(f"{name}-state", model.state_dict())
        if name != "accelerated":
            store(f"{name}-program", program(model, pixels))
        if name == "adapted":
            onepass.lora.save(model, FOLDER / "adapter")
            onepass.lora.remove(model := copy.deepcopy(model))
        if name != "accelerated":
            onepass.save_quantized(model, FOLDER / f"{name}.safetensors")
    store("outputs", (pixels, outputs))
    weights = [onepass.quantize(pixels, dtype, rotation=4) for dtype in (torch.int8, torch.float8_e4m3fn)]
    (FOLDER / "quantized.pickle").write_bytes(pickle.dumps([(q, onepass.dequantize(q)) for q in weights]))


if __name__ == "__main__":
    with onepass.backend("reference"):
        main()
