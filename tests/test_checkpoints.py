"""Saving and loading: our own format, other libraries', damaged files, and the command."""

import copy
import json
import os
import re
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from conftest import GPU
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import onepass
from onepass.checkpoints import patterns
from onepass.cli import app
from onepass.nn import QuantLinear

DEVICE = "cuda" if GPU else "cpu"
FP8, INT8 = torch.float8_e4m3fn, torch.int8
N, K = 160, 256


def network(device=DEVICE):
    with torch.device(device):
        return nn.Sequential(nn.Linear(K, N), nn.LayerNorm(N), nn.Linear(N, 8))


def converted(dtype=FP8, **options):
    model = network()
    model[0] = QuantLinear(model[0], dtype, **options)
    return model


def llama(device=DEVICE, **changes):
    library = pytest.importorskip("transformers")
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2, vocab_size=32)
    with torch.device(device):
        return library.LlamaForCausalLM(library.LlamaConfig(**sizes, **{"tie_word_embeddings": True} | changes)).eval()


@torch.no_grad()
def logits(model):
    return model(torch.arange(9, device=DEVICE)[None]).logits


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(
        a[key].dtype == b[key].dtype and torch.equal(a[key].float(), b[key].float()) for key in a
    )


def refused(path, *words, model=None):
    model = network() if model is None else model
    before, parts = copy.deepcopy(model), [*model.modules(), *model.parameters()]
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        onepass.load_quantized(model, path)
    for word in (str(path if path.is_dir() else path.parent), *words):
        assert word in str(caught.value)
    assert all(a is b for a, b in zip(parts, [*model.modules(), *model.parameters()], strict=True))
    assert same_state(model, before)


def rewrite(path, tensors=(), about=()):
    with safe_open(path, "pt") as file:
        metadata = {"onepass": json.dumps(json.loads(file.metadata()["onepass"]) | dict(about))}
    tensors = {key: value.clone() for key, value in (load_file(path) | dict(tensors)).items() if value is not None}
    save_file(tensors, path, metadata)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


# Our own format


@pytest.mark.parametrize("inputs, scale", [("row", 0.01), (0.01, None)])
def test_an_input_scale_that_was_assigned_or_removed_is_saved_so(path, inputs, scale):
    model, x = converted(inputs=inputs), torch.randn(3, K, device=DEVICE)
    model[0].input_scale = scale and torch.tensor(scale, device=DEVICE)
    onepass.save_quantized(model, path)
    onepass.load_quantized(other := network(), path)
    assert same_state(model, other) and torch.equal(model(x), other(x))


def test_a_version_1_file_spelled_out_by_hand(path):
    about = """{"version": 1, "fused": false, "tied": {"c.weight": "b.weight"}, "layers": {
        "a": {"per": "row", "inputs": "row", "rotation": 4, "dtype": "float32"},
        "d": {"per": "tensor", "inputs": "stored", "rotation": null, "dtype": "float32"}}}"""
    tensors = {
        "a.scale": ("F32", [2, 1], struct.pack("<2f", 0.5, 2)),
        "a.bias": ("F32", [2], struct.pack("<2f", 1, -1)),
        "b.weight": ("F32", [1, 2], struct.pack("<2f", 3, 4)),
        "d.scale": ("F32", [], struct.pack("<f", 0.25)),
        "d.input_scale": ("F32", [], struct.pack("<f", 2)),
        "a.codes": ("I8", [2, 4], struct.pack("8b", 4, 0, 0, 0, 1, 1, 1, -1)),
        "d.codes": ("F8_E4M3", [1, 2], bytes([0x38, 0xC0])),  # 1 and -2
    }
    header, data = {"__metadata__": {"format": "pt", "onepass": about}}, b""
    for key, (dtype, shape, values) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    with torch.device("meta"):
        model = nn.ModuleDict({"a": nn.Linear(4, 2)} | {name: nn.Linear(2, 1, bias=False) for name in "bcd"})
    onepass.load_quantized(model, path, device=DEVICE)
    assert onepass.dequantize(model.a.weight).tolist() == [[-1, 1, 1, 1], [0, 0, 0, 4]]
    torch.testing.assert_close(model.a(torch.tensor([0.0, 0, 0, 2], device=DEVICE)).tolist(), [3.0, 7.0])
    assert model.c.weight is model.b.weight and model.b.weight.tolist() == [[3, 4]]
    assert model.d(torch.tensor([4000.0, 4], device=DEVICE)).item() == (2 * 448 - 8) / 4  # the stored scale saturates


