import ctypes
import inspect
import random

import numpy as np
import oracles
import pytest
import torch
import torch.nn.functional as F
from oracles import FLOATS, assert_rounded_once, same_bits, wide

import onepass

RAMP = [-1.3416, -0.4472, 0.4472, 1.3416]


def both_ways(function, x, weight, bias, grad, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y = function(leaves[0], weight.shape, *leaves[1:], **options)
    return y.detach(), *torch.autograd.grad(y, leaves, grad)


def sample(on, M, N, dtype, parameter_dtype=None):
    weight, bias = on.randn(2, N, dtype=parameter_dtype or dtype)
    return on.randn(M, N, dtype=dtype), weight, bias, on.randn(M, N, dtype=dtype)


def check(x, weight, bias, grad, slack=16):
    got, true = both_ways(onepass.layer_norm, x, weight, bias, grad), oracles.layer_norm(x, weight, bias, grad)
    # The input gradient is a difference of terms of this size, which cancel almost wholly in very short rows.
    terms = np.abs(wide(grad) * wide(weight)).max() / np.sqrt((wide(x) / 1e150).var(-1).min() * 1e300 + 1e-5)
    for result, expected, size in zip(got, true, (None, terms, None, None), strict=True):
        assert_rounded_once(result, expected, slack, size)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 2), (70, 3), (37, 64), (9, 768), (5, 1000), (3, 4097), (2, 9000), (2, 70001)])
def test_against_extended_precision(on, shape, dtype):
    if on.interpreted and shape[1] > 9000 and dtype != torch.bfloat16:
        pytest.skip("one dtype is enough for the longest rows in the interpreter")
    check(*sample(on, *shape, dtype))


def test_random_shapes(on):
    rng = random.Random(1)
    for _ in range(6 if on.interpreted else 16):
        M, N, dtype = (
            int(2 ** rng.uniform(0, 5 if on.interpreted else 11)),
            int(2 ** rng.uniform(1, 12)),
            rng.choice(FLOATS),
        )
        x, *rest = sample(on, M, N, dtype)
        check(x * 2 ** rng.uniform(-6, 6) + rng.uniform(-3, 3), *rest, slack=32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_at_most_twice_the_error_of_pytorch(on, dtype):
    operands = sample(on, 48, 1024, dtype)
    ours, theirs = both_ways(onepass.layer_norm, *operands), both_ways(F.layer_norm, *operands)
    for a, b, true in zip(ours, theirs, oracles.layer_norm(*operands), strict=True):
        assert np.linalg.norm(wide(a) - true) <= 2 * np.linalg.norm(wide(b) - true)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_parameters_beside_16_bit_input(on, dtype):
    check(*sample(on, 5, 96, dtype, torch.float32))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([[1, 2, 3, 4]], torch.float32, [RAMP]),
        ([[1, 2, 3], [4, 5, 6]], torch.float32, [[-1.2247, 0, 1.2247]] * 2),
        ([10000, 10001, 10002, 10003], torch.float32, RAMP),
        ([60000, -60000], torch.float16, [1, -1]),
        ([1e30, -1e30], torch.float32, [1, -1]),
        ([3e38, -3e38], torch.bfloat16, [1, -1]),
        ([1e308, -1e308], torch.float64, [1, -1]),
    ],
)
def test_known_rows(on, values, dtype, expected):
    x = on(values, dtype)
    np.testing.assert_allclose(wide(onepass.layer_norm(x, x.shape[-1])), expected, atol=1e-4)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e4), (torch.bfloat16, 100), (torch.float64, 1e3)])
def test_a_large_mean_costs_nothing(on, dtype, mean):
    x, *rest = sample(on, 3, 4096, dtype)
    check(x + mean, *rest)


def test_an_outlier_in_the_first_column(on):
    x = on.randn(2, 4096)
    x[:, 0] = 3000
    true = oracles.layer_norm(x, torch.ones(4096), torch.zeros(4096), x)[0]
    assert_rounded_once(onepass.layer_norm(x, 4096)[:, 1:], true[:, 1:])


@pytest.mark.parametrize("N", [100, 40000])
def test_rows_whose_squares_overflow_beside_rows_that_do_not(on, N):
    x, weight, bias, grad = sample(on, 3, N, torch.float32)
    x[1] *= 1e30
    got, true = both_ways(onepass.layer_norm, x, weight, bias, grad), oracles.layer_norm(x, weight, bias, grad)
    for row in range(3):
        assert_rounded_once(got[0][row], true[0][row])
        assert_rounded_once(got[1][row], true[1][row])
    assert_rounded_once(got[2], true[2])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [0.1, 12345.678])
