"""RMSNorm, and the norms that add a residual, modulate or quantise. `test_norm.py` has what all share."""

import random

import numpy as np
import oracles
import pytest
import torch
from oracles import FLOATS, assert_rounded_once, same_bits, wide
from table import kernels

import onepass

F32, BF16 = torch.float32, torch.bfloat16


def lined_up(operand, default):
    """As an array that broadcasts against (B, T, N)."""
    return default if operand is None else wide(operand)[:, None] if operand.dim() == 2 else wide(operand)


def summed_to(terms, operand):
    shape = (1,) * (3 - lined_up(operand, 0).ndim) + lined_up(operand, 0).shape
    return terms.sum(tuple(i for i in range(3) if shape[i] == 1)).reshape(operand.shape)


def call(name, tensors, offset, **options):
    x, N = tensors["input"], tensors["input"].shape[-1]
    if name == "ada_layer_norm":
        return onepass.ada_layer_norm(x, tensors["weight"], tensors["bias"], 1e-5, **options), None
    options |= {"weight_offset": offset} if offset else {}
    results = getattr(onepass, name)(normalized_shape=N, eps=1e-5, **tensors, **options)
    return results if "residual" in tensors else (results, None)


def check(on, name, shape, dtype, offset=0.0, frozen=(), later=True, **operands):
    """`operands` gives the shape and dtype of each. Every result and gradient is compared with the oracle's."""
    tensors = {"input": on.randn(*shape, dtype=dtype) + 0.5}
    tensors |= {key: on.randn(*sizes, dtype=kind) for key, (sizes, kind) in operands.items()}
    leaves = {key: tensor.requires_grad_() for key, tensor in tensors.items() if key not in frozen}
    y, total = call(name, tensors, offset)
    x, gate, grad = wide(tensors["input"]), lined_up(tensors.get("gate"), 1), on.randn(*shape, dtype=dtype)
    outputs, grads, later_grad = [y], [grad], 0
    if total is not None:
        assert total.dtype == tensors["residual"].dtype
        assert_rounded_once(total, wide(tensors["residual"]) + x * gate, 2)
        if later:
            outputs, grads = [y, total], [grad, on.randn(*shape, dtype=total.dtype)]
            later_grad = wide(grads[1])
    weight = lined_up(tensors.get("weight"), 1 - offset) + offset
    normed, dx = oracles.norm(x if total is None else wide(total), weight, wide(grad), "rms" not in name)
    assert y.dtype == dtype
    assert_rounded_once(y, normed * weight + lined_up(tensors.get("bias"), 0))
    dx = dx + later_grad
    terms = {"input": dx * gate, "residual": dx, "weight": wide(grad) * normed, "bias": wide(grad), "gate": dx * x}
    before = [tensor.clone() for tensor in grads]
    for (key, leaf), got in zip(
        leaves.items(), torch.autograd.grad(outputs, list(leaves.values()), grads), strict=True
    ):
        assert got.dtype == leaf.dtype
        assert_rounded_once(got, summed_to(terms[key], leaf), 32)
    assert all(map(torch.equal, grads, before))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2, 35, 24), (1, 3, 4097)])
def test_rms_norm(on, shape, dtype):
    check(on, "rms_norm", shape, dtype, weight=(shape[-1:], dtype))


@pytest.mark.parametrize(("dtype", "weight"), [(BF16, F32), (F32, BF16), (BF16, None)])
def test_rms_norm_with_a_weight_stored_as_an_offset_or_none(on, dtype, weight):
    check(on, "rms_norm", (2, 3, 100), dtype, **({"offset": 1.0, "weight": ([100], weight)} if weight else {}))


