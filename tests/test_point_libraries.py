"""PyG on our operators, and the stand-ins for torch_cluster, PyTorch3D and pointnet2_modules."""

import oracles
import pytest
import torch
from conftest import GPU
from processes import python

from onepass.integrations import pointnet2_modules, pointnet2_ops, pyg, pytorch3d, torch_cluster

DEVICE = "cuda" if GPU else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of TorchScript


@pytest.fixture
def geometric():
    library = pytest.importorskip("torch_geometric")
    for _ in range(2):
        pyg.register()
    return library


def two_clouds(axes=3):
    return torch.rand(30, axes, device=DEVICE), (torch.arange(30, device=DEVICE) >= 12).long()


def apart(x, y, batch_x, batch_y):
    return torch.cdist(y.double(), x.double()).masked_fill(batch_y[:, None] != batch_x, torch.inf)


@pytest.mark.parametrize("axes", [1, 3, 8])
def test_pygs_functions(geometric, axes):
    (x, batch), pool = two_clouds(axes), geometric.nn
    y, few = x[:7] + 0.01, batch[:7]  # so that its batch ends before the second cloud
    distances = apart(x, y, batch, few)
    assert pool.knn(x, y, 3, batch, few).tolist() == [
        [i // 3 for i in range(21)],
        distances.argsort()[:, :3].flatten().tolist(),
    ]
    assert torch.equal(pool.nearest(y, x, few, batch), distances.argmin(1))
    inside = (apart(x, x, batch, batch) < axes**0.5 / 3).fill_diagonal_(False)
    expected = (inside & (inside.cumsum(1) <= 4)).nonzero().T.flip(0)
    assert torch.equal(pool.radius_graph(x, axes**0.5 / 3, batch, max_num_neighbors=4), expected)
    samples = oracles.farthest(x[:12], 3) + [12 + i for i in oracles.farthest(x[12:], 5)]
    assert pool.fps(x, batch, 0.25, random_start=False).tolist() == samples
    cells = torch.cat([(x * 2).floor(), batch[:, None]], 1) @ 2.0 ** torch.arange(axes + 1, device=DEVICE)
    assert pool.voxel_grid(x, 0.5, batch, 0.0, 0.9).tolist() == cells.tolist()


def test_pygs_models_and_transforms_run_unedited(geometric):
    (x, batch), layers = two_clouds(8), geometric.nn
    pos, near = x[:, :3].contiguous(), apart(x, x, batch, batch).argsort()[:, :4]
    dynamic = layers.DynamicEdgeConv(torch.nn.Linear(16, 5), 4).to(DEVICE)
    expected = dynamic.nn(torch.cat([x[:, None].expand(-1, 4, -1), x[near] - x[:, None]], -1)).amax(1)
    torch.testing.assert_close(dynamic(x.requires_grad_(), batch), expected)
    for result in (
        layers.GravNetConv(8, 5, 4, 3, 4).to(DEVICE)(x, batch),
        layers.XConv(8, 5, 3, 4).to(DEVICE)(x, pos, batch),
        layers.knn_interpolate(x, pos, pos + 0.1, batch, batch),
    ):
        assert torch.autograd.grad(result.square().sum(), x)[0].abs().sum() > 0
    data = geometric.transforms.KNNGraph(2)(geometric.data.Data(pos=pos))
    assert data.edge_index[0].tolist() == torch.cdist(pos, pos).argsort()[:, 1:3].flatten().tolist()
    assert len(geometric.transforms.GridSampling(0.5, 0.0, 1.0)(geometric.data.Data(pos=pos)).pos) == len(
        (pos * 2).floor().unique(dim=0)
    )


def test_pygs_operators_compile(geometric):
    x, _ = two_clouds()
    neighbours = torch.compile(
        lambda x: torch.ops.pyg.knn(x, x, None, None, 2) + 1, fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(neighbours(x), geometric.nn.knn(x, x, 2) + 1)


@pytest.mark.slow
def test_an_operator_that_is_already_defined_is_taken_over(geometric):
    code = """
import torch
theirs = torch.library.Library("pyg", "FRAGMENT")
theirs.define("nearest(Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None) -> Tensor")
theirs.impl("nearest", lambda *args: torch.tensor(-1), "CPU")
from onepass.integrations import pyg
pyg.register()
print(torch.ops.pyg.nearest(torch.ones(1, 2), torch.tensor([[5.0, 5], [1, 2]])).item())
"""
    assert python(code) == ["1"]


def test_torch_clusters_nearest_and_grid():
    x, batch = two_clouds()
    assert torch.equal(
        torch_cluster.nearest(x, x[::4], batch, batch[::4]), apart(x[::4], x, batch[::4], batch).argmin(1)
    )
    with pytest.raises(ValueError, match=r"x\[12\] must .* have a finite point of y"):
        torch_cluster.nearest(x, x[:3], batch, batch[:3])
    pos, size = torch.tensor([[0.0, 0], [11, 9], [2, 8], [2, 2], [8, 3]]), torch.tensor([5.0, 5])
    assert torch_cluster.grid_cluster(pos, size).tolist() == [0, 5, 3, 0, 1]
    assert torch_cluster.grid_cluster(pos, size, -size, size * 4).tolist() == [7, 15, 13, 7, 8]


def test_torchscript_calls_the_stand_in():
    x, batch = two_clouds()
    for name, args in [
        ("radius", (x, x, 0.4, batch, batch, 3)),
        ("radius_graph", (x, 0.4, batch)),
        ("knn", (x, x, 3)),
        ("knn_graph", (x, 3, batch, False, "target_to_source")),
        ("nearest", (x, x[:5])),
        ("grid_cluster", (x, x[0])),
        ("fps", (x, batch, 0.3, False)),
        ("fps", (x, None, torch.tensor([0.5, 0.2]), False, None, [0, 12, 30])),
    ]:
        function = getattr(torch_cluster, name)
        assert torch.equal(torch.jit.script(function)(*args), function(*args))


def ragged():
    with torch.device(DEVICE):
        return torch.randn(2, 4, 5).double(), torch.randn(2, 6, 5).double(), torch.tensor([4, 1]), torch.tensor([2, 6])


def test_pytorch3ds_searches_pad_as_it_does():
    p1, p2, lengths1, lengths2 = ragged()
    near, ball = (
        pytorch3d.knn_points(p1, p2, lengths1, lengths2, K=3, return_nn=True),
        pytorch3d.ball_query(p1, p2, lengths1, lengths2, 3, 3.0),
    )
    for n in range(2):
        squares = torch.cdist(p1[n, : lengths1[n]], p2[n, : lengths2[n]]).square()
        for q in range(4):
            row = squares[q].tolist() if q < lengths1[n] else []
            order, first = sorted(range(len(row)), key=row.__getitem__)[:3], [i for i, d in enumerate(row) if d < 9][:3]
            for found, wanted, filler in (near, order, 0), (ball, first, -1):
                assert found.idx[n, q].tolist() == wanted + [filler] * (3 - len(wanted))
                assert found.dists[n, q].tolist() == pytest.approx([row[i] for i in wanted] + [0] * (3 - len(wanted)))
                assert torch.equal(found.knn[n, q, : len(wanted)], p2[n, wanted])
    assert not near.knn[0, :, 2].any() and not ball.knn[ball.idx < 0].any()


def test_pytorch3ds_sampling():
    _, points, _, lengths = ragged()
    chosen, indices = pytorch3d.sample_farthest_points(points, lengths, [4, 3])
    assert indices.tolist() == [[0, 1, -1, -1], [*oracles.farthest(points[1], 3), -1]]
    assert torch.equal(chosen[1, :3], points[1, indices[1, :3]]) and not chosen[indices < 0].any()
    firsts = {
        tuple(pytorch3d.sample_farthest_points(points, lengths, 1, True)[1].flatten().tolist()) for _ in range(20)
    }
    assert {first for first, _ in firsts} == {0, 1} and len(firsts) > 3


def test_pytorch3ds_chamfer_distance_with_normals_and_weights():
    (x, y, x_lengths, y_lengths), weights = ragged(), torch.tensor([0.5, 2], device=DEVICE)
    x_normals, y_normals, distances, normals, largest = torch.randn_like(x), torch.randn_like(y), [], [], []
    for n in range(2):
        squares = torch.cdist(x[n, : x_lengths[n]], y[n, : y_lengths[n]]).square()
        unlike = 1 - torch.cosine_similarity(x_normals[n, : x_lengths[n], None], y_normals[n, : y_lengths[n]], -1).abs()
        distances.append(sum(squares.amin(axis).mean() for axis in (0, 1)))
        normals.append(sum(unlike.gather(axis, squares.argmin(axis, True)).mean() for axis in (0, 1)))
        largest.append(max(squares.amin(axis).max() for axis in (0, 1)))
    got = pytorch3d.chamfer_distance(x, y, x_lengths, y_lengths, x_normals, y_normals, weights)
    torch.testing.assert_close(got, tuple((torch.stack(each) * weights).sum() / 2.5 for each in (distances, normals)))
    got = pytorch3d.chamfer_distance(x, y, x_lengths, y_lengths, batch_reduction=None, point_reduction="max")
    torch.testing.assert_close(got, (torch.stack(largest), None))


def _first_in_ball(xyz, centre, radius, count):
    found = [i for _, i in oracles.neighbours(xyz, centre[None], radius, False)[0]][:count]
    return found + found[:1] * (count - len(found))


@pytest.mark.parametrize("pooling", [None, "max", "avg", "rbf"])
def test_set_abstraction_of_pointnet2_and_votenet(pooling):
    xyz, features, options = torch.rand(1, 40, 3) + 1, torch.randn(1, 2, 40), dict(npoint=5, radius=0.5, nsample=16)
    if pooling is None:
        mlp = (module := pointnet2_modules.PointnetSAModule([2, 4, 6], **options).eval()).mlps[0]
    else:
        module = pointnet2_modules.PointnetSAModuleVotes(mlp=[2, 4, 6], pooling=pooling, normalize_xyz=True, **options)
        mlp = module.eval().mlp_module
    assert ("mlps.0.4.running_var" if pooling is None else "mlp_module.layer1.bn.bn.running_var") in module.state_dict()
    centres, pooled, *_ = module(xyz, features)
    assert torch.equal(centres[0], xyz[0, oracles.farthest(xyz[0], 5)])
    for centre, got in zip(centres[0], pooled[0].T, strict=True):
        ball = _first_in_ball(xyz[0], centre, 0.5, 16)
        offsets = (xyz[0, ball] - centre).T / (1 if pooling is None else 0.5)
        values = mlp(torch.cat([offsets, features[0, :, ball]])[None, :, None])[0, :, 0]
        values = values * (-8 * offsets.square().sum(0)).exp() if pooling == "rbf" else values
        torch.testing.assert_close(got, values.amax(1) if pooling in (None, "max") else values.mean(1))


def test_votenets_uniform_sampling_fills_a_ball_with_its_own_points():
    xyz = torch.rand(1, 30, 3)
    grouper = pointnet2_ops.QueryAndGroup(0.4, 256, False, sample_uniformly=True, ret_unique_cnt=True)
    rows, counts = grouper(xyz, xyz[:, :4], torch.arange(30.0).view(1, 1, 30))
    for centre, got, count in zip(xyz[0], rows[0, 0].tolist(), counts[0], strict=False):
        ball = set(_first_in_ball(xyz[0], centre, 0.4, 256))
        assert set(got[int(count) :]) == ball and count == len(ball)


def test_feature_propagation_loads_votenets_names():
    module, state = pointnet2_modules.PointnetFPModule([3, 2], bn=False), {}
    state["mlp.layer0.conv.weight"], state["mlp.layer0.conv.bias"] = torch.eye(2, 3)[..., None, None], torch.zeros(2)
    module.load_state_dict(state)
    known, values = torch.tensor([[[1.0, 0, 0], [2, 0, 0], [4, 0, 0], [9, 0, 0]]]), torch.tensor([[[7.0, 14, 28, 99]]])
    assert module(torch.zeros(1, 1, 3), known, torch.ones(1, 2, 1), values).flatten().tolist() == pytest.approx([12, 1])
