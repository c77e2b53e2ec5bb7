"""Points of any number of axes, L1 distances, voxels, counts for each cloud, and the Chamfer distance."""

import random

import numpy as np
import oracles
import pytest
import torch
from test_point_search import awkward, batch, check, padded

import onepass
from onepass.points import clouds, plan

FORMS = [("dense", 5, torch.float32), ("padded", 1, torch.float64), ("packed", 4, torch.float32)]


@pytest.fixture
def grouped(on, monkeypatch):
    """Several queries to a warp, as with thousands of them."""
    if on.backend == "triton":
        from onepass.points.gpu import wide

        monkeypatch.setattr(plan, "wide_group", lambda *sizes: 2)
        monkeypatch.setattr(wide, "_search", wide._search.__wrapped__)
    return on


@pytest.mark.parametrize("form, axes, dtype", FORMS)
def test_every_search_of_wide_points(grouped, form, axes, dtype):
    rng, own = random.Random(form), form == "padded"
    most, few, k = (3 if own else 140, 2, 3) if grouped.interpreted else (600, 21, rng.choice([1, 40]))
    P, Q = ([most] * 2, [few] * 2) if form == "dense" else ([most, 0, 2, 0], [few - 1, 1, few, 0])
    points, queries = ([awkward(rng, count, axes, dtype) for count in sizes] for sizes in (P, Q))
    check(grouped, points, None if own else queries, 0.5, k, form, inclusive=own, index=form == "packed")


@pytest.mark.gpu
@pytest.mark.parametrize("B, P, k", [(32, 1024, 20), (1, 3000, 100), (1, 1100, 1024)])
def test_nearest_features_at_full_size(B, P, k):
    x = torch.randn(B, P, 64)
    assert all(map(torch.equal, onepass.knn(x, None, k), [each.cpu() for each in onepass.knn(x.cuda(), None, k)]))


@pytest.mark.parametrize("form, axes, dtype", FORMS)
def test_farthest_wide_points(on, form, axes, dtype, monkeypatch):
    monkeypatch.setattr(clouds, "readable", lambda values: False)  # as on a GPU, where short clouds end in -1
    rng, (most, count) = random.Random(form), (1100, 5) if on.interpreted else (1500, 100)
    sizes = [most] * 2 if form == "dense" else [most, 0, 4]
    points, starts = [awkward(rng, size, axes, dtype) for size in sizes], [rng.randrange(n or 1) for n in sizes]
    cloud, options, bases = batch(on, "point", points, form)
    got = onepass.farthest_points(cloud, count, start=on(starts), **options).tolist()
    for ours, part, start, base in zip(got, points, starts, bases, strict=False):
        assert ours == [i + base if i >= 0 else -1 for i in oracles.farthest(part, count, start)]


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_pooling_balls_of_wide_points(on, reduce):
    points, queries, features = torch.rand(2, 20, 5), torch.rand(2, 3, 5), torch.randn(2, 20, 4, requires_grad=True)
    queries[0, 0] = 9
    inside = (torch.cdist(queries.double(), points.double()) <= 0.9)[..., None]
    top = torch.where(inside, features[:, None], -torch.inf).amax(2).nan_to_num(neginf=0)
    expected = top if reduce == "max" else (inside * features[:, None]).sum(2) / inside.sum(2).clamp(min=1)
    pooled, counts = onepass.ball_pool(on(points), on(queries), on(features), 0.9, reduce=reduce, return_counts=True)
    torch.testing.assert_close(pooled.cpu(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), features) for each in (pooled, expected)))
    assert counts.tolist() == inside.sum((2, 3)).tolist()


@pytest.mark.parametrize("norm, axes", [(1, 3), (1, 6), (2, 6)])
def test_distances_and_their_gradients(on, norm, axes):
    points, queries = (torch.randn(2, count, axes, dtype=torch.float64, requires_grad=True) for count in (30, 2))
    expected = torch.cdist(queries, points, norm, "donot_use_mm_for_euclid_dist").pow(norm).topk(3, largest=False)
    distances, indices = onepass.knn(on(points), on(queries), 3, norm=norm)
    torch.testing.assert_close((distances.cpu(), indices.cpu()), tuple(expected))
    grads = (torch.autograd.grad(each.sin().sum(), (points, queries)) for each in (distances, expected.values))
    torch.testing.assert_close(*grads)


def test_a_count_for_each_cloud(on):
    points = [torch.rand(size, 3) for size in (9, 2, 0, 5)]
    cloud, options, _ = batch(on, "point", points, "padded")
    got = onepass.farthest_points(cloud, on([4, 2, 1, 0]), **options).tolist()
    assert got == [padded(oracles.farthest(part, n), 4) for part, n in zip(points, [4, 2, 1, 0], strict=True)]


