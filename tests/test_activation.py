import mpmath
import numpy as np
import oracles
import pytest
import torch
import torch.nn.functional as F
from oracles import FLOATS, wide
from table import kernels

import onepass


def both_ways(x, function=onepass.gelu_tanh):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def exactly(x):
    with mpmath.workdps(60):

        def value(v):
            return v / (1 + mpmath.exp(-2 * mpmath.sqrt(2 / mpmath.pi) * (v + mpmath.mpf("0.044715") * v**3)))

        points = [mpmath.mpf(float(v)) for v in x]
        return np.array([[value(v), mpmath.diff(value, v)] for v in points]).T


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_input_is_within_one_ulp(on, dtype):
    x = torch.arange(-32768, 32768).short().view(dtype)
    x = on(x[x.isfinite()])
    for got, true in zip(both_ways(x), oracles.gelu_tanh(wide(x)), strict=True):
        flushed = (np.abs(true) < 2.0**-126) & (wide(got) == 0)
        assert np.where(flushed, 0, oracles.ulps(got, true)).max() <= 1


@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, -9.5), (torch.float64, -20)])
def test_the_tail_keeps_its_relative_accuracy(on, dtype, least):
    x = on(torch.linspace(least, -1, 40, dtype=dtype))
    for got, true in zip(both_ways(x), exactly(x), strict=True):
        # The exponent's own rounding grows with its size.
        assert (np.abs(wide(got) / true - 1) <= torch.finfo(dtype).eps * (8 + np.abs(wide(x)) ** 3 / 4)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_at_most_twice_the_error_of_pytorch(on, dtype):
    x = on.randn(300, dtype=dtype) * 2
    theirs = both_ways(x, lambda v: F.gelu(v, approximate="tanh"))
    for a, b, true in zip(both_ways(x), theirs, exactly(x), strict=True):
        assert ((wide(a) - true) ** 2).sum() <= 4 * ((wide(b) - true) ** 2).sum()


@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes(on, dtype):
    most = torch.finfo(dtype).max
    y, slope = both_ways(on([-torch.inf, torch.inf, torch.nan, most, -most, 0], dtype))
    np.testing.assert_array_equal(wide(y), [0, np.inf, np.nan, most, 0, 0])
    np.testing.assert_array_equal(wide(slope), [0, 1, np.nan, 1, 0, 0.5])


@pytest.mark.parametrize("shape", [(), (1,), (2049,), (3, 5, 7), (2, 10001)])
def test_shapes_and_the_incoming_gradient(on, shape):
    x, grad = on.randn(*shape).requires_grad_(), on.randn(*shape)
    y, (value, slope) = onepass.gelu_tanh(x), oracles.gelu_tanh(wide(x))
    oracles.assert_rounded_once(y, value, 4)
    oracles.assert_rounded_once(torch.autograd.grad(y, x, grad)[0], slope * wide(grad), 4)


def test_only_the_input_is_saved(on):
    x = on.randn(4).requires_grad_()
    y = onepass.gelu_tanh(x)
    (saved,) = y.grad_fn.saved_tensors
    assert saved is x


def test_channels_last_and_column_slices_are_read_in_place(on_kernels):
    image = on_kernels.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert onepass.gelu_tanh(image).stride() == image.stride()
    for x in image, on_kernels.randn(3, 4, 64).chunk(2, -1)[1], on_kernels.randn(40).expand(3, 40):
        assert kernels(onepass.gelu_tanh, x) == ["activation_forward"]
        assert oracles.same_bits(onepass.gelu_tanh(x), onepass.gelu_tanh(x.contiguous()))
