import copy
import io
import pickle

import numpy as np
import oracles
import pytest
import torch
from oracles import CODES, FLOATS, bits, same_bits, wide
from table import kernels
from torch.utils import _pytree

import onepass
from onepass.quant import plan

PERS = ["tensor", "row", (1, 128), (128, 128)]


def check(x, dtype, per, scale=None):
    q = onepass.quantize(x, dtype, per, scale)
    codes, scales = oracles.quantize(x, dtype, per, None if scale is None else wide(q.scale))
    assert (q.codes.dtype, q.shape, q.dtype, q.per) == (dtype, x.shape, x.dtype, per)
    np.testing.assert_array_equal(wide(q.scale).ravel(), scales)
    np.testing.assert_array_equal(bits(q.codes), codes.ravel())
    return q


@pytest.fixture(params=[False, True], ids=["bits", "cast"])
def either_conversion(request, on, monkeypatch):
    """Both the integer arithmetic of most chips and the conversion instructions of recent ones."""
    if on.backend != "triton":
        if request.param:
            pytest.skip("only Triton has two ways")
        yield on
        return
    if request.param and on.device == "cuda" and not plan.native_encode(onepass.runtime.device.facts(0)):
        pytest.skip("this GPU has no such instructions")
    from onepass.quant import gpu

    for name in "native_encode", "native_decode":
        monkeypatch.setattr(plan, name, lambda device: request.param)
    caches = gpu._kernel, gpu._with_known_scales, gpu._measuring
    [cache.cache_clear() for cache in caches]
    yield on
    [cache.cache_clear() for cache in caches]


@pytest.mark.parametrize("per", PERS, ids=str)
@pytest.mark.parametrize("dtype", CODES)
def test_computed_and_given_scales(on, dtype, per):
    for shape, source in zip([(130, 200), (2, 3, 384), (77,), (5, 1)], FLOATS, strict=True):
        x = on.randn(*shape, dtype=source) * on.randn(*shape[:-1], 1, dtype=source).exp()
        q = check(x, dtype, per)
        check(x, dtype, per, q.scale * 0.37)
        for out in None, torch.float64:
            oracles.assert_rounded_once(
                onepass.dequantize(q, out), oracles.values_of(q), 1, np.abs(oracles.values_of(q))
            )


@pytest.mark.parametrize("N, dtype", [(2056, torch.int8), (12288, torch.float8_e4m3fn)])
def test_long_rows_that_are_no_power_of_two(on_triton, N, dtype):
    x = on_triton.randn(3, N + 8, dtype=torch.bfloat16)[:, :N]
    x[1, -1] = 90
    check(x, dtype, "row")


@pytest.mark.parametrize("per", ["tensor", "row"])
def test_rows_too_long_to_hold(on, per):
    check(on.randn(2, 40001, dtype=torch.bfloat16), torch.float8_e4m3fn, per)


@pytest.mark.parametrize("dtype", CODES)
def test_every_tie_and_its_neighbours_under_awkward_scales(either_conversion, dtype):
    """A reciprocal, or a cast through float16, gets these wrong."""
    on, values = either_conversion, oracles.code_values(dtype)
    count = 8 if on.interpreted else 4000
    mantissas = np.concatenate([1 + np.random.default_rng(0).random(count), 2 - 2.0**-23 * np.arange(1, 3), [1.0]])
    scales = (mantissas * 2.0 ** np.random.default_rng(1).integers(-140, 110, len(mantissas))).astype(np.float32)[
        :, None
    ]
    ties = (scales * (values[1:] + values[:-1]) / 2).astype(np.float32)
    x = np.concatenate([(ties.view(np.int32) + step).clip(0).view(np.float32) for step in range(-2, 3)], 1)
    check(on(np.concatenate([x, -x], 1)), dtype, "row", on(scales))


@pytest.mark.parametrize("dtype", CODES)
def test_extreme_values_under_extreme_scales(either_conversion, dtype):
    on, extremes = either_conversion, [0.0, 1e-45, 1e-38, 1e-20, 0.3, 1, 1e20, 3e38, np.inf, np.nan]
    values = on(extremes + [-value for value in extremes])
    check(values.repeat(len(values), 1), dtype, "row", values[:, None])


@pytest.mark.parametrize("dtype", CODES)
def test_all_256_codes_decode_as_in_pytorch(either_conversion, dtype):
    on, codes = either_conversion, torch.arange(256, dtype=torch.uint8).view(dtype)
    got = onepass.dequantize(onepass.Quantized(on(codes), on(1.0), "tensor"), torch.float32)
    np.testing.assert_array_equal(wide(got), wide(codes.float()))
    assert got[128].signbit()


