"""INT4, NVFP4, MXFP4 and MXFP8: their codes against each format's definition, and their GEMMs against float64."""

import itertools
import pickle
import random

import numpy as np
import oracles
import pytest
import torch
from oracles import E2M1, nibbles, packed_values, raw, same_bits, values_of, wide
from test_gemm import compare

import onepass
from onepass import Quantized, dequantize, grouped_linear, quantize, scaled_linear

BF16, FP16, FP8, INT8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8
FORMATS = {
    "int4": ("int4", {}),
    "int4, 64, symmetric": ("int4", {"per": (1, 64), "zero_point": False}),
    "int4, 32": ("int4", {"per": (1, 32)}),
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "mxfp8": ("mxfp8", {}),
}


def varied(*shape):
    """With a size for each 16 values, so that a misplaced scale shows."""
    sizes = torch.rand(*shape[:-1], shape[-1] // 16).add(0.2).repeat_interleave(16, -1)
    return (torch.randn(shape) + 0.2) * sizes / max(shape[-1], 1) ** 0.5


def weight(on, kind, *shape, dtype=BF16):
    name, options = FORMATS[kind]
    with onepass.backend("reference"):
        return quantize(varied(*shape).to(dtype), name, **options).to(on.device)


def defined(x, q):
    """The codes, scales and zero points that the format of `q` gives a matrix, in NumPy."""
    size, name, x = q.per[1], q.format.name, x.cpu().float().numpy()
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % size)]).reshape(len(x), -1, size)
    amax, zero, f32 = np.abs(groups).max(-1, keepdims=True), 8, np.float32
    if name == "int4":
        low, high = np.minimum(groups.min(-1, keepdims=True), 0), np.maximum(groups.max(-1, keepdims=True), 0)
        step = amax / f32(7.5) if q.zero_point is None else (high - low) / f32(15)
        least = 2.0**-24 if q.scale.dtype == FP16 else 2.0**-126
        scale = torch.from_numpy(np.maximum(step, f32(least))).to(q.scale.dtype).float().numpy()
        zero = 8 if q.zero_point is None else np.clip(np.rint(-low / scale), 0, 15)
        codes = np.clip(np.rint(groups / scale) + zero, 0, 15)
    else:
        if name == "nvfp4":
            outer = amax.max() / f32(6 * 448)
            scale = oracles.code_values(FP8)[oracles.nearest_codes(amax / f32(6) / outer, FP8)].astype(f32)
            quotient = np.where(scale == 0, 0, groups / (scale * outer))
        else:  # section 6.3 of the MX specification
            scale = 2.0 ** np.maximum(np.floor(np.log2(amax.astype(float))) - (2 if name == "mxfp4" else 8), -127)
            quotient = groups / scale
        distance = np.abs(np.minimum(np.abs(quotient), 6).astype(float)[..., None] - E2M1)
        nearest = distance == distance.min(-1, keepdims=True)
        codes = (nearest * (2 - np.arange(8) % 2)).argmax(-1) + 8 * np.signbit(quotient)
        codes = oracles.nearest_codes(quotient, FP8) if name == "mxfp8" else codes
    return codes.reshape(len(x), -1)[:, : x.shape[1]], scale[..., 0], zero


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32])
@pytest.mark.parametrize("kind", FORMATS)
def test_codes_and_values_are_those_of_the_definition(on, kind, dtype):
    name, options = FORMATS[kind]
    x = varied(11, 304) * torch.logspace(-3, 2, 11)[:, None]
    x[0, :128], x[1, :32] = 0, torch.arange(-16, 16) / 4 * 1.5  # ties
    x[2, :32] = torch.arange(-16, 16).clamp(-12, 12) / 4 + (torch.arange(32) % 16 == 15) * 3
    q = quantize(x := on(x, dtype), name, **options)
    with np.errstate(all="ignore"):
        codes, scale, zero = defined(x, q)
    assert (q.shape, q.dtype, q.format.name) == (x.shape, dtype, name)
    np.testing.assert_array_equal(wide(q.scale.cpu().float()), scale)
    np.testing.assert_array_equal(raw(q.codes) if name == "mxfp8" else nibbles(q.codes), codes)
    assert q.zero_point is None or (raw(q.zero_point) == zero[..., 0]).all()
    exact = 2.0**-24 * (q.scale.dtype == torch.float32)  # whose product with a code is rounded to that
    np.testing.assert_allclose(wide(dequantize(q, torch.float64)), packed_values(q), rtol=exact)
    assert same_bits(dequantize(q).cpu(), torch.from_numpy(packed_values(q)).float().to(dtype))


