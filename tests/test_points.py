import itertools
import random

import numpy as np
import oracles
import pytest
import torch
from oracles import FLOATS, wide
from table import kernels

import onepass
from onepass.points import clouds, constants, plan


def check(points, queries, features, radius):
    pooled, winners = oracles.ball_pool(points, queries, features, radius)
    np.testing.assert_array_equal(wide(onepass.ball_pool(points, queries, features, radius)), pooled)
    leaf = features.detach().requires_grad_()
    result = onepass.ball_pool(points, queries, leaf, radius)
    np.testing.assert_array_equal(wide(result), pooled)
    grad, expected = torch.randn_like(result), np.zeros(features.shape)
    b, q, c = np.nonzero(winners >= 0)
    np.add.at(expected, (b, winners[b, q, c], c), wide(grad)[b, q, c])
    oracles.assert_rounded_once(torch.autograd.grad(result, leaf, grad)[0], expected)
    return result.detach()


def check_neighbours(on, points, queries, radius):
    """With a channel for each point, the result is the whole neighbour set."""
    return check(on(points)[None], on(queries)[None], on(torch.eye(len(points)))[None], radius)[0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_clouds(by, dtype):
    rng = random.Random(FLOATS.index(dtype))
    for _ in range(1 if by.interpreted else 2):
        B, P, C = rng.randint(1, 3), rng.randint(1, 900), rng.choice([1, 3, 32, 130])
        Q, coordinates = 3 if by.interpreted else rng.randint(1, 700), rng.choice([torch.float32, torch.float64])
        points, queries = by.randn(B, P, 3, dtype=coordinates), by.randn(B, Q, 3, dtype=coordinates)
        check(points, queries, by.randn(B, P, C, dtype=dtype), rng.uniform(0.2, 1.2))


def test_the_boundary_is_inside(by):
    assert check_neighbours(by, [[3.0, 4, 0], [3, 4, 0.01]], [[0.0, 0, 0]], 5).tolist() == [[1, 0]]


def test_negative_features_empty_balls_and_empty_clouds(by):
    points, queries = by([[[0.0, 0, 0], [0.1, 0, 0]]]), by([[[0.0, 0, 0], [9, 9, 9]]])
    features = by([[[-3.0, -torch.inf], [-2, -torch.inf]]])
    assert check(points, queries, features, 1).tolist() == [[[-2, -torch.inf], [0, 0]]]
    assert check(points[:, :0], queries, features[:, :0], 1).tolist() == [[[0, 0], [0, 0]]]
    assert check(points, queries, features[..., :0], 1).shape == (1, 2, 0)
    assert check(points[:0], queries[:0], features[:0], 1).shape == (0, 2, 2)


def test_moving_the_cloud_changes_nothing(by):
    points = torch.randint(-64, 0, (100, 3)) / 64
    here, moved = (check_neighbours(by, p, p[:6], 0.25) for p in (points, points + 1024))
    assert torch.equal(here, moved) and here.sum() > 6


def test_float64_coordinates_far_from_the_origin(by):
    steps = torch.cartesian_prod(*[torch.arange(4, dtype=torch.float64)] * 3)
    points = torch.tensor([637000.0, 849000, 400]).double() + 0.01 * steps
    assert check_neighbours(by, points, points[[0, 21]], 0.012).sum(1).tolist() == [4, 7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("start", [-2, 1000, 2**22])
def test_a_lattice_whose_spacing_is_the_radius(by, dtype, start):
    points = ((torch.cartesian_prod(*[torch.arange(5, dtype=torch.float64)] * 3) + start) * 0.1).to(dtype)
    check_neighbours(by, points, points[:: 17 if by.interpreted else 1], 0.1)


@pytest.mark.parametrize("start", [0, -3, 2**39])
def test_a_ball_that_just_reaches_into_a_cell_at_its_edge_or_corner(by, start):
    """Each query has one point at the radius, right behind such a border of cells, which a search must not skip."""
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1], dtype=torch.float64)] * 3)[:: 3 if by.interpreted else 1]
    ways = torch.nn.functional.normalize(signs * (torch.rand(signs.shape) + 0.1), dim=1)
    corners = (start + 4 * torch.arange(len(signs)))[:, None] + (signs == 0) / 2 + signs * 2.0**-12
    points = corners * constants.WIDTH_MARGIN
    assert check_neighbours(by, points, points - ways * (1 - 2.0**-12), 1.0).diagonal().all()