def test_rms_norm_defaults_to_the_epsilon_of_the_compute_type(on):
    assert onepass.rms_norm(on([0.0625, -0.0625], BF16), 2).tolist() == [1, -1]
    for dtype in F32, torch.float64:
        size = torch.finfo(dtype).eps ** 0.5
        np.testing.assert_allclose(wide(onepass.rms_norm(on([size], dtype), 1)), 0.5**0.5, rtol=1e-6)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_rms_norm_of_squares_that_overflow_and_of_nan(on, dtype):
    x = on([[1e30, -1e30], [torch.nan, 1], [2, 2], [0, 0]], dtype).requires_grad_()
    y = onepass.rms_norm(x, 2)
    np.testing.assert_allclose(wide(y), [[1, -1], [np.nan] * 2, [1, 1], [0, 0]], rtol=1e-6)
    np.testing.assert_allclose(wide(torch.autograd.grad(y, x, torch.ones_like(y))[0])[0], 1e-30, rtol=0.01)


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
@pytest.mark.parametrize(
    ("dtype", "stream", "gate"),
    [(BF16, BF16, None), (BF16, F32, None), (F32, BF16, [72]), (BF16, F32, [3, 72]), (BF16, BF16, [3, 11, 72])],
)
def test_added_residuals(on, name, dtype, stream, gate):
    operands = {"residual": ((3, 11, 72), stream), "weight": ([72], stream)} | ({"gate": (gate, dtype)} if gate else {})
    check(on, name, (3, 11, 72), dtype, **operands, **({"bias": ([72], dtype)} if "layer" in name else {}))


@pytest.mark.parametrize("frozen", ["input", "residual", "input residual", "weight gate", "input residual gate"])
def test_frozen_operands_and_a_total_that_is_not_used(on, frozen):
    operands = {"residual": ((2, 5, 40), F32), "weight": ([40], F32), "gate": ([2, 1, 40], F32)}
    check(on, "add_rms_norm", (2, 5, 40), F32, frozen=frozen.split(), later=False, **operands)


@pytest.mark.parametrize("quantize_to", [None, torch.int8])
def test_a_gradient_through_the_total_alone(on, quantize_to):
    x, residual, gate = (on.randn(*shape).requires_grad_() for shape in ((2, 5, 8), (2, 5, 8), (2, 8)))
    total, grad = onepass.add_rms_norm(x, residual, 8, gate=gate, quantize_to=quantize_to)[1], on.randn(2, 5, 8)
    true = wide(grad) * wide(gate)[:, None], wide(grad), (wide(grad) * wide(x)).sum(1)
    for got, expected in zip(torch.autograd.grad(total, (x, residual, gate), grad), true, strict=True):
        assert_rounded_once(got, expected)


@pytest.mark.parametrize(
    ("scale", "shift"),
    [([3, 72], [3, 72]), ([3, 1, 72], [3, 70, 72]), ([3, 70, 72], [1, 1, 72]), ([72], [3, 72]), ([1, 70, 72], [72])],
)
def test_modulation_per_sample_and_per_token(on, scale, shift):
    if scale[0] == 1:  # PyTorch adds up the gradient of what is repeated over the batch, from rounded terms
        return check(on, "ada_layer_norm", (3, 70, 72), F32, 1.0, weight=(scale, F32), bias=(shift, F32))
    check(on, "ada_layer_norm", (3, 70, 72), BF16, 1.0, weight=(scale, BF16), bias=(shift, F32))


def test_enough_programs_to_be_interleaved(on_triton):
    x, scale = on_triton.randn(3, 23, 2048), on_triton.randn(3, 2048)
    x[1, 5] *= 1e30
    normed = oracles.norm(wide(x), 1, 1.0 * wide(x), eps=1e-6)[0]
    assert_rounded_once(onepass.ada_layer_norm(x, scale, scale), (normed + 1) * wide(scale)[:, None] + normed)


def test_one_token_for_each_sample(on):
    check(on, "ada_layer_norm", (5, 1, 40), F32, 1.0, weight=([5, 40], F32), bias=([5, 40], F32))


def test_slices_of_one_modulation_tensor_are_read_in_place(on_kernels):
    x, (shift, scale, gate) = on_kernels.randn(2, 7, 32), on_kernels.randn(2, 96).chunk(3, 1)
    assert kernels(onepass.ada_layer_norm, x, scale[:, None], shift) == ["norm_forward"]
    assert kernels(onepass.add_layer_norm, x, x, 32, gate=gate) == ["norm_forward"]
    assert same_bits(onepass.ada_layer_norm(x, scale, shift), onepass.ada_layer_norm(x, scale.clone(), shift.clone()))


