"""AutoAWQ rounds, packs and decodes each layer. Its calibration of whole models needs transformers 4."""

from types import SimpleNamespace

import jobs
import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from transformers import AutoModelForCausalLM


def packed(linear, group_size):
    settings = SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight.data)
    return WQLinear_GEMM.from_linear(linear, 4, group_size, False, scales.T.contiguous(), zeros.T.contiguous())


def write(source, target, group_size):
    model = AutoModelForCausalLM.from_pretrained(source)
    layers = {name: packed(layer, group_size) for name, layer in model.named_modules() if name.endswith("_proj")}
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    model.config.quantization_config = AwqConfig(q_group_size=group_size).to_transformers_dict()
    model.save_pretrained(target)
    return {
        f"{name}.weight": dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group_size).T
        for name, layer in layers.items()
    }


with torch.no_grad():
    jobs.run(write)
