"""`generate` after `onepass.compile` gives what it gave before.

With no GPU, a step is called where it would be replayed, which still tests all that surrounds the capture.
"""

import contextlib
import copy
import pickle

import pytest
import rewriting
import torch
from conftest import GPU

import onepass
from onepass.attention import decode_attention
from onepass.models import generation, graphs

transformers = pytest.importorskip("transformers")

from onepass.models.generation import step  # noqa: E402

DEVICE = "cuda" if GPU else "cpu"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Gets an entry for each replay."""
    made, capture = [], graphs.capture if GPU else lambda function, device: function

    def counted(function, device):
        replay = capture(function, device)
        return lambda: made.append(replay) or replay()

    monkeypatch.setattr(graphs, "capture", counted)
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(step, "_LEAST_CAPACITY", 16)
    return made


def pair(kind="llama", dtype=torch.float32, **settings):
    """A model, and its compiled copy."""
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, "initializer_range": 0.2, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, dtype).eval()
    onepass.compile(fast := copy.deepcopy(model))
    return model, fast


def prompts(batch=2, length=5):
    ids, mask = torch.randint(2, 96, (batch, length), device=DEVICE), torch.ones(batch, length, device=DEVICE).long()
    ids[1:, :2] = mask[1:, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def both(models, given, **options):
    for model in models:
        torch.manual_seed(1)
        yield model.generate(**given, **{"max_new_tokens": 14, "do_sample": False, **options})


def cache_of(output):
    return next(value for value in output.values() if hasattr(value, "get_seq_length"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 4}),
        ("gemma3_text", {"sliding_window": 7, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}),
        ("phi3", {}),
        ("gpt2", {}),
    ],
)
def test_logits_and_caches_are_those_of_plain_generate(kind, settings, replays):
    models = pair(kind, **settings)
    for given in prompts(), prompts(1, 1), prompts():
        plain, fast = both(models, given, return_dict_in_generate=True, output_logits=True)
        assert torch.equal(fast.sequences, plain.sequences)
        torch.testing.assert_close(fast.logits, plain.logits, atol=2e-4, rtol=1e-4)
        for ours, theirs in zip(cache_of(fast).layers, cache_of(plain).layers, strict=True):
            assert ours.get_seq_length() == theirs.get_seq_length()
            torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), atol=2e-4, rtol=1e-4)
    assert len(replays) == 3 * 13 and len(set(replays)) == 3


class Streamed(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"eos_token_id": list(range(40, 52))},
        {"num_beams": 2},
        {"guidance_scale": 2.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_decode(options, replays):
    assert torch.equal(*both(pair(), prompts(), **options)) and replays


def test_a_streamer_and_a_conversation_that_goes_on_from_its_cache(replays):
    streams, given, more = (Streamed(), Streamed()), prompts(1), prompts(1, 3)["input_ids"]
    for model, stream in zip(pair(), streams, strict=True):
        cache = transformers.DynamicCache(config=model.config)
        first = model.generate(**given, max_new_tokens=4, past_key_values=cache, streamer=stream)
        model.generate(more, max_new_tokens=6)  # which must not write into the first one's keys
        model.generate(torch.cat([first, more], 1), max_new_tokens=9, past_key_values=cache, streamer=stream)
    assert streams[0] == streams[1] and len(replays) == 3 + 5 + 8


def test_a_changed_model_is_captured_again(replays):
    models, given = pair(), prompts()
    assert torch.equal(*both(models, given, max_new_tokens=6))
    new = torch.randn_like(models[0].lm_head.weight)
    for change in (
        lambda model: setattr(model.lm_head.weight, "data", new.clone()),
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 3.0),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
    ):
        captures = len(set(replays))
        for model in models:
            change(model)
        for _ in range(2):
            assert torch.equal(*both(models, given, max_new_tokens=6))
        assert len(set(replays)) == captures + 1


def test_what_cannot_be_captured_runs_as_before_and_says_why(replays):
    class Waiting(torch.nn.Module):
        def forward(self, x):
            return x * float(x.max() > 0)

    models, given = pair(), prompts()
    with pytest.warns(onepass.FallbackWarning, match="its forward is given output_hidden_states"):
        assert torch.equal(
            *(out.sequences for out in both(models, given, output_hidden_states=True, return_dict_in_generate=True))
        )
    calls, hook = [], models[1].model.norm.register_forward_hook(lambda *_: calls.append(None))
    with pytest.warns(onepass.FallbackWarning, match="model.norm has hooks"):
        assert torch.equal(*both(models, given)) and len(calls) == 14
    hook.remove()
    assert torch.equal(*both(models, given)) and replays
    replays.clear()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        with pytest.warns(onepass.FallbackWarning, match="global hooks"):
            assert torch.equal(*both(models, given))
    for model in models:
        model.model.layers[0].mlp.act_fn = Waiting().eval()
    with pytest.warns(onepass.FallbackWarning, match="waits for the GPU"):
        assert torch.equal(*both(models, given))
    assert not replays


def test_a_converted_model_with_an_8_bit_head_and_its_copies(replays):
    model, fast = pair(dtype=torch.bfloat16, initializer_range=0.05)
    for each in model, fast:
        onepass.quantize_model(each, torch.int8, min_features=16)
    keys = fast.state_dict().keys()
    assert "with an INT8 head" in str(onepass.compile(fast, quantize_head=True))
    given = prompts()
    forced = {"prefix_allowed_tokens_fn": lambda batch, ids: [2 + len(ids)], "output_logits": True}
    for twin in fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        replays.clear()
        plain, ours = (
            torch.stack(out.logits) for out in both((model, twin), given, **forced, return_dict_in_generate=True)
        )
        assert 0 < (ours - plain).norm() / plain.norm() < 0.05 and len(replays) == 13
        assert twin.state_dict().keys() == keys and generation._decoders[twin]._head is not None


@pytest.mark.parametrize(
    ("B", "heads", "key_heads", "L", "D"), [(1, 8, 2, 300, 128), (3, 5, 5, 64, 40), (2, 34, 1, 130, 256)]
)
def test_attention_over_a_cache(on, B, heads, key_heads, L, D):
    q, k, v = (on.randn(*shape, dtype=torch.float16) for shape in ((B, heads, D), *[(B, key_heads, L, D)] * 2))
    mask = on(torch.rand(B, L) < 0.7)
    mask[0, 64:200], mask[1:2] = False, False
    wide = [each.double().repeat_interleave(heads // key_heads, 1) for each in (k, v)]
    scores = (torch.einsum("bhd,bhld->bhl", q.double(), wide[0]) * 0.3).masked_fill(~mask[:, None], -torch.inf)
    true = torch.einsum("bhl,bhld->bhd", scores.softmax(-1).nan_to_num(), wide[1])
    k, v = (each.masked_fill(~mask[:, None, :, None], torch.nan) for each in (k, v))
    torch.testing.assert_close(decode_attention(q, k, v, mask, 0.3).double(), true, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("kind, settings", [("gemma3_text", {"sliding_window": 6}), ("phi3", {})])
def test_the_steps_of_blocks_that_are_not_fused_are_compiled(kind, settings, replays, capsys):
    """With Inductor on a GPU."""
    config = transformers.AutoConfig.for_model(kind, **SIZES, initializer_range=0.2, head_dim=16, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, torch.bfloat16).eval()
    onepass.quantize_model(model, torch.int8, min_features=16)
    with contextlib.nullcontext() if GPU else rewriting.without_inductor():
        report = onepass.compile(fast := copy.deepcopy(model))
        output = fast.generate(**prompts(1), max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        true = model(output.sequences[:, :-1]).logits[0, -8:].float()
    assert len(replays) == 7 and (torch.cat(output.logits) - true).norm() < 0.1 * true.norm()
    assert "is not compiled" not in str(report) and capsys.readouterr().err.count("onepass: compiling") == 2
