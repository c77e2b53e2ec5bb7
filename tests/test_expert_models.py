"""Mixtures of experts in transformers' models: converting, saving and loading them."""

import copy
import json
import pickle

import pytest
import torch
from hub_models import DEVICE, IDS, SMALL, error, language_model, output, varied
from oracles import same_bits
from safetensors.torch import load_file, save_file

import onepass
from onepass.nn import QuantExperts

transformers = pytest.importorskip("transformers")

FP8, INT8 = torch.float8_e4m3fn, torch.int8
MODELS = {
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 32, "num_experts_per_tok": 4},
    "Mixtral": {"num_local_experts": 2, "intermediate_size": 48},
    "Qwen2Moe": {
        "num_experts": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "num_experts_per_tok": 2,
    },
    "GptOss": {"num_local_experts": 2, "intermediate_size": 64, "num_experts_per_tok": 2, "head_dim": 16},
}  # Every token goes to every expert, so that rounding changes no route.


def model_of(name, **options):
    return language_model(name, **MODELS[name] | options)


def mixtures(model):
    return [module for module in model.modules() if isinstance(module, QuantExperts)]


def empty_like(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config)).eval()


@pytest.mark.parametrize("name", MODELS)
def test_models_convert_and_their_routers_stay(name):
    model = model_of(name)
    expected, routers = (
        output(model),
        {key: each.clone() for key, each in model.state_dict().items() if "gate.w" in key or "router" in key},
    )
    report = onepass.quantize_model(model, INT8, **SMALL)
    assert len(mixtures(model)) == 2 and error(output(model), expected) < 0.06
    assert report.swapped["model.layers.0.mlp.experts"].endswith("experts in INT8, rotated in groups of 64")
    assert routers and all(same_bits(model.state_dict()[key], each) for key, each in routers.items())
    assert report.share > 0.85 and "experts" not in " ".join(report.left.values())
    assert all(
        same_bits(output(twin), output(model)) for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    )


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("layout", ["transposed", "interleaved", "no gate", "unusual"])
def test_every_layout_that_the_interface_declares(layout, norm):
    from transformers.integrations.moe import use_experts_implementation

    declared = {
        "is_transposed": layout == "transposed",
        "is_concatenated": layout != "interleaved",
        "has_gate": layout != "no gate",
    }
    try:
        decorate = use_experts_implementation(
            has_bias=True, **declared, **{"has_post_expert_norm": True} if norm else {}
        )
    except TypeError:
        pytest.skip("this transformers has no norm after experts")

    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            up = ("gate_up_proj", 64) if declared["has_gate"] else ("up_proj", 32)
            for (name, rows), cols in (up, 48), (("down_proj", 48), 32):
                shape = (3, cols, rows) if declared["is_transposed"] else (3, rows, cols)
                setattr(self, name, torch.nn.Parameter(torch.empty(shape)))
                setattr(self, name + "_bias", torch.nn.Parameter(torch.zeros(3, rows)))
            self.num_experts, self.act_fn, self.post_expert_norm = (
                3,
                torch.nn.GELU(),
                torch.nn.LayerNorm(48) if norm else None,
            )

        def _apply_gate(self, z):
            gate, up = (z[:, ::2], z[:, 1::2]) if layout == "interleaved" else z.chunk(2, -1)
            return (gate.sin() if layout == "unusual" else self.act_fn(gate)) * up

        def _apply_post_expert_norm(self, rows, experts):
            return self.post_expert_norm(rows) * (1 + experts[:, None])

    config = transformers.PreTrainedConfig(experts_implementation="batched_mm")
    model = varied(torch.nn.ModuleDict({"experts": decorate(Experts)(config)}))
    weights, indices = torch.rand(20, 3, device=DEVICE).topk(2)
    expected = model.experts(x := torch.randn(20, 48, device=DEVICE), indices, weights)
    report = onepass.quantize_model(model, INT8, **SMALL)
    assert error(model.experts(x, indices, weights), expected) < 0.025
    assert ("unfused" in report.swapped["experts"]) == (norm or layout == "unusual")
    assert error(model.experts.in_floats()(x, indices, weights), expected) < 0.025


