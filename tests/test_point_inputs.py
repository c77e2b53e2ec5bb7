"""Inputs that users of other point libraries bring: tensors for numbers, integers, large caps, and torch.compile."""

import ctypes
import random

import pytest
import torch

import onepass
from onepass.integrations import _edges, pointnet2_ops, torch_cluster


def test_tensors_of_one_value_are_taken_as_numbers():
    x, batch = torch.rand(40, 3), torch.arange(40) // 20
    for function, plain in (torch_cluster.radius, (0.25, batch, batch, 4)), (torch_cluster.knn, (3, batch, batch)):
        given = [each if isinstance(each, torch.Tensor) else torch.tensor(each) for each in plain]
        assert torch.equal(function(x, x, *given, batch_size=batch.max() + 1), function(x, x, *plain))
    assert torch.equal(torch_cluster.knn_graph(x, torch.tensor(3)), torch_cluster.knn_graph(x, 3))
    assert len(torch_cluster.fps(x, batch, 0.5, batch_size=batch.max() + 1)) == 20
    with pytest.raises(TypeError, match="r must be a Python number"):
        torch_cluster.radius(x, x, torch.ones(2))


@pytest.mark.parametrize("cap, loop", [(1024, True), (1024, False), (1100, True)])
def test_a_large_cap_keeps_the_first_neighbours(cap, loop, monkeypatch):
    monkeypatch.setattr(_edges, "_LISTED", 1000)
    x, batch = torch.rand(1500, 2), (torch.arange(1500) >= 200).long()
    inside = ((x[:, None] - x).square().sum(-1) < 0.75**2) & (batch[:, None] == batch)
    inside &= loop | ~torch.eye(1500, dtype=torch.bool)
    expected = (inside & (inside.cumsum(1) <= cap)).nonzero().T
    assert inside.sum(1).max() > cap
    assert torch.equal(torch_cluster.radius_graph(x, 0.75, batch, loop, cap, "target_to_source"), expected)


@pytest.mark.parametrize("cap", [1024, 1025])
def test_memory_follows_the_cap_and_not_the_balls(cap):
    x, y = torch.rand(30_000, 3), torch.rand(200, 3)
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch_cluster.radius(x, y, 9, max_num_neighbors=cap).shape == (2, 200 * cap)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 20e6  # the whole balls take 96 MB


def test_pointnet2s_grouping_compiles_whole_for_several_radii():
    xyz, features = torch.rand(2, 50, 3), torch.randn(2, 4, 50)
    grouped = torch.compile(lambda module, *args: module(*args), fullgraph=True, backend="aot_eager")
    for radius in 0.2, 0.3, 0.4:
        args = pointnet2_ops.QueryAndGroup(radius, 8), xyz, xyz[:, :9], features
        assert torch.equal(grouped(*args), args[0](*args[1:]))


def test_pointnet2s_radius_is_rounded_as_a_float():
    rng = random.Random(0)
    for value in [0.0, 0.1, 1e39, float("inf"), *(10 ** rng.uniform(-30, 30) for _ in range(1000))]:
        assert pointnet2_ops._as_float32(value) == ctypes.c_float(value).value


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_labels_are_gathered_exactly(on, dtype):
    labels = on([[[2**53 + 1], [0], [3]], [[4], [5], [0]]]).to(dtype)
    found, (a, b) = onepass.gather_neighbors(labels, on([[[0, -1], [2, 1]], [[1, 1], [-1, 0]]])), labels.tolist()
    assert found.dtype == dtype and found.tolist() == [[[a[0], [0]], [a[2], a[1]]], [[b[1], b[1]], [[0], b[0]]]]
    assert onepass.gather_neighbors(labels[1], on([1, -1])).tolist() == [b[1], [0]]
    assert pointnet2_ops.gather_operation(labels.mT, on([[0], [1]])).tolist() == [[a[0]], [b[1]]]


def test_integer_coordinates_are_exact(on):
    points = on([[0, 0], [3, 4], [1, 0], [9, 9]], torch.int32) + 2**30  # float32 would put them all in one place
    assert [each.tolist() for each in onepass.knn(points, points[:1], 3)] == [[[0, 1, 25]], [[0, 2, 1]]]
    assert onepass.ball_query(onepass.PointIndex(points, 5), points[:1], 5, 4).tolist() == [[0, 2, 1, -1]]
    assert onepass.farthest_points(points, 2).tolist() == [0, 3]
    assert torch_cluster.knn(points, points[3:], 2).tolist() == [[0, 0], [3, 1]]
