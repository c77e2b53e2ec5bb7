"""Adapters over 8-bit and plain layers, against float64 and against PEFT."""

import copy
import json
import pickle
import warnings

import pytest
import torch
from conftest import GPU
from safetensors.torch import load_file, save_file
from torch import nn

import onepass
from onepass import lora
from onepass.checkpoints import patterns
from onepass.nn import QuantLinear

DEVICE = "cuda" if GPU else "cpu"
SIZES = {"wide": (128, 64), "plain": (16, 64)}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.plain = QuantLinear(nn.Linear(64, 128, device=DEVICE)), nn.Linear(64, 16, device=DEVICE)

    def forward(self, x):
        return torch.cat([self.wide(x), self.plain(input=x)], -1)


def key(name, half):
    return f"base_model.model.{name}.lora_{half}.weight"


def write(folder, ranks=(4, 4), tensors=(), **config):
    """Gives each layer's B @ A."""
    matrices = {}
    for (name, (N, K)), rank in zip(SIZES.items(), ranks, strict=True):
        matrices |= {key(name, "A"): torch.randn(rank, K) / 64, key(name, "B"): torch.randn(N, rank) / 64}
    folder.mkdir(exist_ok=True)
    kept = {name: value for name, value in (matrices | dict(tensors)).items() if value is not None}
    save_file(kept, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "use_dora": False} | config
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return [(matrices[key(name, "B")].double() @ matrices[key(name, "A")].double()).to(DEVICE) for name in SIZES]


def check_update(model, x, before, update):
    torch.testing.assert_close((model(x) - before).double(), x.double() @ update.T, atol=1e-6, rtol=1e-3)


@pytest.fixture
def x():
    return torch.randn(3, 5, 64, device=DEVICE)


@pytest.mark.parametrize(
    "ranks, config, factors",
    [
        ((4, 4), {}, (1, 1)),
        ((4, 4), {"lora_alpha": 6, "use_rslora": True}, (3, 3)),
        ((4, 2), {"rank_pattern": {"lain": 9, "pl.*": 2}, "alpha_pattern": {"^wide": 12}}, (3, 2)),
    ],
)
def test_the_whole_of_a_small_update_shows_at_any_strength_until_it_is_removed(tmp_path, x, ranks, config, factors):
    model, parts = Pair(), write(tmp_path, ranks, **config)
    update, before, names = (
        torch.cat([part * f for part, f in zip(parts, factors, strict=True)]),
        model(x),
        dir(model.plain),
    )
    assert parts[0].norm() < 0.01 * onepass.dequantize(model.wide.weight).norm()
    assert not any(parameter.requires_grad for parameter in lora.load(model, tmp_path))
    for same in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        check_update(same, x, before, update)
    lora.set_strength(model, -0.5)
    check_update(model, x, before, update * -0.5)
    for each in same, model:
        lora.remove(each)
        assert torch.equal(each(x), before) and dir(each.plain) == names and not each.plain._forward_hooks


def test_adapters_add_and_outlive_a_reload_of_the_weights(tmp_path, x):
    model = Pair()
    before, first, second = model(x), torch.cat(write(tmp_path / "a")), torch.cat(write(tmp_path / "b"))
    other = copy.deepcopy(model)
    other.plain = QuantLinear(other.plain)
    onepass.save_quantized(other, tmp_path)
    lora.load(model, tmp_path / "a")
    lora.load(model, tmp_path / "b", name="style", strength=2)
    check_update(model, x, before, first + 2 * second)
    lora.remove(model)
    onepass.load_quantized(model, tmp_path)
    check_update(model, x, other(x), 2 * second)


def test_converting_a_layer_keeps_its_adapter(tmp_path, x):
    model, update = Pair(), torch.cat(write(tmp_path))
    lora.load(model, tmp_path, strength=0)
    onepass.quantize_model(model, torch.float8_e4m3fn, min_features=16)
    before = model(x)
    lora.set_strength(model, 1)
    check_update(model, x, before, update)


