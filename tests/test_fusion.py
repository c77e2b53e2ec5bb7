"""The rules of the "onepass" backend: what they match, what they leave, and that a graph's meaning stays.

Most tests run the rewritten ATen graph as it is, since Inductor takes many seconds for each. The oracle is the same
function uncompiled, in float32.
"""

import copy
import importlib.metadata
import inspect
import math
from collections import Counter

import hub_models
import pytest
import rewriting
import torch
import torch.nn.functional as F
from conftest import GPU
from torch import nn

import onepass
from onepass import fusion
from onepass.fusion import rotary
from onepass.nn import QuantLinear, joined
from onepass.nn.linear import Adapter

DEVICE = "cuda" if GPU else "cpu"
SHARED, BY_OUTPUTS, EPILOGUE, BY_INPUTS, CODES, NORM, JOINED, COMPLEX, ROTARY, POSITIONED = fusion._RULES
N = 64


def rewritten(function, *args, dynamic=False, **kwargs):
    """The result by the rewritten graphs, and how often each rule matched."""
    counts = Counter()
    torch.compiler.reset()
    backend = rewriting.as_it_is(lambda graph: counts.update(fusion.rewrite(graph)))
    with torch.no_grad():
        return torch.compile(function, backend=backend, dynamic=dynamic)(*args, **kwargs), +counts


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def layer(outputs=N, dtype=torch.int8):
    return QuantLinear(nn.Linear(N, outputs, device=DEVICE).requires_grad_(False), dtype)


def rms(x, eps=1e-2):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def by_hand(x):
    return (x - x.mean(-1, keepdim=True)) / ((x - x.mean(-1, keepdim=True)).pow(2).mean(-1, keepdim=True) + 0.1).sqrt()


def swiglu(y, gate=0):
    halves = y.chunk(2, -1)
    return F.silu(halves[gate]) * halves[1 - gate]


def turned(x, angles):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * angles).flatten(-2)


