import mpmath
import numpy as np
import oracles
import pytest
import torch
import torch.nn.functional as F
from oracles import FLOATS, wide
from table import kernels

import onepass


def silu(x):
    return onepass.swiglu(x, torch.ones_like(x))


FUNCTIONS = {"gelu_tanh": onepass.gelu_tanh, "gelu": onepass.gelu, "silu": silu}
PYTORCH = {"gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "gelu": F.gelu, "silu": F.silu}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def both_ways(x, function):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def exactly(x, name):
    def value(v):
        if name == "gelu":
            return v * mpmath.ncdf(v)
        z = v if name == "silu" else 2 * mpmath.sqrt(2 / mpmath.pi) * (v + mpmath.mpf("0.044715") * v**3)
        return v / (1 + mpmath.exp(-z))

    with mpmath.workdps(60):
        return np.array([[value(v), mpmath.diff(value, v)] for v in map(mpmath.mpf, x.tolist())]).T


@each_function
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_input_is_within_one_ulp(on, name, dtype):
    x = on(torch.arange(-32768, 32768).short().view(dtype))
    finite, inputs = wide(x.isfinite()) == 1, wide(x)
    results = both_ways(x, FUNCTIONS[name])
    for got, true, at_infinity in zip(results, getattr(oracles, name)(inputs), (np.inf, 1), strict=True):
        flushed = (np.abs(true) < 2.0**-126) & (wide(got) == 0)
        assert np.where(flushed, 0, oracles.ulps(got, true))[finite].max() <= 1
        rest = np.select([inputs > 0, inputs < 0], [at_infinity, 0], np.nan)
        np.testing.assert_array_equal(wide(got)[~finite], rest[~finite])


@each_function
@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, -9.5), (torch.float64, -20)])
def test_the_tail_keeps_its_relative_accuracy(on, name, dtype, least):
    x = on(torch.linspace(least, -1.5 if name == "silu" else -1, 40, dtype=dtype))  # left of the slope's zero
    for got, true in zip(both_ways(x, FUNCTIONS[name]), exactly(x, name), strict=True):
        # The exponent's own rounding grows with its size.
        assert (np.abs(wide(got) / true - 1) <= torch.finfo(dtype).eps * (8 + np.abs(wide(x)) ** 3 / 4)).all()


@each_function
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_at_most_twice_the_error_of_pytorch(on, name, dtype):
    x = on.randn(300, dtype=dtype) * 2
    for a, b, true in zip(both_ways(x, FUNCTIONS[name]), both_ways(x, PYTORCH[name]), exactly(x, name), strict=True):
        assert ((wide(a) - true) ** 2).sum() <= 4 * ((wide(b) - true) ** 2).sum()


@each_function
@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes(on, name, dtype):
    most = torch.finfo(dtype).max
    y, slope = both_ways(on([-torch.inf, torch.inf, torch.nan, most, -most, 0], dtype), FUNCTIONS[name])
    np.testing.assert_array_equal(wide(y), [0, np.inf, np.nan, most, 0, 0])
    np.testing.assert_allclose(wide(slope), [0, 1, np.nan, 1, 0, 0.5], rtol=torch.finfo(dtype).eps * (name == "gelu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("function", "name"), [(onepass.geglu, "gelu_tanh"), (onepass.swiglu, "silu")])
@pytest.mark.parametrize("trained", ["gate", "up", "gate up"])
def test_gated_halves_are_read_in_place_and_rounded_once(on, function, name, dtype, trained):
    halves = dict(zip(("gate", "up"), (on.randn(3, 5, 2 * 1100, dtype=dtype) * 2).chunk(2, -1), strict=True))
    leaves, grad = [halves[which].requires_grad_() for which in trained.split()], on.randn(3, 5, 1100, dtype=dtype)
    y, (value, slope) = function(**halves), getattr(oracles, name)(wide(halves["gate"]))
    true = {"gate": wide(grad) * slope * wide(halves["up"]), "up": wide(grad) * value}
    oracles.assert_rounded_once(y, value * wide(halves["up"]), 4)
    for got, which in zip(torch.autograd.grad(y, leaves, grad), trained.split(), strict=True):
        oracles.assert_rounded_once(got, true[which], 4)
    assert "copy" not in kernels(lambda: torch.autograd.grad(function(**halves), leaves, grad))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "codes"),
    [
        ("gelu", (5,), torch.float32, torch.int8),
        ("gelu_tanh", (2, 9, 1100), torch.bfloat16, torch.float8_e4m3fn),
        ("swiglu", (70, 2 * 24), torch.bfloat16, torch.int8),
        ("geglu", (2, 2 * 40000), torch.float32, torch.float8_e5m2),
    ],
)
def test_quantized_output(on, name, shape, dtype, codes):
    x = on.randn(*shape, dtype=dtype).requires_grad_()
    got = getattr(onepass, name)(*x.chunk(2 if "glu" in name else 1, -1), quantize_to=codes)
    oracles.assert_row_codes(got, oracles.ACTIVATIONS[name](wide(x)), codes)
    assert got.dtype == dtype and not got.scale.requires_grad and not got.codes.requires_grad


def test_quantized_rows_of_zeros_and_of_nan(on):
    x = on([[0.0, 0.0], [torch.nan, 1.0], [-torch.inf, 20.0]])
    got = onepass.gelu(x, quantize_to=torch.int8)
    np.testing.assert_allclose(oracles.values_of(got), [[0, 0], [np.nan, np.nan], [0, 20]], rtol=1e-6)
    assert onepass.gelu(x[:, :0], quantize_to=torch.int8).scale.tolist() == [[2.0**-126]] * 3


@pytest.mark.parametrize("shape", [(), (1,), (2049,), (3, 5, 7), (2, 10001)])
def test_shapes_and_the_incoming_gradient(on, shape):
    x, grad = on.randn(*shape).requires_grad_(), on.randn(*shape)
    y, (value, slope) = onepass.gelu_tanh(x), oracles.gelu_tanh(wide(x))
    oracles.assert_rounded_once(y, value, 4)
    oracles.assert_rounded_once(torch.autograd.grad(y, x, grad)[0], slope * wide(grad), 4)


def test_only_the_input_is_saved(on):
    x = on.randn(4).requires_grad_()
    y = onepass.gelu_tanh(x)
    (saved,) = (tensor for tensor in y.grad_fn.saved_tensors if tensor is not None)
    assert saved is x


def test_channels_last_and_column_slices_are_read_in_place(on_kernels):
    image = on_kernels.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert onepass.gelu_tanh(image).stride() == image.stride()
    for x in image, on_kernels.randn(3, 4, 64).chunk(2, -1)[1], on_kernels.randn(40).expand(3, 40), image[:, :2]:
        assert kernels(onepass.gelu_tanh, x) == ["activation_forward"]
        assert oracles.same_bits(onepass.gelu_tanh(x), onepass.gelu_tanh(x.contiguous()))


def test_gelu_codes_keep_the_tail(on):
    """Each row is its own scale, so this reads the value itself."""
    x = on(torch.linspace(-12.5, 6, 400))[:, None]
    got = onepass.gelu(x, quantize_to=torch.int8)
    np.testing.assert_allclose(oracles.values_of(got), oracles.gelu(wide(x))[0], rtol=1e-3)
