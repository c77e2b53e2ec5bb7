"""Other people's files, whose names and layouts are not the model's, and models that need more than a file holds."""

import json
import re

import pytest
import torch
from conftest import GPU
from safetensors.torch import load_file, save_file
from test_checkpoints import DEVICE, FP8, INT8, K, N, check_loads, codes, descriptor, foreign, quantize, refused
from torch import nn
from torch.nn import functional as F

import onepass
from onepass.nn import QuantLinear


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def on_meta(build):
    with torch.device("meta"):
        return build().eval()


def values(model):
    """Its state, with each 8-bit weight dequantised."""
    state = {key: tensor.detach().cpu() for key, tensor in model.named_parameters() if not key.endswith("codes")}
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLinear)}
    return state | {f"{name}.weight": onepass.dequantize(layer.weight).cpu() for name, layer in layers.items()}


# ComfyUI's files, into diffusers' models


def flux():
    sizes = dict(num_attention_heads=2, attention_head_dim=64, joint_attention_dim=32, pooled_projection_dim=32)
    return pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, axes_dims_rope=(16, 24, 24), **sizes
    )


def flux_layout():
    """Each module as Black Forest Labs names it, with the modules of diffusers' model that it holds in turn."""
    one, two = "single_transformer_blocks.0.", "transformer_blocks.0."
    layout = {"img_in": ["x_embedder"], "txt_in": ["context_embedder"], "final_layer.linear": ["proj_out"]}
    layout["final_layer.adaLN_modulation.1"] = ["norm_out.linear"]
    for theirs, ours in ("time_in", "timestep_embedder"), ("vector_in", "text_embedder"):
        layout[f"{theirs}.in_layer"] = [f"time_text_embed.{ours}.linear_1"]
        layout[f"{theirs}.out_layer"] = [f"time_text_embed.{ours}.linear_2"]
    for theirs, ours in {
        "img_mod.lin": "norm1.linear",
        "txt_mod.lin": "norm1_context.linear",
        "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
        "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
        "img_attn.norm.query_norm": "attn.norm_q",
        "img_attn.norm.key_norm": "attn.norm_k",
        "txt_attn.norm.query_norm": "attn.norm_added_q",
        "txt_attn.norm.key_norm": "attn.norm_added_k",
        "img_attn.proj": "attn.to_out.0",
        "txt_attn.proj": "attn.to_add_out",
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
    }.items():
        layout[f"double_blocks.0.{theirs}"] = [two + name for name in ours.split()]
    for theirs, ours in {
        "modulation.lin": "norm.linear",
        "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
        "linear2": "proj_out",
        "norm.query_norm": "attn.norm_q",
        "norm.key_norm": "attn.norm_k",
    }.items():
        layout[f"single_blocks.0.{theirs}"] = [one + name for name in ours.split()]
    return layout


def as_flux_ships(state):
    found = {}
    for name, parts in flux_layout().items():
        for leaf in [leaf for leaf in ("weight", "bias") if f"{parts[0]}.{leaf}" in state]:
            tensor = torch.cat([state[f"{part}.{leaf}"] for part in parts])
            tensor = tensor.roll(len(tensor) // 2, 0) if "adaLN" in name else tensor  # shift comes before scale there
            found[f"{name}.{'scale' if name.endswith('_norm') else leaf}"] = tensor
    return found


def wan():
    sizes = dict(num_attention_heads=2, attention_head_dim=24, text_dim=16, freq_dim=16, ffn_dim=64, rope_max_seq_len=8)
    return pytest.importorskip("diffusers").WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes)