@pytest.mark.parametrize("kind", FORMATS)
def test_backends_agree_on_extremes_and_what_is_not_finite_stays_so(on_kernels, kind):
    name, options = FORMATS[kind]
    x = torch.randn(3, 6, 128) * torch.tensor([1e-42, 1e-38, 1e-20, 1, 1e20, 1e37])[:, None]
    x[1, 3, 5], x[2, 3, 5] = torch.nan, -torch.inf
    q = quantize(on_kernels(x), name, **options)
    with onepass.backend("reference"):
        expected = quantize(x, name, **options)
    assert all(
        same_bits(ours[0], theirs[0])
        for ours, theirs in zip(q._tensors().values(), expected._tensors().values(), strict=True)
    )
    assert dequantize(q)[0].isfinite().all() and dequantize(q)[1:, 3, 5].isnan().all()


def rounded(w, a):
    """The weights as the GEMM takes them: a GPU rounds each to the type of `a`, but for the global scale."""
    if (
        not (a.is_cuda or onepass.runtime.control.current.get().forced == "triton")
        or onepass.runtime.control.current.get().forced == "reference"
    ):
        return values_of(w)
    values = wide(torch.from_numpy(packed_values(w, outer=False)).float().to(a.dtype))
    return values if w.global_scale is None else values * wide(w.global_scale)


def check(a, w, bias=None, offsets=None, **options):
    x, y, biases = wide(a), rounded(w, a), np.zeros(w.shape[:-1]) if bias is None else wide(bias)
    if offsets is None:
        return compare(scaled_linear(a, w, bias, **options), x @ y.T + biases, a, w, **options)
    spans = enumerate(itertools.pairwise(offsets.tolist()))
    linear = np.concatenate([x[start:end] @ y[g].T + biases[g] for g, (start, end) in spans])
    return compare(grouped_linear(a, w, offsets, bias, **options), linear, a, w, **options)


@pytest.mark.parametrize(("M", "K", "dtype"), [(1, 448, BF16), (7, 80, FP16), (70, 320, BF16)])
@pytest.mark.parametrize("kind", FORMATS)
def test_gemms(on, kind, M, K, dtype):
    check(on.randn(M, K, dtype=dtype), weight(on, kind, 40, K, dtype=dtype), on.randn(40))


@pytest.mark.parametrize("M", [2, 20])
@pytest.mark.parametrize("kind", ["int4", "nvfp4", "mxfp8"])
def test_epilogues(on, kind, M):
    a, w = on.randn(2, M, 128, dtype=BF16), weight(on, kind, 144, 128, dtype=FP16)
    check(a, w, on.randn(144), activation="swiglu", gate=on.randn(2, 1, 72), residual=on.randn(2, M, 72))
    check(a, w, activation="gelu", quantize_to=FP8)


@pytest.mark.parametrize("sizes", [[2, 0, 1], [40, 0, 75]], ids=str)
@pytest.mark.parametrize("kind", ["int4, 32", "nvfp4", "mxfp4"])
def test_groups(on, kind, sizes):
    a, w = on.randn(sum(sizes), 192, dtype=BF16), weight(on, kind, 3, 48, 192)
    check(a, w, on.randn(3, 48), on([0, *itertools.accumulate(sizes)]), activation="swiglu")


