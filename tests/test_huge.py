"""Past 2**31 elements. The last rows must equal what the same kernels give for those rows alone."""

from functools import partial

import pytest
import torch
from oracles import same_bits

import onepass

pytestmark = pytest.mark.huge
ROWS = 2**23 + 16


@pytest.fixture(autouse=True)
def free_memory():
    yield
    torch.cuda.empty_cache()


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def both_ways(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, x.detach())[0]


INPUTS = {
    "short rows": lambda: random(ROWS, 256),
    "long rows": lambda: random(2**15 + 4, 2**16),
    "split rows": lambda: random(2**13 + 4, 2**18),
    "a slice": lambda: random(140000, 15360)[:, :128],
}


@pytest.mark.parametrize("kind", INPUTS)
def test_norm_activation_and_conversions(kind):
    x = INPUTS[kind]()
    weight, tail = random(x.shape[1]), x[-4:].clone()
    for function in [
        onepass.gelu_tanh,
        lambda v: onepass.swiglu(v, v),
        lambda v: onepass.layer_norm(v, v.shape[-1], weight),
        lambda v: onepass.add_rms_norm(v, v, v.shape[-1], gate=weight)[0],
        lambda v: onepass.ada_layer_norm(v.unflatten(0, (-1, 4)), v[::4].detach(), weight).flatten(0, 1),
    ]:
        assert all(same_bits(a[-4:], b) for a, b in zip(both_ways(function, x), both_ways(function, tail), strict=True))
    for encode in onepass.gelu, partial(onepass.rms_norm, normalized_shape=x.shape[1]):
        assert same_bits(encode(x, quantize_to=torch.int8).codes[-4:], encode(tail, quantize_to=torch.int8).codes)
    x[-1, -1] = tail[-1, -1] = 50
    for per in "tensor", "row", (1, 128):
        whole, alone = onepass.quantize(x, per=per), onepass.quantize(tail, per=per)
        assert same_bits(whole.codes[-4:], alone.codes)
        assert same_bits(onepass.dequantize(whole)[-4:], onepass.dequantize(alone))


def test_the_weight_gradient_counts_the_last_rows():
    x, bias = random(ROWS, 256), random(256).requires_grad_()
    grad = torch.zeros_like(x)
    grad[-1] = 3
    assert torch.autograd.grad(onepass.layer_norm(x, 256, None, bias), bias, grad)[0].unique().tolist() == [3]


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize(("M", "N", "K"), [(2**20 + 8, 2048, 128), (ROWS, 16, 256), (8, ROWS, 256)])
def test_products(M, N, K, weight_only):
    x, w, residual = random(M, K), onepass.quantize(random(N, K), torch.int8), random(M, N)
    a = x if weight_only else onepass.quantize(x, torch.int8)
    got = onepass.scaled_linear(a, w, residual=residual)[-4:, -16:]
    tail = x[-4:].double() if weight_only else a.codes[-4:].double() * a.scale[-4:]
    true = tail @ (w.codes[-16:].double() * w.scale[-16:]).T + residual[-4:, -16:]
    torch.testing.assert_close(got.double(), true, rtol=2**-8, atol=1e-4)


def test_ball_pool():
    points, features = torch.rand(1, ROWS, 3, device="cuda"), random(1, ROWS, 256).requires_grad_()
    result = onepass.ball_pool(points, points, features, 0.002)
    ball = ((points[0] - points[0, -1]).double().norm(dim=1) <= 0.002).nonzero()[:, 0]
    assert torch.equal(result[0, -1], features[0, ball].amax(0))
    grad = torch.zeros_like(result)
    grad[0, -1] = 1
    assert torch.autograd.grad(result, features, grad)[0][0, ball].sum(0).unique().tolist() == [1]
