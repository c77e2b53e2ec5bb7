"""The CPU's GEMMs at the edges of their tiles, with each set of instructions."""

import itertools
import platform

import numpy as np
import pytest
import torch
from llvmlite import binding as llvm
from llvmlite import ir
from oracles import same_bits, values_of, wide
from processes import script

import onepass
from onepass import Quantized, quantize, scaled_linear
from onepass.gemm.cpu import dots, instructions, nibbles, tiles
from onepass.runtime.compat.numba import COMPILER

FEW = [(1, 1, 64), (2, 5, 65), (3, 67, 127), (5, 131, 1030), (11, 6, 2111), (8, 600, 192), (19, 70, 576)]
MANY = [(4, 1, 1), (5, 3, 63), (13, 131, 1100), (64, 96, 1024), (130, 257, 192), (601, 130, 7), (48, 400, 2112)]
PACKED_TILES = [(9, 1, 16), (13, 131, 1104), (64, 96, 1024), (130, 257, 208), (70, 400, 2096)]
PACKED = [("int4", {"per": (1, size), "zero_point": size != 64}) for size in (32, 64, 128)]
PACKED += [(name, {}) for name in ("nvfp4", "mxfp4", "mxfp8")]


def spaced(codes):
    """The same rows, among others that must not be read."""
    room = torch.full((len(codes), codes.shape[1] + 37), 85, dtype=torch.uint8).view(codes.dtype)
    return room[:, 5:-32].copy_(codes)


def error(got, a, w):
    true = values_of(a) @ values_of(w).T
    return np.linalg.norm(wide(got) - true) / np.linalg.norm(true)


def test_integer_sums_are_exact_at_the_ends_of_the_range():
    """An instruction that saturates would fail this."""
    for (M, N, K), pool in itertools.product(FEW + MANY, ([-128], [127], [-128, 127], range(-128, 128))):
        a, w = (torch.tensor(pool, dtype=torch.int8)[torch.randint(len(pool), (rows, K))] for rows in (M, N))
        for layout in torch.clone, spaced:
            operands = [Quantized(layout(x), torch.ones(()), "tensor") for x in (a, w)]
            got = scaled_linear(*operands, out_dtype=torch.int32)
            assert torch.equal(got.long(), a.long() @ w.long().T), (M, N, K, pool)
        (kernel,) = onepass.explain(scaled_linear, *operands).calls[0].kernels
        assert kernel.name == ("gemm_few_rows" if (M, N, K) in FEW else "gemm_many_rows")


def test_scales_reach_their_own_rows_columns_and_blocks():
    pers = ("row", "row"), ("tensor", "tensor"), ((1, 128), (128, 128)), ("row", (1, 128))
    for (M, N, K), dtype, per in itertools.product(FEW + MANY, (torch.int8, torch.float8_e4m3fn), pers):
        values = (torch.randn(rows, K) * torch.rand(rows, 1).add(0.1) * torch.linspace(0.2, 2, K) for rows in (M, N))
        a, w = (quantize(x, dtype, each) for x, each in zip(values, per, strict=True))
        bias = torch.randn(N)
        assert error(plain := scaled_linear(a, w), a, w) < 1e-6, (M, N, K, dtype, per)
        assert same_bits(scaled_linear(a, w, bias), plain + bias), (M, N, K, dtype, per)


def test_an_integer_row_has_the_same_bits_in_any_batch():
    for K, per in itertools.product((128, 1000, 2500), ("row", (1, 128))):
        x, w, bias = torch.randn(40, K), quantize(torch.randn(100, K), torch.int8, per), torch.randn(100)
        whole = scaled_linear(quantize(x, torch.int8, per), w, bias)
        for M in 1, 7, 16:
            assert same_bits(scaled_linear(quantize(x[:M], torch.int8, per), w, bias), whole[:M]), (M, K, per)