@pytest.mark.parametrize("M", [1, 16, 32])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_code_multiplies_as_its_value(on, dtype, M):
    codes = on(torch.arange(256).repeat(32, 1).T.contiguous(), torch.uint8)
    a = on(torch.eye(64)[:M] if M > 1 else torch.eye(64)[5:6], dtype)
    powers = on(torch.arange(512).view(256, 2) % 17 + 117, torch.uint8).view(torch.float8_e8m0fnu)
    e4m3 = on(torch.arange(1024).view(256, 4) % 127, torch.uint8).view(FP8)
    zero_point = on(torch.arange(512).view(256, 2) % 17, torch.uint8)  # GPTQ's reach 16
    for w in (
        Quantized(codes, on.randn(256, 2, dtype=dtype), (1, 32), zero_point=zero_point),
        Quantized(codes, e4m3, (1, 16), global_scale=on(0.25)),
        Quantized(codes, powers, (1, 32)),
    ):
        np.testing.assert_allclose(
            wide(scaled_linear(a, w, out_dtype=torch.float32)), wide(a) @ rounded(w, a).T, 1e-6, 1e-5
        )


@pytest.mark.parametrize(("dtype", "rotation", "error"), [(INT8, 64, 0.012), (FP8, None, 0.035)])
@pytest.mark.parametrize("kind", ["int4", "nvfp4", "mxfp8"])
def test_an_8_bit_input_adds_one_8_bit_rounding_of_the_weight(on, kind, dtype, rotation, error):
    a, w = quantize(on.randn(20, 192), dtype, rotation=rotation), weight(on, kind, 2, 24, 192)
    true = wide(dequantize(a)) @ values_of(w).transpose(0, 2, 1)
    second = w._with({name: each[1] for name, each in w._tensors().items()})
    for got in scaled_linear(a, second), grouped_linear(a, w, on([0, 0, 20])):
        assert np.linalg.norm(wide(got) - true[1]) < error * np.linalg.norm(true[1])


def in_order(plain, order):
    return Quantized(plain.codes, plain.scale, plain.per, zero_point=plain.zero_point, order=order)


def test_columns_in_another_order(on):
    plain, order = weight(on, "int4, 32", 24, 128), on(torch.randperm(128), torch.int32)
    w = in_order(plain, order)
    assert same_bits(dequantize(w)[:, order], dequantize(plain))
    check(a := on.randn(3, 128, dtype=BF16), w)
    assert (scaled_linear(quantize(a, INT8), w) - scaled_linear(a, w)).abs().max() < 0.1
    with pytest.raises(ValueError, match="cannot be cut into columns"):
        w.narrow(1, 0, 32)


@pytest.mark.parametrize(
    ("rows", "K", "dtype"),
    [
        ((), 1104, BF16),
        ((2, 3), 48, FP16),
        ((0,), 32, BF16),
        ((41,), 528, FP16),
        ((17,), 32768, BF16),
        ((17,), 32896, BF16),
    ],
)
def test_an_order_gives_the_bits_of_an_input_that_has_it_in_any_layout(on, rows, K, dtype):
    if on.interpreted and K > 2000:
        pytest.skip("the interpreter takes minutes")
    plain, order = weight(on, "int4, 32", 16, K, dtype=dtype), on(torch.randperm(K).repeat_interleave(2), torch.int32)
    wide_rows = on.randn(*rows, 2 * K, dtype=dtype)
    for a, columns in [
        (wide_rows[..., :K].contiguous().requires_grad_(), order[::2].contiguous()),
        (wide_rows[..., 3 : K + 3], order[::2].contiguous()),
        (wide_rows[..., ::2], order[::2]),
    ]:
        w, expected = in_order(plain, columns), scaled_linear(a[..., columns.long()], plain)
        assert same_bits(scaled_linear(a, w), expected) and same_bits(scaled_linear(a, w), expected)  # bound, cached


