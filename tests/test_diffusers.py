"""Converted models in diffusers: loading, saving, offloading, caches and image LoRAs."""

import copy
import json
import pickle

import pytest
import torch
from hub_models import DEVICE, GPU, SMALL, drawn, error, flux, flux_pipeline, layers_of, output, varied
from oracles import same_bits
from safetensors.torch import save_file

import onepass
from onepass import lora

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
from onepass.integrations.diffusers import OnepassConfig  # noqa: E402

Flux = diffusers.FluxTransformer2DModel


def converted(model, dtype="int8"):
    onepass.quantize_model(model, dtype, **SMALL)
    return model


def assert_same(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert layers_of(model) and ours.keys() == theirs.keys() and all(same_bits(ours[key], theirs[key]) for key in ours)
    assert model.dtype == other.dtype and torch.equal(output(model), output(other))


@pytest.mark.parametrize("dtype, rest", [("int8", torch.float32), ("fp8", torch.bfloat16)])
def test_converting_while_loading_and_saving_give_the_bits_of_quantize_model(dtype, rest, tmp_path):
    flux().save_pretrained(tmp_path / "float", max_shard_size="200KB")
    options = {"torch_dtype": rest, "device_map": DEVICE}
    with onepass.backend("triton" if GPU else "numba" if rest == torch.float32 else "reference"):
        wanted = converted(Flux.from_pretrained(tmp_path / "float", **options), dtype)
        loaded = Flux.from_pretrained(tmp_path / "float", quantization_config=OnepassConfig(dtype, **SMALL), **options)
        assert_same(loaded, wanted)
        for model, shard in (loaded, "100KB"), (pickle.loads(pickle.dumps(wanted)), "1GB"):
            model.save_pretrained(tmp_path / shard, max_shard_size=shard)
            again, about = Flux.from_pretrained(tmp_path / shard, output_loading_info=True, **options)
            assert_same(again, wanted)
            assert not any(about.values()) and again.dtype == rest


def test_diffusers_alone_refuses_the_folder(tmp_path, monkeypatch):
    converted(flux()).save_pretrained(tmp_path)
    monkeypatch.delitem(diffusers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "onepass")
    with pytest.raises(ValueError, match="Unknown quantization type, got onepass"):
        Flux.from_pretrained(tmp_path)


@pytest.mark.parametrize("by", ["mapping", "backend"])
def test_a_pipeline_converts_saves_and_loads(by, tmp_path):
    pytest.importorskip("onepass.integrations.transformers")
    (source := flux_pipeline(flux())).save_pretrained(tmp_path / "float")
    wanted, absent = (
        converted(source.transformer.cpu()).to(DEVICE),
        {name: None for name, each in source.components.items() if not each},
    )
    if by == "mapping":
        config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": OnepassConfig(**SMALL)})
    else:
        config = diffusers.PipelineQuantizationConfig(quant_backend="onepass", quant_kwargs=SMALL)
    loaded = diffusers.FluxPipeline.from_pretrained(tmp_path / "float", quantization_config=config, **absent)
    assert_same(loaded.to(DEVICE).transformer, wanted)
    loaded.save_pretrained(tmp_path / "saved")
    assert_same(diffusers.FluxPipeline.from_pretrained(tmp_path / "saved", **absent).to(DEVICE).transformer, wanted)


def test_a_single_file_and_a_model_that_is_partly_on_disk(tmp_path):
    (source := flux()).save_pretrained(tmp_path)
    options, on_cpu = {"quantization_config": OnepassConfig(**SMALL)}, converted(copy.deepcopy(source).cpu())
    wanted = converted(source)  # a GPU rotates in another order, and so rounds a few codes otherwise
    single = Flux.from_single_file(tmp_path / "diffusion_pytorch_model.safetensors", config=str(tmp_path), **options)
    assert_same(single.to(DEVICE), on_cpu.to(DEVICE))
    places = {name: "disk" if "single" in name else DEVICE for name, _ in source.named_children()}
    model = Flux.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload", **options)
    assert layers_of(model) == layers_of(wanted) and torch.equal(output(model), output(wanted))


def held_bytes(model, kinds=("cpu", "cuda")):
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()) if each.device.type in kinds)


