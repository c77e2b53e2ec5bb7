import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracles
import pytest
import torch
from conftest import Place
from oracles import CODES, same_bits, values_of, wide

import onepass
from onepass import Quantized, quantize, scaled_linear

E4M3, E5M2, INT8 = CODES
PERS = ["tensor", "row", (1, 128), (128, 128)]


def operand(on, *shape, dtype=E4M3, per="row"):
    """Values whose size changes along both dimensions, so that a misplaced scale shows."""
    x = torch.randn(shape) * torch.rand(*shape[:-1], 1).add(0.3) * torch.linspace(0.3, 2, shape[-1])
    x = x / max(shape[-1], 1) ** 0.25
    if dtype.itemsize > 1:
        return on(x, dtype)
    with onepass.backend("reference"):
        q = quantize(x.bfloat16(), dtype, per)
    return Quantized(on(q.codes), on(q.scale), per)


def check(a, w, bias=None, **options):
    linear = values_of(a) @ values_of(w).T + (0 if bias is None else wide(bias))
    return compare(scaled_linear(a, w, bias, **options), linear, a, w, **options)


def compare(got, linear, a, w, *, activation=None, gate=None, residual=None, **options):
    """`got` with the epilogue of `linear`, which is in float64."""
    true = oracles.ACTIVATIONS[activation](linear) * (1 if gate is None else wide(gate))
    true = true + (0 if residual is None else wide(residual))
    # Hopper and Ada keep about 14 bits while they add up 128 FP8 products.
    short = w.codes.is_cuda and isinstance(a, Quantized) and w.codes.dtype != INT8
    size = max(np.abs(linear).max(initial=0), 1) ** (2 if activation in ("geglu", "swiglu") else 1)
    size, slack = size * (1 if gate is None else np.abs(wide(gate)).max()), 2**14 if short else 32
    if not isinstance(got, Quantized):
        oracles.assert_rounded_once(got.float() if got.dtype == torch.float64 else got, true, slack, size)
        return got
    dtype, group = options["quantize_to"], oracles.group_of_each(true.shape, (1, 128))
    scales = oracles.quantize(torch.from_numpy(true), dtype, (1, 128))[1]
    error = slack * 2.0**-23 * size
    assert (got.codes.dtype, got.per, got.shape) == (dtype, (1, 128), true.shape)
    np.testing.assert_allclose(wide(got.scale).ravel(), scales, rtol=1e-5, atol=error / oracles.LARGEST[dtype])
    steps = oracles.code_values(dtype)
    step = np.diff(steps)[np.searchsorted(steps, np.abs(true) / scales[group]).clip(1, len(steps) - 1) - 1]
    assert (np.abs(values_of(got) - true) <= 0.51 * step * scales[group] + 3 * error).all()
    return got


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (17, 129, 130), (4, 6, 0), (130, 70, 1100), (5, 0, 16)])
def test_any_size(on, shape, dtype):
    M, N, K = shape
    a, w, bias = operand(on, M, K, dtype=dtype), operand(on, N, K, dtype=dtype), on.randn(N)
    result = check(a, w, bias, out_dtype=torch.float32)
    assert K or torch.equal(result, bias.expand(M, N))


@pytest.mark.parametrize(("a_per", "w_per"), list(itertools.product(PERS, PERS)), ids=str)
def test_every_pair_of_scales(on, a_per, w_per):
    dtype = INT8 if (PERS.index(a_per) + PERS.index(w_per)) % 2 else E4M3
    check(operand(on, 2, 65, 300, dtype=dtype, per=a_per), operand(on, 136, 300, dtype=dtype, per=w_per))


@pytest.mark.parametrize("out_dtype", oracles.FLOATS)
def test_output_types_and_mixed_fp8(on, out_dtype):
    a, w = operand(on, 20, 64, dtype=E5M2), operand(on, 48, 64)
    assert check(a, w, on.randn(48, dtype=out_dtype), out_dtype=out_dtype).dtype == out_dtype


@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 3, 2, 32)])
def test_leading_dimensions_and_the_default_type(on, shape):
    a = quantize(on.randn(*shape, dtype=torch.float16))
    result = check(a, operand(on, 8, 32))
    assert (result.shape, result.dtype) == ((*shape[:-1], 8), torch.float16)


