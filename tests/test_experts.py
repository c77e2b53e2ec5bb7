"""`QuantExperts`, against float64 with the routes held fixed."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from oracles import same_bits, values_of

import onepass
from onepass.nn import QuantExperts, QuantMLP

FP8, INT8 = torch.float8_e4m3fn, torch.int8
# Of each token's output, with normal values. Two GEMMs round four operands, and a gate's error counts twice.
TOLERANCE = {FP8: 0.11, INT8: 0.03}
KINDS = {
    "fp8": (FP8, {}),
    "int8": (INT8, {}),
    "int8, not rotated": (INT8, {"rotation": None}),
    "blocks": (FP8, {"per": (128, 128)}),
    "strips": (INT8, {"per": (1, 128), "rotation": None}),
    "weight only": (INT8, {"inputs": None}),
    "int4": ("int4", {"per": (1, 32)}),
    "nvfp4": ("nvfp4", {}),
    "mxfp8": ("mxfp8", {}),
}


def swiglu(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def clamped(z):
    """As gpt-oss has it, with a limit that normal values pass."""
    gate, up = z.chunk(2, -1)
    gate = gate.clamp(max=1.25)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-1.25, 1.25) + 1)


class Mixture:
    def __init__(self, on, E=6, H=128, inner=128, *, gated=True, bias=False, dtype=torch.bfloat16):
        rows, self.on, self.dtype = inner * (2 if gated else 1), on, dtype
        self.gate_up, self.down = on.randn(E, rows, H, dtype=dtype) / H**0.5, on.randn(E, H, inner, dtype=dtype) / 8
        self.biases = {}
        if bias:
            self.biases = {"gate_up_bias": on.randn(E, rows, dtype=dtype) / 2, "down_bias": on.randn(E, H, dtype=dtype)}

    def layer(self, dtype=FP8, **options):
        layer = QuantExperts(self.gate_up, self.down, dtype, **self.biases, **options)
        if isinstance(dtype, str):  # whose own rounding would hide any other error
            self.gate_up, self.down = (
                self.on(values_of(each.weight), self.dtype) for each in (layer.gate_up, layer.down)
            )
        return layer

    def call(self, tokens, k=2):
        E, H, _ = self.down.shape
        weights, indices = torch.rand(tokens, E).topk(k)
        return self.on.randn(tokens, H, dtype=self.dtype), self.on(indices), self.on(weights)

    def true(self, x, indices, weights, activation=swiglu):
        first, second = (self.biases.get(name) for name in ("gate_up_bias", "down_bias"))
        total = 0
        for e, (up, down) in enumerate(zip(self.gate_up.double(), self.down.double(), strict=True)):
            hidden = activation(F.linear(x.double(), up, None if first is None else first[e].double()))
            share = torch.where(indices == e, weights.double(), 0).sum(-1, keepdim=True)
            total = total + share * F.linear(hidden, down, None if second is None else second[e].double())
        return total

    def check(self, layer, call, activation=swiglu):
        got, true = layer(*call), self.true(*call, activation)
        assert (got.dtype, got.shape) == (call[0].dtype, call[0].shape)
        assert (
            (got - true).norm(dim=-1)
            <= TOLERANCE.get(layer.down._packing or layer.down.codes.dtype, 0.015) * true.norm(dim=-1)
        ).all()
        return got


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_both_paths(on, kind, tokens):
    mixture, (dtype, options) = Mixture(on, 3, inner=64 if on.interpreted and kind != "blocks" else 256), KINDS[kind]
    mixture.check(mixture.layer(dtype, **options), mixture.call(tokens))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    ("activation", "function", "gated", "fused"),
    [
        ("geglu", lambda z: F.gelu(z.chunk(2, -1)[0], approximate="tanh") * z.chunk(2, -1)[1], True, True),
        ("relu2", lambda z: F.relu(z) ** 2, False, True),
        (clamped, clamped, True, True),
        (torch.tanh, torch.tanh, False, False),
    ],
    ids=["geglu", "relu2", "clamped", "tanh"],
)
def test_activations_and_biases(on, activation, function, gated, fused, tokens):
    mixture = Mixture(on, 3, 64, 48, gated=gated, bias=True)
    layer, call = mixture.layer(INT8, activation=activation), mixture.call(tokens)
    mixture.check(layer, call, function)
    assert (onepass.explain(layer, *call).calls[0].op == "experts") == fused


def test_a_function_that_nearly_matches_is_not_fused():
    from onepass.experts.activations import recognised

    assert recognised(swiglu, 8, True) == ("silu", True, None)
    for function in lambda z: swiglu(z) * 1.001, lambda z: swiglu(z).clamp(max=500), lambda z: swiglu(z.flip(-1)):
        assert recognised(function, 8, True) is None


@pytest.mark.parametrize("tokens", [2, 70])
def test_experts_with_no_token_or_all_and_tokens_with_no_expert(on, tokens):
    mixture = Mixture(on, 5, 64, 32, bias=True)
    layer, (x, indices, weights) = mixture.layer(INT8), mixture.call(tokens)
    indices[:, 0], indices[:, 1], indices[0] = 3, 5, 5
    weights[:, 1] = torch.nan
    got = mixture.check(layer, (x, indices, weights))
    assert not got[0].any()
    for stack in layer.gate_up, layer.down:
        stack.scale[[0, 1, 2, 4]] = torch.nan
    x[0] = torch.nan
    assert same_bits(layer(x, indices, weights), got)


@pytest.mark.parametrize("tokens", [2, 12])
@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_an_index_out_of_range_is_refused_on_a_cpu_and_means_no_expert_on_a_gpu(on, index, tokens):
    mixture = Mixture(on, 3, 32, 16)
    layer, (x, indices, weights) = mixture.layer(INT8), mixture.call(tokens)
    indices[1, 0] = index
    if on.backend == "triton" or on.device == "cuda":
        assert same_bits(layer(x, indices, weights), layer(x, indices.where(indices != index, 3), weights))
    else:
        with pytest.raises(ValueError, match=f"expert_indices must be from 0 to 3, .* got {index}"):
            layer(x, indices, weights)


def test_a_token_does_not_depend_on_the_others(on_kernels):
    mixture = Mixture(on_kernels, 4, 64, 64)
    layer, call = mixture.layer(INT8), mixture.call(20 if on_kernels.interpreted else 3000)
    order, got = on_kernels(torch.randperm(len(call[0]))), layer(*call)
    assert same_bits(layer(*(each[order] for each in call)), got[order])


def test_more_routes_than_one_program_sorts(on_triton):
    mixture = Mixture(on_triton, 40, 16, 16)
    call = mixture.call(35, 31)
    mixture.check(mixture.layer(INT8), call)


@pytest.mark.filterwarnings("ignore:.*running its steps one by one")
def test_random_problems(on):
    rng = random.Random(3)
    for _ in range(2 if on.interpreted else 6):
        E, H, inner = rng.randrange(1, 9), rng.choice([48, 100, 272]), rng.choice([80, 90, 144])
        mixture = Mixture(on, E, H, inner, bias=rng.random() < 0.5, dtype=rng.choice([torch.float16, torch.float32]))
        x, indices, weights = mixture.call(rng.choice([0, 1, 3, 19]), rng.randint(1, E))
        mixture.check(mixture.layer(INT8), (x.T.contiguous().T[None], indices.int()[None], weights.half()[None]))


@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_it_is_no_worse_than_a_dense_mlp(on_kernels, dtype):
    H, inner = (128, 128) if on_kernels.interpreted else (512, 768)
    mixture = Mixture(on_kernels, 1, H, inner, dtype=torch.float32)
    x = on_kernels.randn(64, H) * on_kernels.randn(H).exp() / 1000  # with outlier channels, and a small residual
    norm, up, down = torch.nn.RMSNorm(H, 1e-12), torch.nn.Linear(H, 2 * inner, False), torch.nn.Linear(inner, H, False)
    up.weight.data, down.weight.data = mixture.gate_up[0], mixture.down[0]
    dense = QuantMLP(norm.to(x.device), up, down, dtype, activation="swiglu")
    with torch.no_grad():
        call = norm(x), x.new_zeros(64, 1, dtype=torch.int64), x.new_ones(64, 1)
        results, true = (mixture.layer(dtype)(*call), dense(x) - x), mixture.true(*call)
    ours, theirs = (((each - true).norm(dim=1) / true.norm(dim=1)).mean() for each in results)
    assert ours <= 1.005 * theirs  # they may round the same values, but for the last bit of a scale


@pytest.mark.parametrize("kind", ["fp8", "int8", "blocks", "weight only", "int4", "nvfp4"])
def test_gradients_reach_the_input_and_the_routing_weights(on, kind):
    mixture, (dtype, options) = Mixture(on, 3, bias=True), KINDS[kind]
    (x, indices, weights), grad = mixture.call(7), on.randn(7, 128, dtype=torch.bfloat16)
    indices[0, 0] = 3
    leaves = x.requires_grad_(), weights.requires_grad_()
    got = torch.autograd.grad(mixture.layer(dtype, **options)(x, indices, weights), leaves, grad)
    for ours, true in zip(got, torch.autograd.grad(mixture.true(x, indices, weights), leaves, grad), strict=True):
        assert (ours - true).norm() <= TOLERANCE.get(dtype, 0.015) * true.norm()
    assert got[1][0, 0] == 0


@pytest.mark.parametrize("activation", ["swiglu", lambda z: swiglu(z).tanh()], ids=["fused", "a function"])
def test_it_compiles_whole_with_its_gradient(activation):
    from conftest import GPU, Place

    mixture = Mixture(Place("any", "cuda" if GPU else "cpu"), 3, 64, 32)
    layer, (x, indices, weights) = mixture.layer(INT8, activation=activation), mixture.call(9)
    results = []
    for run in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        out = run(x.requires_grad_(), indices, weights)
        results.append((out, *torch.autograd.grad(out.sum(), x)))
    assert all(map(same_bits, *results))


@pytest.mark.parametrize("dtype", [FP8, INT8, "int4", "mxfp4"])
def test_it_is_an_ordinary_module(dtype):
    from conftest import Place

    mixture, other = (Mixture(Place("any", "cpu"), 3, 64, 32, bias=True) for _ in range(2))
    layer, call = mixture.layer(dtype, activation=clamped), mixture.call(5)
    expected, loaded = layer(*call), other.layer(dtype, activation=clamped)
    loaded.load_state_dict(layer.state_dict())
    for twin in loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).float():
        assert same_bits(twin(*call), expected)
    assert [each.requires_grad for each in layer.requires_grad_().parameters() if each.dim() == 3] == [False] * 2


def test_bad_arguments():
    gate_up, down = torch.randn(3, 64, 16), torch.randn(3, 16, 32)
    for arguments, options, message in [
        ((gate_up, down[:2]), {}, r"gate_up must have shape \(2, 64, 16\)"),
        ((gate_up, down[0]), {}, r"down must have shape \(E, H, I\)"),
        ((gate_up, down, torch.int16), {}, "dtype must"),
        ((gate_up, down), {"activation": "relu2"}, "activation must be one of .* as gate_up has gate and up rows"),
        ((gate_up, down), {"activation": torch.tanh}, "activation must make"),
        ((gate_up, down), {"down_bias": torch.zeros(16)}, r"down_bias must have shape \(3, 16\)"),
        ((gate_up, down), {"inputs": 0.5}, 'inputs must be "row" or None'),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            QuantExperts(*arguments, **options)
    layer, x, indices = QuantExperts(gate_up, down), torch.randn(4, 16), torch.zeros(4, 2, dtype=torch.int64)
    for call, message in [
        ((x[:, :8], indices, indices.float()), r"input must have shape \(..., 16\)"),
        ((x, indices[:3], indices.float()), r"expert_indices must have shape \(4, k\)"),
        ((x, indices.float(), indices.float()), "expert_indices must"),
        ((x, indices, x), r"expert_weights must have shape \(4, 2\)"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            layer(*call)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_a_graph_follows_the_routes_in_memory_that_follows_them_too(on_triton, dtype, tokens):
    mixture = Mixture(on_triton, 128, 512, 256)
    layer, call, graph = mixture.layer(dtype), mixture.call(tokens, 8), torch.cuda.CUDAGraph()
    mixture.check(layer, call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer(*call)
    assert torch.cuda.max_memory_allocated() - before < tokens * 8 * 512 * 4 + (1 << 16)
    with torch.cuda.graph(graph):
        out = layer(*call)
    for old, new in zip(call, mixture.call(tokens, 8), strict=True):
        old.copy_(new)
    graph.replay()
    assert same_bits(out, mixture.check(layer, call))
