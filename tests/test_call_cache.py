"""A call that is like an earlier one skips its checks, so whatever makes it unlike must be noticed."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import onepass
from onepass.norm import ops
from onepass.runtime import call_cache


@pytest.fixture
def learnt(on_kernels):
    x, weight, bias = on_kernels.randn(8, 8), on_kernels.randn(8), on_kernels.randn(8)
    for _ in range(2):
        onepass.layer_norm(x, (8,), weight, bias)
    return x, weight, bias


def test_a_repeated_call_is_not_checked_again(learnt, monkeypatch):
    monkeypatch.setattr(ops._norm.__self__, "_settle", None)
    x, weight, bias = (tensor + 1 for tensor in learnt)
    assert_close(onepass.layer_norm(x, (8,), weight, bias), F.layer_norm(x, (8,), weight, bias))


def test_calls_that_differ_in_one_thing(learnt):
    x, weight, bias = learnt
    shifted = torch.cat([x.new_ones(1), x.flatten()])[1:].view(8, 8)
    for args in [
        (x.T, weight, bias), (shifted, weight, bias), (x._neg_view(), weight, bias), (x, weight, None),
        (x, None, bias), (x, weight, weight), (x, x[:, 0], bias), (x, weight, bias, 0.5), (x, weight, bias),
    ] * 2:  # fmt: skip
        assert_close(onepass.layer_norm(args[0], (8,), *args[1:]), F.layer_norm(args[0], (8,), *args[1:]))


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse CSR)")
def test_bad_arguments_are_still_refused(learnt):
    x, weight, bias = learnt
    nested = torch.nested.nested_tensor([weight])
    for bad in weight[:7], weight.double(), weight.to("meta"), weight.to_sparse(), x.to_sparse_csr(), nested, 1.0:
        with pytest.raises((TypeError, ValueError), match="weight must"):
            onepass.layer_norm(x, (8,), bad, bias)


def test_gradient_modes_are_told_apart(learnt):
    x, weight, bias = learnt
    weight.requires_grad_()
    for _ in range(2):
        assert onepass.layer_norm(x, (8,), weight, bias).requires_grad
        with torch.no_grad():
            assert not onepass.layer_norm(x, (8,), weight, bias).requires_grad
        with torch.inference_mode():
            assert onepass.layer_norm(x, (8,), weight, bias).is_inference()


def test_a_mode_still_sees_the_operator(learnt):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **(kwargs or {}))

    with Recorder():
        onepass.layer_norm(learnt[0], (8,), *learnt[1:])
    assert seen == ["onepass::norm"]


def test_what_is_learnt_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(call_cache, "_CAPACITY", 4)
    onepass.rms_norm(torch.randn(20, 8), 8)  # the compiler leaves its callers' frames to the garbage collector
    for rows in range(1, 12):
        x = torch.randn(rows, 8)
        onepass.rms_norm(x, 8)
        alive = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
        del x
        assert alive.expired()
    assert 0 < sum(map(len, ops._norm.__self__._known.values())) <= 4


def test_the_operators_that_older_exported_programs_name():
    x = torch.randn(2, 3, 8, requires_grad=True)
    y, stats = torch.ops.onepass.layer_norm(x, None, None, 1, 1e-5, torch.float32, True)
    ours, theirs = torch.ops.onepass.gelu_tanh(y), F.gelu(F.layer_norm(x, (8,)), approximate="tanh")
    assert stats.shape == (6, 2)
    assert_close(*((result, torch.autograd.grad(result.sum(), x)) for result in (ours, theirs)))


def test_a_learnt_product_notices_an_odd_address_and_a_changed_field(on_kernels):
    x, w, bias = on_kernels.randn(4, 32), onepass.quantize(on_kernels.randn(16, 32)), on_kernels.randn(16)
    a = onepass.quantize(x)
    expected = [onepass.scaled_linear(a, w, bias) for _ in range(2)][0]

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    odd = onepass.Quantized(shifted(a.codes), a.scale, "row", dtype=a.dtype)
    for args in (odd, w, bias), (a, w, bias), (a, w, shifted(bias)), (onepass.quantize(shifted(x)), w, bias):
        assert torch.equal(onepass.scaled_linear(*args), expected)
    w.rotation = 4
    with pytest.raises(ValueError, match="a must have the rotation of w"):
        onepass.scaled_linear(a, w, bias)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e5m2])
def test_a_learnt_layer_notices_what_changed(on_kernels, dtype):
    x = on_kernels.randn(2, 3, 64)
    layer = onepass.nn.QuantLinear(torch.nn.Linear(64, 32).to(x.device).requires_grad_(False), dtype)
    codes = torch.int8 if dtype == torch.int8 else torch.float8_e4m3fn

    def check(x, result=torch.float32):
        a = onepass.dequantize(onepass.quantize(x, codes, rotation=layer.rotation), torch.float64)
        true = F.linear(a, onepass.dequantize(layer.weight, torch.float64), layer.bias.double())
        for _ in range(3):
            got = layer(x)
            assert got.dtype == result and got.requires_grad == layer.bias.requires_grad
            assert_close(got.double(), true, rtol=torch.finfo(result).eps, atol=2e-3)

    check(x)
    check(x.transpose(0, 1))
    check(torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape))
    layer.scale, layer.rotation = layer.scale * 2, 4
    check(x)
    for lowered in torch.bfloat16, torch.float16:
        with torch.autocast(x.device.type, lowered):
            check(x, lowered)
    for bad in x.int(), x[..., :63], x.to("meta"), x.to_sparse():
        with pytest.raises((TypeError, ValueError), match="input must"):
            layer(bad)
    layer.bias.requires_grad_()
    check(x)


@pytest.mark.gpu
@pytest.mark.parametrize("M", [8, 512])
def test_repeated_products_follow_their_operands_to_new_addresses(M, monkeypatch):
    import triton

    from onepass.gemm.gpu.hopper import launch

    monkeypatch.setattr(launch, "_MOST_ENCODED", 7)
    launch._encoded.clear()

    def operand(rows):
        codes = torch.randint(-127, 128, (rows, 768), dtype=torch.int8, device="cuda")
        return onepass.Quantized(codes, torch.ones(rows, 1, device="cuda"), "row")

    pairs = [(operand(M), operand(768)) for _ in range(6)]
    results = [(onepass.scaled_linear(a, w), a, w) for a, _ in pairs for _, w in pairs]
    for got, a, w in results:
        assert torch.equal(got, (a.codes.double() @ w.codes.double().T).bfloat16())
    quick = torch.cuda.get_device_capability() == (9, 0) and triton.__version__.startswith("3.6.")
    assert quick <= len(launch._encoded) <= 7