# Each takes x (B, T, N) and `t`, which has layers and tensors: w and b (N,), s (B, 1, N), token (T, 1), and more.
CASES = {
    "layer norm": (lambda x, t: t.a(F.layer_norm(x, (N,), t.w, t.b, 0.1)), {NORM: 1}),
    "modulated": (lambda x, t: t.a(F.layer_norm(x, (N,)) * (1 + t.s) + t.s * 2), {NORM: 1}),
    "weighted, then modulated": (lambda x, t: t.a(F.layer_norm(x, (N,), t.w, t.b) * (1 + t.s) + t.s), {NORM: 1}),
    "rms, shared": (
        lambda x, t: (lambda y: torch.cat([t.a(y), t.wide(y)], -1))(t.w * rms(x)),
        {NORM: 1, SHARED: 1, JOINED: 1},
    ),
    "a sum before a norm": (lambda x, t: (lambda y: t.a(rms(y)).sin() * y)(x + t.y), {NORM: 1}),
    "a sum that is used before its norm": (lambda x, t: (lambda y: y.cos() * t.a(rms(y)).sin())(x + t.y), {NORM: 1}),
    "gate, then up": (lambda x, t: F.silu(t.a(x)) * t.other(x), {SHARED: 1, EPILOGUE: 1, JOINED: 1}),
    "up, then gate": (
        lambda x, t: t.fp8(t.other(x) * F.gelu(t.a(x), approximate="tanh")),
        {SHARED: 1, EPILOGUE: 2, JOINED: 1},
    ),
    "gated codes": (lambda x, t: t.fp8(F.silu(t.a(x)) * t.other(x)), {SHARED: 1, EPILOGUE: 1, CODES: 1, JOINED: 1}),
    "a gate with no gated form": (lambda x, t: F.gelu(t.a(x)) * t.other(x), {SHARED: 1, EPILOGUE: 1}),
    "one layer twice": (lambda x, t: torch.cat([t.a(x), t.a(x)]), {SHARED: 1}),
    "layers with and without a bias": (lambda x, t: torch.cat([t.a(x), t.unbiased(x)]), {SHARED: 1}),
    "halves by slices": (lambda x, t: (lambda y: F.silu(y[..., :N]) * y[..., N:])(t.wide(x)), {EPILOGUE: 1}),
    "slices that overlap": (lambda x, t: (lambda y: F.silu(y[..., :N]) * y[..., 1:-63])(t.wide(x)), {}),
    "a part with an activation": (
        lambda x, t: (lambda y, z: torch.cat([y.sin(), swiglu(z)], -1))(*t.wide(x).split([32, 96], -1)),
        {BY_OUTPUTS: 1, EPILOGUE: 1},
    ),
    "rms by a power": (lambda x, t: t.a(x * ((x * x).mean(-1, True) + 0.1).pow(-0.5) * (t.w + 1.0)), {NORM: 1}),
    "norm by hand": (lambda x, t: t.fp8(by_hand(x) * t.w[None] + t.b), {NORM: 1}),
    "norm of another tensor": (lambda x, t: t.a(x * torch.rsqrt(t.y.pow(2).mean(-1, keepdim=True) + 0.1)), {}),
    "norm over tokens": (lambda x, t: t.a(x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1)), {}),
    "norm over two dimensions": (lambda x, t: t.a(F.layer_norm(x, x.shape[1:])), {}),
    "fourth powers": (lambda x, t: t.a(x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1)), {}),
    "eps outside the root": (lambda x, t: t.a(x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.5)), {}),
    "unbiased": (
        lambda x, t: t.a((lambda v, m: (x - m) * (v + 0.1).rsqrt())(*torch.var_mean(x, -1, keepdim=True))),
        {},
    ),
    "a factor for each token": (lambda x, t: t.a(rms(x) * t.token), {}),
    "a bias with alpha": (lambda x, t: t.a(torch.add(rms(x), t.b, alpha=3)), {}),
    "gelu": (lambda x, t: F.gelu(t.a(x)), {EPILOGUE: 1}),
    "gelu by hand": (
        lambda x, t: (lambda y: 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))))(t.a(x)),
        {EPILOGUE: 1},
    ),
    "gate and residual": (lambda x, t: x + t.s * F.dropout(t.a(x), 0.5, False), {EPILOGUE: 1}),
    "two layers gated": (lambda x, t: F.silu(t.a(x)) * t.fp8(x) + t.y, {EPILOGUE: 1}),
    "halves gated": (lambda x, t: swiglu(t.wide(x)), {EPILOGUE: 1}),
    "hidden codes": (lambda x, t: x + t.fp8(F.gelu(t.a(x), approximate="tanh")), {EPILOGUE: 2, CODES: 1}),
    "rotated hidden codes": (lambda x, t: t.a(F.silu(t.fp8(x))), {EPILOGUE: 1}),
    "halves gated the other way": (lambda x, t: swiglu(t.wide(x), 1), {BY_OUTPUTS: 1, EPILOGUE: 2}),
    "quick gelu": (lambda x, t: (lambda y: y * torch.sigmoid(1.702 * y))(t.a(x)), {}),
    "clamped silu": (lambda x, t: F.silu(t.a(x)).clamp(max=0.3), {EPILOGUE: 1}),
    "silu of a clamp": (lambda x, t: F.silu(t.a(x).clamp(max=1e5)), {}),
    "used twice": (lambda x, t: (lambda y: torch.cat([F.gelu(y), y]))(t.a(x)), {}),
    "a gate for each token": (lambda x, t: t.a(x) * t.token, {}),
    "a residual that broadcasts": (lambda x, t: t.a(x) + t.s, {}),
    "residual, then gate": (lambda x, t: (t.a(x) + x) * t.s, {EPILOGUE: 1}),
    "complex": (lambda x, t: turned(x, t.angles), {COMPLEX: 1}),
}


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("name", CASES)
def test_a_rule_matches_what_it_should_and_keeps_the_meaning(name):
    function, expected = CASES[name]
    t = nn.Module()
    t.a, t.wide, t.fp8 = layer(), layer(2 * N), layer(dtype=torch.float8_e4m3fn)
    t.other, t.unbiased = layer(), QuantLinear(nn.Linear(N, N, False, DEVICE), torch.int8)
    t.w, t.b, t.s, t.token, t.y = randn(N), randn(N), randn(2, 1, N), randn(5, 1), randn(2, 5, N)
    t.angles, x = torch.polar(randn(5, N // 2), randn(5, N // 2)), 3 * randn(2, 5, N) + 1
    got, counts = rewritten(function, x, t)
    true = function(x, t)
    # A fused norm may round a few codes the other way. Nothing else may differ: rows are a single block here.
    assert (
        counts == expected
        and (got - true).norm() <= (2e-3 if NORM in counts or CODES in counts else 1e-5) * true.norm()
    )


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_a_layer_that_reads_a_join_quantises_each_part_under_its_own_scales():
    linear = nn.Linear(3 * N, N, device=DEVICE).requires_grad_(False)
    quantized, x, y, gate = QuantLinear(linear, torch.int8), randn(2, 5, N), randn(2, 5, 2 * N), randn(2, 1, N)
    got, counts = rewritten(lambda x, y: x + gate * quantized(torch.cat([x, y], -1)), x, y)
    codes = [onepass.quantize(part, torch.int8, rotation=64) for part in (x, y)]
    weight = onepass.dequantize(quantized._quantized(), torch.float64)
    true = x + gate * F.linear(
        torch.cat([onepass.dequantize(q, torch.float64) for q in codes], -1), weight, linear.bias.double()
    )
    assert counts == {EPILOGUE: 1, BY_INPUTS: 1} and (got - true).norm() < 1e-5 * true.norm()


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def neighbours(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-b, a], -1).flatten(3).float() * sin).to(x.dtype)