def test_cells_beyond_the_range_of_plain_numbering(by):
    points = torch.zeros(60, 3, dtype=torch.float64)
    points[:, 0] = (2.0**40 + torch.arange(-30, 30, dtype=torch.float64) * 0.7) * constants.WIDTH_MARGIN
    check_neighbours(by, points, points[27:34], 1.0)


@pytest.mark.parametrize("radius", [0, 1e-30, 10, 1e30, torch.inf])
def test_extreme_radii_and_coordinates(by, radius):
    points = torch.rand(40, 3)
    points[1], points[2, 0], points[3, 1], points[4, 2], points[5] = points[0], 1e30, torch.nan, torch.inf, -3e38
    points[6], points[7] = 0, 1e-25  # the square of this distance underflows
    sets = check_neighbours(by, points, points[:8], radius)
    assert sets[0, 1] == 1 and not sets[:, 3:5].any() and not sets[3:5].any()


def test_nan_features_and_ties(by):
    points, features = by.randn(1, 700, 3), by(torch.randint(0, 3, (1, 700, 4)).float())
    features[0, [650, 20, 400], 1], features[0, :, 2], features[0, ::2, 3] = torch.nan, -torch.inf, -0.0
    features[0, 1::2, 3] = 0.0
    assert check(points, points[:, :2], features, 100)[0, :, 1].isnan().all()


def test_clouds_of_a_batch_do_not_meet(by):
    points = by.randn(1, 30, 3).expand(3, -1, -1)
    result = check(points, points[:, :2], by([1.0, 3, 2])[:, None, None].expand(3, 30, 1), 1)
    assert result[:, 0, 0].tolist() == [1, 3, 2]


def test_a_large_cloud_takes_the_grid_and_a_small_one_does_not(on_triton):
    if on_triton.interpreted:
        gpu = onepass.runtime.device.Device("sm_90", 132)
        assert plan.search(8, 24000, 6000, 64, 4, gpu).grid and not plan.search(4, 512, 64, 32, 4, gpu).grid
        return
    points, features = on_triton(torch.rand(2, 24000, 3)), on_triton.randn(2, 24000, 8)
    assert kernels(
        onepass.ball_pool, points[:, :512].clone(), points[:, :64].clone(), features[:, :512].clone(), 0.1
    ) == ["pool_search"]
    assert "grid_place" in kernels(onepass.ball_pool, points, points, features, 0.07)
    check(points, points[:, :2000], features, 0.07)


def test_a_table_of_several_blocks(by):
    points = by(torch.rand(2, 9000, 3))
    check(points, points[:, :2], by.randn(2, 9000, 2), 0.1)


def test_the_nine_runs_of_a_query_never_overlap():
    for bits, (dy, dz) in itertools.product(range(constants.MIN_BITS, 31), itertools.product(range(-2, 3), repeat=2)):
        apart = (dy * constants.HASH_Y + dz * constants.HASH_Z) % 2**64 >> 64 - bits
        assert (dy, dz) == (0, 0) or 3 <= apart <= 2**bits - 4


@pytest.mark.parametrize("spoil", [1e30, torch.nan, "padding", "radius 0"])
def test_bad_points_do_not_crowd_the_grid(spoil):
    """Time is the number of candidates, so no bucket may fill up."""
    points = torch.rand(20000, 3)
    if spoil != "radius 0":
        points[: 10000 if spoil == "padding" else 1] = torch.nan if spoil == "padding" else spoil
    assert onepass.PointIndex(points, 0 if spoil == "radius 0" else 0.03)._grid[0].diff().max() <= 12


def test_deterministic_mode_repeats_its_bits(on):
    Q = 12 if on.interpreted else 5000
    points, features, grad = on.randn(1, 50, 3), on.randn(1, 50, 4).requires_grad_(), on.randn(1, Q, 4)
    result = onepass.ball_pool(points, on.randn(1, Q, 3), features, 2)
    plain = torch.autograd.grad(result, features, grad, retain_graph=True)[0]
    torch.use_deterministic_algorithms(True)
    try:
        first, *rest = (torch.autograd.grad(result, features, grad, retain_graph=True)[0] for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in rest)
    torch.testing.assert_close(first, plain, rtol=1e-3, atol=1e-3)


