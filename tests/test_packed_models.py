"""Layers and models in the packed formats, and other libraries' files of them."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from hub_models import DEVICE, SMALL, error, flux, language_model, output
from oracles import same_bits, values_of, wide
from safetensors.torch import load_file, save_file

import onepass
from onepass import fusion
from onepass.nn import QuantLinear

NAMES = ["int4", "nvfp4", "mxfp4", "mxfp8"]
N, K = 48, 256


def linear():
    return torch.nn.Linear(K, N, device=DEVICE, dtype=torch.bfloat16)


def values(layer):
    return onepass.dequantize(layer.weight, torch.float32).cpu()


def with_its_values(model, floats):
    """`floats`, with the weights that `model` stands for."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            floats.get_submodule(name).weight.data = onepass.dequantize(layer.weight)
    return floats


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_holds_its_stored_size_and_trains_an_adapter(name):
    model = torch.nn.Sequential(layer := QuantLinear(linear(), name))
    bits = 8 * sum(each.nbytes for key, each in layer.state_dict().items() if key != "bias") / (N * K)
    assert bits == {"int4": 4 + 24 / 128, "nvfp4": 4.5 + 32 / K, "mxfp4": 4.25, "mxfp8": 8.25}[name]
    down, up = onepass.lora.add(model, rank=4)
    up.data.normal_()
    x = torch.randn(5, K, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    whole = torch.from_numpy(values_of(layer.weight)).to(DEVICE) + up.double() @ down.double()
    got, true = model(x), x.double() @ whole.T + layer.bias
    assert error(got, true) < 0.01
    for ours, theirs in zip(*(torch.autograd.grad(y.square().sum(), (x, down, up)) for y in (got, true)), strict=True):
        assert error(ours, theirs) < 0.02
    onepass.lora.merge(model)
    assert layer.weight.format.name == name and error(model(x), true) < 0.2


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_is_copied_cast_and_loaded(name):
    plain, x = linear(), torch.randn(3, K, device=DEVICE, dtype=torch.bfloat16)
    layer, loaded, requantized = QuantLinear(plain, name), QuantLinear(linear(), name), QuantLinear(linear(), name)
    loaded.load_state_dict(layer.state_dict())
    requantized.load_state_dict(plain.state_dict())
    for twin in (
        loaded,
        requantized,
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer).float(),
    ):
        assert same_bits(twin(x), layer(x))
    with pytest.raises(RuntimeError, match="codes must"):
        QuantLinear(plain, "int4", zero_point=False).load_state_dict(layer.state_dict())


def test_a_scale_that_was_cast_is_not_taken_for_another_format():
    layer = QuantLinear(linear(), "mxfp4")
    layer.scale.data = layer.scale.float()
    with pytest.raises(TypeError, match="scale must keep its dtype for MXFP4"):
        layer(torch.randn(1, K, device=DEVICE))


def test_8_bit_inputs_are_for_long_calls():
    plain, x = linear(), torch.randn(1024, K, device=DEVICE, dtype=torch.bfloat16)
    layer, narrow = QuantLinear(plain, "int4"), QuantLinear(plain, "int4", inputs="row")
    with torch.no_grad():
        assert same_bits(narrow(x[:9]), layer(x[:9])) and 0.004 < error(narrow(x), layer(x)) < 0.015
        assert [call.op for call in onepass.explain(narrow, x).calls] == ["quantize", "recode", "scaled_linear"]


@pytest.mark.parametrize("name", NAMES)
def test_a_language_model_is_fused_joined_saved_and_loaded(name, tmp_path):
    model = language_model().bfloat16()
    floats = copy.deepcopy(model)
    report = onepass.quantize_model(model, name, **SMALL, **{"group_size": 32} if name == "int4" else {})
    assert report.swapped["model.layers.0"] == "fused as a pre-norm block"
    assert error(expected := output(model), output(with_its_values(model, floats))) < 0.03
    assert sum(call.op == "packed_linear" for call in onepass.explain(output, model).calls) == 2 * 4
    onepass.save_quantized(model, tmp_path / "ours.safetensors")
    model.save_pretrained(tmp_path / "saved")
    for path in "ours.safetensors", "saved":
        onepass.load_quantized(twin := language_model().bfloat16(), tmp_path / path)
        assert same_bits(output(twin), expected)
    loaded = type(model).from_pretrained(tmp_path / "saved", device_map=DEVICE)
    assert error(output(loaded), expected) < 0.02  # its rotary frequencies were never in 16 bits
    assert same_bits(values(loaded.model.layers[1].mlp.up_proj), values(model.model.layers[1].mlp.up_proj))


