"""`quantize_model`: which layers it takes, and the fused blocks against the models that they came from."""

import copy
import gc
import importlib.util
import pickle
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from torch import nn

import onepass
from onepass.bench import models as benchmarks
from onepass.models import blocks, convert
from onepass.models.blocks import transformer
from onepass.nn import QuantLinear, joined
from onepass.nn.linear import Adapter, weight_of
from onepass.rotary import rotary_into
from onepass.runtime.compat import modules

DEVICE = "cuda" if GPU else "cpu"
FP8, INT8 = torch.float8_e4m3fn, torch.int8
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
# Our kernels in one fused block. Flux's are those of a double block and a single one.
KERNELS = {"GPT2": 7, "Llama": 8, "Qwen3": 10, "Bert": 9, "ViT": 7, "Dinov2": 7, "timm": 7, "Flux": 20 + 9}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


class Flux(nn.Module):
    def __init__(self):
        super().__init__()
        library = pytest.importorskip("diffusers.models.transformers.transformer_flux")
        self.blocks = nn.ModuleList(
            [library.FluxTransformerBlock(64, 4, 16), library.FluxSingleTransformerBlock(64, 4, 16)]
        )

    def forward(self, image, text, time, cos, sin):
        for block in self.blocks:
            text, image = block(image, text, time, (cos, sin))
        return torch.cat([text, image], 1)


def timm_block():
    """timm imports torchvision for its data loaders, which PyTorch's CPU build has no wheel of on PyPI."""
    parts = "", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"
    with pytest.MonkeyPatch.context() as patch:
        for part in () if importlib.util.find_spec("torchvision") else parts:
            patch.setitem(sys.modules, "torchvision" + part, MagicMock(FrozenBatchNorm2d=type("Frozen", (), {})))
        return pytest.importorskip("timm.models.vision_transformer").Block(64, 4, qkv_bias=True, init_values=1.0)


def built(name, **options):
    """A tiny model whose branches, biases and norms all matter, and its arguments."""
    if name == "Flux":
        model, args = Flux(), (randn(2, 5, 64), randn(2, 3, 64), randn(2, 64), randn(8, 16), randn(8, 16))
    elif name == "timm":
        model, args = timm_block(), (randn(2, 5, 64),)
    else:
        library = pytest.importorskip("transformers")
        if name in ("ViT", "Dinov2"):
            kind, args, options = "Model", (randn(2, 3, 16, 16),), {"image_size": 16, "patch_size": 8} | options
        else:
            kind = "Model" if name == "Bert" else "LMHeadModel" if name == "GPT2" else "ForCausalLM"
            grouped = {"num_key_value_heads": 2, "head_dim": 16} if kind == "ForCausalLM" else {}
            args, options = (torch.randint(1, 50, (2, 7), device=DEVICE),), TEXT | grouped | options
        model = getattr(library, name + kind)(getattr(library, name + "Config")(**SIZES | options))
    for parameter in model.parameters():
        parameter.normal_(0, 0.12) if parameter.dim() > 1 else parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.to(DEVICE).eval(), args


def converted(name, dtype=INT8, **options):
    model, args = built(name, **options)
    onepass.quantize_model(model, dtype, min_features=16)
    return model, args


def output(model, args, **kwargs):
    result = model(*args, **kwargs)
    return result if isinstance(result, torch.Tensor) else result[0]


def exact(model, args):
    return output(copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in args])


def error(got, true):
    return ((got.double() - true.double()).norm() / true.double().norm()).item()


def ops(model, args, **kwargs):
    return Counter(call.op for call in onepass.explain(model, *args, **kwargs).calls)


def blocks_of(model):
    return [module for module in model.modules() if "_fusion" in vars(module)]


def layers_of(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}


def unfused(model, args, **kwargs):
    """A hook on every module leaves each block to its own forward."""
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        return output(model, args, **kwargs)


