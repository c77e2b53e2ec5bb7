"""The searches and the sampling, against the contract's arithmetic on every pair."""

import random

import numpy as np
import oracles
import pytest
import torch
from table import kernels

import onepass
from onepass.points import clouds, operators, plan


def padded(values, k, filler=-1):
    return values[:k] + [filler] * (k - len(values))


def batch(on, name, parts, form):
    """Clouds as one tensor, its keywords, and where each cloud's indices start."""
    sizes = torch.tensor([len(part) for part in parts])
    if form == "packed":
        offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        return on(torch.cat(parts)), {f"{name}_offsets": on(offsets)}, offsets.tolist()
    joined = on(torch.nn.utils.rnn.pad_sequence(parts, True, 0.5))
    return joined, {f"{name}_lengths": on(sizes)} if form == "padded" else {}, [0] * len(parts)


def check(on, points, queries, radius, k, form="dense", inclusive=True, index=False):
    """Every search, on lists of clouds. Returns knn's indices."""
    cloud, options, bases = batch(on, "point", points, form)
    if index:
        cloud, options = onepass.PointIndex(cloud, 2 * radius, **options), {}
    centres, more, _ = (None, {}, None) if queries is None else batch(on, "query", queries, form)
    options, width = options | more, max(map(len, queries or points))

    def expected(radius, inclusive):
        for ours, theirs, base in zip(points, queries or [None] * len(points), bases, strict=False):
            balls = [[(d, i + base) for d, i in ball] for ball in oracles.neighbours(ours, theirs, radius, inclusive)]
            yield from balls if form == "packed" else padded(balls, width, [])

    everyone, balls = [sorted(ball)[:k] for ball in expected(np.inf, True)], list(expected(radius, inclusive))
    distances, indices = (result.flatten(0, -2).tolist() for result in onepass.knn(cloud, centres, k, **options))
    assert indices == [padded([i for _, i in ball], k) for ball in everyone]
    assert distances == [padded([d for d, _ in ball], k, np.inf) for ball in everyone]
    for select, order in ("nearest", sorted), ("first", list):
        got = onepass.ball_query(cloud, centres, radius, k, select=select, inclusive=inclusive, **options)
        assert got.flatten(0, -2).tolist() == [padded([i for _, i in order(ball)], k) for ball in balls]
    offsets, found = onepass.radius_graph(cloud, centres, radius, inclusive=inclusive, **options)
    assert offsets.tolist() == [0, *np.cumsum([len(ball) for ball in balls])]
    assert found.tolist() == [i for ball in balls for _, i in ball]
    return indices