@pytest.mark.parametrize(("index", "M"), [(-1, 3), (64, 3), (-1, 20), (64, 20)])
def test_an_order_that_was_changed_to_name_no_column_gives_nan_on_a_gpu(on_triton, index, M):
    w = in_order(weight(on_triton, "int4", 16, 64), on_triton(torch.randperm(64), torch.int32))
    w.order[5] = index
    assert scaled_linear(on_triton.randn(M, 64, dtype=BF16), w).isnan().all()


def test_random_problems_in_any_layout(on):
    rng = random.Random(7)
    for _ in range(3 if on.interpreted else 10):
        M, N, K = (
            int(2 ** rng.uniform(0, 7)),
            rng.randrange(1, 150),
            16 * rng.randrange(1, 20 if on.interpreted else 90),
        )
        w, dtype = weight(on, rng.choice(list(FORMATS)), N + 1, K + 128), rng.choice([BF16, FP16])
        check(on.randn(M, K + 3, dtype=dtype)[:, 3:], w.narrow(0, 1, N).narrow(1, 128, K), on.randn(N + 1)[1:])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_is_cut_joined_pickled_and_traced(kind):
    name, options = FORMATS[kind]
    q, a = quantize(varied(6, 256), name, **options), torch.randn(2, 256).bfloat16()
    values, joined = dequantize(q), Quantized.cat([q.narrow(0, 4, 2), q.narrow(0, 0, 4)])
    assert same_bits(dequantize(joined), values.roll(2, 0)) and same_bits(
        dequantize(q.narrow(1, 128, 128)), values[:, 128:]
    )
    assert same_bits(dequantize(pickle.loads(pickle.dumps(q))), values) and name in repr(q)
    q = in_order(q, torch.randperm(256).int()) if kind == "int4, 32" else q

    class Multiply(torch.nn.Module):
        def forward(self, a, w):
            return scaled_linear(a, w)

    assert same_bits(torch.export.export(Multiply(), (a, q)).module()(a, q), scaled_linear(a, q))
    assert same_bits(torch.compile(Multiply(), fullgraph=True, backend="aot_eager")(a, q), scaled_linear(a, q))


