"""A call that is like an earlier one skips its checks, so whatever makes it unlike must be noticed."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import onepass
from onepass.gemm import dynamic
from onepass.norm import ops
from onepass.runtime import cached_call, call_cache, compat

cached = pytest.mark.skipif(not compat.FAST_PATH, reason="the plain path caches no call")


@pytest.fixture
def learnt(on_kernels):
    x, weight, bias = on_kernels.randn(8, 8), on_kernels.randn(8), on_kernels.randn(8)
    for _ in range(2):
        onepass.layer_norm(x, (8,), weight, bias)
    return x, weight, bias


@cached
def test_a_repeated_call_is_not_checked_again(learnt, monkeypatch):
    monkeypatch.setattr(ops._norm.__self__, "_validate", None)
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


@cached
def test_what_is_learnt_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(call_cache, "_CAPACITY", 4)
    cache = ops._norm.__self__
    cache._recent.clear(), cache._by_signature.clear()
    onepass.rms_norm(torch.randn(20, 8), 8)  # the compiler leaves its callers' frames to the garbage collector
    for rows in range(1, 12):
        x = torch.randn(rows, 8)
        onepass.rms_norm(x, 8)
        alive = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
        del x
        assert alive.expired()
    assert len(cache._recent) == len(cache._by_signature) == 4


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
def test_repeated_products_follow_their_operands_to_new_addresses(M):
    from onepass.runtime.gpu import direct

    direct._tensor_map.cache_clear()

    def operand(rows):
        codes = torch.randint(-127, 128, (rows, 768), dtype=torch.int8, device="cuda")
        return onepass.Quantized(codes, torch.ones(rows, 1, device="cuda"), "row")

    pairs = [(operand(M), operand(768)) for _ in range(6)]
    results = [(onepass.scaled_linear(a, w), a, w) for a, _ in pairs for _, w in pairs]
    for got, a, w in results:
        assert torch.equal(got, (a.codes.double() @ w.codes.double().T).bfloat16())
    if torch.cuda.get_device_capability() == (9, 0) and compat.FAST_PATH:
        assert direct._tensor_map.cache_info().hits


@cached
def test_one_shape_under_many_strides_tries_only_a_few_cached_calls(monkeypatch):
    tried, guarded = [], cached_call.guarded

    def counting(*args):
        call = guarded(*args)
        return lambda *tensors: tried.append(None) or call(*tensors)

    monkeypatch.setattr(cached_call, "guarded", counting)
    wide = torch.randn(3 * 1024)
    for stride in [*range(11, 1011)] * 2:
        tried.clear()
        x = wide.as_strided((3, 11), (stride, 1))
        assert_close(onepass.rms_norm(x, 11), F.rms_norm(x, (11,)))
        assert len(tried) <= call_cache.RECENT + 1
    assert tried


@pytest.mark.parametrize("seen", [False, True])
def test_a_tensor_whose_storage_was_freed_is_refused_by_name(on, seen):
    def freed(call, name, **tensors):
        for _ in range(2 * seen):
            call(**tensors)
        tensors[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"{name}.* must have a storage of .* it was freed"):
            call(**tensors)

    for name in "input", "weight", "bias":
        tensors = {"input": on.randn(4, 9), "weight": on.randn(9), "bias": on.randn(9)}
        freed(lambda **given: onepass.layer_norm(normalized_shape=9, **given), name, **tensors)
    for name in "gate", "up":
        freed(onepass.swiglu, name, gate=on.randn(4, 9), up=on.randn(4, 9))
    freed(onepass.quantize, "input", input=on.randn(4, 9))
    for name in "codes", "scale", "bias":
        a, w = onepass.quantize(on.randn(4, 16)), onepass.quantize(on.randn(8, 16))
        tensors = {"codes": w.codes, "scale": w.scale, "bias": on.randn(8)}
        freed(lambda bias, a=a, w=w, **_: onepass.scaled_linear(a, w, bias), name, **tensors)


def test_a_weight_that_is_freed_before_the_backward_is_refused(on):
    for _ in range(3):
        x, weight = on.randn(4, 9).requires_grad_(), on.randn(9)
        onepass.layer_norm(x, 9, weight).sum().backward()
    y = onepass.layer_norm(x, 9, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight must have a storage"):
        y.sum().backward()


@cached
def test_a_layer_is_not_checked_again_for_a_new_number_of_rows(on_kernels, monkeypatch):
    x = on_kernels.randn(2, 20, 64)
    layer = onepass.nn.QuantLinear(torch.nn.Linear(64, 48).to(x.device).requires_grad_(False), torch.int8)
    whole = layer(x)
    monkeypatch.setattr(call_cache, "_CAPACITY", 3)
    with monkeypatch.context() as patch:
        patch.setattr(dynamic._of_any_rows.__self__, "_validate", None)
        for samples, tokens in [(1, 1), (2, 1), (1, 2), (2, 7), (1, 13), (2, 20)] * 2:
            assert_close(layer(x[:samples, :tokens].contiguous()), whole[:samples, :tokens])
    assert_close(layer(x[:, :7]), whole[:, :7])
    assert layer(x[:, :0]).shape == (2, 0, 48)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="input must have a storage"):
        layer(x)
