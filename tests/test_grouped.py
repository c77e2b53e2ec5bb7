"""`grouped_linear`, against one float64 GEMM for each group."""

import itertools
import random

import numpy as np
import pytest
import torch
from kinds import KINDS, problem_of
from oracles import same_bits, values_of, wide
from test_gemm import E4M3, INT8, PERS, compare, operand

import onepass
from onepass import Quantized, grouped_linear, quantize, scaled_linear


def offsets_of(on, sizes, dtype=torch.int32):
    return on([0, *itertools.accumulate(sizes)], dtype)


def check(a, w, offsets, bias=None, **options):
    x, y, edges = values_of(a), values_of(w), offsets.tolist()
    biases = np.zeros(y.shape[:2]) if bias is None else wide(bias)
    linear = np.concatenate(
        [x[start:end] @ y[g].T + biases[g] for g, (start, end) in enumerate(itertools.pairwise(edges))]
    )
    return compare(grouped_linear(a, w, offsets, bias, **options), linear, a, w, **options)


def run(on, kind, sizes, N, K):
    a_type, a_per, w_type, w_per, options = KINDS[kind]
    M, rows = sum(sizes), N * problem_of(kind).halves
    a, w = operand(on, M, K, dtype=a_type, per=a_per), operand(on, len(sizes), rows, K, dtype=w_type, per=w_per)
    options = {**options, "residual": on.randn(M, N, dtype=torch.bfloat16) if "residual" in options else None}
    check(a, w, offsets_of(on, sizes), on.randn(len(sizes), rows, dtype=torch.bfloat16), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_gemm(on, kind):
    run(on, kind, [3, 0, 70, 1], 128 if "blocks" in kind else 72, 144)


@pytest.mark.parametrize("sizes", [[0, 0, 5], [9, 0, 0], [1], [0, 0], [64, 64]], ids=str)
def test_groups_that_are_empty_or_hold_everything(on, sizes):
    a, w = operand(on, sum(sizes), 40), operand(on, len(sizes), 7, 40)
    check(a, w, offsets_of(on, sizes, torch.int64))


@pytest.mark.parametrize("quantize_to", [None, INT8])
def test_rows_in_no_group_are_zeros(on, quantize_to):
    a, w = operand(on, 30, 32), operand(on, 2, 16, 32)
    got = grouped_linear(a, w, on([4, 9, 21]), quantize_to=quantize_to)
    inner = grouped_linear(a.narrow(0, 4, 17), w, on([0, 5, 17]), quantize_to=quantize_to)
    got, inner = values_of(got), values_of(inner)
    assert not got[:4].any() and not got[21:].any() and (got[4:21] == inner).all()


def test_one_group_has_the_bits_of_the_dense_gemm(on_kernels):
    a, w = operand(on_kernels, 150, 256, dtype=INT8), operand(on_kernels, 1, 136, 256, dtype=INT8)
    dense = scaled_linear(a, Quantized(w.codes[0], w.scale[0], "row"))
    assert same_bits(grouped_linear(a, w, offsets_of(on_kernels, [150])), dense)


def test_random_problems(on):
    rng = random.Random(5)
    for _ in range(3 if on.interpreted else 8):
        sizes = [rng.choice([0, 1, rng.randrange(40), rng.randrange(200)]) for _ in range(rng.randrange(1, 6))]
        N, K, dtype = rng.randrange(1, 140), rng.randrange(1, 300), rng.choice([E4M3, INT8])
        a = operand(on, sum(sizes), K, dtype=dtype, per=rng.choice(PERS))
        w = operand(on, len(sizes), N, K, dtype=dtype, per=rng.choice(PERS))
        check(a, w, offsets_of(on, sizes), gate=on.randn(N))


@pytest.mark.parametrize("edges", [[0, 9, 4], [-1, 3, 9], [0, 4, 10], [0, 2**31 + 5, -(2**40)]], ids=str)
def test_bad_offsets_are_refused_on_a_cpu_and_stay_in_bounds_on_a_gpu(on, edges):
    a, w = operand(on, 9, 32), operand(on, 2, 16, 32)
    if on.backend == "triton":
        assert grouped_linear(a, w, on(edges)).shape == (9, 16)
        check(a, w, on([0, 4, 9]))
    else:
        with pytest.raises(ValueError, match="offsets must never fall, and stay from 0 to the 9 rows"):
            grouped_linear(a, w, on(edges))


def test_bad_arguments():
    a, w, offsets = quantize(torch.randn(4, 32)), quantize(torch.randn(2, 8, 32)), torch.tensor([0, 1, 4])
    for arguments, message in [
        ((a, quantize(torch.randn(8, 32)), offsets), r"w must have shape \(E, N, K\)"),
        ((quantize(torch.randn(2, 2, 32)), w, offsets), r"a must have shape \(M, 32\)"),
        ((a, w, offsets[:2]), r"offsets must have shape \(3,\)"),
        ((a, w, offsets.float()), "offsets must"),
        ((a, w, [0, 1, 4]), "offsets must"),
        ((a, w, offsets, torch.zeros(8)), r"bias must have shape \(2, 8\)"),
        ((a, quantize(torch.randn(4097, 1, 32)), offsets), "from 1 to 4096 groups"),
        ((a, torch.randn(2, 8, 32), offsets), "w must be a Quantized"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            grouped_linear(*arguments)


def test_it_compiles_whole():
    a, w, offsets = quantize(torch.randn(9, 32)), quantize(torch.randn(2, 8, 32)), torch.tensor([0, 4, 9])
    compiled = torch.compile(grouped_linear, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(a, w, offsets, activation="swiglu"), grouped_linear(a, w, offsets, activation="swiglu"))


@pytest.mark.gpu
@pytest.mark.parametrize("N", [384, 331])
@pytest.mark.parametrize("kind", KINDS)
def test_every_configuration(on_triton, kind, N):
    from onepass.gemm.gpu import launcher
    from onepass.gemm.plan.grouped import GroupedPlanner
    from onepass.runtime.device import facts

    if KINDS[kind][3] == (128, 128) and N % 128:
        pytest.skip("blocks that two groups share become strips")
    sizes = [1, 0, 63, 64, 65, 129, 0, 5000, 17, 256, 3]  # several tiles for each program
    for plan in GroupedPlanner(problem_of(kind), N, 1168, len(sizes), facts(0)).candidates(sum(sizes)):
        with launcher.forcing(plan):
            run(on_triton, kind, sizes, N, 1168)


@pytest.mark.gpu
def test_a_graph_follows_offsets_that_change():
    a, w = quantize(torch.randn(300, 256, device="cuda")), quantize(torch.randn(3, 128, 256, device="cuda"))
    offsets, graph = torch.tensor([0, 100, 200, 300], device="cuda"), torch.cuda.CUDAGraph()
    grouped_linear(a, w, offsets)
    with torch.cuda.graph(graph):
        out = grouped_linear(a, w, offsets)
    offsets.copy_(torch.tensor([0, 0, 7, 290]))
    graph.replay()
    assert same_bits(out, grouped_linear(a, w, offsets))
    assert onepass.explain(grouped_linear, a, w, offsets).calls[0].kernels[0].name == "gemm_row_tiles"