def test_training_moves_only_the_adapter_and_it_saves(tmp_path, x):
    model = Pair()
    fresh, before = copy.deepcopy(model), model(x).detach()
    parameters = lora.add(model, ["wide", "plain"], rank=4, alpha=8)
    assert torch.equal(model(x), before)
    assert {id(p) for p in model.parameters() if p.requires_grad} == set(map(id, parameters))
    target, optimizer = before + x[..., :1], torch.optim.Adam(parameters, lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := (model(x) - target).square().mean()).backward()
        optimizer.step()
    assert loss < 0.05 * (before - target).square().mean()
    lora.save(model, tmp_path / "new" / "adapter")
    assert all(p.requires_grad for p in lora.load(fresh, tmp_path / "new" / "adapter", trainable=True))
    assert torch.equal(fresh(x), model(x))
    lora.remove(model)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize(
    "tensors, config, words",
    [
        ({}, {"use_dora": True}, "adapter_config.json: use_dora"),
        ({}, {"modules_to_save": ["head"]}, "modules_to_save"),
        ({}, {"a_future_variant": {"on": 1}}, "a_future_variant"),
        ({}, {"bias": "all"}, "bias"),
        ({}, {"peft_type": "LOHA"}, "LOHA"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"r": 0}, "r for .* positive"),
        ({}, {"lora_alpha": "4"}, "lora_alpha"),
        ({}, {"alpha_pattern": {"(": 1}}, "regular expressions"),
        ({}, {"rank_pattern": {"(a{9999}){9999}": 1}}, r"keys of rank_pattern .* characters .*\(a\{9999"),
        ({}, {"alpha_pattern": {"a{99999999999}": 1}}, r"keys of alpha_pattern .*a\{9999"),
        ({}, {"lora_alpha": 10**400}, "lora_alpha for .* finite"),
        ({}, {"bias": "x" * 5000}, "^.{,1200}$"),
        ({}, {"rank_pattern": {"wide": 8}}, r"wide.lora_A.weight must have shape \(8, 64\)"),
        ({key("wide", "B"): None}, {}, "safetensors: .*wide.lora_B.weight is missing"),
        ({key("wide", "B"): torch.full((128, 4), torch.nan)}, {}, "finite"),
        ({key("zebra", "A"): torch.ones(4, 64)}, {}, "no linear layer named 'zebra'"),
        ({"base_model.model.z.lora_embedding_A": torch.ones(4, 64)}, {}, "lora_embedding_A is unexpected"),
        ({"base_model.model.plain.base_layer.weight": torch.ones(16, 64)}, {}, "base_layer.weight must equal"),
    ],
)
def test_what_cannot_be_honoured_changes_nothing(tmp_path, tensors, config, words):
    model = Pair()
    before = repr(model)
    write(tmp_path, tensors=tensors, **config)
    with pytest.raises(ValueError, match=words):
        lora.load(model, tmp_path, trainable=True)
    assert repr(model) == before and model.plain.weight.requires_grad


def test_a_pattern_that_backtracks_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.1)
    model = nn.ModuleDict({"a" * 50: nn.Linear(4, 4)})
    lora.add(model, "a" * 50)
    lora.save(model, tmp_path)
    lora.remove(model)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"rank_pattern": {r"(.|.)*\d": 2}}))
    with pytest.raises(ValueError, match=r"adapter_config.json: the keys of rank_pattern .* seconds, got '\(\.\|"):
        lora.load(model, tmp_path)
    assert not hasattr(model["a" * 50], "adapters")