@pytest.mark.parametrize("dtype", [FP8, INT8], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_fused_blocks_follow_the_original(name, dtype):
    model, args = built(name)
    true, names = exact(model, args), [name for name, _ in model.named_modules()]
    report = onepass.quantize_model(model, dtype, min_features=16)
    assert [name for name, _ in model.named_modules() if not name.endswith(".adapters")] == names
    assert not [reason for reason in report.left.values() if "fused" in reason]
    fused, apart = error(output(model, args), true), error(unfused(model, args), true)
    assert 0 < fused < min(1.4 * apart, 0.04 if dtype == INT8 else 0.15)

    def count(block, args, kwargs):
        counts.append(len(onepass.explain(block.forward, *args, **kwargs).calls))

    counts = []
    for block in blocks_of(model):
        block.register_forward_pre_hook(count, with_kwargs=True)
    model(*args, **{"use_cache": False} if name in ("GPT2", "Llama", "Qwen3") else {})
    shared = not any("its own input" in outcome for outcome in report.swapped.values())
    assert shared or name == "Dinov2"  # whose attention has two levels in older releases
    assert sum(counts) == KERNELS[name] + 5 * (not shared)


@pytest.mark.parametrize("name", ["GPT2", "Llama", "Bert", "Dinov2", "Flux"])
def test_any_mix_of_layers(name):
    """As a checkpoint may have them. Where nothing is 8-bit on the way, only the formula is left to differ."""
    model, args = built(name)
    true = exact(model, args)
    kinds = [
        None,
        {"per": "tensor"},
        {"inputs": None, "rotation": None},
        {"rotation": 16},
        {"per": (128, 128)},
        {"inputs": 0.1},
    ]
    names = [name for name, module in model.named_modules() if weight_of(module) is not None]
    for i, name in enumerate(names):
        if kinds[i % 6]:
            model.set_submodule(name, QuantLinear(model.get_submodule(name), INT8, **kinds[i % 6]))
    convert.fuse_blocks(model)
    with onepass.backend("triton" if GPU else "reference"):  # each kind would compile for the CPU
        assert blocks_of(model) and error(output(model, args), true) < 0.06


@pytest.mark.parametrize(
    "name, options, reason",
    [
        ("Granite", {"residual_multiplier": 0.9}, "computes something other"),
        ("Gemma2", {}, "also calls pre_feedforward_layernorm"),
        ("Bert", {"chunk_size_feed_forward": 1}, "in chunks"),
    ],
)
def test_look_alikes_are_not_fused(name, options, reason):
    model, args = built(name, **options)
    true = exact(model, args)
    assert reason in str(onepass.quantize_model(model, INT8, min_features=16))
    assert layers_of(model) and not blocks_of(model) and error(output(model, args), true) < 0.05


class Block(nn.Module):
    def __init__(self, attention, limit=None):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.limit = nn.LayerNorm(64), attention, nn.LayerNorm(64), limit
        self.mlp = nn.Sequential()
        self.mlp.fc1, self.mlp.act, self.mlp.fc2 = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)

    def forward(self, x, memory=None):
        x = x + self.attn(self.norm1(x), memory=memory)
        x = x + self.mlp(self.norm2(x))
        return x if self.limit is None else x.clamp(-self.limit, self.limit)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, memory):
        return self.q(x) * self.k(x) + self.k(memory)


class Gating(Remembering):
    def forward(self, x, memory):
        return self.q(x) * x.sigmoid()


@pytest.mark.parametrize("attention, limit, outcome", [
    (Remembering, None, "fused as a pre-norm block"),
    (Gating, None, "fused as a pre-norm block, but its attention quantises its own input"),
    (Gating, 500.0, "not fused: it computes something other than the block that it resembles"),
])  # fmt: skip
def test_blocks_of_ones_own(attention, limit, outcome):
    model, args = Block(attention(), limit).to(DEVICE), (randn(2, 5, 64), randn(2, 5, 64))
    true = exact(model, args)
    report = onepass.quantize_model(model, INT8, min_features=16)
    assert (report.swapped | report.left)[""] == outcome and error(model(*args), true) < 0.01