@pytest.mark.parametrize("start", ["plain", "meta", "converted"])
@pytest.mark.parametrize(
    "dtype, options", [(FP8, {}), (INT8, {}), (FP8, dict(per=(128, 128))), (FP8, dict(per="tensor", inputs=0.01))]
)
def test_a_reloaded_model_gives_the_same_bits(path, start, dtype, options):
    model, x = converted(dtype, **options), torch.randn(5, K, device=DEVICE)
    onepass.save_quantized(model, path)
    other = {"plain": network, "meta": lambda: network("meta"), "converted": lambda: converted(INT8)}[start]()
    with torch.inference_mode():
        report = onepass.load_quantized(other, path, device=DEVICE if start == "meta" else None)
    path.write_bytes(bytes(path.stat().st_size))  # the model no longer depends on the file
    assert "0" in report.swapped and same_state(model, other) and torch.equal(model(x), other(x))
    assert repr(model) == repr(other) and not any(tensor.is_inference() for tensor in other.state_dict().values())


@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_a_language_model_comes_back_on_the_meta_device_with_its_ties_and_frequencies(tmp_path, dtype):
    model, other = llama(), llama("meta")
    onepass.quantize_model(model, dtype, min_features=64)
    onepass.save_quantized(model, tmp_path)
    for _ in range(2):  # the second time, into fused blocks
        onepass.load_quantized(other, tmp_path, device=DEVICE)
        assert torch.equal(logits(other), logits(model))
    assert isinstance(other.model.layers[0].mlp.up_proj, QuantLinear) and type(other.lm_head) is nn.Linear
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert "lm_head.weight" not in load_file(tmp_path / "quantized.safetensors")

    rope = dict(rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    onepass.load_quantized(longer := llama("meta", **rope), tmp_path)
    assert torch.equal(longer.model.rotary_emb.inv_freq, llama("cpu", **rope).model.rotary_emb.inv_freq)


def test_hooks_stay_on_a_layer_that_is_swapped(path):
    onepass.save_quantized(converted(), path)
    model, seen = network(), []
    handle = model[0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    onepass.load_quantized(model, path)
    for _ in range(2):
        model(torch.ones(K, device=DEVICE))
        handle.remove()
    assert seen == [QuantLinear]


def test_meta_tensors_take_the_files_dtype_and_others_keep_their_own(path):
    onepass.save_quantized(converted().bfloat16(), path)
    for model, dtype in (network("meta"), torch.bfloat16), (network(), torch.float32):
        onepass.load_quantized(model, path)
        assert (
            {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
            == {model[0].weight.dtype}
            == {dtype}
        )
        assert (model[0].codes.dtype, model[0].scale.dtype) == (FP8, torch.float32)


def test_shared_layers_views_and_unsaved_buffers_survive(path):
    def build(convert):
        model, layer, table = nn.Module(), nn.Linear(16, 16), torch.randn(6, 4)
        model.first = model.again = QuantLinear(layer) if convert else layer
        for name, view in dict(low=table[:3], high=table[3:], middle=table[2:4], turned=table.T).items():
            model.register_buffer(name, view, persistent=name != "middle")
        return model

    with torch.device("meta"):
        other = build(False)
    onepass.save_quantized(model := build(True), path)
    onepass.load_quantized(other, path)
    assert other.first is other.again and same_state(model, other) and torch.equal(model.middle, other.middle)
    other.middle = other.middle.to("meta")
    rewrite(path, {"middle": None})
    refused(path, "middle is missing", "meta", model=other)


def test_a_failed_save_keeps_the_old_file_and_a_good_one_has_usual_permissions(path, monkeypatch):
    onepass.save_quantized(converted(), path)
    before = path.read_bytes()

    def full_disk(tensors, target, metadata):
        target.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        onepass.save_quantized(converted(), path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode


def test_a_path_that_ends_in_a_slash_is_a_folder(tmp_path):
    onepass.save_quantized(converted(), f"{tmp_path}/new/")
    assert os.listdir(tmp_path / "new") == ["quantized.safetensors"]


def test_a_file_from_torch_save_is_called_that(path):
    torch.save(converted().state_dict(), path)
    with pytest.raises(ValueError, match="must be safetensors .* such as torch.save"):
        onepass.load_quantized(network(), path)


def test_what_cannot_be_saved_is_refused(path):
    adapted, broken = converted(), converted()
    onepass.lora.add(adapted)
    broken[0].scale[3] = torch.nan
    for model, words in (
        (adapted, "0.adapters.default.*lora.save"),
        (network("meta"), "0.weight.*meta"),
        (broken, "0.scale"),
    ):
        with pytest.raises(ValueError, match=words):
            onepass.save_quantized(model, path)
    assert not path.exists()


SETTINGS = {"per": "row", "inputs": "row", "rotation": None, "dtype": "float32"}


@pytest.mark.parametrize(
    "tensors, about, words",
    [
        ({"0.scale": None}, {}, ["0.scale is missing"]),
        ({"0.scale": torch.ones(K, 1)}, {}, ["0.scale", f"({N}, 1)", f"got ({K}, 1)"]),
        ({"0.scale": torch.ones(N, 1, dtype=torch.int32)}, {}, ["0.scale", "I32"]),
        ({"0.scale": torch.full((N, 1), torch.nan)}, {}, ["0.scale", "nan"]),
        ({"0.codes": torch.ones(N, K)}, {}, ["0.codes", "F32"]),
        ({"2.bias": None}, {}, ["2.bias is missing"]),
        ({"2.bias": torch.ones(1)}, {}, ["2.bias", "(8,)"]),
        ({"2.weight": torch.ones(8, N, dtype=INT8)}, {}, ["2.weight", "I8"]),
        ({"3.bias": torch.ones(1)}, {}, ["3.bias is unexpected"]),
        ({}, {"version": 3}, ["version must be 1 or 2, got 3"]),
        ({}, {"checksums": None}, ["checksums must be a JSON object"]),
        ({}, {"checksums": {}}, ["is damaged"]),
        ({"2.bias": torch.ones(8)}, {}, ["2.bias is damaged"]),
        ({}, {"fused": 1}, ["fused must be true or false"]),
        ({}, {"tied": {"x": "y"}}, ["y is missing"]),
        ({}, {"layers": []}, ["layers must be a JSON object"]),
        ({}, {"layers": {"0": SETTINGS | {"per": "column"}}}, ["'column'"]),
        ({}, {"layers": {"0": SETTINGS | {"zero": 3}}}, ["'zero'"]),
        ({}, {"layers": {"0": SETTINGS | {"inputs": None, "rotation": 4}}}, ["0.codes", "16-bit inputs"]),
        ({}, {"layers": {"0": SETTINGS, "1": SETTINGS}}, ["1.codes", "LayerNorm"]),
    ],
)
def test_a_wrong_file_is_named_with_its_tensor_and_changes_nothing(path, tensors, about, words):
    onepass.save_quantized(converted(), path)
    rewrite(path, tensors, about)
    refused(path, path.name, *words)


def test_damaged_and_oversized_files(path):
    refused(path, path.name)
    refused(path.parent, "one safetensors file")
    onepass.save_quantized(converted(), path)
    whole = path.read_bytes()
    for data, words in {
        whole[:-1]: "truncated at 0.codes",
        whole[:100]: "whole safetensors",
        b"": "whole safetensors",
        struct.pack("<Q", (64 << 20) + 1) + whole[8:]: "at most 67108864",
    }.items():
        path.write_bytes(data)
        refused(path, path.name, words)
    with (index := path.with_suffix(".json")).open("wb") as file:
        file.truncate((64 << 20) + 1)
    refused(index, index.name, "at most 67108864")


def test_a_layer_is_not_turned_back_from_8_bits_nor_a_tie_broken(path):
    onepass.save_quantized(network(), path)
    refused(path, "0.codes is missing", model=converted())
    onepass.save_quantized(pair := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), path)
    pair[1].weight = pair[0].weight
    refused(path, "1.weight must equal 0.weight", model=pair)


def test_shards(tmp_path):
    onepass.save_quantized(model := converted(), whole := tmp_path / "whole.safetensors")
    (folder := tmp_path / "shards").mkdir()
    places = {key: f"{'a' if key == '0.codes' else 'b'}.safetensors" for key in load_file(whole)}
    with safe_open(whole, "pt") as file:
        for shard in set(places.values()):
            save_file(
                {key: file.get_tensor(key) for key in places if places[key] == shard}, folder / shard, file.metadata()
            )
    (folder / "a.safetensors").rename(tmp_path / "blob")
    (folder / "a.safetensors").symlink_to(tmp_path / "blob")  # as in a download cache
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
    for source in folder, index:
        onepass.load_quantized(other := network(), source)
        assert same_state(model, other)
    for change, words in [
        ({"0.codes": "../whole.safetensors"}, "inside the index's folder"),
        ({"0.codes": str(whole)}, "inside the index's folder"),
        ({"0.codes": "c.safetensors"}, "c.safetensors"),
        ({"0.codes": "b.safetensors"}, "b.safetensors: 0.codes is missing"),
    ]:
        index.write_text(json.dumps({"weight_map": places | change}))
        refused(index, words)


# Other libraries' formats


def descriptor(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def foreign(path, layer, metadata=None, config=None, prefix="", **others):
    """Writes the network with `layer` as its first, and gives the tensors."""
    tensors = network("cpu").state_dict() | {f"0.{key}": value for key, value in layer.items()} | others
    save_file({prefix + key: value for key, value in tensors.items()}, path, metadata)
    if config:
        path.with_name("config.json").write_text(json.dumps({"quantization_config": config}), encoding="utf-8-sig")
    return tensors


def check_loads(path, tensors, weight, inputs="row"):
    onepass.load_quantized(model := network("meta"), path, device=DEVICE)
    assert model[0].inputs == inputs and torch.equal(model[2].weight.cpu(), tensors["2.weight"])
    torch.testing.assert_close(onepass.dequantize(model[0].weight).cpu(), weight)
    if inputs:  # a product with 16-bit inputs would compile further kernels
        x = torch.randn(4, K)
        wanted = x @ weight.T + tensors["0.bias"]
        assert (model[0](x.to(DEVICE)).cpu() - wanted).norm() < 0.04 * wanted.norm()
    return model[0]


def codes(dtype=FP8):
    return (torch.randn(N, K) * 30).clamp(-128, 127).to(dtype)


def scheme(weights=(), inputs=(), **others):
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"} | dict(weights)
    inputs = None if inputs is None else weights | {"strategy": "token", "dynamic": True} | dict(inputs)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"g": group}} | others


@pytest.mark.parametrize("shape", [(), (1,), (N,), (N, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_scales_of_any_float_type_and_shape_give_the_same_layer(path, shape, dtype):
    weight, scale = codes(), (torch.rand(shape) + 0.5).to(dtype)
    layer = {"weight": weight, "weight_scale": scale, "comfy_quant": descriptor(format="float8_e4m3fn")}
    check_loads(path, foreign(path, layer), weight.float() * scale.float().reshape(-1, 1))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("options, inputs", [({}, "stored"), ({"full_precision_matrix_mult": True}, None)])
def test_comfyui_metadata(path, prefix, options, inputs):
    about = {"format_version": "1.0", "layers": {prefix + "0": {"format": "float8_e4m3fn"} | options}}
    layer = {"weight": codes(), "weight_scale": torch.tensor(0.5), "input_scale": torch.tensor(0.02)}
    tensors = foreign(path, layer, {"_quantization_metadata": json.dumps(about)}, prefix=prefix)
    loaded = check_loads(path, tensors, layer["weight"].float() / 2, inputs)
    assert inputs is None or loaded.input_scale.item() == pytest.approx(0.02)


@pytest.mark.parametrize(
    "size, fields",
    [(256, {"convrot": True}), (16, {"params": {"convrot": True, "convrot_groupsize": 16}}), (1, {})]
    + [(size, {"convrot": True, "convrot_groupsize": size}) for size in (4, 64)],
)
def test_comfyui_int8_with_convrot(path, size, fields):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2)
    weight, scale = codes(INT8), torch.rand(N, 1) / 64
    layer = {"weight": weight, "weight_scale": scale, "comfy_quant": descriptor(format="int8_tensorwise", **fields)}
    wanted = ((weight * scale).view(N, -1, size) @ matrix).view(N, K)
    check_loads(path, foreign(path, layer), wanted)
    if fields:
        layer["comfy_quant"] = descriptor(format="int8_tensorwise", full_precision_matrix_mult=True, **fields)
        foreign(path, layer)
        assert "dequantised" in onepass.load_quantized(model := network(), path).left["0"]
        torch.testing.assert_close(model[0].weight.cpu(), wanted)


@pytest.mark.parametrize("marker, scale, inputs", [(0, 0.02, "stored"), (0, 1.0, "row"), (2, 0.02, None)])
def test_the_older_scaled_fp8(path, marker, scale, inputs):
    layer = {"weight": codes(), "scale_weight": torch.tensor(0.5), "scale_input": torch.tensor(scale)}
    tensors = foreign(path, layer, scaled_fp8=torch.zeros(marker, dtype=FP8))
    check_loads(path, tensors, layer["weight"].float() / 2, inputs)


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8", "weight_block_size": [128, 128]}])
def test_weight_scale_inv_multiplies(path, config):
    weight, scale = codes(), torch.tensor([[1.0, 2], [4, 8]])
    tensors = foreign(path, {"weight": weight, "weight_scale_inv": scale}, config=config)
    check_loads(path, tensors, weight.float() * torch.kron(scale, torch.ones(128, 128))[:N])


@pytest.mark.parametrize(
    "given, inputs", [({}, "row"), (None, None), ({"dynamic": False, "strategy": "tensor"}, "stored")]
)
def test_compressed_tensors(path, given, inputs):
    layer = {
        "weight": codes(INT8),
        "weight_scale": torch.rand(N, 1),
        "weight_zero_point": torch.zeros(N, 1, dtype=INT8),
    }
    layer |= {"input_scale": torch.tensor([0.04])} if inputs == "stored" else {}
    config = scheme(inputs=given)
    config["config_groups"]["g"]["targets"] = ["re:0$"]
    config["config_groups"]["by class"] = scheme({"num_bits": 4})["config_groups"]["g"]
    check_loads(path, foreign(path, layer, config=config), layer["weight"] * layer["weight_scale"], inputs)


ROWS, FIVES = {"weight_scale": torch.full((N, 1), 0.5)}, {"weight": torch.full((N, K), 5, dtype=INT8)}
THREES, ONES = {"weight_zero_point": torch.full((N, 1), 3, dtype=INT8)}, {"weight": torch.ones(N, K).to(FP8)}


@pytest.mark.parametrize(
    "layer, config, words",
    [
        (FIVES | ROWS | THREES, scheme({"symmetric": False}), ["config.json", "zero point"]),
        (FIVES | ROWS | THREES, scheme(), ["0.weight_zero_point must be 0", "got 3"]),
        (FIVES | THREES | {"weight_scale": torch.tensor(0.5)}, None, ["0.weight_zero_point must be 0"]),
        (FIVES | ROWS, None, ["0.weight", "rotated"]),
        (FIVES | ROWS, scheme({"num_bits": 4}), ["num_bits 8, got 4"]),
        (FIVES | ROWS, scheme({"strategy": "group", "group_size": 32}), ["group_size 128, got 32"]),
        (FIVES | ROWS, scheme(inputs={"dynamic": False, "strategy": "tensor"}), ["0.input_scale is missing"]),
        (FIVES | ROWS, scheme(inputs={"symmetric": False}), ["input_activations", "zero point"]),
        (FIVES | ROWS, scheme(format="pack-quantized"), ["pack-quantized"]),
        (FIVES | ROWS, scheme(transform_config={"config_groups": {"u": {}}}), ["transform_config"]),
        (FIVES | ROWS, {"quant_method": "hqq"}, ["quant_method", "hqq"]),
        (FIVES, scheme(), ["0.weight_scale is missing"]),
        (ONES, None, ["0.weight_scale", "missing"]),
        (ONES | {"weight_scale": torch.ones(K)}, None, ["0.weight_scale", f"got ({K},)"]),
        (ONES | {"weight_scale": torch.tensor(-1.0)}, None, ["0.weight_scale", "-1"]),
        (ONES | ROWS | {"input_scale": torch.tensor(0.0)}, None, ["0.input_scale", "positive"]),
        (ONES | ROWS | {"pre_quant_scale": torch.ones(K)}, None, ["0.pre_quant_scale is unexpected"]),
        (ONES | {"weight_scale_inv": torch.ones(3, 4)}, None, ["0.weight_scale_inv", "(2, 2)"]),
        (
            ONES | {"weight_scale_inv": torch.ones(2, 2)},
            {"quant_method": "fp8", "weight_block_size": [96, 128]},
            ["96"],
        ),
        (ONES | ROWS | {"comfy_quant": descriptor(format="svdquant")}, None, ["0.weight", "svdquant"]),
        (ONES | ROWS | {"comfy_quant": descriptor(format="int8_tensorwise")}, None, ["0.weight", "I8"]),
        (ONES | ROWS | {"comfy_quant": descriptor(format="x")[:-1]}, None, ["0.comfy_quant", "JSON"]),
        (ONES | ROWS | {"comfy_quant": torch.zeros(65537, dtype=torch.uint8)}, None, ["0.comfy_quant", "65536"]),
        (
            FIVES | ROWS | {"comfy_quant": descriptor(format="int8_tensorwise", convrot=True, convrot_groupsize=1024)},
            None,
            ["0.weight", "1024"],
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(path, layer, config, words):
    foreign(path, layer, config=config)
    refused(path, *words)


@pytest.mark.parametrize(
    "expressions, words",
    [
        ([r"(.|.)*\d$"], "seconds"),
        ([f".*.*.*{i}$" for i in range(5000)], "seconds"),
        ([f"{i:01000}" for i in range(5000)], "must be regular expressions"),
        (["((a{1000}){1000}){1000}"], "characters"),
        (["(?:" * 40 + "a" + ")+" * 40], "characters"),
        (["()" * 40_000], "characters"),
        (["(?:" + "(?=.)a*" * 150 + ".)*"], "characters"),
        (["(?x)a{9 9 9 9 9 9 9 9 9}"], "syntax"),
        (["(?R)"], "syntax"),
        (["(?:other){e<=5}"], "syntax"),
        (["[[:alpha:]]"], "syntax"),
        (["(?:a"], "missing )"),
    ],
)
def test_a_pathological_target_is_refused_in_good_time_on_any_thread(path, monkeypatch, expressions, words):
    monkeypatch.setattr(patterns, "SECONDS", 0.1)
    name, config = "a_layer_whose_name_is_as_long_as_they_usually_are", scheme()
    config["config_groups"]["g"]["targets"] += ["re:" + each for each in expressions]
    save_file({f"{name}.{leaf}": value for leaf, value in (FIVES | ROWS).items()}, path)
    path.with_name("config.json").write_text(json.dumps({"quantization_config": config}))
    model, start = nn.ModuleDict({name: nn.Linear(K, N, bias=False)}), time.process_time()
    with ThreadPoolExecutor(1) as pool:
        wanted = "config.json", "targets of config_groups", repr(expressions[0])[:7], words
        pool.submit(refused, path, *wanted, model=model).result()
    assert time.process_time() - start < 5


def test_patterns_match_as_in_re():
    names = [
        f"model.layers.{i}.{part}" for i in (1, 12, 31) for part in ("self_attn.q_proj", "mlp.gate", "mlp.gate_up")
    ]
    names += ["lm_head", "model_layers_1.mlp.gate", "visual.blocks.0.attn.qkv", ""]
    for pattern in [
        "", ".*lm_head", ".*mlp.gate$", "model.layers.1.mlp.gate", r"^model\.layers\.1", r".*\.(q|k|v)_proj$",
        r"model\.layers\.([0-9]|[12][0-9])\..*", r".*layers[.]\d{1,2}\.mlp\.\w+", r"^(?!.*visual).*(?:qkv|q_proj)",
        r"(?i).*MLP.*(?<!_up)\Z", r"(?P<stem>[^.]+\.){3}mlp\b", "(.*)(.*)p", "|".join(map(re.escape, names[1:4])),
    ]:  # fmt: skip
        ours = patterns.Patterns("field", [pattern])
        assert [ours.first(name) for name in names] == [re.match(pattern, name) and pattern for name in names]


def test_the_time_for_patterns_grows_with_the_model(monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.1)
    ours, end = patterns.Patterns("field", [".*gate$", ".*proj$"]), time.thread_time() + 0.3
    while time.thread_time() < end:
        assert ours.first("model.layers.1.experts.200.up_proj") == ".*proj$"


def test_a_weight_cut_through_its_blocks_is_refused(path):
    # Rows 192 to 383 of a (384, 128) weight touch two blocks, as a whole weight of 192 rows would.
    save_file({"0.weight": torch.ones(192, 128).to(FP8), "0.weight_scale_inv": torch.ones(3, 1)}, path)
    refused(path, "0.weight_scale_inv", "got (3, 1)", model=nn.Sequential(nn.Linear(128, 192, bias=False)))
    refused(path, "0.weight", "(384, 128)", model=nn.Sequential(nn.Linear(128, 384, bias=False)))


def test_8_bit_weights_that_no_layer_multiplies_are_dequantised(path):
    model = nn.Sequential(nn.Embedding(4, 8), nn.MultiheadAttention(8, 1))
    tensors = model.state_dict()
    for name in "0", "1.out_proj":
        tensors |= {
            f"{name}.weight": torch.ones_like(tensors[f"{name}.weight"]).to(FP8),
            f"{name}.weight_scale": torch.tensor(3.0),
        }
    save_file(tensors, path)
    assert set(onepass.load_quantized(model, path).left) >= {"0", "1.out_proj"}
    assert (model[0].weight == 3).all() and (model[1].out_proj.weight == 3).all()


def test_a_head_whose_parent_reads_its_weight_is_dequantised(path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(K, N, bias=False)

        def forward(self, x):
            return x @ self.head.weight.T

    save_file({f"head.{leaf}": value for leaf, value in (ONES | ROWS).items()}, path)
    report = onepass.load_quantized(model := Tagger(), path)
    assert torch.equal(model(torch.ones(K)), torch.full((N,), K / 2))
    assert report.left == {"head": "dequantised, since Tagger reads its weight directly"}


def test_a_foreign_file_fills_a_language_model_on_the_meta_device(path):
    model, name = llama(), "model.layers.0.mlp.down_proj"
    model.set_submodule(name, layer := QuantLinear(model.get_submodule(name)))
    tensors = {key: value for key, value in model.state_dict().items() if not key.startswith((name, "lm_head"))}
    save_file(tensors | {f"{name}.weight": layer.codes, f"{name}.weight_scale": layer.scale}, path)
    onepass.load_quantized(other := llama("meta"), path, device=DEVICE)
    assert other.lm_head.weight is other.model.embed_tokens.weight
    torch.testing.assert_close(logits(other), logits(model), atol=0.01, rtol=0)
    assert torch.equal(other.model.rotary_emb.inv_freq.cpu(), llama("cpu").model.rotary_emb.inv_freq)


@pytest.mark.parametrize("form", ["float", "ue8m0"])
def test_blocks_from_transformers(path, form):
    Fp8Quantize = pytest.importorskip("transformers.integrations.finegrained_fp8").Fp8Quantize
    from transformers import FineGrainedFP8Config

    config, model = FineGrainedFP8Config(scale_fmt=form), nn.Sequential(nn.Linear(384, 256, bias=False))
    weight = torch.randn(256, 384) * torch.kron(10 ** torch.randn(2, 3), torch.ones(128, 128))
    save_file(Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"0.weight": weight}), path)
    path.with_name("config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    onepass.load_quantized(model, path)
    assert (onepass.dequantize(model[0].weight) / weight - 1).abs().mean() < 0.03


@pytest.mark.parametrize("form", ["float8_e4m3fn", "int8_tensorwise", "convrot"])
def test_weights_from_comfy_kitchen(path, form):
    layouts = pytest.importorskip("comfy_kitchen.tensor")
    options = dict(per_channel=True, convrot=True, convrot_groupsize=64) if form == "convrot" else {}
    layout = "TensorCoreFP8Layout" if form == "float8_e4m3fn" else "TensorWiseINT8Layout"
    weight = layouts.QuantizedTensor.from_float(torch.randn(N, K), layout, **options)
    marker = descriptor(format="int8_tensorwise" if options else form, **options)
    check_loads(path, foreign(path, weight.state_dict("weight") | {"comfy_quant": marker}), weight.dequantize())


@pytest.mark.parametrize(
    "preset, inputs", [("FP8_DYNAMIC", "row"), ("FP8", "stored"), ("FP8_BLOCK", "row"), ("W8A8", "row")]
)
def test_a_folder_from_compressed_tensors(tmp_path, preset, inputs):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle import fake_quantize

    model, wanted = llama("cpu"), {}
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.uniform_(0.001, 0.002)
            if inputs == "stored":
                layer.input_scale.data.fill_(0.01)
            wanted[name] = fake_quantize(layer.weight, layer.weight_scale, None, layer.quantization_scheme.weights)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="80kB")
    compressor.update_config(tmp_path)
    onepass.load_quantized(other := llama("meta"), tmp_path, device=DEVICE)
    assert len(wanted) == 7 and len(list(tmp_path.glob("*.safetensors"))) > 1 and logits(other).isfinite().all()
    for name, weight in wanted.items():
        assert other.get_submodule(name).inputs == inputs
        torch.testing.assert_close(onepass.dequantize(other.get_submodule(name).weight).cpu(), weight)


# The command


def quantize(*args):
    result = CliRunner().invoke(app, ["quantize", *map(str, args)], env={"COLUMNS": "400"})
    assert result.exception is None or isinstance(result.exception, SystemExit)
    return result.exit_code, result.output


@pytest.fixture
def source(tmp_path):
    llama("cpu").save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "vocab.txt").write_text("a\nb\n")
    return tmp_path / "in"


def test_the_command_writes_a_folder_that_loads(source, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    out = tmp_path / "[bold]out"
    code, output = quantize(source, out, "--dtype", "int8", "--min-features", 64, "--skip", "o_proj")
    assert code == 0 and "6/6" in output and "Swapped" in output and str(out) in output
    assert (out / "vocab.txt").read_text() == "a\nb\n"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(out)).eval()
    onepass.load_quantized(model, out, device=DEVICE)
    wanted = AutoModelForCausalLM.from_pretrained(source).to(DEVICE)  # where the command converts
    onepass.quantize_model(wanted, INT8, min_features=64, skip=["o_proj"])
    assert torch.equal(logits(model), logits(wanted))
    assert "quantised already" in quantize(out, tmp_path / "again")[1]
    assert quantize(source, tmp_path / "alone.safetensors", "--min-features", 64)[0] == 0
    onepass.load_quantized(model, tmp_path / "alone.safetensors")
    assert model.model.layers[0].mlp.up_proj.codes.dtype == FP8


def test_the_command_never_holds_two_layers_in_floats(source, tmp_path, monkeypatch):
    from onepass.models.libraries.loading import Loading

    def watched(self, model, *args):
        floats = [layer for layer in model.model.layers.modules() if type(layer) is nn.Linear]
        held.append(sum(not layer.weight.is_meta for layer in floats))
        return convert(self, model, *args)

    held, convert = [], Loading.convert
    monkeypatch.setattr(Loading, "convert", watched)
    assert quantize(source, tmp_path / "out", "--min-features", 64)[0] == 0 and held == [0] * 7
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize("format", ["pretrained", "compressed-tensors"])
def test_the_commands_other_formats(source, tmp_path, format):
    from transformers import AutoModelForCausalLM

    options = "--dtype", "int8", "--min-features", 64, "--format", format
    assert quantize(source, out := tmp_path / "out", *options)[0] == 0 and (out / "vocab.txt").exists()
    wanted = AutoModelForCausalLM.from_pretrained(source).to(DEVICE)  # where the command converts
    onepass.quantize_model(wanted, INT8, min_features=64, rotate=format == "pretrained")
    onepass.load_quantized(model := llama("meta"), out, device=DEVICE)
    assert torch.equal(logits(model), logits(wanted)) and model.lm_head.weight is model.model.embed_tokens.weight
    if format == "pretrained":
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(out).to(DEVICE)), logits(wanted))
    assert "must be a folder" in quantize(source, tmp_path / "one.safetensors", *options)[1]


def test_the_command_overwrites_nothing_and_leaves_nothing_after_an_error(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "empty").mkdir()
    (tmp_path / "old.safetensors").write_text("mine")
    llama("cpu").save_pretrained(tmp_path / "partial")
    save_file({"model.norm.weight": torch.ones(128)}, tmp_path / "partial" / "model.safetensors")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for model, out, words in [
        ("in", "in", "outside MODEL"),
        ("in", "link", "outside MODEL"),
        ("link", "in/new", "outside MODEL"),
        ("in", "in/model.safetensors", "outside MODEL"),
        ("in", ".", "exists"),
        ("in", "old.safetensors", "exists"),
        ("in", "no/out", "must be a folder"),
        ("in", "out", "no layer was converted"),
        ("empty", "out", "config.json"),
        ("absent", "out", "no such folder"),
        ("partial", "out", "lacks"),
    ]:
        code, output = quantize(tmp_path / model, tmp_path / out)
        assert code != 0 and words in output
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


@pytest.mark.slow
def test_the_command_converts_one_model_of_a_diffusers_pipeline(tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    sizes = dict(num_attention_heads=2, attention_head_dim=64, num_layers=1, sample_size=4, num_embeds_ada_norm=4)
    kind(**sizes).save_pretrained(tmp_path / "in" / "transformer")
    (tmp_path / "in" / "model_index.json").write_text("{}")
    assert "--subfolder" in quantize(tmp_path / "in", tmp_path / "out")[1]
    assert quantize(tmp_path / "in", tmp_path / "out", "--subfolder", "transformer", "--min-features", 64)[0] == 0
    with torch.device("meta"):
        model = kind.from_config(kind.load_config(tmp_path / "out")).eval()
    onepass.load_quantized(model, tmp_path / "out", device=DEVICE)
    steps = torch.tensor([1], device=DEVICE)
    result = model(torch.randn(1, 4, 4, 4, device=DEVICE).bfloat16(), steps, steps).sample
    assert isinstance(model.transformer_blocks[0].attn1.to_q, QuantLinear) and result.isfinite().all()


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="it downloads a model, and runs on the CPU alone")
def test_the_example():
    script = Path(__file__).parents[1] / "examples" / "gpt2_quantized.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert "same bits: True" in output and float(output.split(" of their size")[0].split()[-1]) <= 0.52