def test_experts_that_are_left_are_named():
    model = model_of("Qwen3Moe")
    model.model.layers[1].mlp.experts.register_forward_hook(lambda *_: None)
    report = onepass.quantize_model(model, FP8, skip="layers.0.mlp.experts", **SMALL)
    assert [report.left[f"model.layers.{i}.mlp.experts"] for i in range(2)] == [
        "skip has 'layers.0.mlp.experts'",
        "it has hooks",
    ]


def test_a_router_that_is_a_wide_linear_layer_stays():
    model = model_of("Qwen3Moe", num_experts=16)
    model.model.layers[0].mlp.gate = torch.nn.Linear(64, 16)
    assert onepass.quantize_model(model, FP8, **SMALL).left["model.layers.0.mlp.gate"] == "it is a router"


@pytest.mark.parametrize(
    ("name", "dtype"), [("Qwen3Moe", "int8"), ("GptOss", "fp8"), ("GptOss", "nvfp4"), ("Mixtral", "int4")]
)
def test_every_way_to_convert_save_and_load_gives_the_same_bits(name, dtype, tmp_path):
    from onepass.integrations.transformers import OnepassConfig

    (model := model_of(name)).save_pretrained(tmp_path / "floats")
    kind, empty, floats = type(model), empty_like(model), model_of(name)
    model = kind.from_pretrained(tmp_path / "floats").to(DEVICE)
    onepass.quantize_model(model, dtype, **SMALL)
    expected, other = output(model), copy.deepcopy(floats)
    onepass.quantize_model(other, INT8, **SMALL)
    onepass.save_quantized(model, tmp_path / "ours.safetensors")
    for twin in empty, floats, other:
        onepass.load_quantized(twin, tmp_path / "ours.safetensors", device=DEVICE)
        assert same_bits(twin.model.layers[0].mlp.experts.down.scale, mixtures(model)[0].down.scale)
    assert same_bits(output(empty), expected)
    direct = kind.from_pretrained(
        tmp_path / "floats", quantization_config=OnepassConfig(dtype, **SMALL), device_map=DEVICE
    )
    assert same_bits(output(direct), expected)
    direct.save_pretrained(tmp_path / "saved")
    reloaded, about = kind.from_pretrained(tmp_path / "saved", device_map=DEVICE, output_loading_info=True)
    assert same_bits(output(reloaded), expected) and not (about["missing_keys"] or about["unexpected_keys"])
    onepass.load_quantized(again := empty_like(reloaded), tmp_path / "saved", device=DEVICE)
    assert same_bits(output(again), expected)
    assert error(output(reloaded.dequantize()), expected) < 0.2 and not mixtures(reloaded)


def test_offloaded_experts_convert(tmp_path):
    from onepass.integrations.transformers import OnepassConfig

    pytest.importorskip("accelerate")
    (model := model_of("Qwen3Moe")).save_pretrained(tmp_path / "floats")
    onepass.quantize_model(model, INT8, **SMALL)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], DEVICE
    )
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offloaded"}
    later = type(model).from_pretrained(tmp_path / "floats", **options)
    onepass.quantize_model(later, INT8, **SMALL)
    for twin in (
        later,
        type(model).from_pretrained(tmp_path / "floats", quantization_config=OnepassConfig(**SMALL), **options),
    ):
        assert [each.down.codes.is_meta for each in mixtures(twin)] == [False, True]
        assert error(output(twin), output(model)) < 0.02


def test_adapters_before_the_experts_train():
    model = model_of("Qwen3Moe")
    floats, grads = copy.deepcopy(model), []
    onepass.quantize_model(model, INT8, **SMALL)
    for each in model, floats:
        torch.manual_seed(0)
        parameters = onepass.lora.add(each, "v_proj")
        each(IDS, labels=IDS).loss.backward()
        grads.append(parameters[1].grad)
    assert error(*grads) < 0.1


