"""`attention=True` in transformers and diffusers, and comfy-kitchen's `int8_attention`."""

import copy
import importlib
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from hub_models import DEVICE, GPU, SMALL, flux, language_model, varied
from torch._dynamo.backends.common import aot_autograd

import onepass
from onepass.attention import ops, plan
from onepass.runtime.device import Device

FORCED = "triton" if GPU else "reference"  # which takes 8 bits at any length
NO_LAYERS = {"min_features": 10**6}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def attended(call):
    """The result under the forced backend, and who took each of its calls of attention."""
    results = []
    with onepass.backend(FORCED):
        calls = onepass.explain(lambda: results.append(call())).calls
    return results[0], [each.backend for each in calls if each.op == "attention"]


def assert_close(got, true):
    """Hopper's default, FP8, has twice the error of INT8."""
    assert 0 < (got.float() - true.float()).norm() / true.float().norm() < (0.1 if GPU else 0.05)


def switched(model, **options):
    """A copy. `model` gets all the rest of the conversion."""
    twin = copy.deepcopy(model)
    onepass.quantize_model(model, "int8", **NO_LAYERS | options)
    assert "attention in 8 bits" in str(onepass.quantize_model(twin, "int8", attention=True, **NO_LAYERS | options))
    return twin


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize(("name", "kind"), [("Llama", "Model"), ("Bert", "Model")])
def test_transformers_with_padding(name, kind, side):
    model, ids = language_model(name, kind).half(), torch.randint(1, 50, (2, 150), device=DEVICE)
    mask = torch.ones_like(ids)
    if side:
        mask[1, slice(0, 130) if side == "left" else slice(20, None)] = 0
    ours, true = switched(model), model(ids, attention_mask=mask).last_hidden_state
    got, takers = attended(lambda: ours(ids, attention_mask=mask).last_hidden_state)
    assert takers == [FORCED] * 2
    assert_close(got[1][mask[1] == 1], true[1][mask[1] == 1])
    assert torch.equal(ours(ids, attention_mask=mask).last_hidden_state, true)  # too short for 8 bits


def test_a_sliding_window_and_a_second_chunk_keep_their_masks():
    model, ids = language_model("Mistral", sliding_window=8).half(), torch.randint(1, 50, (1, 40), device=DEVICE)
    ours = switched(model)
    got, takers = attended(lambda: ours(ids).logits)
    assert takers == ["pytorch"] * 2 and torch.equal(got, model(ids).logits)
    ours = switched(model := language_model().half())
    cache = ours(ids[:, :30], use_cache=True).past_key_values
    got, takers = attended(lambda: ours(ids[:, 30:], past_key_values=cache).logits)
    assert takers == ["pytorch"] * 2 and (got - model(ids).logits[:, 30:]).abs().max() < 0.02


def test_the_switch_is_off_by_default_and_is_saved_and_loaded(tmp_path):
    library = pytest.importorskip("transformers")
    from onepass.integrations.transformers import OnepassConfig

    model, ids = language_model().half(), torch.randint(1, 50, (1, 20), device=DEVICE)
    model.save_pretrained(tmp_path / "float")

    def load(folder, **options):
        return library.AutoModelForCausalLM.from_pretrained(tmp_path / folder, device_map=DEVICE, **options)

    plain = load("float", quantization_config=OnepassConfig(**SMALL))
    assert attended(lambda: plain(ids))[1] == []
    converted = switched(model, **SMALL)
    converted.save_pretrained(tmp_path / "ours")
    loaded = load("float", quantization_config=OnepassConfig(attention=True, **SMALL))
    for each in loaded, load("ours"), pickle.loads(pickle.dumps(converted)):
        assert attended(lambda each=each: each(ids))[1] == [FORCED] * 2
    assert torch.equal(loaded.generate(ids, max_new_tokens=3), plain.generate(ids, max_new_tokens=3))
    with pytest.raises(TypeError, match="attention must be True or False"):
        OnepassConfig(attention="yes")


def test_the_report_names_what_keeps_its_attention():
    eager = language_model(attn_implementation="eager")
    assert 'its attention is "eager"' in str(onepass.quantize_model(eager, "int8", attention=True))
    assert "call onepass.attention" in str(onepass.quantize_model(torch.nn.Sequential(), "int8", attention=True))