def as_wan_ships(state):
    renames = {
        r"condition_embedder\.(\w+)_embedder\.linear_(\d)": lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}",
        r"condition_embedder\.time_proj": "time_projection.1",
        r"attn(\d)": lambda m: ["self_attn", "cross_attn"][int(m[1]) - 1],
        r"to_(q|k|v|o)(ut\.0)?": r"\1",
        r"^scale_shift_table": "head.modulation",
        "scale_shift_table": "modulation",
        "proj_out": "head.head",
        r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
        "norm2": "norm3",
    }
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def in_8_bits(state, form):
    """The tensors of a ComfyUI file, with its matrices quantised by comfy-kitchen; and the values that it holds."""
    layouts, tensors, held = pytest.importorskip("comfy_kitchen.tensor"), {}, {}
    for key, tensor in state.items():
        name = key.removesuffix(".weight")
        if form == "cast":
            tensors[key], held[key] = tensor.to(FP8), tensor.to(FP8).float()
        elif name == key or tensor.dim() != 2:
            tensors[key] = held[key] = tensor
        else:
            options = dict(per_channel=True, convrot=True, convrot_groupsize=16) if form == "convrot" else {}
            layout = "TensorWiseINT8Layout" if options else "TensorCoreFP8Layout"
            weight = layouts.QuantizedTensor.from_float(tensor, layout, **options)
            stored, held[key] = weight.state_dict(key), weight.dequantize()
            if form == "scaled_fp8":
                stored = {key: stored[key], f"{name}.scale_weight": stored[key + "_scale"]}
            else:
                stored[f"{name}.comfy_quant"] = descriptor(format="int8_tensorwise" if options else form, **options)
            tensors |= stored
    return tensors | ({"scaled_fp8": torch.zeros(0, dtype=FP8)} if form == "scaled_fp8" else {}), held


@pytest.mark.parametrize("form", ["float8_e4m3fn", "scaled_fp8", "convrot", "cast"])
@pytest.mark.parametrize("build, shipped", [(flux, as_flux_ships), (wan, as_wan_ships)])
def test_a_comfyui_file_loads_into_diffusers_model_in_8_bits(path, build, shipped, form):
    source = build()
    state = {key: torch.randn_like(tensor) / 8 for key, tensor in source.state_dict().items()}
    tensors, held = in_8_bits(shipped(state), form)
    prefix = "model.diffusion_model." * (form in ("convrot", "cast"))
    tensors = {prefix + key: tensor for key, tensor in (tensors | {"__index_timestep_zero__": torch.zeros(0)}).items()}
    save_file(tensors | ({"vae.decoder.weight": torch.ones(1)} if prefix else {}), path)
    report = onepass.load_quantized(model := on_meta(build), path, device=DEVICE)
    linear = [name for name, layer in source.named_modules() if isinstance(layer, nn.Linear)]
    assert all(model.get_submodule(name).codes.dtype == (INT8 if form == "convrot" else FP8) for name in linear)
    torch.testing.assert_close(shipped(values(model)), held)
    assert "not used" in report.left["__index_timestep_zero__"]
    for name, buffer in source.named_buffers():
        assert torch.equal(model.get_buffer(name).cpu(), buffer)


def test_a_converted_flux_gives_the_output_of_its_floats(path):
    source = flux().eval().to(DEVICE)
    save_file(in_8_bits(as_flux_ships({k: v.cpu() for k, v in source.state_dict().items()}), "float8_e4m3fn")[0], path)
    onepass.load_quantized(model := on_meta(flux), path, device=DEVICE)
    with torch.device(DEVICE), torch.no_grad():
        inputs = torch.randn(1, 6, 16), torch.randn(1, 3, 32), torch.randn(1, 32), torch.ones(1)
        ours, theirs = (each(*inputs, torch.rand(6, 3) * 0, torch.zeros(3, 3)).sample for each in (model, source))
    assert (ours - theirs).norm() < 0.12 * theirs.norm()


def test_blocks_of_scales_follow_the_rows_of_a_joined_layer(path):
    tensors, name = as_flux_ships(flux().state_dict()), "single_blocks.0.linear1.weight"
    weight, scale = (torch.randn(7 * 128, 128) * 30).to(FP8), torch.rand(7, 1)
    save_file(tensors | {name: weight, name + "_scale_inv": scale}, path)
    onepass.load_quantized(model := on_meta(flux), path)
    assert model.single_transformer_blocks[0].attn.to_k.codes.dtype == FP8
    assert torch.equal(as_flux_ships(values(model))[name], weight.float() * scale.repeat_interleave(128, 0))


def test_files_that_do_not_fit_a_diffusers_model(path):
    tensors, name = as_flux_ships(flux().state_dict()), "double_blocks.0.img_attn.qkv."
    scaled = in_8_bits(tensors, "float8_e4m3fn")[0]
    for given, words in [
        (as_wan_ships(wan().state_dict()), ["diffusers cannot convert", "FluxTransformer2DModel"]),
        (tensors | {name + "weight": scaled[name + "weight"]}, [name + "weight", "it was scaled"]),
        (scaled | {name + "pre_quant_scale": torch.ones(128)}, ["pre_quant_scale is unexpected"]),
        (scaled | {name + "weight_scale": torch.ones(5)}, [name + "weight_scale must have shape"]),
    ]:
        save_file(given, path)
        refused(path, *words, model=flux())