def test_generation_with_a_cache_and_padding():
    model, (ids,) = converted("Llama", num_hidden_layers=2)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(ids, attention_mask=mask, **options)
    mask = F.pad(mask, (0, 2), value=1)
    whole = unfused(model, (made.sequences[:, :-1],), attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0))
    assert error(torch.stack(made.logits, 1), whole[:, -3:]) < 0.03


def test_inner_results_are_given_and_cost_nothing_afterwards():
    model, args = converted("Llama", attn_implementation="eager")
    before = ops(model, args)
    result = model(*args, output_attentions=True, output_hidden_states=True)
    assert result.attentions[0].shape == (2, 4, 7, 7) and len(result.hidden_states) == 2
    assert ops(model, args) == before


@pytest.mark.parametrize(
    "path", ["input_layernorm", "self_attn.k_proj", "mlp", "mlp.act_fn", "mlp.up_proj", "mlp.down_proj"]
)
def test_hooks_see_tensors_and_take_effect(path):
    model, args = converted("Llama")
    before, seen = output(model, args), []
    model.model.layers[0].get_submodule(path).register_forward_hook(lambda _, given, y: seen.append(given[0]) or y * 2)
    after = output(model, args)
    assert [type(x) for x in seen] == [torch.Tensor]
    assert error(after, unfused(model, args)) < 0.03 < error(after, before)


def test_a_hook_on_the_attention_gets_the_arguments_that_it_got_before():
    model, args = built("Llama")
    seen = []
    hook = lambda _, args, kwargs: seen.append((len(args), type(kwargs["hidden_states"])))  # noqa: E731
    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    model(*args)
    onepass.quantize_model(model, INT8, min_features=16)
    model(*args)
    assert seen == [(0, torch.Tensor)] * 2


@pytest.mark.parametrize("change", [
    lambda block: setattr(block.ln_2, "eps", 1.0),
    lambda block: setattr(block.mlp, "act", nn.Tanh()),
    lambda block: setattr(block, "mlp", nn.Identity()),
    lambda block: block.mlp.dropout.train(),
])  # fmt: skip
def test_later_changes_are_followed(change):
    model, args = converted("GPT2", resid_pdrop=1.0)
    before = output(model, args)
    change(model.transformer.h[0])
    assert error(output(model, args), unfused(model, args)) < 1e-6 < 0.05 < error(output(model, args), before)


def test_an_input_scale_that_is_assigned_acts_as_one_that_was_given():
    model, args = converted("GPT2")
    before, mlp = output(model, args), model.transformer.h[0].mlp
    mlp.c_fc.input_scale = torch.tensor(1e-3, device=DEVICE)
    assigned = output(model, args)
    mlp.c_fc = QuantLinear.from_quantized(mlp.c_fc.weight, mlp.c_fc.bias, inputs=1e-3)
    assert torch.equal(assigned, output(model, args)) and error(assigned, before) > 0.05


def test_cross_attention():
    model, args = converted("GPT2", add_cross_attention=True)
    other = {"encoder_hidden_states": randn(2, 3, 64)}
    crossed = output(model, args, **other)
    assert blocks_of(model) and error(crossed, unfused(model, args, **other)) < 1e-6 < error(
        crossed, output(model, args)
    )


@pytest.mark.parametrize("name", ["Llama", "Flux"])
def test_adapters_on_every_layer(name):
    model, args = built(name)
    merged = copy.deepcopy(model)
    onepass.quantize_model(model, INT8, min_features=16)
    before = output(model, args)
    for path, layer in layers_of(model).items():
        down, up = randn(2, layer.in_features) / 8, randn(layer.out_features, 2) / 4
        layer.adapters["a"] = Adapter(down, up)
        merged.get_submodule(path).weight += up @ down
    assert error(output(model, args), exact(merged, args)) < 0.05 < 0.2 < error(before, exact(merged, args))