def test_a_layer_with_no_adapter_does_not_run_its_parametrization():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    nn.utils.parametrizations.spectral_norm(model[1])  # each reading of the weight is a step of its iteration
    before = copy.deepcopy(model.state_dict())
    lora.add(model, "0")
    lora.set_strength(model, 0.5)
    lora.remove(model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_bad_arguments(tmp_path):
    model = Pair()
    assert [tuple(p.shape) for p in lora.add(model, rank=2)] == [(2, 64), (128, 2)]
    before = repr(model)
    for call, words in [
        (lambda: lora.add(model), "name must be new"),
        (lambda: lora.add(model, name="a.b"), "no dot"),
        (lambda: lora.add(model, ["plain", "ide"], name="b"), r"\['plain', 'wide'\], got 'ide'"),
        (lambda: lora.add(model, [], name="b"), "targets"),
        (lambda: lora.add(model, rank=0, name="b"), "rank"),
        (lambda: lora.add(nn.MultiheadAttention(8, 1), "out_proj"), "out_proj"),
        (lambda: lora.set_strength(model, float("nan")), "strength"),
        (lambda: lora.remove(model, name="b"), r"\['default'\], got 'b'"),
        (lambda: lora.load(model, tmp_path / "none", name="b"), "adapter_config.json"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            call()
    assert repr(model) == before


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options", [{}, dict(use_rslora=True, rank_pattern={"c_fc": 2}, alpha_pattern={"attn.c_proj": 3})]
)
@torch.no_grad()
def test_adapters_go_to_and_from_peft(tmp_path, options):
    peft = pytest.importorskip("peft")
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=32)).to(DEVICE).eval()
    ids, targets = torch.arange(9, device=DEVICE)[None], ["c_attn", "c_proj", "c_fc", "lm_head"]
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(copy.deepcopy(base), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    assert any("base_layer" in name for name in load_file(tmp_path / "theirs" / "adapter_model.safetensors"))
    wanted, plain, converted = theirs(ids).logits, copy.deepcopy(base), copy.deepcopy(base)
    onepass.quantize_model(converted, torch.int8, min_features=64)
    for model in plain, converted:
        lora.load(model, tmp_path / "theirs")
    torch.testing.assert_close(plain(ids).logits, wanted)
    assert (converted(ids).logits - wanted).norm() < 0.03 * (base(ids).logits - wanted).norm()
    lora.save(converted, tmp_path / "ours")
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "ours").eval()(ids).logits, wanted)


def test_a_trained_head_that_is_not_saved_is_named(tmp_path):
    model = Pair()
    lora.add(model)
    with warnings.catch_warnings(action="error"):
        lora.save(model, tmp_path)
    model.plain.requires_grad_()
    with pytest.warns(UserWarning, match="plain.weight, plain.bias can be trained too"):
        lora.save(model, tmp_path)


def test_names_are_plain_though_blocks_are_compiled(tmp_path, x):
    model = nn.Sequential(Pair())
    plain, wrapped = copy.deepcopy(model), nn.Sequential(torch.compile(copy.deepcopy(model[0]), backend="eager"))
    for parameter in lora.add(model):
        nn.init.normal_(parameter)
    wanted = model(x)
    model[0] = torch.compile(model[0], backend="eager")
    lora.save(model, tmp_path)
    for each in plain, wrapped:
        lora.load(each, tmp_path)
    assert torch.equal(plain(x), wanted) and torch.equal(wrapped[0]._orig_mod(x), wanted)


def test_merging_keeps_a_large_update_and_takes_the_adapters_off(tmp_path, x):
    model, first, second = Pair(), torch.cat(write(tmp_path / "a")), torch.cat(write(tmp_path / "b"))
    true = model(x).double() + x.double() @ (200 * first + 100 * second).T
    lora.load(model, folder=tmp_path / "a", strength=200)
    lora.load(model, tmp_path / "b" / "adapter_model.safetensors", name="b", strength=100)
    lora.merge(model, name="b")
    assert list(model.wide.adapters) == ["default"]
    lora.merge(model)
    assert not model.wide.adapters and not hasattr(model.plain, "adapters")
    assert (model(x) - true).norm() < 0.06 * true.norm()
    torch.testing.assert_close(model(x)[..., 128:].double(), true[..., 128:], atol=1e-5, rtol=1e-5)
    with pytest.raises(ValueError, match="must have an adapter"):
        lora.merge(model)


def test_merging_into_a_tied_weight_is_refused():
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    model[1].weight = model[0].weight
    lora.add(model, "1")
    with pytest.raises(ValueError, match="1 must have a weight of its own"):
        lora.merge(model)
