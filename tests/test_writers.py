"""Files that GPTQModel, AutoGPTQ, AutoAWQ and ModelOpt write must give the weights that those libraries decode.

`make test-writers` installs them. They run in processes of their own, from `writers/`.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hub_models import DEVICE, error, language_model, output, word_tokenizer

import onepass
from onepass.models import experts
from onepass.nn import QuantExperts, QuantLinear

pytestmark = pytest.mark.writers

LIBRARIES = Path(sys.prefix, "writers")
TWO = {"num_experts_per_tok": 2}
MODELS = {
    "Llama": {},
    "Qwen2": {},  # with biases
    "Phi3": {},  # with joined layers
    "Mixtral": TWO | {"num_local_experts": 2},
    "Qwen3Moe": TWO | {"num_experts": 2, "moe_intermediate_size": 128},
    "GptOss": TWO | {"num_local_experts": 2, "head_dim": 32},  # whose experts are stored as one tensor
}
ASYMMETRIC, AWQ = {"sym": False, "group_size": 32}, {"quant_method": "awq", "format": "gemm", "group_size": 64}
# By library and name: the model, the writer's options, and what the report must have.
CASES = {
    ("gptqmodel", "version 1"): ("Qwen2", {}, "INT4 in groups of 128"),
    ("gptqmodel", "zero points that borrow"): ("Llama", ASYMMETRIC, "INT4 in groups of 32"),
    ("gptqmodel", "version 1 with g_idx"): ("Phi3", ASYMMETRIC | {"desc_act": True}, "INT4 in groups of 32"),
    ("gptqmodel", "version 2"): ("Llama", ASYMMETRIC | {"format": "gptq_v2", "desc_act": True}, "INT4 in groups of 32"),
    ("gptqmodel", "whole rows"): ("Llama", {"group_size": -1, "act_group_aware": False}, "INT4 in groups of 128"),
    ("gptqmodel", "experts"): ("Qwen3Moe", ASYMMETRIC, "2 experts in INT4"),
    ("gptqmodel", "dynamic"): (
        "Llama",
        {"dynamic": {"-:.*o_proj": {}, "+:.*down_proj": {"group_size": 64}, ".*(up|down)_proj": {"bits": 8}}},
        "INT4 in groups of 64",
    ),
    ("gptqmodel", "8 bits"): ("Qwen2", {"bits": 8}, "INT8"),
    ("gptqmodel", "8 bits with zero points"): ("Llama", ASYMMETRIC | {"bits": 8, "desc_act": True}, "dequantised"),
    ("gptqmodel", "head"): ("Llama", {"lm_head": True}, "dequantised"),
    ("gptqmodel", "AWQ"): ("Llama", AWQ | {"sym": False}, "INT4 in groups of 64"),
    ("gptqmodel", "symmetric AWQ"): ("Llama", AWQ | {"sym": True}, "INT4 in groups of 64"),
    ("autogptq", "zero points"): ("Qwen2", ASYMMETRIC | {"desc_act": False}, "INT4 in groups of 32"),
    ("autogptq", "g_idx"): ("Llama", {"sym": True, "group_size": 128, "desc_act": True}, "INT4 in groups of 128"),
    ("autoawq", "groups of 128"): ("Qwen2", {"group_size": 128}, "INT4 in groups of 128"),
    ("autoawq", "groups of 32"): ("Phi3", {"group_size": 32}, "INT4 in groups of 32"),
    ("modelopt", "NVFP4"): ("Qwen2", {"preset": "NVFP4_DEFAULT_CFG", "cache": "FP8_AFFINE_KV_CFG"}, "NVFP4"),
    ("modelopt", "W4A16"): ("Phi3", {"preset": "W4A16_NVFP4_CFG"}, "NVFP4"),
    ("modelopt", "groups of 32"): ("Llama", {"preset": "NVFP4_MLP_WEIGHT_ONLY_CFG"}, "NVFP4"),
    ("modelopt", "NVFP4 with FP8"): ("Llama", {"preset": "W4A8_NVFP4_FP8_CFG"}, "NVFP4"),
    ("modelopt", "experts"): ("Qwen3Moe", {"preset": "NVFP4_DEFAULT_CFG"}, "2 experts in NVFP4"),
    ("modelopt", "stacked experts"): ("GptOss", {"preset": "NVFP4_MLP_ONLY_CFG"}, "2 experts in NVFP4"),
    ("modelopt", "mixed"): ("Mixtral", {"preset": "NVFP4_DEFAULT_CFG", "attention": "FP8_DEFAULT_CFG"}, "FP8"),
    ("modelopt", "MXFP4"): ("Llama", {"preset": "MXFP4_DEFAULT_CFG"}, "MXFP4"),
    ("modelopt", "MXFP4 weights"): ("Llama", {"preset": "MXFP4_MLP_WEIGHT_ONLY_CFG"}, "MXFP4"),
    ("modelopt", "MXFP4 with FP8"): ("Llama", {"preset": "W4A8_MXFP4_FP8_CFG"}, "MXFP4"),
    ("modelopt", "MXFP8"): ("Llama", {"preset": "MXFP8_DEFAULT_CFG"}, "MXFP8"),
    ("modelopt", "FP8"): ("Llama", {"preset": "FP8_DEFAULT_CFG", "cache": "FP8_KV_CFG"}, "FP8"),
    ("modelopt", "FP8 by rows"): ("Llama", {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}, "FP8"),
    ("modelopt", "FP8 in blocks"): ("Llama", {"preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}, "FP8"),
}


def save_source(folder, name, options):
    model = language_model(name, hidden_size=128, intermediate_size=256, num_hidden_layers=1, **MODELS[name])
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):  # rows whose zero points are the least and the most
            layer.weight.data[3::16].abs_().add_(0.1)
            layer.weight.data[5::16].abs_().add_(0.1).neg_()
    model.half().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    (folder / "options.json").write_text(json.dumps(options))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def by(library):
        """One process writes all of a library's cases, as its start takes longer than they do."""
        if library == "autogptq" and not (LIBRARIES / "auto_gptq").exists():
            pytest.skip("AutoGPTQ has no wheel for this Python")
        root, cases = tmp_path_factory.mktemp(library), [case for each, case in CASES if each == library]
        torch.manual_seed(0)
        for case in cases:
            save_source(root / case, *CASES[library, case][:2])
        command = [sys.executable, Path(__file__).parent / "writers" / f"with_{library}.py", *cases]
        environment = os.environ | {"PYTHONPATH": str(LIBRARIES), "CUDA_VISIBLE_DEVICES": ""}
        return root, subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)

    return by


