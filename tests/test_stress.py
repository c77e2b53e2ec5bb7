"""Seeded random calls against float64, and endurance on a GPU. `--rounds N` makes the first kind longer."""

import random

import numpy as np
import oracles
import pytest
import test_gemm
import test_norm_kin
import test_point_search
import test_points
import torch
from oracles import CODES, FLOATS, wide

import onepass


@pytest.fixture
def rng(round):
    torch.manual_seed(round)
    return random.Random(round)


def size(rng, most):
    """Often just around a power of two."""
    near = 2 ** rng.randint(0, most.bit_length() - 1) + rng.randint(-1, 1)
    return max(1, min(most, near if rng.random() < 0.5 else int(most ** rng.random())))


def laid_out(rng, on, values):
    """The same values at an odd address, as a slice of columns, with gaps, or transposed."""
    values, how = on(values), rng.randrange(5)
    *leading, N = values.shape
    room = [
        lambda: values.new_empty(values.shape),
        lambda: values.new_empty(values.numel() + 3)[3:].view(values.shape),
        lambda: values.new_empty(*leading, N + 8)[..., rng.choice([0, 1, 8]) :][..., :N],
        lambda: values.new_empty(*leading, N, 2)[..., 1],
        lambda: values.new_empty(N, *leading).movedim(0, -1),
    ]
    return room[how]().copy_(values)


def rows(rng, on, dtype):
    """Each row has a scale of its own, from anywhere in the type's range."""
    M, N = size(rng, 4 if on.interpreted else 200), size(rng, 300 if on.interpreted else 20000)
    span = 10 if dtype == torch.float16 else rng.choice([2, 100])
    return (torch.randn(M, N, dtype=torch.float64) * 2.0 ** torch.randint(-span, span, (M, 1))).to(dtype)


def test_norms(on, rng):
    dtype, centre = rng.choice(FLOATS), rng.random() < 0.5
    x = laid_out(rng, on, rows(rng, on, dtype)).requires_grad_()
    weight, grad = on.randn(x.shape[1], dtype=dtype).requires_grad_(), laid_out(rng, on, torch.randn(x.shape).to(dtype))
    got = (onepass.layer_norm if centre else onepass.rms_norm)(x, x.shape[1], weight, eps=1e-5)
    normed, d_x = oracles.norm(wide(x), wide(weight), wide(grad), centre)
    spread = np.sqrt((wide(x).var(1) if centre else (wide(x) ** 2).mean(1)) + 1e-5)[:, None]
    ours, terms = torch.autograd.grad(got, (x, weight), grad), np.abs(wide(grad) * wide(weight)).max(1, keepdims=True)
    oracles.assert_rounded_once(got, normed * wide(weight))
    oracles.assert_rounded_once(ours[0], d_x, size=terms / spread + 2.0**-126)
    oracles.assert_rounded_once(ours[1], (wide(grad) * normed).sum(0), size=np.abs(wide(grad) * normed).sum(0).max())


def test_norms_with_residuals_gates_and_modulation(on, rng):
    dtype, name = rng.choice(FLOATS[:3]), rng.choice(["add_layer_norm", "add_rms_norm", "ada_layer_norm"])
    shape = B, T, N = (
        size(rng, 3),
        size(rng, 2 if on.interpreted else 70),
        8 + size(rng, 90 if on.interpreted else 12000),
    )
    shared = rng.choice([(B, N), (B, 1, N), shape]), dtype
    if name == "ada_layer_norm":
        test_norm_kin.check(on, name, shape, dtype, 1.0, weight=shared, bias=shared)
    else:
        residual = shape, rng.choice([dtype, torch.float32])
        test_norm_kin.check(on, name, shape, dtype, residual=residual, weight=([N], dtype), gate=shared)


def test_gated_activations_as_codes(on, rng):
    name, codes, values = rng.choice(["geglu", "swiglu"]), rng.choice(CODES), rows(rng, on, rng.choice(FLOATS[:3]))
    gate, up = (laid_out(rng, on, each) for each in (torch.randn(values.shape).to(values.dtype), values))
    true = oracles.ACTIVATIONS[name](np.concatenate([wide(gate), wide(up)], -1))
    oracles.assert_row_codes(getattr(onepass, name)(gate, up, quantize_to=codes), true, codes)


def test_activations(on, rng):
    name, dtype = rng.choice(["gelu", "gelu_tanh"]), rng.choice(FLOATS)
    x = laid_out(rng, on, rows(rng, on, dtype)).requires_grad_()
    got, (value, slope) = getattr(onepass, name)(x), getattr(oracles, name)(wide(x))
    oracles.assert_rounded_once(got, value, size=np.abs(wide(x)) + 2.0**-100)
    oracles.assert_rounded_once(torch.autograd.grad(got.sum(), x)[0], slope, size=1)


def test_codes(on, rng):
    values, dtype = rows(rng, on, rng.choice(FLOATS[:2])), rng.choice(CODES)
    per = rng.choice(["tensor", "row", (1, 128), (128, 128)])
    got, (codes, scale) = onepass.quantize(laid_out(rng, on, values), dtype, per), oracles.quantize(values, dtype, per)
    np.testing.assert_array_equal(got.scale.cpu().flatten(), scale)
    np.testing.assert_array_equal(oracles.bits(got.codes), codes.ravel())
    got.codes = laid_out(rng, on, got.codes)
    oracles.assert_rounded_once(onepass.dequantize(got, torch.float64), oracles.values_of(got), 0)


