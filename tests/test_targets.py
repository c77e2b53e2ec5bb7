"""Every kernel compiles for GPUs that are not here, and the GEMM's configurations fit their chips.

Each target is built by this file run as a script, in a process without the interpreter.
"""

import json
import os
import re
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import targets

import onepass
from onepass.gemm.ops import with_low_rank
from onepass.quant.constants import group_of, scale_shape

# The instruction that multiplies (INT8, FP8) on each chip. gfx1030 has no tensor cores, only dot products.
MULTIPLY = {
    "sm_80": (r"mma\.sync.*s8\.s8", r"mma\.sync.*f16\.f16"),
    "sm_86": (r"mma\.sync.*s8\.s8", r"mma\.sync.*f16\.f16"),
    "sm_89": (r"mma\.sync.*s8\.s8", r"mma\.sync.*e4m3\.e4m3"),
    "sm_90": (r"wgmma.*s8\.s8", r"wgmma.*e4m3\.e4m3"),
    "sm_100": (r"tcgen05\.mma.*kind::i8|mma\.sync.*s8\.s8", r"tcgen05\.mma.*kind::f8f6f4"),
    "sm_120": (r"mma\.sync.*s8\.s8", r"mma\.sync.*e4m3\.e4m3"),
    "sm_121": (r"mma\.sync.*s8\.s8", r"mma\.sync.*f16\.f16"),
    "gfx1030": (r"v_dot4", r"v_dot2"),
    "gfx1100": (r"v_wmma_i32_16x16x16_iu8", r"v_wmma_f32_16x16x16_f16"),
    "gfx1151": (r"v_wmma_i32_16x16x16_iu8", r"v_wmma_f32_16x16x16_f16"),
    "gfx1201": (r"v_wmma_i32_16x16x16_iu8", r"v_wmma_f32_16x16x16_fp8_fp8"),
    "gfx942": (r"v_mfma_i32_\w+_i8", r"v_mfma_f32_\w+_f16"),
}


def build(what, arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, __file__, what, arch], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.targets
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx1201"])
def test_every_kernel_compiles(arch):
    built = build("families", arch)
    assert {kernel["name"] for kernel in built} == {
        "norm_forward", "norm_split", "norm_backward", "norm_row_sums", "norm_parameter_grads", "activation_forward",
        "activation_backward", "activation_codes", "quant_encode", "quant_decode", "quant_tile_maxima", "quant_scales",
        "quant_encode_row",
        "grid_clear", "grid_place", "grid_block_totals", "grid_running_sum", "pool_search", "pool_scatter",
        "pool_moments", "ball_search", "ball_order", "tree_frames", "tree_keys", "tree_boxes", "nearest_search",
        "farthest_held", "farthest_rounds", "list_pool", "list_gather", "list_scatter", "rotary",
        "attention_splits", "attention_combine", "wide_search", "wide_farthest", "wide_screen", "wide_rank",
        "voxel_box", "voxel_count", "voxel_place", "voxel_order", "voxel_starts", "voxel_pool",
    }  # fmt: skip
    assert [kernel for kernel in built if kernel["spilled"] > 16] == []  # exact division is a call, with a small frame
    for kernel in built:
        if kernel["name"].startswith(("quant_encode", "quant_decode", "activation", "norm_forward", "list_gather")):
            assert kernel["loads_16_bytes"], kernel


@pytest.mark.targets
@pytest.mark.parametrize("arch", targets.DEVICES)
def test_no_gemm_spills_and_each_uses_the_tensor_cores(arch):
    built = build("gemms", arch)
    assert len(built) >= 6
    assert [kernel for kernel in built if kernel["spilled"] or not kernel["multiplies"]] == []
    assert max(kernel["shared"] for kernel in built) <= targets.SHARED_KIB.get(arch, 64) * 1024
    assert arch != "sm_90" or any(kernel["name"] == "gemm_hopper" for kernel in built)


@pytest.mark.targets
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "gfx1100", "gfx1201"])
def test_attention_fits_each_chip_and_uses_its_int8_instruction(arch):
    built = build("attention", arch)
    assert (
        sum(kernel["name"] == ("attention_hopper" if arch == "sm_90" else "attention_portable") for kernel in built)
        == 4
    )
    assert all(kernel["multiplies"] and kernel["shared"] <= targets.SHARED_KIB.get(arch, 64) * 1024 for kernel in built)
    # The Hopper kernel keeps its running scales on the stack: its accumulators take 148 of 160 registers.
    assert [kernel for kernel in built if kernel["spilled"] > 136 * (kernel["name"] == "attention_hopper")] == []


