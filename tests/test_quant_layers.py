"""QuantLinear and QuantMLP, against float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from oracles import same_bits
from table import kernels
from torch import nn

import onepass
from onepass.nn import QuantLinear, QuantMLP
from onepass.nn.linear import Adapter

DEVICE = "cuda" if GPU else "cpu"
FP8, INT8 = torch.float8_e4m3fn, torch.int8
ERROR = {FP8: 0.045, INT8: 0.013}  # of one product
both = pytest.mark.parametrize("dtype", [FP8, INT8], ids=["fp8", "int8"])


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def linear(K=256, N=48, bias=True):
    return nn.Linear(K, N, bias).to(DEVICE)


def error(got, true):
    assert got.shape == true.shape
    return ((got.double() - true).norm() / true.norm()).item()


def exact(layer, x):
    return copy.deepcopy(layer).double()(x.double())


@both
@pytest.mark.parametrize("options", [{}, {"inputs": None}, {"inputs": 0.04}, {"per": (128, 128)}], ids=str)
def test_a_layer_and_its_gradients(dtype, options):
    source, x, grad = linear(), randn(2, 9, 256).requires_grad_(), randn(2, 9, 48)
    layer = QuantLinear(source, dtype, **options)
    got = layer(x)
    assert error(got, exact(source, x)) < ERROR[dtype] * (1.2 if options else 1)
    with torch.no_grad():
        assert torch.equal(layer(x), got)
    d_x, d_bias = torch.autograd.grad(got, (x, layer.bias), grad)
    assert error(d_x, grad.double() @ source.weight.double()) < ERROR[dtype] and error(d_bias, grad.sum((0, 1))) < 1e-6


def test_from_conv1d():
    source, x = pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 256).to(DEVICE), randn(5, 256)
    assert error(QuantLinear(source, INT8)(x), exact(source, x)) < ERROR[INT8]


@both
def test_any_leading_dimensions_and_a_token_of_zeros(dtype):
    layer = QuantLinear(linear(), dtype)
    for shape in (0,), (), (2, 3, 2):
        assert torch.equal(layer(randn(*shape, 256) * 0), layer.bias.expand(*shape, 48))


@both
def test_moves_casts_and_copies_keep_the_bits(dtype):
    layer, x = QuantLinear(linear(), dtype, inputs=0.04, rotation=64), randn(3, 256)
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    empty = QuantLinear(nn.Linear(256, 48, device="meta"), dtype, inputs=1.0, rotation=64)
    filled = copy.deepcopy(empty).to_empty(device=DEVICE)
    for target, assign in (layer, False), (filled, False), (empty, True):
        target.load_state_dict(state, assign=assign)
    for other in layer, filled, empty, copy.deepcopy(layer).cpu().to(DEVICE), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(other(x), expected)
    for cast in nn.Module.half, nn.Module.double, lambda m: m.to(torch.bfloat16), lambda m: m.type(torch.float16):
        other = cast(copy.deepcopy(layer))
        assert all(same_bits(other.state_dict()[key], state[key]) for key in ("codes", "scale", "input_scale"))
        assert other.weight.dtype == other.bias.dtype != torch.float32


@pytest.mark.parametrize("options", [{"dtype": FP8, "rotation": 64}, {"dtype": INT8, "rotation": None}])
def test_a_state_dict_of_another_kind_is_refused(options):
    layer = QuantLinear(linear(), INT8)
    before = layer.codes.clone()
    with pytest.raises(RuntimeError, match="codes must be torch.int8 with rotation 64, got"):
        layer.load_state_dict(QuantLinear(linear(), **options).state_dict())
    assert torch.equal(layer.codes, before)


@both
def test_a_small_update_shows_whole_and_trains(dtype):
    layer, x, grad = QuantLinear(linear(), dtype), randn(9, 256).requires_grad_(), randn(9, 48)
    plain = layer(x)
    layer.adapters.update({name: Adapter(randn(4, 256), randn(48, 4), 1e-4, 0.5 + i) for i, name in enumerate("ab")})
    true = sum(x.double() @ a.down.double().T @ a.up.double().T * 1e-4 * a.strength for a in layer.adapters.values())
    got, leaves = layer(x) - plain, [*layer.adapters.parameters(), x]
    assert error(got, true) < 1e-3
    for ours, theirs in zip(*(torch.autograd.grad(y, leaves, grad.to(y)) for y in (got, true)), strict=True):
        assert error(ours, theirs) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("M", "N", "rank", "dtype", "wide"),
    [(4608, 3072, 32, FP8, torch.bfloat16), (4001, 1152, 8, INT8, torch.float16), (515, 256, 64, FP8, torch.bfloat16),
     (2300, 2048, 24, INT8, torch.bfloat16), (600, 256, 72, INT8, torch.bfloat16)],
)  # fmt: skip
def test_a_large_product_adds_its_update_in_the_kernel(M, N, rank, dtype, wide):
    layer, x = QuantLinear(linear(768, N).to(wide), dtype), randn(M, 768).to(wide)
    plain = layer._gemm(x, torch.float32).double()
    adapter = layer.adapters["a"] = Adapter(randn(rank, 768) / 30, randn(N, rank) / rank, 2.0).to(wide)
    true = plain + (2 * x @ adapter.down.T).double() @ adapter.up.double().T
    fused = torch.cuda.get_device_capability() == (9, 0) and rank <= 64
    assert ("torch.mm" not in kernels(layer, x)) == fused
    assert (layer(x) - true).abs().max() < torch.finfo(wide).eps * true.abs().max()


def test_autocast_gives_the_type_that_linear_does():
    source, x = linear(), randn(3, 256).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        got = QuantLinear(source)(x)
    assert got.dtype == torch.bfloat16 and torch.autograd.grad(got.sum(), x)[0].dtype == torch.float32


@both
@pytest.mark.parametrize("activation", ["gelu_tanh", "swiglu"])
def test_an_mlp_is_three_kernels_and_trains(dtype, activation):
    gated, x = activation == "swiglu", randn(2, 9, 256).requires_grad_()
    norm, up, down = (
        (nn.RMSNorm if gated else nn.LayerNorm)(256, 1e-5, device=DEVICE),
        linear(256, 384),
        linear(384, 256),
    )
    gate = linear(256, 384, bias=False) if gated else None
    nn.init.uniform_(norm.weight, 0.5, 1.5)
    hidden = exact(up, exact(norm, x))
    true = exact(down, F.silu(exact(gate, exact(norm, x))) * hidden if gated else F.gelu(hidden, approximate="tanh"))
    mlp, grad = QuantMLP(norm, up, down, dtype, activation=activation, gate=gate), randn(2, 9, 256)
    with torch.no_grad():
        assert error(mlp(x) - x, true) < 2 * ERROR[dtype]
        assert [call.op.split("_")[-1] for call in onepass.explain(mlp, x).calls] == ["norm", "linear", "linear"]
    trained = mlp(x) - x
    assert error(trained, true) < 2 * ERROR[dtype]
    assert error(*(torch.autograd.grad(y, x, grad.to(y))[0] for y in (trained, true))) < 2 * ERROR[dtype]


@pytest.mark.parametrize("training", [False, True])
def test_compiles_as_one_graph(training):
    mlp, x = QuantMLP(nn.LayerNorm(256, device=DEVICE), linear(256, 128), linear(128, 256), INT8), randn(5, 256)
    compiled = torch.compile(mlp, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    with torch.set_grad_enabled(training):
        got, expected = compiled(x.requires_grad_()), mlp(x)
    torch.testing.assert_close(got, expected)
    if training:
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, expected)))


@both
def test_it_is_a_linear_layer_whose_codes_are_a_frozen_parameter(dtype):
    layer = QuantLinear(linear(bias=False), dtype)
    for each in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).to("meta"):
        (codes,) = each.requires_grad_().parameters()
        codes.requires_grad = True
        assert isinstance(each, nn.Linear) and codes is each.codes and (codes.dtype, codes.shape) == (dtype, (48, 256))
        assert not codes.requires_grad and not codes.is_floating_point()


@both
def test_the_weight_is_a_quantized_and_reads_as_its_values(dtype):
    layer, x = QuantLinear(linear(), dtype), randn(3, 256)
    weight, values = layer.weight, onepass.dequantize(layer.weight)
    a = onepass.quantize(x, dtype, rotation=layer.rotation)
    for each in weight, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), weight.to("cpu").to(DEVICE):
        assert isinstance(each, onepass.Quantized) and torch.equal(onepass.scaled_linear(a, each, layer.bias), layer(x))
    assert torch.equal(F.linear(x, weight), F.linear(x, values)) and torch.equal(weight.double(), values.double())
    assert torch.equal(torch.cat([weight.data, weight.T.T[:5]]), torch.cat([values, values[:5]]))
    assert weight.chunk(2, 1)[1].tolist() == values[:, 128:].tolist()
    with torch.inference_mode():
        assert torch.equal(weight.T[:3], values.T[:3])
    scaled = torch.compile(lambda a, w: onepass.scaled_linear(a, w), fullgraph=True, backend="aot_eager")
    assert torch.equal(scaled(a, weight), onepass.scaled_linear(a, weight))


def add_to_data(layer, update):
    layer.weight.data += update


def add_to_halves(layer, update):
    layer.weight.data[:24] = layer.weight[:24] + update[:24]
    layer.weight.T[:, 24:].add_(update[24:].T)


@pytest.mark.parametrize(
    "write",
    [
        add_to_data,
        add_to_halves,
        lambda layer, update: setattr(layer, "weight", nn.Parameter(layer.weight + update)),
        lambda layer, update: setattr(layer.weight, "data", layer.weight + update),
        lambda layer, update: layer.load_state_dict({"weight": layer.weight + update, "bias": layer.bias}),
    ],
)
def test_a_write_to_the_weight_is_quantised(write):
    source, update = linear(), randn(48, 256) / 16
    layer = QuantLinear(source, INT8)
    write(layer, update)
    assert error(onepass.dequantize(layer.weight), source.weight.double() + update) < ERROR[INT8]
    with pytest.raises(ValueError, match=r"must be \(48, 256\) on .* got \(48, 128\)"):
        layer.weight.data = randn(48, 128)