def test_products(on, rng):
    (M, N, K), dtype = (size(rng, 70 if on.interpreted else 700) for _ in range(3)), rng.choice(CODES[::2])
    a, w = (
        onepass.quantize(on.randn(count, K), dtype, per)
        for count, per in ((M, rng.choice(["row", (1, 128)])), (N, "row"))
    )
    a.codes, residual = laid_out(rng, on, a.codes), laid_out(rng, on, torch.randn(M, N))
    options = rng.choice([{}, {"activation": "gelu", "quantize_to": dtype}, {"residual": residual}])
    test_gemm.check(a, w, on.randn(N), **options)


def test_16_bit_inputs_by_8_bit_weights_again_and_again(on, rng):
    """From the third call of a kind, the launch is written out for it."""
    M, N, K = (size(rng, 20 if on.interpreted else most) for most in (5000, 2000, 500))
    dtype, codes, per = rng.choice(FLOATS[1:3]), rng.choice(CODES), rng.choice(["tensor", "row", "row", (1, 128)])
    N, K, activation = N + -N % rng.choice([1, 8]), K + -K % rng.choice([1, 16]), rng.choice([None, "silu"])
    for _ in range(4 if on.device == "cuda" else 1):
        a, w = test_gemm.operand(on, M, K, dtype=dtype), test_gemm.operand(on, N, K, dtype=codes, per=per)
        test_gemm.check(a, w, on.randn(N), activation=activation)


def test_lists(on, rng):
    B, P, Q, k, C = (size(rng, 3 if on.interpreted else most) for most in (4, 3000, 200, 40, 300))
    features, indices = torch.randn(B, P, C).to(rng.choice(FLOATS)), torch.randint(-1, P, (B, Q, k))
    given, there = (laid_out(rng, on, features), laid_out(rng, on, indices)), (indices >= 0).numpy()[..., None]
    true = np.where(there, wide(features)[np.arange(B)[:, None, None], indices], 0)
    np.testing.assert_array_equal(wide(onepass.gather_neighbors(*given)), true)
    oracles.assert_rounded_once(onepass.pool_neighbors(*given, "mean"), true.sum(2) / there.sum(2).clip(1), size=4)


def test_clouds(on, rng):
    dtype, radius, most = rng.choice(FLOATS[::3]), rng.choice([0, 0.1, 0.3]), (40, 2) if on.interpreted else (3000, 40)
    points, queries = ([test_point_search.awkward(rng, size(rng, n), 3, dtype) for _ in range(2)] for n in most)
    form, k = rng.choice(["padded", "packed"]), size(rng, 4 if on.interpreted else 64)
    test_point_search.check(on, points, queries, radius, k, form, index=rng.random() < 0.7)
    features = laid_out(rng, on, torch.randn(1, len(points[0]), size(rng, 130)))
    test_points.check(laid_out(rng, on, points[0][None]), on(queries[0][None]), features, radius)


def _trained(function, x):
    return torch.autograd.grad(function(x.requires_grad_()), x, x)


def _points(x):
    cloud = x[None, :, :3].float()
    return onepass.ball_pool(cloud, cloud, x[None], 0.3), onepass.knn(cloud, None, 8)


FAMILIES = {
    "norm": lambda x, w: _trained(lambda x: onepass.layer_norm(x, x.shape[1]), x),
    "activation": lambda x, w: _trained(onepass.gelu_tanh, x),
    "8-bit": lambda x, w: onepass.scaled_linear(onepass.quantize(x), w),
    "points": lambda x, w: _points(x),
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_thousand_changing_shapes(family, monkeypatch):
    import triton

    compiled, rng, marks = [], random.Random(0), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **facts: compiled.append(facts["repr"]))
    pool = torch.randn(6000, 512, device="cuda", dtype=torch.bfloat16)
    weights = {N: onepass.quantize(pool[:512, :N]) for N in (256, 512)}
    for _ in range(2):
        for _ in range(5000):
            N = rng.choice([256, 512])
            FAMILIES[family](pool[: size(rng, 6000), :N].clone(), weights[N])
        FAMILIES[family](pool[:64, :256].clone(), weights[256])  # autograd's thread may still hold the last call
        marks.append((len(compiled), torch.cuda.memory_allocated()))
    assert marks[1][0] - marks[0][0] <= 2, compiled[marks[0][0] :]
    assert marks[1][1] <= marks[0][1]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_works_after_running_out_of_memory(family):
    x = torch.randn(40000, 512, device="cuda", dtype=torch.bfloat16)
    w = onepass.quantize(x[:512])
    expected = FAMILIES[family](x.clone(), w)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            [FAMILIES[family](x.detach(), w) for _ in range(50)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(FAMILIES[family](x.clone(), w), expected, rtol=0, atol=0)


@pytest.mark.huge
def test_lists_past_two_to_the_31():
    Q, features = 2**23 + 5, torch.randn(1, 1000, 8, device="cuda", dtype=torch.bfloat16)
    indices = torch.randint(1000, (1, Q, 32), device="cuda")
    got = onepass.gather_neighbors(features, indices)
    assert got.numel() > 2**31 and torch.equal(got[0, -9:], features[0, indices[0, -9:]])
    assert torch.equal(onepass.pool_neighbors(got.view(-1, 8), indices.new_full((1, 1), Q * 32 - 1))[0], got[0, -1, -1])
