"""The rules of the "onepass" backend: what they match, what they leave, and that a graph's meaning stays.

Most tests run the rewritten ATen graph as it is, since Inductor takes many seconds for each. The oracle is the same
function uncompiled, in float32.
"""

import copy
import importlib.metadata
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

import onepass
from onepass import fusion
from onepass.nn import QuantLinear

DEVICE = "cuda" if GPU else "cpu"
SHARED, EPILOGUE, CODES, NORM, COMPLEX = fusion._RULES
N = 64


def rewritten(function, *args, dynamic=False, **kwargs):
    """The result by the rewritten graphs, and how often each rule matched."""
    counts = Counter()

    def rewrite(module, inputs):
        counts.update(fusion.rewrite(module.graph))
        module.recompile()
        return module

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=rewrite, decompositions=select_decomp_table())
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
    "rms, shared": (lambda x, t: (lambda y: torch.cat([t.a(y), t.wide(y)], -1))(t.w * rms(x)), {NORM: 1, SHARED: 1}),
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
    "halves gated the other way": (lambda x, t: swiglu(t.wide(x), 1), {}),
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
    t.w, t.b, t.s, t.token, t.y = randn(N), randn(N), randn(2, 1, N), randn(5, 1), randn(2, 5, N)
    t.angles, x = torch.polar(randn(5, N // 2), randn(5, N // 2)), 3 * randn(2, 5, N) + 1
    got, counts = rewritten(function, x, t)
    true = function(x, t)
    # A fused norm may round a few codes the other way. Nothing else may differ: rows are a single block here.
    assert (
        counts == expected
        and (got - true).norm() <= (2e-3 if NORM in counts or CODES in counts else 1e-5) * true.norm()
    )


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
    assert "3 x Block (blocks.0, ...): compiled" in str(onepass.compile(model, dynamic=True))
    settings = torch._inductor.config.get_config_copy()
    for tokens in 7, 19, 40:
        x, time = randn(2, tokens, N).bfloat16(), randn(2, 3, N).bfloat16()
        args = x, time, torch.polar(randn(tokens, N // 2).sign(), randn(tokens, N // 2))
        got, true = ((each(*args) - x).float() for each in (model, plain))
        assert (got - true).norm() < 0.05 * true.norm()
        assert ("onepass: compiling Block" in capsys.readouterr().err) == (tokens == 7)
    assert torch._inductor.config.get_config_copy() == settings
    kernels = Counter(call.op for call in onepass.explain(model, *args).calls)
    assert kernels == {"rotated_norm": 3, "quantize": 6, "scaled_linear": 12}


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
