"""PEFT on converted models, and the conversion of PEFT's models, against PEFT on float weights."""

import copy
import pickle

import pytest
import torch
from hub_models import DEVICE, GPU, IDS, SMALL, error, language_model, layers_of, output

import onepass

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config")


def converted(model, **options):
    onepass.quantize_model(model, "int8", **SMALL | options)
    return model


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(**dict(r=16, lora_alpha=8, target_modules="all-linear", init_lora_weights=False) | options)
    return peft.get_peft_model(model, config).eval()


def gradients(model):
    model.zero_grad()
    model(IDS, labels=IDS).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("first", ["convert", "adapt"])
@pytest.mark.parametrize("name, options", [("Llama", {}), ("Llama", {"use_dora": True}), ("GPT2", {})])
def test_either_order_trains_disables_and_merges(first, name, options):
    source = language_model(name, "ForCausalLM" if name == "Llama" else "LMHeadModel")
    plain, base = adapted(copy.deepcopy(source), **options), converted(copy.deepcopy(source))
    model = adapted(converted(source), **options) if first == "convert" else converted(adapted(source, **options))
    true = output(plain)
    assert len(layers_of(model)) == len(layers_of(base)) == (14 if name == "Llama" else 8)
    assert error(output(model), true) < 0.04 < 0.15 < error(output(base), true)
    assert error(gradients(model), gradients(plain)) < 0.08
    fused = [call.op for call in onepass.explain(output, model).calls].count("low_rank_linear")
    assert fused == (0 if options else len(layers_of(model)))
    with model.disable_adapter():
        assert error(output(model), output(base)) < 0.03
    assert torch.equal(output(pickle.loads(pickle.dumps(model))), output(model))
    for safe in False, True:
        merged = copy.deepcopy(model).merge_and_unload(safe_merge=safe)
        assert layers_of(merged) == layers_of(base) and error(output(merged), true) < 0.05


def test_all_linear_takes_narrow_and_converted_layers_alike():
    model = adapted(converted(language_model(), min_features=64))
    assert len(layers_of(model)) == 10
    assert len({name.split(".")[-4] for name, each in model.named_parameters() if each.requires_grad}) == 7


def test_dropout_drops_only_in_training():
    model = adapted(converted(language_model()), lora_dropout=1.0)
    with model.disable_adapter():
        without = output(model)
    assert error(output(model.train()), without) < 1e-5 < 0.15 < error(output(model.eval()), without)


@pytest.mark.parametrize("first", ["convert", "adapt"])
def test_modules_to_save_train_in_floats_and_load(first, tmp_path):
    source, options = language_model(), {"target_modules": ["q_proj"], "modules_to_save": ["down_proj", "lm_head"]}
    fresh = converted(copy.deepcopy(source))
    model = adapted(converted(source), **options) if first == "convert" else converted(adapted(source, **options))
    before, copies = output(model), model.base_model.model.model.layers[0].mlp.down_proj.modules_to_save
    gradients(model)
    assert type(copies["default"]) is torch.nn.Linear and copies["default"].weight.grad.any()
    torch.optim.SGD([copies["default"].weight], 1.0).step()
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(fresh, tmp_path)
    assert torch.equal(output(again), output(model)) and error(output(model), before) > 0.05


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_trainer_checkpoints_and_resumes(tmp_path):
    from onepass.integrations.transformers import OnepassConfig

    language_model().save_pretrained(tmp_path / "float")

    def trained(folder, config, resume=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
        options = dict(max_steps=8, save_steps=4, learning_rate=0.02, gradient_checkpointing=True, use_cpu=not GPU)
        arguments = transformers.TrainingArguments(tmp_path / folder, report_to=[], disable_tqdm=True, **options)
        data = [{"input_ids": row, "labels": row} for row in IDS.cpu()]
        model = adapted(model, init_lora_weights=True)
        transformers.Trainer(model, arguments, train_dataset=data).train(resume)
        return model.eval()(IDS, labels=IDS).loss.item()

    config = OnepassConfig(**SMALL)
    true, loss = trained("plain", None), trained("ours", config)
    assert true < 2 and loss == pytest.approx(true, rel=0.1)
    assert trained("resumed", config, str(tmp_path / "ours" / "checkpoint-4")) == pytest.approx(loss, rel=1e-3)


def test_an_adapter_in_transformers_own_hands(tmp_path):
    source = language_model()
    model, fresh = converted(copy.deepcopy(source)), converted(source)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    fresh.load_adapter(tmp_path, device_map=DEVICE)
    assert not (tmp_path / "model.safetensors").exists() and torch.equal(output(fresh), output(model))


def test_the_gradient_in_8_bits_is_near_and_follows_the_weights():
    source = language_model()
    true, model = gradients(adapted(copy.deepcopy(source))), adapted(converted(source, quantize_grad=True))
    exact = copy.deepcopy(model)
    for name in layers_of(exact):
        exact.get_submodule(name).quantize_grad = False
    assert 0 < error(gradients(model), gradients(exact)) < 0.05 and error(gradients(model), true) < 0.08
    for each in model, exact:
        each.get_submodule(layers_of(each)[-1]).weight.neg_()
    assert error(gradients(model), gradients(exact)) < 0.05 < 0.3 < error(gradients(model), true)


@pytest.mark.parametrize("dora", [False, True])
def test_compiling(dora):
    model = adapted(converted(language_model(num_hidden_layers=1)), target_modules=["up_proj"], use_dora=dora)
    mlp, x = model.base_model.model.model.layers[0].mlp, torch.randn(3, 64, device=DEVICE)
    torch.compiler.reset()
    assert error(torch.compile(mlp, backend="aot_eager", fullgraph=not dora)(x), mlp(x)) < 0.01
