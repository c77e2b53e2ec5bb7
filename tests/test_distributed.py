"""Two processes on loopback, with gloo. They are this file run as a script, once, and report on each check."""

import copy
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import onepass

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def compare(mesh, function, *pairs, talks=False):
    """`function` on tensors placed so, None for a plain one, against the same on whole ones. Gradients too."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    def placed(tensor, dim):
        placement = Replicate() if dim == "all" else dim is not None and Shard(dim)
        return (distribute_tensor(tensor.detach(), mesh, [placement]) if placement else tensor.detach()).requires_grad_(
            tensor.requires_grad
        )

    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    given, leaves = [placed(*pair) for pair in pairs], torch.utils._pytree.tree_leaves
    with CommDebugMode() as traffic:
        got = leaves(function(*given))
    assert bool(traffic.get_total_counts()) == talks and all(hasattr(result, "placements") for result in got)
    got, true = [whole(result) for result in got], leaves(function(*(tensor for tensor, _ in pairs)))
    assert_close(got, true)
    if true[0].requires_grad:
        ours, theirs = (
            torch.autograd.grad(
                sum((y * y.detach().cos()).sum() for y in ys if y.requires_grad),
                [t for t in tensors if t.requires_grad],
            )
            for ys, tensors in ((got, given), (true, [tensor for tensor, _ in pairs]))
        )
        assert_close([whole(gradient) for gradient in ours], list(theirs), rtol=1e-4, atol=1e-4)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@check
def norms(mesh, folder):
    x, residual, weight, bias, each = leaf(3, 5, 16), leaf(3, 5, 16), leaf(16), leaf(16), leaf(3, 1, 16)
    for dim in 0, 1, 2:  # the first two are uneven, and the last must be gathered
        options, sample = {"talks": dim == 2}, 0 if dim == 0 else "all"
        compare(
            mesh, lambda x, w, b: onepass.layer_norm(x, 16, w, b), (x, dim), (weight, "all"), (bias, None), **options
        )
        compare(
            mesh,
            lambda x, r, w, g: onepass.add_rms_norm(x, r, 16, w, gate=g),
            (x, dim),
            (residual, dim),
            (weight, "all"),
            (each, sample),
            **options,
        )
        compare(mesh, onepass.ada_layer_norm, (x, dim), (each, sample), (residual, dim), **options)
    compare(mesh, lambda x, w: onepass.rms_norm(x, 16, w), (leaf(1, 4, 16), 0), (weight, "all"))  # one has no rows


@check
def activations(mesh, folder):
    for dim in range(3):
        compare(mesh, onepass.swiglu, (leaf(2, 5, 6), dim), (leaf(2, 5, 6), dim))
        compare(mesh, lambda x: onepass.gelu(x, quantize_to=torch.int8), (torch.randn(2, 5, 6), dim), talks=dim == 2)


@check
def points(mesh, folder):
    cloud, queries, features, weight = leaf(3, 30, 3), leaf(3, 6, 3), leaf(3, 30, 4), leaf(3, 4)
    lengths, near = torch.tensor([30, 9, 20]), torch.randint(-1, 30, (3, 6, 2))
    for theirs, dim in (0, 0), ("all", 1):
        both = (cloud, theirs), (queries, dim)
        compare(
            mesh,
            lambda p, q, f, w, n: onepass.ball_pool(p, q, f, 1, position_weight=w, point_lengths=n),
            *both,
            (features, theirs),
            (weight, "all"),
            (lengths, theirs),
        )
        compare(mesh, lambda p, q: onepass.ball_query(p, q, 1, 3), *both)
        compare(mesh, lambda p, q: onepass.knn(p, q, 3), *both)
        compare(mesh, onepass.interpolate, *both, (features, theirs))
        for function in onepass.gather_neighbors, onepass.pool_neighbors:
            compare(mesh, function, (features, theirs), (near, dim))
    compare(mesh, lambda p: onepass.knn(p, None, 3), (cloud.detach(), 1), talks=True)
    compare(mesh, lambda p, n: onepass.farthest_points(p, 4, start=1, point_lengths=n), (cloud, 0), (lengths, None))


@check
def training(mesh, folder):
    from torch.distributed.fsdp import fully_shard

    def losses(model, x, y):
        optimiser, seen = torch.optim.SGD(model.parameters(), 0.3), []
        for _ in range(5):
            optimiser.zero_grad()
            seen.append((model(x) - y).square().mean())
            seen[-1].backward()
            optimiser.step()
        return torch.stack(seen).detach()

    plain = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16), nn.RMSNorm(16))
    data, fast = torch.randn(2, 8, 16), copy.deepcopy(plain)
    onepass.accelerate(fast)
    true, mine = losses(plain, *data), data.chunk(2, 1)[dist.get_rank()]
    for model in nn.parallel.DistributedDataParallel(copy.deepcopy(fast)), fully_shard(fast, mesh=mesh):
        dist.all_reduce(got := losses(model, *mine))
        assert_close(got / 2, true)
        assert [call.op for call in onepass.explain(model, mine[0]).calls] == ["norm", "activation", "norm"]


@check
def adapters_on_8_bit_layers_under_fsdp(mesh, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for dtype in torch.int8, torch.float8_e4m3fn:
        model, x = nn.Sequential(onepass.nn.QuantLinear(nn.Linear(64, 64), dtype)), torch.randn(4, 64)
        onepass.lora.add(model)
        with onepass.backend("reference"):
            true = model(x)
            got = fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))(x)
            got.sum().backward()
        assert (got - true).norm() < 0.05 * true.norm()
        if dtype == torch.int8 and torch.__version__ < "2.12":  # which cannot shard integers
            assert model[0].codes.shape == (64, 64) and not hasattr(model[0].codes, "to_local")
        else:
            assert model[0].codes.to_local().shape == (32, 64)
        assert model[0].adapters["default"].up.grad.full_tensor().any()


@check
def tensor_parallel_layers_and_their_checkpoints(mesh, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor.parallel import parallelize_module

    from onepass.distributed import ColwiseParallel, RowwiseParallel

    def built(dtype, options):
        return nn.Sequential(*(onepass.nn.QuantLinear(nn.Linear(256, 256), dtype, **options) for _ in range(2)))

    def sharded(model):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})

    kinds = [
        (torch.int8, {}),
        (torch.float8_e4m3fn, {"per": (128, 128)}),
        (torch.int8, {"per": "tensor", "inputs": 0.04}),
    ]
    for i, kind in enumerate(kinds):
        whole, x = built(*kind), leaf(2, 3, 256)
        model = sharded(copy.deepcopy(whole))
        assert model[1].codes.to_local().untyped_storage().nbytes() == 256 * 128
        assert torch.equal(model[0](x), whole[0](x).chunk(2, -1)[dist.get_rank()])
        got, true, grad = model(x), whole(x), torch.randn(2, 3, 256)
        assert (got - true).norm() < [0.015, 0.05, 1e-5][
            i
        ] * true.norm()  # the halves of a row have scales of their own
        ours, theirs = (
            torch.autograd.grad(y, [x, m[0].bias, m[1].bias], grad) for y, m in ((got, model), (true, whole))
        )
        assert_close([ours[0], *(each.full_tensor() for each in ours[1:])], list(theirs), rtol=1e-4, atol=1e-4)

        dcp.save(model.state_dict(), checkpoint_id=folder / str(i))
        for other, expected in (sharded(built(*kind)), got), (built(*kind), true):
            dcp.load(state := other.state_dict(), checkpoint_id=folder / str(i))
            other.load_state_dict(state)
            assert torch.equal(other(x), expected)
        assert model.bfloat16()[0].codes.dtype == kind[0] and model[0].scale.dtype == torch.float32
    with pytest.raises(ValueError, match="out_features must be a multiple of 128 for each of 2 processes, got 384"):
        parallelize_module(onepass.nn.QuantLinear(nn.Linear(128, 384), per=(128, 128)), mesh, ColwiseParallel())


@check
def experts_across_processes(mesh, folder):
    from torch.distributed.tensor.parallel import parallelize_module

    from onepass.distributed import ExpertParallel

    for dtype in torch.float8_e4m3fn, "int4":
        whole = onepass.nn.QuantExperts(
            torch.randn(4, 64, 32), torch.randn(4, 32, 32), dtype, down_bias=torch.randn(4, 32)
        )
        cut = parallelize_module(copy.deepcopy(whole), mesh, ExpertParallel())
        assert len(cut.down.codes.to_local()) == 2 and cut.down.scale.shape == whole.down.scale.shape
        x, weights, indices = leaf(9, 32), leaf(9, 2), torch.randint(5, (9, 2))
        got, true = (_with_gradients(each, x, indices, weights) for each in (cut, whole))
        assert_close(got, true, rtol=1e-3, atol=1e-3)


def _with_gradients(experts, x, indices, weights):
    y = experts(x, indices, weights)
    return y, *torch.autograd.grad(y.sum(), (x, weights))


@check
def tensor_parallel_layers_in_packed_formats(mesh, folder):
    from torch.distributed.tensor.parallel import parallelize_module

    from onepass.distributed import ColwiseParallel, RowwiseParallel

    for name in "int4", "nvfp4", "mxfp4", "mxfp8":
        whole, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), torch.randn(5, 256)
        onepass.quantize_model(whole, name)
        cut = parallelize_module(copy.deepcopy(whole), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        assert_close(cut(x), whole(x), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, environment = (
        tmp_path_factory.mktemp("two"),
        {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    )
    started = [subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment) for rank in range(2)]
    try:
        assert [process.wait(300) for process in started] == [0, 0]
    finally:
        for process in started:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
def test_two_processes(reports):
    for report in reports:
        assert report == dict.fromkeys(CHECKS, "passed"), "\n".join(report.values())


@pytest.mark.slow
def test_the_example_under_torchrun():
    script = Path(__file__).parents[1] / "examples" / "tensor_parallel.py"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*launcher, script], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and 0 < float(done.stdout.split()[-1]) < 0.03, done.stderr[-2000:]


if __name__ == "__main__":
    rank, folder, report = int(sys.argv[1]), Path(sys.argv[2]), {}
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function(mesh, folder)
            report[name] = "passed"
        except Exception:
            report[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
    os._exit(0)  # the report is written; a native thread that outlives the interpreter can abort its shutdown
