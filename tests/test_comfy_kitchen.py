"""The comfy-kitchen backend, through that library's own functions and against its eager backend."""

import pytest
import torch
from conftest import GPU

ck = pytest.importorskip("comfy_kitchen")

import onepass  # noqa: E402
from onepass.integrations import comfy_kitchen  # noqa: E402
from onepass.runtime import backends  # noqa: E402

DEVICE = "cuda" if GPU else "cpu"
N, K = 48, 256


@pytest.fixture(autouse=True)
def chosen(monkeypatch):
    """The backends that the registry picks, in order."""
    monkeypatch.setattr(ck.registry, "_priority", ["eager"])
    for _ in range(2):
        comfy_kitchen.register()
    assert ck.registry._priority == ["onepass", "eager"]
    names, choose = [], ck.registry.get_capable_backend
    monkeypatch.setattr(ck.registry, "get_capable_backend", lambda *args: names.append(choose(*args)) or names[-1])
    return names


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def linear(rows=5, **changes):
    weight = torch.randint(-128, 128, (N, K), dtype=torch.int8, device=DEVICE)
    call = dict(x=randn(2, rows, K), weight=weight, weight_scale=randn(N, 1).abs() / 900, out_dtype=torch.float32)
    return call | {name: randn(*value) if isinstance(value, tuple) else value for name, value in changes.items()}