def write_fp8(model, folder, method):
    """A tensor for each expert, as `save_pretrained` writes them. Gives the model with their values."""
    model.save_pretrained(folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for key, weight in list(tensors.items()):
        if ".experts." in key:
            if method == "fp8":
                blocks = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -weight.shape[0] % 128))
                scale = (
                    blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3))
                    / 448
                    * (1 + torch.rand(()))
                )
                spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
            else:
                spread = scale = weight.abs().amax(1, keepdim=True) / 448
            tensors[key], tensors[key + ("_scale_inv" if method == "fp8" else "_scale")] = (
                (weight / spread).to(FP8),
                scale,
            )
            values[key] = tensors[key].float() * spread
    save_file(load_file(folder / "model.safetensors") | values, folder / "model.safetensors", {"format": "pt"})
    exact = type(model).from_pretrained(folder).to(DEVICE)
    scheme = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": scheme | {"strategy": "channel"},
        "input_activations": scheme | {"strategy": "token", "dynamic": True},
    }
    settings = (
        {"weight_block_size": [128, 128]}
        if method == "fp8"
        else {"format": "float-quantized", "config_groups": {"g": group}}
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": method, **settings}})
    )
    save_file(tensors, folder / "model.safetensors")
    return exact


@pytest.mark.parametrize(
    ("name", "method", "sizes"),
    [
        ("Qwen3Moe", "fp8", {"moe_intermediate_size": 128, "hidden_size": 256, "num_experts": 11}),
        ("Mixtral", "fp8", {"intermediate_size": 144}),
        ("Mixtral", "compressed-tensors", {}),
    ],
)
def test_files_with_a_tensor_for_each_expert_are_stacked(name, method, sizes, tmp_path):
    exact = write_fp8(model_of(name, **sizes), tmp_path, method)
    converted = model_of(name, **sizes)
    onepass.quantize_model(converted, INT8, skip="self_attn", **SMALL)
    for model in empty_like(exact), converted:
        report = onepass.load_quantized(model, tmp_path, device=DEVICE)
        assert "experts in FP8" in report.swapped["model.layers.1.mlp.experts"]
        for ours, theirs in zip(mixtures(model), (layer.mlp.experts for layer in exact.model.layers), strict=True):
            assert torch.equal(onepass.dequantize(ours.gate_up.weight), theirs.gate_up_proj)
            assert torch.equal(onepass.dequantize(ours.down.weight), theirs.down_proj)
        assert output(model).isfinite().all()


@pytest.mark.parametrize("fault", ["expert", "scale", "shape"])
def test_a_file_that_lacks_part_of_an_expert_is_refused_and_changes_nothing(fault, tmp_path):
    write_fp8(model := model_of("Qwen3Moe"), tmp_path, "fp8")
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.experts.3.down_proj.weight"
    scale = tensors.pop(key + "_scale_inv")
    if fault == "expert":
        del tensors[key]
    elif fault == "shape":
        tensors[key + "_scale_inv"] = scale.repeat(2, 1)
    save_file(tensors, tmp_path / "model.safetensors")
    before = output(model)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.\d\.down_proj"):
        onepass.load_quantized(model, tmp_path)
    assert same_bits(output(model), before) and not mixtures(model)


def test_gpt_oss_files_give_the_weights_that_transformers_decodes(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (exact := model_of("GptOss").bfloat16()).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        E, K, N = tensors.pop(key).shape
        blocks = tensors[key + "_blocks"] = torch.randint(256, (E, N, K // 32, 16), dtype=torch.uint8)
        scales = tensors[key + "_scales"] = torch.randint(120, 124, (E, N, K // 32), dtype=torch.uint8)
        exact.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales).to(DEVICE)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    onepass.load_quantized(model := empty_like(exact).bfloat16(), tmp_path, device=DEVICE)
    for ours, layer in zip(mixtures(model), exact.model.layers, strict=True):
        assert ours.down.weight.format.name == "mxfp4"
        assert all(
            torch.equal(each, layer.mlp.experts.get_parameter(key)) for key, each in ours.in_floats().named_parameters()
        )
    assert error(output(model), output(exact)) < 0.04