@pytest.mark.parametrize("dtype", CODES)
def test_the_formula_of_the_contract(on, dtype):
    x, largest = on.randn(20, 300, dtype=torch.bfloat16), oracles.LARGEST[dtype]
    q = onepass.quantize(x, dtype)
    quotient = (x.float() / q.scale).clamp(-largest, largest)
    assert same_bits(q.codes, (quotient.round() if dtype == torch.int8 else quotient).to(dtype))


def test_known_codes(on):
    def codes(values, *args, source=torch.float32, **options):
        return onepass.quantize(on(values, source), *args, **options).codes.float().tolist()

    assert codes([500, -1e9], scale=1.0) == [448, -448]
    assert codes([0.5, 1.5, 2.5, -0.5], torch.int8, "tensor", 1) == [0, 2, 2, 0]
    assert codes([0, 0.001, 0.005], torch.int8, source=torch.float16) == [0, 25, 127]
    assert codes([torch.nan, 1], torch.int8, scale=1.0) == [0, 1]


@pytest.mark.parametrize("dtype", CODES)
def test_zeros_nan_and_infinity_stay_in_their_own_rows(on, dtype):
    x = on.randn(5, 128)
    x[1], x[2, 5], x[3, 100] = 0, torch.nan, -torch.inf
    back = onepass.dequantize(check(x, dtype, "row"))
    assert not back[1].any() and back[2:4].isnan().all() and back[[0, 4]].isfinite().all()
    assert onepass.dequantize(check(x, dtype, "tensor")).isnan().all()


@pytest.mark.parametrize("per", PERS, ids=str)
def test_views_give_the_bits_of_their_clones(on, per):
    buffer = on.randn(5003, dtype=torch.bfloat16)
    for view in buffer[1:], buffer[3:], buffer[:4800].view(32, 150).T, buffer[:4800].view(32, 150)[:, 3:140]:
        q, expected = onepass.quantize(view, per=per), onepass.quantize(view.contiguous().clone(), per=per)
        assert same_bits(q.codes, expected.codes) and same_bits(q.scale, expected.scale)
        shifted = q.codes.new_empty(view.numel() + 3)[3:].view(view.shape).copy_(q.codes)
        assert same_bits(onepass.dequantize(onepass.Quantized(shifted, q.scale, per)), onepass.dequantize(q))


@pytest.mark.parametrize("per", PERS[1:], ids=str)
def test_computed_scales_take_one_read(on_kernels, per):
    assert len(kernels(onepass.quantize, on_kernels.randn(130, 200), per=per)) == 1


def test_scale_shapes(on):
    def shapes(*shape):
        return [tuple(onepass.quantize(on.randn(*shape), per=per).scale.shape) for per in PERS]

    assert shapes(2, 65, 200) == [(), (2, 65, 1), (130, 2), (2, 2)]
    assert shapes(3, 0) == [(), (3, 1), (3, 0), (1, 0)]
    assert onepass.dequantize(onepass.quantize(on(3.0), per="tensor")).item() == pytest.approx(3)


def test_results_do_not_require_gradients(on):
    x, scale = on.randn(2, 8).requires_grad_(), on(0.1).requires_grad_()
    for q in onepass.quantize(x), onepass.quantize(x, per="tensor", scale=scale):
        assert not (q.codes.requires_grad or q.scale.requires_grad or onepass.dequantize(q).requires_grad)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("per", PERS, ids=str)
def test_quantized_survives_pytrees_pickles_and_copies(per, dtype):
    q, file = onepass.quantize(torch.randn(3, 200, dtype=torch.float16), dtype, per), io.BytesIO()
    torch.save([q, q.codes], file)
    leaves, spec = _pytree.tree_flatten(q)
    rebuilt = _pytree.tree_unflatten(leaves, _pytree.treespec_loads(_pytree.treespec_dumps(spec)))
    assert not isinstance(q, tuple) and b"onepass.quant" not in pickle.dumps(q)
    loaded, codes = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in rebuilt, copy.deepcopy(q), loaded, pickle.loads(pickle.dumps(q)):
        assert vars(other).keys() == vars(q).keys() and (other.per, other.dtype) == (per, torch.float16)
        assert same_bits(other.codes, codes)
        assert same_bits(onepass.dequantize(other), onepass.dequantize(q))


def test_a_quantized_that_was_saved_as_its_bare_fields_loads(monkeypatch):
    q, file = onepass.quantize(torch.randn(3, 8)), io.BytesIO()
    with monkeypatch.context() as patch:
        patch.delattr(onepass.Quantized, "__getstate__")
        torch.save(q, file)
    assert same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=True).codes, q.codes)