def weights_of(model):
    """Those that are held as codes, under the names and in the layouts of the model in floats."""
    for name, module in model.named_modules():
        if isinstance(module, QuantLinear):
            yield f"{name}.weight", module.weight, lambda floats: floats
        elif isinstance(module, QuantExperts):
            for role, layout in experts.layouts(module).items():
                stack = getattr(module, role).weight
                yield f"{name}.{layout.name}", stack, lambda floats, layout=layout: layout.rows(layout.matrices(floats))


@pytest.mark.parametrize(
    ("library", "case"), [pytest.param(*key, marks=pytest.mark.xdist_group(key[0])) for key in CASES]
)
def test_a_file_gives_the_weights_that_its_library_decodes(written, library, case):
    root, process = written(library)
    assert (root / case / "decoded").exists(), process.stderr[-3000:]
    from transformers import AutoConfig, AutoModelForCausalLM

    from onepass.integrations.transformers import OnepassConfig

    folder, options = root / case / "quantized", {"dtype": torch.float32, "device_map": DEVICE}
    theirs = AutoModelForCausalLM.from_pretrained(root / case / "decoded", **options)
    config = AutoConfig.from_pretrained(folder)
    if library != "modelopt":  # whose files need nothing said
        config.quantization_config = OnepassConfig().to_dict()
    ours, about = AutoModelForCausalLM.from_pretrained(folder, config=config, output_loading_info=True, **options)
    report = ours.hf_quantizer.report
    assert not any(about.values())
    assert any(CASES[library, case][2] in each for each in (report.swapped | report.left).values())

    floats = theirs.state_dict()
    for key, weight, laid_out in weights_of(ours):
        got, true = onepass.dequantize(weight, torch.float32), laid_out(floats.pop(key))
        if library == "modelopt":  # which multiplies the two scales first
            torch.testing.assert_close(got, true, rtol=3e-7, atol=0)
        else:  # which decode in float16
            assert torch.equal(got.half(), true.half()), key
    for key, got in ours.named_parameters():
        assert key not in floats or torch.equal(got.half(), floats[key].half()), key
    rounds_inputs = any(getattr(module, "inputs", None) for module in ours.modules())
    assert error(output(ours), output(theirs)) < (0.15 if rounds_inputs else 0.02)

    with torch.device("meta"):
        direct = AutoModelForCausalLM.from_config(theirs.config).eval()
    onepass.load_quantized(direct, folder, device=DEVICE)
    assert torch.equal(output(direct), output(ours))