@pytest.mark.parametrize("size", [0.5, (0.5, 0.25, 2), torch.tensor([0.5, 0.25, 2])])
@pytest.mark.parametrize("form", ["padded", "packed"])
def test_voxels_lead_from_points_to_rows_and_back(on, form, size):
    parts = [torch.randn(count, 3) for count in (30, 0, 12)]
    parts[0][3, 1] = torch.nan
    cloud, options, _ = batch(on, "point", parts, form)
    cells = [[(b, *np.floor(p / np.asarray(size))) for p in part.double().numpy()] for b, part in enumerate(parts)]
    distinct = sorted({cell for each in cells for cell in each if np.isfinite(cell).all()})
    numbers = [[distinct.index(cell) if np.isfinite(cell).all() else -1 for cell in each] for each in cells]
    voxels, coordinates, offsets = onepass.voxelize(cloud, size, **options)
    assert voxels.tolist() == (sum(numbers, []) if form == "packed" else [padded(each, 30) for each in numbers])
    assert coordinates.dtype == torch.int64 and coordinates.tolist() == [list(cell[1:]) for cell in distinct]
    assert offsets.tolist() == [sum(cell[0] < b for cell in distinct) for b in range(4)]
    means, tops, _, counts = onepass.voxel_downsample(cloud, size, cloud, reduce="max", return_counts=True, **options)
    members = [cloud[voxels == voxel] for voxel in range(len(distinct))]
    torch.testing.assert_close(means, torch.stack([each.mean(0) for each in members]))
    assert tops.tolist() == [each.amax(0).tolist() for each in members] and counts.tolist() == [*map(len, members)]


@pytest.mark.parametrize("form, norm", [("dense", 2), ("padded", 1), ("packed", 2)])
def test_chamfer_distance(on, form, norm):
    sizes = ([5, 5], [3, 3]) if form == "dense" else ([5, 0, 2, 1], [3, 2, 0, 4])
    xs, ys = ([torch.randn(count, 3, dtype=torch.float64, requires_grad=True) for count in each] for each in sizes)
    pairs = [torch.cdist(x, y, norm).pow(norm) for x, y in zip(xs, ys, strict=True) if len(x) and len(y)]
    expected = sum(each.amin(0).mean() + each.amin(1).mean() for each in pairs) / len(xs)
    (x, ours, _), (y, theirs, _) = batch(on, "x", xs, form), batch(on, "y", ys, form)
    got = onepass.chamfer_distance(x, y, norm=norm, **ours, **theirs)
    torch.testing.assert_close(got.cpu(), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, xs + ys, materialize_grads=True) for each in (got, expected))
    )


def test_chamfer_distance_of_one_cloud_of_none_and_of_one_that_diverged():
    x, y = torch.tensor([[0.0, 0], [3, 4]]), torch.tensor([[0.0, 0]])
    assert onepass.chamfer_distance(x, y) == 12.5 and onepass.chamfer_distance(x, y[:0]) == 0
    x[1, 0] = torch.nan
    assert onepass.chamfer_distance(x, y).isnan()
    assert onepass.chamfer_distance(x[None], y[None], x_lengths=torch.tensor([1])) == 0


def test_the_new_ops_compile_whole():
    def loss(x, y, lengths):
        distances, _ = onepass.knn(y, x, 2, norm=1)
        return onepass.chamfer_distance(x, y, x_lengths=lengths) + distances.sum()

    args = torch.randn(2, 6, 5, requires_grad=True), torch.randn(2, 4, 5), torch.tensor([6, 3])
    results = [each(*args) for each in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*((each, torch.autograd.grad(each, args[0])) for each in results))