def test_gradients_pass_through():
    model, _ = built("Llama")
    twin, x, weights = copy.deepcopy(model), randn(2, 7, 64).requires_grad_(), randn(2, 7, 50)
    onepass.quantize_model(model.requires_grad_(False), INT8, min_features=16)
    with torch.enable_grad(), onepass.backend("triton" if GPU else "reference"):
        got, true = (torch.autograd.grad(each(inputs_embeds=x).logits, x, weights)[0] for each in (model, twin))
        assert error(got, true) < 0.06
        assert "rotary_into" in ops(model, (), inputs_embeds=x.detach(), use_cache=False)  # nothing wants one


def test_copies_moves_and_a_second_call_keep_the_bits_and_the_fusion():
    model, args = converted("Llama", FP8)
    wanted = output(model, args), ops(model, args)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    onepass.quantize_model(model, INT8, min_features=16)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    other = converted("Llama", FP8)[0]
    copied, pickled = copy.deepcopy(other), pickle.loads(pickle.dumps(other))
    for each, assign in (copied, False), (pickled, False), (other, True):
        each.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
    for each in model, copied, pickled, other, copy.deepcopy(model).cpu().to(DEVICE):
        assert torch.equal(output(each, args), wanted[0]) and ops(each, args) == wanted[1]


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", ["Llama", "Flux"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(name, autocast):
    model, args = built(name)
    true = exact(model, args)
    onepass.quantize_model(model, INT8, min_features=16)
    if not autocast:
        model, args = model.to(torch.bfloat16), [x.bfloat16() if x.is_floating_point() else x for x in args]
    assert {(layer.codes.dtype, layer.scale.dtype) for layer in layers_of(model).values()} == {(INT8, torch.float32)}
    with onepass.backend("triton" if GPU else "reference"), torch.autocast(DEVICE, torch.bfloat16, autocast):
        got = output(model, args)
        assert got.dtype == unfused(model, args).dtype and error(got, true) < 0.05
        assert ops(model, args)["rotated_norm"] >= 2


@pytest.mark.parametrize("name, dynamic", [
    ("Llama", False),
    *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("Llama", "GPT2", "Bert", "ViT", "Flux")),
])  # fmt: skip
def test_compiles_whole_and_stays_fused(name, dynamic):
    model, args = converted(name)
    targets = Counter()

    def backend(graph, inputs):
        targets.clear()
        targets.update(str(node.target).rpartition(".")[0] for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager" if dynamic else "eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
    assert error(output(compiled, args), output(model, args)) < 0.01
    assert targets["onepass.scaled_linear"] == ops(model, args)["scaled_linear"]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.asked = nn.Linear(32, 32), nn.Linear(32, 32)
        self.listed = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x):
        return self.asked(self._inner(x).to(self.asked.weight.dtype))

    def _inner(self, x):
        return F.linear(x, self.read.weight)


class Looping(Reading):
    def forward(self, x):
        return sum(x @ layer.weight for layer in self.listed)


def test_what_is_left_and_why():
    names = "plain", "hooked", "tied", "head", "skipped", "parametrized"
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in names})
    model.update({"small": nn.Linear(32, 8), "odd": nn.Linear(40, 32), "own": Doubled(32, 32), "again": model.plain})
    model.update({"embedding": nn.Embedding(32, 32), "reading": Reading(), "looping": Looping()})
    model["encoder"] = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    model.hooked.register_forward_hook(lambda *_: None)
    model.tied.weight = model.embedding.weight
    nn.utils.parametrizations.weight_norm(model.parametrized)
    report = onepass.quantize_model(model.to(DEVICE).eval(), FP8, skip=["skip*"], min_features=32)
    reasons = {
        "hooked": "hooks", "tied": "tied", "head": "head", "skipped": "skip*", "parametrized": "parametrized",
        "small": "fewer than 32", "odd": "multiple of 16", "own": "forward of its own", "embedding": "embedding",
        "reading.read": "Reading reads", "looping.listed.0": "Looping reads",
        "encoder.self_attn.out_proj": "reads its weight",
    }  # fmt: skip
    assert all(reason in report.left[name] for name, reason in reasons.items()), report
    assert list(layers_of(model)) == [
        "plain",
        "reading.asked",
        "reading.listed.0",
        "encoder.linear1",
        "encoder.linear2",
    ]
    assert model.again is model.plain
    assert report.swapped["plain"] == "FP8 e4m3" and "Linear (small): it has fewer" in str(report)
    for name in "reading", "looping", "encoder":
        assert model[name](randn(2, 3, 32)).isfinite().all()