@pytest.mark.parametrize("shape", [(), (1,)])
def test_fp8_conversions_round_once_and_saturate(chosen, shape):
    x, scale = randn(3, 7, 33) * 100, torch.full(shape, 0.3, device=DEVICE)
    codes = ck.quantize_per_tensor_fp8(x, scale)
    assert torch.equal(codes.float(), (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert torch.equal(ck.dequantize_per_tensor_fp8(codes, scale, torch.float32), codes.float() * scale)
    assert chosen == ["onepass"] * 2


@pytest.mark.parametrize(
    "changes",
    [
        dict(weight_scale=()),
        dict(weight_scale=(N,), bias=(N,), x=(K,)),
        dict(convrot=True),
        dict(convrot=True, convrot_groupsize=16, rows=40),
        dict(input_act="gelu_tanh"),
        dict(input_act="swiglu", x=(5, 2 * K), convrot=True, convrot_groupsize=64),
        dict(input_act="rms_norm", input_act_weight=(K,), input_act_eps=0.5),
        dict(bias=(N,), residual=(2, 5, N), residual_scale=(N,)),
    ],
)
def test_int8_linear_agrees_with_the_librarys_own(chosen, changes):
    call = linear(**changes)
    ours = ck.int8_linear(**call)
    with ck.use_backend("eager"):
        theirs = ck.int8_linear(**call)
    assert chosen == ["onepass", "eager"] and ours.shape == theirs.shape
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_16_bit_inputs_get_the_librarys_own_codes(chosen):
    call = linear(x=randn(2, 5, K).bfloat16())
    ours = ck.int8_linear(**call)
    with ck.use_backend("eager"):
        torch.testing.assert_close(ours, ck.int8_linear(**call))
    assert chosen[0] == "onepass"


def test_other_calls_are_left_to_the_library(chosen):
    wide = torch.ones(N, 1024, dtype=torch.int8, device=DEVICE)
    ck.int8_linear(**linear(x=(32, 1024), weight=wide, convrot=True, convrot_groupsize=1024))
    ck.int8_linear(**linear(residual=(N,), residual_scale=(N,)))
    assert ck.int8_linear(**linear(bias=randn(N).requires_grad_())).requires_grad
    ck.quantize_per_tensor_fp8(randn(4, 8), randn(4, 1))
    for changes in dict(input_act="relu"), dict(weight_scale=(3,)), dict(x=(5, 8)), dict(residual=(2, 5, N)):
        with pytest.raises(ValueError):
            ck.int8_linear(**linear(**changes))
    assert set(chosen) == {"eager"}


def exact(function, *args, **kwargs):
    """The library's eager backend, which rounds each step, given float32."""
    wide = [arg.float() if isinstance(arg, torch.Tensor) and arg.is_floating_point() else arg for arg in args]
    with ck.use_backend("eager"):
        return function(*wide, **kwargs)


@pytest.mark.parametrize("options", [{}, dict(convrot=True, convrot_groupsize=64)])
def test_modulated_linear_layers(chosen, options):
    call = linear(bias=(N,), modulation_scale=(1, 1, K)) | options
    for function, more in (
        (ck.int8_linear_modulated, {}),
        (ck.int8_linear_rms_modulated, dict(norm_weight=randn(K), norm_eps=0.5)),
    ):
        chosen.clear()
        ours, theirs = function(**call, **more), exact(function, **call, **more)
        assert chosen[0] == "onepass" and ours.shape == theirs.shape and (ours - theirs).norm() < 1e-3 * theirs.norm()
        with pytest.raises(ValueError, match="modulation_scale"):
            function(**call | {"modulation_scale": randn(2, K)}, **more)


@pytest.mark.parametrize("name", ["adaln", "rms_adaln"])
@pytest.mark.parametrize("shape", [(K,), (3, 1, K), (3, K), (1, 3, K), (3, 3, K)])  # (3, K) is a row for each token
def test_adaln(chosen, name, shape):
    x, scale, shift = randn(3, 3, K).bfloat16() + 1, randn(*shape).bfloat16(), randn(*shape).bfloat16()
    ours = getattr(ck, name)(x, scale, shift, 0.25)
    torch.testing.assert_close(ours, exact(getattr(ck, name), x, scale, shift, 0.25).bfloat16())
    assert chosen == ["onepass", "eager"]


def test_adaln_leaves_what_it_would_answer_differently(chosen):
    x, row = randn(4, 4, 8), randn(8)
    for args in (x.transpose(0, 1), row, row), (x.bfloat16(), row, row), (x, randn(4, 4, 1), row), (row, x, x):
        ck.adaln(*args)
    assert set(chosen) == {"eager"}


def _heads(count, heads_first):
    """A slice of a joined projection, as models make them."""
    x = randn(2, 5, 7, 12)[:, :, :count]
    return x.transpose(1, 2) if heads_first else x


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("pairing", ["", "_split_half"])
def test_rope(chosen, pairing, heads_first):
    pytest.importorskip("triton")
    q, k, weights = _heads(4, heads_first), _heads(2, heads_first), (randn(12), randn(12))
    matrices = randn(2, 1, 5, 6, 2, 2) if heads_first else randn(1, 5, 1, 6, 2, 2)
    for name, args in [
        ("apply_rope{}", (q, k, matrices)),
        ("apply_rope{}1", (q, matrices)),
        ("rms_rope{}", (q, k, matrices, *weights, 0.5)),
        ("rms_rope{}", (q, k, matrices, weights[0])),
        ("rms_rope{}1", (q, matrices, weights[0], 0.5)),
    ]:
        function = getattr(ck, name.format(pairing))
        with onepass.backend("triton"):
            ours = function(*args)
        assert chosen[-1] == "onepass"
        torch.testing.assert_close(ours, exact(function, *args))
        assert (ours if "1" in name else ours[0]).stride() == torch.empty_like(q).stride()


def test_rope_leaves_what_the_kernel_cannot_take(chosen):
    pytest.importorskip("triton")
    q, matrices = _heads(4, True), randn(1, 1, 5, 6, 2, 2)
    with onepass.backend("triton"):
        ck.apply_rope1(q.contiguous(), matrices)
        ck.apply_rope1(q, randn(1, 4, 5, 6, 2, 2))
        ck.apply_rope1(q, randn(1, 1, 9, 6, 2, 2))
        ck.rms_rope_split_half(q, q, matrices[:, :, :, :4], randn(12), rot_dim=8)
    ck.apply_rope1(q.cpu(), matrices.cpu())
    assert set(chosen) == {"eager"}


def test_no_call_is_taken_where_no_kernel_would_run(chosen, monkeypatch):
    def calls():
        codes = ck.quantize_per_tensor_fp8(randn(4, 8), randn(1).abs())
        ck.dequantize_per_tensor_fp8(codes, randn(1))
        ck.int8_linear(**linear())
        ck.adaln(randn(4, 8), randn(8), randn(8))

    with onepass.backend("reference"):
        calls()
    monkeypatch.setattr(backends, "obstacle", lambda name, device: "it needs sm_80 or later")
    calls()
    assert chosen == ["eager"] * 8


@pytest.mark.parametrize("form", ["nvfp4", "mxfp8"])
def test_microscaled_conversions_have_the_librarys_bits_and_gemms_their_values(chosen, form):
    from comfy_kitchen.backends import eager

    if GPU and torch.cuda.get_device_capability() >= (10, 0) and not torch.version.hip:
        pytest.skip("this chip is left to the library")
    operands, outer = [], [torch.tensor(0.002, device=DEVICE)] * (form == "nvfp4")
    padding = {"pad_16x" if form == "nvfp4" else "pad_32x": True}
    for rows in 30, 150:
        x = (randn(rows, 150) * randn(rows, 1)).bfloat16()
        x[1] = 0
        codes, scales = getattr(ck, f"quantize_{form}")(x, *outer, **padding)
        # On a GPU, PyTorch divides by a number through its reciprocal.
        expected = getattr(eager, f"quantize_{form}")(x.cpu(), *(each.cpu() for each in outer), **padding)
        for ours, theirs in zip((codes, scales), expected, strict=True):
            assert ours.dtype == theirs.dtype and torch.equal(ours.view(torch.uint8).cpu(), theirs.view(torch.uint8))
        values, true = (
            getattr(each, f"dequantize_{form}")(codes, *outer, scales, torch.float32) for each in (ck, eager)
        )
        torch.testing.assert_close(values, true, rtol=3e-7, atol=0)
        operands.append((codes, scales, true.double()))
    ((a, a_scales, x), (b, b_scales, y)), bias = operands, randn(160)
    got = getattr(ck, f"scaled_mm_{form}")(a, b, *outer * 2, a_scales, b_scales, bias, torch.float32)
    torch.testing.assert_close(got.double(), x @ y.T + bias, rtol=1e-5, atol=1e-4)
    assert chosen == ["onepass"] * 5