@pytest.mark.parametrize("quantize_to", [None, E4M3, INT8])
@pytest.mark.parametrize("activation", list(oracles.ACTIVATIONS))
def test_epilogues(on, activation, quantize_to):
    N, halves = 200 if quantize_to == INT8 else 256, 2 if activation in ("geglu", "swiglu") else 1
    a, w = operand(on, 2, 20, 160, dtype=INT8), operand(on, N * halves, 160, dtype=INT8)
    extras = {"gate": on.randn(2, 1, N), "residual": on.randn(2, 20, N, dtype=torch.bfloat16)} if N == 200 else {}
    check(a, w, on.randn(N * halves, dtype=torch.bfloat16), activation=activation, quantize_to=quantize_to, **extras)


@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu", "silu"])
def test_activations_are_within_one_ulp_down_the_tail(on, activation):
    bias = torch.arange(-32768, 32768, 37 if on.interpreted else 1).short().view(torch.bfloat16)
    bias = on(bias[bias.isfinite()])
    a, w = quantize(on(torch.zeros(1, 16, dtype=torch.bfloat16))), quantize(on(torch.zeros(len(bias), 16)))
    got, true = scaled_linear(a, w, bias, activation=activation)[0], oracles.ACTIVATIONS[activation](wide(bias))
    assert np.where((np.abs(true) < 2.0**-126) & (wide(got) == 0), 0, oracles.ulps(got, true)).max() <= 1


@pytest.mark.parametrize("shape", [(24,), (2, 1, 24), (2, 5, 24), (5, 24), (1, 1, 24)])
def test_gates_broadcast_and_extras_may_be_slices(on, shape):
    gate, residual = on.randn(*shape[:-1], 6 * 24).chunk(6, -1)[2], on.randn(2, 5, 31)[..., 3:27]
    check(operand(on, 2, 5, 32), operand(on, 24, 32), on.randn(25)[1:], gate=gate, residual=residual)


def test_one_product_feeds_the_next(on):
    x, up, down = on.randn(20, 128), operand(on, 512, 128), operand(on, 128, 256, per=(128, 128))
    hidden = check(quantize(x), up, activation="swiglu", quantize_to=E4M3)
    assert hidden.dtype == torch.float32
    check(hidden, down, residual=x)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(("source", "M", "per"), [(torch.bfloat16, 3, "row"), (torch.float16, 70, (128, 128))])
def test_weight_only(on, dtype, source, M, per):
    a, w = operand(on, M, 300, dtype=source), operand(on, 140, 300, dtype=dtype, per=per)
    assert check(a, w, on.randn(140), activation="swiglu").dtype == source


@pytest.mark.parametrize("K", [4096, 140000])
@pytest.mark.parametrize("code", [127, -128])
def test_int8_sums_are_exact(on, K, code):
    if on.interpreted and (K, code) == (140000, 127):
        pytest.skip("one long sum is enough in the interpreter")
    a, w = (Quantized(on(torch.full((rows, K), code, dtype=INT8)), on(1.0), "tensor") for rows in (5, 3))
    assert scaled_linear(a, w, out_dtype=torch.float32).unique().tolist() == [np.float32(K * code * code)]
    if K * 128 * 128 < 2**31:
        assert scaled_linear(a, w, out_dtype=torch.int32).unique().tolist() == [K * code * code]
    else:
        with pytest.raises(ValueError, match="K <= 131071"):
            scaled_linear(a, w, out_dtype=torch.int32)


def test_raw_sums_ignore_the_scales(on):
    a, w = operand(on, 33, 2100, dtype=INT8), operand(on, 40, 2100, dtype=INT8)
    got = scaled_linear(a, w, out_dtype=torch.int32)
    assert got.dtype == torch.int32 and torch.equal(got.cpu().long(), a.codes.cpu().long() @ w.codes.cpu().long().T)


@pytest.mark.gpu  # only tensor cores accumulate in too few bits; the interpreter's dot is float64
@pytest.mark.parametrize("M", [4, 2048])
def test_positive_fp8_operands_do_not_drift(on_triton, M):
    a, w = (quantize(on_triton(torch.rand(M, 8192) + 0.5)) for _ in range(2))
    true = values_of(a) @ values_of(w).T
    assert np.abs(wide(scaled_linear(a, w)) / true - 1).max() < 1e-3
    assert np.abs(wide(scaled_linear(a, w, accumulate="fast")) / true - 1).max() < 0.25


