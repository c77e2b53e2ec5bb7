"""Loading, saving and offloading converted models through transformers and accelerate."""

import copy
import os
import pickle
import re
import subprocess
import sys
import tempfile
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from hub_models import DEVICE, GPU, IDS, SMALL, error, language_model, layers_of, output, word_tokenizer
from oracles import same_bits
from safetensors.torch import load_file, load_model, save_file, save_model

import onepass

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
from onepass.integrations.transformers import OnepassConfig  # noqa: E402

MODELS = {
    "Llama": lambda: language_model(tie_word_embeddings=True),
    "GPT2": lambda: language_model("GPT2", "LMHeadModel"),
    "GPTNeoX": lambda: language_model("GPTNeoX"),
    "Mixtral": lambda: language_model("Mixtral", num_local_experts=2, num_experts_per_tok=1),
    "Bert": lambda: language_model("Bert", "ForMaskedLM"),
    "T5": lambda: language_model("T5", "ForConditionalGeneration", d_kv=16, d_ff=64, num_decoder_layers=1),
}


def converted(model, dtype="int8"):
    onepass.quantize_model(model, dtype, **SMALL)
    return model


def assert_same(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert layers_of(model) and ours.keys() == theirs.keys() and all(same_bits(ours[key], theirs[key]) for key in ours)
    assert torch.equal(output(model), output(other))
    ours, theirs = ([call.op for call in onepass.explain(output, each).calls] for each in (model, other))
    assert ours == theirs


@pytest.mark.parametrize("name, dtype", [*((name, "int8") for name in MODELS), ("Llama", "fp8")])
def test_converting_while_loading_and_saving_give_the_bits_of_quantize_model(name, dtype, tmp_path):
    (source := MODELS[name]()).save_pretrained(tmp_path / "float")
    load = type(source).from_pretrained
    wanted = converted(load(tmp_path / "float", device_map=DEVICE), dtype)
    config = OnepassConfig(dtype, **SMALL)
    loaded, about = load(tmp_path / "float", quantization_config=config, device_map=DEVICE, output_loading_info=True)
    assert_same(loaded, wanted)
    assert not any(about.values()) and set(layers_of(loaded)) <= set(loaded.hf_quantizer.report.swapped)
    for model, shard in (loaded, "20KB"), (wanted, "1GB"):
        model.save_pretrained(tmp_path / shard, max_shard_size=shard)
        again, about = load(tmp_path / shard, device_map=DEVICE, output_loading_info=True)
        assert_same(again, wanted)
        assert not any(about.values()) and again.dtype == torch.float32


def test_each_float_weight_is_gone_before_the_next_is_read(tmp_path, monkeypatch):
    from onepass.models import recipe

    language_model().save_pretrained(tmp_path)
    seen, alive, quantize = [], [], recipe.quantize

    def counting(weight, *args, **kwargs):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(weight.untyped_storage()))
        return quantize(weight, *args, **kwargs)

    monkeypatch.setattr(recipe, "quantize", counting)
    config = OnepassConfig(**SMALL)
    with onepass.backend("reference"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, dtype=torch.bfloat16)
    assert alive == [0] * 14


def test_heads_may_come_and_go_and_layers_may_be_of_any_kind(tmp_path):
    model = language_model()
    attention = model.model.layers[0].self_attn
    for name, kind in {"q_proj": {"per": (128, 128)}, "k_proj": {"inputs": 0.05}, "o_proj": {"inputs": None}}.items():
        setattr(attention, name, onepass.nn.QuantLinear(getattr(attention, name), **kind))
    with onepass.backend("reference"):
        converted(model).save_pretrained(tmp_path / "whole")
        assert_same(transformers.AutoModel.from_pretrained(tmp_path / "whole", device_map=DEVICE), model.model)
        model.model.save_pretrained(tmp_path / "base")
        headed = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", device_map=DEVICE)
        assert_same(headed.model, model.model)


def test_what_float16_models_keep_in_float32_is_left(tmp_path):
    MODELS["T5"]().save_pretrained(tmp_path)
    load = partial(transformers.T5ForConditionalGeneration.from_pretrained, tmp_path, dtype=torch.float16)
    with onepass.backend("reference"):
        loaded = load(quantization_config=OnepassConfig(**SMALL), device_map=DEVICE)
        assert_same(loaded, converted(load(device_map=DEVICE)))
    assert "float32" in loaded.hf_quantizer.report.left["encoder.block.0.layer.1.DenseReluDense.wo"]


@pytest.mark.parametrize("how", ["a part", "by hand", "by hand, in a copy"])
def test_a_model_that_is_converted_in_part_saves_whole(how, tmp_path):
    model = language_model()
    if how == "a part":
        converted(model.model.layers)
    else:
        model.lm_head = onepass.nn.QuantLinear(model.lm_head, torch.int8)
        if how == "by hand, in a copy":
            model = copy.deepcopy(language_model())
            model.lm_head = onepass.nn.QuantLinear(model.lm_head, torch.int8)
            onepass.quantize_model(model, "int8", skip="*")
    model.save_pretrained(tmp_path)
    onepass.quantize_model(model, "int8", skip="*")  # which fuses it, as loading does
    assert_same(type(model).from_pretrained(tmp_path, device_map=DEVICE), model)