def test_layers_are_joined_only_while_their_orders_are_equal():
    model = language_model().bfloat16()
    floats = copy.deepcopy(model)
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            order = torch.randperm(layer.in_features, generator=torch.Generator().manual_seed(0)).int().to(DEVICE)
            made = onepass.quantize(layer.weight.detach()[:, order], "int4", (1, 32))
            weight = onepass.Quantized(made.codes, made.scale, made.per, zero_point=made.zero_point, order=order)
            model.model.set_submodule(name, QuantLinear.from_quantized(weight, layer.bias))
    onepass.quantize_model(model, "int4", **SMALL)
    up, kept = model.model.layers[0].mlp.up_proj, copy.deepcopy(model.state_dict())

    def gemms():
        assert error(output(model), output(with_its_values(model, floats))) < 0.03
        return sum(call.op == "packed_linear" for call in onepass.explain(output, model).calls)

    assert gemms() == 2 * 4
    up.order.copy_(up.order.flip(0))
    assert gemms() == 2 * 4 + 1
    model.load_state_dict(model.state_dict())
    assert gemms() == 2 * 4 + 1
    model.load_state_dict(kept)
    assert gemms() == 2 * 4
    up.order = up.order.flip(0)
    assert gemms() == 2 * 4 + 1


def test_flux_in_4_bits(tmp_path):
    model = flux()
    floats = copy.deepcopy(model)
    onepass.quantize_model(model, "nvfp4", **SMALL)
    assert error(output(model), output(with_its_values(model, floats))) < 0.03
    model.save_pretrained(tmp_path)
    assert same_bits(output(type(model).from_pretrained(tmp_path).to(DEVICE)), output(model))