def test_qwen_image_on_the_meta_device(path):
    def build():
        sizes = dict(num_attention_heads=1, attention_head_dim=16, joint_attention_dim=16, axes_dims_rope=(8, 4, 4))
        return pytest.importorskip("diffusers").QwenImageTransformer2DModel(num_layers=1, in_channels=16, **sizes)

    onepass.quantize_model(source := build(), FP8, min_features=16)
    onepass.save_quantized(source, path)
    model, before = on_meta(build), torch.get_rng_state()
    onepass.load_quantized(model, path)
    assert torch.equal(model.pos_embed.pos_freqs, source.pos_embed.pos_freqs) and torch.equal(
        before, torch.get_rng_state()
    )
    torch.testing.assert_close(values(model), values(source), rtol=0, atol=0)


def test_a_tensor_that_no_file_holds_and_no_library_rebuilds_gets_advice(path):
    onepass.save_quantized(model := nn.Linear(2, 2), path)
    model.table = torch.ones(2, device="meta")
    with pytest.raises(ValueError, match=r"table must not be on the meta device.*init_empty_weights\(\)"):
        onepass.load_quantized(model, path)


# transformers' models


def test_experts_that_transformers_stacks_keep_their_order(tmp_path):
    from test_compressed_tensors import mixtral

    mixtral().save_pretrained(tmp_path)
    tensors, floats = load_file(path := tmp_path / "model.safetensors"), {}
    for key, tensor in list(tensors.items()):
        if ".experts." in key or "_proj" in key:
            scale = torch.rand(()) / 1000 + 0.001
            tensors[key], tensors[key + "_scale"] = (tensor / scale).to(FP8), scale
        floats[key] = tensors[key].float() * tensors.get(key + "_scale", 1)
    save_file(tensors, path)
    report = onepass.load_quantized(model := on_meta(mixtral), tmp_path)
    save_file(floats, other := tmp_path / "floats", {"format": "pt"})
    other.replace(path)
    assert not [name for name in report.left if "experts" in name]
    for layer in model.model.layers:
        layer.mlp.experts = layer.mlp.experts.in_floats()
    torch.testing.assert_close(values(model), values(type(model).from_pretrained(tmp_path)))
    assert isinstance(model.model.layers[0].self_attn.q_proj, QuantLinear)


def _converts_with_its_own_head(source, tmp_path, *options):
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    assert quantize(source, tmp_path / "out", "--dtype", "int8", *options)[0] == 0
    model = on_meta(lambda: AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(tmp_path / "out")))
    onepass.load_quantized(model, tmp_path / "out")
    wanted = AutoModelForSeq2SeqLM.from_pretrained(source)
    assert torch.equal(model.lm_head.weight, wanted.lm_head.weight) and not torch.equal(
        model.lm_head.weight, model.shared.weight
    )
    assert model.encoder.embed_tokens.weight is model.decoder.embed_tokens.weight is model.shared.weight
    return model


def test_a_head_that_differs_though_the_configuration_says_tied(tmp_path):
    library = pytest.importorskip("transformers")
    config = library.T5Config(d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1, vocab_size=16)
    library.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    tensors = load_file(path := tmp_path / "in" / "model.safetensors") | {"lm_head.weight": torch.randn(16, 64)}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path, {"format": "pt"})
    _converts_with_its_own_head(tmp_path / "in", tmp_path, "--min-features", 64)


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="it downloads a model")
def test_flan_t5_answers_after_the_command(tmp_path):
    model = _converts_with_its_own_head("google/flan-t5-small", tmp_path)
    words = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = words("translate English to German: How old are you?", return_tensors="pt")
    assert "Wie" in words.decode(model.generate(**prompt, max_new_tokens=8)[0])


# The Hub


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder of "someone/model" in a download cache, with the Hub out of reach."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root, commit = tmp_path / "models--someone--model", "0" * 40
    for folder in root / "refs", root / "snapshots" / commit:
        folder.mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    return root / "snapshots" / commit