def test_a_process_without_onepass_raises(tmp_path):
    converted(language_model()).save_pretrained(tmp_path)
    code = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert done.returncode and "got onepass" in done.stderr and "mismatch" in done.stderr.lower()


@pytest.mark.parametrize("leaf", ["codes", "scale", "weight"])
def test_a_layer_with_a_tensor_missing_is_refused(leaf, tmp_path):
    converted(language_model()).save_pretrained(tmp_path)
    tensors, key = load_file(tmp_path / "model.safetensors"), f"model.layers.1.mlp.up_proj.{leaf}"
    save_file({name: tensor.clone() for name, tensor in tensors.items() if name != key}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{key} is missing"):
        transformers.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "options, words",
    [({"dtype": "int7"}, "dtype must be one of"), ({"skip": [1]}, "skip"), ({"attention": 1}, "attention")],
)
def test_bad_settings(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        OnepassConfig(**options)


@pytest.mark.filterwarnings("ignore:Attempting to save")
@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_a_model_that_is_partly_on_disk(dtype, tmp_path):
    (source := language_model()).save_pretrained(tmp_path / "float")
    wanted = output(converted(source, dtype))
    source.save_pretrained(tmp_path / "saved")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), DEVICE)
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}

    def load(name, **options):
        folder = tempfile.mkdtemp(dir=tmp_path)
        return type(source).from_pretrained(tmp_path / name, device_map=places, offload_folder=folder, **options)

    config = OnepassConfig(dtype, **SMALL)
    for model in converted(load("float"), dtype), load("float", quantization_config=config), load("saved"):
        got = output(model)  # a CPU rotates in another order than a GPU, and so rounds a few codes otherwise
        assert len(layers_of(model)) == 14 and error(got, wanted) <= (0.04 if GPU and dtype == "int8" else 0)
        assert model.model.layers[1].mlp.up_proj.codes.is_meta
        model.save_pretrained(tmp_path / "again")
        assert torch.equal(output(type(source).from_pretrained(tmp_path / "again", device_map=DEVICE)), got)


def test_other_savers(tmp_path):
    model, other = converted(language_model()), converted(language_model())
    save_model(model, tmp_path / "whole.safetensors")
    load_model(other, tmp_path / "whole.safetensors")
    assert_same(other, model)
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    accelerate.load_checkpoint_in_model(other := converted(language_model()), str(tmp_path / "model.safetensors"))
    assert_same(other, model)


def test_the_public_methods_of_a_model(tmp_path):
    model = language_model("GPT2", "LMHeadModel")
    count, size, true = model.num_parameters(), model.get_memory_footprint(), output(model)
    wanted = output(converted(model, "fp8"))
    assert model.num_parameters() == count and model.get_memory_footprint() < 0.7 * size
    assert model.dtype == model.transformer.h[0].mlp.c_fc.weight.dtype == torch.float32
    model.requires_grad_().tie_weights()
    model.resize_token_embeddings(64, mean_resizing=False)
    model.set_attn_implementation("sdpa")
    model.zero_grad()
    for each in model.float(), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert error(output(each)[..., :50], wanted) < 1e-5
    model.gradient_checkpointing_enable()
    assert model.generate(IDS, max_new_tokens=2, do_sample=False).shape == (2, 9)
    model.dequantize().save_pretrained(tmp_path)
    plain = type(model).from_pretrained(tmp_path, device_map=DEVICE)
    assert not layers_of(plain) and error(output(plain)[..., :50], true) < 0.1


def test_a_pipeline(tmp_path):
    model = language_model(vocab_size=6)
    for each in model, word_tokenizer():
        each.save_pretrained(tmp_path)
    options = {"quantization_config": OnepassConfig(**SMALL)}
    pipeline = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=options)
    assert len(layers_of(pipeline.model)) == 14 and pipeline("a b", max_new_tokens=2)[0]["generated_text"][:3] == "a b"


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    for each in language_model("Bert", "Model"), word_tokenizer():
        each.save_pretrained(tmp_path / "float")
    model = converted(library.SentenceTransformer(str(tmp_path / "float")))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    again = library.SentenceTransformer(str(tmp_path / "saved"))
    assert layers_of(again) == layers_of(model) != [] and (again.encode(["a b"]) == model.encode(["a b"])).all()


@pytest.mark.skipif(sys.platform != "linux" or GPU, reason="it reads Linux's account of memory, which sandboxes lack")
def test_the_pages_of_a_converted_weight_do_not_stay_resident(tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path], text=True).strip() == "tmpfs":
        pytest.skip("the folder is itself in memory")
    language_model(hidden_size=256, intermediate_size=4096, num_hidden_layers=1).save_pretrained(tmp_path)
    with open(path := tmp_path / "model.safetensors", "rb") as file:
        os.fsync(file)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=OnepassConfig())
    resident = re.findall(re.escape(str(path)) + r".*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.DOTALL)
    assert layers_of(model) and sum(map(int, resident)) * 1024 < 0.5 * path.stat().st_size