def test_a_constant_row_gives_exactly_the_bias(on, value, dtype):
    _, weight, bias, _ = sample(on, 1, 1000, dtype)
    assert torch.equal(onepass.layer_norm(on([value] * 1000, dtype), 1000, weight, bias), bias)


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_column(on, dtype):
    x, weight, bias, grad = sample(on, 9, 1, dtype)
    y, dx, d_weight, d_bias = both_ways(onepass.layer_norm, x, weight, bias, grad)
    assert torch.equal(y, bias.expand(9, 1)) and not dx.any() and not d_weight.any()
    assert_rounded_once(d_bias, wide(grad).sum(0), size=3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_row_only(on, bad):
    x = on.randn(6, 40)
    clean = onepass.layer_norm(x, 40)
    x[2, 7] = bad
    y = onepass.layer_norm(x, 40)
    assert y[2].isnan().all() and same_bits(y[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])


def test_a_row_does_not_depend_on_its_batch(on_kernels):
    x = on_kernels.randn(40, 200)
    assert same_bits(onepass.layer_norm(x[33:34], 200), onepass.layer_norm(x, 200)[33:34])


@pytest.mark.parametrize("given", ["", "w", "b", "wb"])
@pytest.mark.parametrize("trained", ["x", "wb", "xb"])
def test_absent_and_frozen_parameters_over_two_dimensions(on, given, trained):
    x, weight, bias = on.randn(3, 4, 5, dtype=torch.float64), *on.randn(2, 4, 5, dtype=torch.float64)
    tensors = {"x": x, "w": weight if "w" in given else None, "b": bias if "b" in given else None}
    leaves = [tensors[name].requires_grad_() for name in trained if tensors[name] is not None]
    ours, theirs = (f(tensors["x"], (4, 5), tensors["w"], tensors["b"]) for f in (onepass.layer_norm, F.layer_norm))
    torch.testing.assert_close(ours, theirs)
    if leaves:
        torch.testing.assert_close(torch.autograd.grad(ours, leaves, x), torch.autograd.grad(theirs, leaves, x))


def test_a_gradient_with_stride_zero(on):
    x, weight, bias, _ = sample(on, 6, 32, torch.float32)
    check(x, weight, bias, on([1.0]).expand(6, 32))


def test_weight_gradient_over_many_rows(on_kernels):
    if on_kernels.interpreted:
        pytest.skip("too slow in the interpreter")
    operands = sample(on_kernels, 262144, 16, torch.bfloat16)
    for got, true in zip(both_ways(onepass.layer_norm, *operands)[2:], oracles.layer_norm(*operands)[2:], strict=True):
        assert oracles.ulps(got, true.astype(float)).max() <= 1


def test_the_backward_keeps_the_input_and_two_numbers_a_row(on):
    x = on.randn(7, 32, dtype=torch.bfloat16).requires_grad_()
    y = onepass.layer_norm(x, 32)
    saved = [tensor for tensor in y.grad_fn.saved_tensors if tensor is not None]
    assert saved[0] is x and [(t.shape, t.dtype) for t in saved[1:]] == [((7, 2), torch.float32)]


def test_no_columns(on):
    x, weight = on.randn(3, 0).requires_grad_(), on.randn(0).requires_grad_()
    y = onepass.layer_norm(x, 0, weight)
    assert [tensor.shape for tensor in (y, *torch.autograd.grad(y, (x, weight), y))] == [(3, 0), (3, 0), (0,)]


@pytest.mark.gpu
def test_autocast_gives_float32_as_pytorch_does(on_triton):
    operands = *sample(on_triton, 9, 256, torch.bfloat16, torch.float32)[:3], on_triton.randn(9, 256)
    with torch.autocast("cuda", torch.bfloat16):
        assert [t.dtype for t in both_ways(onepass.layer_norm, *operands)] == [
            t.dtype for t in both_ways(F.layer_norm, *operands)
        ]
        check(*operands)


def test_solve_has_seven_parameters():
    assert list(inspect.signature(onepass.norm.solve).parameters) == "input gamma beta output M N eps".split()


@pytest.mark.parametrize("M", [1, 2, 33, 1000, 4096])
def test_solve_from_1_to_4096(on, M):
    for N in [1, 2, 3, 31, 64, 255, 1000, 2049, 4096]:
        if on.interpreted and (M > 33 or M * N > 10000):
            continue
        x, gamma, beta, output = on.randn(M * N), on.randn(N), on.randn(N), on([torch.nan]).repeat(M * N)
        onepass.norm.solve(x, gamma, beta, output, M, N, 1e-5)
        true = F.layer_norm(x.double().view(M, N), (N,), gamma.double(), beta.double())
        assert_rounded_once(output, wide(true).ravel())
    if on.interpreted and M > 33:
        pytest.skip("too slow in the interpreter")


@pytest.mark.parametrize("wrap", [int, ctypes.c_void_p])
def test_solve_on_raw_addresses_and_in_place(on, wrap):
    x, gamma, beta, output = on([1.0, 2, 3, 4]), on([1.0] * 4), on([0.0] * 4), on([0.0] * 4)
    addresses = [wrap(tensor.data_ptr()) for tensor in (x, gamma, beta, output)]
    if on.device == "cpu" and torch.cuda.is_available():
        addresses[1] = gamma  # says which device the addresses are on
    onepass.norm.solve(*addresses, 1, 4, 1e-5)
    onepass.norm.solve(*addresses[:3], addresses[0], 1, 4, 1e-5)
    np.testing.assert_allclose([wide(output), wide(x)], [RAMP, RAMP], atol=1e-4)


@pytest.mark.gpu
def test_solve_refuses_a_host_address_on_a_gpu():
    x = torch.zeros(4)
    with pytest.raises(ValueError, match="input must be an address in GPU memory"):
        onepass.norm.solve(x.data_ptr(), x.cuda(), x.cuda(), x.cuda(), 1, 4, 1e-5)