@pytest.mark.parametrize("tied", [False, True])
def test_heads_are_left(tied):
    model, _ = converted("Llama", tie_word_embeddings=tied)
    assert type(model.lm_head) is nn.Linear and (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_pytorchs_own_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).to(DEVICE).eval()
    x, padding = randn(2, 5, 32), torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    true = copy.deepcopy(model).double()(x.double(), src_key_padding_mask=padding)
    onepass.quantize_model(model, INT8, min_features=32)
    assert (
        len(layers_of(model)) == 4
        and 0 < error(model(x, src_key_padding_mask=padding)[~padding], true[~padding]) < 0.02
    )


def test_a_patch_embedding_becomes_a_product():
    convs = {"proj": nn.Conv2d(3, 8, (7, 2), (7, 2)), "overlapping": nn.Conv2d(3, 8, 3, 2)}
    model, x = type("PatchEmbed", (nn.ModuleDict,), {})(convs).to(DEVICE), randn(2, 3, 16, 6)
    true = copy.deepcopy(model.proj).double()(x.double())
    assert list(onepass.quantize_model(model, INT8).swapped) == ["proj"] and error(model.proj(x), true) < 1e-6


def test_offloaded_layers_come_and_go():
    offload = pytest.importorskip("accelerate").cpu_offload
    model, args = converted("Llama")
    expected = output(model, args)
    offload(model.cpu(), torch.device(DEVICE), offload_buffers=True)
    assert error(output(model, args), expected.double()) < 0.1
    assert all(layer.codes.is_meta and layer.scale.dtype == torch.float32 for layer in layers_of(model).values())


def test_t5_asks_for_its_weights_type():
    library = pytest.importorskip("transformers")
    config = library.T5Config(vocab_size=50, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)
    model = library.T5EncoderModel(config).to(DEVICE).eval()
    half, args, last = copy.deepcopy(model).half(), (torch.arange(7, device=DEVICE)[None],), "DenseReluDense.wo"
    true = exact(model, args)
    onepass.quantize_model(model, INT8, min_features=16)
    assert len(layers_of(model)) == 6 and error(output(model, args), true) < 0.03
    half.get_submodule(f"encoder.block.0.layer.1.{last}").float()  # as `from_pretrained` has it, lest it overflow
    with onepass.backend("reference"):
        assert (
            "kept in float32"
            in onepass.quantize_model(half, INT8, min_features=16).left[f"encoder.block.0.layer.1.{last}"]
        )


def test_skip_takes_names_their_ends_and_globs():
    model, args = built("Llama", num_hidden_layers=2)
    true = exact(model, args)
    onepass.quantize_model(model, INT8, skip=["model.layers.0", "down_proj", "*.[kv]_proj"], min_features=16)
    assert [name.split(".", 2)[2] for name in layers_of(model)] == [
        "1.self_attn.q_proj", "1.self_attn.o_proj", "1.mlp.gate_proj", "1.mlp.up_proj",
    ]  # fmt: skip
    assert error(output(model, args), true) < 0.03


