"""The comfy-kitchen backend, through that library's own functions and against its eager backend."""

import pytest
import torch
from conftest import GPU

ck = pytest.importorskip("comfy_kitchen")

from onepass.integrations import comfy_kitchen  # noqa: E402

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
