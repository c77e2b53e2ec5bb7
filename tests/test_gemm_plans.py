"""The planner's rules, and the correctness of every configuration that it can pick."""

from dataclasses import replace

import pytest
import torch
from test_gemm import E4M3, INT8, check, operand

from onepass.gemm.plan import Planner
from onepass.gemm.problem import Packing, Problem, describe
from onepass.quant.formats import INT4, format_of
from onepass.runtime.device import Device, facts

launcher = pytest.importorskip("onepass.gemm.gpu.launcher")

from kinds import KINDS, problem_of  # noqa: E402
from targets import DEVICES  # noqa: E402

RX_9070_XT, H100 = DEVICES["gfx1201"], DEVICES["sm_90"]
PLAIN = [Problem(format_of(dtype), format_of(dtype)) for dtype in (E4M3, INT8)]


def choose(problem, M, N, K, gpu, gluon=True):
    return Planner(problem, N, K, gpu, gluon).choose(M)


def candidates(problem, M, N, K, gpu):
    return Planner(problem, N, K, gpu).candidates(M)


def run(on, kind, plan, M, N, K):
    a_type, a_per, w_type, w_per, options = KINDS[kind]
    rows = N * problem_of(kind).halves
    a, w = operand(on, M, K, dtype=a_type, per=a_per), operand(on, rows, K, dtype=w_type, per=w_per)
    options = {**options, "residual": on.randn(M, N, dtype=torch.bfloat16) if "residual" in options else None}
    with launcher.forcing(plan):
        check(a, w, on.randn(rows, dtype=torch.bfloat16), **options)


@pytest.mark.parametrize("problem", PLAIN)
@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((64, 8192, 2032), (64, 64, 64, 4)),
        ((8192, 64, 2048), (64, 64, 128, 4)),
        ((9, 4096, 4096), (64, 64, 128, 4)),
        ((2048, 128, 2048), (64, 64, 128, 4)),
        ((128, 31 * 128, 1024), (64, 64, 64, 4)),
        ((128, 32 * 128, 4080), (128, 128, 64, 8)),
        ((1024, 2048, 4096), (128, 128, 128, 16)),
        ((1025, 2048, 4096), (128, 128, 128, 8)),
    ],
)
def test_the_rules_for_gfx12(problem, shape, expected):
    tile = choose(problem, *shape, RX_9070_XT).tile
    assert (tile.rows, tile.cols, tile.block_k, tile.warps) == expected and not tile.matvec
    assert choose(problem, 8, *shape[1:], RX_9070_XT).tile.matvec


@pytest.mark.parametrize(
    ("shape", "rows", "splits"), [((24, 10240, 5120), 32, 1), ((24, 4096, 14336), 32, 4), ((48, 2048, 8192), 64, 4)]
)
def test_four_bit_weights_get_the_plan_that_timed_best_on_hopper(shape, rows, splits):
    problem = describe(torch.bfloat16, (0, 0), Packing(INT4, 128), (1, 0), None, torch.bfloat16, False)
    plan = choose(problem, *shape, H100)
    assert (plan.tile.rows, plan.splits) == (rows, splits)


@pytest.mark.parametrize("arch", ["gfx1201", "sm_80", "sm_90"])
def test_the_number_of_units_decides(arch):
    few, many = (choose(PLAIN[0], 1024, 1024, 1024, Device(arch, units)).tile for units in (8, 256))
    assert few.rows * few.cols >= 128 * 128 > many.rows * many.cols


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_dozen_compilations_serve_every_M_and_large_shapes_keep_large_tiles(arch, kind):
    problem, gpu = problem_of(kind), DEVICES[arch]
    for N, K in (256, 16384), (1024, 8192), (4096, 4096), (14336, 4096):
        planner = Planner(problem, N, K, gpu)
        plans = {M: planner.choose(M) for M in [*range(1, 300), *range(300, 20001, 61)]}
        tiles = {plan.tile for plan in plans.values()}
        assert len(tiles) + any(tile.partial for tile in tiles) <= 12
        assert all(plan.splits * M * N * problem.halves <= 1 << 22 for M, plan in plans.items() if plan.tile.partial)
    assert plans[19942].tile.rows >= 64 and plans[19942].tile.cols >= 64


@pytest.mark.parametrize(
    "kind", [kind if kind in ("fp8", "int8") else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_every_amd_configuration(on_triton, kind):
    tiles = {}
    for gpu in (gpu for gpu in DEVICES.values() if gpu.amd):
        for M in 1, 2, 3, 7, 130:
            for plan in candidates(problem_of(kind), M, 136, 400, gpu):
                # The interpreter has no warps or stages, so tiles that differ only in those are one to it.
                tiles[replace(plan.tile, warps=0, stages=0) if on_triton.interpreted else plan.tile] = M, plan
    for M, plan in tiles.values():
        if plan.tile.block_k < 32 and on_triton.device == "cuda" and not torch.version.hip:
            continue  # too shallow for NVIDIA's matrix instructions; the interpreter runs these
        run(on_triton, kind, plan, M, 20 if plan.tile.matvec else 136, 656 if plan.tile.matvec else 272)


@pytest.mark.parametrize("kind", KINDS)
def test_the_portable_kernel_as_nvidia_gets_it(on_triton, kind):
    gpu = H100 if on_triton.interpreted else facts(0)
    for M, shape in (5, (5, 136, 528)), (4096, (130, 136, 272)):
        run(on_triton, kind, choose(problem_of(kind), M, 4096, 4096, gpu, gluon=False), *shape)


@pytest.mark.gpu
@pytest.mark.parametrize("N", [384, 331])
@pytest.mark.parametrize("kind", KINDS)
def test_every_hopper_configuration(on_triton, kind, N):
    if facts(0).sm != 90:
        pytest.skip("needs a Hopper GPU")
    problem, tiles = problem_of(kind), {}
    for M in 13, 27, 200:
        for plan in candidates(problem, M, N, 2704, facts(0)):
            tiles[plan.tile] = M, plan
    for M, plan in tiles.values():
        run(on_triton, kind, plan, M, N, 2704)  # more steps than any pipeline has stages, and a ragged last one
        if not plan.tile.partial and M == 200:
            K = 784 if plan.tile.overlapped else 400  # the planner only offers that tile from six steps up
            run(on_triton, kind, plan, 79, N, K)  # consumers that overlap each other
            run(on_triton, kind, plan, 9400, N, K)  # several tiles for each program, and half tiles


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"activation": "silu"}, {"activation": "gelu", "quantize_to": E4M3}], ids=str)
def test_tiles_whose_epilogue_overlaps_the_next(on_triton, options):
    if facts(0).sm != 90:
        pytest.skip("needs a Hopper GPU")
    out = options.get("quantize_to", torch.bfloat16)
    problem = describe(INT8, (1, 0), INT8, (0, 0), options["activation"], out, False)
    # Only half tiles; one tile a program; several, then halves. K gives no, one and many steps between the turns.
    for M, N, K in (70, 256, 768), (12000, 256, 784), (18000, 384, 768), (9400, 640, 1424):
        (plan,) = (plan for plan in candidates(problem, M, N, K, facts(0)) if plan.tile.overlapped)
        with launcher.forcing(plan):
            check(operand(on_triton, M, K, dtype=INT8), operand(on_triton, N, K, dtype=INT8, per="tensor"), **options)