def awkward(rng, count, axes, dtype):
    """A lattice, with its ties, or clusters of all sizes; and a few points that are far off or not finite."""
    if rng.random() < 0.5:
        points = torch.randint(-5, 6, (count, axes)).to(dtype) * 0.1
    else:
        points = torch.randn(count, axes, dtype=dtype) * torch.rand(count, 1, dtype=dtype) ** 4
    for value in [1e30, torch.nan, -torch.inf][: count // 20]:
        points[rng.randrange(count), rng.randrange(axes)] = value
    return points


@pytest.mark.parametrize(
    ("form", "axes", "dtype", "own"),
    [("dense", 3, torch.float32, False), ("padded", 2, torch.float64, True), ("packed", 3, torch.float32, True),
     ("packed", 2, torch.float64, False)],
)  # fmt: skip
def test_random_batches(by, form, axes, dtype, own):
    rng = random.Random(f"{form}{own}")
    for _ in range(1 if by.interpreted else 2):
        most, few = (4 if own else 150, 2) if by.interpreted else (300 if own else 1500, 60)
        P = [most] * 2 if form == "dense" else [rng.randint(1, most), 0, most, 2, 0]
        Q = [few] * 2 if form == "dense" else [few, 1, few, 0, 1]
        points, queries = ([awkward(rng, count, axes, dtype) for count in sizes] for sizes in (P, Q))
        k = 3 if by.interpreted else rng.choice([1, 16, 40])
        check(by, points, None if own else queries, 0.2, k, form, inclusive=axes == 3, index=form == "padded")


def test_a_tree_of_three_levels(on_kernels):
    points, queries = torch.rand(40000, 3), torch.rand(1 if on_kernels.interpreted else 30, 3)
    with onepass.backend("numba" if on_kernels.interpreted else on_kernels.backend):  # the two build alike
        index = onepass.PointIndex(on_kernels(points), 0.1)
        index._kept_tree()
    expected = [[i for _, i in sorted(ball)[:3]] for ball in oracles.neighbours(points, queries, 0.2)]
    assert plan.depth(len(points)) == 3 and onepass.knn(index, on_kernels(queries), 3)[1].tolist() == expected
    assert kernels(onepass.knn, index, on_kernels(queries), 3) == ["nearest_search"]


@pytest.mark.parametrize("spoil", [1e30, torch.nan])
def test_leaves_stay_small_beside_an_outlier(on_kernels, spoil):
    """Time is the number of boxes that a query meets. An ideal leaf here is a cube of side 0.25."""
    points = torch.rand(2048, 3) + 1000
    points[0] = spoil
    boxes = operators.point_tree(on_kernels(points), None)[1][:, :64]
    assert (-boxes[3:6] - boxes[:3]).amax(0).quantile(0.9) < 0.6


@pytest.mark.parametrize("kind", ["padding", "zero rows", "mostly padding", "five sites"])
def test_leaves_stay_small_when_much_of_a_cloud_is_far_away(on_kernels, kind):
    points, chance = torch.rand(2048, 3, dtype=torch.float32 if "padding" in kind else torch.float64), torch.rand(2048)
    if kind == "five sites":
        points += (torch.randn(5, 3, dtype=torch.float64) * 1e7)[(chance * 5).long()]
    elif kind == "zero rows":
        points += torch.tensor([637000.0, 4849000, 100])
        points[chance < 0.1] = 0
    else:
        points[chance < (0.1 if kind == "padding" else 0.6)] = -1e10 if kind == "padding" else 1e10
    boxes = operators.point_tree(on_kernels(points), None)[1][:, :64]
    sides = (-boxes[3:6] - boxes[:3]).amax(0)
    assert sides[sides > 0].median() < 0.7  # a leaf of points in any order spans 0.97


def test_the_nearest_k_are_not_one_side_of_the_ball(by):
    points = torch.nn.functional.pad(torch.arange(41.0)[:, None], (0, 2))
    assert check(by, [points], [points[20:21]], 100, 3) == [[20, 19, 21]]


def test_identical_points(by):
    assert check(by, [torch.ones(5, 3)], None, 0, 2) == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]
    points = by(torch.ones(1, 300 if by.interpreted else 10000, 3))
    assert onepass.knn(points, points[:, :1], 4)[1].tolist() == [[[0, 1, 2, 3]]]
    assert onepass.farthest_points(points[:, :4096], 4, start=2).tolist() == [[2, 0, 1, 3]]


def test_small_clouds_are_padded(by):
    found = check(by, [torch.rand(2, 3), torch.rand(5, 3)], [torch.rand(1, 3)] * 2, np.inf, 4, "packed")
    assert [row.count(-1) for row in found] == [2, 0]


def test_nothing_to_search_or_to_find(by):
    points = by(torch.rand(2, 5, 3))
    assert (onepass.knn(points[:, :0], points, 2)[1] == -1).all() and onepass.knn(points, None, 0)[0].shape == (2, 5, 0)
    assert (onepass.ball_query(points[:, :0], points, 1, 2) == -1).all()
    assert [t.tolist() for t in onepass.radius_graph(points[:, :1], None, 1)] == [[0, 0, 0], []]
    assert onepass.farthest_points(points[:0], 2).shape == (0, 2)


def test_long_lists_come_in_order(by):
    check(by, [torch.rand(plan.SHORT_LIST + 50, 3)], [torch.rand(1, 3)], 9, 2)


