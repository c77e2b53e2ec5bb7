"""Rotated codes, against the Hadamard matrix itself."""

import functools
import io

import numpy as np
import oracles
import pytest
import torch
from oracles import wide

import onepass
from onepass.nn import QuantLinear, fused


def rotated(x, size):
    matrix = functools.reduce(np.kron, [(np.ones((4, 4)) - 2 * np.eye(4)) / 2] * (size.bit_length() // 2))
    assert (np.abs(matrix) == size**-0.5).all() and (matrix @ matrix == np.eye(size)).all()
    return (x.reshape(-1, size) @ matrix).reshape(x.shape)


@pytest.mark.parametrize(
    ("size", "N", "dtype"),
    [
        (4, 12, torch.int8),
        (64, 576, torch.float8_e4m3fn),
        (256, 768, torch.int8),
        (64, 4160, torch.int8),
        (16, 48, torch.int8),
    ],
)
def test_rows(on, size, N, dtype):
    x = on.randn(5, N + 8)[:, 8:]
    x[1, 3] = 500
    q = onepass.quantize(x, dtype, rotation=size)
    oracles.assert_row_codes(q, rotated(wide(x), size), dtype)
    oracles.assert_rounded_once(onepass.dequantize(q), rotated(oracles.values_of(q), size))


@pytest.mark.parametrize(
    ("per", "N", "given"),
    [("tensor", 192, None), ((1, 128), 192, None), ((128, 128), 192, None), ("tensor", 64, 0.05), ("row", 32832, None)],
)
def test_other_scales(on, per, N, given):
    x = on.randn(2, N)
    q, true = onepass.quantize(x, torch.int8, per, given, rotation=64), rotated(wide(x), 64)
    step = wide(q.scale).ravel()[oracles.group_of_each(true.shape, per)]
    assert (np.abs(oracles.values_of(q) - true) <= 0.501 * step).all() and (given or q.codes.abs().max() == 127)
    oracles.assert_rounded_once(onepass.dequantize(q, torch.bfloat16), rotated(oracles.values_of(q), 64))


def test_nan_spoils_only_its_row(on):
    x = on.randn(3, 64)
    x[1, 5] = torch.nan
    back = onepass.dequantize(onepass.quantize(x, torch.int8, rotation=16))
    assert back.isnan().all(1).tolist() == back.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("N", [256, 768, 33024, pytest.param(70144, marks=pytest.mark.slow)])
def test_a_norm_rotates_its_result(on, N):
    x, residual, weight = on.randn(2, N), on.randn(2, N), on.randn(N)
    x[1] *= 1e30  # whose squares overflow
    layer = QuantLinear(torch.nn.Linear(N, 1, device=on.device), torch.int8, rotation=256)
    got, total = fused.normed(layer, x, fused.Norm(weight, None, 1e-5), residual)
    assert got.rotation == 256 and torch.equal(total, x + residual)
    oracles.assert_row_codes(
        got, rotated(oracles.norm(wide(total), 1, wide(x))[0].astype(float) * wide(weight), 256), torch.int8
    )


def test_it_tames_an_outlier_and_keeps_the_product(on):
    x, w = on.randn(4, 256), on.randn(16, 256)
    x[:, 7], w[:, 7] = 200, 0
    plain, turned = (
        (onepass.scaled_linear(*(onepass.quantize(t, torch.int8, rotation=size) for t in (x, w))) - x @ w.T).norm()
        for size in (None, 256)
    )
    assert turned < 0.4 * plain


def test_the_rotation_travels_with_the_codes():
    q, file = onepass.quantize(torch.randn(2, 64), rotation=16), io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    assert torch.load(file).rotation == torch.utils._pytree.tree_map(torch.clone, q).rotation == 16
    del q.rotation  # as in older files
    assert q.rotation is None


def test_the_operators_that_older_exported_programs_name():
    x, ops = torch.randn(2, 8), torch.ops.onepass
    (codes, scale), q = ops.quantize(x, torch.int8, [1, 0]), onepass.quantize(x, torch.int8)
    assert torch.equal(codes, q.codes) and torch.equal(ops.encode(x, scale, torch.int8, [1, 0]), codes)
    assert torch.equal(ops.dequantize(codes, scale, torch.float32, [1, 0]), onepass.dequantize(q))
    got = ops.scaled_linear(
        codes, scale, [1, 0], codes, scale, [1, 0], x[0, :2], "silu", x[1, :2], x[:, :2], x.dtype, False
    )
    assert torch.equal(
        got[0], onepass.scaled_linear(q, q, x[0, :2], activation="silu", gate=x[1, :2], residual=x[:, :2])
    )
