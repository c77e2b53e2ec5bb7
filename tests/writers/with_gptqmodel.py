"""GPTQModel calibrates, saves and loads whole models, by GPTQ or AWQ."""

import os

import jobs
import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig


def write(source, target, **options):
    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", pack_impl="original", **options))
    model.quantize([{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in jobs.tokens()])
    model.save(str(target))
    backend = BACKEND.AWQ_TORCH if options.get("quant_method") == "awq" else BACKEND.GPTQ_TORCH
    model = GPTQModel.load(str(target), device="cpu", backend=backend, dtype=torch.float16).model
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "qweight")}
    weights = {f"{name}.weight": jobs.weight_of(layer, layer.in_features) for name, layer in layers.items()}
    if model.config.model_type == "phi3":  # whose joined layer it has cut in two
        halves = [weights.pop(f"model.layers.0.mlp.{half}_proj.weight") for half in ("gate", "up")]
        weights["model.layers.0.mlp.gate_up_proj.weight"] = torch.cat(halves)
    return weights


os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # the least that it starts with, and more than it picks on two cores
torch.compiler.set_stance("force_eager")
jobs.run(write)