@pytest.mark.parametrize("k", [33, 1024])
def test_many_neighbours(on_kernels, k):
    if on_kernels.interpreted and k > 33:
        pytest.skip("too slow to interpret")
    check(on_kernels, [torch.rand(k + 30, 3)], [torch.rand(1, 3)], 9, k)


def test_more_edges_than_float32_counts(on_kernels):
    if on_kernels.interpreted:
        pytest.skip("too slow to interpret")
    offsets, indices = onepass.radius_graph(on_kernels(torch.rand(4099, 3)), None, 2)
    assert torch.equal(offsets.cpu(), torch.arange(4100) * 4098) and indices[-4098:].tolist() == list(range(4098))


def test_distances_have_gradients(on):
    points, queries = on.randn(2, 4, 3).requires_grad_(), on.randn(2, 2, 3).requires_grad_()
    distances, indices = onepass.knn(points, queries, 3, point_lengths=on([4, 2]))
    assert torch.equal(distances, onepass.knn(points.detach(), queries.detach(), 3, point_lengths=on([4, 2]))[0])
    true = torch.cdist(queries.double(), points.double()).square().gather(2, indices.clamp(min=0))
    ours, theirs = (torch.autograd.grad(d[indices >= 0].sum(), (points, queries)) for d in (distances, true))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("form", "axes", "dtype"), [("dense", 3, torch.float32), ("padded", 2, torch.float64), ("packed", 3, torch.float32)]
)
def test_farthest_points_of_random_batches(by, form, axes, dtype, monkeypatch):
    monkeypatch.setattr(clouds, "readable", lambda values: False)  # as on a GPU, where short clouds end in -1
    rng, (most, count) = random.Random(form), (100, 6) if by.interpreted else (2000, 300)
    sizes = [most] * 2 if form == "dense" else [most, 0, 4] if by.interpreted else [most, 0, 4, 333, 0]
    points, starts = [awkward(rng, size, axes, dtype) for size in sizes], [rng.randrange(n or 1) for n in sizes]
    cloud, options, bases = batch(by, "point", points, form)
    got = onepass.farthest_points(cloud, count, start=by(starts), **options).tolist()
    for ours, part, start, base in zip(got, points, starts, bases, strict=False):
        assert ours == [i + base if i >= 0 else -1 for i in oracles.farthest(part, count, start)]


def test_a_packed_batch_of_large_and_small_clouds(on_triton, monkeypatch):
    if on_triton.interpreted:
        monkeypatch.setattr(plan, "HELD_BYTES", 4 * 64)
    points = [torch.rand(size, 3) for size in ([5, 90, 64] if on_triton.interpreted else [5, 9000, 8192, 300])]
    cloud, options, bases = batch(on_triton, "point", points, "packed")
    expected = [[base + i for i in oracles.farthest(part, 3)] for part, base in zip(points, bases, strict=False)]
    assert onepass.farthest_points(cloud, 3, **options).tolist() == expected


def test_one_large_cloud_among_many_small_ones_is_not_searched_by_brute_force():
    size = clouds.sizes(torch.empty(10**6, 3, device="meta"), torch.empty(10**5))
    assert plan.uses_grid(size.parts, size.each, size.each) and plan.uses_tree(size.parts, size.each, size.each)


def test_farthest_points_whatever_the_scale(by):
    assert onepass.farthest_points(by([[0.0, 0], [300, 0], [1000, 0]]), 2).tolist() == [0, 2]
    points = by(torch.rand(1, 50, 3))
    assert torch.equal(onepass.farthest_points(points * 2**-14, 5), onepass.farthest_points(points, 5))
    points[0, 0] = torch.nan
    assert onepass.farthest_points(points, 1).tolist() == [[1]]
    assert onepass.farthest_points(points, 2, start=1, point_lengths=torch.tensor([0])).tolist() == [[-1, -1]]


@pytest.mark.parametrize("P", [24000, 200_000, pytest.param(6_000_000, marks=pytest.mark.slow)])
def test_farthest_points_of_a_large_cloud(on_kernels, P):
    if on_kernels.interpreted:
        pytest.skip("too slow to interpret")
    points, count = torch.rand(P, 3), 2 if P > 10**6 else 10**7 // P
    points[-1] = 9
    got = onepass.farthest_points(on_kernels(points)[None], count)[0].tolist()
    assert got[:2] == [0, P - 1] and got == oracles.farthest(points, count)


