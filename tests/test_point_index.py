"""A `PointIndex` over its life, and arguments that change after a call."""

import copy
import pickle

import oracles
import pytest
import torch
from table import kernels

import onepass


def nearest(points, queries, k):
    return [[i for _, i in sorted(ball)[:k]] for ball in oracles.neighbours(points.cpu(), queries.cpu(), torch.inf)]


def test_an_index_is_built_once_and_notices_moved_points(on_kernels):
    points, features = on_kernels.randn(1, 40, 3), on_kernels.randn(1, 40, 2)
    index = onepass.PointIndex(points, 1)
    assert kernels(onepass.ball_pool, index, points, features, 1) == ["pool_search"]
    points += 1
    with pytest.raises(RuntimeError, match="build a new one"):
        onepass.ball_pool(index, points, features, 1)


@pytest.mark.parametrize("unseen", ["inference mode", "data", "numpy"])
def test_writes_that_leave_no_trace_change_no_result(on, unseen):
    if unseen == "numpy" and on.device != "cpu":
        pytest.skip("NumPy sees no GPU memory")
    with torch.inference_mode(unseen == "inference mode"):
        points, lengths = on([[[0.0, 0, 0], [1, 0, 0], [3, 0, 0]]]), on([3])
        index, queries = onepass.PointIndex(points, 0.5, point_lengths=lengths), points.clone()
        for tensor in points, lengths:
            memory = tensor.numpy() if unseen == "numpy" else tensor.data if unseen == "data" else tensor
            memory *= 0
        assert onepass.ball_query(index, queries, 0.5, 1).tolist() == [[[0], [1], [2]]]
        assert [each.tolist() for each in onepass.knn(index, None, 1)] == [[[[1], [1], [4]]], [[[1], [0], [1]]]]
        assert onepass.farthest_points(index, 3).tolist() == [[0, 2, 1]]


@pytest.mark.parametrize("built_with_grad", [True, False])
def test_gradients_reach_the_points_of_an_index(built_with_grad):
    points = torch.tensor([[0.0, 0, 0], [2, 0, 0]], requires_grad=True)
    with torch.set_grad_enabled(built_with_grad):
        index = onepass.PointIndex(points, 1)
    for _ in range(2):
        onepass.knn(index, torch.tensor([[3.0, 0, 0]]), 1)[0].sum().backward()
    assert points.grad.tolist() == [[0, 0, 0], [-4, 0, 0]]


def _from_a_worker(index):
    loader = torch.utils.data.DataLoader([index], batch_size=None, num_workers=1, collate_fn=lambda each: each)
    return next(iter(loader))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of forking beside threads
@pytest.mark.parametrize("way", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), _from_a_worker])
def test_a_copy_of_an_index_works(way):
    points, queries = torch.rand(200, 3).mul_(2).add_(1), torch.rand(5, 3) + 1
    index = onepass.PointIndex(points, 9)
    onepass.knn(index, queries, 3)
    other, expected = way(index), nearest(points, queries, 3)
    assert onepass.knn(other, queries, 3)[1].tolist() == onepass.ball_query(other, queries, 9, 3).tolist() == expected
    assert kernels(onepass.knn, other, queries, 3) == ["nearest_search"]


def _keep_busy():
    """Queue about a tenth of a second of work on the current stream."""
    torch.cuda._sleep(200_000_000)


@pytest.mark.gpu
def test_pinned_lengths_and_starts_are_read_at_the_call():
    points, queries = torch.rand(1, 300, 3, device="cuda"), torch.rand(1, 9, 3, device="cuda")
    lengths, starts = torch.tensor([300]).pin_memory(), torch.tensor([7]).pin_memory()
    for behind in False, True:  # the first round compiles
        if behind:
            _keep_busy()
        indices = onepass.knn(points, queries, 3, point_lengths=lengths)[1]
        samples = onepass.farthest_points(points, 2, start=starts)
    assert not torch.cuda.current_stream().query(), "the calls must not wait for the GPU"
    lengths[0], starts[0] = 4, 0
    assert indices[0].tolist() == nearest(points[0], queries[0], 3) and samples[0, 0] == 7


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["grid", "tree"])
def test_an_index_is_right_on_a_second_stream_while_the_first_builds_it(late):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # the first round compiles
        points, queries = torch.rand(3000, 3, device="cuda"), torch.rand(9, 3, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            if late == "grid":
                _keep_busy()
            index = onepass.PointIndex(points, 0.5)
            if late == "tree":
                _keep_busy()
            results = [onepass.knn(index, queries, 3)[1]]
        with torch.cuda.stream(second):
            results += [onepass.knn(index, queries, 3)[1], onepass.ball_query(index, queries, 0.5, 3)]
        torch.cuda.synchronize()
        assert [result.tolist() for result in results] == [nearest(points, queries, 3)] * 3


@pytest.mark.gpu
def test_an_index_that_was_built_beforehand_goes_in_a_cuda_graph():
    points, queries = torch.rand(3000, 3, device="cuda"), torch.rand(9, 3, device="cuda")
    index, graph = onepass.PointIndex(points, 0.5), torch.cuda.CUDAGraph()
    onepass.knn(index, queries, 3)
    with torch.cuda.graph(graph):
        indices = onepass.knn(index, queries, 3)[1]
    queries.uniform_()
    graph.replay()
    assert indices.tolist() == nearest(points, queries, 3)