def test_sequential_offload():
    pipeline = flux_pipeline(converted(flux(heads=8)))
    wanted, held = drawn(pipeline), held_bytes(pipeline.transformer)
    if GPU:
        pipeline.enable_sequential_cpu_offload()
    else:  # what that does, but it asks for "cpu:0", which accelerate cannot offload any model to
        pytest.importorskip("accelerate").cpu_offload(pipeline.transformer, torch.device("cpu"))
    assert torch.equal(drawn(pipeline), wanted) and held_bytes(pipeline.transformer) < 0.1 * held
    pipeline.remove_all_hooks()
    assert torch.equal(drawn(pipeline.to(DEVICE)), wanted)


GROUPS = {
    "blocks": {"num_blocks_per_group": 1},
    "leaves": {"offload_type": "leaf_level"},
    "disk": {"num_blocks_per_group": 1, "offload_to_disk_path": True},
    "blocks on a stream": {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True},
    "leaves on a stream": {"offload_type": "leaf_level", "use_stream": True},
    "model": None,
}


@pytest.mark.parametrize("dtype", ["int8", "fp8"] if GPU else ["int8"])
@pytest.mark.parametrize("how", [pytest.param(how, marks=[pytest.mark.gpu] * (how[-6:] == "stream")) for how in GROUPS])
def test_group_and_model_offload(how, dtype, tmp_path):
    output(converted(flux(heads=16), dtype)) if GPU else None  # so that workspaces exist
    start = torch.cuda.memory_allocated()
    pipeline = flux_pipeline(converted(flux(heads=16 if GPU else 4), dtype))
    wanted, held = drawn(pipeline), torch.cuda.memory_allocated() - start
    if how == "model":
        pipeline.enable_model_cpu_offload(device=DEVICE)
    else:
        options = GROUPS[how] | ({"offload_to_disk_path": str(tmp_path)} if how == "disk" else {})
        pipeline.to("cpu").transformer.enable_group_offload(torch.device(DEVICE), **options)
    for _ in range(2):  # hooks on the leaves have each layer called by itself, which rounds otherwise
        assert error(drawn(pipeline), wanted) <= ({"int8": 0.05, "fp8": 0.2}[dtype] if "leaves" in how else 0)
    assert torch.cuda.memory_allocated() - start <= 0.1 * held


def test_a_step_cache_skips_the_blocks_that_it_skipped_before():
    def calls(model, threshold):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
        found = len(onepass.explain(drawn, flux_pipeline(model), 3).calls), drawn(flux_pipeline(model), 3)
        model.disable_cache()
        return found

    plain = flux()
    model = converted(copy.deepcopy(plain))
    wanted, (every, never), (fewer, always) = drawn(flux_pipeline(model), 3), calls(model, 0.0), calls(model, 1e9)
    assert error(never, wanted) < 1e-5 and fewer < 0.8 * every and error(always, calls(plain, 1e9)[1]) < 0.05
    assert torch.equal(drawn(flux_pipeline(model), 3), wanted)


def test_the_public_methods_of_a_model(tmp_path):
    model = flux()
    count, true = model.num_parameters(), output(model)
    wanted = output(converted(model))
    assert model.num_parameters() == count and model.requires_grad_().dtype == torch.float32
    assert type(pickle.loads(pickle.dumps(model.state_dict()))).__module__ == "collections"
    with pytest.raises(ValueError, match="safe_serialization must be True"):
        model.save_pretrained(tmp_path, safe_serialization=False)
    model.fuse_qkv_projections()
    assert error(output(model), true) < 0.05
    model.unfuse_qkv_projections()
    model.set_attention_backend("native")
    model.enable_gradient_checkpointing()
    assert torch.equal(output(model), wanted)
    model.dequantize().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert not layers_of(plain := Flux.from_pretrained(tmp_path).to(DEVICE)) and error(output(plain), true) < 0.05


