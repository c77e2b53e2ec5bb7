"""AutoGPTQ calibrates, packs and decodes each layer. Its wrapper for whole models needs transformers 4."""

import importlib.util
import json
import sys

import jobs
import torch
from transformers import AutoModelForCausalLM

sys.modules["auto_gptq"] = importlib.util.module_from_spec(importlib.util.find_spec("auto_gptq"))  # without the wrapper
torch.cuda.synchronize = lambda: None  # which it calls on any device


def packed(linear, group_size, sym, desc_act):
    from auto_gptq.nn_modules.qlinear import qlinear_cuda, qlinear_cuda_old
    from auto_gptq.quantization import GPTQ

    solver, (N, K) = GPTQ(linear), linear.weight.shape
    solver.quantizer.configure(4, perchannel=True, sym=sym, mse=False)
    solver.add_batch(torch.randn(4 * K, K) * torch.rand(K), None)
    scale, zero, g_idx = solver.fasterquant(group_size=group_size, actorder=desc_act)
    layer = (qlinear_cuda if desc_act else qlinear_cuda_old).QuantLinear(4, group_size, K, N, linear.bias is not None)
    layer.pack(linear, scale, zero, g_idx)
    return layer


def write(source, target, **options):
    model = AutoModelForCausalLM.from_pretrained(source)
    layers = {name: packed(layer, **options) for name, layer in model.named_modules() if name.endswith("_proj")}
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    model.save_pretrained(target)
    (target / "quantize_config.json").write_text(json.dumps({"bits": 4} | options))
    return {f"{name}.weight": jobs.weight_of(layer, layer.infeatures) for name, layer in layers.items()}


with torch.no_grad():
    jobs.run(write)