@pytest.mark.parametrize("form", ["padded", "packed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_voxel_means(on, form, dtype):
    points = [
        (torch.randint(-3, 3, (size, 3)) * 0.1 + 0.05 * torch.rand(size, 1).round()).to(dtype) for size in (60, 0, 9)
    ]
    points[0][:4, 0], points[0][4:6] = torch.tensor([torch.nan, 1e30, -1e30, 1e30]), torch.tensor([[1e8], [-1e8]])
    cloud, options, _ = batch(on, "point", points, form)
    features = on.randn(*cloud.shape[:-1], 2).requires_grad_()
    each = features if form == "padded" else features.split([60, 0, 9])
    voxels, offsets = {}, [0]
    for b, part in enumerate(points):
        for i in part.isfinite().all(1).nonzero()[:, 0].tolist():
            row = torch.cat([part[i].double(), each[b][i].double().cpu()])
            voxels.setdefault((b, *np.floor(oracles.wide(part[i]) / 0.2)), []).append(row)
        offsets.append(len(voxels))
    true = torch.stack([torch.stack(voxels[key]).mean(0) for key in sorted(voxels)])
    means, pooled, got = onepass.voxel_downsample(cloud, 0.2, features, **options)
    assert got.tolist() == offsets and means.dtype == dtype
    oracles.assert_rounded_once(
        means, oracles.wide(true[:, :3]), size=np.abs(oracles.wide(true[:, :3])) + 1e-3, slack=1
    )
    oracles.assert_rounded_once(pooled, oracles.wide(true[:, 3:]))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), features) for y in (pooled, true[:, 3:])))


def test_voxels_of_one_cloud(on):
    means, none, offsets = onepass.voxel_downsample(on([[0.75, -0.5], [-0.5, 7], [0.25, -1], [0.5, 0]]), 1)
    assert (means.tolist(), none, offsets.tolist()) == ([[-0.5, 7], [0.5, -0.75], [0.5, 0]], None, [0, 3])


def test_wrong_bounds_that_cannot_be_checked_stay_inside_the_tensors(by, monkeypatch):
    if by.backend == "reference":
        pytest.skip("the reference has no addresses")
    monkeypatch.setattr(clouds, "readable", lambda values: False)
    points, wild = by(torch.rand(6, 3)), by([-(2**40), 5, 2, 2**40])
    options = {"point_offsets": wild, "query_offsets": wild.flip(0)}
    for indices in (
        onepass.knn(points, points, 2, **options)[1], onepass.ball_query(points, points, 9, 2, **options),
        onepass.radius_graph(points, None, 9, point_offsets=wild)[1],
        onepass.farthest_points(points, 2, start=wild[:3], point_offsets=wild),
        onepass.farthest_points(points[None], 2, point_lengths=wild[3:]),
    ):  # fmt: skip
        assert -1 <= indices.min() and indices.max() < 6


@pytest.mark.gpu
def test_large_searches_do_not_sync_and_agree_with_the_cpu():
    points = torch.randn(3, 50000, 3) * torch.rand(3, 50000, 1) ** 3
    lengths, features = torch.tensor([50000, 0, 31000]), torch.randn(3, 50000, 8)

    def run(points, lengths, features):
        options = {"point_lengths": lengths}
        near = onepass.ball_query(points, None, 0.02, 32, **options)
        return (
            *onepass.knn(points, None, 16, **options), near, onepass.farthest_points(points, 3000, **options),
            onepass.pool_neighbors(features, near), onepass.interpolate(points, points + 0.01, features, **options),
        )  # fmt: skip

    moved = [tensor.cuda() for tensor in (points, lengths, features)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run(*moved)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    *exact, last = run(points, lengths, features)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(got, exact, strict=False))
    torch.testing.assert_close(got[-1].cpu(), last)