def test_nibbles_with_each_way_of_decoding():
    kinds = [("int4", (1, 128)), ("int4", (1, 64)), ("int4", (1, 32)), ("nvfp4", None), ("mxfp4", None)]
    for (name, per), K, dtype in itertools.product(kinds, (128, 384), (torch.bfloat16, torch.float16)):
        K += 0 if per == (1, 128) else 64
        w, a = quantize(torch.randn(70, K), name, per), torch.randn(3, K).to(dtype)
        a[1] = a[1].bfloat16()  # so that the rows of one call differ in their way
        assert error(scaled_linear(a, w, out_dtype=torch.float32), a, w) < 2e-6, (name, per, K, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_the_largest_codes_take_every_mantissa_of_either_sign(group, dtype):
    """As AVX2's integers, these come nearest to overflowing."""
    w = Quantized(torch.full((2, 64), 255, dtype=torch.uint8), torch.ones(2, 128 // group), (1, group))
    mantissas = torch.arange(1, 2, torch.finfo(dtype).eps)
    for values in torch.cat([mantissas, -mantissas]).split(8):
        got = scaled_linear(values[:, None].expand(-1, 128).to(dtype), w, out_dtype=torch.float32)
        torch.testing.assert_close(got[:, 0], 7 * 128 * values, rtol=1e-6, atol=0)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_a_huge_input_leaves_other_groups_whole(group):
    values = torch.randn(8, 256)
    for start in range(0, 256, group):
        a, w = torch.randn(1, 256).bfloat16(), quantize(values, "int4", (1, group))
        a[0, start + 5], w.scale[:, start // group] = 2.0**60, 0
        assert error(scaled_linear(a, w, out_dtype=torch.float32), a, w) < 2e-6, start


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_few_inputs_of_any_size(name):
    w = quantize(torch.randn(8, 384), name)
    for exponent in range(-120, 110, 19):
        a = (torch.randn(3, 384) * torch.logspace(-3, 0, 384) * 2.0**exponent).bfloat16()
        a[1, 128:256] = 0
        assert error(scaled_linear(a, w, out_dtype=torch.float32), a, w) < 2e-6, exponent
    for value in torch.nan, torch.inf:
        a[1, 200] = value
        got, true = scaled_linear(a, w), value * onepass.dequantize(w)[:, 200]
        assert got[[0, 2]].isfinite().all() and (got[1].isnan() | (got[1] == true)).all()


@pytest.mark.parametrize("K", [16, 128, 1072])
def test_few_rows_of_mxfp8(K):
    a, w = torch.randn(4, K).bfloat16(), quantize(torch.randn(70, K) * torch.logspace(-2, 2, K), "mxfp8")
    assert error(scaled_linear(a, w, out_dtype=torch.float32), a, w) < 1e-6
    assert onepass.explain(scaled_linear, a, w).calls[0].kernels[-1].name == "gemm_packed"


@pytest.mark.parametrize("kind", PACKED, ids=str)
def test_packed_tiles_round_no_weight(kind):
    name, options = kind
    for (M, N, K), dtype in itertools.product(PACKED_TILES, (torch.bfloat16, torch.float16)):
        values = torch.randn(N, K) * torch.rand(N, 1).add(0.1) * torch.linspace(0.2, 2, K)
        a, w = torch.randn(M, K).to(dtype), quantize(values, name, **options)
        assert error(scaled_linear(a, w, out_dtype=torch.float32), a, w) < 1e-6, (M, N, K, dtype)
        assert onepass.explain(scaled_linear, a, w).calls[0].kernels[-1].name == "gemm_packed_tiles"


@pytest.mark.parametrize("M", [1, 20])
@pytest.mark.parametrize("name", ["int4", "mxfp4", "mxfp8"])
def test_a_nan_scale_stays_in_its_column(name, M):
    values = torch.randn(8, 160)
    values[3, 0] = torch.nan
    got = scaled_linear(torch.randn(M, 160).bfloat16(), quantize(values, name, (1, 32)))
    assert got.isnan().tolist() == [[n == 3 for n in range(8)]] * M


@pytest.mark.parametrize("M", [1, 20])
@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4", torch.int8, torch.float8_e5m2], ids=str)
def test_subnormal_inputs_count(name, M):
    """The instruction that multiplies bfloat16 takes them for zero. The same call is first made without any."""
    a, w = torch.randn(M, 256).bfloat16(), quantize(torch.randn(8, 256) * 2.0**40, name)
    for last in a[-1].clone(), a[-1] * 2.0**-129:
        a[-1] = last
        assert error(scaled_linear(a, w, out_dtype=torch.float32)[-1:], a[-1:], w) < 1e-5


@pytest.mark.targets
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are instruction sets of x86")
@pytest.mark.parametrize(
    "features", ["+avx512f,+avx512bw,+avx512vl,+avx2,+avx,+fma,+f16c", "+avx2,+avx,+fma,+f16c", "+sse2"]
)
def test_the_same_with_older_instructions(features):
    if not set(features.split(",")) <= set(COMPILER.cpu_features.split(",")):
        pytest.skip("this CPU cannot run them")
    script("-m", "pytest", __file__, "-k", "not instruction", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)


def assembly(triple, features, emitter, choice, record):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(record._fields)), "loop")
    builder = ir.IRBuilder(function.append_basic_block())
    if (result := emitter(builder, choice, record(*function.args))) is not None:
        builder.store(result, builder.inttoptr(function.args[0], result.type.as_pointer()))
    builder.ret_void()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3)
    except RuntimeError:
        pytest.skip("this build of LLVM lacks the target")
    parsed, passes = llvm.parse_assembly(str(module)), llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(3))
    parsed.triple = triple
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


@pytest.mark.parametrize(
    "triple, features, instruction",
    [
        ("x86_64-linux-gnu", "+avx512f,+avx512bw,+avx512vnni", "vpdpbusd"),
        ("x86_64-linux-gnu", "+avx2,+fma,+avxvnni", "vpdpbusd"),
        ("x86_64-linux-gnu", "+avx512f,+avx512bw", "vpmaddwd"),
        ("x86_64-linux-gnu", "+avx2,+fma", "vpmaddwd"),
        ("aarch64-linux-gnu", "+neon,+dotprod", "sdot"),
        ("aarch64-linux-gnu", "+neon", "smull"),
    ],
)
def test_each_cpu_gets_its_own_instruction(triple, features, instruction):
    chosen = instructions.best(instructions.INTEGERS, features.split(","))
    for emitter, record, cols in (
        (tiles.multiply_tile, tiles.Tile, tiles.TILE_COLS),
        (dots.multiply_rows, dots.Dots, dots.DOT_COLS),
    ):
        assert assembly(triple, features, emitter, chosen, record).count(instruction) >= cols * chosen.vectors
    way = nibbles.way_for_any_input(features.split(","))
    for others in (
        (tiles.transpose, chosen, tiles.Square),
        (tiles.scale_tile, chosen, tiles.Scaling),
        (tiles.multiply_groups, instructions.best(instructions.FLOATS, features.split(",")), tiles.GroupedTile),
        (nibbles.decode, nibbles.Decoder(way, 4), nibbles.Decoding),
        (nibbles.arrange, way, nibbles.Inputs),
        (nibbles.row_product, way, nibbles.Row),
    ):
        assert assembly(triple, features, *others)
