"""Features read at given indices: gathering, pooling and interpolating."""

import oracles
import pytest
import torch
from oracles import wide

import onepass
from onepass.points import clouds


def assert_gradients(ours, true, leaves):
    grad = torch.randn_like(ours)
    found = [torch.autograd.grad(y, leaves, grad.to(y), materialize_grads=True) for y in (ours, true)]
    for a, b in zip(*found, strict=True):
        torch.testing.assert_close(a, b, rtol=2 * torch.finfo(a.dtype).eps, atol=1e-5 * b.abs().max())


@pytest.mark.parametrize(
    ("reduce", "dtype", "C", "ragged"),
    [("max", torch.float32, 130, False), ("min", torch.bfloat16, 3, True), ("mean", torch.float32, 300, True),
     ("sum", torch.float64, 1, False), ("mean", torch.bfloat16, 64, False)],
)  # fmt: skip
def test_pooling(on, reduce, dtype, C, ragged):
    Q, k = (3, 5) if on.interpreted else (40, 70)
    features, indices = on.randn(2, 9, C, dtype=dtype).requires_grad_(), torch.randint(-9, 9, (2, Q, k)).clamp(min=-1)
    indices[0, 1], rows, table = -1, [], features.double()
    for b, lists in enumerate(indices):
        for found in lists:
            values = table[b, found[found >= 0].sort().values]
            pooled = getattr(values, reduce if len(values) else "sum")(0)
            rows.append(pooled.values if isinstance(pooled, tuple) else pooled)
    true = torch.stack(rows).view(2, Q, C)
    offsets = torch.nn.functional.pad((indices >= 0).sum(2).flatten().cumsum(0), (1, 0)) if ragged else None
    got = onepass.pool_neighbors(features, on(indices[indices >= 0] if ragged else indices), reduce, offsets=offsets)
    oracles.assert_rounded_once(got, wide(true))
    assert_gradients(got, true, [features])


def test_nan_and_ties_go_to_the_lowest_index(on):
    features = on([[1.0, 2, -torch.inf], [1, torch.nan, -torch.inf], [0, torch.nan, -torch.inf]]).requires_grad_()
    got = onepass.pool_neighbors(features, on([[2, 1, -1, 0]]))
    torch.testing.assert_close(got, on([[1, torch.nan, -torch.inf]]), equal_nan=True)
    assert torch.autograd.grad(got.sum(), features)[0].tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_gathering(on):
    features = on([[[1.0], [9]]]).requires_grad_()
    got = onepass.gather_neighbors(features, on([[[0, -1, -1]]], torch.int32))
    assert got.tolist() == [[[[1], [0], [0]]]] and torch.autograd.grad(got.sum(), features)[0].tolist() == [[[1], [0]]]
    odd = on([[-0.0, torch.inf, 1e-45], [1, 2, 3]])
    assert oracles.same_bits(onepass.gather_neighbors(odd, on([1, 0])), odd.flip(0))
    assert onepass.gather_neighbors(odd[:0], on([-1])).tolist() == [[0, 0, 0]]


def test_gathering_by_the_reference_keeps_subnormals_where_additions_flush_them():
    """As a GPU's atomic ones do."""
    tiny = torch.tensor([[1e-45]])
    torch.set_flush_denormal(True)
    try:
        with onepass.backend("reference"):
            got = onepass.gather_neighbors(tiny, torch.tensor([0]))
    finally:
        torch.set_flush_denormal(False)
    assert oracles.same_bits(got, tiny)


def test_sums_keep_subnormals_and_repeat_their_bits(on):
    tiny = on([[1], [2], [4]], torch.int32).view(torch.float32)
    assert onepass.pool_neighbors(tiny, on([[0, 2, 1, 2]]), "sum").view(torch.int32).item() == 11
    features, indices = on.randn(50, 4), on(torch.randint(50, (3, 5 if on.interpreted else 5000)))
    assert torch.equal(*(onepass.pool_neighbors(features, indices, "sum") for _ in range(2)))


def test_a_wrong_index_that_cannot_be_checked_reads_nan(on, monkeypatch):
    monkeypatch.setattr(clouds, "readable", lambda values: False)
    features, indices = on.randn(2, 3, 2).requires_grad_(), on([[[3], [-2]], [[2**32], [0]]])
    for got in onepass.gather_neighbors(features, indices), onepass.pool_neighbors(features, indices, "min"):
        assert got.isnan().view(4, 2).all(1).tolist() == [True, True, True, False]
        assert torch.autograd.grad(got.sum(), features)[0].sum() == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_interpolation_and_its_gradients(on, dtype):
    kind = torch.float64 if dtype == torch.float64 else torch.float32
    points, queries = on.randn(3, 6, 3, dtype=kind).requires_grad_(), on.randn(3, 2, 3, dtype=kind).requires_grad_()
    features, lengths, true = on.randn(3, 6, 5, dtype=dtype).requires_grad_(), [6, 0, 2], []
    for cloud, centres, values, length in zip(
        points.double(), queries.double(), features.double(), lengths, strict=True
    ):
        distances, near = (centres[:, None] - cloud[:length]).norm(dim=2).topk(min(3, length), largest=False)
        true.append(((1 / distances / (1 / distances).sum(1, keepdim=True))[..., None] * values[near]).sum(1))
    got = onepass.interpolate(points, queries, features, point_lengths=on(lengths))
    oracles.assert_rounded_once(got, wide(torch.stack(true)))
    assert_gradients(got, torch.stack(true), [points, queries, features])


def test_interpolating_at_a_point_gives_its_features(on):
    points, features = on.randn(5, 3).requires_grad_(), on.randn(5, 4).requires_grad_()
    got = onepass.interpolate(points, points[:3], features)
    assert torch.equal(got, features[:3])
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(got.square().sum(), (points, features)))
    spoilt = features.detach().index_fill(0, on([1, 2, 3, 4]), torch.inf)
    assert torch.equal(onepass.interpolate(points, points[:1], spoilt), spoilt[:1])


def test_deterministic_mode_repeats_its_bits(on):
    Q = 4 if on.interpreted else 5000
    features, grad = on.randn(5, 4).requires_grad_(), on.randn(Q, 4)
    pooled = onepass.pool_neighbors(features, on(torch.randint(5, (Q, 3))), "mean")
    plain = torch.autograd.grad(pooled, features, grad, retain_graph=True)[0]
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(pooled, features, grad, retain_graph=True)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, plain, rtol=1e-3, atol=1e-3)
