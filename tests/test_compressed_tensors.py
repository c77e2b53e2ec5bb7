"""compressed-tensors' folders, in both directions, against that library and transformers."""

import copy
import json
import os

import pytest
import torch
from processes import python
from safetensors.torch import load_file
from test_checkpoints import DEVICE, FP8, INT8, converted, llama, logits

import onepass
from onepass.checkpoints import export
from onepass.nn import QuantLinear

transformers = pytest.importorskip("transformers")
library = pytest.importorskip("compressed_tensors")
SIZES = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2, vocab_size=32)


def gemma3():
    text = SIZES | dict(num_key_value_heads=2, head_dim=64)
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=16)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"patch_size": 8}, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def neox():
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES)).eval()


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11)
    return transformers.MixtralForCausalLM(config).eval()


def small_llama():
    return llama(torch.get_default_device())


def weights(model):
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLinear)}
    layers |= {
        name: stack for name, stack in model.named_modules() if name.endswith(("experts.gate_up", "experts.down"))
    }
    return {name: onepass.dequantize(layer.weight, torch.float32).cpu() for name, layer in layers.items()}


# Their files


def compress(model, folder, preset, **options):
    """As llm-compressor does. Returns the weight that each layer stands for."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle import fake_quantize

    ignore, wanted = ["lm_head", "re:.*vision_tower.*"], {}
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignore, **options))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.uniform_(0.0005, 0.001)
            wanted[name] = fake_quantize(layer.weight, layer.weight_scale, None, layer.quantization_scheme.weights)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return wanted


def loaded(build, folder):
    with torch.device("meta"):
        model = build()
    return model, onepass.load_quantized(model, folder, device=DEVICE)


@pytest.mark.parametrize("build, theirs", [(gemma3, "language_model.model.layers.0."), (neox, "embed_out.")])
def test_tensors_that_transformers_renames(tmp_path, build, theirs):
    plain = copy.deepcopy(source := build())
    wanted = compress(source, tmp_path, "FP8_DYNAMIC")
    assert any(key.startswith(theirs) for key in load_file(tmp_path / "model.safetensors"))
    model, _ = loaded(build, tmp_path)
    torch.testing.assert_close(weights(model), wanted)
    plain.load_state_dict({f"{name}.weight": weight for name, weight in wanted.items()}, strict=False)
    expected = logits(plain.to(DEVICE))
    assert (logits(model) - expected).norm() < 0.08 * expected.norm()


def test_packed_w8a16(tmp_path):
    wanted = compress(small_llama(), tmp_path, "W8A16")
    assert "model.layers.0.mlp.up_proj.weight_packed" in load_file(tmp_path / "model.safetensors")
    model, _ = loaded(small_llama, tmp_path)
    torch.testing.assert_close(weights(model), wanted)
    assert model.model.layers[0].mlp.up_proj.inputs is None


def test_scales_for_the_kv_cache_are_reported_as_not_used(tmp_path):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    wanted = compress(small_llama(), tmp_path, "FP8_DYNAMIC", kv_cache_scheme=cache)
    model, report = loaded(small_llama, tmp_path)
    torch.testing.assert_close(weights(model), wanted)
    assert "not used" in report.left["model.layers.0.self_attn.k_scale"] and "KV cache" in str(report)


# Our files

KINDS = {
    "fp8": (FP8, {}),
    "int8": (INT8, dict(rotation=None)),
    "static": (FP8, dict(per="tensor", inputs=0.01)),
    "blocks": (FP8, dict(per=(128, 128))),
    "w8a16": (INT8, dict(per=(1, 128), inputs=None)),
    "fp8 weights": (FP8, dict(inputs=None)),
}


def by_hand(attention, mlp):
    model = small_llama()
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            dtype, options = KINDS[mlp if "mlp" in name else attention]
            model.model.set_submodule(name, QuantLinear(layer, dtype, **options))
    return model


_READ = """
import os, sys, torch, transformers
found = {{}}
for name in os.listdir({root!r}):
    folder = os.path.join({root!r}, name)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, about = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(about.values()), (name, about)
    with torch.no_grad():
        logits = model(torch.arange(9)[None]).logits  # which decompresses the weights
    found[name] = logits, {{key: value.data for key, value in model.named_parameters()}}