def _randn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.float16)


@pytest.mark.parametrize("layers", [NO_LAYERS, SMALL], ids=["alone", "in fused blocks"])
def test_diffusers_backend(layers):
    model = flux().half()
    given = dict(hidden_states=_randn(1, 30, 16), encoder_hidden_states=_randn(1, 5, 32), timestep=_randn(1).abs())
    given |= dict(pooled_projections=_randn(1, 32), img_ids=_randn(30, 3), txt_ids=_randn(5, 3))
    ours = pickle.loads(pickle.dumps(switched(model, **layers)))
    got, takers = attended(lambda: ours(**given).sample)
    assert takers == [FORCED] * 3
    assert_close(got, model(**given).sample)
    assert torch.equal(ours(**given).sample, model(**given).sample)
    ours.reset_attention_backend()
    assert attended(lambda: ours(**given))[1] == []
    ours.set_attention_backend("onepass")
    assert attended(lambda: ours(**given))[1] == [FORCED] * 3


def test_an_older_processor_of_diffusers():
    library = pytest.importorskip("diffusers")
    layer = varied(library.models.attention_processor.Attention(64, heads=2, dim_head=32)).half()
    ours, x = pickle.loads(pickle.dumps(switched(layer))), _randn(2, 50, 64)
    got, takers = attended(lambda: ours(x))
    assert takers == [FORCED]
    assert_close(got, layer(x))
    assert torch.equal(ours(x), layer(x))


@pytest.fixture
def always_pays(monkeypatch):
    """The planner's own path, as on an H100, for any length."""
    monkeypatch.setattr(plan, "crossover", lambda *args: plan.Crossover(1, 1))
    monkeypatch.setattr(diffusers_attention(), "_LEAST_TOKENS", 1)
    monkeypatch.setattr(ops, "_too_small", OrderedDict())
    if not GPU:
        monkeypatch.setattr(ops, "_gpu", lambda where: Device("sm_90", 132))


def diffusers_attention():
    pytest.importorskip("diffusers")
    return importlib.import_module("onepass.models.libraries.diffusers_attention")


def _wan_block():
    block = pytest.importorskip("diffusers.models.transformers.transformer_wan").WanTransformerBlock(128, 128, 2)
    angles = _randn(1, 40, 1, 64).float()
    return block, (_randn(1, 40, 128), _randn(1, 9, 128), _randn(1, 6, 128), (angles.cos(), angles.sin())), 2


def _older_processor():
    layer = pytest.importorskip("diffusers").models.attention_processor.Attention(128, heads=2, dim_head=64)
    return layer, (_randn(1, 40, 128),), 1


def _llama():
    model = language_model("Llama", "Model", hidden_size=128, num_attention_heads=2)
    return model, (torch.randint(1, 50, (1, 40), device=DEVICE),), 2


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [_wan_block, _older_processor, _llama])
def test_a_switched_module_is_one_graph_and_stays_compiled(always_pays, make, dynamic):
    (module, args, calls), graphs = make(), []
    ours = switched(module.to(DEVICE).half().eval(), **SMALL)
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph) or graph.forward)
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=dynamic)
    for _ in range(3):
        got = compiled(*args)
    (graph,) = graphs
    assert sum("onepass.attention" in str(node.target) for node in graph.graph.nodes) == calls
    assert_close(got[0], module(*args)[0])


def test_comfy_kitchen():
    library = pytest.importorskip("comfy_kitchen")
    from onepass.integrations import comfy_kitchen

    comfy_kitchen.register()
    q, k, v = _randn(1, 70, 4, 64).transpose(1, 2), _randn(1, 2, 90, 64), _randn(1, 2, 90, 64)
    for mask, taker in (None, FORCED), (torch.arange(90, device=DEVICE) < 50, FORCED), (_randn(70, 90), "pytorch"):
        true = F.scaled_dot_product_attention(
            q, k, v, None if mask is None else mask.expand(70, 90), scale=0.1, enable_gqa=True
        )
        call = lambda mask=mask: library.int8_attention(q, k, v, scale=0.1, attn_mask=mask)  # noqa: E731
        if taker == "pytorch":
            assert torch.equal(call(), true)
        else:
            got, takers = attended(call)
            assert takers == [taker] and got.is_contiguous()
            assert_close(got, true)