def test_a_name_on_the_hub_with_a_folder_or_file_after_it(repository):
    models = {name: nn.Sequential(QuantLinear(nn.Linear(8, 8))) for name in ("", "/part", "/part/other.safetensors")}
    for name, model in models.items():
        onepass.save_quantized(model, f"{repository}{name}" + "/" * ("." not in name))
    for name, model in models.items():
        onepass.load_quantized(other := nn.Sequential(nn.Linear(8, 8)), "someone/model" + name)
        torch.testing.assert_close(values(other), values(model))
    for name, options, words in [
        ("someone/else", {}, "no such file, and the Hub"),
        ("someone/model", {"revision": "v2"}, "no such file, and the Hub"),
        ("someone/model/absent", {}, "must hold quantized.safetensors"),
        ("folder/typo.safetensors", {}, "No such file"),
    ]:
        with pytest.raises(FileNotFoundError, match=words):
            onepass.load_quantized(other, name, **options)


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="it downloads a model")
def test_a_real_repository_whose_names_lack_the_models_prefix():
    library, name = pytest.importorskip("transformers"), "google-bert/bert-base-uncased"
    model = on_meta(lambda: library.BertForPreTraining(library.AutoConfig.from_pretrained(name)))
    onepass.load_quantized(model, name)
    torch.testing.assert_close(values(model), values(library.BertForPreTraining.from_pretrained(name)))


# Further formats and layers


@pytest.mark.parametrize(
    "algorithm, shape, inputs",
    [("FP8", (), "stored"), ("FP8_PER_CHANNEL_PER_TOKEN", (N,), "row"), ("FP8_PB_WO", (2, 1, 2, 1), None)],
)
def test_modelopt(path, algorithm, shape, inputs):
    weight, scale = codes(), torch.rand(shape) + 0.5
    layer = {"weight": weight, "weight_scale": scale, "k_scale": torch.tensor(1.0)}
    layer |= {"input_scale": torch.tensor(0.02)} if inputs == "stored" else {}
    tensors = foreign(path, layer, config={"quant_method": "modelopt", "quant_algo": algorithm})
    each = torch.kron(scale.view(2, 2), torch.ones(128, 128))[:N] if inputs is None else scale.reshape(-1, 1)
    check_loads(path, tensors, weight.float() * each, inputs)
    path.with_name("config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}})
    )
    refused(path, "quant_algo", "W4A8_AWQ")


def test_e8m0_scales_stored_as_bytes(path):
    layer = {"weight": codes(), "weight_scale_inv": torch.tensor([[127, 120], [130, 126]], dtype=torch.uint8)}
    each = torch.kron(torch.tensor([[1, 2**-7], [8, 0.5]]), torch.ones(128, 128))[:N]
    check_loads(path, foreign(path, layer), layer["weight"].float() * each)
    foreign(path, layer | {"weight_scale_inv": torch.full((2, 2), 255, dtype=torch.uint8)})
    refused(path, "weight_scale_inv must be finite")


def _cast(layer, x):
    return F.linear(x, layer.weight.to(device=x.device, dtype=x.dtype, copy=True), bias=layer.bias.to(x.dtype))


@pytest.mark.parametrize(
    "forward, plain",
    [
        (_cast, True),
        (lambda layer, x: nn.Linear.forward(layer, x.float()).type_as(x), True),
        (lambda layer, x: _cast(layer, x) * 2, False),
        (lambda layer, x: _cast(layer, x).relu_(), False),
        (lambda layer, x: F.linear(x, layer.weight), False),
        (lambda layer, x: F.linear(x, layer.weight.abs(), layer.bias), False),
        (lambda layer, x: _cast(layer, x.to(torch.int8).float()), False),
        (lambda layer, x: _cast(layer, x) if x.sum() > 0 else x, False),
    ],
)
def test_a_subclass_of_linear_gets_8_bits_if_it_only_casts(path, forward, plain):
    model = nn.Sequential(type("Custom", (nn.Linear,), {"forward": forward})(K, N))
    save_file({"0.weight": (weight := codes()), "0.weight_scale": torch.tensor(0.5), "0.bias": torch.ones(N)}, path)
    report = onepass.load_quantized(model, path)
    assert isinstance(model[0], QuantLinear) == plain == ("0" not in report.left)
    assert torch.equal(values(model)["0.weight"], weight.float() / 2)