@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_any_layout_gives_the_bits_of_its_clone(on_kernels, dtype):
    a, w = operand(on_kernels, 40, 272, dtype=dtype), operand(on_kernels, 56, 272, dtype=dtype)

    def layouts(q):
        rows, K = q.shape
        new = q.codes.new_empty
        for view in new(rows, K + 48)[:, 16:-32], new(rows, K + 7)[:, 3:-4], new(K, rows).T, new(rows * K + 1)[1:]:
            yield Quantized(view.view(rows, K).copy_(q.codes), q.scale, q.per)

    expected = scaled_linear(a, w, out_dtype=torch.float32)
    for x, y in zip(layouts(a), layouts(w), strict=True):
        assert same_bits(scaled_linear(x, y, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_nan_padding_stays_in_its_row(on, dtype):
    x, w = on.randn(4, 128), operand(on, 32, 128, dtype=dtype)
    clean = scaled_linear(quantize(x, dtype), w)
    x[3] = torch.nan
    got = scaled_linear(quantize(x, dtype), w)
    assert got[3].isnan().all() and same_bits(got[:3], clean[:3])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("weight_only", [False, True])
def test_all_256_codes_multiply_as_their_values(on, dtype, weight_only):
    codes = torch.zeros(256, 16, dtype=torch.uint8)
    codes[:, 0] = torch.arange(256)
    ones = on(torch.ones(1, 16, dtype=torch.bfloat16))
    a = ones if weight_only else quantize(ones, dtype, "tensor", 1.0)
    got = scaled_linear(a, Quantized(on(codes.view(dtype)), on(1.0), "tensor"), out_dtype=torch.float32)
    np.testing.assert_array_equal(wide(got[0]), wide(codes[:, 0].view(dtype).float()))


@pytest.mark.filterwarnings("ignore:.*copies w")
def test_random_problems(on):
    rng = random.Random(2)
    for _ in range(4 if on.interpreted else 12):
        M, N, K = (int(2 ** rng.uniform(0, 8 if on.interpreted else 11.5)) for _ in range(3))
        dtype, activation = rng.choice(CODES), rng.choice(list(oracles.ACTIVATIONS))
        rows = N * (2 if activation in ("geglu", "swiglu") else 1)
        a = operand(on, M, K, dtype=dtype, per=rng.choice(PERS))
        w = operand(on, rows, K, dtype=dtype, per=rng.choice(PERS))
        extras = {"residual": on.randn(M, N)} if rng.random() < 0.5 else {}
        check(a, w, on.randn(rows), activation=activation, quantize_to=rng.choice([None, dtype]), **extras)


def test_many_blocks_on_the_cpu():
    on = Place("numba", "cpu")
    a, w = operand(on, 1030, 1100, per=(1, 128)), operand(on, 2200, 1100, per=(128, 128))
    check(a, w, on.randn(2200), activation="geglu", residual=on.randn(1030, 1100), quantize_to=INT8)


def test_a_large_weight_that_must_be_copied_warns(on_triton, monkeypatch):
    monkeypatch.setattr("onepass.gemm.gpu.launcher._LARGE_WEIGHT", 100)
    with pytest.warns(onepass.FallbackWarning, match="copies w on every call"):
        check(operand(on_triton, 2, 30), operand(on_triton, 8, 30))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (4608, 3072, 768), (256, 4096, 4096), (512, 512, 512)])
def test_per_tensor_fp8_has_the_bits_of_cublaslt(shape):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("the order of summation is only known to match on Hopper")
    M, N, K = shape
    a, w = (quantize(torch.randn(rows, K, device="cuda").bfloat16(), per="tensor") for rows in (M, N))
    theirs = torch._scaled_mm(a.codes, w.codes.T, a.scale, w.scale, out_dtype=torch.bfloat16)
    assert same_bits(scaled_linear(a, w), theirs)


@pytest.mark.gpu
def test_a_thread_whose_first_gpu_work_is_a_product():
    a = quantize(torch.randn(64, 128, device="cuda"))
    expected = scaled_linear(a, a)
    scaled_linear(a, a)  # leaves a block in the allocator's cache, so that the thread makes no call of its own to CUDA
    with ThreadPoolExecutor(1) as pool:
        assert same_bits(pool.submit(scaled_linear, a, a).result(), expected)