def test_bad_arguments():
    x = torch.randn(4, 64)
    q, nv = quantize(x, "int4"), quantize(x, "nvfp4")
    ordered, short = in_order(q, torch.arange(64).int()), in_order(q, torch.arange(64).int())
    short.order = short.order[:32]
    for call, message in [
        (lambda: quantize(x, "nf4"), "dtype must be .* got 'nf4'"),
        (lambda: quantize(x[:, :40], "int4"), "rows of a multiple of 16 values for INT4"),
        (lambda: quantize(x, "int4", (1, 16)), r"per must be \(1, 32\) or \(1, 64\) or \(1, 128\)"),
        (lambda: quantize(x, "mxfp4", "row"), r"per must be \(1, 32\) for MXFP4"),
        (lambda: quantize(x, "nvfp4", zero_point=True), "zero_point must be"),
        (lambda: quantize(x, INT8, zero_point=True), "zero_point must be"),
        (lambda: quantize(x, "int4", rotation=16), "rotation must be None for INT4"),
        (lambda: quantize(x, "int4", scale=1.0), "scale must be None for INT4"),
        (lambda: Quantized(q.codes, q.scale, (1, 32)), r"scale must have shape \(4, 2\)"),
        (lambda: Quantized(q.codes, q.scale, q.per, zero_point=q.scale), "zero_point must"),
        (lambda: Quantized(q.codes, q.scale, q.per, global_scale=torch.ones(())), "global_scale must be None for INT4"),
        (lambda: Quantized(q.codes, q.scale, q.per, order=torch.zeros(64).int()), "order must hold each column"),
        (lambda: Quantized(nv.codes, nv.scale, nv.per), "global_scale must"),
        (lambda: scaled_linear(x, q), "a must be a Quantized or a bfloat16 or float16"),
        (lambda: scaled_linear(q, q), "a must be in 8 or 16 bits, got INT4"),
        (lambda: scaled_linear(q, quantize(x, INT8)), "a must be in 8 or 16 bits, got INT4"),
        (lambda: scaled_linear(x[:, :32].half(), q), r"a must have shape \(..., 64\)"),
        (lambda: scaled_linear(x.repeat(1, 2).half(), ordered), r"a must have shape \(..., 64\)"),
        (lambda: scaled_linear(x, ordered), "a must be a Quantized or a bfloat16 or float16"),
        (lambda: scaled_linear(x.half(), short), r"w.order must have shape \(64,\), got \(32,\)"),
        (lambda: scaled_linear(x.half(), q, out_dtype=torch.int32), "out_dtype must"),
        (lambda: grouped_linear(x.half(), quantize(x[None], "int4"), None), "offsets must"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("kind", FORMATS)
def test_every_configuration(on_triton, kind, activation):
    from onepass.gemm.gpu import launcher
    from onepass.gemm.plan import Planner
    from onepass.gemm.plan.grouped import GroupedPlanner
    from onepass.gemm.problem import Packing, describe
    from onepass.runtime.device import facts

    N, K, dtype, sizes = 200, 2880, FP16 if "64" in kind else BF16, [1, 0, 300, 17]
    rows = N * (2 if activation else 1)
    w, stack = weight(on_triton, kind, rows, K), weight(on_triton, kind, 4, rows, K)
    problem = describe(dtype, (0, 0), Packing(w.format, w.per[1]), (1, 0), activation, dtype, False)
    plans = {plan.tile: (M, plan) for M in (3, 13, 27, 300) for plan in Planner(problem, N, K, facts(0)).candidates(M)}
    for M, plan in plans.values():
        with launcher.forcing(plan):
            check(on_triton.randn(M, K, dtype=dtype), w, on_triton.randn(rows), activation=activation)
    for plan in GroupedPlanner(problem, N, K, 4, facts(0)).candidates(318) if kind in ("int4", "mxfp4") else ():
        with launcher.forcing(plan):
            offsets = on_triton([0, *itertools.accumulate(sizes)])
            check(on_triton.randn(318, K, dtype=dtype), stack, on_triton.randn(4, rows), offsets, activation=activation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows", "K", "dtype", "activation"),
    [
        ("int4", 28690, 1056, BF16, "swiglu"),
        ("int4, 64, symmetric", 6151, 2112, FP16, None),
        ("nvfp4", 14339, 544, FP16, None),
        ("int4", 10250, 2080, BF16, "swiglu"),
        ("mxfp4", 12290, 1056, BF16, None),
        ("mxfp4", 4110, 8224, BF16, "swiglu"),
        ("int4, 32", 18, 32, FP16, "swiglu"),
        ("int4", 15, 128, BF16, None),
    ],
)
def test_few_rows_in_tiles_of_any_height(on_triton, kind, rows, K, dtype, activation):
    w, bias = weight(on_triton, kind, rows, K, dtype=dtype), on_triton.randn(rows)
    for M in 1, 7, 16:
        a = on_triton.randn(M, K, dtype=dtype)
        check(a, w, bias, activation=activation, residual=on_triton.randn(M, rows // (2 if activation else 1)))
        assert ("gemm_few_rows" in str(onepass.explain(scaled_linear, a, w))) == (rows >= 16)


def test_the_matrix_vector_kernel_of_amd(on_triton):
    from targets import DEVICES

    from onepass.gemm.gpu import launcher
    from onepass.gemm.plan import Planner
    from onepass.gemm.problem import Packing, describe

    for kind in "int4", "nvfp4":
        w = weight(on_triton, kind, 20, 656)
        problem = describe(BF16, (0, 0), Packing(w.format, w.per[1]), (1, 0), "swiglu", BF16, False)
        with launcher.forcing(plan := Planner(problem, 10, 656, DEVICES["gfx1201"]).choose(3)):
            check(on_triton.randn(3, 656, dtype=BF16), w, activation="swiglu")
        assert plan.tile.matvec