@pytest.mark.parametrize("N", [20000, 40000, 140001])
def test_long_rows_with_everything(on, N):
    operands = {"residual": ((2, 1, N), F32), "weight": ([N], BF16), "bias": ([N], BF16), "gate": ([2, N], BF16)}
    check(on, "add_layer_norm", (2, 1, N), BF16, **operands)


def test_a_row_of_a_million(on_kernels):
    if on_kernels.interpreted:
        pytest.skip("too slow in the interpreter")
    check(on_kernels, "rms_norm", (1, 2, 2**20 + 8), BF16, weight=([2**20 + 8], BF16))
    check(on_kernels, "layer_norm", (1, 1, 3_000_000), F32)
    if on_kernels.backend == "triton":
        split = onepass.explain(onepass.rms_norm, on_kernels.randn(2**20), 2**20).calls[0].kernels[0]
        assert split.config["grid"][0] >= 64


def test_random_calls(on):
    rng = random.Random(4)
    for _ in range(5 if on.interpreted else 12):
        B, T, N = rng.randint(1, 4), int(2 ** rng.uniform(0, 4 if on.interpreted else 8)), rng.randint(8, 1300)
        name, dtype = rng.choice(["add_layer_norm", "add_rms_norm", "ada_layer_norm"]), rng.choice([F32, BF16])
        first, second = ((rng.choice([[N], [B, N], [B, 1, N], [B, T, N]]), rng.choice([dtype, F32])) for _ in range(2))
        if name == "ada_layer_norm":
            check(on, name, (B, T, N), dtype, 1.0, weight=first, bias=second)
        else:
            check(on, name, (B, T, N), dtype, residual=((B, T, N), second[1]), gate=first, weight=([N], dtype))


@pytest.mark.parametrize(
    ("name", "N", "dtype", "codes"),
    [
        ("layer_norm", 1100, BF16, torch.float8_e4m3fn),
        ("add_rms_norm", 24, BF16, torch.int8),
        ("ada_layer_norm", 3, F32, torch.float8_e5m2),
        ("rms_norm", 33000, BF16, torch.int8),
        ("layer_norm", 66000, F32, torch.float8_e4m3fn),
    ],
)
def test_quantized_output(on, name, N, dtype, codes):
    tensors = {"input": on.randn(3, 1, N, dtype=dtype), "weight": on.randn(N, dtype=dtype).requires_grad_()}
    tensors |= {"bias": on.randn(N, dtype=dtype)} if "layer" in name else {}
    tensors |= {"residual": on.randn(3, 1, N, dtype=dtype)} if "add" in name else {}
    tensors["input"][1] *= 1e30 if N < 2000 else 1
    got, total = call(name, tensors, 0.0, quantize_to=codes)
    x = wide(tensors["input"] if total is None else total)
    normed, weight = oracles.norm(x, 1, x, "layer" in name)[0], wide(tensors["weight"]) + ("ada" in name)
    oracles.assert_row_codes(got, normed * weight + lined_up(tensors.get("bias"), 0), codes)
    assert got.dtype == dtype and not got.scale.requires_grad and not got.codes.requires_grad


def test_a_nan_spoils_only_its_own_codes(on):
    x = on.randn(3, 40)
    clean = onepass.layer_norm(x, 40, quantize_to=torch.int8)
    x[1, 5] = torch.nan
    got = onepass.layer_norm(x, 40, quantize_to=torch.int8)
    assert got.scale[1].isnan() and same_bits(got.scale[::2], clean.scale[::2])
    assert same_bits(got.codes[::2], clean.codes[::2])


def test_what_the_backward_keeps(on):
    x, residual, shift = (on.randn(2, 7, 32).requires_grad_() for _ in range(3))
    scale = on.randn(2, 32)

    def kept(result):
        return [
            tensor.data_ptr() for tensor in result.grad_fn.saved_tensors if tensor is not None and tensor.numel() > 64
        ]

    y, total = onepass.add_rms_norm(x, residual, 32, gate=scale)
    assert kept(y) == [total.data_ptr()] and kept(onepass.ada_layer_norm(x, scale, shift)) == [x.data_ptr()]