@pytest.mark.targets
@pytest.mark.parametrize("what", ["experts", "packed"])
@pytest.mark.parametrize("arch", targets.DEVICES)
def test_experts_and_packed_formats_spill_nothing(arch, what):
    built, few_rows = build(what, arch), {"gemm_few_rows" if arch.startswith("sm") else "gemm_matvec"}
    wanted = {
        "experts_up",
        "experts_down",
        "experts_sort",
        "experts_dispatch",
        "experts_combine",
        "gemm_input_gradient",
    }
    assert {kernel["name"] for kernel in built} >= (
        wanted if what == "experts" else {"quant_pack", "quant_unpack", "gemm_reorder"} | few_rows
    )
    assert [kernel for kernel in built if kernel["spilled"]] == []
    assert max(kernel["shared"] for kernel in built) <= targets.SHARED_KIB.get(arch, 64) * 1024


@pytest.mark.parametrize("arch", ["sm_80", "gfx1201"])
def test_the_largest_fp8_tile_compiles(arch):
    built = build("one", arch)
    assert built and all(kernel["multiplies"] and not kernel["spilled"] for kernel in built)


def test_the_hopper_kernel_builds_with_each_main_loop():
    """The quick check that CI repeats with the newest Triton."""
    built = build("largest", "sm_90")
    assert sum(kernel["name"] == "gemm_hopper" and kernel["multiplies"] for kernel in built) == 5


@pytest.mark.targets
def test_a_low_rank_term_is_added_in_the_kernel_without_spills():
    assert [(kernel["name"], kernel["spilled"]) for kernel in build("low-rank", "sm_90")] == [("gemm_hopper", 0)]


def test_sm_90_takes_the_portable_kernel_and_says_so_when_gluon_fails():
    assert [kernel["name"] for kernel in build("no-gluon", "sm_90")] == ["gemm_portable"] * 2


def _without_gluon():
    from triton.experimental.gluon.language.nvidia import hopper

    del hopper.warpgroup_mma  # as if a release had renamed it
    a = onepass.Quantized(_empty(256, 256, dtype=torch.int8), torch.ones(()), "tensor")
    with pytest.warns(onepass.FallbackWarning, match="portable kernel, because the Hopper kernel fails with Triton"):
        onepass.scaled_linear(a, a)
    assert "the Hopper kernel fails" in str(onepass.explain(onepass.scaled_linear, a, a))


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def _families():
    from onepass.attention import decode_attention
    from onepass.points.gpu import balls, downsample, voxels
    from onepass.rotary import rotary_into

    def both_ways(function, *tensors):
        result = function(*(tensor.requires_grad_() for tensor in tensors))
        result.backward(torch.empty_like(result))

    for N, dtype in (768, torch.bfloat16), (4096, torch.float32), (70000, torch.float64):
        both_ways(lambda x, w: onepass.layer_norm(x, len(w), w, w), _empty(64, N, dtype=dtype), _empty(N, dtype=dtype))
    x, gate = _empty(2, 64, 2048), _empty(2, 2048)
    both_ways(lambda x, gate: onepass.add_rms_norm(x, x.float(), 2048, gate=gate)[0], x, gate)
    onepass.rms_norm(_empty(2, 65536), 65536, quantize_to=torch.float8_e4m3fn)
    onepass.quantize(x, torch.int8, rotation=256)
    onepass.quantize(_empty(8, 12288), torch.int8, rotation=64)
    onepass.swiglu(x, x, quantize_to=torch.int8)
    both_ways(onepass.geglu, *(_empty(100001, dtype=torch.float16) for _ in range(2)))
    both_ways(onepass.gelu, _empty(100001, dtype=torch.float64))
    for dtype, per in (torch.float8_e4m3fn, "tensor"), (torch.float8_e5m2, "row"), (torch.int8, (128, 128)):
        onepass.dequantize(onepass.quantize(_empty(1001, 1001 if per == "tensor" else 1024), dtype, per))
    for P, dtype in (512, torch.float64), (24000, torch.float32):
        cloud = _empty(1, P, 3, dtype=dtype)
        both_ways(
            lambda features, cloud=cloud: onepass.ball_pool(cloud, cloud, features, 0.1), _empty(1, P, 64, dtype=dtype)
        )
    weight, near = _empty(3, 64, dtype=torch.float32), torch.zeros(1, 24000, 3, dtype=torch.int64)
    both_ways(lambda f, w: onepass.ball_pool(cloud, cloud, f, 0.1, position_weight=w), _empty(1, P, 64), weight)
    both_ways(lambda features: onepass.pool_neighbors(features, near, "mean"), _empty(1, P, 64))
    onepass.gather_neighbors(_empty(1, P, 64), near)
    onepass.ball_query(cloud, None, 0.1, 32)
    onepass.knn(cloud, None, 16)
    onepass.knn(learnt := _empty(32, 1024, 64, dtype=torch.float32), None, 20)
    onepass.knn(learnt, None, 20, norm=1)
    onepass.farthest_points(learnt, 2)
    with mock.patch.object(torch.Tensor, "tolist", lambda summary: [0] * len(summary)):  # which no kernel wrote
        voxels.voxel_members(torch.rand(9, 3), None, 0.1, *(torch.zeros(2, dtype=torch.int64) for _ in range(3)))
    lists = [torch.zeros(2, dtype=torch.int64)] * 3
    for C, dtype in (0, None), (1, torch.float64), (5, torch.float16), (64, torch.float32), (300, torch.bfloat16):
        features = dtype and _empty(9, C, dtype=dtype)
        pool = downsample._pooler(-1, (9, 3), torch.float32, 1, dtype, C, C, "max" if C % 2 else "mean", False)
        pool(cloud, features, *lists, cloud, features)
    for count in 4096, 24000:
        onepass.farthest_points(cloud[:, :count], 2)
    q, angles = _empty(1, 64, 24, 128), _empty(1, 64, 128, dtype=torch.float32)
    rotary_into(q, q, q[0, 0, 0], q[0, 0, 0], angles, angles, 1e-6, True, torch.empty_like(q), torch.empty_like(q))
    rotary_into(q, q[:, :, :0], q[0, 0], q[0, 0], angles, angles, 1e-6, True, torch.empty_like(q), q)
    keys = _empty(1, 8, 512, 128)
    decode_attention(_empty(1, 32, 128), keys, keys, _empty(1, 512, dtype=torch.bool), 0.1)
    balls._order(-1, 1)(near, near.int(), near)