assert "onepass" not in sys.modules
torch.save(found, {out!r})
"""


def test_plain_transformers_reads_what_we_write(tmp_path, monkeypatch):
    models = {kind: by_hand(kind, kind) for kind in KINDS} | {"mixed": by_hand("fp8", "w8a16")}
    for build in small_llama, gemma3, neox, mixtral:
        onepass.quantize_model(models.setdefault(build.__name__, build()), FP8, min_features=64)
    (root := tmp_path / "models").mkdir()
    monkeypatch.setattr(export, "MAX_SHARD", 400_000)
    for name, model in models.items():
        onepass.save_quantized(model, root / name, format="compressed-tensors")
    assert len(list(root.glob("mixtral/*.safetensors"))) > 1 and (root / "fp8" / "model.safetensors").exists()
    python(_READ.format(root=str(root), out=str(tmp_path / "found.pt")))
    found = torch.load(tmp_path / "found.pt")
    for name, model in models.items():
        (theirs, parameters), ours = found[name], weights(model)
        read = {key: parameters[key + ("_proj" if "experts" in key else ".weight")] for key in ours}
        # transformers 5.17 decompresses experts to bfloat16, whatever the model's type.
        rounded = {key: value.to(read[key].dtype) if "experts" in key else value for key, value in ours.items()}
        torch.testing.assert_close(read, rounded)
        with onepass.backend("reference"), torch.no_grad():
            expected = model(torch.arange(9)[None]).logits
        assert ours and (theirs - expected).norm() < 0.06 * expected.norm(), name
        again, _ = loaded(globals().get(name, small_llama), root / name)
        torch.testing.assert_close(weights(again), ours, rtol=0, atol=0)


def test_a_folder_has_the_names_and_settings_that_vllm_reads(tmp_path):
    onepass.quantize_model(model := mixtral(), FP8, min_features=64)
    (tmp_path / "tokenizer.json").write_text("mine")
    (tmp_path / "model-00001-of-00002.safetensors").write_text("of an earlier save")
    onepass.save_quantized(model, tmp_path, format="compressed-tensors")
    assert set(os.listdir(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (group,), tensors = config["config_groups"].values(), load_file(tmp_path / "model.safetensors")
    preset = library.quantization.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]).model_dump(mode="json")
    assert all(group[part].items() <= preset[part].items() for part in ("weights", "input_activations"))
    expert = "model.layers.0.block_sparse_moe.experts.10.w1"
    assert "lm_head" in config["ignore"] and expert not in config["ignore"] and group["targets"] == ["Linear"]
    assert tensors[expert + ".weight"].dtype == FP8 and tensors[expert + ".weight_scale"].shape[1:] == (1,)
    onepass.quantize_model(model := mixtral(), FP8, min_features=64, skip="experts")
    onepass.save_quantized(model, tmp_path, format="compressed-tensors")
    assert expert in json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert load_file(tmp_path / "model.safetensors")[expert + ".weight"].dtype == torch.float32
    assert tensors["model.layers.0.self_attn.q_proj.weight_scale"].shape == (128, 1)


def test_a_warning_where_vllm_would_join_unlike_layers(tmp_path):
    onepass.quantize_model(model := llama(num_key_value_heads=1), FP8, min_features=128)
    with pytest.warns(UserWarning, match="vLLM joins .*q_proj and .*k_proj"):
        onepass.save_quantized(model, tmp_path, format="compressed-tensors")


def test_a_model_with_peft_adapters_is_refused(tmp_path):
    onepass.quantize_model(model := llama(), FP8, min_features=64)
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="PEFT adapters.*q_proj: merge"):
        onepass.save_quantized(model, tmp_path, format="compressed-tensors")


def test_what_the_format_cannot_say_is_refused_with_what_to_do(tmp_path):
    def made(model, dtype):
        onepass.quantize_model(model, dtype, min_features=64)
        return model

    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=1, n_head=1, vocab_size=8))
    for model, name, words in [
        (made(llama(), INT8), "out", "is rotated.*convert with torch.float8_e4m3fn"),
        (made(llama(), torch.float8_e5m2), "out", "e5m2.*convert with torch.float8_e4m3fn"),
        (made(llama(), "int4"), "out", 'must have 8 bits.*got int4.*format="onepass"'),
        (made(mixtral(), INT8), "out", 'experts must be in e4m3.*skip="experts"'),
        (made(gpt2, FP8), "out", 'Conv1D.*format="onepass"'),
        (converted(), "out", 'transformers model.*format="onepass"'),
        (llama(), "out", "call quantize_model"),
        (made(llama(), FP8), "out.safetensors", "must be a folder"),
    ]:
        with pytest.raises(ValueError, match=words):
            onepass.save_quantized(model, tmp_path / name, format="compressed-tensors")
    with pytest.raises(ValueError, match="format must be .* got 'gguf'"):
        onepass.save_quantized(model, tmp_path, format="gguf")
    assert os.listdir(tmp_path) == []
