"""The PointNet++ layers, and the stand-ins for pointnet2_ops and torch_cluster."""

import copy
import math
import pickle

import oracles
import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from torch.testing import assert_close

import onepass
from onepass.integrations import pointnet2_ops, torch_cluster
from onepass.nn import FeaturePropagation, SetAbstraction

DEVICE = "cuda" if GPU else "cpu"


def rand(*shape):
    return torch.rand(shape).to(DEVICE)


def plain_mlp(layers, x):
    for layer in layers:
        if isinstance(layer, onepass.nn.LayerNorm):
            x = F.gelu(F.layer_norm(x, x.shape[-1:], layer.weight, layer.bias), approximate="tanh")
        elif isinstance(layer, torch.nn.Linear):
            x = layer(x)
    return x


def test_set_abstraction_is_the_grouped_layer():
    layer, points, features = SetAbstraction(4, [8, 6], 0.4, 5).to(DEVICE), rand(2, 40, 3), rand(2, 40, 4)
    wide, leaves = copy.deepcopy(layer).double(), [points.requires_grad_(), features.requires_grad_()]
    centres, got = layer(points, features)
    true_centres = torch.stack([cloud[oracles.farthest(cloud.detach(), 5)] for cloud in points])
    offsets = points.double()[:, None] - true_centres[:, :, None]
    grouped = wide.linear(features.double())[:, None] + offsets / 0.4 @ wide.position_weight
    true = plain_mlp(
        wide.mlp, grouped.masked_fill(offsets.norm(dim=3, keepdim=True) > 0.4, -torch.inf).amax(2) + wide.bias
    )
    grad = torch.randn_like(got)
    ours = torch.autograd.grad(got, [*leaves, *layer.parameters()], grad)
    theirs = torch.autograd.grad(true, [*leaves, *wide.parameters()], grad.double())
    assert torch.equal(centres, true_centres)
    assert_close((got, ours), (true, theirs), check_dtype=False, rtol=1e-4, atol=1e-4)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.whole = SetAbstraction(2, 8, 0.5, 4), SetAbstraction(8, 8, math.inf, 1)
        self.up = FeaturePropagation(8, 2, [8, 3])

    def forward(self, points, features, lengths=None, offsets=None):
        centres, coarse = self.down(points, features, point_lengths=lengths, point_offsets=offsets)
        theirs = None if offsets is None else torch.arange(len(offsets)) * 4
        fine = self.up(
            centres, points, coarse, features, query_lengths=lengths, point_offsets=theirs, query_offsets=offsets
        )
        return fine, self.whole(centres, coarse, point_offsets=theirs)[1]


@pytest.mark.parametrize("form", ["padded", "packed"])
def test_a_ragged_batch_is_its_clouds_one_by_one(form):
    network, sizes = Network().to(DEVICE), torch.tensor([20, 0, 2])
    points, features = ([rand(size, width) for size in sizes] for width in (3, 2))
    true = [torch.cat(each) for each in zip(*map(network, points, features), strict=True)]
    if form == "packed":
        got = network(torch.cat(points), torch.cat(features), offsets=F.pad(sizes.cumsum(0), (1, 0)))
    else:
        pad = torch.nn.utils.rnn.pad_sequence
        fine, whole = network(pad(points, True, 0.5), pad(features, True, math.nan), sizes)
        real = torch.arange(20) < sizes[:, None]
        assert not fine[~real].any()
        got = fine[real], whole[:, 0]
    gradients = (torch.autograd.grad(sum(y.square().sum() for y in ys), [*network.parameters()]) for ys in (got, true))
    assert_close(list(got), true)
    assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_the_layers_compile_pickle_and_keep_coordinates_under_autocast():
    network, points, features = Network().to(DEVICE), rand(2, 30, 3), rand(2, 30, 2)
    expected = network(points, features)
    assert_close(pickle.loads(pickle.dumps(network))(points, features), expected)
    assert_close(torch.compile(network, fullgraph=True, backend="aot_eager")(points, features), expected)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(
            network.down(points, features)[0], onepass.gather_neighbors(points, onepass.farthest_points(points, 4))
        )
        assert_close(network(points, features), expected, check_dtype=False, rtol=0.1, atol=0.1)


def test_pointnet2_ops_sampling_passes_over_the_origin_and_repeats():
    xyz = torch.tensor([[[0.0, 0, 0.02], [0.01, 0, 0], [1, 0, 0], [-2, 0, 0]]], device=DEVICE)
    got = pointnet2_ops.furthest_point_sample(xyz, 5)
    assert got.dtype == torch.int32 and got.tolist() == [[0, 3, 2, 0, 0]]