def _features(kind, P, axes):
    """Each defeats a careless margin, or overflows the lists of candidates."""
    points = torch.randn(P, axes)
    if kind == "tight clusters":
        points = 100 * torch.randn(4, axes)[torch.arange(P) % 4] + points * 0.3
    elif kind == "lattice":
        points = points.round() + 1000
    elif kind == "copies":
        points[P // 3 :] = points[0]
    elif kind == "tiny":
        points *= 1e-22
    elif kind == "wild":
        points[[1, 5, 9, 140], [0, 1, 2, 3]] = torch.tensor([torch.nan, torch.inf, 3e38, 1e18])
    return points


@pytest.mark.parametrize("form", ["padded", "packed"])
@pytest.mark.parametrize(
    ("kind", "axes"), [("plain", 67), ("tight clusters", 16), ("lattice", 9), ("copies", 8), ("tiny", 8), ("wild", 8)]
)
def test_screening_by_tensor_cores_changes_no_bit(on_triton, monkeypatch, kind, axes, form):
    P, Q, k = (150, 6, 3) if on_triton.interpreted else (3000, 300, 20)
    monkeypatch.setattr(plan, "screens", lambda *sizes: True)
    points = torch.stack([_features(kind, P, axes) for _ in range(2)])
    queries = points[:, :Q] * 1.01 if kind != "wild" else points[:, 4 : 4 + Q]
    options = {"point_lengths": torch.tensor([P, P - 9]), "query_lengths": torch.tensor([Q - 1, Q])}
    if form == "packed":
        points, queries = points.flatten(0, 1), queries.flatten(0, 1)
        options = {"point_offsets": torch.tensor([0, P, P, 2 * P]), "query_offsets": torch.tensor([0, Q, Q + 1, 2 * Q])}
    calls = [(queries, options)]
    if not on_triton.interpreted:
        calls.append((None, {name: value for name, value in options.items() if name.startswith("point")}))
    for centres, ragged in calls:
        given = on_triton(points), None if centres is None else on_triton(centres)
        got = onepass.knn(*given, k, **ragged)
        with onepass.backend("reference"):
            true = onepass.knn(*given, k, **ragged)
        assert all(map(torch.equal, got, true))
    assert "wide_screen" in str(onepass.explain(onepass.knn, given[0][..., :2, :], None, 1))


@pytest.mark.parametrize("kind", ["even", "crowded", "outlier", "vast"])
def test_voxels_of_a_larger_cloud_with_and_without_the_sort(on_triton, monkeypatch, kind):
    points = torch.rand(5000 if on_triton.interpreted else 300_000, 3) * 20
    points[7] = torch.nan
    if kind == "crowded":
        points[10 : plan.CROWDED + 20] = 3.5
    elif kind != "even":
        points[3] = 1e5 if kind == "outlier" else 1e30
    voxels, coordinates, offsets = onepass.voxelize(on_triton(points), 1.0)
    real = points.isfinite().all(1)
    cells, numbers = points[real].double().floor().unique(dim=0, return_inverse=True)
    assert torch.equal(voxels.cpu()[real], numbers) and voxels[7] == -1 and offsets.tolist() == [0, len(cells)]
    assert torch.equal(coordinates.cpu(), cells.clamp(max=2.0**62).long())
    steps = str(onepass.explain(onepass.voxelize, on_triton(points), 1.0))
    assert ("PyTorch's stable sort" in steps) == (kind != "even")


@pytest.mark.parametrize(
    "reduce, C, dtype, form",
    [
        ("mean", 64, torch.float32, "packed"),
        ("sum", 5, torch.bfloat16, "padded"),
        ("max", 300, torch.float16, "packed"),
        ("min", 1, torch.float64, "padded"),
        ("mean", 0, torch.float32, "packed"),
    ],
)
def test_downsampling_gives_the_same_bits_with_and_without_gradients(on_triton, reduce, C, dtype, form):
    """Without them it takes a kernel of its own. One voxel is longer than a block of short sums."""
    parts = [torch.randn(count, 3) for count in ((90, 0, 30) if on_triton.interpreted else (9000, 0, 300))]
    parts[0][10:80], parts[0][3, 1] = torch.rand(70, 3) / 4, torch.nan
    cloud, options, _ = batch(on_triton, "point", parts, form)
    features = on_triton.randn(*cloud.shape[:-1], C + 1, dtype=dtype)[..., 1:]
    features[..., 4, :], features[..., 5, :] = torch.nan, -0.0
    options |= {"reduce": reduce, "return_counts": True}
    got = onepass.voxel_downsample(cloud, 0.5, features, **options)
    expected = onepass.voxel_downsample(cloud, 0.5, features.clone().requires_grad_(), **options)
    assert all(oracles.same_bits(ours, theirs.detach()) for ours, theirs in zip(got, expected, strict=True))
    assert "voxel_pool" in str(onepass.explain(onepass.voxel_downsample, cloud, 0.5, features, **options))


@pytest.mark.parametrize("kind", ["even", "lattice", "copies", "line"])
def test_rounds_take_the_samples_of_the_plain_loop(on_triton, monkeypatch, kind):
    P, count = (700, 40) if on_triton.interpreted else (30_000, 3000)
    monkeypatch.setattr(plan, "HELD_BYTES", 0)
    points = torch.rand(P + 1, 3)
    if kind == "lattice":
        points = (points * P**0.25).floor()
    elif kind == "copies":
        points = points[torch.arange(P + 1) % (count // 2)]
    elif kind == "line":
        points = torch.arange(P + 1.0)[:, None] * torch.tensor([1.0, 0, 0])
    assert onepass.farthest_points(on_triton(points), count).tolist() == oracles.farthest(points, count)