def test_coordinates_get_no_gradient(on):
    points, features = on.randn(1, 9, 3).requires_grad_(), on.randn(1, 9, 2).requires_grad_()
    onepass.ball_pool(points, points[:, :2], features, 1).sum().backward()
    assert points.grad is None and features.grad.sum() == 4


@pytest.mark.gpu
@pytest.mark.parametrize("radius", [0.0, 0.02])
def test_memory_is_linear_and_nothing_syncs(radius):
    points, features = torch.rand(1, 10**6, 3, device="cuda"), torch.randn(1, 10**6, 4, device="cuda")
    points[0, 0] = 1e30
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = onepass.ball_pool(points, points, features, radius)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before - result.nbytes < 48 * 10**6  # 28 bytes a point, and the queues
    np.testing.assert_array_equal(
        wide(result[:, -20:]), oracles.ball_pool(points, points[:, -20:], features, radius)[0]
    )


def pooled_by_definition(points, queries, features, weight, radius, reduce, inclusive):
    """One cloud, in float64 and open to autograd. The neighbour sets are the contract's, from NumPy."""
    rows, counts, features = [], [], features.double()
    for query in queries:
        dx, dy, *dz = (points.detach().numpy() - query.detach().numpy()).T
        distance, r2 = (dx * dx + dy * dy) + (dz[0] * dz[0] if dz else 0), dx.dtype.type(radius * radius)
        ball = np.flatnonzero(distance <= r2 if inclusive else distance < r2)
        values = features[ball] + (points[ball].double() - query.double()) @ weight.double()
        rows.append(
            getattr(torch, {"max": "amax", "min": "amin"}.get(reduce, reduce) if len(ball) else "sum")(values, 0)
        )
        counts.append(len(ball))
    return rows, counts


@pytest.mark.parametrize(
    ("reduce", "form", "axes", "weighted", "dtype"),
    [
        ("max", "packed", 3, True, torch.float32),
        ("min", "padded", 2, False, torch.float32),
        ("min", "index", 3, True, torch.bfloat16),
        ("mean", "padded", 3, True, torch.float32),
        ("mean", "index", 2, False, torch.bfloat16),
        ("sum", "packed", 2, True, torch.float32),
    ],
)
def test_reductions_position_terms_and_ragged_batches(by, reduce, form, axes, weighted, dtype):
    """The clouds lie at one place. One has no points, one no queries, and padding is NaN or in their midst."""
    P, Q = ([7, 0, 3, 6], [2, 1, 0, 2]) if by.interpreted else ([300, 0, 5, 700], [40, 3, 0, 25])
    points, queries, features = (
        [torch.rand(n, width).to(kind).requires_grad_() for n in sizes]
        for sizes, width, kind in ((P, axes, torch.float32), (Q, axes, torch.float32), (P, 5, dtype))
    )
    weight, radius, inclusive = (torch.randn(axes, 5) * weighted).requires_grad_(), 0.6, form != "index"
    each = zip(points, queries, features, strict=True)
    parts = [pooled_by_definition(*cloud, weight, radius, reduce, inclusive) for cloud in each]
    true, grad = torch.stack([row for part in parts for row in part[0]]), torch.randn(sum(Q), 5).to(dtype)

    def joined(tensors, padding):
        padded = torch.nn.utils.rnn.pad_sequence(tensors, True, padding) if form == "padded" else torch.cat(tensors)
        return padded.to(by.device)

    def bounds(name, sizes):
        return {f"{name}_lengths": by(sizes)} if form == "padded" else {f"{name}_offsets": by([0, *sizes]).cumsum(0)}

    cloud, options = joined(points, 0.5), bounds("point", P)
    if form == "index":
        cloud, options = onepass.PointIndex(cloud, 0.7, **options), {}
    got, counts = onepass.ball_pool(
        cloud, joined(queries, torch.nan), joined(features, torch.nan), radius, reduce=reduce, inclusive=inclusive,
        position_weight=weight.to(by.device) if weighted else None, return_counts=True, **options, **bounds("query", Q),
    )  # fmt: skip
    if form == "padded":
        real = by(torch.arange(max(Q)) < torch.tensor(Q)[:, None])
        assert not got[~real].any() and not counts[~real].any()
        got, counts = got[real], counts[real]
    assert counts.dtype == torch.int64 and counts.tolist() == [count for part in parts for count in part[1]]
    oracles.assert_rounded_once(got, wide(true))
    for leaves in [features, points, queries, [weight]][: 4 if weighted else 1]:
        ours, theirs = (
            torch.cat(torch.autograd.grad(y, leaves, grad.to(y), retain_graph=True, materialize_grads=True))
            for y in (got, true)
        )
        torch.testing.assert_close(ours, theirs, rtol=2 * torch.finfo(ours.dtype).eps, atol=1e-5 * theirs.abs().max())


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_many_more_queries_than_points(by, reduce):
    """On a GPU, several then share a warp."""
    Q = 19 if by.interpreted else 3001
    points, queries, features, weight = torch.rand(9, 3), torch.rand(Q, 3), torch.randn(9, 5), torch.randn(3, 5)
    leaves = [by(tensor).requires_grad_() for tensor in (points, queries, features, weight)]
    got = onepass.ball_pool(*leaves[:3], 0.4, reduce=reduce, position_weight=leaves[3])
    true = torch.stack(pooled_by_definition(*(leaf.cpu() for leaf in leaves), 0.4, reduce, True)[0]).to(got)
    results = ((y, torch.autograd.grad(y.square().sum(), leaves)) for y in (got, true))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_the_strict_boundary_is_outside(by):
    points, origin, ones = by([[3.0, 4, 0], [3, 3.99, 0], [0, 0, 0]]), by([[0.0, 0, 0]]), by([[1.0]] * 3)
    for radius, inside in (5, [3, 2]), (0, [1, 0]):
        sums = [onepass.ball_pool(points, origin, ones, radius, reduce="sum", inclusive=i) for i in (True, False)]
        assert torch.cat(sums).flatten().tolist() == inside