def assigned(x, cos, sin, make=torch.empty_like, odd=slice(1, None, 2)):
    (a, b), out = x.unflatten(-1, (-1, 2)).unbind(-1), make(x)
    out[..., 0::2] = a * cos[..., 0::2] - b * sin[..., 1::2]
    out[..., odd] = a * sin[..., 1::2] + b * cos[..., 0::2]
    return out


# Each takes q (B, T, heads, D) and `t`, with cos and sin (T, 1, D) that are any numbers, and more.
ROTATIONS = {
    "halves": (lambda q, t: halves(q, t.cos, t.sin), 1),
    "heads first": (lambda q, t: halves((rms(q) * t.w).transpose(1, 2), t.cos[:, 0], t.sin[:, 0]), 1),
    "normed with heads first": (lambda q, t: halves(rms(q.transpose(1, 2)) * (1 + t.w), t.cos[:, 0], t.sin[:, 0]), 1),
    "neighbours, scaled": (lambda q, t: neighbours(F.rms_norm(q, (16,), t.w, 0.1), t.cos, t.sin) * 0.3, 1),
    "angles for each sample": (lambda q, t: neighbours(q, t.each, t.sin), 1),
    "assigned": (lambda q, t: assigned(q, t.cos, t.sin), 1),
    "complex": (lambda q, t: turned(rms(q), t.angles), 1),
    "a norm over all heads": (lambda q, t: assigned((rms(q.flatten(2)) * t.wide).view(q.shape), t.cos, t.sin), 1),
    "joined before": (
        lambda q, t: neighbours(torch.cat([rms(q[:, :2]) * t.w, rms(t.k[:, 2:], 0.5)], 1), t.cos, t.sin),
        1,
    ),
    "joined after": (lambda q, t: torch.cat([turned(rms(q) * t.w, t.angles), turned(t.k, t.angles)], 1), 2),
    "joined by heads": (lambda q, t: torch.cat([halves(q, t.cos, t.sin), halves(t.k, t.cos, t.sin)], 2), 2),
    "angles for each head": (lambda q, t: halves(q, t.k, t.sin), 0),
    "other partners": (lambda q, t: q * t.cos + q.flip(-1) * t.sin, 0),
    "partners among the heads": (lambda q, t: q * t.cos + q.flip(2) * t.sin, 0),
    "half assigned": (lambda q, t: assigned(q, t.cos, t.sin, torch.ones_like, slice(0, None, 2)), 0),
    "with a bias": (lambda q, t: (q * t.cos + t.w) + q.roll(8, -1) * t.sin, 0),
    "after a LayerNorm": (lambda q, t: halves(F.layer_norm(q, (16,)), t.cos, t.sin), 0),
}


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("name, dynamic", [*((name, False) for name in ROTATIONS), ("joined before", True)])
def test_rotary_positions_are_known_by_what_they_compute(name, dynamic, monkeypatch):
    monkeypatch.setattr(rotary, "DEVICES", (DEVICE,))
    (function, expected), t, q = ROTATIONS[name], nn.Module(), randn(2, 5, 3, 16)
    t.cos, t.sin, t.each, t.k = randn(5, 1, 16), randn(5, 1, 16), randn(2, 5, 1, 16), randn(2, 5, 3, 16)
    t.w, t.wide, t.angles = randn(16), randn(48), torch.polar(randn(5, 1, 8), randn(5, 1, 8))
    if dynamic:
        for tensor, dim in (q, 1), (t.k, 1), (t.cos, 0), (t.sin, 0):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    got, counts = rewritten(function, q, t)
    true = function(q, t)
    assert counts[ROTARY] == expected and (got - true).norm() < 1e-6 * true.norm()