def test_the_graph_rules_fuse_an_epilogue():
    layer, x = QuantLinear(linear(), "int4"), torch.randn(4, K, device=DEVICE, dtype=torch.bfloat16)
    residual = torch.randn(4, N, device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad():
        got = torch.compile(
            lambda x, r: r + torch.nn.functional.silu(layer(x)), backend=fusion.backend, fullgraph=True
        )(x, residual)
    assert same_bits(got, onepass.scaled_linear(x, layer.weight, layer.bias, activation="silu", residual=residual))


def test_bad_options():
    for options, message in [
        ({"group_size": 48}, "group_size must be"),
        ({"quantize_inputs": "row"}, "quantize_inputs must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            onepass.quantize_model(torch.nn.Sequential(linear()), "int4", **options)
    with pytest.raises(ValueError, match='inputs must be "row" or None for INT4'):
        QuantLinear(linear(), "int4", inputs=0.5)


# Their files


def loaded(folder, tensors, config=None, document="config.json"):
    save_file({f"0.{key}": each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        (folder / document).write_text(
            json.dumps({"quantization_config": config} if document == "config.json" else config)
        )
    model = torch.nn.Sequential(torch.nn.Linear(K, N, bias=False, device="meta"))
    onepass.load_quantized(model, folder, device=DEVICE)
    return model[0]


def words(codes, order=range(8)):
    """Eight neighbours in a row to an int32, with `order[i]` in its bits from 4 i on."""
    eights = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 8)
    return torch.from_numpy(sum(eights[..., each] << 4 * i for i, each in enumerate(order)).view(np.int32))


def integers(size):
    groups = -(-K // size)
    return torch.randint(16, (K, N)), torch.randint(16, (groups, N)), (torch.rand(groups, N) + 0.5).half()


@pytest.mark.parametrize("size", [32, 128, -1])
@pytest.mark.parametrize(("version", "shuffled"), [(1, False), (1, True), (2, True)])
def test_gptq(tmp_path, version, shuffled, size):
    codes, zeros, scales = integers(width := K if size < 0 else size)
    groups = (torch.randperm(K) if shuffled else torch.arange(K)) // width
    tensors = {
        "qweight": words(codes.T).T,
        "qzeros": words((zeros - (2 - version)) % 16),
        "scales": scales,
        "g_idx": groups.int(),
    }
    config = {"bits": 4, "group_size": size, "desc_act": shuffled} | (
        {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    )
    if shuffled:
        layer = loaded(tmp_path, tensors, config | {"quant_method": "gptq"})
    else:
        layer = loaded(tmp_path, tensors | {"bias": torch.zeros(N)}, config, "quantize_config.json")
    true, x = ((codes - zeros[groups]) * scales[groups].float()).T, torch.randn(3, K, device=DEVICE).half()
    assert torch.equal(values(layer), true) and error(layer(x).cpu(), x.cpu().float() @ true.T) < 0.002
    onepass.save_quantized(torch.nn.Sequential(layer), tmp_path / "ours.safetensors")
    onepass.load_quantized(again := torch.nn.Sequential(torch.nn.Linear(K, N, False)), tmp_path / "ours.safetensors")
    assert torch.equal(values(again[0]), true)


@pytest.mark.parametrize(("writer", "word"), [("gptqmodel:5.0.0", 0x7777776F), (None, 0x7777777F)])
def test_gptq_version_1_with_a_zero_point_of_0(tmp_path, writer, word):
    """GPTQModel takes 0x11111111 from the whole word, so the 0 borrows from its neighbour."""
    tensors = {"qweight": torch.zeros(K // 8, N).int(), "qzeros": torch.full((2, N // 8), word).int()}
    config = {"quant_method": "gptq", "sym": False, "meta": {"quantizer": [writer]}}
    layer = loaded(tmp_path, tensors | {"scales": torch.ones(2, N)}, config)
    assert values(layer)[:9, 0].tolist() == [0, -8, -8, -8, -8, -8, -8, -8, 0]


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        ({"g_idx": torch.arange(K).int() % 2}, {}, "up_proj.g_idx must equal gate_proj.g_idx"),
        ({"g_idx": None}, {}, "up_proj.g_idx is missing"),
        ({"scales": torch.ones(2, N + 8)}, {}, r"up_proj.scales must have shape \(2, 48\)"),
        ({"qzeros": None}, {}, "up_proj.qzeros is missing"),
        ({}, {"dynamic": {"up": {"group_size": 64}}}, "up_proj.qweight must have the settings of gate_proj"),
    ],
)
def test_halves_that_cannot_be_joined(tmp_path, change, config, message):
    codes, zeros, scales = integers(128)
    gate = {
        "qweight": words(codes.T).T,
        "qzeros": words(zeros),
        "scales": scales,
        "g_idx": torch.arange(K).int() // 128,
    }
    halves = {"gate_proj": gate, "up_proj": {leaf: each for leaf, each in (gate | change).items() if each is not None}}
    tensors = {f"{name}.{leaf}": each.contiguous().clone() for name in halves for leaf, each in halves[name].items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        onepass.load_quantized(torch.nn.ModuleDict({"gate_up_proj": torch.nn.Linear(K, 2 * N, False)}), tmp_path)


def test_awq(tmp_path):
    (codes, zeros, scales), order = integers(64), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}
    layer = loaded(tmp_path, tensors, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"})
    assert torch.equal(
        values(layer), ((codes - zeros.repeat_interleave(64, 0)) * scales.float().repeat_interleave(64, 0)).T
    )


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        ({"qzeros": None}, {}, "0.qzeros is missing"),
        ({"scales": torch.ones(3, N)}, {}, r"0.scales must have shape \(2, 48\)"),
        ({"scales": torch.full((2, N), torch.inf)}, {}, "0.scales must be finite"),
        ({"g_idx": torch.zeros(K).int()}, {}, "0.g_idx must give 128 columns to each group"),
        ({}, {"desc_act": True}, "0.g_idx is missing"),
        (
            {"qweight": torch.zeros(K // 16, N).int()},
            {"group_size": 64},
            r"0.qweight must hold a weight of shape \(48, 256\)",
        ),
        ({}, {"bits": 3}, "must have bits 4"),
        ({}, {"dynamic": {"+:0": {"bits": 2}}}, "dynamic: 0 must have bits 4 or 8, got 2"),
        ({}, {"dynamic": {"(": {}}}, "the keys of dynamic must be regular expressions"),
        ({}, {"rotation": "hadamard"}, "must have rotation None, got 'hadamard'"),
        ({}, {"checkpoint_format": "marlin"}, "must have checkpoint_format"),
        ({}, {"quant_method": "bitsandbytes"}, "does not run its NF4"),
    ],
)
def test_faults_are_refused_by_name(tmp_path, change, config, message):
    codes, zeros, scales = integers(128)
    tensors = {"qweight": words(codes.T).T, "qzeros": words(zeros), "scales": scales} | change
    with pytest.raises(ValueError, match=message):
        loaded(
            tmp_path,
            {key: each for key, each in tensors.items() if each is not None},
            {"quant_method": "gptq"} | config,
        )


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\x03" + bytes(100))
    for path in tmp_path, tmp_path / "model.gguf":
        with pytest.raises(ValueError, match="GGUF"):
            onepass.load_quantized(torch.nn.Sequential(linear()), path)


@pytest.mark.parametrize("form", ["nvfp4", "mxfp8"])
def test_comfyui(tmp_path, form):
    eager = pytest.importorskip("comfy_kitchen.backends.eager")
    outer = [torch.tensor(0.002)] * (form == "nvfp4")
    codes, scales = getattr(eager, f"quantize_{form}")(torch.randn(N, K) * torch.rand(N, 1), *outer)
    tensors = {"weight": codes, "weight_scale": scales if outer else scales.view(torch.uint8)}
    tensors |= {"comfy_quant": torch.tensor(list(json.dumps({"format": form}).encode()), dtype=torch.uint8)}
    layer = loaded(tmp_path, tensors | dict(zip(["weight_scale_2"], outer, strict=False)))
    true = getattr(eager, f"dequantize_{form}")(codes, *outer, scales, torch.float32)
    torch.testing.assert_close(values(layer), true, rtol=3e-7, atol=0)


def compressed(model, folder, preset):
    """As llm-compressor writes it. Gives the weights that the library decodes from that, by name."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    try:
        config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    except (KeyError, ValueError):
        pytest.skip(f"this compressed-tensors has no {preset}")
    apply_quantization_config(model, config)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        arguments, outer = layer.quantization_scheme.weights, None
        groups = layer.weight.detach().unflatten(1, (-1, arguments.group_size))
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = outer = generate_gparam(groups.min(), groups.max())
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments, outer)
        layer.weight_scale.data = scale
        if not arguments.symmetric:
            layer.weight_zero_point.data = zero
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight.detach() for name, layer in layers.items()}


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "NVFP4", "MXFP4A16", "MXFP8"])
def test_compressed_tensors(tmp_path, preset):
    from onepass.integrations.transformers import OnepassConfig

    def make():
        return language_model(hidden_size=128, intermediate_size=256, num_hidden_layers=1)

    decoded = compressed(make().cpu(), tmp_path, preset)
    onepass.load_quantized(model := make(), tmp_path)
    for name, weight in decoded.items():
        # It decodes NVFP4 in bfloat16.
        torch.testing.assert_close(
            values(model.get_submodule(name)), weight.float(), rtol=0.008 * (preset == "NVFP4"), atol=0
        )
    config = model.config_class.from_pretrained(tmp_path)
    config.quantization_config = OnepassConfig().to_dict()
    assert same_bits(output(type(model).from_pretrained(tmp_path, config=config, device_map=DEVICE)), output(model))


def rewritten(model, folder, config, tensors_of):
    """`model` saved with `tensors_of(weight)` for each projection, which also gives the values. It gets those."""
    model.save_pretrained(folder)
    floats, tensors = load_file(folder / "model.safetensors"), {}
    for key, weight in floats.items():
        if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            stored, floats[key] = tensors_of(weight)
            tensors |= {key.removesuffix("weight") + leaf: each.contiguous() for leaf, each in stored.items()}
        else:
            tensors[key] = weight
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    exact = copy.deepcopy(type(model).from_pretrained(folder)).to(DEVICE)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return exact


@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_modelopt_loads_through_from_pretrained(tmp_path, name):
    import onepass.integrations.transformers

    def tensors_of(weight):
        q = onepass.quantize(weight, "nvfp4")
        stored = {"weight": q.codes, "weight_scale": q.scale, "weight_scale_2": q.global_scale[0, 0].clone()}
        return stored | {"input_scale": torch.ones(())}, torch.from_numpy(values_of(q)).float()

    model = language_model(name, **{"num_local_experts": 2} if name == "Mixtral" else {})
    exact = rewritten(model, tmp_path, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors_of)
    ours = type(model).from_pretrained(tmp_path, device_map=DEVICE)
    assert error(output(ours), output(exact)) < 0.02 and ours.hf_quantizer.report.share > 0.9
    np.testing.assert_array_equal(
        wide(values(ours.model.layers[0].self_attn.o_proj)), wide(exact.model.layers[0].self_attn.o_proj.weight)
    )