def test_a_ball_that_covers_the_cloud_counts_each_point_once(by):
    points, features = by(torch.rand(1500, 3) * 40), by(torch.rand(1500, 1) + 1)
    total, counts = onepass.ball_pool(points, points[:2], features, 70, reduce="sum", return_counts=True)
    assert counts.tolist() == [1500] * 2
    oracles.assert_rounded_once(total, wide(features).sum(keepdims=True).repeat(2, 0))
    assert onepass.ball_pool(points, points[:1], features[:, :0], 70, return_counts=True)[1].tolist() == [1500]


def test_deterministic_sums_repeat_their_bits(by):
    points = by(torch.rand(2, 200 if by.interpreted else 9000, 3))
    features = by.randn(*points.shape) + 100
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (onepass.ball_pool(points, points[:, :2], features, 0.3, reduce="sum") for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, onepass.ball_pool(points, points[:, :2], features, 0.3, reduce="sum"))


def test_wrong_bounds_that_cannot_be_checked_stay_inside_the_tensors(by, monkeypatch):
    if by.backend == "reference":
        pytest.skip("the reference has no addresses")
    monkeypatch.setattr(clouds, "_check_values", lambda *args: None)
    points, ones, wild = by(torch.rand(6, 3)), by([[1.0]] * 6), by([-(2**40), 5, 2, 2**40])
    packed = onepass.ball_pool(points, points, ones, 9, reduce="sum", point_offsets=wild, query_offsets=wild.flip(0))
    padded = onepass.ball_pool(points[None], points[None], ones[None], 9, reduce="sum", point_lengths=wild[3:])
    assert 0 <= packed.min() and packed.max() <= 6 and (padded == 6).all()


def test_16_bit_coordinates_warn_once_and_autocast_leaves_others_alone(on):
    points, features = on.randn(1, 9, 3, dtype=torch.bfloat16), on.randn(1, 9, 2)
    with pytest.warns(UserWarning, match="bfloat16 coordinates") as seen:
        got = onepass.ball_pool(points, points, features, 1)
    with torch.autocast(on.device, torch.bfloat16):
        assert torch.equal(got, onepass.ball_pool(points.float(), points.float(), features, 1)) and len(seen) == 1