@pytest.mark.parametrize("change, kind, message", [
    ({"model": "gpt2"}, TypeError, "model must be a torch.nn.Module, got str"),
    ({"model": nn.Linear(2, 2)}, TypeError, "QuantLinear"),
    ({"dtype": torch.float16}, TypeError, "dtype must be .*int8, got torch.float16"),
    ({"skip": ["0", "mpl"]}, ValueError, "skip must .* got 'mpl'"),
    ({"skip": [0]}, TypeError, "skip must .* got int"),
    ({"min_features": -1}, ValueError, "min_features"),
    ({"min_features": 2.5}, TypeError, "min_features"),
])  # fmt: skip
def test_bad_arguments_change_nothing(change, kind, message):
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    with pytest.raises(kind, match=message):
        onepass.quantize_model(**{"model": model, "dtype": FP8} | change)
    assert not layers_of(model)


def test_each_weight_is_freed_before_the_next_is_converted(monkeypatch):
    model, _ = built("Llama")
    weights = [weakref.ref(layer.weight) for layer in model.model.modules() if isinstance(layer, nn.Linear)]
    alive, start = [], QuantLinear.__init__

    def counting(*args, **kwargs):
        alive.append(sum(weight() is not None for weight in weights))
        start(*args, **kwargs)

    monkeypatch.setattr(QuantLinear, "__init__", counting)
    gc.disable()
    try:
        onepass.quantize_model(model, INT8, min_features=16)
    finally:
        gc.enable()
    assert alive == [7, 6, 5, 4, 3, 2, 1] and not any(weight() is not None for weight in weights)


@pytest.mark.parametrize(
    "interleaved, eps, D, Q, K",
    [(False, None, 128, 20, 3), (True, 0.1, 128, 3, 3), (False, 0.1, 80, 3, 1), (True, None, 6, 1, 2)],
)
def test_rotary_against_complex_numbers(on_kernels, interleaved, eps, D, Q, K):
    on = on_kernels
    inputs = [x.unflatten(-1, (-1, D)) for x in on.randn(2, 3, (Q + K) * D).split([Q * D, K * D], -1)]
    weights, angles = [on.randn(D) if eps else None for _ in inputs], on.randn(1 if interleaved else 2, 3, D // 2)
    spread = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 1, 2)
    results = [on(torch.zeros(2, 4, heads, D)) for heads in (Q, K)]
    rotary_into(*inputs, *weights, spread.cos(), spread.sin(), eps, interleaved, *(each[:, 1:] for each in results))

    def as_complex(x):
        return torch.complex(*((x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)))

    for x, weight, result in zip(inputs, weights, results, strict=True):
        x = F.rms_norm(x.double(), (D,), weight.double(), eps) if eps else x.double()
        true = as_complex(x) * torch.exp(1j * angles.double())[:, :, None]
        assert (as_complex(result[:, 1:]) - true).abs().max() < 1e-5 and not result[:, 0].any()


def test_rotary_with_a_norm_over_all_heads_and_no_keys(on_kernels):
    on = on_kernels
    x, weight, angles, result = on.randn(2, 3, 5, 12), on.randn(5, 12), on.randn(1, 3, 6), on.randn(2, 3, 5, 12)
    spread = angles.repeat_interleave(2, -1)
    rotary_into(x, x[:, :, :0], weight, weight, spread.cos(), spread.sin(), 0.1, True, result, result)
    normed = F.rms_norm(x.double(), (5, 12), weight.double(), 0.1)
    true = torch.view_as_complex(normed.unflatten(-1, (6, 2))) * torch.exp(1j * angles.double())[:, :, None]
    assert (result - torch.view_as_real(true).flatten(-2)).abs().max() < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="it downloads a model")