class Block(nn.Module):
    """With the casts of a video transformer."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.up, self.down = (nn.Linear(N, N) for _ in range(4))
        self.norm = nn.LayerNorm(N, elementwise_affine=False)  # which quantize_model swaps
        self.table = nn.Parameter(torch.randn(1, 3, N) / 4)

    def forward(self, x, time, angles):
        scale, shift, gate = (self.table + time.float()).chunk(3, 1)
        y = (self.norm(x.float()) * (1 + scale) + shift).type_as(x)
        y = turned(self.q(y).float(), angles).type_as(x) * self.k(y).sigmoid()
        return (x.float() + self.down(F.gelu(self.up(y))) * gate).type_as(x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, *others):
        for block in self.blocks:
            x = block(x, *others)
        return x


@torch.no_grad()
def test_compile_builds_a_kind_of_block_once_for_all_lengths(capsys):
    model = Stack().to(DEVICE, torch.bfloat16).eval()
    onepass.quantize_model(model, torch.int8, min_features=16)
    plain = copy.deepcopy(model)
    assert "3 x Block (blocks.0, ...): compiled" in str(report := onepass.compile(model, dynamic=True))
    settings = torch._inductor.config.get_config_copy()
    for tokens in 7, 19, 40:
        x, time = randn(2, tokens, N).bfloat16(), randn(2, 3, N).bfloat16()
        args = x, time, torch.polar(randn(tokens, N // 2).sign(), randn(tokens, N // 2))
        got, true = ((each(*args) - x).float() for each in (model, plain))
        assert (got - true).norm() < 0.05 * true.norm()
        assert ("onepass: compiling Block" in capsys.readouterr().err) == (tokens == 7)
    assert torch._inductor.config.get_config_copy() == settings
    kernels = Counter(call.op for call in onepass.explain(model, *args).calls)
    assert kernels == {"rotated_norm": 3, "quantize": 6, "scaled_linear": 9}
    for block in model.blocks:  # whose q and k are now one GEMM, with no copy of their weights at each call
        assert joined._addresses([block.q.codes, block.k.codes], [block.q.scale, block.k.scale]) in joined._WHOLES
    assert "1 x joined GEMM" in str(report) and "1 x after a GEMM, whose epilogue cannot rotate" in str(report)


def test_the_backend_is_an_entry_point():
    try:
        points = importlib.metadata.distribution("onepass").entry_points
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("onepass is not installed")
    assert points.select(group="torch_dynamo_backends")["onepass"].load() is fusion.backend


def test_compile_refuses_bad_options_and_says_when_it_did_nothing():
    model = Stack()
    with pytest.raises(TypeError, match="dynamic must be None or False or True, got 'yes'"):
        onepass.compile(model, dynamic="yes")
    with pytest.raises(ValueError, match="quantize_head must be False"):
        onepass.compile(model, quantize_head=True)
    assert "call quantize_model first" in str(onepass.compile(model))


@torch.no_grad()
def test_converted_blocks_share_one_compilation_under_plain_torch_compile():
    model, graphs = Stack().to(DEVICE).eval(), []
    onepass.quantize_model(model, torch.int8, min_features=16)
    torch.compiler.reset()
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    model(randn(2, 5, N), randn(2, 3, N), torch.polar(randn(5, N // 2), randn(5, N // 2)))
    assert len(graphs) == 1


@pytest.fixture
def without_inductor():
    with rewriting.without_inductor() as counts:
        yield counts


@pytest.mark.filterwarnings("ignore:.*boxed")
@torch.no_grad()
def test_the_blocks_of_a_prompt_share_one_compilation_and_fill_the_cache(without_inductor):
    plain = hub_models.language_model("Gemma3", "TextModel", num_hidden_layers=3, head_dim=16, sliding_window=4)
    onepass.quantize_model(plain, torch.int8, **hub_models.SMALL)
    onepass.compile(model := copy.deepcopy(plain))
    results = []
    for each in model, plain:
        *_, cache = each(hub_models.IDS, use_cache=True).values()
        name = "cache" if "cache" in inspect.signature(each.forward).parameters else "past_key_values"
        following = each(hub_models.IDS[:, :2], **{name: cache}).last_hidden_state
        results.append([following, *(layer.keys for layer in cache.layers), *(layer.values for layer in cache.layers)])
    assert len(without_inductor) == 1
    assert all(hub_models.error(got, true) < 0.03 for got, true in zip(*results, strict=True))


def test_attention_gets_a_mask_whose_rows_are_dense(without_inductor):
    q, bias, seen = randn(1, 2, 8, 16), randn(8, 8, 2).permute(2, 0, 1)[None], []

    def backend(module, inputs):
        fusion.compiled(module, inputs, lambda graph: seen.extend(str(node.target) for node in graph.nodes))
        return module

    with torch.no_grad():
        got = torch.compile(lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias), backend=backend)(q, bias)
    true = (q.double() @ q.double().mT / 4 + bias).softmax(-1) @ q.double()
    assert (got - true).abs().max() < 1e-4
    assert any("attention" in name for name in seen) and "aten.clone.default" in seen


@pytest.mark.parametrize("strided", [False, True])
def test_the_rotary_operator_repeats_on_new_tensors(on_kernels, strided):
    for _ in range(3):
        x, weight, cos, sin = (on_kernels.randn(*shape) for shape in ((2, 5, 3, 16), (16,), (1, 5, 16), (1, 5, 32)))
        sin = sin[..., ::2] if strided else sin[..., :16].clone()
        got = torch.ops.onepass.rotary([x], [weight], [cos], [sin], [0.01], False, torch.float32)
        assert (got - halves(rms(x.double()) * weight, cos[:, :, None], sin[:, :, None])).abs().max() < 1e-5


@pytest.mark.filterwarnings("ignore:.*boxed")
@torch.no_grad()
def test_compiled_blocks_follow_new_weights_and_adapters(without_inductor):
    """New data is how offloaders move weights, and it leaves joined ones apart."""
    model, other = Stack().to(DEVICE).eval(), Stack().to(DEVICE).eval()
    for each in model, other:
        onepass.quantize_model(each, torch.int8, min_features=16)
    onepass.compile(model)
    args = randn(2, 5, N), randn(2, 3, N), torch.polar(randn(5, N // 2).sign(), randn(5, N // 2))
    model(*args)
    for ours, theirs in zip(model.state_dict(keep_vars=True).values(), other.state_dict().values(), strict=True):
        ours.data = theirs.clone()
    for _ in range(2):
        assert hub_models.error(model(*args) - args[0], other(*args) - args[0]) < 0.02
    for each in model, other:
        for block in each.blocks:
            torch.manual_seed(0)
            block.q.adapters["a"] = Adapter(randn(4, N), randn(N, 4) / 8)
    assert hub_models.error(model(*args) - args[0], other(*args) - args[0]) < 0.02 and len(without_inductor) == 2
