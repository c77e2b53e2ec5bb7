import copy
import pickle

import pytest
import torch

import onepass
from onepass import nn


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}, {"eps": 0.1}])
def test_layer_norm_loads_and_matches_pytorchs(on, options):
    theirs, ours = (kind((3, 8), **options, device=on.device) for kind in (torch.nn.LayerNorm, nn.LayerNorm))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = on.randn(4, 3, 8)
    torch.testing.assert_close(ours(x), theirs(x))
    assert onepass.explain(ours, x).calls[0].backend == on.backend


def test_gelu_tanh(on):
    x = on.randn(9)
    torch.testing.assert_close(nn.GELUTanh()(x), torch.nn.GELU("tanh")(x))


def reaches(pool, on, distance):
    point, query = on([[[distance, 0, 0]]], torch.float64), on([[[0, 0, 0]]], torch.float64)
    return bool(pool(point, query, on([[[1.0]]], torch.float16)))


@pytest.mark.parametrize(
    "change",
    [torch.nn.Module.half, torch.nn.Module.bfloat16, torch.nn.Module.float, lambda m: m.to("cpu", torch.float16),
     copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
)  # fmt: skip
def test_casting_and_copying_keep_the_radius(on, change):
    pool = change(torch.nn.Sequential(nn.BallPool(0.1)).to(on.device))[0]
    assert dict(pool.named_buffers()) == {"radius_sq": 0.1 * 0.1} and pool.radius_sq.dtype == torch.float64
    assert reaches(pool, on, 0.1) and not reaches(pool, on, 0.1 + 1e-12)


def test_the_buffer_is_the_radius(on):
    pool = nn.BallPool(1).to(on.device)
    pool.load_state_dict(nn.BallPool(3).state_dict())
    assert reaches(pool, on, 3) and repr(pool) == "BallPool(radius=3)"
    pool.radius_sq.fill_(4)
    assert reaches(pool, on, 2) and not reaches(pool, on, 3)
    with pytest.raises(ValueError, match="radius_sq must be zero or positive"):
        pool.load_state_dict({"radius_sq": torch.tensor(-1.0)})
    pool.load_state_dict({"radius_sq": torch.tensor(9.0)}, assign=True)
    assert reaches(pool, on, 3)


def test_built_on_the_meta_device():
    with torch.device("meta"):
        pool = nn.BallPool(0.5)
    assert pool.to_empty(device="cpu").radius_sq.item() == 0.25


def test_ball_pool_compiles_and_reads_its_buffer_in_the_grid(on_kernels):
    if on_kernels.interpreted:
        pytest.skip("too slow in the interpreter")
    pool, points = nn.BallPool(0.2).to(on_kernels.device), on_kernels.randn(1, 9000, 3)
    compiled = torch.compile(pool, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(points, points, points), onepass.ball_pool(points, points, points, 0.2))