def diffusers_lora(folder):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q", "to_v", "proj_mlp"], init_lora_weights=False)
    (model := flux()).add_adapter(config)
    tensors = peft.utils.get_peft_model_state_dict(model)
    diffusers.FluxPipeline.save_lora_weights(folder, tensors, transformer_lora_adapter_metadata=config.to_dict())
    return folder / "pytorch_lora_weights.safetensors"


def kohya_lora(folder):
    tensors, sizes = {}, {"img_attn_qkv": (192, 64), "img_mlp_0": (256, 64), "txt_attn_proj": (64, 64)}
    for name, (N, K) in sizes.items():
        parts = {
            "lora_down.weight": torch.randn(4, K) / 8,
            "lora_up.weight": torch.randn(N, 4),
            "alpha": torch.tensor(1.0),
        }
        tensors |= {f"lora_unet_double_blocks_0_{name}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, folder / "kohya.safetensors")
    return folder / "kohya.safetensors"


@pytest.mark.parametrize("write", [diffusers_lora, kohya_lora])
def test_image_loras(write, tmp_path):
    path, source = write(tmp_path), flux()
    plain, ours, theirs = (flux_pipeline(copy.deepcopy(source)) for _ in range(3))
    plain.load_lora_weights(str(path), adapter_name="style")
    true = drawn(plain)
    assert error(output(source), true) > 0.15
    lora.load(ours.transformer, path)
    assert error(drawn(ours), true) < 1e-5
    lora.remove(ours.transformer)
    before = output(converted(ours.transformer))
    lora.load(ours.transformer, path)
    converted(theirs.transformer)
    theirs.load_lora_weights(str(path), adapter_name="style")
    assert error(drawn(ours), true) < 0.05 and error(drawn(theirs), true) < 0.05
    lora.merge(ours.transformer)
    assert error(drawn(ours), true) < 0.06
    for pipeline in plain, theirs:
        pipeline.set_adapters("style", 0.5)
    assert error(drawn(theirs), drawn(plain)) < 0.05 < error(drawn(plain), true)
    fused = flux_pipeline(copy.deepcopy(theirs.transformer))
    fused.fuse_lora()
    fused.unload_lora_weights()
    theirs.unload_lora_weights()
    assert error(drawn(fused), drawn(plain)) < 0.06 and torch.equal(drawn(theirs), before)


def test_a_kohya_file_for_a_unet(tmp_path):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "layers_per_block": 1}
    plain = varied(diffusers.UNet2DConditionModel(block_out_channels=(32,), cross_attention_dim=16, **blocks))
    ours, tensors, path = copy.deepcopy(plain), {}, tmp_path / "kohya.safetensors"
    for name, alpha in ("attn1_to_q", 1.0), ("attn1_to_out_0", 2.0), ("ff_net_2", 8.0):
        stem = f"lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_{name}"
        down, up = torch.randn(4, 128 if "ff" in name else 32), torch.randn(32, 4)
        tensors |= {
            f"{stem}.lora_down.weight": down,
            f"{stem}.lora_up.weight": up,
            f"{stem}.alpha": torch.tensor(alpha),
        }
        layer = plain.down_blocks[0].attentions[0].transformer_blocks[0]
        layer = layer.get_submodule(name.replace("_", ".").replace("to.", "to_"))
        layer.weight.data += (up @ down * alpha / 4).to(DEVICE)
    save_file(tensors, path)
    lora.load(ours, path)
    lora.merge(ours)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "tensors, words",
    [
        ({"transformer.x_embedder.lora_A.weight": (4, 16)}, "lora_B.weight is missing"),
        ({"transformer.zebra.lora_A.weight": (4, 16)}, "zebra.lora_A.weight is not a LoRA matrix"),
        ({"transformer.x_embedder.lora_A.weight": (4, 9), "transformer.x_embedder.lora_B.weight": (64, 4)}, "shapes"),
        ({"transformer.x_embedder.dora_scale": (64,)}, "only plain LoRA"),
    ],
)
def test_a_file_that_cannot_be_honoured(tensors, words, tmp_path):
    save_file({key: torch.ones(shape) for key, shape in tensors.items()}, tmp_path / "lora.safetensors")
    with pytest.raises(ValueError, match=words):
        lora.load(flux(), tmp_path / "lora.safetensors")