def test_pointnet2_ops_balls_are_strict_and_filled_with_their_first():
    xyz = torch.tensor([[[9.0, 9, 9], [3, 4, 0], [1, 0, 0], [0, 0, 0]]], device=DEVICE)
    centres = torch.tensor([[[0.0, 0, 0], [-50, 0, 0], [2, 2, 0]]], device=DEVICE)
    got = pointnet2_ops.ball_query(5.0, 3, xyz, centres)
    assert got.dtype == torch.int32 and got.tolist() == [[[2, 3, 2], [0, 0, 0], [1, 2, 3]]]
    step = torch.tensor([[[0.1, 0, 0], [0, 0, 0]]], device=DEVICE)  # its square is above 0.1 * 0.1 in float64
    assert pointnet2_ops.ball_query(0.1, 1, step, step[:, 1:]).tolist() == [[[1]]]


def test_pointnet2_ops_grouping_and_interpolation():
    known, unknown, features = rand(2, 7, 3), rand(2, 5, 3), rand(2, 4, 7).requires_grad_()
    distances, idx = pointnet2_ops.three_nn(unknown, known)
    assert_close(
        (distances, idx.long()), tuple((unknown[:, :, None] - known[:, None]).norm(dim=3).topk(3, largest=False))
    )
    true, weight = torch.stack([values[:, rows] for values, rows in zip(features, idx, strict=True)]), rand(2, 5, 3)
    grouped = pointnet2_ops.grouping_operation(features, idx)
    assert torch.equal(grouped, true) and grouped.is_contiguous()
    grouped -= 1  # as that library's own modules do
    assert torch.equal(pointnet2_ops.gather_operation(features, idx[..., 0]), true[..., 0])
    results = pointnet2_ops.three_interpolate(features, idx, weight), (true * weight[:, None]).sum(3)
    assert_close(*((y, torch.autograd.grad(y.square().sum(), features)) for y in results))
    joined = pointnet2_ops.QueryAndGroup(9.0, 7)(known, unknown, features)
    assert_close(joined[:, :, 1], torch.cat([(known - unknown[:, 1:2]).mT, features], 1))
    assert_close(pointnet2_ops.GroupAll()(known, None, features)[:, :, 0], torch.cat([known.mT, features], 1))


@pytest.mark.parametrize(("axes", "most", "others"), [(3, 4, False), (2, 3, True), (1, 2000, True)])
def test_torch_cluster_edges(axes, most, others):
    x, batch = rand(60, axes), torch.tensor([0] * 25 + [2] * 33 + [3] * 2, device=DEVICE)
    apart = (x[:, None].double() - x).norm(dim=2).masked_fill(batch[:, None] != batch, math.inf).tolist()
    balls = [[[q, p] for p, d in enumerate(row) if d < 0.4 and not (others and p == q)] for q, row in enumerate(apart)]
    edges = torch_cluster.radius(x, x, 0.4, batch, batch, most, ignore_same_index=others)
    assert edges.T.tolist() == [edge for ball in balls for edge in ball[:most]]
    assert torch.equal(torch_cluster.radius_graph(x, 0.4, batch, not others, most), edges.flip(0))
    near = [
        [q, p] for q, row in enumerate(apart) for d, p in sorted(zip(row, range(60), strict=True))[:3] if d < math.inf
    ]
    assert torch_cluster.knn(x, x, 3, batch, batch).T.tolist() == near
    assert torch_cluster.knn_graph(x, 2, batch).T.tolist() == [[p, q] for q, p in near if p != q]


def test_torch_cluster_cosine():
    x, y = rand(30, 3) - 0.5, rand(4, 3) - 0.5
    true = F.cosine_similarity(y[:, None].double(), x.double(), dim=2).topk(2).indices
    assert torch.equal(torch_cluster.knn(x, y, 2, cosine=True)[1], true.flatten())


def test_torch_cluster_fps():
    src, batch = rand(16, 3), torch.tensor([0] * 11 + [2] * 5, device=DEVICE)
    true = oracles.farthest(src[:11], 6) + [11 + i for i in oracles.farthest(src[11:], 3)]
    assert torch_cluster.fps(src, batch, random_start=False).tolist() == true
    assert torch_cluster.fps(src, None, torch.tensor([0.5, 0.2]), False, ptr=[0, 11, 16]).tolist() == true[:7]
    drawn = [torch_cluster.fps(src, ratio=0.25).tolist() for _ in range(6)]
    assert all(rows == oracles.farthest(src, 4, rows[0]) for rows in drawn) and len({rows[0] for rows in drawn}) > 1
    with onepass.backend("reference"):
        assert torch_cluster.fps(src, batch, random_start=False).tolist() == true