def _attention(gpu, built):
    from onepass.attention.positioned import positioned_attention

    for D, causal, mask, values in (128, False, None, None), (128, True, None, "int8"), (64, True, True, None):
        q, mask = _empty(1, 8, 512, D), mask and _empty(512, dtype=torch.bool)
        onepass.attention(q, q, q, mask, is_causal=causal, values=values)
    x, angles = _empty(1, 512, 8, 128), [_empty(1, 512, 128, dtype=torch.float32)] * 2
    positioned_attention(
        [x, x], [x[0, 0], x[0, 0, 0]], angles, angles, [0.1] * 2, 1, True, x.transpose(1, 2), None, False, 0.1, None
    )
    for kernel in built:
        attends = kernel.name in ("attention_hopper", "attention_portable")
        yield kernel, {"multiplies": not attends or bool(re.search(MULTIPLY[gpu.arch][0], kernel.assembly))}


def _weight(dtype, *shape, **options):
    with onepass.backend("reference"):
        like = onepass.quantize(torch.empty(shape, dtype=torch.bfloat16, device="meta"), dtype, **options)
    return like._with({name: torch.empty_like(each, device="cpu") for name, each in like._tensors().items()})


def _experts():
    from onepass.gemm.grouped import input_gradient

    fp8, offsets = torch.float8_e4m3fn, torch.zeros(33, dtype=torch.int64)
    for dtype, options in (torch.int8, {"rotation": 64}), (fp8, {}), (fp8, {"per": (128, 128)}), ("mxfp4", {}):
        gate_up, down = _weight(dtype, 32, 1536, 2048, **options), _weight(dtype, 32, 2048, 768, **options)
        layer = onepass.nn.QuantExperts.from_quantized(gate_up, down, down_bias=_empty(32, 2048))
        for tokens in 1, 64, 4096:
            layer(_empty(tokens, 2048), torch.zeros(tokens, 8, dtype=torch.int64), _empty(tokens, 8))
        group = (1, 0) if "per" not in options else options["per"]
        input_gradient(_empty(4096, 2048), down.codes, down.scale, None, None, offsets, group, down.rotation or 1)
    layer = onepass.nn.QuantExperts.from_quantized(_weight("int4", 128, 1536, 2048), _weight("int4", 128, 2048, 768))
    for tokens in 1, 16:
        layer(_empty(tokens, 2048), torch.zeros(tokens, 8, dtype=torch.int64), _empty(tokens, 8))


def _packed():
    from onepass.quant.ops import recoded

    for name, options in ("int4", {}), ("int4", {"per": (1, 32)}), ("nvfp4", {}), ("mxfp4", {}), ("mxfp8", {}):
        onepass.dequantize(onepass.quantize(_empty(64, 4096), name, **options))
        w = _weight(name, 14336, 4096, **options)
        recoded(w, torch.int8, 64)
        for M, activation in (
            (1, None),
            (1, "swiglu"),
            (8, None),
            (16, "swiglu"),
            (48, None),
            (4096, None),
            (4096, "swiglu"),
        ):
            onepass.scaled_linear(_empty(M, 4096), w, activation=activation)
    for M, K in (1, 4096), (48, 28672), (48, 53248):
        w = _weight("int4", 64, K)
        w.order = torch.arange(K, dtype=torch.int32)
        onepass.scaled_linear(_empty(M, K), w)
    # The tiles of few rows with the most registers.
    for name, N, K in ("int4", 6144, 14336), ("int4", 8192, 14336), ("nvfp4", 57344, 4096):
        onepass.scaled_linear(_empty(16, K), _weight(name, N, K), activation="swiglu")