def test_the_quality_example(tmp_path):
    (tmp_path / "text").write_text(topics["execmodel"], "utf-8")
    script = Path(__file__).parents[1] / "examples" / "quality.py"
    options = ["--text", tmp_path / "text", "--tokens", "1024"]
    done = subprocess.run([sys.executable, script, "openai-community/gpt2", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    fp8, int8 = (float(line.split()[-1].rstrip("%")) for line in done.stdout.splitlines()[-2:])
    assert abs(int8) < abs(fp8) < 10 and abs(int8) < 2


def tensors_of(model):
    return [*model.parameters(), *model.buffers()]


MOVES = {
    "data": lambda ours, theirs: setattr(ours, "data", theirs.data),
    "copied data": lambda ours, theirs: setattr(ours, "data", theirs.data.clone()),
    "set_": lambda ours, theirs: ours.set_(theirs),
    "swap_tensors": torch.utils.swap_tensors,
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("name", ["Llama", "Flux"])
def test_weights_that_are_replaced_in_place_are_the_ones_used(name, move):
    (model, args), (other, _) = converted(name), converted(name)
    before, wanted = output(model, args), output(other, args)
    for ours, theirs in zip(tensors_of(model), tensors_of(other), strict=True):
        MOVES[move](ours, theirs)
    assert torch.equal(output(model, args), wanted) and error(before, wanted) > 0.1


def test_a_compiled_model_follows_replaced_weights_too():
    (model, args), (other, _) = converted("Llama"), converted("Llama")
    torch.compiler.reset()
    compiled, wanted = torch.compile(model, fullgraph=True, backend="aot_eager"), output(other, args)
    assert error(output(compiled, args), wanted) > 0.1
    for ours, theirs in zip(tensors_of(model), tensors_of(other), strict=True):
        ours.data = theirs.data.clone()
    assert error(output(compiled, args), wanted) < 0.01


@pytest.mark.parametrize("how", ["replaced", "deleted"])
def test_joined_weights_are_let_go_with_their_parts(how):
    gc.collect()
    before, (model, args) = set(joined._WHOLES), converted("Llama")
    memory = [weakref.ref(whole.codes.untyped_storage()) for key, whole in joined._WHOLES.items() if key not in before]
    output(model, args)
    assert len(memory) == 2 and all(each() is not None for each in memory)
    for tensor in tensors_of(model) if how == "replaced" else ():
        tensor.data = tensor.data.clone()
    model = model if how == "replaced" else None
    assert all(each() is None for each in memory)


@pytest.mark.gpu
def test_a_block_moved_by_its_data_frees_the_gpu_and_comes_back():
    converted("Llama")[0](torch.ones(2, 7, dtype=torch.long, device="cuda"))  # so that workspaces exist
    gc.collect()
    start = torch.cuda.memory_allocated()
    model, args = converted("Llama", hidden_size=1024, intermediate_size=4096)
    wanted, held = output(model, args).cpu(), torch.cuda.memory_allocated() - start
    for tensor in tensors_of(model):
        tensor.data = tensor.data.cpu()
    assert torch.cuda.memory_allocated() - start < 0.01 * held
    for tensor in tensors_of(model):
        tensor.data = tensor.data.cuda()
    assert torch.equal(output(model, args).cpu(), wanted)


def test_modules_keep_their_exact_classes():
    model, _ = built("Flux")
    classes = {name: type(module) for name, module in model.named_modules() if type(module) is not nn.Linear}
    onepass.quantize_model(model, INT8, min_features=16)
    assert blocks_of(model) and all(type(model.get_submodule(name)) is cls for name, cls in classes.items())


def test_a_fault_in_a_plan_is_raised(monkeypatch):
    monkeypatch.delattr(transformer, "is_tokens")
    with pytest.raises(NameError, match="is_tokens"):
        converted("Llama")


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3Moe"])
def test_the_report_names_experts_and_gives_the_share(name):
    sizes = {"num_local_experts": 4} if name == "Mixtral" else {"num_experts": 4, "moe_intermediate_size": 32}
    model, _ = built(name, num_experts_per_tok=2, **sizes)
    attention = sum(p.numel() for p in model.model.layers[0].self_attn.parameters() if p.dim() == 2)
    share = attention / model.num_parameters()
    report = onepass.quantize_model(model, INT8, min_features=16, skip="experts")
    assert "experts" in report.left["model.layers.0.mlp.experts"] and "not fused" in report.left["model.layers.0"]
    assert report.share == pytest.approx(share) and f"Converted {share:.1%}" in str(report)


def test_the_report_names_blocks_of_unknown_kinds():
    library = pytest.importorskip("transformers")
    wan = pytest.importorskip("diffusers.models.transformers.transformer_wan").WanTransformerBlock(32, 64, 2)
    t5 = library.T5EncoderModel(library.T5Config(vocab_size=50, d_model=64, d_kv=16, d_ff=64, num_layers=1))
    left = onepass.quantize_model(nn.ModuleDict({"wan": nn.ModuleList([wan]), "t5": t5}), INT8, min_features=16).left
    assert [name for name, reason in left.items() if "not fused" in reason] == ["wan.0", "t5.encoder.block.0"]


def test_the_benchmark_refuses_blocks_that_do_nothing(monkeypatch):
    pytest.importorskip("diffusers")

    def emptied(model, dtype):
        for block in model:
            block.forward = lambda image, text, *_: (text, image)

    with onepass.backend("reference"):
        race = benchmarks.race(benchmarks._flux, FP8, torch.device("cpu"), False)
        assert race.error() < race.tolerance
        monkeypatch.setattr(onepass, "quantize_model", emptied)
        assert benchmarks.race(benchmarks._flux, FP8, torch.device("cpu"), False).error() > race.tolerance


def test_a_replica_uses_its_own_tensors():
    """Made as `nn.DataParallel` makes one, which needs two GPUs."""
    (model, args), (other, _) = converted("Bert"), converted("Bert")
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for (module, replica), source in zip(replicas.items(), other.modules(), strict=True):
        for name, child in module._modules.items():
            setattr(replica, name, replicas.get(child))
        for name, tensor in (source._parameters | source._buffers).items():
            setattr(replica, name, None if tensor is None else tensor.clone())
    assert torch.equal(output(replicas[model], args), output(other, args))


@pytest.mark.gpu
def test_cuda_graphs_use_the_joined_weights_where_they_lie(monkeypatch):
    model, args = converted("Llama")
    wanted = output(model, args, use_cache=False)
    monkeypatch.delattr(onepass.Quantized, "cat")  # which would copy them
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    assert all(error(output(compiled, args, use_cache=False), wanted) < 0.01 for _ in range(4))


@pytest.mark.parametrize("name", ["Llama", "Flux"])
def test_a_model_converts_and_runs_without_the_private_tables_of_modules(name, monkeypatch):
    monkeypatch.setattr(modules, "KNOWN", False)
    model, args = built(name)
    true = exact(model, args)
    onepass.quantize_model(model, INT8, min_features=16)
    assert layers_of(model) and error(output(pickle.loads(pickle.dumps(model)), args), true) < 0.04


def test_blocks_that_are_alike_are_checked_once_and_others_on_their_own(monkeypatch):
    model, args = built("Granite", num_hidden_layers=4, residual_multiplier=1.0)
    model.model.layers[2].residual_multiplier = 0.5
    true, checked, verify = exact(model, args), [], blocks.verify
    monkeypatch.setattr(blocks, "verify", lambda block, plan: checked.append(block) or verify(block, plan))
    report = onepass.quantize_model(model, torch.int8, min_features=16, rotate=False)
    assert checked == [model.model.layers[0], model.model.layers[2]] and len(blocks_of(model)) == 3
    assert "something other" in report.left["model.layers.2"] and error(output(model, args), true) < 0.2


def test_a_video_transformers_patch_embedding_is_the_same_convolution():
    model = nn.ModuleDict({"patch_embedding": nn.Conv3d(3, 16, (1, 2, 3), (1, 2, 3)), "layer": nn.Linear(16, 16)})
    x, conv = torch.randn(2, 3, 4, 5, 7), model["patch_embedding"]
    true = F.conv3d(x.double(), conv.weight.double(), conv.bias.double(), conv.stride)
    assert "a matrix product" in onepass.quantize_model(model, torch.int8, min_features=16).swapped["patch_embedding"]
    assert conv(x).shape == true.shape and (conv(x) - true).abs().max() < 1e-5
