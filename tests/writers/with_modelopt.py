"""ModelOpt calibrates and exports whole models, and its tensor types decode what is in the file."""

import copy

import jobs
import torch
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def decoded(codes, scale, outer, shape):
    if scale.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
        return kind(shape, torch.float32, codes).dequantize(scale=scale, block_sizes={-1: 32}).view(shape)
    if codes.dtype == torch.uint8:
        group = {-1: shape[-1] // scale.shape[-1]}
        tensor = qtensor.NVFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=outer, block_sizes=group)
    tensor = qtensor.FP8QTensor(shape, torch.float32, codes)
    if scale.dim() == 4:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale.view(-1, 1))


def write(source, target, preset, attention=None, cache=None):
    """`attention` is another preset, for those layers, and `cache` one for the KV cache."""
    config = copy.deepcopy(getattr(quantization, preset))
    for rule in getattr(quantization, attention)["quant_cfg"] if attention else ():
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(rule | {"quantizer_name": "*self_attn" + rule["quantizer_name"]})
    config["quant_cfg"] += getattr(quantization, cache)["quant_cfg"] if cache else []
    model = AutoModelForCausalLM.from_pretrained(source)
    quantization.quantize(model, config, lambda model: model(jobs.tokens()))
    export_hf_checkpoint(model, export_dir=target)

    stored, weights = load_file(target / jobs.WEIGHTS), {}
    for key, floats in load_file(source / jobs.WEIGHTS).items():
        if floats.dim() == 3:  # experts, as (inputs, outputs)
            codes, scale = stored[key].mT.contiguous(), stored[key + "_weight_scale"].mT.contiguous()
            weights[key] = decoded(codes, scale, stored.get(key + "_weight_scale_2"), floats.mT.shape).mT
        elif key + "_scale" in stored:
            weights[key] = decoded(stored[key], stored[key + "_scale"], stored.get(key + "_scale_2"), floats.shape)
    return weights


jobs.run(write)