def _low_rank():
    a = onepass.Quantized(_empty(4608, 3072, dtype=torch.float8_e4m3fn), torch.ones(4608, 1), "row")
    with_low_rank(a, a, _empty(4608), _empty(4608, 32), _empty(4608, 32))


def _gemms(gpu, built, largest_only):
    """Each configuration that the planner picks for some shape and kind, or the largest for each of these kinds."""
    from kinds import KINDS, problem_of

    from onepass.gemm.gpu import launcher
    from onepass.gemm.plan import Planner

    def operand(rows, K, dtype, per):
        codes = _empty(rows, K, dtype=dtype)
        scale = _empty(*scale_shape(codes.shape, group_of(per)), dtype=torch.float32)
        return codes if dtype.itemsize > 1 else onepass.Quantized(codes, scale, per)

    for kind, (a_type, a_per, w_type, w_per, options) in KINDS.items():
        problem, picked = problem_of(kind), {}
        if largest_only and kind not in largest_only:
            continue
        if (
            kind in ("int8 codes", "hidden", "weight only, wide") and gpu.sm != 90
        ):  # they are there for main loops of Hopper's
            continue
        for M in 1, 2, 4, 8, 16, 48, 200, 512, 1024, 2048, 4608, 16384:
            for N, K in (256, 1024), (512, 16384), (1024, 4096), (3072, 768), (4096, 4096):
                for gluon in [True, False] if kind in ("fp8", "int8") and not largest_only else [True]:
                    plan = Planner(problem, N, K, gpu, gluon).choose(M)
                    picked.setdefault(plan.tile, (plan, M, N, K))
        # With fewer rows, the matrix-vector kernel is the same code with fewer sums. The first kind covers those.
        fewer = [tile for tile in picked if getattr(tile, "matvec", False) and tile.rows < 8 and kind != "fp8"]
        chosen = [entry for tile, entry in picked.items() if tile not in fewer]
        if largest_only:
            chosen = [max(chosen, key=lambda entry: entry[0].tile.rows * entry[0].tile.cols)]
        for plan, M, N, K in chosen:
            rows, first = N * problem.halves, len(built)
            extras = {**options, "residual": _empty(M, N) if "residual" in options else None}
            with launcher.forcing(plan):
                onepass.scaled_linear(
                    operand(M, K, a_type, a_per), operand(rows, K, w_type, w_per), _empty(rows), **extras
                )
            wanted = MULTIPLY[gpu.arch][w_type != torch.int8] if problem.a else r"mma|mfma|v_dot2|v_fma"
            if plan.tile.rows <= 16 and gpu.sm in (90, 100):  # too few rows for wgmma or tcgen05
                wanted = "mma"
            for kernel in built[first:]:
                multiplies = kernel.name in ("gemm_finish", "gemm_matvec") or bool(re.search(wanted, kernel.assembly))
                yield kernel, {"plan": f"{kind}: {plan.name}", "multiplies": multiplies}


if __name__ == "__main__":
    what, arch = sys.argv[1:]
    built = targets.pretend(arch)
    warnings.simplefilter("error", onepass.FallbackWarning)
    with onepass.backend("triton"):
        kinds = {"gemms": (), "one": ("fp8",), "largest": ("fp8", "int8 codes", "blocks", "gated", "weight only")}
        if what in kinds:
            found = list(_gemms(targets.DEVICES[arch], built, kinds[what]))
        elif what == "attention":
            found = list(_attention(targets.DEVICES[arch], built))
        else:
            {
                "families": _families,
                "no-gluon": _without_gluon,
                "low-rank": _low_rank,
                "experts": _experts,
                "packed": _packed,
            }[what]()
            found = [(kernel, {"tile": getattr(kernel.constants.get("TILE"), "name", None)}) for kernel in built]
    wide = r"ld\.global\.v(4\.b32|2\.b64)|_load_b128"
    report = [
        {"name": kernel.name, **facts, **dict(zip(("registers", "spilled"), kernel.usage(), strict=True)),
         "shared": kernel.kernel.metadata.shared, "loads_16_bytes": bool(re.search(wide, kernel.assembly))}
        for kernel, facts in found
    ]  # fmt: skip
    print(json.dumps(report))
